"""Finds a request's stop strings in an answer's text."""

from collections.abc import Mapping, Sequence

from dsa_edge.runtime.chat.markup import MARK, marked, marks_of, overlap


class StopStrings:
    """`special` are the special tokens that they spell. Each matches as that token, and spelled out too."""

    def __init__(self, stops: Sequence[str], special: Mapping[str, int]) -> None:
        self.marks = marks_of(special)
        self.tokens = {token for spelling, token in special.items() if spelling in stops}  # each a whole stop string
        self.found = False
        # Here such a token is one surrogate, so that no stop string matches a part of its spelling.
        longest_first = sorted(self.marks.values(), key=len, reverse=True)
        self._surrogates = {mark: chr(ord(MARK) + number) for number, mark in enumerate(longest_first, 1)}
        self._invisible = dict.fromkeys(map(ord, self._surrogates.values()))
        self._stops = {*stops, *(self._folded(marked(stop, special)) for stop in stops)}
        self._held = ""

    def read(self, text: str) -> str:
        """The text that is now certain to come before any of them."""
        held = self._held + self._folded(text)
        starts = [held.index(stop) for stop in self._stops if stop in held]
        self.found = bool(starts)
        certain = min(starts, default=len(held) - max((overlap(held, stop) for stop in self._stops), default=0))
        self._held = "" if self.found else held[certain:]
        return held[:certain].translate(self._invisible)

    def finish(self) -> str:
        """What was held back."""
        held = self._held
        self._held = ""
        return held.translate(self._invisible)

    def _folded(self, text: str) -> str:
        for mark, surrogate in self._surrogates.items():
            text = text.replace(mark, surrogate)
        return text
