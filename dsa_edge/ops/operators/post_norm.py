"""PostNorm: y = residual + RMSNorm(x). It follows a projection whose output is normed before it joins the stream."""

from dsa_edge.ops.launching import Kernel, Launch, Launcher, Workspace
from dsa_edge.ops.lowering import Lowering
from dsa_edge.ops.operator import FLOAT, Attributes, Buffers, Names, Operator, Shapes


def _output_shapes(t: Shapes, _: Attributes) -> Shapes:
    return {"y": t["x"]}


def _lower(g: Lowering, t: Names, attributes: Attributes) -> None:
    normed = g("RMSNormalization", t["x"], g.weight(t["norm"]), epsilon=attributes["epsilon"])
    g.define(t["y"], g("Add", t["residual"], normed))


def _launch(gpu: Launcher, t: Buffers, attributes: Attributes, _: Workspace) -> None:
    rows, hidden = t["x"].shape
    arguments = (t["x"], t["norm"], attributes["epsilon"], t["residual"], t["y"], hidden)
    gpu.launch(Launch(Kernel("post_norm.cu", "post_norm"), (rows, 1), 512, arguments))


POST_NORM = Operator(
    name="PostNorm",
    doc=__doc__,
    inputs=dict.fromkeys(("x", "norm", "residual"), "float"),
    outputs={"y": "float"},
    attributes={"epsilon": FLOAT},
    output_shapes=_output_shapes,
    lower=_lower,
    launch=_launch,
)
