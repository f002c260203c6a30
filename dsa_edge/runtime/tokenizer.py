"""Text to tokens, and tokens to text that never ends inside a character."""

import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence

import tokenizers
from tokenizers.decoders import DecodeStream

from dsa_edge.bundle.store import TextAssets
from dsa_edge.errors import DsaEdgeError
from dsa_edge.runtime.template import ChatTemplate, Messages


class Tokenizer:
    def __init__(self, assets: TextAssets, template_tokens: Mapping[str, str]) -> None:
        self._inner = tokenizers.Tokenizer.from_str(assets.tokenizer)
        self._inner.no_truncation()
        self._inner.no_padding()
        self._template = ChatTemplate(assets.template, template_tokens) if assets.template else None
        added = self._inner.get_added_tokens_decoder()
        self._special = {token.content: number for number, token in added.items() if token.special}
        spellings = sorted(map(re.escape, self._special), key=len, reverse=True)
        self._special_pattern = re.compile(f"({'|'.join(spellings) or '(?!)'})")
        self.longest_token = max(map(len, self._inner.get_vocab()))  # in characters
        probe = self._inner.encode("a")
        self.opening: list[int] = probe.ids[: probe.special_tokens_mask.index(0)]  # BOS, if it has one

    @property
    def has_template(self) -> bool:
        return self._template is not None

    def encode_plain(self, text: str) -> list[int]:
        """Tokens of text in which nothing is special."""
        return self._encode(text, special=False)

    def encode_raw(self, text: str) -> list[int]:
        """Tokens of a prompt that the user formatted: special tokens count as such."""
        tokens = self._encode(text, special=True)
        return tokens if tokens[: len(self.opening)] == self.opening else self.opening + tokens

    def encode_chat(self, messages: Messages, answer_follows: bool = True) -> list[int]:
        """Tokens of a conversation. A special token spelled out in a message stays text."""
        if self._template is None:
            raise DsaEdgeError("This model has no chat template. Use `run --raw`, or raw=True in Python.")
        # A marker inside each such spelling tells it apart from the template's own.
        marker = secrets.token_hex(8)
        marked = [
            {**m, "content": self._special_pattern.sub(lambda hit: marker.join(hit[0]), m["content"])} for m in messages
        ]
        text = self._template.render(marked, answer_follows)
        if marker not in text:
            return self._encode(text, special=True)
        tokens = []
        for piece in self._special_pattern.split(text):
            special = piece in self._special
            tokens += [self._special[piece]] if special else self.encode_plain(piece.replace(marker, ""))
        return tokens

    def decode_stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Yield text as soon as it is whole. `after` is what the text continues, for its spacing."""
        stream = DecodeStream(ids=list(after), skip_special_tokens=True)
        for token in tokens:
            if piece := stream.step(self._inner, token):
                yield piece

    def _encode(self, text: str, special: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise DsaEdgeError(f"The text is not UTF-8, at character {error.start}. Convert it.") from error
        self._inner.encode_special_tokens = not special  # the library's name for "as plain text"
        tokens: list[int] = self._inner.encode(text, add_special_tokens=False).ids
        return tokens
