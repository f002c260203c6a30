"""PostNorm: y = residual + RMSNorm(x). It follows a projection whose output is normed before it joins the stream.

Each run of a row that is as long as `norm` is normed by itself. A `residual` of one row serves every row.

    gain  1: y is multiplied by that input's one value
"""

from dsa_edge.ops.launching import NULL, Kernel, Launch, Launcher, Workspace
from dsa_edge.ops.lowering import Lowering
from dsa_edge.ops.operator import FLOAT, INT, Attributes, Buffers, ByAttribute, Names, Operator, Shapes


def _output_shapes(t: Shapes, _: Attributes) -> Shapes:
    return {"y": t["x"]}


def _lower(g: Lowering, t: Names, attributes: Attributes) -> None:
    runs = g("Reshape", t["x"], [0, -1, g.weights[t["norm"]].size])
    normed = g("RMSNormalization", runs, g.weight(t["norm"]), epsilon=attributes["epsilon"])
    residual = g.weight(t["residual"]) if t["residual"] in g.weights else t["residual"]
    joined = g("Add", residual, g("Flatten", normed))
    g.define(t["y"], g("Mul", joined, g.weight(t["gain"])) if attributes["gain"] else joined)


def _launch(gpu: Launcher, t: Buffers, attributes: Attributes, _: Workspace) -> None:
    rows, size = t["x"].shape
    (width,) = t["norm"].shape
    tensors = t["x"], t["norm"], attributes["epsilon"], t["residual"], t.get("gain", NULL), t["y"]
    arguments = (*tensors, width, int(t["residual"].shape[0] == 1))
    gpu.launch(Launch(Kernel("post_norm.cu", "post_norm"), (rows, size // width), 512, arguments))


POST_NORM = Operator(
    name="PostNorm",
    doc=__doc__,
    inputs={**dict.fromkeys(("x", "norm", "residual"), "float"), "gain": ByAttribute("gain", (None, "float"))},
    outputs={"y": "float"},
    attributes={"epsilon": FLOAT, "gain": INT},
    output_shapes=_output_shapes,
    lower=_lower,
    launch=_launch,
)
