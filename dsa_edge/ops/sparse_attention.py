"""SparseAttention: RoPE, the cache write, and causal attention over the tiles that the router picks.

Each key is cached with a sketch: clip(round(key @ router_key + router_bias)), 16 INT8 values. From
position `sparse_from` on, each query head scores every sketch with query @ router_query, rounded to
INT8. The softmax mass is summed by tile of 8 keys over the heads that share a KV head. Attention
then reads the first tile, the last two, and the best budget / 8 of the rest.
"""

import numpy as np
from onnx import TensorProto

from dsa_edge.bundle.layout import FORCED_TILES, RANK, TILE, ceil_div
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.launching import Kernel, Launch, Launcher, Workspace
from dsa_edge.ops.lowering import BUDGET, POSITION, Lowering, control_entry, row_positions, sparse_rows
from dsa_edge.ops.operator import Attributes, Buffers, Names, Operator, Shapes

CACHES = ("keys", "values", "sketches")
_MAX_GROUP, _MAX_HEAD_SIZE = 8, 128  # the limits of attend.cu
_PREFILL_ROWS, _PREFILL_KEYS = 128, 64  # one block of prefill_attention.cu
_ROUTE_THREADS = 512


def _output_shapes(t: Shapes, _: Attributes) -> Shapes:
    heads, size, _rank = t["router_query"]
    return {"y": (t["qkv"][0], heads * size), **{f"{name}_out": t[name] for name in CACHES}}


def _lower(g: Lowering, t: Names, _: Attributes) -> None:
    """Here a cache is FP32 [position, kv_heads, width], and its output holds only the new rows."""
    (heads, size, _rank), kv_heads = g.weights[t["router_query"]].shape, len(g.weights[t["router_key"]])
    group = heads // kv_heads
    positions = row_positions(g, t["control"])

    turning, values = g.several("Split", 2, g("Reshape", t["qkv"], [0, -1, size]), [heads + kv_heads, kv_heads], axis=1)
    queries, keys = g.several("Split", 2, _rotate(g, turning, positions, t, size), [heads, kv_heads], axis=1)
    sketches = g("Squeeze", g("MatMul", g("Unsqueeze", keys, [2]), g.weight(t["router_key"])), [2])
    sketches = g("Clip", g("Round", g("Add", sketches, g.weight(t["router_bias"]))), -127.0, 127.0)
    new = dict(zip(CACHES, (keys, values, sketches), strict=True))
    for name, rows in new.items():
        g.define(t[f"{name}_out"], rows)

    def cached(name: str) -> str:  # [kv_heads, length, width]
        return g("Transpose", g("Concat", t[name], new[name], axis=0), perm=[1, 0, 2])

    def scores(left: str, name: str, width: int) -> str:  # [heads, rows, width] -> [kv_heads, group, rows, length]
        product = g("MatMul", g("Reshape", left, [kv_heads, -1, width]), g("Transpose", cached(name), perm=[0, 2, 1]))
        return g("Reshape", product, g("Concat", [kv_heads, group, -1], g("Unsqueeze", length, [0]), axis=0))

    queries = g("Transpose", queries, perm=[1, 0, 2])
    length = g("Add", control_entry(g, t["control"], POSITION), g("Size", "tokens"))
    causal = g("Where", g("LessOrEqual", g("Range", 0, length, 1), positions), 0.0, -np.inf)

    def routed() -> str:
        probes = g("MatMul", queries, g.weight(t["router_query"]))
        step = g("Div", g("Max", g("ReduceMax", g("Abs", probes), [2]), 1e-30), 127.0)
        guesses = scores(g("Mul", g("Round", g("Div", probes, step)), step), "sketches", RANK)
        mass = g("ReduceSum", g("Softmax", g("Add", guesses, causal)), [1])
        return g("Where", _chosen_keys(g, mass, t["control"], length), causal, -np.inf)

    unrouted = g("Unsqueeze", causal, [0, 1])
    past_budget = g("Greater", length, g("Mul", _tile_limit(g, t["control"]), TILE))
    any_sparse = g("Reshape", g("Gather", sparse_rows(g, t["control"]), -1), np.zeros(0, np.int64))
    mask = g.choose(g("And", past_budget, any_sparse), routed, lambda: unrouted)
    weights = g("Softmax", g("Add", scores(g("Mul", queries, size**-0.5), "keys", size), mask))
    weights = g("Reshape", weights, g("Concat", [kv_heads, -1], g("Unsqueeze", length, [0]), axis=0))
    mixed = g("Reshape", g("MatMul", weights, cached("values")), [heads, -1, size])
    g.define(t["y"], g("Reshape", g("Transpose", mixed, perm=[1, 0, 2]), [0, -1]))


def _rotate(g: Lowering, x: str, positions: str, t: Names, size: int) -> str:
    """RoPE on [rows, heads, size], pairing channel i with channel i + size / 2."""
    angles = g("Mul", g("Cast", positions, to=TensorProto.FLOAT), g.weight(t["frequencies"]))
    cos, sin = g("Cos", g("Unsqueeze", angles, [1])), g("Sin", g("Unsqueeze", angles, [1]))
    low, high = g.several("Split", 2, x, [size // 2, size // 2], axis=2)
    crossed = g("Mul", g("Concat", high, low, axis=2), g("Concat", g("Neg", sin), sin, axis=2))
    return g("Add", g("Mul", x, g("Concat", cos, cos, axis=2)), crossed)


def _tile_limit(g: Lowering, control: str) -> str:
    return g("Add", g("Div", control_entry(g, control, BUDGET), TILE), FORCED_TILES)


def _chosen_keys(g: Lowering, mass: str, control: str, length: str) -> str:
    """The router's mass, float [kv_heads, 1, rows, length], to the keys that are read, as bool."""
    padding = g("Concat", [0], g("Unsqueeze", g("Mod", g("Neg", length), TILE), [0]), axis=0)
    by_tile = g("Reshape", g("Pad", mass, padding, 0.0, [3]), [0, 0, 0, -1, TILE])
    mass = g("ReduceSum", by_tile, [4], keepdims=0)
    tiles = g("Range", 0, g("Div", g("Add", length, TILE - 1), TILE), 1)
    behind = g("Sub", g("Div", row_positions(g, control), TILE), tiles)  # negative for a tile yet to come
    forced = g("Or", g("Equal", tiles, 0), g("Less", behind, 2))
    mass = g("Where", g("Less", behind, 0), -1.0, g("Where", forced, np.inf, mass))
    best, indices = g.several("TopK", 2, mass, g("Unsqueeze", _tile_limit(g, control), [0]))
    ones, zeros = g("Expand", 1.0, g("Shape", best)), g("Expand", 0.0, g("Shape", mass))
    chosen = g("Greater", g("ScatterElements", zeros, indices, ones, axis=3), 0.0)
    by_key = g("Gather", chosen, g("Div", g("Range", 0, length, 1), TILE), axis=3)
    return g("Or", by_key, g("Not", sparse_rows(g, control)))


def _launch(gpu: Launcher, t: Buffers, _: Attributes, workspace: Workspace) -> None:
    """One row is a decode step. Several are prefill, which is dense. The caches change in place."""
    rows, heads = t["qkv"].shape[0], t["router_query"].shape[0]
    kv_heads, capacity, size = t["keys"].shape
    group = heads // kv_heads
    if group > _MAX_GROUP or size > _MAX_HEAD_SIZE:
        raise DsaEdgeError(
            f"The GPU kernels take up to {_MAX_GROUP} query heads per KV head, of size up to {_MAX_HEAD_SIZE}; "
            f"this model has {group} of size {size}. Use --backend onnxruntime."
        )
    defines = (("HEAD_SIZE", size), ("GROUP_HEADS", group))
    control, keys, values = t["control"], t["keys"], t["values"]
    queries = workspace.take(2 * rows * heads * size)
    probes, probe_steps, tickets = workspace.take(heads * RANK), workspace.take(4 * heads), workspace.take(8 * kv_heads)
    append = (
        *(t["qkv"], control, t["frequencies"], t["router_query"], t["router_key"], t["router_bias"]),
        *(keys, values, t["sketches"], queries, probes, probe_steps, tickets, capacity),
    )
    gpu.launch(Launch(Kernel("append.cu", "append", defines), (rows, kv_heads), 256, append))
    if rows > 1:
        kernel = Kernel("prefill_attention.cu", "prefill_attention", defines)
        shared = 2 * 2 * _PREFILL_KEYS * (size + 8) * 2  # two stages of padded FP16 keys and values
        prefill = (queries, control, keys, values, t["y"], rows, capacity)
        gpu.launch(Launch(kernel, (heads, ceil_div(rows, _PREFILL_ROWS)), 256, prefill, shared))
        return

    tiles, blocks = ceil_div(capacity, TILE), ceil_div(2 * gpu.sms, kv_heads)  # two blocks for each SM
    if 4 * tiles + 4096 > gpu.max_shared_bytes:
        raise DsaEdgeError(f"This GPU routes up to {(gpu.max_shared_bytes - 4096) * 2:,} tokens. Lower --context.")
    masses, chosen = workspace.take(4 * heads * tiles), workspace.take(4 * kv_heads * tiles)
    route = (probes, probe_steps, control, t["sketches"], masses, chosen, tickets, capacity)
    grid = min(blocks, ceil_div(tiles, _ROUTE_THREADS)), kv_heads
    gpu.launch(Launch(Kernel("route.cu", "route", defines), grid, _ROUTE_THREADS, route, 4 * tiles))
    splits = min(blocks, 16)
    partials = workspace.take(4 * heads * splits * (size + 2))
    attend = (queries, control, keys, values, chosen, partials, tickets, t["y"], capacity)
    gpu.launch(Launch(Kernel("attend.cu", "attend", defines), (splits, kv_heads), 256, attend))


SPARSE_ATTENTION = Operator(
    name="SparseAttention",
    doc=__doc__,
    inputs={
        "qkv": "float",
        "control": "int32",
        "keys": "float16",
        "values": "float16",
        "sketches": "int32",
        "frequencies": "float",
        "router_query": "float",
        "router_key": "float",
        "router_bias": "float",
    },
    outputs={"y": "float", "keys_out": "float16", "values_out": "float16", "sketches_out": "int32"},
    attributes={},
    output_shapes=_output_shapes,
    lower=_lower,
    launch=_launch,
    in_place={f"{name}_out": name for name in CACHES},
)
