"""LayerEmbedding: y = GELU(x) times one `part` of the rows' `layer_inputs`, counted in widths of x.

The GELU is the tanh form.
"""

from dsa_edge.ops.launching import Buffer, Kernel, Launch, Launcher, Workspace
from dsa_edge.ops.lowering import Lowering
from dsa_edge.ops.operator import INT, Attributes, Buffers, Names, Operator


def _lower(g: Lowering, t: Names, attributes: Attributes) -> None:
    by_part = g("Reshape", t["layer_inputs"], g("Concat", [0, -1], g("Shape", t["x"], start=1), axis=0))
    g.define(t["y"], g("Mul", g("Gelu", t["x"], approximate="tanh"), g("Gather", by_part, attributes["part"], axis=1)))


def _launch(gpu: Launcher, t: Buffers, attributes: Attributes, _: Workspace) -> None:
    rows, width = t["x"].shape
    own = Buffer(t["layer_inputs"].address + 4 * width * attributes["part"])
    arguments = (t["x"], own, t["y"], width, t["layer_inputs"].shape[1])
    gpu.launch(Launch(Kernel("layer_embedding.cu", "layer_embedding", (("GELU", 1),)), (rows, 1), 256, arguments))


LAYER_EMBEDDING = Operator(
    name="LayerEmbedding",
    doc=__doc__,
    inputs={"x": "float", "layer_inputs": "float"},
    outputs={"y": "float"},
    attributes={"part": INT},
    output_shapes=lambda t, _: {"y": t["x"]},
    lower=_lower,
    launch=_launch,
)
