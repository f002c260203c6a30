"""From logits to a token: on the host, and the launch that does the same on a GPU.

It follows the graph and is no part of it, since a caller may want the logits themselves.
"""

import math
import struct
from typing import NamedTuple

import numpy as np

from dsa_edge.description.tensors import Array
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.launching import NULL, Buffer, Kernel, Launch

SAMPLING = struct.Struct("=fffi")  # sample.cu's Sampling
RESULT = struct.Struct("=if")  # its Result: the token, and the count of weights read
_FIRST_CANDIDATES = 256
_LARGEST_INT = 2**31 - 1
_LARGEST_FLOAT = 3e38
_NOT_FINITE = "The model's logits are not finite. Export the bundle again, or try another back end."


class Sampling(NamedTuple):
    """How one token is sampled: temperature, top-k, then top-p. `uniform`, from 0 to 1, picks among what is left."""

    temperature: float = 0.0
    top_p: float = 1.0
    uniform: float = 0.0
    top_k: int = 0

    def packed(self) -> bytes:
        temperature, top_p, uniform, top_k = self
        return SAMPLING.pack(min(temperature, _LARGEST_FLOAT), top_p, uniform, min(top_k, _LARGEST_INT))


def likeliest(logits: Array) -> int:
    best = int(logits.argmax())  # a NaN, if there is one
    if not math.isfinite(logits[best]):
        raise DsaEdgeError(_NOT_FINITE)
    return best


def sample(logits: Array, sampling: Sampling) -> int:
    best = likeliest(logits)
    if sampling.temperature == 0:
        return best
    tokens = highest(logits, sampling.top_k) if 0 < sampling.top_k < len(logits) else np.arange(len(logits))
    weights = np.exp((logits[tokens] - logits[best]) / np.float32(max(sampling.temperature, 1e-20)))
    if sampling.top_p < 1:
        nucleus = _nucleus(weights, sampling.top_p)
        tokens = tokens[nucleus]
        weights = weights[nucleus]
    cumulative = weights.cumsum(dtype=np.float64)
    return int(tokens[cumulative.searchsorted(sampling.uniform * cumulative[-1], side="right")])


def sample_launch(
    logits: Buffer, sampling: Buffer, reads: Buffer, result: Buffer, hidden: Buffer = NULL, hidden_out: Buffer = NULL
) -> Launch:
    """Returns the launch that samples on a GPU. It also copies the final `hidden` state, if it is given one.

    `logits` may have several rows. Every other buffer then has as many.
    """
    arguments = (logits, sampling, reads, result, hidden, hidden_out, sum(hidden.shape[-1:]), logits.shape[-1])
    return Launch(Kernel("sample.cu", "sample"), (math.prod(logits.shape[:-1]), 1), 1024, arguments)


def read_results(results: Array, rows: int, weights: int) -> tuple[list[int], list[float]]:
    """Returns each row's token, and the share of `weights` that it read."""
    tokens = []
    rates = []
    for row in range(rows):
        token, reads = RESULT.unpack_from(results.data, row * RESULT.size)
        if token < 0:
            raise DsaEdgeError(_NOT_FINITE)
        tokens.append(token)
        rates.append(reads / weights)
    return tokens, rates


def highest(values: Array, count: int) -> Array:
    """Returns the indices of the `count` highest values, from the highest down."""
    indices = np.sort(np.argpartition(values, -count)[-count:])
    ordered: Array = indices[np.argsort(-values[indices], kind="stable")]
    return ordered


def _nucleus(weights: Array, share: float) -> Array:
    """Returns the fewest indices that hold `share` of the weight. It sorts no more of them than it must."""
    wanted = share * weights.sum(dtype=np.float64)
    count = _FIRST_CANDIDATES
    while True:
        indices = highest(weights, min(count, len(weights)))
        enough = int(weights[indices].cumsum(dtype=np.float64).searchsorted(wanted)) + 1
        if enough <= count or count >= len(weights):
            return indices[:enough]
        count *= 8
