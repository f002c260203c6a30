"""Bypass: for each row, the threshold of one FFN block.

    cost = relu(RMSNorm(x) @ first.T + first_bias) @ second[:-1] + second[-1]

predicts the logarithm of what skipping the block would cost. A row whose cost is under its own cutoff for this
`layer` gets a threshold that no input passes. The block's output is then its last bias, which is its mean. Every
other row keeps its `threshold`.
"""

import numpy as np

from dsa_edge.ops.launching import Buffer, Kernel, Launch, Launcher, Workspace
from dsa_edge.ops.lowering import Lowering
from dsa_edge.ops.operator import FLOAT, INT, Attributes, Buffers, Names, Operator, Shapes
from dsa_edge.ops.step import ALWAYS


def _output_shapes(t: Shapes, _: Attributes) -> Shapes:
    return {"threshold_out": (t["x"][0], 1)}


def _lower(g: Lowering, t: Names, attributes: Attributes) -> None:
    x = g("RMSNormalization", t["x"], g.weight(t["norm"]), epsilon=attributes["epsilon"])
    first = g.weight(t["first"], lambda weight: weight.T.astype(np.float32))
    second = g.weights[t["second"]]
    units = g("Relu", g("Gemm", x, first, g.weight(t["first_bias"])))
    cost = g("Gemm", units, second[:-1, None], second[-1:])
    cheap = g("Less", cost, g("Gather", t["cutoffs"], [attributes["layer"]], axis=1))
    g.define(t["threshold_out"], g("Where", cheap, ALWAYS, t["threshold"]))


def _launch(gpu: Launcher, t: Buffers, attributes: Attributes, _: Workspace) -> None:
    rows = t["x"].shape[0]
    units, hidden = t["first"].shape
    cutoff = Buffer(t["cutoffs"].address + 4 * attributes["layer"])
    gate = t["first"], t["first_bias"], t["second"], t["threshold_out"], hidden, t["cutoffs"].shape[1]
    arguments = (t["x"], t["norm"], t["threshold"], cutoff, *gate, attributes["epsilon"])
    gpu.launch(Launch(Kernel("bypass.cu", "bypass", (("UNITS", units),)), (rows, 1), 512, arguments))


BYPASS = Operator(
    name="Bypass",
    doc=__doc__,
    inputs={
        "x": "float",
        "norm": "float",
        "threshold": "float",
        "cutoffs": "float",
        "first": "float16",
        "first_bias": "float",
        "second": "float",
    },
    outputs={"threshold_out": "float"},
    attributes={"layer": INT, "epsilon": FLOAT},
    output_shapes=_output_shapes,
    lower=_lower,
    launch=_launch,
)
