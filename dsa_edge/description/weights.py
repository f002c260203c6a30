"""The weight format, and the projections and the head that are stored in it.

docs/bundle-format.md lists every tensor.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from dsa_edge.description.tensors import Array, Tensors, TensorSpec, TensorSpecs, floats, ints, prefixed, round_up
from dsa_edge.records import Record

GROUP = 32  # inputs that share one scale
ZERO_POINT = 8  # a weight is (code - ZERO_POINT) * scale, for a code of 4 bits
MIN_BITS = 4  # this and the next bound the mean bits that a graded model stores for a weight
MAX_BITS = 6
PIECE = 64  # outputs in 16 bytes of a plane, which is what a thread copies. A row is padded to whole pieces
_RUN_BYTES = 64  # the first two planes take turns in runs of this size, so that a cache line holds one of each
INT8_LIMIT = 127
BUCKETS = 1024  # tokens that the head rescores, unless the architecture says otherwise

ScaleType: TypeAlias = Literal["float16", "int8"]
# Each pair of outputs (gate, up) becomes the SiLU or the GELU of gate, times up.
GluType: TypeAlias = Literal["swiglu", "geglu"]
ActivationType: TypeAlias = Literal["none", GluType]
SCALE_TYPES: tuple[ScaleType, ...] = get_args(ScaleType)
ACTIVATIONS: tuple[ActivationType, ...] = get_args(ActivationType)


class Plane(NamedTuple):
    """What a plane's codes add to a weight, in units of its scale."""

    step: float
    zero: float

    def levels(self, codes: Array) -> Array:
        return self.step * (codes - self.zero)


# The first two sum to a 4-bit code less ZERO_POINT. Without its later planes, a weight is in the middle of their range.
GRADED_PLANES = Plane(4.0, 1.625), Plane(1.0, 1.5), Plane(0.25, 1.5)


class WeightFormat(Record):
    """How an [inputs, outputs] matrix is stored. An INT8 scale is a multiple of its output's `scale_units`.

    The gate reads or skips whole rows of codes. A plain matrix has one row of 4-bit codes for each input. A `graded`
    one cuts those into two planes of 2 bits, and its first few inputs, the fine ones, have a third plane. The matrix is
    the sum of its planes, and each input has a row in each of its planes.
    """

    scale_type: ScaleType = "float16"
    graded: bool = False

    def plane_sizes(self, inputs: int, fine: int) -> tuple[int, ...]:
        """Returns the rows of each plane. Those belong to the first so many inputs."""
        if not self.graded:
            return (inputs,)
        return (inputs, inputs, fine) if fine else (inputs, inputs)

    @property
    def planes(self) -> tuple[Plane, ...]:
        """Each plane that a matrix can have, from the high bits down."""
        return GRADED_PLANES if self.graded else (Plane(1.0, ZERO_POINT),)

    def row_bytes(self, outputs: int) -> int:
        """Returns the size of one row of one plane."""
        return round_up(outputs, PIECE) // 4 if self.graded else outputs // 2

    def tensors(self, inputs: int, outputs: int, fine: int = 0) -> TensorSpecs:
        words = self.row_bytes(outputs) // 4
        specs = {"codes": ints(inputs, 2 * words if self.graded else words, role="codes")}
        if fine:
            specs |= {"fine_codes": ints(fine, words, role="codes"), "order": ints(inputs)}
        groups = inputs // GROUP
        if self.scale_type == "int8":
            return specs | {"scales": ints(groups, outputs // 4, role="scales"), "scale_units": floats(outputs)}
        return specs | {"scales": TensorSpec("float16", (groups, outputs), "scales")}

    def pack_planes(self, planes: Sequence[Array]) -> Tensors:
        """Packs each plane's uint8 [rows, outputs] codes."""
        if not self.graded:
            return {"codes": pack_codes(planes[0])}
        high, low, *fine = map(_pack_crumbs, planes)
        starts = range(0, high.shape[1], _RUN_BYTES)
        runs = [plane[:, start : start + _RUN_BYTES] for start in starts for plane in (high, low)]
        packed = {"codes": np.concatenate(runs, axis=1).view(np.int32)}
        if fine:
            packed["fine_codes"] = fine[0].view(np.int32)
        return packed

    def packed_planes(self, tensors: Tensors, name: str) -> list[Array]:
        """Returns each plane of the matrix or stack `name` by itself, as uint8 [..., rows, row bytes]."""
        codes = tensors[f"{name}.codes"].view(np.uint8)
        if not self.graded:
            return [codes]
        pairs = np.split(codes, range(2 * _RUN_BYTES, codes.shape[-1], 2 * _RUN_BYTES), axis=-1)
        halves = zip(*(np.split(pair, 2, axis=-1) for pair in pairs), strict=True)
        fine = tensors.get(f"{name}.fine_codes")
        return [np.concatenate(runs, axis=-1) for runs in halves] + ([] if fine is None else [fine.view(np.uint8)])

    def unpack_plane(self, packed: Array) -> Array:
        """Returns the uint8 codes of one of `packed_planes`, with any padding past the last output."""
        bits = 2 if self.graded else 4
        fields = [(packed >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
        return np.stack(fields, axis=-1).reshape(len(packed), -1)

    def attributes(self) -> dict[str, int]:
        """Returns the format as the attributes of a node."""
        return {"scale_type": SCALE_TYPES.index(self.scale_type)}

    def pack_scales(self, scales: Array) -> Tensors:
        """Rounds float [..., groups, outputs] scales to the stored type."""
        if self.scale_type == "int8":
            levels, units = to_int8(scales.astype(np.float32), axis=-2)
            return {"scales": np.ascontiguousarray(levels).view(np.int32), "scale_units": units}
        return {"scales": scales.astype(np.float16)}

    def unpack_scales(self, tensors: Tensors, name: str) -> Array:
        """Returns the float32 [..., groups, outputs] scales of the matrix or stack `name`."""
        scales = tensors[f"{name}.scales"]
        if self.scale_type == "int8":
            scales = scales.view(np.int8) * tensors[f"{name}.scale_units"][..., None, :]
        return scales.astype(np.float32)

    def matrix(self, tensors: Tensors, name: str) -> Array:
        """Returns the float32 [inputs, outputs] matrix `name`, with its inputs in their stored order."""
        scales = self.unpack_scales(tensors, name)
        outputs = scales.shape[1]
        levels = np.zeros((GROUP * len(scales), outputs), np.float32)
        for plane, packed in zip(self.planes, self.packed_planes(tensors, name), strict=False):
            levels[: len(packed)] += plane.levels(self.unpack_plane(packed)[:, :outputs].astype(np.float32))
        matrix: Array = levels.reshape(len(scales), GROUP, outputs) * scales[:, None]
        return matrix.reshape(-1, outputs)


@dataclass(frozen=True)
class Projection:
    """A gated product, with what comes directly before and after it.

    With `fine` inputs, it takes its inputs in the `order` that puts those first. Only its norm comes before that.
    With `experts`, it is a stack of so many matrices behind one norm, and a row takes the `chosen` ones.
    """

    name: str  # within its layer
    inputs: int
    outputs: int
    format: WeightFormat
    norm: bool = False  # its input passes through RMSNorm
    activation: ActivationType = "none"
    residual: bool = False  # its output is added to the residual stream
    post_norm: bool = False  # its output passes through RMSNorm before that
    gain: bool = False  # the stream is then multiplied by a learnt number
    fine: int = 0  # inputs that have a third plane
    experts: int = 0
    chosen: int = 1
    int8_prefill: bool = False

    @property
    def plane_sizes(self) -> tuple[int, ...]:
        return self.format.plane_sizes(self.inputs, self.fine)

    @property
    def row_bytes(self) -> int:
        return self.format.row_bytes(self.outputs)

    @property
    def code_bytes(self) -> int:
        """The size of the codes that one row can read."""
        return self.chosen * sum(self.plane_sizes) * self.row_bytes

    @property
    def active_weights(self) -> int:
        return self.chosen * self.inputs * self.outputs

    @property
    def stored_weights(self) -> int:
        return max(self.experts, 1) * self.inputs * self.outputs

    def attributes(self, epsilon: float) -> dict[str, float]:
        """Returns the attributes that any node of a gated product has."""
        own = {
            "norm": int(self.norm),
            "planes": len(self.plane_sizes),
            "activation": ACTIVATIONS.index(self.activation),
            "int8_prefill": int(self.int8_prefill),
        }
        return {**own, "epsilon": epsilon, **self.format.attributes()}

    def matrix_tensors(self) -> TensorSpecs:
        """Returns the tensors of one matrix, of which each expert has its own."""
        specs = self.format.tensors(self.inputs, self.outputs, self.fine)
        return specs | {
            "mean": floats(self.inputs),
            "saliency": floats(sum(self.plane_sizes)),
            "bias": floats(self.outputs),
        }

    def tensors(self) -> TensorSpecs:
        specs = {"norm": floats(self.inputs, role="norm")} if self.norm else {}
        for name, spec in self.matrix_tensors().items():
            specs[name] = spec._replace(shape=(self.experts, *spec.shape)) if self.experts else spec
        if self.post_norm:
            specs["post_norm"] = floats(self.outputs, role="norm")
        if self.gain:
            specs["gain"] = floats(1, role="norm")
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
    soft_cap: float | None = None  # every logit ends as this times the tanh of its share of it
    name: str = "head"

    @property
    def outputs(self) -> int:
        """The columns of the scan, which is padded to whole groups."""
        return round_up(self.vocabulary, GROUP)

    @property
    def code_bytes(self) -> int:
        return self.hidden * self.format.row_bytes(self.outputs)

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


def _pack_crumbs(codes: Array) -> Array:
    """Packs uint8 [rows, outputs] values from 0 to 3 four to a byte, the first in the low bits, in whole pieces."""
    codes = np.pad(codes, ((0, 0), (0, -codes.shape[1] % PIECE)))
    return np.ascontiguousarray(codes[:, 0::4] | codes[:, 1::4] << 2 | codes[:, 2::4] << 4 | codes[:, 3::4] << 6)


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
