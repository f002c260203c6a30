"""SparseAttention: RoPE, the cache write, and causal attention over the tiles that the router picks.

`control` gives each row a slot, a position in it, a position for RoPE, and a budget. Every row's key and value are
written first, unless the row is padding. A row then attends to its slot's positions up to its own. The caches
change in place.

Each key is cached with a sketch: clip(round(key @ router_key + router_bias)), 16 INT8 values. When a row has more keys
than its budget, each query head scores every sketch with query @ router_query, rounded to INT8. The softmax mass is
summed by tile of 8 keys over the heads that share a KV head. Attention then reads the first tile, the last two, and the
best budget / 8 of the rest. It reads the next best too, until the unread ones hold at most 1 - `coverage` of that mass.

`ancestry` is 0, unless the step is 2 to 16 consecutive rows of one tree, with one budget and coverage. Bit j of a row's
is then set if the position j before its own holds itself or an ancestor. So the highest is the root's, and it is at
most bit 30. Of the positions from the root's on, the row sees only those, and a window counts no others. The rows read
the tiles that the root would if all their heads were its own, and every later tile.

A negated budget marks a tile of a prompt: 128 rows that begin at a multiple of 128, both in the step and in the slot,
and not before position 8,192. They read the tiles that the position before them would if the heads of every eighth row
were its own, and every later tile.

    heads, kv_heads, head_size
    head_norms  1: each query and each key passes through RMSNorm first, with `head_norms` and `epsilon`
                2: so does each value, without weights
    router      0: none. 1: the projected one above. 2: the pooled one, which has vectors in place of those matrices.
                Its sketch is of the mean of four keys, with a value for each channel, and is scored once all four exist
    dense_heads 1: a KV head whose `router_dense` is 1 reads every tile, if the row has any coverage
    window      above 0, a row attends to only this many keys, its own included. It does not go with a router.
                The cache is then a ring, with position p at p % capacity. It must have room for the window and the rows
    cache_type  0: FP16. 1: INT8, with an FP16 scale for each key and each value
    rope_axes   1: each pair of channels rotates by its row's position for RoPE plus rope_offsets @ rope_axes
    lookahead   1: a row also attends to the `lookahead` positions after its own, which a window does not count. They
                are rows of the same step. If any row has some, the step is over 16 rows of one slot, with no budget
    output_gate 1: `qkv` ends with a gate for each channel of the result, which is multiplied by its sigmoid

SharedAttention reads the cache that an earlier SparseAttention gives out, and writes nothing. Its `qkv` has no keys or
values, and its router neither `router_key` nor `router_bias`.
"""

from dataclasses import replace

from dsa_edge.ops.attention_kernels import launch_attention
from dsa_edge.ops.attention_lowering import lower_attention
from dsa_edge.ops.operator import FLOAT, INT, Attributes, ByAttribute, ElementTypes, Operator, Shapes

_CACHE_INPUTS: ElementTypes = {
    **dict.fromkeys(("keys", "values"), ByAttribute("cache_type", ("float16", "int32"))),
    "sketches": ByAttribute("router", (None, "int32", "int32")),
    "cache_scales": ByAttribute("cache_type", (None, "float16")),
}


def _output_shapes(t: Shapes, attributes: Attributes) -> Shapes:
    caches = {f"{name}_out": t[name] for name in _CACHE_INPUTS if name in t}
    return {"y": (t["qkv"][0], attributes["heads"] * attributes["head_size"]), **caches}


SPARSE_ATTENTION = Operator(
    name="SparseAttention",
    doc=__doc__,
    inputs={
        "qkv": "float",
        "control": "int32",
        "ancestry": "int32",
        "frequencies": "float",
        **_CACHE_INPUTS,
        "coverage": ByAttribute("router", (None, "float", "float")),
        "lookahead": ByAttribute("lookahead", (None, "int32")),
        "head_norms": ByAttribute("head_norms", (None, "float", "float")),
        **dict.fromkeys(("router_query", "router_key", "router_bias"), ByAttribute("router", (None, "float", "float"))),
        "router_dense": ByAttribute("dense_heads", (None, "int32")),
        **dict.fromkeys(("rope_offsets", "rope_axes"), ByAttribute("rope_axes", (None, "float"))),
    },
    outputs={"y": "float", **{f"{name}_out": kind for name, kind in _CACHE_INPUTS.items()}},
    attributes={
        **dict.fromkeys(("heads", "kv_heads", "head_size", "router", "window", "cache_type"), INT),
        **dict.fromkeys(("head_norms", "rope_axes", "lookahead", "output_gate", "dense_heads"), INT),
        "epsilon": FLOAT,
    },
    output_shapes=_output_shapes,
    lower=lower_attention,
    launch=launch_attention,
    in_place={f"{name}_out": name for name in _CACHE_INPUTS},
)
SHARED_ATTENTION = replace(
    SPARSE_ATTENTION,
    name="SharedAttention",
    inputs={name: kind for name, kind in SPARSE_ATTENTION.inputs.items() if name not in ("router_key", "router_bias")},
    outputs={"y": "float"},
    in_place={},
)
