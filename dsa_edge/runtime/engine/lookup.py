"""Draft tokens from the text so far."""

from collections.abc import Sequence

import numpy as np

LONGEST_MATCH = 16  # tokens. A longer one counts as no better


class Lookup:
    """Prompt lookup: drafts an answer's next tokens from what followed the same tokens in its prompt or in itself."""

    def __init__(self, prompt: Sequence[int], room: int) -> None:
        """Indexes a prompt, with `room` for the most tokens that will be appended."""
        self._tokens = np.empty(len(prompt) + room, np.int32)
        self._length = max(len(prompt) - LONGEST_MATCH, 0)
        self._tokens[: self._length] = prompt[: self._length]
        self._matches = np.zeros(len(self._tokens), np.int8)  # how many tokens before each place equal the latest ones
        self._source = 0  # the place after the best match
        self.matched = 0  # that match's length
        for token in prompt[self._length :]:
            self.append(token)

    def append(self, token: int) -> None:
        """Adds a token and finds the longest match. Of equals it takes the one being followed, or else the latest."""
        places = np.flatnonzero(self._tokens[: self._length] == token)
        lengths = np.minimum(self._matches[places] + 1, LONGEST_MATCH)
        self._matches[: self._length + 1] = 0
        self._matches[places + 1] = lengths
        self._tokens[self._length] = token
        self._length += 1
        self.matched = int(lengths.max(initial=0))
        if self.matched:
            following = self._matches[self._source + 1] == self.matched
            self._source = self._source + 1 if following else int(places[lengths == self.matched][-1]) + 1

    def propose(self, count: int) -> list[int]:
        """Returns the tokens after the best match. A match that runs into the present repeats itself."""
        ahead: list[int] = self._tokens[self._source : self._length][:count].tolist() if self.matched else []
        return (ahead * count)[:count]
