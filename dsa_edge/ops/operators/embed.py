"""The operators that take a row's token, or the `embeddings` that it has where its token is negative.

Embed gives each token's row of the INT8 table, or else the start of its embeddings. It also starts the count of
weights read, at zero.

AddFeatures is DeepStack: it adds one further `part` of their embeddings, counted in widths of x, to the rows that have
no token. The others pass unchanged.
"""

import numpy as np

from dsa_edge.ops.launching import Buffer, Kernel, Launch, Launcher, Workspace
from dsa_edge.ops.lowering import Lowering, table_rows
from dsa_edge.ops.operator import INT, Attributes, Buffers, Names, Operator, Shapes


def _output_shapes(t: Shapes, _: Attributes) -> Shapes:
    rows = t["tokens"][0]
    return {"y": (rows, 4 * t["rows"][1]), "reads_out": (rows, 1)}


def _lower(g: Lowering, t: Names, _: Attributes) -> None:
    scales = g("Unsqueeze", g("Gather", g.weight(t["row_scales"]), t["tokens"]), [1])
    has_token = g("GreaterOrEqual", g("Unsqueeze", t["tokens"], [1]), np.zeros((), np.int32))
    given = g("Slice", t["embeddings"], [0], [4 * g.weights[t["rows"]].shape[1]], [1])
    g.define(t["y"], g("Where", has_token, g("Mul", table_rows(g, t["rows"], t["tokens"]), scales), given))
    g.define(t["reads_out"], g("Expand", 0.0, g("Shape", scales)))


def _launch(gpu: Launcher, t: Buffers, _: Attributes, __: Workspace) -> None:
    rows, hidden = t["y"].shape
    width = t["embeddings"].shape[1]
    arguments = (t["tokens"], t["embeddings"], t["rows"], t["row_scales"], t["y"], t["reads_out"], hidden, width)
    gpu.launch(Launch(Kernel("embed.cu", "embed"), (rows, 1), 256, arguments))


EMBED = Operator(
    name="Embed",
    doc=__doc__,
    inputs={"tokens": "int32", "embeddings": "float", "rows": "int32", "row_scales": "float"},
    outputs={"y": "float", "reads_out": "float"},
    attributes={},
    output_shapes=_output_shapes,
    lower=_lower,
    launch=_launch,
)


def _lower_features(g: Lowering, t: Names, attributes: Attributes) -> None:
    by_part = g("Reshape", t["embeddings"], g("Concat", [0, -1], g("Shape", t["x"], start=1), axis=0))
    added = g("Add", t["x"], g("Gather", by_part, attributes["part"], axis=1))
    g.define(t["y"], g("Where", g("Less", g("Unsqueeze", t["tokens"], [1]), np.zeros((), np.int32)), added, t["x"]))


def _launch_features(gpu: Launcher, t: Buffers, attributes: Attributes, _: Workspace) -> None:
    rows, hidden = t["x"].shape
    width = t["embeddings"].shape[1]
    features = Buffer(t["embeddings"].address + 4 * hidden * attributes["part"])
    arguments = (t["x"], t["tokens"], features, t["y"], hidden, width)
    gpu.launch(Launch(Kernel("embed.cu", "add_features"), (rows, 1), 256, arguments))


ADD_FEATURES = Operator(
    name="AddFeatures",
    doc=__doc__,
    inputs={"x": "float", "tokens": "int32", "embeddings": "float"},
    outputs={"y": "float"},
    attributes={"part": INT},
    output_shapes=lambda t, _: {"y": t["x"]},
    lower=_lower_features,
    launch=_launch_features,
)
