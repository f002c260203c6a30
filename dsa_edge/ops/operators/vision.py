"""The vision encoder's operators.

Positions gives each patch's learned position, interpolated between the four nearest entries of a square table. `places`
has a patch's row and column in its frame, and then in the table. With `by_axis`, it is the sum of the row's entry in
one table and the column's in another.

DenseLinear gives y = GELU(LayerNorm(x) @ W + bias) + residual. W is stored output by output, as bytes that hold INT8
levels plus 128. A weight is its level times its output's unit.

    joins     so many neighbouring rows of x are read as one
    norm      0: none. 1: on each row of x. 2: on each joined row. 3: RMSNorm on each row of x, which has no bias
    gelu      0: none. 1: the tanh form. 2: the exact one. 3: SiLU in its place
    residual  1: it has that input. 2: that input multiplies, and is not added
    clipped   1: `ranges` has the least and the most of the normed inputs, and then of the product with its bias
    int8_rows 1: the kernels round each row of those inputs to INT8, with one scale. The lowering does not

In FullAttention every row attends to every row. `qkv` has the queries, keys and values side by side.

    rope      1: queries and keys first get RoPE, by the angles places[:, :2] @ frequencies
    apart     1: `qkv` has only the queries, beside `keys` and `values`. Before RoPE, each head of the three passes
              through RMSNorm, with its row of `head_norms` and `epsilon`
    window    with RoPE, a row attends only within its square of so many patches on a side. 0 is the whole frame. The
              frame's rows are in the order of their tokens, each of which has `merge` patches on a side
"""

from functools import partial
from typing import get_args

import numpy as np
from onnx import TensorProto

from dsa_edge.description.cache import CacheLayout
from dsa_edge.description.tensors import Array, ceil_div
from dsa_edge.description.vision import MAX_WINDOW, DenseSpec, Gelu, NormPlace
from dsa_edge.description.weights import GROUP, unpack_levels
from dsa_edge.ops.attention_kernels import cache_defines, flash_launch
from dsa_edge.ops.frames import FRAME_TOKENS
from dsa_edge.ops.launching import NULL, Arguments, Buffer, Kernel, Launch, Launcher, Workspace
from dsa_edge.ops.linear_kernels import BLOCK
from dsa_edge.ops.lowering import Lowering, rope
from dsa_edge.ops.mapping import in_memory
from dsa_edge.ops.operator import FLOAT, INT, Attributes, Buffers, ByAttribute, Names, Operator, Shapes
from dsa_edge.ops.step import CONTROL_WIDTH

_NORMS: tuple[NormPlace, ...] = get_args(NormPlace)
_GELUS: tuple[Gelu, ...] = get_args(Gelu)
_MASKED = -1e30


def dense_attributes(spec: DenseSpec, epsilon: float) -> Attributes:
    choices = {
        "norm": _NORMS.index(spec.norm),
        "gelu": _GELUS.index(spec.gelu),
        "residual": 2 if spec.factor else int(spec.residual),
    }
    flags = {"clipped": int(spec.clipped), "int8_rows": int(spec.int8_rows)}
    return {"joins": spec.joins, **choices, **flags, "epsilon": epsilon}


def _dense_shapes(t: Shapes, attributes: Attributes) -> Shapes:
    return {"y": (FRAME_TOKENS if attributes["joins"] > 1 else t["x"][0], t["bias"][0])}


def _lower_dense(g: Lowering, t: Names, attributes: Attributes) -> None:
    x = t["x"]
    outputs, words = g.weights[t["levels"]].shape

    def clipped(values: str, at: int) -> str:
        return g("Clip", values, *map(float, g.weights[t["ranges"]][at : at + 2])) if "ranges" in t else values

    if "norm" in t and "norm_bias" not in t:
        x = g("RMSNormalization", x, g.weight(t["norm"]), epsilon=attributes["epsilon"])
    elif "norm" in t:
        x = g("Reshape", x, [-1, g.weights[t["norm"]].size])
        x = g("LayerNormalization", x, g.weight(t["norm"]), g.weight(t["norm_bias"]), epsilon=attributes["epsilon"])
    x = clipped(g("Reshape", x, [-1, 4 * words]), 0)
    if g.accuracy_level:

        def by_group(units: Array) -> Array:
            return units[:, None].repeat(4 * words // GROUP, axis=1)

        levels = g.weight(t["levels"], lambda packed: packed.view(np.uint8).reshape(outputs, -1, GROUP))
        sizes = {"K": 4 * words, "N": outputs, "bits": 8, "block_size": GROUP, "accuracy_level": g.accuracy_level}
        y = g("MatMulNBits", x, levels, g.weight(t["units"], by_group), domain="com.microsoft", **sizes)
    else:
        y = g("MatMul", x, g.weight(t["levels"], lambda packed: unpack_levels(packed, g.weights[t["units"]]).T))
    y = clipped(g("Add", y, g.weight(t["bias"])), 2)
    if (gelu := _GELUS[attributes["gelu"]]) == "silu":
        y = g("Mul", y, g("Sigmoid", y))
    elif gelu != "none":
        y = g("FastGelu" if gelu == "tanh" else "Gelu", y, domain="com.microsoft")
    g.define(t["y"], g("Add" if attributes["residual"] == 1 else "Mul", y, t["residual"]) if "residual" in t else y)


def _launch_dense(gpu: Launcher, t: Buffers, attributes: Attributes, workspace: Workspace) -> None:
    rows, outputs = t["y"].shape
    inputs = 4 * t["levels"].shape[1]
    staged = workspace.take(2 * rows * inputs), workspace.take(4 * rows)
    norm = t.get("norm", NULL), t.get("norm_bias", NULL)
    ranges = t.get("ranges", NULL)
    width = t["norm"].shape[0] if "norm" in t else inputs
    stage = (t["x"], *norm, float(attributes["epsilon"]), ranges, *staged, inputs, width)
    rounding = "INT8", attributes["int8_rows"]
    kernel = Kernel("dense_linear.cu", "stage_dense", (("GELU", 0), rounding))
    gpu.launch(Launch(kernel, (rows, 1), 128, stage, 4 * inputs))
    product = (
        *staged,
        t["levels"],
        t["units"],
        t["bias"],
        ranges,
        t.get("residual", NULL),
        t["y"],
        rows,
        inputs,
        outputs,
        int(attributes["residual"] == 2),
    )
    grid = ceil_div(rows, BLOCK), ceil_div(outputs, BLOCK)
    kernel = Kernel("dense_linear.cu", "dense_product", (("GELU", attributes["gelu"]), rounding))
    gpu.launch(Launch(kernel, grid, 128, product))


DENSE_LINEAR = Operator(
    name="DenseLinear",
    doc=__doc__,
    inputs={
        **{"x": "float", "levels": "int32", "units": "float", "bias": "float"},
        "norm": ByAttribute("norm", (None, "float", "float", "float")),
        "norm_bias": ByAttribute("norm", (None, "float", "float", None)),
        "residual": ByAttribute("residual", (None, "float", "float")),
        "ranges": ByAttribute("clipped", (None, "float")),
    },
    outputs={"y": "float"},
    attributes={**dict.fromkeys(("joins", "norm", "gelu", "residual", "clipped", "int8_rows"), INT), "epsilon": FLOAT},
    output_shapes=_dense_shapes,
    lower=_lower_dense,
    launch=_launch_dense,
)


def _lower_attention(g: Lowering, t: Names, attributes: Attributes) -> None:
    heads = attributes["heads"]
    size = attributes["head_size"]
    if attributes["apart"]:
        by_head = (g("Reshape", t[name], [0, heads, size]) for name in ("qkv", "keys", "values"))
        pairs = zip(by_head, in_memory(g.weights[t["head_norms"]]), strict=True)
        parts = [g("RMSNormalization", x, norm, epsilon=attributes["epsilon"]) for x, norm in pairs]
    else:
        parts = g.several("Split", 3, t["qkv"], [heads * size] * 3, axis=1)
    if attributes["rope"]:
        angles = g("MatMul", g("Gather", t["places"], [0, 1], axis=1), g.weight(t["frequencies"]))
        parts = [*(rope(g, g("Reshape", part, [0, heads, size]), angles, size) for part in parts[:2]), parts[2]]
    attend = partial(g, "MultiHeadAttention", domain="com.microsoft", num_heads=heads)
    if not (side := attributes["window"]):
        g.define(t["y"], g("Squeeze", attend(*(g("Reshape", part, [1, -1, heads * size]) for part in parts)), [0]))
        return
    slots, rows = _in_windows(g, t["places"], side)
    batches = (g("Gather", g("Reshape", part, [0, -1]), rows) for part in parts)
    is_inside = g("Cast", g("GreaterOrEqual", rows, 0), to=TensorProto.INT32)
    mixed = attend(*batches, "", is_inside, mask_filter_value=_MASKED)
    g.define(t["y"], g("GatherND", g("Reshape", mixed, [-1, heads * size]), slots))


def _in_windows(g: Lowering, places: str, side: int) -> tuple[str, str]:
    """Returns each row's slot among all the windows', [rows, 1], and the [windows, slots] rows, with -1 for none."""
    down, right = (g("Cast", g("Gather", places, [axis], axis=1), to=TensorProto.INT64) for axis in (0, 1))
    band, column = (g("Div", place, side) for place in (down, right))
    window = g("Add", g("Mul", band, g("Add", g("ReduceMax", column), 1)), column)
    slots = g("Add", g("Mul", g("Add", g("Mul", window, side), g("Mod", down, side)), side), g("Mod", right, side))
    count = g("Mul", g("Add", g("ReduceMax", window, [0], keepdims=0), 1), side**2)
    numbers = g("Range", 0, g("Size", slots), 1)
    return slots, g("Reshape", g("ScatterND", g("Expand", [-1], count), slots, numbers), [-1, side**2])


def _launch_attention(gpu: Launcher, t: Buffers, attributes: Attributes, workspace: Workspace) -> None:
    rows, width = t["y"].shape
    heads = attributes["heads"]
    layout = CacheLayout(heads, heads, attributes["head_size"], router="none")
    queries, keys, values = (workspace.take(2 * rows * width) for _ in range(3))
    control = workspace.take(4 * CONTROL_WIDTH * rows)
    angles = t.get("places", NULL), t.get("frequencies", NULL)
    kernel = Kernel("split_heads.cu", "split_heads", cache_defines(layout))
    given = (
        t.get(name, Buffer(t["qkv"].address + 4 * width * at)) for at, name in enumerate(("qkv", "keys", "values"))
    )
    inputs: Arguments = *given, t["qkv"].shape[1], t.get("head_norms", NULL), attributes["epsilon"], *angles
    gpu.launch(Launch(kernel, (rows, 1), 192, (*inputs, queries, keys, values, control, heads), 4 * 3 * heads))
    if not (side := attributes["window"]):
        gpu.launch(flash_launch(layout, (queries, control, keys, values, NULL, t["y"]), rows, rows))
        return
    merge = attributes["merge"]
    most_windows = ceil_div(rows, side * merge)  # as in a frame of one line of tokens
    slots = MAX_WINDOW**2
    shared = slots * (4 * (layout.head_size + 8) + 4)
    kernel = Kernel("window_attention.cu", "window_attention", cache_defines(layout))
    arguments = queries, keys, values, t["places"], t["y"], rows, side, merge
    gpu.launch(Launch(kernel, (most_windows, heads), 2 * slots, arguments, shared))


FULL_ATTENTION = Operator(
    name="FullAttention",
    doc=__doc__,
    inputs={
        "qkv": "float",
        **dict.fromkeys(("places", "frequencies"), ByAttribute("rope", (None, "float"))),
        **dict.fromkeys(("keys", "values", "head_norms"), ByAttribute("apart", (None, "float"))),
    },
    outputs={"y": "float"},
    attributes={**dict.fromkeys(("heads", "head_size", "rope", "apart", "window", "merge"), INT), "epsilon": FLOAT},
    output_shapes=lambda t, attributes: {"y": (t["qkv"][0], attributes["heads"] * attributes["head_size"])},
    lower=_lower_attention,
    launch=_launch_attention,
)


def _lower_positions(g: Lowering, t: Names, attributes: Attributes) -> None:
    side, hidden = g.weights[t["table"]].shape[1:]
    table = g.weight(t["table"], lambda square: square.reshape(-1, hidden))
    if attributes["by_axis"]:
        entries = g("Add", g("Cast", g("Slice", t["places"], [0], [2], [1]), to=TensorProto.INT64), [0, side])
        g.define(t["y"], g("ReduceSum", g("Gather", table, entries), [1], keepdims=0))
        return

    def neighbours(column: int) -> list[tuple[str, str]]:
        """Returns the two nearest indices along one axis, each with its weight."""
        place = g("Gather", t["places"], [column], axis=1)
        first = g("Cast", place, to=TensorProto.INT64)
        past = g("Sub", place, g("Floor", place))
        return [(first, g("Sub", 1.0, past)), (g("Min", g("Add", first, 1), side - 1), past)]

    corners = [
        g("Mul", g("GatherND", table, g("Add", g("Mul", row, side), column)), g("Mul", down, across))
        for row, down in neighbours(2)
        for column, across in neighbours(3)
    ]
    g.define(t["y"], g("Sum", *corners))


def _launch_positions(gpu: Launcher, t: Buffers, attributes: Attributes, _: Workspace) -> None:
    side, hidden = t["table"].shape[1:]
    arguments = (t["places"], t["table"], t["y"], side, hidden, attributes["by_axis"])
    gpu.launch(Launch(Kernel("positions.cu", "positions"), (t["y"].shape[0], 1), 256, arguments))


POSITIONS = Operator(
    name="Positions",
    doc=__doc__,
    inputs={"places": "float", "table": "float"},
    outputs={"y": "float"},
    attributes={"by_axis": INT},
    output_shapes=lambda t, _: {"y": (t["places"][0], t["table"][2])},
    lower=_lower_positions,
    launch=_launch_positions,
)
