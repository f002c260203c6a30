"""FullAttention: every row attends to every row. `qkv` has the queries, keys and values side by side.

heads, head_size
rope  1: each pair of channels of a query or a key first turns by places[:, :2] @ frequencies
"""

from dsa_edge.description.cache import CacheLayout
from dsa_edge.ops.attention.kernels import cache_defines, flash_launch
from dsa_edge.ops.attention.lowering import turned
from dsa_edge.ops.launching import NULL, Kernel, Launch, Launcher, Workspace
from dsa_edge.ops.lowering import Lowering
from dsa_edge.ops.operator import INT, Attributes, Buffers, ByAttribute, Names, Operator
from dsa_edge.ops.step import CONTROL_WIDTH


def _lower(g: Lowering, t: Names, attributes: Attributes) -> None:
    heads, size = attributes["heads"], attributes["head_size"]
    parts = g.several("Split", 3, t["qkv"], [heads * size] * 3, axis=1)
    if attributes["rope"]:
        angles = g("MatMul", g("Gather", t["places"], [0, 1], axis=1), g.weight(t["frequencies"]))
        parts = [*(turned(g, g("Reshape", part, [0, heads, size]), angles, size) for part in parts[:2]), parts[2]]
    batches = (g("Reshape", part, [1, -1, heads * size]) for part in parts)
    g.define(t["y"], g("Squeeze", g("MultiHeadAttention", *batches, domain="com.microsoft", num_heads=heads), [0]))


def _launch(gpu: Launcher, t: Buffers, attributes: Attributes, workspace: Workspace) -> None:
    (rows, width), heads = t["y"].shape, attributes["heads"]
    layout = CacheLayout(heads, attributes["head_size"], router="none")
    queries, keys, values = (workspace.take(2 * rows * width) for _ in range(3))
    control, rope = workspace.take(4 * CONTROL_WIDTH * rows), (t.get("places", NULL), t.get("frequencies", NULL))
    kernel = Kernel("split_heads.cu", "split_heads", cache_defines(heads, layout))
    gpu.launch(Launch(kernel, (rows, 1), 192, (t["qkv"], *rope, queries, keys, values, control, heads)))
    gpu.launch(flash_launch(heads, layout, (queries, control, keys, values, NULL, t["y"]), rows, rows))


FULL_ATTENTION = Operator(
    name="FullAttention",
    doc=__doc__,
    inputs={"qkv": "float", **dict.fromkeys(("places", "frequencies"), ByAttribute("rope", (None, "float")))},
    outputs={"y": "float"},
    attributes=dict.fromkeys(("heads", "head_size", "rope"), INT),
    output_shapes=lambda t, attributes: {"y": (t["qkv"][0], attributes["heads"] * attributes["head_size"])},
    lower=_lower,
    launch=_launch,
)
