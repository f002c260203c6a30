"""AddFeatures: each row that has no token gains one part of its row of `embeddings`. The others pass unchanged.

part  counts from 0, in widths of x
"""

import numpy as np

from dsa_edge.ops.launching import Buffer, Kernel, Launch, Launcher, Workspace
from dsa_edge.ops.lowering import Lowering
from dsa_edge.ops.operator import INT, Attributes, Buffers, Names, Operator


def _lower(g: Lowering, t: Names, attributes: Attributes) -> None:
    by_part = g("Reshape", t["embeddings"], g("Concat", [0, -1], g("Shape", t["x"], start=1), axis=0))
    added = g("Add", t["x"], g("Gather", by_part, attributes["part"], axis=1))
    g.define(t["y"], g("Where", g("Less", g("Unsqueeze", t["tokens"], [1]), np.zeros((), np.int32)), added, t["x"]))


def _launch(gpu: Launcher, t: Buffers, attributes: Attributes, _: Workspace) -> None:
    (rows, hidden), width = t["x"].shape, t["embeddings"].shape[1]
    features = Buffer(t["embeddings"].address + 4 * hidden * attributes["part"])
    arguments = (t["x"], t["tokens"], features, t["y"], hidden, width)
    gpu.launch(Launch(Kernel("add_features.cu", "add_features"), (rows, 1), 256, arguments))


ADD_FEATURES = Operator(
    name="AddFeatures",
    doc=__doc__,
    inputs={"x": "float", "tokens": "int32", "embeddings": "float"},
    outputs={"y": "float"},
    attributes={"part": INT},
    output_shapes=lambda t, _: {"y": t["x"]},
    lower=_lower,
    launch=_launch,
)
