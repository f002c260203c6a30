"""A request's sampling settings, and its random numbers."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dsa_edge.description.tensors import Array
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.sample import Draw, pick


class Logprob(NamedTuple):
    """The model's own, before anything that the request does to the logits."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


class Sampler:
    """Temperature, then top-k, then top-p. Temperature 0 is greedy, and top-k 0 is no limit."""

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
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._random = np.random.default_rng(seed)
        self._uniforms = deque[float]()  # that `upcoming` has shown, and no token has used yet

    @property
    def temperature(self) -> float:
        return self._temperature

    @property
    def needs_logits(self) -> bool:
        """Whether the next token must be chosen on the host."""
        return False

    @property
    def needs_whole_head(self) -> bool:
        """A grammar or a bias can make any token the winner, so every token then gets the head's whole scan."""
        return self.needs_logits

    def stops_at(self, token: int) -> bool:
        """Whether the token that it has just chosen ends the answer."""
        return False

    def draw(self) -> Draw:
        """The settings for the next token, for a back end that samples by itself."""
        return self._draw(self._uniforms.popleft() if self._uniforms else self._uniform())

    def upcoming(self, count: int) -> list[Draw]:
        """What `draw` will give next. A rejected draft thus uses up no random number."""
        self._uniforms.extend(self._uniform() for _ in range(count - len(self._uniforms)))
        return [self._draw(self._uniforms[index]) for index in range(count)]

    def certain_tokens(self) -> Sequence[int]:
        """The next tokens, as far as they do not depend on the logits."""
        return ()

    def __call__(self, logits: Array) -> int:
        return pick(logits, self.draw())

    def _uniform(self) -> float:
        return self._random.random() if self._temperature else 0.0

    def _draw(self, uniform: float) -> Draw:
        return Draw(self._temperature, self._top_p, uniform, self._top_k)
