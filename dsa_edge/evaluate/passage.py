"""The fixed passage on which export checks a model and stores its outputs, so that no bundle holds a user's text."""

from dsa_edge.runtime.tokenizer import Tokenizer

PASSAGE = (
    "The lighthouse stands on a low rock at the mouth of the river, and it can be reached on foot only when the tide "
    "is out. It was built in 1874, after two ships had run aground in the same winter. For a hundred years a keeper "
    "lived there with his family. He wound the clock, cleaned the lens, and wrote down the weather four times a day. "
    "Today the lamp is run by a small computer, which draws its power from a solar panel on the roof. If the battery "
    "runs low, the computer sends a message to the harbour office, and someone rows out the next morning to see what "
    "has gone wrong. Most of the time it is only a gull that has made its nest on the panel."
)


def passage_tokens(tokenizer: Tokenizer, most: int) -> list[int]:
    return [*tokenizer.opening, *tokenizer.encode_plain(PASSAGE)][:most]
