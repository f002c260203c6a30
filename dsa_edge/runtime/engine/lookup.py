"""Draft tokens from the text so far."""

from collections.abc import Sequence

LONGEST_MATCH = 16  # tokens. A longer one counts as no better


class Lookup:
    """Prompt lookup: drafts an answer's next tokens from what followed the same tokens in its prompt or in itself."""

    def __init__(self, prompt: Sequence[int]) -> None:
        self._text = "".join(map(chr, prompt))  # a character for each token, since a string is searched quickly
        self._source = 0  # the place after the best match
        self.matched = 0  # that match's length
        self._search()

    def append(self, token: int) -> None:
        """Adds a token and finds the longest match. Of equals it takes the one being followed, or else the latest."""
        self._text += chr(token)
        if self.matched and self._text[self._source] == self._text[-1]:
            self._source += 1
            self.matched = min(self.matched + 1, LONGEST_MATCH)
        else:
            self._search()

    def propose(self, count: int) -> list[int]:
        """Returns the tokens after the best match. A match that runs into the present repeats itself."""
        ahead = self._text[self._source : self._source + count] if self.matched else ""
        return list(map(ord, (ahead * count)[:count]))

    def _search(self) -> None:
        """Finds the latest of the longest matches. A longer match ends no later than a shorter, so one pass does."""
        self._source = len(self._text) - 1
        self.matched = 0
        for length in range(1, min(LONGEST_MATCH + 1, len(self._text))):
            start = self._text.rfind(self._text[-length:], 0, self._source)
            if start < 0:
                return
            self._source = start + length
            self.matched = length
