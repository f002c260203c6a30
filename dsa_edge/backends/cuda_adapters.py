"""The `cuda` back end's pool of adapters, and the launches of a run that has some."""

import ctypes
from collections.abc import Collection, Sequence
from functools import lru_cache

import numpy as np

from dsa_edge.backends.adapter_pool import USUAL_PLACES, AdapterPool, PoolShape
from dsa_edge.backends.cuda_parts import queue
from dsa_edge.backends.gpu import Gpu
from dsa_edge.backends.plan import MemoryPlan, most_rows
from dsa_edge.description.tensors import Array
from dsa_edge.ops.adapter import TILE_BYTES, Adapter, Target
from dsa_edge.ops.builder import Subgraph
from dsa_edge.ops.graph import Graph
from dsa_edge.ops.launching import Buffer, Launch, Workspace
from dsa_edge.ops.low_rank import (
    LOW_RANK,
    NO_ADAPTER,
    PLACES,
    RANGE_BYTES,
    adapter_targets,
    shrunk_bytes,
    table_of,
    tensor_of,
    with_adapters,
)
from dsa_edge.ops.step import Span


class PoolPlan:
    """The offsets within a pool's block of memory. All its nodes share their outputs' room, which is soon read."""

    def __init__(self, shape: PoolShape, targets: dict[str, Target], rows: int) -> None:
        self.targets = {name: target for name, target in targets.items() if name in shape.ranks}
        self.entries = sum(1 + target.output_tiles for target in self.targets.values())  # in a place's table
        block = Workspace()
        self.places = block.take(4 * rows).address
        self.tables = block.take(len(shape.names) * self.entries * RANGE_BYTES).address
        self.y = block.take(4 * rows * max(target.outputs for target in self.targets.values())).address
        self.shrunk = block.take(shrunk_bytes(rows, max(shape.ranks.values()))).address
        self.tiles = block.take(len(shape.names) * shape.tiles * TILE_BYTES).address
        self.size = block.used


def pool_bytes(graph: Graph, adapters: Collection[Adapter], places: int = USUAL_PLACES) -> int:
    """Returns the memory of a pool that has room for any of these adapters."""
    shape = PoolShape().with_room_for(adapters, places)
    return PoolPlan(shape, adapter_targets(graph.decoder), most_rows(graph.architecture)).size if adapters else 0


class CudaAdapters(AdapterPool):
    """With `starved`, the tiles lie in pinned host memory, as the model's matrices do."""

    def __init__(
        self, gpu: Gpu, base: int, plan: MemoryPlan, decoder: Subgraph, reserve: int, starved: bool = False
    ) -> None:
        super().__init__(reserve)
        self._gpu = gpu
        self._base = base
        self._plan = plan
        self._decoder = decoder
        self._starved = starved
        self._places = gpu.pinned(4 * plan.rows).view(np.int32)
        self._block = 0
        self.version = 0  # changes with the pool's addresses
        self.launches = lru_cache(16)(self._launches)

    def write(self, run: Sequence[Span], rows: int) -> None:
        """Writes each row's place. Any rows after the run's have no adapter."""
        end = 0
        for span in run:
            start = end
            end += len(span.tokens)
            self._places[start:end] = self.place_of(span.adapter) if span.adapter else NO_ADAPTER
        self._places[end:rows] = NO_ADAPTER

    def queue_upload(self, rows: int) -> None:
        self._gpu.upload(self._block + self._pool.places, self._places[:rows])

    def _launches(self, calls: int, rows: int, logit_rows: int, profiled: bool) -> list[Launch]:
        """Returns the launches of the decoder's first `calls`, with the adapters' own."""
        adapted = list(with_adapters(self._decoder.calls[:calls], self.shape.ranks))
        return self._plan.launches(
            self._gpu, self._base, adapted, rows, logit_rows, profiled, self._buffers(self.shape, rows)
        )

    def _buffers(self, shape: PoolShape, rows: int) -> dict[str, Buffer]:
        pool = self._pool
        tiles = Buffer(self._tiles, (len(shape.names), shape.tiles))
        buffers = {PLACES: Buffer(self._block + pool.places, (rows,))}
        table = self._block + pool.tables
        for name, target in pool.targets.items():
            own = {
                "down": tiles,
                "up": tiles,
                "ranges": Buffer(table, (len(shape.names), pool.entries)),
                "y": Buffer(self._block + pool.y, (rows, target.outputs)),
                "shrunk": Buffer(self._block + pool.shrunk, (rows, shape.ranks[name])),
            }
            buffers |= {tensor_of(name, key): buffer for key, buffer in own.items()}
            table += (1 + target.output_tiles) * RANGE_BYTES
        return buffers

    def _resize(self, shape: PoolShape) -> None:
        gpu = self._gpu
        pool = PoolPlan(shape, adapter_targets(self._decoder), self._plan.rows)
        self._check_fit(pool.size, gpu.free_bytes())
        block = gpu.allocate(pool.size)
        gpu.synchronize()
        if self._block:
            gpu.free(self._block)
        self._block = block
        self._pool = pool
        self._tiles = gpu.pinned(pool.size - pool.tiles).ctypes.data if self._starved else block + pool.tiles
        self.version += 1
        self.launches.cache_clear()
        self._load_kernels(shape)

    def _load_kernels(self, shape: PoolShape) -> None:
        """Runs one node on rows with no adapter, so that no request waits for the compiler."""
        node = next(call for call in with_adapters(self._decoder.calls, shape.ranks) if call.operator is LOW_RANK)
        self.write([], 2)
        self.queue_upload(2)
        for rows in (1, 2):
            outside = self._buffers(shape, rows)
            queue(self._gpu, self._plan.launches(self._gpu, self._base, [node], rows, outside=outside))
        self._gpu.synchronize()

    def _fill(self, place: int, adapter: Adapter, tiles: Array) -> None:
        pool = self._pool
        table = np.concatenate([table_of(target, adapter.parts.get(name)) for name, target in pool.targets.items()])
        self._gpu.upload(self._block + pool.tables + place * table.nbytes, table)
        address = self._tiles + place * self.shape.tiles * TILE_BYTES
        if self._starved:
            ctypes.memmove(address, tiles.ctypes.data, tiles.nbytes)
        else:
            self._gpu.upload(address, tiles)
        self._gpu.synchronize()
