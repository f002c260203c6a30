"""A request's sampling settings, and its random numbers."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dsa_edge.description.tensors import Array
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.sample import Sampling, sample


class Logprob(NamedTuple):
    """A token's log-probability as the model gives it, before anything that the request does to the logits."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


class Sampler:
    """Samples by temperature, then top-k, then top-p. Temperature 0 is greedy, and top-k 0 is no limit."""

    latest: Logprob | None = None  # of the token that it chose last, if it reports them

    def __init__(self, temperature: float = 0.0, top_k: int = 0, top_p: float = 1.0, seed: int | None = None) -> None:
        for name, value, valid, wanted in (
            ("temperature", temperature, 0 <= temperature < math.inf, "0 or more"),
            ("top-k", top_k, top_k >= 0, "0 (no limit) or more"),
            ("top-p", top_p, 0 < top_p <= 1, "above 0 and at most 1"),
            ("seed", seed, seed is None or seed >= 0, "0 or more"),
        ):
            if not valid:
                raise DsaEdgeError(f"The {name} {value} is out of range. It must be {wanted}.")
        self.temperature = temperature
        self._top_k = top_k
        self._top_p = top_p
        self._greedy = None if temperature else Sampling(0.0, top_p, 0.0, top_k)
        self._random = np.random.default_rng(seed)
        self._shown = deque[Sampling]()  # by `upcoming`, and not yet used for a token

    @property
    def needs_logits(self) -> bool:
        """Whether the next token must be chosen on the host."""
        return False

    @property
    def needs_whole_head(self) -> bool:
        """Whether the head must scan ungated, since a grammar or a bias can make any token the winner."""
        return self.needs_logits

    def stops_at(self, token: int) -> bool:
        """Whether the token that it has just chosen ends the answer."""
        return False

    def next_sampling(self) -> Sampling:
        """Returns the settings for the next token, and uses up its random number."""
        return self._shown.popleft() if self._shown else self._new_sampling()

    def upcoming(self, count: int) -> list[Sampling]:
        """Returns what `next_sampling` will give. A rejected draft thus uses up no random number."""
        while len(self._shown) < count:
            self._shown.append(self._new_sampling())
        return list(self._shown)[:count]

    def certain_tokens(self) -> Sequence[int]:
        """Returns the next tokens, as far as they do not depend on the logits."""
        return ()

    def __call__(self, logits: Array) -> int:
        return sample(logits, self.next_sampling())

    def _new_sampling(self) -> Sampling:
        return self._greedy or Sampling(self.temperature, self._top_p, self._random.random(), self._top_k)
