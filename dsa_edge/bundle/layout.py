"""How weights are packed. docs/bundle-format.md lists every tensor."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Tensors: TypeAlias = dict[str, Array]

GROUP = 32  # inputs that share one INT4 scale
ZERO_POINT = 8  # a weight is (code - ZERO_POINT) * scale
TILE = 8  # keys that the router takes or leaves together
FORCED_TILES = 3  # the first tile and the last two are read on top of the budget
POOL = 4  # keys that the small router averages into one sketch
RANK = 16  # INT8 values in a key's sketch
ALWAYS, NEVER = 1e38, -1e38  # as a cutoff, when a block is bypassed. A threshold of ALWAYS drops every input
PROJECTIONS = ("qkv", "out", "gate_up", "down")


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def pack_nibbles(codes: Array) -> Array:
    """uint8 [..., n] in 0..15 -> uint8 [..., n / 2], the first of each pair in the low bits."""
    return np.ascontiguousarray(codes[..., 0::2] | (codes[..., 1::2] << 4), dtype=np.uint8)


def pack_codes(codes: Array) -> Array:
    """uint8 [inputs, outputs] -> int32 [inputs, outputs / 8]: each input is one run of bytes."""
    return pack_nibbles(codes).view(np.int32)


def unpack_codes(packed: Array) -> Array:
    """The inverse of `pack_codes`."""
    pairs = packed.view(np.uint8)
    return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(packed), -1)


def dequantize(packed: Array, scales: Array) -> Array:
    """The float32 [inputs, outputs] matrix that codes and scales stand for."""
    matrix = unpack_codes(packed).astype(np.float32).reshape(len(scales), GROUP, -1)
    matrix -= ZERO_POINT
    matrix *= scales.astype(np.float32)[:, None]
    return matrix.reshape(len(packed), -1)


def pack_table(matrix: Array) -> tuple[Array, Array]:
    """float [tokens, hidden] -> INT8 rows as int32 [tokens, hidden / 4], and a float32 scale a row."""
    scales = np.maximum(np.abs(matrix).max(axis=1) / 127, 1e-30).astype(np.float32)
    return np.rint(matrix / scales[:, None]).astype(np.int8).view(np.int32), scales


def unpack_table(rows: Array, scales: Array) -> Array:
    """The float32 matrix that `pack_table`'s results stand for."""
    matrix: Array = rows.view(np.int8) * scales[:, None]
    return matrix


def prefixed(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}
