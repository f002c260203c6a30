"""The weight format: INT4 matrices with a scale for each group of inputs, and INT8 tables.

docs/bundle-format.md lists every tensor.
"""

from typing import Literal, TypeAlias

import numpy as np

from dsa_edge.description.tensors import Array, Tensors, TensorSpec, TensorSpecs, floats
from dsa_edge.records import Record

GROUP = 32  # inputs that share one INT4 scale
ZERO_POINT = 8  # a weight is (code - ZERO_POINT) * scale
INT8_LIMIT = 127

ScaleType: TypeAlias = Literal["float16", "int8"]


class WeightFormat(Record):
    """How an [inputs, outputs] matrix is stored. An INT8 scale is a multiple of its output's `scale_units`."""

    scale_type: ScaleType = "float16"

    def tensors(self, inputs: int, outputs: int) -> TensorSpecs:
        codes, groups = TensorSpec("int32", (inputs, outputs // 8)), inputs // GROUP
        if self.scale_type == "int8":
            scales = TensorSpec("int32", (groups, outputs // 4))
            return {"codes": codes, "scales": scales, "scale_units": floats(outputs)}
        return {"codes": codes, "scales": TensorSpec("float16", (groups, outputs))}

    def pack_scales(self, scales: Array) -> Tensors:
        """Rounds float [groups, outputs] scales to the stored type."""
        if self.scale_type == "int8":
            levels, units = to_int8(scales.astype(np.float32), axis=0)
            return {"scales": np.ascontiguousarray(levels).view(np.int32), "scale_units": units}
        return {"scales": scales.astype(np.float16)}

    def unpack_scales(self, tensors: Tensors, name: str) -> Array:
        """The float32 [groups, outputs] scales of the matrix `name`."""
        scales = tensors[f"{name}.scales"]
        if self.scale_type == "int8":
            scales = scales.view(np.int8) * tensors[f"{name}.scale_units"]
        return scales.astype(np.float32)

    def matrix(self, tensors: Tensors, name: str) -> Array:
        """The float32 [inputs, outputs] matrix `name`."""
        return dequantize(tensors[f"{name}.codes"], self.unpack_scales(tensors, name))


def table_tensors(tokens: int, hidden: int) -> TensorSpecs:
    return {"rows": TensorSpec("int32", (tokens, hidden // 4)), "row_scales": floats(tokens)}


def to_int8(values: Array, axis: int) -> tuple[Array, Array]:
    """INT8 levels, and the float32 unit at which the largest value along `axis` is 127."""
    units = np.maximum(np.abs(values).max(axis=axis) / INT8_LIMIT, 1e-30).astype(np.float32)
    return np.rint(values / np.expand_dims(units, axis)).astype(np.int8), units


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
    """The float32 [inputs, outputs] matrix that codes and float scales stand for."""
    matrix = unpack_codes(packed).astype(np.float32).reshape(len(scales), GROUP, -1)
    matrix -= ZERO_POINT
    matrix *= scales.astype(np.float32)[:, None]
    return matrix.reshape(len(packed), -1)


def pack_table(matrix: Array) -> tuple[Array, Array]:
    """float [tokens, hidden] -> INT8 rows as int32 [tokens, hidden / 4], and a float32 scale a row."""
    rows, scales = to_int8(matrix, axis=1)
    return rows.view(np.int32), scales


def pack_levels(matrix: Array) -> Tensors:
    """float [outputs, inputs] -> the encoder's INT8 matrix, whose bytes hold levels plus 128, and its units."""
    levels, units = to_int8(matrix, axis=1)
    return {"levels": (levels.view(np.uint8) ^ 128).view(np.int32), "units": units}


def unpack_levels(levels: Array, units: Array) -> Array:
    """The float32 matrix that `pack_levels`'s results stand for."""
    return unpack_table(levels.view(np.uint8) ^ 128, units)


def unpack_table(rows: Array, scales: Array) -> Array:
    """The float32 matrix that `pack_table`'s results stand for."""
    matrix: Array = rows.view(np.int8) * scales[..., None]
    return matrix
