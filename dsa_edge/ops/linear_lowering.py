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
        self._stored = {f"matrix.{key}": in_memory(g.weights[t[key]]) for key in STORED if key in t}

    def product(self, x: str) -> str:
        """Returns an INT4 matrix's product plus the bias, by MatMulNBits, which wants 4-bit codes output-major.

        The bias is a separate Add, since the CUDA provider of ONNX Runtime 1.23 refuses it as an input. The CPU
        provider fuses the two again.
        """
        (codes,), scales = _unpacked(self._format, self._stored, self._outputs)
        return self._biased_product(x, codes, scales)

    def gated_product(self, centred: str) -> tuple[str, str]:
        """Returns the product without the rows of codes that the gate skips, and the bytes read, as [rows, 1].

        The first two planes are joined. A second product then takes the second plane out again where an input skips it.
        A run with no gated row needs neither that nor the gate.
        """
        g = self._g
        t = self._t
        if not self._format.graded:
            keep = self._keep(g("Abs", centred))
            return self.product(g("Mul", centred, keep)), self._reads(keep)
        whole, of_second = graded_operands(self._format, self._stored, self._outputs)
        shares = g("Greater", t["chances"], 0.0)  # outside the branch, so that all layers have one

        def gated() -> list[str]:
            keep = self._keep(self._spread(self._shared_sizes(centred, shares), 2))
            sizes = self._format.plane_sizes(self._inputs, self._fine)
            first, second, *third = g.several(
                "Split", len(sizes), g("Mul", self._spread(centred, 2), keep), sizes, axis=1
            )
            correction = nbits_product(g, f"{t['codes']}.second", g("Sub", second, first), *of_second)
            return [g("Concat", first, *third, axis=1), correction, self._reads(keep)]

        def ungated() -> list[str]:
            size = float(g.weights[t["saliency"]].size * self._format.row_bytes(self._outputs))
            return [self._spread(centred, 1), g("Identity", 0.0), g("Add", t["reads"], size)]

        is_gated = g("Greater", g("ReduceMax", t["threshold"], [0, 1], keepdims=0), 0.0)
        joined, correction, reads = g.choose_several(is_gated, gated, ungated)
        return g("Add", self._biased_product(joined, *whole), correction), reads

    def _biased_product(self, x: str, codes: Array, scales: Array) -> str:
        g = self._g
        return g("Add", nbits_product(g, f"{self._t['codes']}.joined", x, codes, scales), g.weight(self._t["bias"]))

    def _keep(self, sizes: str) -> str:
        """Returns 1 for each row of codes that is read, and 0 for the others."""
        g = self._g
        scores = g("Mul", sizes, g.weight(self._t["saliency"]))
        return g("Cast", g("GreaterOrEqual", scores, self._t["threshold"]), to=TensorProto.FLOAT)

    def _reads(self, keep: str) -> str:
        t = self._t
        row_bytes = np.full((1, self._g.weights[t["saliency"]].size), self._format.row_bytes(self._outputs), np.float32)
        earlier = [t["reads"]] if "reads" in t else []
        return self._g("Gemm", keep, row_bytes, *earlier, transB=1)

    def _spread(self, x: str, copies: int) -> str:
        """Returns so many copies of the inputs, and then those that have a third plane."""
        third = [self._g("Slice", x, [0], [self._fine], [1])] if self._fine else []
        return self._g("Concat", *[x] * copies, *third, axis=1)

    def _shared_sizes(self, centred: str, shares: str) -> str:
        g = self._g
        shared = g("Sqrt", g("Gemm", self._t["chances"], g("Mul", centred, centred), transA=1))
        return g("Where", shares, shared, g("Abs", centred))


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
