"""A histogram of the gate's scores, whose size does not grow with the number of scores."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from dsa_edge.description.tensors import Array, Tensors

_DROPPED_BITS = 15  # a bin is an FP32's exponent and 8 bits of its mantissa, so it is at most 0.4% wide
_BINS = 1 << (31 - _DROPPED_BITS)


class ScoreCurve(NamedTuple):
    """What a threshold skips. It is linear between these points."""

    scores: Array
    skipped: Array  # the share of the codes with a lower score
    costs: Array  # the KL that skipping those should cost, up to a factor

    def threshold_for(self, rate: float) -> float:
        return float(np.interp(1 - rate, self.skipped, self.scores))

    def rate_at(self, threshold: float) -> float:
        return 1 - float(np.interp(threshold, self.scores, self.skipped))


class ScoreHistogram:
    """Counts each projection's bytes of codes by their score."""

    def __init__(self) -> None:
        self._bytes: Tensors = defaultdict(lambda: np.zeros(_BINS, np.int64))

    def add(self, projection: str, scores: Array, row_bytes: int) -> None:
        bins = np.abs(scores, dtype=np.float32).view(np.int32) >> _DROPPED_BITS
        np.add.at(self._bytes[projection], bins, row_bytes)

    def curve(self, ungated: Collection[str] = ()) -> ScoreCurve:
        """Returns a point for both edges of each bin in use. The `ungated` projections are never skipped."""
        total = sum(counts.sum() for counts in self._bytes.values())
        shares = np.zeros(_BINS)
        for name, counts in self._bytes.items():
            if name not in ungated:
                shares += counts / total
        used = np.flatnonzero(shares)
        bits = np.stack([used, used + 1], axis=1).astype(np.int32) << _DROPPED_BITS
        edges = bits.view(np.float32).astype(np.float64)
        costs = shares[used] * edges.mean(axis=1) ** 2
        return ScoreCurve(edges.ravel(), _sums_at_edges(shares[used]), _sums_at_edges(costs))


def _sums_at_edges(values: Array) -> Array:
    """Returns the running sum before and after each value."""
    return np.concatenate([[0], values.cumsum()]).repeat(2)[1:-1]
