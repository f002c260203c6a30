"""Embed: each token's row of the INT8 table. Where the token is negative, the start of its row of `embeddings`.

It also starts the count of weights read, at zero.
"""

import numpy as np

from dsa_edge.ops.launching import Kernel, Launch, Launcher, Workspace
from dsa_edge.ops.lowering import Lowering, table_rows
from dsa_edge.ops.operator import Attributes, Buffers, Names, Operator, Shapes


def _output_shapes(t: Shapes, _: Attributes) -> Shapes:
    (rows,), words = t["tokens"], t["rows"][1]
    return {"y": (rows, 4 * words), "reads_out": (rows, 1)}


def _lower(g: Lowering, t: Names, _: Attributes) -> None:
    scales = g("Unsqueeze", g("Gather", g.weight(t["row_scales"]), t["tokens"]), [1])
    has_token = g("GreaterOrEqual", g("Unsqueeze", t["tokens"], [1]), np.zeros((), np.int32))
    given = g("Slice", t["embeddings"], [0], [4 * g.weights[t["rows"]].shape[1]], [1])
    g.define(t["y"], g("Where", has_token, g("Mul", table_rows(g, t["rows"], t["tokens"]), scales), given))
    g.define(t["reads_out"], g("Expand", 0.0, g("Shape", scales)))


def _launch(gpu: Launcher, t: Buffers, _: Attributes, __: Workspace) -> None:
    (rows, hidden), width = t["y"].shape, t["embeddings"].shape[1]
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
