"""SparseAttention's lowering.

A run takes consecutive rows of one slot. Each cache input is that slot's past after one spare entry of zeros, as FP32
[1 + entries, KV heads, width], and is read where it lies. Each cache output holds only what is new, which the caller
appends. So no run copies the cache.

With a window the past may be a ring that has wrapped. Position p is then its entry p % entries.
"""

import numpy as np
from onnx import TensorProto

from dsa_edge.description.cache import CacheLayout
from dsa_edge.description.layers import AttentionSpec
from dsa_edge.description.weights import INT8_LIMIT
from dsa_edge.ops.attention.cached import Cached
from dsa_edge.ops.attention.routing import Router, new_sketches, round_to_int8, routed_rows
from dsa_edge.ops.lowering import Lowering, control_entry, row_positions
from dsa_edge.ops.operator import Names
from dsa_edge.ops.step import ROPE_POSITION

_HALF = np.finfo(np.float16)


def lowered_caches(layout: CacheLayout) -> dict[str, tuple[int, int]]:
    """Each cache that the lowering has, as the positions that one entry stands for, and its width."""
    sketches = {} if layout.router == "none" else {"sketches": (layout.sketch_span, layout.sketch_width)}
    return {**dict.fromkeys(("keys", "values"), (1, layout.head_size)), **sketches}


def lower_attention(g: Lowering, t: Names, spec: AttentionSpec, epsilon: float) -> None:
    layout, heads = spec.cache, spec.heads
    kv_heads, size = layout.kv_heads, layout.head_size
    turning, values = g.several("Split", 2, g("Reshape", t["qkv"], [0, -1, size]), [heads + kv_heads, kv_heads], axis=1)
    if spec.head_norms:
        norms = g.weight(t["head_norms"], lambda pair: pair.repeat([heads, kv_heads], axis=0))
        turning = g("Mul", g("RMSNormalization", turning, np.ones(size, np.float32), epsilon=epsilon), norms)
    queries, keys = g.several("Split", 2, _rotate(g, turning, t, size), [heads, kv_heads], axis=1)
    new = {"keys": _as_cached(g, keys, layout), "values": _as_cached(g, values, layout)}
    if layout.router != "none":
        new["sketches"] = new_sketches(g, t, layout, keys, new["keys"])
    for name, entries in new.items():
        g.define(t[f"{name}_out"], entries)
    cached = {name: Cached(g, t[name], entries, kv_heads) for name, entries in new.items()}
    mixed = _attend(g, t, layout, g("Transpose", queries, perm=[1, 0, 2]), cached)
    g.define(t["y"], g("Reshape", g("Transpose", g("Reshape", mixed, [heads, -1, size]), perm=[1, 0, 2]), [0, -1]))


def _attend(g: Lowering, t: Names, layout: CacheLayout, queries: str, cached: dict[str, Cached]) -> str:
    """From queries [heads, rows, size] to [KV heads, group * rows, size]."""
    keys, values, positions = cached["keys"], cached["values"], row_positions(g, t["control"])
    length = g("Add", g("ReduceMax", positions, keepdims=0), 1)
    held = _ring_positions(g, keys.past, positions) if layout.window else g("Range", 0, length, 1)
    behind = g("Sub", positions, held)
    visible = g("GreaterOrEqual", behind, 0)
    if layout.window:
        visible = g("And", visible, g("Less", behind, layout.window))
    causal = g("Where", visible, 0.0, -np.inf)
    by_row = g("Concat", [layout.kv_heads, -1], g("Shape", causal), axis=0)
    stacked = g("Concat", [layout.kv_heads, -1], g("Shape", held), axis=0)
    scaled = g("Reshape", g("Mul", queries, layout.head_size**-0.5), [layout.kv_heads, -1, layout.head_size])

    def weights(mask: str) -> str:
        return g("Softmax", g("Add", g("Reshape", keys.scores(scaled), by_row), mask))

    def masked(mask: str) -> str:
        return values.mix(g("Reshape", weights(mask), stacked))

    if layout.router == "none":
        return masked(causal)
    router, _ = Router(g, t, layout, length), (keys.vectors, values.vectors)
    any_routed = g("ReduceMax", g("Cast", routed_rows(g, t["control"]), to=TensorProto.INT32), keepdims=0)
    any_routed, alone = g("Cast", any_routed, to=TensorProto.BOOL), g("Equal", g("Size", positions), 1)

    def routed_mask() -> str:
        return g("Add", router.mask(queries, cached["sketches"]), causal)

    def gathered() -> str:
        """A lone row reads only its tiles. Several rows would read most of the cache between them."""
        chosen = router.tiles(queries, cached["sketches"]), router.newest_tile
        return values.of_tiles(*chosen).mix(g("Softmax", keys.of_tiles(*chosen).scores(scaled)))

    if g.measures_coverage:  # the share of each row's true attention that falls on the keys read
        mask = g.choose(any_routed, routed_mask, lambda: g("Unsqueeze", causal, [0, 1]))
        covered = g("ReduceSum", g("Mul", weights(causal), g("Exp", mask)), [3], keepdims=0)
        g.coverage.append(g("ReduceMean", covered, [0, 1], keepdims=0))
        return masked(mask)
    return g.choose(
        any_routed, lambda: g.choose(alone, gathered, lambda: masked(routed_mask())), lambda: masked(causal)
    )


def _ring_positions(g: Lowering, past: str, positions: str) -> str:
    """The position that each entry of the past holds, and then the rows' own."""
    entries = g("Sub", g("Squeeze", g("Shape", past, end=1)), 1)
    newest = g("Sub", g("ReduceMin", positions, keepdims=0), 1)
    ages = g("Mod", g("Sub", newest, g("Range", 0, entries, 1)), g("Max", entries, 1))
    return g("Concat", g("Sub", newest, ages), g("Reshape", positions, [-1]), axis=0)


def _rotate(g: Lowering, x: str, t: Names, size: int) -> str:
    positions = g("Cast", control_entry(g, t["control"], ROPE_POSITION), to=TensorProto.FLOAT)
    if "rope_axes" in t:
        positions = g("Add", positions, g("MatMul", t["rope_offsets"], g.weight(t["rope_axes"])))
    return turned(g, x, g("Mul", positions, g.weight(t["frequencies"])), size)


def turned(g: Lowering, x: str, angles: str, size: int) -> str:
    """RoPE on [rows, heads, size] by [rows, size / 2] angles, pairing channel i with channel i + size / 2."""
    angles = g("Unsqueeze", angles, [1])
    cos, sin = g("Cos", angles), g("Sin", angles)
    low, high = g.several("Split", 2, x, [size // 2, size // 2], axis=2)
    crossed = g("Mul", g("Concat", high, low, axis=2), g("Concat", g("Neg", sin), sin, axis=2))
    return g("Add", g("Mul", x, g("Concat", cos, cos, axis=2)), crossed)


def _as_cached(g: Lowering, vectors: str, layout: CacheLayout) -> str:
    """An INT8 cache is held as the floats that its levels stand for."""
    if layout.dtype != "int8":
        return vectors
    largest = g("Min", g("ReduceMax", g("Abs", vectors), [2]), float(_HALF.max))
    scales = g("Max", g("Div", largest, float(INT8_LIMIT)), float(_HALF.smallest_subnormal))
    scales = g("Cast", g("Cast", scales, to=TensorProto.FLOAT16), to=TensorProto.FLOAT)
    return g("Mul", round_to_int8(g, g("Div", vectors, scales)), scales)
