"""The weight format, and the projections and the head that are stored in it.

docs/bundle-format.md lists every tensor.
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

import numpy as np

from dsa_edge.description.tensors import Array, Tensors, TensorSpec, TensorSpecs, floats, ints, prefixed, round_up
from dsa_edge.records import Record

GROUP = 32  # inputs that share one INT4 scale
ZERO_POINT = 8  # a weight is (code - ZERO_POINT) * scale
INT8_LIMIT = 127
BUCKETS = 1024  # tokens that the head rescores, unless the architecture says otherwise

ScaleType: TypeAlias = Literal["float16", "int8"]
# Each pair of outputs (gate, up) becomes the SiLU or the GELU of gate, times up.
GluType: TypeAlias = Literal["swiglu", "geglu"]
ActivationType: TypeAlias = Literal["none", GluType]
SCALE_TYPES: tuple[ScaleType, ...] = get_args(ScaleType)
ACTIVATIONS: tuple[ActivationType, ...] = get_args(ActivationType)


class WeightFormat(Record):
    """How an [inputs, outputs] matrix is stored. An INT8 scale is a multiple of its output's `scale_units`."""

    scale_type: ScaleType = "float16"

    def tensors(self, inputs: int, outputs: int) -> TensorSpecs:
        codes = ints(inputs, outputs // 8, role="codes")
        groups = inputs // GROUP
        if self.scale_type == "int8":
            return {"codes": codes, "scales": ints(groups, outputs // 4, role="scales"), "scale_units": floats(outputs)}
        return {"codes": codes, "scales": TensorSpec("float16", (groups, outputs), "scales")}

    def attributes(self) -> dict[str, int]:
        """Returns the format as the attributes of a node."""
        return {"scale_type": SCALE_TYPES.index(self.scale_type)}

    def pack_scales(self, scales: Array) -> Tensors:
        """Rounds float [groups, outputs] scales to the stored type."""
        if self.scale_type == "int8":
            levels, units = to_int8(scales.astype(np.float32), axis=0)
            return {"scales": np.ascontiguousarray(levels).view(np.int32), "scale_units": units}
        return {"scales": scales.astype(np.float16)}

    def unpack_scales(self, tensors: Tensors, name: str) -> Array:
        """Returns the float32 [groups, outputs] scales of the matrix `name`."""
        scales = tensors[f"{name}.scales"]
        if self.scale_type == "int8":
            scales = scales.view(np.int8) * tensors[f"{name}.scale_units"]
        return scales.astype(np.float32)

    def matrix(self, tensors: Tensors, name: str) -> Array:
        """Returns the float32 [inputs, outputs] matrix `name`."""
        return dequantize(tensors[f"{name}.codes"], self.unpack_scales(tensors, name))


@dataclass(frozen=True)
class Projection:
    """A gated INT4 product, with what comes directly before and after it."""

    name: str  # within its layer
    inputs: int
    outputs: int
    format: WeightFormat
    norm: bool = False  # its input passes through RMSNorm
    activation: ActivationType = "none"
    residual: bool = False  # its output is added to the residual stream
    post_norm: bool = False  # its output passes through RMSNorm before that

    def tensors(self) -> TensorSpecs:
        specs = {"norm": floats(self.inputs, role="norm")} if self.norm else {}
        specs |= self.format.tensors(self.inputs, self.outputs)
        specs |= {"mean": floats(self.inputs), "saliency": floats(self.inputs), "bias": floats(self.outputs)}
        if self.post_norm:
            specs["post_norm"] = floats(self.outputs, role="norm")
        return prefixed(self.name, specs)


@dataclass(frozen=True)
class Head:
    """The LM head. It scores every token in INT4, then rescores each bucket's best token from an INT8 table."""

    hidden: int
    vocabulary: int
    format: WeightFormat
    table: str  # the name of that table
    buckets: int
    gated: bool = False  # the INT4 scan can drop inputs, as a projection does
    name: str = "head"

    @property
    def outputs(self) -> int:
        """The columns of the scan, which is padded to whole groups."""
        return round_up(self.vocabulary, GROUP)

    def tensors(self) -> TensorSpecs:
        specs = self.format.tensors(self.hidden, self.outputs)
        specs |= {"norm": floats(self.hidden, role="norm"), "mean": floats(self.hidden), "bias": floats(self.outputs)}
        if self.gated:
            specs["saliency"] = floats(self.hidden)
        return prefixed(self.name, specs)


def table_tensors(tokens: int, hidden: int) -> TensorSpecs:
    return {"rows": ints(tokens, hidden // 4, role="table"), "row_scales": floats(tokens, role="table_scales")}


def to_int8(values: Array, axis: int) -> tuple[Array, Array]:
    """Returns INT8 levels, and the float32 unit at which the largest value along `axis` is 127."""
    units = np.maximum(np.abs(values).max(axis=axis) / INT8_LIMIT, 1e-30).astype(np.float32)
    return np.rint(values / np.expand_dims(units, axis)).astype(np.int8), units


def pack_nibbles(codes: Array) -> Array:
    """Packs uint8 values from 0 to 15 two to a byte, the first of each pair in the low bits."""
    return np.ascontiguousarray(codes[..., 0::2] | (codes[..., 1::2] << 4), dtype=np.uint8)


def pack_codes(codes: Array) -> Array:
    """Packs uint8 [inputs, outputs] into int32 [inputs, outputs / 8], so that each input is one run of bytes."""
    return pack_nibbles(codes).view(np.int32)


def unpack_codes(packed: Array) -> Array:
    """Undoes `pack_codes`."""
    pairs = packed.view(np.uint8)
    return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(packed), -1)


def dequantize(packed: Array, scales: Array) -> Array:
    """Returns the float32 [inputs, outputs] matrix that codes and float scales stand for."""
    matrix = unpack_codes(packed).astype(np.float32).reshape(len(scales), GROUP, -1)
    matrix -= ZERO_POINT
    matrix *= scales.astype(np.float32)[:, None]
    return matrix.reshape(len(packed), -1)


def pack_table(matrix: Array) -> tuple[Array, Array]:
    """Rounds float [tokens, hidden] to INT8 rows, as int32 [tokens, hidden / 4], and a float32 scale a row."""
    rows, scales = to_int8(matrix, axis=1)
    return rows.view(np.int32), scales


def pack_levels(matrix: Array) -> Tensors:
    """Rounds float [outputs, inputs] to the encoder's INT8 matrix, whose bytes hold levels plus 128, and its units."""
    levels, units = to_int8(matrix, axis=1)
    return {"levels": (levels.view(np.uint8) ^ 128).view(np.int32), "units": units}


def unpack_levels(levels: Array, units: Array) -> Array:
    """Returns the float32 matrix that `pack_levels`'s results stand for."""
    return unpack_table(levels.view(np.uint8) ^ 128, units)


def unpack_table(rows: Array, scales: Array) -> Array:
    """Returns the float32 matrix that `pack_table`'s results stand for."""
    matrix: Array = rows.view(np.int8) * scales[..., None]
    return matrix
