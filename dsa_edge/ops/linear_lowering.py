"""The gated product, which SparseLinear and the heads share: its tensors, and its lowering to stock ONNX."""

import numpy as np
from onnx import TensorProto

from dsa_edge.description.tensors import Array, Tensors
from dsa_edge.description.weights import ACTIVATIONS, GROUP, SCALE_TYPES, ZERO_POINT, WeightFormat, pack_nibbles
from dsa_edge.ops.lowering import Lowering
from dsa_edge.ops.mapping import in_memory
from dsa_edge.ops.operator import Attributes, ByAttribute, ElementTypes, Names

MATRIX_INPUTS: ElementTypes = {
    "codes": "int32",
    "scales": ByAttribute("scale_type", ("float16", "int32")),
    "scale_units": ByAttribute("scale_type", (None, "float")),
}
STORED = "codes", "fine_codes", "scales", "scale_units"


class LoweredMatrix:
    """Lowers the gate and the product of one node."""

    def __init__(self, g: Lowering, t: Names, attributes: Attributes) -> None:
        self._g = g
        self._t = t
        self._format = WeightFormat(scale_type=SCALE_TYPES[attributes["scale_type"]], graded="chances" in t)
        self._inputs = len(g.weights[t["codes"]])
        self._fine = len(g.weights[t["fine_codes"]]) if "fine_codes" in t else 0
        self._outputs = g.weights[t["bias"]].size

    def gate(self, centred: str) -> tuple[str, str]:
        """Returns an input for each row of codes, or zero if it is skipped, and the bytes read, as [rows, 1]."""
        g = self._g
        t = self._t
        spread = self._spread(centred)
        sizes = self._spread(self._shared_sizes(centred)) if self._format.graded else g("Abs", centred)
        scores = g("Mul", sizes, g.weight(t["saliency"]))
        keep = g("Cast", g("GreaterOrEqual", scores, t["threshold"]), to=TensorProto.FLOAT)
        row_bytes = np.full((1, g.weights[t["saliency"]].size), self._format.row_bytes(self._outputs), np.float32)
        earlier = [t["reads"]] if "reads" in t else []
        return g("Mul", spread, keep), g("Gemm", keep, row_bytes, *earlier, transB=1)

    def product(self, gated: str) -> str:
        """Returns the planes' products plus the bias, by MatMulNBits, which wants 4-bit codes output-major.

        The first two planes are joined. A second product then takes the second plane out again where an input skips it,
        and has no rows unless some row is gated. The bias is a separate Add, since the CUDA provider of ONNX Runtime
        1.23 refuses it as an input. The CPU provider fuses the two again.
        """
        g = self._g
        t = self._t
        stored = {f"matrix.{key}": in_memory(g.weights[t[key]]) for key in STORED if key in t}
        if not self._format.graded:
            (codes,), scales = _unpacked(self._format, stored, self._outputs)
            return g("Add", nbits_product(g, f"{t['codes']}.joined", gated, codes, scales), g.weight(t["bias"]))

        sizes = self._format.plane_sizes(self._inputs, self._fine)
        first, second, *third = g.several("Split", len(sizes), gated, sizes, axis=1)
        whole, of_second = graded_operands(self._format, stored, self._outputs)
        joined = nbits_product(g, f"{t['codes']}.joined", g("Concat", first, *third, axis=1), *whole)
        rows = g("Shape", t["chances"], end=1)
        is_gated = g("Greater", g("ReduceMax", t["threshold"], [0, 1], keepdims=0), 0.0)
        gated_rows = g("Where", is_gated, rows, [0])
        skipped = g("Slice", g("Sub", second, first), [0], gated_rows, [0])
        padding = g("Concat", [0, 0], g("Sub", rows, gated_rows), [0], axis=0)
        correction = g("Pad", nbits_product(g, f"{t['codes']}.second", skipped, *of_second), padding)
        return g("Add", g("Add", joined, g.weight(t["bias"])), correction)

    def _spread(self, x: str) -> str:
        if not self._format.graded:
            return x
        third = [self._g("Slice", x, [0], [self._fine], [1])] if self._fine else []
        return self._g("Concat", x, x, *third, axis=1)

    def _shared_sizes(self, centred: str) -> str:
        g = self._g
        chances = self._t["chances"]
        shared = g("Sqrt", g("Gemm", chances, g("Mul", centred, centred), transA=1))
        return g("Where", g("Greater", chances, 0.0), shared, g("Abs", centred))


def graded_operands(
    form: WeightFormat, stored: Tensors, outputs: int
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Returns 4-bit codes and their scales twice: for the first two planes joined and any third, and for the second."""
    planes, scales = _unpacked(form, stored, outputs)
    # 2 * code - 3 is twice a lower plane's level. It is stored over the zero point, with half the plane's step.
    second, *third = (2 * plane + (ZERO_POINT - 3) for plane in planes[1:])
    codes = np.concatenate([4 * planes[0] + planes[1], *third])
    steps = np.concatenate([scales, scales[: len(codes) // GROUP - len(scales)] / 8])
    return (codes, steps), (second, scales / 2)


def nbits_product(g: Lowering, name: str, x: str, codes: Array, scales: Array) -> str:
    inputs, outputs = codes.shape
    repacked = pack_nibbles(codes.T).reshape(outputs, -1, GROUP // 2)
    operands = g.constant(name, repacked), g.constant(f"{name}.scales", scales.T)
    sizes = {"K": inputs, "N": outputs, "bits": 4, "block_size": GROUP}
    return g("MatMulNBits", x, *operands, domain="com.microsoft", accuracy_level=g.accuracy_level, **sizes)


def glu(g: Lowering, y: str, outputs: int, activation: int) -> str:
    """Joins each pair of outputs by an activation, if the attribute names one."""
    if not activation:
        return y
    gate, up = (g("Slice", y, [first], [outputs], [1], [2]) for first in (0, 1))
    is_gelu = ACTIVATIONS[activation] == "geglu"
    return g("Mul", g("Gelu", gate, approximate="tanh") if is_gelu else g("Mul", gate, g("Sigmoid", gate)), up)


def _unpacked(form: WeightFormat, stored: Tensors, outputs: int) -> tuple[list[Array], Array]:
    planes = [form.unpack_plane(plane)[:, :outputs] for plane in form.packed_planes(stored, "matrix")]
    return planes, form.unpack_scales(stored, "matrix")
