"""SparseAttention's lowering.

A run takes consecutive rows of one slot. Each cache input is that slot's past after one spare entry of zeros, as FP32
[1 + entries, KV heads, width], and is read where it lies. Each cache output holds only what is new, which the caller
appends. So no run copies the cache.

With a window the past may be a ring that has wrapped. Position p is then its entry p % entries.
"""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from dsa_edge.description.cache import FORCED_TILES, POOL, PROMPT_TILE, TILE, VOTER_GAP, CacheLayout
from dsa_edge.description.tensors import Array
from dsa_edge.description.weights import INT8_LIMIT
from dsa_edge.ops.lowering import Lowering, control_entry, rope, row_positions
from dsa_edge.ops.operator import Attributes, Names
from dsa_edge.ops.step import BUDGET, ROPE_POSITION

_HALF = np.finfo(np.float16)
_MASK_BITS = 32
VALUES_TOO = 2  # as the attribute `head_norms`


def lower_attention(g: Lowering, t: Names, attributes: Attributes) -> None:
    layout = CacheLayout.of(attributes)
    heads = layout.heads
    kv_heads = layout.kv_heads
    size = layout.head_size
    written = kv_heads if "keys_out" in t else 0
    counts = [heads + written, written, heads if attributes["output_gate"] else 0]
    rotated, values, gates = g.several("Split", 3, g("Reshape", t["qkv"], [0, -1, size]), counts, axis=1)

    def normed(x: str) -> str:
        return g("RMSNormalization", x, np.ones(size, np.float32), epsilon=attributes["epsilon"])

    if attributes["head_norms"]:
        rotated = g(
            "Mul", normed(rotated), g.weight(t["head_norms"], lambda pair: pair.repeat([heads, written], axis=0))
        )
    queries, keys = g.several("Split", 2, _rotate(g, rotated, t, size), [heads, written], axis=1)
    if written:
        values = normed(values) if attributes["head_norms"] == VALUES_TOO else values
        new = {"keys": _as_cached(g, keys, layout), "values": _as_cached(g, values, layout)}
        if layout.router != "none":
            new["sketches"] = new_sketches(g, t, layout, keys, new["keys"])
        for name, entries in new.items():
            g.define(t[f"{name}_out"], entries)
            g.pasts[t[f"{name}_out"]] = t[name]
        cached = {name: Cached(g, t[name], entries, kv_heads) for name, entries in new.items()}
    else:
        cached = {name: Cached(g, g.pasts[t[name]], t[name], kv_heads) for name in layout.entries()}
    mixed = _attend(g, t, layout, g("Transpose", queries, perm=[1, 0, 2]), cached)
    mixed = g("Transpose", g("Reshape", mixed, [heads, -1, size]), perm=[1, 0, 2])
    g.define(
        t["y"], g("Reshape", g("Mul", mixed, g("Sigmoid", gates)) if attributes["output_gate"] else mixed, [0, -1])
    )


def _attend(g: Lowering, t: Names, layout: CacheLayout, queries: str, cached: dict[str, "Cached"]) -> str:
    """Attends with queries [heads, rows, size], and returns [KV heads, group * rows, size]."""
    keys = cached["keys"]
    values = cached["values"]
    positions = row_positions(g, t["control"])
    length = g("Add", g("ReduceMax", positions, keepdims=0), 1)
    held = _ring_positions(g, keys.past, positions) if layout.window else g("Range", 0, length, 1)
    behind = g("Sub", positions, held)
    ancestry = Ancestry(g, t["ancestry"])
    least_behind = g("Neg", g("Cast", t["lookahead"], to=TensorProto.INT64)) if "lookahead" in t else 0
    visible = g("And", g("GreaterOrEqual", behind, least_behind), ancestry.sees(behind))
    if layout.window:
        visible = g("And", visible, g("Less", ancestry.distance(behind), layout.window))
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
    router = Router(g, t, layout, length, positions, ancestry)
    keys.vectors()  # made here, outside any branch, these two are views and not copies
    values.vectors()

    def routed_mask() -> str:
        return g("Add", router.mask(queries, cached["sketches"]), causal)

    def gathered() -> str:
        """Reads only the tiles of rows that share a choice. Others would read most of the cache between them."""
        tiles, taken = router.tiles(queries, cached["sketches"])
        chosen = tiles, g("Add", router.newest_start, 1)
        newest = g("Slice", causal, router.newest_start, [np.iinfo(np.int64).max], [1])
        spread = g("Concat", [layout.kv_heads, 1], g("Shape", causal, end=1), [1], axis=0)
        mask = g("Concat", g("Expand", taken, spread), g("Expand", newest, spread), axis=3)
        scores = keys.of_tiles(*chosen).scores(scaled)
        by_head = g("Reshape", scores, g("Concat", [layout.kv_heads, -1], g("Shape", mask, start=2), axis=0))
        return values.of_tiles(*chosen).mix(g("Reshape", g("Softmax", g("Add", by_head, mask)), g("Shape", scores)))

    if g.measures_reads:  # the share of each row's true attention that falls on the keys read, and their number
        mask = g.choose(router.any_routed, routed_mask, lambda: g("Unsqueeze", causal, [0, 1]))
        read = g("Exp", mask)
        sums = (g("ReduceSum", part, [3], keepdims=0) for part in (g("Mul", weights(causal), read), read))
        g.attention_reads.append(g("Concat", *(g("ReduceMean", one, [0, 1]) for one in sums), axis=0))
        return masked(mask)
    return g.choose(
        router.any_routed,
        lambda: g.choose(router.one_choice, gathered, lambda: masked(routed_mask())),
        lambda: masked(causal),
    )


class Ancestry:
    """Says which of the positions before its own a row sees. Those are given by how far they lie `behind` it."""

    def __init__(self, g: Lowering, masks: str) -> None:
        self._g = g
        shifted = g("Div", g("Cast", masks, to=TensorProto.INT64), 1 << np.arange(_MASK_BITS))
        in_tree = g("Min", shifted, 1)
        self._unseen = g("Sub", in_tree, g("Mod", shifted, 2))
        self.behind_root = g("Max", g("Sub", g("ReduceSum", in_tree, [1]), 1), 0)  # as [rows, 1]

    def sees(self, behind: str) -> str:
        return self._g("Equal", self._at(self._unseen, behind), 0)

    def distance(self, behind: str) -> str:
        """Returns how far back they lie among the positions that the row sees."""
        return self._g("Sub", behind, self._at(self._g("CumSum", self._unseen, 1), behind))

    def _at(self, by_bit: str, behind: str) -> str:
        return self._g("GatherElements", by_bit, self._g("Clip", behind, 0, _MASK_BITS - 1), axis=1)


def _ring_positions(g: Lowering, past: str, positions: str) -> str:
    """Returns the position that each entry of the past holds, and then the rows' own."""
    entries = g("Sub", g("Squeeze", g("Shape", past, end=1)), 1)
    newest = g("Sub", g("ReduceMin", positions, keepdims=0), 1)
    ages = g("Mod", g("Sub", newest, g("Range", 0, entries, 1)), g("Max", entries, 1))
    return g("Concat", g("Sub", newest, ages), g("Reshape", positions, [-1]), axis=0)


def _rotate(g: Lowering, x: str, t: Names, size: int) -> str:
    positions = g("Cast", control_entry(g, t["control"], ROPE_POSITION), to=TensorProto.FLOAT)
    if "rope_axes" in t:
        positions = g("Add", positions, g("MatMul", t["rope_offsets"], g.weight(t["rope_axes"])))
    return rope(g, x, g("Mul", positions, g.weight(t["frequencies"])), size)


def _as_cached(g: Lowering, vectors: str, layout: CacheLayout) -> str:
    """Rounds vectors as the cache does. An INT8 cache is held as the floats that its levels stand for."""
    if layout.dtype != "int8":
        return vectors
    largest = g("Min", g("ReduceMax", g("Abs", vectors), [2]), float(_HALF.max))
    scales = g("Max", g("Div", largest, float(INT8_LIMIT)), float(_HALF.smallest_subnormal))
    scales = g("Cast", g("Cast", scales, to=TensorProto.FLOAT16), to=TensorProto.FLOAT)
    return g("Mul", round_to_int8(g, g("Div", vectors, scales)), scales)


@dataclass(frozen=True)
class Cached:
    """Products with a cache in two parts, the past and the run's new entries, each [entries, KV heads, width].

    Joining or transposing the past would copy the whole cache.
    The past begins with a spare entry of zeros, since ONNX Runtime 1.23 crashes on such a product with no entries.
    """

    g: Lowering
    past: str
    new: str
    kv_heads: int

    def vectors(self) -> str:
        """Returns the past as [entries * KV heads, width]."""
        return self.g("Flatten", self.past, axis=2)

    def scores(self, queries: str) -> str:
        """Multiplies queries [KV heads, group * rows, width] by every entry."""
        g = self.g
        of_past = g("Slice", self._times_past(queries, transB=1), [1], [np.iinfo(np.int64).max], [2])
        return g("Concat", of_past, g("MatMul", queries, g("Transpose", self.new, perm=[1, 2, 0])), axis=2)

    def mix(self, weights: str) -> str:
        """Sums the entries by the weights [KV heads, group * rows, entries]."""
        return self._mix_parts(self.g("Pad", weights, [0, 0, 1, 0, 0, 0]), self.g("Shape", self.past, end=1))

    def of_tiles(self, tiles: str, newest_tile: str) -> "Gathered":
        """Gathers the whole tiles [KV heads, count] of the past, and everything from the entry `newest_tile` on."""
        g = self.g
        heads = self.kv_heads
        within = (1 + np.arange(TILE)) * heads + np.arange(heads)[:, None, None]
        indices = g("Reshape", g("Add", g("Mul", g("Unsqueeze", tiles, [2]), TILE * heads), within), [heads, -1])
        newest = g("Concat", g("Slice", self.past, newest_tile, [np.iinfo(np.int64).max], [0]), self.new, axis=0)
        return Gathered(g, g("Gather", self.vectors(), indices), newest, self.kv_heads)

    def _mix_parts(self, weights: str, past_entries: str) -> str:
        g = self.g
        sizes = g("Concat", past_entries, g("Shape", self.new, end=1), axis=0)
        of_past, of_new = g.several("Split", 2, weights, sizes, axis=2)
        return g("Add", self._times_past(of_past), g("MatMul", of_new, g("Transpose", self.new, perm=[1, 0, 2])))

    def _times_past(self, x: str, **attributes: int) -> str:
        """With transBatchB, ONNX Runtime reads [entries, KV heads, width] in place as [KV heads, entries, width]."""
        return self.g("FusedMatMul", x, self.past, domain="com.microsoft", transBatchB=1, **attributes)


class Gathered(Cached):
    """A cache whose past is the tiles of one choice, as [KV heads, entries, width] with no spare entry."""

    def scores(self, queries: str) -> str:
        of_new = self.g("MatMul", queries, self.g("Transpose", self.new, perm=[1, 2, 0]))
        return self.g("Concat", self._times_past(queries, transB=1), of_new, axis=2)

    def mix(self, weights: str) -> str:
        return self._mix_parts(weights, self.g("Shape", self.past, start=1, end=2))

    def _times_past(self, x: str, **attributes: int) -> str:
        return self.g("FusedMatMul", x, self.past, domain="com.microsoft", **attributes)


def round_to_int8(g: Lowering, x: str) -> str:
    return g("Clip", g("Round", x), -float(INT8_LIMIT), float(INT8_LIMIT))


def new_sketches(g: Lowering, t: Names, layout: CacheLayout, keys: str, cached_keys: str) -> str:
    """Returns the sketches that the run's keys complete, as [entries, KV heads, width]."""
    key = g.weight(t["router_key"])
    bias = g.weight(t["router_bias"])
    span = layout.sketch_span
    if layout.router == "projected":
        return round_to_int8(g, g("Add", g("Squeeze", g("MatMul", g("Unsqueeze", keys, [2]), key), [2]), bias))

    end = g("Shape", t["keys"], end=1)
    unfinished = g("Slice", t["keys"], g("Sub", end, g("Mod", g("Sub", end, 1), span)), end, [0])
    joined = g("Concat", unfinished, cached_keys, axis=0)
    whole = g("Mul", g("Div", g("Shape", joined, end=1), span), span)
    total = g("Sum", *(g("Slice", joined, [first], whole, [0], [span]) for first in range(span)))
    return round_to_int8(g, g("Add", g("Mul", g("Div", total, float(span)), key), bias))


def pooled_sketches(keys: Array, router_key: Array, router_bias: Array) -> Array:
    """Returns in NumPy what `new_sketches` does for a pooled router, from keys that begin a pool."""
    pools = keys[: len(keys) // POOL * POOL].reshape(-1, POOL, *keys.shape[1:])
    sketches: Array = np.rint(pools.mean(axis=1) * router_key + router_bias).clip(-INT8_LIMIT, INT8_LIMIT)
    return sketches


class Router:
    """Chooses the keys to read. What depends on the rows alone is made outside any branch, so all layers share it."""

    def __init__(
        self, g: Lowering, t: Names, layout: CacheLayout, length: str, positions: str, ancestry: Ancestry
    ) -> None:
        self.g = g
        self.t = t
        self.layout = layout
        self._length = g("Unsqueeze", length, [0])
        span = layout.sketch_span
        budgets = control_entry(g, t["control"], BUDGET)
        in_tile = g("Less", budgets, 0)
        # Rows with the same root share a choice. That of a prompt's tile is the position before it.
        behind_root = g("Where", in_tile, g("Add", g("Mod", positions, PROMPT_TILE), 1), ancestry.behind_root)
        roots = g("Sub", positions, behind_root)
        votes = g("Or", g("Not", in_tile), g("Equal", g("Mod", positions, VOTER_GAP), VOTER_GAP - 1))
        self._voters = g("Reshape", g("NonZero", g("Reshape", votes, [-1])), [-1])
        voters_roots = g("Gather", roots, self._voters)
        same_root = g("Cast", g("Equal", roots, g("Transpose", voters_roots)), to=TensorProto.FLOAT)
        self._votes = g("Div", same_root, g("ReduceSum", same_root, [1]))  # [rows, voters]
        newest = g("Range", span - 1, length, span)  # the last key in each sketch
        # A row that is not routed may see no sketch at all, so its mask must stay finite.
        self._unseen = g("Where", g("LessOrEqual", newest, voters_roots), 0.0, -1e30)
        self._by_voter = g("Concat", [layout.kv_heads, -1], g("Shape", self._unseen), axis=0)
        tile_count = g("Div", g("Add", self._length, TILE - 1), TILE)
        missing = g("Sub", g("Mul", tile_count, TILE // span), g("Div", self._length, span))
        self._to_whole_tiles = g("Concat", [0] * 7, missing, axis=0)

        own_tiles = g("Div", roots, TILE)
        tiles = g("Range", 0, g("Squeeze", tile_count), 1)
        behind = g("Sub", own_tiles, tiles)
        forced = g("Where", g("Or", g("Equal", tiles, 0), g("Less", behind, 2)), np.inf, 0.0)
        self._is_later = g("Less", behind, 0)
        self._preference = g("Where", self._is_later, -np.inf, forced)
        self._least = g("Add", g("Div", g("Abs", budgets), TILE), FORCED_TILES)
        self._missed = g("Unsqueeze", g("Sub", 1.0, t["coverage"]), [0, 1])
        if "router_dense" in t:
            dense = g("Greater", g.weight(t["router_dense"], lambda marks: marks.reshape(-1, 1, 1, 1).astype("f")), 0.0)
            self._missed = g("Where", g("And", dense, g("Greater", t["coverage"], 0.0)), -np.inf, self._missed)
        # Without a coverage, the tiles need be sorted only as far as the largest budget.
        most = g("Where", g("Greater", t["coverage"], 0.0), tile_count, g("Min", self._least, tile_count))
        self._most = g("ReduceMax", most, [0], keepdims=0)
        self._own_tile = g("ReduceMax", own_tiles, [0], keepdims=0)
        self.any_routed = g("GreaterOrEqual", g("ReduceMax", g("Sub", own_tiles, self._least), keepdims=0), 0)
        self.one_choice = g("Equal", g("ReduceMin", roots, keepdims=0), g("ReduceMax", roots, keepdims=0))
        self.newest_start = g("Mul", self._own_tile, TILE)  # where the root's tile begins, if all rows have one root

    def mask(self, queries: str, sketches: Cached) -> str:
        """Returns [KV heads, 1, rows, length]: 0 on the keys that each row reads, and minus infinity on the others."""
        g = self.g
        mass = g("Add", g("MatMul", self._votes, self._mass(queries, sketches)), self._preference)
        indices, taken = self._best(mass, self._most, self._least, self._missed)
        unread = g("Expand", -np.inf, g("Shape", mass))
        by_tile = g("ScatterElements", unread, indices, g("Where", taken, 0.0, -np.inf), axis=3)
        return g("Slice", self._by_key(g("Where", self._is_later, 0.0, by_tile)), [0], self._length, [3])

    def tiles(self, queries: str, sketches: Cached) -> tuple[str, str]:
        """Returns the tiles before their root's that rows with one choice read, as [KV heads, count], and their mask.

        A head that reads fewer than another has its list filled up with the first tile, masked.
        """
        g = self.g
        preference, least = (g("Slice", one, [0], [1]) for one in (self._preference, self._least))
        missed = g("Slice", self._missed, [0], [1], [2])
        mass = g("Add", g("ReduceMean", self._mass(queries, sketches), [2]), preference)
        most = g("Min", g("Sub", self._most, 1), self._own_tile)
        indices, taken = self._best(g("Slice", mass, [0], self._own_tile, [3]), most, g("Sub", least, 1), missed)
        count = g("ReduceMax", g("ReduceSum", g("Cast", taken, to=TensorProto.INT64), [3]), [0, 1, 2], keepdims=0)
        indices, taken = (g("Slice", one, [0], count, [3]) for one in (indices, taken))
        return g("Reshape", g("Where", taken, indices, 0), [0, -1]), self._by_key(g("Where", taken, 0.0, -np.inf))

    def _best(self, mass: str, most: str, least: str, missed: str) -> tuple[str, str]:
        """Returns the `most` best tiles in order, and whether the budget or the coverage asks for each."""
        g = self.g
        best, indices = g.several("TopK", 2, mass, most)
        left = g("CumSum", g("Where", g("IsInf", best), 0.0, best), 3, reverse=1)
        within_budget = g("Less", g("Range", 0, g("Squeeze", most), 1), least)
        return indices, g("Or", within_budget, g("Greater", left, missed))

    def _by_key(self, by_tile: str) -> str:
        return self.g("Reshape", self.g("Expand", self.g("Unsqueeze", by_tile, [4]), [TILE]), [0, 0, 0, -1])

    def _mass(self, queries: str, sketches: Cached) -> str:
        """Estimates the share of a KV head's attention on each tile, as [KV heads, 1, voters, tiles]."""
        g = self.g
        layout = self.layout
        queries = g("Gather", queries, self._voters, axis=1)
        if layout.router == "pooled":
            probes = g("Mul", queries, g.weight(self.t["router_query"], lambda weight: weight[:, None]))
        else:
            probes = g("MatMul", queries, g.weight(self.t["router_query"]))
        unit = g("Div", g("Max", g("ReduceMax", g("Abs", probes), [2]), 1e-30), float(INT8_LIMIT))
        rounded = g(
            "Reshape", g("Mul", g("Round", g("Div", probes, unit)), unit), [layout.kv_heads, -1, layout.sketch_width]
        )
        estimates = g("Reshape", sketches.scores(rounded), self._by_voter)
        mass = g("Pad", g("ReduceMean", g("Softmax", g("Add", estimates, self._unseen)), [1]), self._to_whole_tiles)
        return g("ReduceSum", g("Reshape", mass, [0, 0, 0, -1, TILE // layout.sketch_span]), [4], keepdims=0)
