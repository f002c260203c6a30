"""The three operators of a mixture of experts. Between them, a row has the values of all its choices side by side."""

from functools import cache

import numpy as np
from onnx import TensorProto

from dsa_edge.description.state import FEW_ROWS
from dsa_edge.description.tensors import ceil_div, round_up
from dsa_edge.description.weights import SCALE_TYPES, WeightFormat
from dsa_edge.ops.launching import NULL, WARP, Buffer, Kernel, Launch, Launcher, Workspace
from dsa_edge.ops.linear_kernels import Pairs, gates_itself, launch_few_rows, launch_lone_rows, launch_many_rows
from dsa_edge.ops.linear_lowering import MATRIX_INPUTS, STORED, glu, graded_operands, nbits_product
from dsa_edge.ops.lowering import Lowering
from dsa_edge.ops.mapping import in_memory
from dsa_edge.ops.operator import FLOAT, INT, Attributes, Buffers, ByAttribute, Names, Operator, Shapes

LEAST_WEIGHT = 1e-12  # by which a threshold is divided
_SCORE_ROWS = 8  # this and the next two follow experts.cu
_SCORE_WARPS = 8
_RUN_BYTES = 16
_JOIN_THREADS = 256
_MANY_ROOM = 64  # the rows of a block of matmul.cu
_FEW_ROOMS = 4, 8  # the kernel for 16 rows would sweep the matrix once for each plane

_ROUTE_DOC = """RouteExperts: each row's `experts`, their `weights`, and the gate's `thresholds` for them.

The scores are RMSNorm(x) @ router.T. The last `shared` experts are always taken, after the `chosen` best of the others,
and a tie goes to the lower number. Their weights are sigmoids. The others' are a softmax: among the chosen if
`renormalized`, and else among all. A threshold is the row's over the weight, so a weak expert is read in fewer bits.
"""
_LINEAR_DOC = """ExpertLinear: SparseLinear, for each of a row's `experts` with that one's matrix and threshold.

The matrices are graded, and their tensors are stacked. With `norm`, all of a row's experts take the same x, and without
it each takes its own part. `reads_out` has the bytes of codes that each one chose.
"""
_JOIN_DOC = """JoinExperts: the sum of the parts of x, each times its weight. With `residual`, that input is added.

`reads_out` is `reads` plus all of the row's `first_reads` and `second_reads`.
"""


@cache
def _kernel(name: str) -> Kernel:
    return Kernel("experts.cu", name, (("GRADED", 1),))


def _route_shapes(t: Shapes, attributes: Attributes) -> Shapes:
    return dict.fromkeys(("experts", "weights", "thresholds"), (t["x"][0], attributes["chosen"] + attributes["shared"]))


def _lower_route(g: Lowering, t: Names, attributes: Attributes) -> None:
    count = len(g.weights[t["router"]])
    routed = count - attributes["shared"]
    x = g("RMSNormalization", t["x"], g.weight(t["norm"]), epsilon=attributes["epsilon"])
    scores = g("MatMul", x, g.weight(t["router"], lambda router: router.T.astype(np.float32)))
    of_routed = g("Slice", scores, [0], [routed], [1])
    best, experts = g.several("TopK", 2, of_routed, [attributes["chosen"]])
    weights = (
        g("Softmax", best)
        if attributes["renormalized"]
        else g("GatherElements", g("Softmax", of_routed), experts, axis=1)
    )
    if attributes["shared"]:
        of_shared = g("Slice", scores, [routed], [count], [1])
        weights = g("Concat", weights, g("Sigmoid", of_shared), axis=1)
        experts = g("Concat", experts, g("Expand", np.arange(routed, count), g("Shape", of_shared)), axis=1)
    g.define(t["experts"], g("Cast", experts, to=TensorProto.INT32))
    g.define(t["weights"], weights)
    g.define(t["thresholds"], g("Div", t["threshold"], g("Max", weights, LEAST_WEIGHT)))


def _launch_route(gpu: Launcher, t: Buffers, attributes: Attributes, workspace: Workspace) -> None:
    rows = t["x"].shape[0]
    count, hidden = t["router"].shape
    scores = workspace.take(4 * rows * count)
    grid = ceil_div(rows, _SCORE_ROWS), ceil_div(count, _SCORE_WARPS)
    arguments = t["x"], t["norm"], attributes["epsilon"], t["router"], scores, rows, hidden, count
    gpu.launch(Launch(_kernel("score_experts"), grid, WARP * _SCORE_WARPS, arguments))
    sizes = count - attributes["shared"], attributes["chosen"], attributes["shared"], attributes["renormalized"]
    tensors = scores, t["threshold"], t["experts"], t["weights"], t["thresholds"]
    gpu.launch(Launch(_kernel("choose_experts"), (rows, 1), WARP, (*tensors, *sizes)))


def _linear_shapes(t: Shapes, attributes: Attributes) -> Shapes:
    rows, chosen = t["experts"]
    return {"y": (rows, chosen * t["bias"][1] // (2 if attributes["activation"] else 1)), "reads_out": t["experts"]}


def _lower_linear(g: Lowering, t: Names, attributes: Attributes) -> None:
    """Sorts the pairs by expert, so that each expert's product has only its own, and most have no rows at all."""
    count, inputs = g.weights[t["mean"]].shape
    outputs = g.weights[t["bias"]].shape[1]
    fine = g.weights[t["saliency"]].shape[1] - 2 * inputs
    form = WeightFormat(scale_type=SCALE_TYPES[attributes["scale_type"]], graded=True)
    flat = g("Reshape", g("Cast", t["experts"], to=TensorProto.INT64), [-1])
    pairs = g("Shape", flat)
    experts, places = g.several("TopK", 2, flat, pairs, largest=0)
    _, back = g.several("TopK", 2, places, pairs, largest=0)
    counts = g(
        "ReduceSum", g("Cast", g("Equal", experts, np.arange(count)[:, None]), to=TensorProto.INT64), [1], keepdims=0
    )

    def of_pairs(key: str) -> str:
        return g("Gather", g.weight(t[key]), experts)

    def by_row(values: str) -> str:
        return g("Reshape", g("Gather", values, back), g("Concat", g("Shape", t["experts"], end=1), [-1], axis=0))

    if attributes["norm"]:
        normed = g("RMSNormalization", t["x"], g.weight(t["norm"]), epsilon=attributes["epsilon"])
        x = g("Gather", normed, g("Div", places, g("Shape", t["experts"], start=1)))
    else:
        x = g("Gather", g("Reshape", t["x"], [-1, inputs]), places)
    centred = g("Sub", g("GatherElements", x, of_pairs("order"), axis=1) if fine else x, of_pairs("mean"))
    spread = g("Concat", centred, centred, g("Slice", centred, [0], [fine], [1]), axis=1)
    thresholds = g("Gather", g("Reshape", t["threshold"], [-1, 1]), places)
    keep = g("GreaterOrEqual", g("Mul", g("Abs", spread), of_pairs("saliency")), thresholds)
    keep = g("Cast", keep, to=TensorProto.FLOAT)
    first, second, third = g.several("Split", 3, g("Mul", spread, keep), [inputs, inputs, fine], axis=1)

    is_gated = g("Cast", g("Greater", g("ReduceMax", thresholds, [0, 1], keepdims=0), 0.0), to=TensorProto.INT64)
    gated_pairs = g("Mul", pairs, is_gated)
    joined = g.several("Split", count, g("Concat", first, third, axis=1), counts)
    skipped = g.several(
        "Split", count, g("Slice", g("Sub", second, first), [0], gated_pairs), g("Mul", counts, is_gated)
    )
    products = []
    corrections = []
    for expert in range(count):
        stored = {f"matrix.{key}": in_memory(g.weights[t[key]][expert]) for key in STORED if key in t}
        whole, of_second = graded_operands(form, stored, outputs)
        products.append(nbits_product(g, f"{t['codes']}.{expert}.joined", joined[expert], *whole))
        corrections.append(nbits_product(g, f"{t['codes']}.{expert}.second", skipped[expert], *of_second))
    padding = g("Concat", [0, 0], g("Sub", pairs, gated_pairs), [0], axis=0)
    y = g("Add", g("Concat", *products, axis=0), of_pairs("bias"))
    y = g("Add", y, g("Pad", g("Concat", *corrections, axis=0), padding))
    g.define(t["y"], by_row(glu(g, y, outputs, attributes["activation"])))
    g.define(t["reads_out"], by_row(g("Mul", g("ReduceSum", keep, [1]), float(form.row_bytes(outputs)))))


def _launch_linear(gpu: Launcher, t: Buffers, attributes: Attributes, workspace: Workspace) -> None:
    """Gives the gated product's kernels the shapes of one matrix, and a row for each pair."""
    rows, chosen = t["experts"].shape
    count, inputs = t["mean"].shape
    total = rows * chosen
    own = {name: buffer._replace(shape=buffer.shape[1:]) for name, buffer in t.items()}
    own |= {"x": t["x"]._replace(shape=(total, inputs)), "y": t["y"]._replace(shape=(total, t["y"].shape[1] // chosen))}
    pairs = Pairs(t["experts"], NULL, NULL, chosen if attributes["norm"] else 1, total, 1)
    if rows == 1 and gates_itself(gpu, own, attributes):
        launch_lone_rows(gpu, own, attributes, pairs)
        return
    room = _MANY_ROOM if rows > FEW_ROWS else _FEW_ROOMS[rows > _FEW_ROOMS[0]]
    most_runs = min(total, count + (total // room if rows > room else 0))
    runs = workspace.take(_RUN_BYTES * most_runs)
    places: Buffer = workspace.take(4 * total)
    arguments = t["experts"], runs, places, total, room, most_runs
    gpu.launch(Launch(_kernel("group_pairs"), (1, 1), round_up(count, WARP), arguments, 4 * total))
    pairs = pairs._replace(runs=runs, places=places, most_runs=most_runs, room=room)
    (launch_many_rows if rows > FEW_ROWS else launch_few_rows)(gpu, own, attributes, workspace, pairs)


def _join_shapes(t: Shapes, _: Attributes) -> Shapes:
    return {"y": (t["x"][0], t["x"][1] // t["weights"][1]), "reads_out": t["reads"]}


def _lower_join(g: Lowering, t: Names, attributes: Attributes) -> None:
    parts = g("Reshape", t["x"], g("Concat", g("Shape", t["weights"]), [-1], axis=0))
    y = g("ReduceSum", g("Mul", parts, g("Unsqueeze", t["weights"], [2])), [1], keepdims=0)
    g.define(t["y"], g("Add", y, t["residual"]) if attributes["residual"] else y)
    g.define(t["reads_out"], g("Add", t["reads"], g("ReduceSum", g("Add", t["first_reads"], t["second_reads"]), [1])))


def _launch_join(gpu: Launcher, t: Buffers, _: Attributes, __: Workspace) -> None:
    rows, hidden = t["y"].shape
    names = "x", "weights", "residual", "reads", "first_reads", "second_reads", "y", "reads_out"
    arguments: tuple[Buffer | int, ...] = (*(t.get(name, NULL) for name in names), hidden, t["weights"].shape[1])
    gpu.launch(Launch(_kernel("join_experts"), (rows, ceil_div(hidden, 4 * _JOIN_THREADS)), _JOIN_THREADS, arguments))


ROUTE_EXPERTS = Operator(
    name="RouteExperts",
    doc=_ROUTE_DOC,
    inputs={"x": "float", "threshold": "float", "norm": "float", "router": "float16"},
    outputs={"experts": "int32", "weights": "float", "thresholds": "float"},
    attributes={"chosen": INT, "shared": INT, "renormalized": INT, "epsilon": FLOAT},
    output_shapes=_route_shapes,
    lower=_lower_route,
    launch=_launch_route,
)
EXPERT_LINEAR = Operator(
    name="ExpertLinear",
    doc=_LINEAR_DOC,
    inputs={
        "x": "float",
        "experts": "int32",
        **dict.fromkeys(("threshold", "mean", "saliency", "bias"), "float"),
        **MATRIX_INPUTS,
        **dict.fromkeys(("fine_codes", "order"), ByAttribute("planes", (None, None, None, "int32"))),
        "norm": ByAttribute("norm", (None, "float")),
    },
    outputs={"y": "float", "reads_out": "float"},
    attributes={**dict.fromkeys(("planes", "norm", "activation", "scale_type", "int8_prefill"), INT), "epsilon": FLOAT},
    output_shapes=_linear_shapes,
    lower=_lower_linear,
    launch=_launch_linear,
)
JOIN_EXPERTS = Operator(
    name="JoinExperts",
    doc=_JOIN_DOC,
    inputs={
        **dict.fromkeys(("x", "weights", "reads", "first_reads", "second_reads"), "float"),
        "residual": ByAttribute("residual", (None, "float")),
    },
    outputs={"y": "float", "reads_out": "float"},
    attributes={"residual": INT},
    output_shapes=_join_shapes,
    lower=_lower_join,
    launch=_launch_join,
)
