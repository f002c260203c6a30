"""From logits to a token."""

import math

import numpy as np

from dsa_edge.bundle.layout import Array
from dsa_edge.errors import DsaEdgeError

_FIRST_CANDIDATES = 256


class Sampler:
    """Temperature, then top-k, then top-p. Temperature 0 is greedy, and top-k 0 is no limit."""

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

    def __call__(self, logits: Array) -> int:
        best = int(logits.argmax())  # a NaN, if there is one
        if not math.isfinite(logits[best]):
            raise DsaEdgeError("The model's logits are not finite. Export the bundle again, or try another back end.")
        if self._temperature == 0:
            return best
        tokens = _highest(logits, self._top_k) if 0 < self._top_k < len(logits) else np.arange(len(logits))
        weights = np.exp((logits[tokens] - logits[best]) / np.float32(max(self._temperature, 1e-20)))
        if self._top_p < 1:
            nucleus = _nucleus(weights, self._top_p)
            tokens, weights = tokens[nucleus], weights[nucleus]
        cumulative = weights.cumsum(dtype=np.float64)
        return int(tokens[cumulative.searchsorted(self._random.random() * cumulative[-1], side="right")])


def _highest(values: Array, count: int) -> Array:
    """The indices of the `count` highest values, from the highest down."""
    indices = np.sort(np.argpartition(values, -count)[-count:])
    ordered: Array = indices[np.argsort(-values[indices], kind="stable")]
    return ordered


def _nucleus(weights: Array, share: float) -> Array:
    """The fewest indices that hold `share` of the weight. It sorts no more of them than it must."""
    wanted, count = share * weights.sum(dtype=np.float64), _FIRST_CANDIDATES
    while True:
        indices = _highest(weights, min(count, len(weights)))
        enough = int(weights[indices].cumsum(dtype=np.float64).searchsorted(wanted)) + 1
        if enough <= count or count >= len(weights):
            return indices[:enough]
        count *= 8
