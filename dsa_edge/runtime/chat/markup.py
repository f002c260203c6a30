"""Reading an answer's markup while it is still being written.

In the text that is read, a special token is MARK and then its spelling. No token decodes to MARK, so a model that only
spells such a token out in characters has written plain text.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

MARK = "\ud800"
ANY_ID = MARK + "id"  # stands for an id that the model makes up

_SPACE = re.compile(r"\s*")
_WORD = re.compile(r"[A-Za-z0-9_.-]*")
_JSON = json.JSONDecoder()


class IncompleteError(Exception):
    """The text ends before it can be told whether it matches."""


class MismatchError(Exception):
    """The text does not match, whatever follows."""


class Cursor:
    """A place in a text. Any whitespace may come before each thing that is taken."""

    def __init__(self, text: str, at: int = 0) -> None:
        self.text = text
        self.at = at

    def sees(self, literal: str) -> bool:
        self.match(_SPACE)
        ahead = self.text[self.at : self.at + len(literal)]
        if ahead != literal and literal.startswith(ahead):
            raise IncompleteError
        return ahead == literal

    def takes(self, literal: str) -> bool:
        if found := self.sees(literal):
            self.at += len(literal)
        return found

    def need(self, *literals: str) -> None:
        for literal in literals:
            if literal == ANY_ID:
                self.match(_SPACE)
                self.match(_WORD)
            elif not self.takes(literal):
                raise MismatchError

    def word(self, choices: Collection[str]) -> str:
        """Takes one of these words, which is whole only once another character follows it."""
        self.match(_SPACE)
        word = self.match(_WORD)[0]
        if self.at == len(self.text) and any(choice.startswith(word) for choice in choices):
            raise IncompleteError
        if word not in choices:
            raise MismatchError
        return word

    def quoted(self, choices: Collection[str]) -> str:
        self.need('"')
        start = self.at
        word = self.word(choices)
        if not self.text.startswith(f'{word}"', start):
            raise MismatchError
        self.at += 1
        return word

    def json(self) -> Any:
        """Takes a JSON value. A malformed one looks unfinished, and is found out only when the answer ends."""
        self.match(_SPACE)
        try:
            value, self.at = _JSON.raw_decode(self.text, self.at)
        except (ValueError, RecursionError):
            raise IncompleteError from None
        return value

    def json_text(self) -> str:
        """Takes a JSON value, and returns it as it was written."""
        start = self.at
        self.json()
        return self.text[start : self.at].strip()

    def match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        """Takes a match that begins right here. Until there is one, the text is incomplete."""
        if not (match := pattern.match(self.text, self.at)):
            raise IncompleteError
        self.at = match.end()
        return match

    def until(self, literal: str) -> str:
        """Takes the text up to `literal` and that too, and returns the former."""
        if (end := self.text.find(literal, self.at)) < 0:
            raise IncompleteError
        text = self.text[self.at : end]
        self.at = end + len(literal)
        return text


def marks_of(special: Mapping[str, int]) -> dict[int, str]:
    """Maps special tokens to the text that is read for them."""
    return {token: MARK + spelling for spelling, token in special.items()}


def marked(text: str, special: Iterable[str]) -> str:
    """Marks the special tokens that a text spells."""
    spellings = "|".join(map(re.escape, sorted(special, key=len, reverse=True)))
    return re.sub(spellings, lambda found: MARK + found[0], text) if spellings else text


def unmarked(text: str, marks: Iterable[str]) -> str:
    """Removes the special tokens from a text."""
    if MARK not in text:
        return text
    for mark in sorted(marks, key=len, reverse=True):
        text = text.replace(mark, "")
    return text


def overlap(text: str, literal: str) -> int:
    """Measures the longest end of `text` that begins `literal`."""
    return next((size for size in range(min(len(text), len(literal) - 1), 0, -1) if text.endswith(literal[:size])), 0)
