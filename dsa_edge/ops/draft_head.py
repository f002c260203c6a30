"""DraftHead: the draft layer's guess after the one row that `logit_rows` names.

The row passes through RMSNorm and an INT4 matrix, which has a column for each token of `choices`. `guess` is the
likeliest of them, or the first of equals, and `chance` is its softmax. `scale_type` is as in SparseLinear.
"""

from dsa_edge.ops.int4 import MATRIX_INPUTS, lower_product
from dsa_edge.ops.launching import NULL, Kernel, Launch, Launcher, Workspace
from dsa_edge.ops.lowering import Lowering
from dsa_edge.ops.matvec import launch_matvec
from dsa_edge.ops.operator import FLOAT, INT, Attributes, Buffers, Names, Operator, Shapes


def _output_shapes(t: Shapes, _: Attributes) -> Shapes:
    return {"guess": (1,), "chance": (1,)}


def _lower(g: Lowering, t: Names, attributes: Attributes) -> None:
    x = g("RMSNormalization", g("Gather", t["x"], t["logit_rows"]), g.weight(t["norm"]), epsilon=attributes["epsilon"])
    logits = lower_product(g, g("Sub", x, g.weight(t["mean"])), t, attributes)
    g.define(t["guess"], g("Gather", g.weight(t["choices"]), g("ArgMax", logits, axis=1, keepdims=0)))
    g.define(t["chance"], g("ReduceMax", g("Softmax", logits), [1], keepdims=0))


def _launch(gpu: Launcher, t: Buffers, attributes: Attributes, workspace: Workspace) -> None:
    (count,) = t["choices"].shape
    logits = workspace.take(4 * count)._replace(shape=(1, count))
    launch_matvec(gpu, {**t, "y": logits}, t["norm"], NULL, False, attributes["epsilon"], attributes["scale_type"])
    arguments = (logits, t["choices"], t["guess"], t["chance"], count)
    gpu.launch(Launch(Kernel("draft_head.cu", "likeliest"), (1, 1), 1024, arguments))


DRAFT_HEAD = Operator(
    name="DraftHead",
    doc=__doc__,
    inputs={
        "x": "float",
        **dict.fromkeys(("logit_rows", "choices"), "int32"),
        **dict.fromkeys(("norm", "mean", "bias"), "float"),
        **MATRIX_INPUTS,
    },
    outputs={"guess": "int32", "chance": "float"},
    attributes={"epsilon": FLOAT, "scale_type": INT},
    output_shapes=_output_shapes,
    lower=_lower,
    launch=_launch,
)
