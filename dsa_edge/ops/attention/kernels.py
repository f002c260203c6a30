"""SparseAttention's launcher."""

from typing import get_args

from dsa_edge.description.cache import TILE, CacheLayout, RouterType
from dsa_edge.description.layers import AttentionSpec
from dsa_edge.description.tensors import ceil_div, round_up
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.launching import FEW_ROWS, NULL, WARP, Argument, Buffer, Kernel, Launch, Launcher, Workspace
from dsa_edge.ops.limits import why_no_kernels
from dsa_edge.ops.operator import Buffers

_FLASH_ROWS = 128  # in one block of flash_attention.cu
_ROUTE_BYTES = 10240  # route.cu's static shared memory
_PARTIALS_BYTES = 36 << 10  # the static shared memory that the router leaves for attention.cuh's partial results
_WARP_HEADS, _LARGE_HEAD = 8, 128  # past either, a thread needs so many registers that a block must be smaller
_MAX_BLOCKS = 16  # that share a KV head


def launch_attention(gpu: Launcher, t: Buffers, spec: AttentionSpec, epsilon: float, workspace: Workspace) -> None:
    """The row count chooses among kernels that give the same results, to rounding."""
    if obstacle := why_no_kernels(spec.heads, spec.cache.kv_heads, spec.cache.head_size):
        raise DsaEdgeError(f"{obstacle} Use --backend onnxruntime.")
    attention = _Attention(gpu, t, spec, workspace)
    attention.append(epsilon)
    if attention.rows <= FEW_ROWS:
        attention.attend_few_rows()
    else:
        attention.attend_many_rows()


def rows_in_a_run(spec: AttentionSpec) -> int:
    """How many rows of a short step share one read of a slot's cache, unless they are routed."""
    return max(_WARP_HEADS // (spec.heads // spec.cache.kv_heads), 1)


def cache_defines(heads: int, cache: CacheLayout) -> tuple[tuple[str, int], ...]:
    """Those of cache.cuh."""
    sizes = {"HEAD_SIZE": cache.head_size, "GROUP_HEADS": heads // cache.kv_heads, "WINDOW": cache.window or 0}
    kinds = {"INT8_CACHE": int(cache.dtype == "int8"), "ROUTER": get_args(RouterType).index(cache.router)}
    return tuple((sizes | kinds).items())


def flash_launch(heads: int, cache: CacheLayout, buffers: tuple[Buffer, ...], rows: int, capacity: int) -> Launch:
    """`buffers` are the queries, the control, the keys, the values, their scales and the output."""
    keys = 64 if cache.head_size <= _LARGE_HEAD else 32  # in a stage
    stages = 2 * 2 * keys * (cache.head_size + 8) * 2  # two stages of padded FP16 keys and values
    shared = stages + 2 * keys * cache.head_size * (cache.dtype == "int8")
    kernel = Kernel("flash_attention.cu", "flash_attention", (("KEYS", keys), *cache_defines(heads, cache)))
    return Launch(kernel, (heads, ceil_div(rows, _FLASH_ROWS)), 8 * WARP, (*buffers, rows, capacity), shared)


class _Attention:
    def __init__(self, gpu: Launcher, t: Buffers, spec: AttentionSpec, workspace: Workspace) -> None:
        self.gpu, self.t, self.spec, self.take = gpu, t, spec, workspace.take
        self.rows, self.capacity, self.kv_heads = t["qkv"].shape[0], t["keys"].shape[2], spec.cache.kv_heads
        self.group, self.size = spec.heads // self.kv_heads, spec.cache.head_size
        self.sums_bytes = 8 * round_up(self.group, _WARP_HEADS)  # of the masses that one block of the router leaves
        self.stride = round_up(ceil_div(self.capacity, TILE), WARP)  # of anything that is kept for each tile
        self.cache = t["keys"], t["values"], t.get("cache_scales", NULL)
        self.sketches, queries = t.get("sketches", NULL), self.rows * spec.heads
        self.queries = self.take(2 * queries * spec.cache.head_size)
        self.probes = self.take(queries * spec.cache.sketch_width), self.take(4 * queries)  # and their units
        self.tickets = self.take(8 * self.rows * self.kv_heads)

    def append(self, epsilon: float) -> None:
        t, grid, warps = self.t, (self.rows, self.kv_heads), self.group + 2
        router = [t.get(f"router_{part}", NULL) for part in ("query", "key", "bias")]
        optional = (t.get(name, NULL) for name in ("rope_offsets", "rope_axes", "head_norms"))
        rope: tuple[Argument, ...] = t["qkv"], t["control"], t["frequencies"], *optional, epsilon
        written = *self.cache, self.sketches, self.queries, *self.probes, self.tickets
        norms = {"HEAD_NORMS": int(self.spec.head_norms), "ROPE_AXES": int(self.spec.rope_axes)}
        self._launch("append.cu", "append", grid, warps, (*rope, *router, *written, self.capacity), **norms)
        if self.spec.cache.router == "pooled":
            pool: tuple[Argument, ...] = (
                t["control"],
                t["keys"],
                self.cache[2],
                *router[1:],
                self.sketches,
                self.capacity,
            )
            self._launch("append.cu", "pool", grid, max(4, ceil_div(self.size, WARP)), pool, **norms)

    def attend_few_rows(self) -> None:
        """Each KV head of each row, or of each run of rows, is a task. Several blocks may share one."""
        gpu, stride, size, control = self.gpu, self.stride, self.size, self.t["control"]
        tasks, queries = self.rows * self.kv_heads, self.rows * self.spec.heads
        blocks, sizes, chosen = self._blocks(tasks), (self.capacity, stride), self.take(4 * tasks * stride)
        if self.spec.cache.router != "none":
            most = (gpu.max_shared_bytes - _ROUTE_BYTES) // (4 * WARP) * WARP
            if stride > most:
                raise DsaEdgeError(f"This GPU routes up to {most * TILE:,} tokens. Lower --context.")
            masses, sums = self.take(4 * queries * stride), self.take(self.sums_bytes * tasks * blocks)
            route = (*self.probes, control, self.sketches, masses, sums, chosen, self.tickets, *sizes)
            warps = 16 if self.group <= _WARP_HEADS and self.spec.cache.sketch_width <= _LARGE_HEAD else 8
            grid = min(blocks, ceil_div(stride, warps * WARP // 4)), tasks
            self._launch("route.cu", "route", grid, warps, route, 4 * stride, WARPS=warps, KV_HEADS=self.kv_heads)
        run = rows_in_a_run(self.spec) if self.rows > 1 else 1
        tasks = ceil_div(self.rows, run) * self.kv_heads
        grid, partials = (self._blocks(tasks), tasks), self.take(4 * queries * self._blocks(tasks) * (size + 2))
        # A block that has an SM to itself takes as many warps as there are registers for.
        warps = self._attending_warps(16 if size <= 64 and self.kv_heads <= gpu.sms else 8, run)
        attend = (self.queries, control, *self.cache, chosen, partials, self.tickets, self.t["y"], *sizes, self.rows)
        self._launch("attend.cu", "attend", grid, warps, attend, WARPS=warps, KV_HEADS=self.kv_heads, RUN_ROWS=run)

    def attend_many_rows(self) -> None:
        """Rows that can share a pass over the cache do so, and the second kernel serves the others one by one."""
        rows, heads, stride = self.rows, self.spec.heads, self.stride
        control, y = self.t["control"], self.t["y"]
        self.gpu.launch(
            flash_launch(heads, self.spec.cache, (self.queries, control, *self.cache, y), rows, self.capacity)
        )

        blocks = self._blocks(self.kv_heads)
        masses, sums = self.take(4 * blocks * heads * stride), self.take(self.sums_bytes * blocks * self.kv_heads)
        ranks, chosen = (self.take(4 * blocks * self.kv_heads * stride) for _ in range(2))
        inputs = self.queries, *self.probes, control, *self.cache, self.sketches
        others = (*inputs, masses, sums, ranks, chosen, y, rows, self.capacity, stride)
        warps = self._attending_warps(8)
        self._launch("attend_rows.cu", "attend_rows", (blocks, self.kv_heads), warps, others, WARPS=warps, RUN_ROWS=1)

    def _blocks(self, tasks: int) -> int:
        return min(max(self.gpu.sms // tasks, 1), _MAX_BLOCKS)

    def _attending_warps(self, most: int, run: int = 1) -> int:
        """Each team of warps keeps a partial result for every head of the run."""
        teams = most // ceil_div(self.group, _WARP_HEADS)
        return most if teams * run * self.group * 4 * (self.size + 2) <= _PARTIALS_BYTES else most // 2

    def _launch(
        self,
        source: str,
        name: str,
        grid: tuple[int, int],
        warps: int,
        arguments: tuple[Argument, ...],
        shared_bytes: int = 0,
        /,
        **defines: int,
    ) -> None:
        kernel = Kernel(source, name, (*defines.items(), *cache_defines(self.spec.heads, self.spec.cache)))
        self.gpu.launch(Launch(kernel, grid, warps * WARP, arguments, shared_bytes))
