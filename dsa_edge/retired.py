"""Released names that nothing here uses any longer, stated in today's terms. Only aliases.py points here."""

import numpy as np

from dsa_edge.bundle.lift import lift_architecture
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.cache import CacheLayout
from dsa_edge.description.tensors import Array, Tensors
from dsa_edge.description.traffic import cache_bytes_read, weight_bytes_read
from dsa_edge.ops.attention.cached import Cached
from dsa_edge.ops.attention.routing import Router, new_sketches
from dsa_edge.ops.builder import make_graph
from dsa_edge.ops.graph import Graph
from dsa_edge.ops.lowering import Lowering
from dsa_edge.ops.operator import Names
from dsa_edge.ops.step import MAX_BUDGET, Row, Sparsity, cutoffs_of

NORM, NORM_SWIGLU, RESIDUAL = range(3)  # the values of `fusion` in a stored graph of opset 1
SPARSE_FROM = 1  # an entry of such a graph's `control`


def control_inputs(position: int, sparse_from: int, sparsity: Sparsity) -> tuple[Array, Array]:
    """The `control` and `threshold` of a stored graph of opset 1."""
    control = [position, max(sparse_from, 1), sparsity.budget_at(position) or MAX_BUDGET]
    return np.array(control, np.int32), np.array([sparsity.threshold], np.float32)


def cutoffs_input(sparsity: Sparsity, layers: int) -> Array:
    return cutoffs_of([Row(0, 1, sparsity)], layers).ravel()


def build_graph(shape: Architecture, tensors: Tensors) -> Graph:
    return make_graph(lift_architecture(shape, tensors), tensors)


def weight_bytes(graph: Graph, shape: Architecture, rate: float) -> float:
    return weight_bytes_read(lift_architecture(shape, graph.weights), rate)


def cache_bytes(graph: Graph, shape: Architecture, position: int, budget: int | None) -> int:
    return cache_bytes_read(lift_architecture(shape, graph.weights), position, budget)


def is_pooled(router_query_shape: tuple[object, ...]) -> bool:
    return len(router_query_shape) == 2


def head_scores(g: Lowering, queries: str, keys: str, kv_heads: int, group: int) -> str:
    stacked = g("Reshape", queries, g("Concat", [kv_heads, -1], g("Shape", queries, start=2), axis=0))
    product = _all_new(g, keys, kv_heads).scores(stacked)
    return g("Reshape", product, g("Concat", [kv_heads, group, -1], g("Shape", product, start=2), axis=0))


def key_sketches(g: Lowering, t: Names, keys: str) -> str:
    layout = _layout(g, t)
    return g("Slice", keys, [0], [0], [2]) if layout.router == "pooled" else new_sketches(g, t, layout, keys, keys)


def chosen_keys(g: Lowering, t: Names, queries: str, keys: str, sketches: str, length: str) -> str:
    layout = _layout(g, t)
    if layout.router == "pooled":
        whole = _all_new(g, keys, layout.kv_heads)
        pools = new_sketches(g, {**t, "keys": whole.past}, layout, whole.new, whole.new)
        sketches = g("Transpose", pools, perm=[1, 0, 2])
    return g("Equal", Router(g, t, layout, length).mask(queries, _all_new(g, sketches, layout.kv_heads)), 0.0)


def _layout(g: Lowering, t: Names) -> CacheLayout:
    shape = g.weights[t["router_key"]].shape
    return CacheLayout(shape[0], shape[1], router="pooled" if is_pooled(shape) else "projected")


def _all_new(g: Lowering, by_head: str, kv_heads: int) -> Cached:
    entries = g("Transpose", by_head, perm=[1, 0, 2])
    return Cached(g, g("Slice", entries, [0], [1], [0]), entries, kv_heads)
