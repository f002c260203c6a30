"""PostNorm: y = residual + RMSNorm(x). It follows a projection whose output is normed before it joins the stream.

Each run of a row that is as long as `norm` is normed by itself. A `residual` of one row serves every row.

    residual  0: there is none
    gain      1: y is multiplied by that input's one value
"""

from dsa_edge.ops.launching import NULL, Kernel, Launch, Launcher, Workspace
from dsa_edge.ops.lowering import Lowering
from dsa_edge.ops.operator import FLOAT, INT, Attributes, Buffers, ByAttribute, Names, Operator, Shapes


def _output_shapes(t: Shapes, _: Attributes) -> Shapes:
    return {"y": t["x"]}


def _lower(g: Lowering, t: Names, attributes: Attributes) -> None:
    runs = g("Reshape", t["x"], [0, -1, g.weights[t["norm"]].size])
    normed = g("RMSNormalization", runs, g.weight(t["norm"]), epsilon=attributes["epsilon"])
    joined = g("Flatten", normed)
    if attributes["residual"]:
        joined = g("Add", g.weight(t["residual"]) if t["residual"] in g.weights else t["residual"], joined)
    g.define(t["y"], g("Mul", joined, g.weight(t["gain"])) if attributes["gain"] else joined)


def _launch(gpu: Launcher, t: Buffers, attributes: Attributes, _: Workspace) -> None:
    rows, size = t["x"].shape
    (width,) = t["norm"].shape
    residual = t.get("residual", NULL)
    tensors = t["x"], t["norm"], attributes["epsilon"], residual, t.get("gain", NULL), t["y"]
    arguments = (*tensors, width, int(residual.shape[:1] == (1,)))
    gpu.launch(Launch(Kernel("post_norm.cu", "post_norm"), (rows, size // width), 512, arguments))


POST_NORM = Operator(
    name="PostNorm",
    doc=__doc__,
    inputs={
        "x": "float",
        "norm": "float",
        **{name: ByAttribute(name, (None, "float")) for name in ("residual", "gain")},
    },
    outputs={"y": "float"},
    attributes={"epsilon": FLOAT, "residual": INT, "gain": INT},
    output_shapes=_output_shapes,
    lower=_lower,
    launch=_launch,
)
