"""The gated product, which SparseLinear and the heads share: its tensors, and its lowering to stock ONNX."""

import numpy as np
from onnx import TensorProto

from dsa_edge.description.tensors import Array
from dsa_edge.description.weights import GROUP, SCALE_TYPES, ZERO_POINT, WeightFormat, pack_nibbles
from dsa_edge.ops.lowering import Lowering
from dsa_edge.ops.mapping import in_memory
from dsa_edge.ops.operator import Attributes, ByAttribute, ElementTypes, Names

MATRIX_INPUTS: ElementTypes = {
    "codes": "int32",
    "scales": ByAttribute("scale_type", ("float16", "int32")),
    "scale_units": ByAttribute("scale_type", (None, "float")),
}
_STORED = "codes", "fine_codes", "scales", "scale_units"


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
        stored = {f"matrix.{key}": in_memory(g.weights[t[key]]) for key in _STORED if key in t}
        scales = self._format.unpack_scales(stored, "matrix")
        packed = self._format.packed_planes(stored, "matrix")
        planes = [self._format.unpack_plane(plane)[:, : self._outputs] for plane in packed]
        if not self._format.graded:
            return g("Add", self._product("joined", gated, planes[0], scales), g.weight(t["bias"]))

        first, second, *third = g.several("Split", len(planes), gated, [len(plane) for plane in planes], axis=1)
        # 2 * code - 3 is twice a lower plane's level. It is stored over the zero point, with half the plane's step.
        lower = [2 * plane + (ZERO_POINT - 3) for plane in planes[1:]]
        codes = np.concatenate([4 * planes[0] + planes[1], *lower[1:]])
        steps = np.concatenate([scales, scales[: self._fine // GROUP] / 8])
        joined = self._product("joined", g("Concat", first, *third, axis=1), codes, steps)
        rows = g("Shape", t["chances"], end=1)
        is_gated = g("Greater", g("ReduceMax", t["threshold"], [0, 1], keepdims=0), 0.0)
        gated_rows = g("Where", is_gated, rows, [0])
        skipped = g("Slice", g("Sub", second, first), [0], gated_rows, [0])
        padding = g("Concat", [0, 0], g("Sub", rows, gated_rows), [0], axis=0)
        correction = g("Pad", self._product("second", skipped, lower[0], scales / 2), padding)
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

    def _product(self, part: str, x: str, codes: Array, scales: Array) -> str:
        g = self._g
        name = f"{self._t['codes']}.{part}"
        repacked = pack_nibbles(codes.T).reshape(self._outputs, -1, GROUP // 2)
        operands = g.constant(name, repacked), g.constant(f"{name}.scales", scales.T)
        sizes = {"K": len(codes), "N": self._outputs, "bits": 4, "block_size": GROUP}
        return g("MatMulNBits", x, *operands, domain="com.microsoft", accuracy_level=g.accuracy_level, **sizes)
