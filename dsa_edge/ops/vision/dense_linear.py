"""DenseLinear: y = GELU(LayerNorm(x) @ W + bias) + residual, of which the norm, GELU and the residual are optional.

W is stored output by output, as bytes that hold INT8 levels plus 128. A weight is its level times its output's unit.

    joins     so many neighbouring rows of x are read as one
    norm      0: none. 1: on each row of x. 2: on each joined row
    gelu      0: none. 1: the tanh form. 2: the exact one
    residual  1: it has that input
"""

from typing import get_args

import numpy as np

from dsa_edge.description.tensors import Array, ceil_div
from dsa_edge.description.vision import DenseSpec, Gelu, NormPlace
from dsa_edge.description.weights import GROUP, unpack_levels
from dsa_edge.ops.launching import NULL, Kernel, Launch, Launcher, Workspace
from dsa_edge.ops.lowering import Lowering
from dsa_edge.ops.operator import FLOAT, INT, Attributes, Buffers, ByAttribute, Names, Operator, Shapes
from dsa_edge.ops.shared_product import BLOCK
from dsa_edge.ops.vision.frame_io import FRAME_TOKENS

_NORMS: tuple[NormPlace, ...] = get_args(NormPlace)
_GELUS: tuple[Gelu, ...] = get_args(Gelu)


def dense_attributes(spec: DenseSpec, epsilon: float) -> Attributes:
    choices = {"norm": _NORMS.index(spec.norm), "gelu": _GELUS.index(spec.gelu), "residual": int(spec.residual)}
    return {"joins": spec.joins, **choices, "epsilon": epsilon}


def _output_shapes(t: Shapes, attributes: Attributes) -> Shapes:
    return {"y": (FRAME_TOKENS if attributes["joins"] > 1 else t["x"][0], t["bias"][0])}


def _lower(g: Lowering, t: Names, attributes: Attributes) -> None:
    x, (outputs, words) = t["x"], g.weights[t["levels"]].shape
    if "norm" in t:
        x = g("Reshape", x, [-1, g.weights[t["norm"]].size])
        x = g("LayerNormalization", x, g.weight(t["norm"]), g.weight(t["norm_bias"]), epsilon=attributes["epsilon"])
    x = g("Reshape", x, [-1, 4 * words])
    if g.accuracy_level:

        def by_group(units: Array) -> Array:
            return units[:, None].repeat(4 * words // GROUP, axis=1)

        levels = g.weight(t["levels"], lambda packed: packed.view(np.uint8).reshape(outputs, -1, GROUP))
        sizes = {"K": 4 * words, "N": outputs, "bits": 8, "block_size": GROUP, "accuracy_level": g.accuracy_level}
        y = g("MatMulNBits", x, levels, g.weight(t["units"], by_group), domain="com.microsoft", **sizes)
    else:
        y = g("MatMul", x, g.weight(t["levels"], lambda packed: unpack_levels(packed, g.weights[t["units"]]).T))
    y = g("Add", y, g.weight(t["bias"]))
    if (gelu := _GELUS[attributes["gelu"]]) != "none":
        y = g("FastGelu" if gelu == "tanh" else "Gelu", y, domain="com.microsoft")
    g.define(t["y"], g("Add", y, t["residual"]) if "residual" in t else y)


def _launch(gpu: Launcher, t: Buffers, attributes: Attributes, workspace: Workspace) -> None:
    (rows, outputs), inputs, defines = t["y"].shape, 4 * t["levels"].shape[1], (("GELU", attributes["gelu"]),)
    staged = workspace.take(2 * rows * inputs), workspace.take(4 * rows)
    norm, width = (t.get("norm", NULL), t.get("norm_bias", NULL)), t["norm"].shape[0] if "norm" in t else inputs
    stage = (t["x"], *norm, float(attributes["epsilon"]), *staged, inputs, width)
    gpu.launch(Launch(Kernel("dense_linear.cu", "stage_dense", (("GELU", 0),)), (rows, 1), 128, stage, 4 * inputs))
    product = (*staged, t["levels"], t["units"], t["bias"], t.get("residual", NULL), t["y"], rows, inputs, outputs)
    grid = ceil_div(rows, BLOCK), ceil_div(outputs, BLOCK)
    gpu.launch(Launch(Kernel("dense_linear.cu", "dense_product", defines), grid, 128, product))


DENSE_LINEAR = Operator(
    name="DenseLinear",
    doc=__doc__,
    inputs={
        **{"x": "float", "levels": "int32", "units": "float", "bias": "float"},
        **dict.fromkeys(("norm", "norm_bias"), ByAttribute("norm", (None, "float", "float"))),
        "residual": ByAttribute("residual", (None, "float")),
    },
    outputs={"y": "float"},
    attributes={**dict.fromkeys(("joins", "norm", "gelu", "residual"), INT), "epsilon": FLOAT},
    output_shapes=_output_shapes,
    lower=_lower,
    launch=_launch,
)
