"""LowRank: y = residual + x @ down.T @ up.T, by each row's own adapter. A row with none gets `residual`.

No stored graph has it. A back end puts one before each node that its adapters change, and that node adds `y` to its
product.

    norm      1: x passes through RMSNorm first, with the weights `norm` and with `epsilon`
    residual  0: there is none

The kernels take a pool of adapters. `places` has each row's place in it, or -1. `down` and `up` are both the pool's
tiles, and `ranges` is this node's part of each place's table. The lowering takes one adapter's matrices, transposed.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dsa_edge.description.state import FEW_ROWS
from dsa_edge.description.tensors import Array, ceil_div, round_up
from dsa_edge.ops.adapter import COUNT, EVEN, ODD, RANKS, WIDTH, Part, Target
from dsa_edge.ops.builder import Subgraph
from dsa_edge.ops.launching import NULL, Kernel, Launch, Launcher, Workspace
from dsa_edge.ops.lowering import Lowering
from dsa_edge.ops.operator import FLOAT, INT, Attributes, Buffers, ByAttribute, Call, Names, Operator, Shapes
from dsa_edge.ops.operators.delta_rule import DELTA_RULE
from dsa_edge.ops.operators.sparse_linear import SPARSE_LINEAR

PLACES = "adapter_places"
NO_ADAPTER = -1
RANGE_BYTES = 16  # this and the next three follow the kernels
_BLOCK_ROWS = 16
_SQUARES = 4
_SHRINK_THREADS = 256
_MOST_SPLITS = 16  # for several rows


class _Kernels(NamedTuple):
    """A source of the two kernels, and what one of their blocks takes."""

    source: str
    inputs: int
    outputs: int
    expand_threads: int


_FOR_ONE_ROW = _Kernels("low_rank_row.cu", 1024, 512, 256)
_FOR_SEVERAL = _Kernels("low_rank.cu", 512, 512, 128)


def adapter_targets(decoder: Subgraph) -> dict[str, Target]:
    """Returns the nodes that an adapter can change, by name: the projections, and the delta rule for its gates."""
    targets = {}
    for call in decoder.calls:
        shapes = {key: decoder.weights[name].shape for key, name in call.tensors.items() if name in decoder.weights}
        if call.operator is SPARSE_LINEAR:
            targets[call.name] = Target(shapes["mean"][0], shapes["bias"][0])
        elif call.operator is DELTA_RULE:
            targets[call.name] = Target(shapes["norm"][0], round_up(shapes["gates"][0], WIDTH))
    return targets


def with_adapters(calls: Sequence[Call], adapted: Collection[str]) -> Iterator[Call]:
    """Yields the calls, with a LowRank before each of the `adapted` ones. Its own tensors are named after that one."""
    for call in calls:
        if call.name not in adapted:
            yield call
            continue
        shared = {key: call.tensors[key] for key in ("x", "norm", "residual") if key in call.tensors}
        own = {key: tensor_of(call.name, key) for key in ("ranges", "down", "up", "y", "shrunk")}
        attributes = {key: int(key in shared) for key in ("norm", "residual")} | {"epsilon": call.attributes["epsilon"]}
        yield Call(LOW_RANK, {**shared, **own, "places": PLACES}, attributes, f"{call.name}.adapter")
        yield replace(
            call, tensors={**call.tensors, "residual": own["y"]}, attributes={**call.attributes, "residual": 1}
        )


def tensor_of(target: str, key: str) -> str:
    return f"{target}.adapter.{key}"


def table_of(target: Target, part: Part | None) -> Array:
    """Returns a node's entries in the table of an adapter, which has this `part` for it or none."""
    table = np.zeros((1 + target.output_tiles, RANGE_BYTES // 4), np.int32)
    if part:
        table[0, :2] = part.start, part.rank // RANKS
        table[1:] = np.column_stack([part.up_starts[:-1], part.ranges[:, [COUNT, EVEN, ODD]]])
    return table


def shrunk_bytes(rows: int, rank: int) -> int:
    """Returns the size of `shrunk` for any run of up to so many rows."""
    return 4 * max(rows, _MOST_SPLITS * FEW_ROWS) * (rank + _SQUARES)


def _output_shapes(t: Shapes, _: Attributes) -> Shapes:
    rank, outputs = t["up"]
    return {"y": (t["x"][0], outputs), "shrunk": (t["x"][0], rank)}


def _lower(g: Lowering, t: Names, attributes: Attributes) -> None:
    x = t["x"]
    if attributes["norm"]:
        x = g("RMSNormalization", x, g.weight(t["norm"]), epsilon=attributes["epsilon"])
    y = g("MatMul", g("MatMul", x, t["down"]), t["up"])
    g.define(t["y"], g("Add", y, t["residual"]) if attributes["residual"] else y)


def _launch(gpu: Launcher, t: Buffers, attributes: Attributes, _: Workspace) -> None:
    """`shrunk` has the most ranks that an adapter of the pool has here. A few rows split the inputs among blocks."""
    rows, inputs = t["x"].shape
    outputs = t["y"].shape[1]
    rank = t["shrunk"].shape[1]
    kernels = _FOR_ONE_ROW if rows == 1 else _FOR_SEVERAL
    splits = ceil_div(inputs, kernels.inputs)
    if rows > 1:
        splits = min(splits, _MOST_SPLITS) if rows <= FEW_ROWS else 1
    pool = t["places"], t["ranges"], t["down"], t["ranges"].shape[1], t["down"].shape[1]
    row_blocks = ceil_div(rows, _BLOCK_ROWS)
    grid = ceil_div(rank, 2 * RANKS) * splits, row_blocks
    arguments = (t["x"], t.get("norm", NULL), *pool, t["shrunk"], rows, inputs, rank, splits)
    gpu.launch(Launch(Kernel(kernels.source, "shrink"), grid, _SHRINK_THREADS, arguments))
    grid = ceil_div(outputs, kernels.outputs), row_blocks
    sizes = rows, outputs, rank, splits, inputs if attributes["norm"] else 0
    further = (t["shrunk"], *pool, t.get("residual", NULL), t["y"], *sizes, attributes["epsilon"])
    shared_bytes = 4 * min(rows, _BLOCK_ROWS) * (rank + _SQUARES)
    gpu.launch(Launch(Kernel(kernels.source, "expand"), grid, kernels.expand_threads, further, shared_bytes))


LOW_RANK = Operator(
    name="LowRank",
    doc=__doc__,
    inputs={
        "x": "float",
        "places": "int32",
        "ranges": "int32",
        "down": "float16",
        "up": "float16",
        "norm": ByAttribute("norm", (None, "float")),
        "residual": ByAttribute("residual", (None, "float")),
    },
    outputs={"y": "float", "shrunk": "float"},
    attributes={"norm": INT, "residual": INT, "epsilon": FLOAT},
    output_shapes=_output_shapes,
    lower=_lower,
    launch=_launch,
)
