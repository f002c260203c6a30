"""SparseLinear: y = (x - mean) @ W + bias, without the rows of codes that the gate skips.

W is the sum of its `planes`. A row of x skips input i's row of plane p when |x[i] - mean[i]| * saliency[p, i] is under
its own `threshold`. `reads_out` is `reads` plus the bytes of codes that each row chose. The attributes say the rest:

    planes      1: INT4. 2: two planes of 2 bits. 3: a third one too, for the inputs that `order` puts first.
                `mean`, `saliency` and the codes have the inputs in that order
    norm        1: x passes through RMSNorm first, with the weights `norm` and with `epsilon`
    activation  0: none. 1: SwiGLU, by which each pair of outputs (gate, up) becomes silu(gate) * up.
                2: GeGLU, which has the tanh form of GELU in place of SiLU
    residual    1: `residual` is added to the product, before any activation
    scale_type  0: FP16. 1: INT8, in multiples of each output's `scale_units`

With `int8_prefill`, a run of many rows whose thresholds are negative may round each row of x - mean, and W, to INT8.

With several planes, 2 to 16 rows may share a choice. Those have `chances` that sum to 1, and any other row has 0. They
all take the root of sum(chances * (x[i] - mean[i])^2) in place of their own |x[i] - mean[i]|.
"""

from dsa_edge.description.state import FEW_ROWS
from dsa_edge.description.weights import Projection
from dsa_edge.ops.launching import Launcher, Workspace
from dsa_edge.ops.linear_kernels import gates_itself, launch_few_rows, launch_lone_rows, launch_many_rows
from dsa_edge.ops.linear_lowering import MATRIX_INPUTS, LoweredMatrix, glu
from dsa_edge.ops.lowering import Lowering
from dsa_edge.ops.operator import FLOAT, INT, Attributes, Buffers, ByAttribute, Names, Operator, Shapes

_IF_FINE = ByAttribute("planes", (None, None, None, "int32"))


def projection_attributes(projection: Projection, epsilon: float) -> Attributes:
    adds = projection.residual and not projection.post_norm  # PostNorm does otherwise
    return projection.attributes(epsilon) | {"residual": int(adds)}


def _output_shapes(t: Shapes, attributes: Attributes) -> Shapes:
    width = t["bias"][0] // (2 if attributes["activation"] else 1)
    return {"y": (t["x"][0], width), "reads_out": t["reads"]}


def _lower(g: Lowering, t: Names, attributes: Attributes) -> None:
    x = t["x"]
    outputs = g.weights[t["bias"]].size
    if attributes["norm"]:
        x = g("RMSNormalization", x, g.weight(t["norm"]), epsilon=attributes["epsilon"])
    if "order" in t:
        order = g("Expand", g.weight(t["order"]), g("Shape", t["threshold"]))
        x = g("GatherElements", x, order, axis=1)  # Gather would copy each value by a call of its own
    centred = g.centred[t["mean"]] = g("Sub", x, g.weight(t["mean"]))
    y, reads = LoweredMatrix(g, t, attributes).gated_product(centred)
    if attributes["residual"]:
        y = g("Add", y, t["residual"])
    g.define(t["y"], glu(g, y, outputs, attributes["activation"]))
    g.define(t["reads_out"], reads)


def _launch(gpu: Launcher, t: Buffers, attributes: Attributes, workspace: Workspace) -> None:
    rows = t["x"].shape[0]
    if rows == 1 and gates_itself(gpu, t, attributes):
        launch_lone_rows(gpu, t, attributes)
    elif rows <= FEW_ROWS:
        launch_few_rows(gpu, t, attributes, workspace)
    else:
        launch_many_rows(gpu, t, attributes, workspace)


SPARSE_LINEAR = Operator(
    name="SparseLinear",
    doc=__doc__,
    inputs={
        **dict.fromkeys(("x", "threshold", "reads", "mean", "saliency", "bias"), "float"),
        **MATRIX_INPUTS,
        "chances": ByAttribute("planes", (None, None, "float", "float")),
        "fine_codes": _IF_FINE,
        "order": _IF_FINE,
        "norm": ByAttribute("norm", (None, "float")),
        "residual": ByAttribute("residual", (None, "float")),
    },
    outputs={"y": "float", "reads_out": "float"},
    attributes={
        **dict.fromkeys(("planes", "norm", "activation", "residual", "scale_type", "int8_prefill"), INT),
        "epsilon": FLOAT,
    },
    output_shapes=_output_shapes,
    lower=_lower,
    launch=_launch,
)
