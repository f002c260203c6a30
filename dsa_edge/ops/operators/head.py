"""Head: the logits of the rows that `logit_rows` lists, after RMSNorm.

Every token is scored in INT4. Token t belongs to bucket t % buckets, and the best token of each
bucket is scored again from the INT8 rows. That needs no sort, and misses the token of rank r only
when a better one shares its bucket: about r times in `buckets`. `scale_type` is as in SparseLinear.

With `gated`, the scan drops inputs as SparseLinear does, and `reads_out` counts the bytes of codes that each row
chose. The second stage always has every input. A negative threshold drops none, and limits the second stage instead:
it takes only the tokens whose first score is at least the row's best plus that threshold.

With a `soft_cap` above 0, each logit ends as soft_cap * tanh(logit / soft_cap).
"""

import numpy as np

from dsa_edge.description.state import FEW_ROWS
from dsa_edge.description.tensors import ceil_div
from dsa_edge.description.weights import Head
from dsa_edge.ops.launching import NULL, Kernel, Launch, Launcher, Workspace
from dsa_edge.ops.linear_kernels import launch_few_rows, launch_lone_rows
from dsa_edge.ops.linear_lowering import MATRIX_INPUTS, LoweredMatrix
from dsa_edge.ops.lowering import Lowering, table_rows
from dsa_edge.ops.operator import FLOAT, INT, Attributes, Buffers, ByAttribute, Names, Operator, Shapes

_IF_GATED = ByAttribute("gated", (None, "float"))
_FEWEST_BUCKETS = 32  # this and the next are those of a block of head.cu
_MOST_BUCKETS = 1024
_BLOCKS_FOR_AN_SM = 4


def head_attributes(head: Head, epsilon: float) -> Attributes:
    own = {"buckets": head.buckets, "gated": int(head.gated), "soft_cap": head.soft_cap or 0.0}
    return {"epsilon": epsilon, **own, **head.format.attributes()}


def _output_shapes(t: Shapes, _: Attributes) -> Shapes:
    return {"y": (t["logit_rows"][0], t["row_scales"][0]), "reads_out": (t["logit_rows"][0], 1)}


def _lower(g: Lowering, t: Names, attributes: Attributes) -> None:
    vocabulary = g.weights[t["row_scales"]].size
    buckets = attributes["buckets"]
    x = g("RMSNormalization", g("Gather", t["x"], t["logit_rows"]), g.weight(t["norm"]), epsilon=attributes["epsilon"])
    centred = g("Sub", x, g.weight(t["mean"]))
    matrix = LoweredMatrix(g, t, attributes)
    if attributes["gated"]:
        product, reads = matrix.gated_product(centred)
        g.define(t["reads_out"], reads)
    else:
        product = matrix.product(centred)
    scan = g("Slice", product, [0], [vocabulary], [1])
    by_bucket = g("Reshape", g("Pad", scan, [0, 0, 0, -vocabulary % buckets], -np.inf), [0, -1, buckets])
    best = g("Add", g("Mul", g("ArgMax", by_bucket, axis=1, keepdims=0), buckets), np.arange(buckets))
    products = g("Squeeze", g("MatMul", table_rows(g, t["rows"], best), g("Unsqueeze", x, [2])), [2])
    fine = g("Mul", products, g("Gather", g.weight(t["row_scales"]), best))
    if attributes["gated"]:
        coarse = g("GatherElements", scan, best, axis=1)
        too_low = g("Less", g("Sub", coarse, g("ReduceMax", coarse, [1])), t["threshold"])
        fine = g("Where", g("And", too_low, g("Less", t["threshold"], 0.0)), coarse, fine)
    logits = g("ScatterElements", scan, best, fine, axis=1)
    cap = attributes["soft_cap"]
    g.define(t["y"], g("Mul", g("Tanh", g("Div", logits, cap)), cap) if cap else logits)


def _launch(gpu: Launcher, t: Buffers, attributes: Attributes, workspace: Workspace) -> None:
    rows, vocabulary = t["y"].shape
    if 1 < rows <= FEW_ROWS:
        launch_few_rows(gpu, t, attributes, workspace)
    else:
        launch_lone_rows(gpu, t, attributes)
    floors = NULL
    if attributes["gated"]:
        floors = workspace.take(4 * rows)
        gpu.launch(
            Launch(Kernel("head.cu", "rescoring_floor"), (1, rows), 1024, (t["y"], t["threshold"], floors, vocabulary))
        )
    buckets = attributes["buckets"]
    blocks = min(ceil_div(_BLOCKS_FOR_AN_SM * gpu.sms, rows), ceil_div(buckets, _FEWEST_BUCKETS))
    blocks = max(blocks, ceil_div(buckets, _MOST_BUCKETS))
    inputs = t["x"], t["logit_rows"], t["norm"], attributes["epsilon"], t["rows"], t["row_scales"], floors
    arguments = (*inputs, t["y"], t["x"].shape[1], vocabulary, buckets)
    gpu.launch(Launch(Kernel("head.cu", "rescore"), (blocks, rows), 256, arguments))
    if cap := attributes["soft_cap"]:
        gpu.launch(Launch(Kernel("head.cu", "soft_cap"), (gpu.sms, 1), 1024, (t["y"], cap, rows * vocabulary)))


HEAD = Operator(
    name="Head",
    doc=__doc__,
    inputs={
        "x": "float",
        "logit_rows": "int32",
        "norm": "float",
        "mean": "float",
        "bias": "float",
        "rows": "int32",
        "row_scales": "float",
        **MATRIX_INPUTS,
        "saliency": _IF_GATED,
        "threshold": _IF_GATED,
    },
    outputs={"y": "float", "reads_out": _IF_GATED},
    attributes={"epsilon": FLOAT, "buckets": INT, "gated": INT, "soft_cap": FLOAT, "scale_type": INT},
    output_shapes=_output_shapes,
    lower=_lower,
    launch=_launch,
)
