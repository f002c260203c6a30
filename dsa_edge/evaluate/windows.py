"""Reading a user's text or chats in bounded memory, and cutting them into windows of tokens."""

import hashlib
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dsa_edge.description.tensors import Array
from dsa_edge.errors import DsaEdgeError
from dsa_edge.files import RECIPES, parse_jsonl, read_lines, read_pieces
from dsa_edge.runtime.template import CHAT_EXAMPLE, Chat
from dsa_edge.runtime.tokenizer import Tokenizer

BUILT_IN_TEXT = RECIPES / "calibration.txt"
PIECE = 1 << 15  # characters that are tokenized at once. The tokenizer takes about 150 bytes for each
LEAST_KEPT = 1 << 18  # tokens of a long text, however few of them are used
_PASSAGE_PER_TOKEN = 8  # characters in a passage for each token of a window, so that it holds about two windows
_TO_LAST_WORD = re.compile(r".*\w(?=[ \n])", re.DOTALL)
# Export checks a model and stores its outputs on this, so that no bundle holds a user's text.
FIXED_PASSAGE = (
    "The lighthouse stands on a low rock at the mouth of the river, and it can be reached on foot only when the tide "
    "is out. It was built in 1874, after two ships had run aground in the same winter. For a hundred years a keeper "
    "lived there with his family. He wound the clock, cleaned the lens, and wrote down the weather four times a day. "
    "Today the lamp is run by a small computer, which draws its power from a solar panel on the roof. If the battery "
    "runs low, the computer sends a message to the harbour office, and someone rows out the next morning to see what "
    "has gone wrong. Most of the time it is only a gull that has made its nest on the panel."
)


class _Piece(NamedTuple):
    characters: int
    encode: Callable[[], list[int]]


@dataclass(frozen=True)
class UserText:
    name: str
    tokens: Array = field(repr=False)  # int32: the whole text, or passages spread evenly over a long one
    whole: bool
    sha256: str  # of the whole text
    key: bytes = field(repr=False)  # a second digest, which is never stored, so only the text's holder knows it

    @classmethod
    def read(cls, path: Path, tokenizer: Tokenizer, window: int, windows: int, plain: bool = False) -> "UserText":
        """Reads a file once, and keeps at least the tokens for so many windows.

        A file named *.jsonl holds chats, unless `plain`.
        """
        digest = hashlib.sha256()
        key = hashlib.blake2b(person=b"dsa-edge")

        def hashed(texts: Iterable[str]) -> Iterator[str]:
            blank = True
            for text in texts:
                digest.update(text.encode())
                key.update(text.encode())
                blank = blank and text.isspace()
                yield text
            if blank:
                raise DsaEdgeError(f"{path} is empty. Give a file with text in it.")

        if path.suffix.lower() == ".jsonl" and not plain:
            pieces = _chat_pieces(path, hashed(read_lines(path)), tokenizer)
        else:
            pieces = _text_pieces(hashed(read_pieces(path, PIECE)), tokenizer.encode_plain)
        passage = max(PIECE, _PASSAGE_PER_TOKEN * window)
        tokens, whole = _keep_passages(pieces, passage, max(LEAST_KEPT, window * windows))
        return cls(path.name, tokens, whole, digest.hexdigest(), key.digest())


def passage_tokens(tokenizer: Tokenizer, most: int) -> list[int]:
    return [*tokenizer.opening, *tokenizer.encode_plain(FIXED_PASSAGE)][:most]


def windows_in(tokens: Sequence[int] | Array, size: int, opening: Sequence[int]) -> int:
    """Counts the windows that fit without overlap."""
    return len(tokens) // (size - len(opening))


def spread_windows(tokens: Sequence[int] | Array, size: int, count: int, opening: Sequence[int]) -> Array:
    """Returns int64 [count, size], spread evenly from the first token to the last. Each starts with `opening`."""
    body = size - len(opening)
    starts = np.linspace(0, len(tokens) - body, count).astype(int)
    return np.array([[*opening, *tokens[start : start + body]] for start in starts], np.int64)


def calibration_windows(
    tokens: Array, size: int, fitted: int, held_out: int, opening: Sequence[int]
) -> tuple[Array, Array]:
    """Returns the windows that export fits to, and those that it holds out. A short text gives fewer."""
    count = min(windows_in(tokens, size, opening), fitted + held_out)
    windows = spread_windows(tokens, size, count, opening)
    held = max(1, count - fitted, min(held_out, count // 3))
    chosen = ((np.arange(held) + 0.5) * count / held).astype(int)
    return np.delete(windows, chosen, axis=0), windows[chosen]


def _keep_passages(pieces: Iterable[_Piece], length: int, least: int) -> tuple[Array, bool]:
    """Tokenizes passages of `length` characters, and drops every other one whenever that leaves `least` tokens.

    Returns the tokens, and whether they are the whole text.
    """
    kept = [array("i")]
    stride = 1  # one passage in so many is kept
    number = characters = 0  # of the passage being read
    for piece in pieces:
        if characters >= length:
            number += 1
            characters = 0
            if sum(map(len, kept[::2])) >= least and len(kept) > 1:
                kept = kept[::2]
                stride *= 2
            if number % stride == 0:
                kept.append(array("i"))
        characters += piece.characters
        if number % stride == 0:
            kept[-1].extend(piece.encode())
    return np.concatenate(kept, dtype=np.int32), stride == 1


def _text_pieces(texts: Iterable[str], encode: Callable[[str], list[int]]) -> Iterator[_Piece]:
    """Cuts a text after words, where its pieces give the tokens of the whole. A run with no word's end is just cut."""
    lead = rest = ""
    for text in texts:
        if len(rest) >= PIECE:
            words = _TO_LAST_WORD.match(rest)
            cut = words.end() if words else len(rest)
            yield _Piece(cut, partial(_encode_after, lead, rest[:cut], encode))
            lead = "a" if words else ""
            rest = rest[cut:]
        rest += text
    yield _Piece(len(rest), partial(_encode_after, lead, rest, encode))


def _encode_after(lead: str, text: str, encode: Callable[[str], list[int]]) -> list[int]:
    """Encodes a text that follows the word `lead`. Some tokenizers put a space before a text's start."""
    return encode(lead + text)[len(encode(lead)) :]


def _chat_pieces(path: Path, lines: Iterable[str], tokenizer: Tokenizer) -> Iterator[_Piece]:
    """Yields each chat as a piece. A long one is rendered and cut, without the special tokens that it spells."""
    if not tokenizer.has_template:
        raise DsaEdgeError(f"{path.name} holds chats, and this model has no chat template. Give plain text.")
    for _, chat in parse_jsonl(path, lines, Chat, CHAT_EXAMPLE):
        messages = chat.as_messages()
        characters = sum(len(message["role"]) + len(message["content"]) for message in messages)
        if characters <= PIECE:
            yield _Piece(characters, partial(tokenizer.encode_chat, messages, answer_follows=False))
        else:
            messages = [{**message, "content": tokenizer.without_special(message["content"])} for message in messages]
            text = tokenizer.render_chat(messages, answer_follows=False)
            slices = (text[start : start + PIECE] for start in range(0, len(text), PIECE))
            yield from _text_pieces(slices, tokenizer.encode_special)
