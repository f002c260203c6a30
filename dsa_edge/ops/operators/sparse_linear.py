"""SparseLinear: y = (x - mean) @ W + bias in INT4, without the inputs that the gate drops.

A row drops input i when |x[i] - mean[i]| * saliency[i] is under its own `threshold`. `reads_out` is `reads` plus
the weights that each row used. The attributes declare the rest:

    norm        1: x passes through RMSNorm first, with the weights `norm` and with `epsilon`
    activation  0: none. 1: SwiGLU, by which each pair of outputs (gate, up) becomes silu(gate) * up.
                2: GeGLU, which has the tanh form of GELU in place of SiLU
    residual    1: `residual` is added to the result. It does not go with an activation
    bypassable  1: a row's threshold may drop every input, and such a row, alone, is to read no scales either
    scale_type  0: FP16. 1: INT8, in multiples of each output's `scale_units`
"""

from dsa_edge.description.weights import ACTIVATIONS, Projection
from dsa_edge.ops.int4 import GEGLU, MATRIX_INPUTS, launch_matvec, launch_shared_product, lower_gate, lower_product
from dsa_edge.ops.launching import Launcher, Workspace
from dsa_edge.ops.lowering import Lowering
from dsa_edge.ops.operator import FLOAT, INT, Attributes, Buffers, ByAttribute, Names, Operator, Shapes


def projection_attributes(projection: Projection, epsilon: float, bypassable: bool) -> Attributes:
    return {
        "norm": int(projection.norm),
        "residual": int(projection.residual and not projection.post_norm),  # PostNorm adds it otherwise
        "bypassable": int(bypassable),
        "activation": ACTIVATIONS.index(projection.activation),
        "epsilon": epsilon,
        **projection.format.attributes(),
    }


def _output_shapes(t: Shapes, attributes: Attributes) -> Shapes:
    width = t["bias"][0] // (2 if attributes["activation"] else 1)
    return {"y": (t["x"][0], width), "reads_out": t["reads"]}


def _lower(g: Lowering, t: Names, attributes: Attributes) -> None:
    x = t["x"]
    outputs = g.weights[t["bias"]].size
    if attributes["norm"]:
        x = g("RMSNormalization", x, g.weight(t["norm"]), epsilon=attributes["epsilon"])
    centred = g.centred[t["mean"]] = g("Sub", x, g.weight(t["mean"]))
    gated, reads = lower_gate(g, centred, t)
    y = lower_product(g, gated, t, attributes)
    if attributes["activation"]:
        gate, up = (g("Slice", y, [first], [outputs], [1], [2]) for first in (0, 1))
        gelu = attributes["activation"] == GEGLU
        y = g("Mul", g("Gelu", gate, approximate="tanh") if gelu else g("Mul", gate, g("Sigmoid", gate)), up)
    g.define(t["y"], g("Add", y, t["residual"]) if attributes["residual"] else y)
    g.define(t["reads_out"], reads)


def _launch(gpu: Launcher, t: Buffers, attributes: Attributes, workspace: Workspace) -> None:
    if t["x"].shape[0] == 1:
        launch_matvec(gpu, t, attributes)
    else:
        launch_shared_product(gpu, t, attributes, workspace)


SPARSE_LINEAR = Operator(
    name="SparseLinear",
    doc=__doc__,
    inputs={
        **dict.fromkeys(("x", "threshold", "reads", "mean", "saliency", "bias"), "float"),
        **MATRIX_INPUTS,
        "norm": ByAttribute("norm", (None, "float")),
        "residual": ByAttribute("residual", (None, "float")),
    },
    outputs={"y": "float", "reads_out": "float"},
    attributes={**dict.fromkeys(("norm", "activation", "residual", "bypassable", "scale_type"), INT), "epsilon": FLOAT},
    output_shapes=_output_shapes,
    lower=_lower,
    launch=_launch,
)
