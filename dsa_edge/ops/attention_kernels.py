"""SparseAttention's launcher."""

from dsa_edge.description.cache import TILE, WARP_HEADS, CacheLayout
from dsa_edge.description.state import FEW_ROWS
from dsa_edge.description.tensors import ceil_div, round_up
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.launching import NULL, WARP, Arguments, Buffer, Kernel, Launch, Launcher, Workspace
from dsa_edge.ops.operator import Attributes, Buffers

_FLASH_ROWS = 128  # in one block of flash_attention.cu
_ROUTE_BYTES = 10240  # route.cu's static shared memory
_PARTIALS_BYTES = 36 << 10  # the static shared memory that the router leaves for attention.cuh's partial results
_LARGE_HEAD = 128  # past it, or past WARP_HEADS, a thread needs so many registers that a block must be smaller
_MAX_BLOCKS = 16  # that share a KV head


def launch_attention(gpu: Launcher, t: Buffers, attributes: Attributes, workspace: Workspace) -> None:
    """Launches the kernels for this many rows. All give the same results, to rounding."""
    layout = CacheLayout.of(attributes)
    if obstacle := layout.why_no_kernels():
        raise DsaEdgeError(f"{obstacle} Use --backend onnxruntime.")
    attention = _Attention(gpu, t, layout, workspace)
    attention.append(attributes)
    if attention.rows <= FEW_ROWS:
        attention.attend_few_rows()
    else:
        attention.attend_many_rows()


def cache_defines(layout: CacheLayout) -> tuple[tuple[str, int], ...]:
    """Returns the defines that cache.cuh needs."""
    attributes = layout.attributes()
    sizes = {"HEAD_SIZE": layout.head_size, "GROUP_HEADS": layout.group, "WINDOW": attributes["window"]}
    kinds = {"INT8_CACHE": attributes["cache_type"], "ROUTER": attributes["router"]}
    return tuple((sizes | kinds).items())


def flash_launch(layout: CacheLayout, buffers: tuple[Buffer, ...], rows: int, capacity: int) -> Launch:
    """Returns flash attention's launch. `buffers` are queries, control, keys, values, their scales and the output."""
    keys = 64 if layout.head_size <= _LARGE_HEAD else 32  # in a stage
    shared = 2 * 2 * keys * (layout.head_size + 8) * 2  # two stages of padded FP16 keys and values
    if layout.dtype == "int8":
        shared += 2 * keys * layout.head_size
    kernel = Kernel("flash_attention.cu", "flash_attention", (("KEYS", keys), *cache_defines(layout)))
    return Launch(kernel, (layout.heads, ceil_div(rows, _FLASH_ROWS)), 8 * WARP, (*buffers, rows, capacity), shared)


class _Attention:
    def __init__(self, gpu: Launcher, t: Buffers, layout: CacheLayout, workspace: Workspace) -> None:
        self.gpu = gpu
        self.t = t
        self.layout = layout
        self.take = workspace.take
        self.rows = t["qkv"].shape[0]
        self.capacity = t["keys"].shape[2]
        self.sums_bytes = 8 * round_up(layout.group, WARP_HEADS)  # of the masses that one block of the router leaves
        self.stride = round_up(ceil_div(self.capacity, TILE), WARP)  # of anything that is kept for each tile
        self.cache = t["keys"], t["values"], t.get("cache_scales", NULL)
        self.sketches = t.get("sketches", NULL)
        queries = self.rows * layout.heads
        self.queries = self.take(2 * queries * layout.head_size)
        self.probes = self.take(queries * layout.sketch_width), self.take(4 * queries)  # and their units
        self.tickets = self.take(8 * self.rows * layout.kv_heads)

    def append(self, attributes: Attributes) -> None:
        t = self.t
        grid = self.rows, self.layout.kv_heads
        inputs = [t.get(name, NULL) for name in ("qkv", "control", "frequencies", "rope_offsets", "rope_axes")]
        norms = t.get("head_norms", NULL), attributes["epsilon"]
        router = [t.get(f"router_{part}", NULL) for part in ("query", "key", "bias")]
        written = *self.cache, self.sketches, self.queries, *self.probes, self.tickets
        defines = {"HEAD_NORMS": attributes["head_norms"], "ROPE_AXES": attributes["rope_axes"]}
        arguments = *inputs, *norms, *router, *written, self.capacity
        self._launch("append.cu", "append", grid, self.layout.group + 2, arguments, **defines)
        if self.layout.router == "pooled":
            pool: Arguments = t["control"], t["keys"], self.cache[2], *router[1:], self.sketches, self.capacity
            self._launch("append.cu", "pool", grid, max(4, ceil_div(self.layout.head_size, WARP)), pool, **defines)

    def attend_few_rows(self) -> None:
        """Gives each KV head of each run of rows to one block, or to several."""
        layout = self.layout
        chosen = self.take(4 * self.rows * layout.kv_heads * self.stride)
        if layout.router != "none":
            self._route(chosen)
        run = layout.rows_per_read if self.rows > 1 else 1
        tasks = ceil_div(self.rows, run) * layout.kv_heads
        blocks = self._blocks(tasks)
        partials = self.take(4 * self.rows * layout.heads * blocks * (layout.head_size + 2))
        # A block that has an SM to itself takes as many warps as there are registers for.
        warps = self._attending_warps(16 if layout.head_size <= 64 and layout.kv_heads <= self.gpu.sms else 8, run)
        tensors = self.queries, self.t["control"], *self.cache, chosen, partials, self.tickets, self.t["y"]
        arguments = *tensors, self.capacity, self.stride, self.rows
        defines = {"WARPS": warps, "KV_HEADS": layout.kv_heads, "RUN_ROWS": run}
        self._launch("attend.cu", "attend", (blocks, tasks), warps, arguments, **defines)

    def attend_many_rows(self) -> None:
        """Lets the rows that can share a pass over the cache do so. A second kernel serves the others one by one."""
        kv_heads = self.layout.kv_heads
        control = self.t["control"]
        buffers = self.queries, control, *self.cache, self.t["y"]
        self.gpu.launch(flash_launch(self.layout, buffers, self.rows, self.capacity))

        blocks = self._blocks(kv_heads)
        masses = self.take(4 * blocks * self.layout.heads * self.stride)
        sums = self.take(self.sums_bytes * blocks * kv_heads)
        ranks, chosen = (self.take(4 * blocks * kv_heads * self.stride) for _ in range(2))
        inputs = self.queries, *self.probes, control, *self.cache, self.sketches
        arguments = *inputs, masses, sums, ranks, chosen, self.t["y"], self.rows, self.capacity, self.stride
        warps = self._attending_warps(8)
        self._launch("attend_rows.cu", "attend_rows", (blocks, kv_heads), warps, arguments, WARPS=warps, RUN_ROWS=1)

    def _route(self, chosen: Buffer) -> None:
        layout = self.layout
        most = (self.gpu.max_shared_bytes - _ROUTE_BYTES) // (4 * WARP) * WARP
        if self.stride > most:
            raise DsaEdgeError(f"This GPU routes up to {most * TILE:,} tokens. Lower --context.")
        tasks = self.rows * layout.kv_heads
        blocks = self._blocks(tasks)
        masses = self.take(4 * self.rows * layout.heads * self.stride)
        sums = self.take(self.sums_bytes * tasks * blocks)
        tensors = *self.probes, self.t["control"], self.sketches, masses, sums, chosen, self.tickets
        arguments = *tensors, self.capacity, self.stride
        warps = 16 if layout.group <= WARP_HEADS and layout.sketch_width <= _LARGE_HEAD else 8
        grid = min(blocks, ceil_div(self.stride, warps * WARP // 4)), tasks
        self._launch(
            "route.cu", "route", grid, warps, arguments, 4 * self.stride, WARPS=warps, KV_HEADS=layout.kv_heads
        )

    def _blocks(self, tasks: int) -> int:
        return min(max(self.gpu.sms // tasks, 1), _MAX_BLOCKS)

    def _attending_warps(self, most: int, run: int = 1) -> int:
        """Returns the warps that shared memory allows. Each team keeps a partial result for every head of the run."""
        teams = most // ceil_div(self.layout.group, WARP_HEADS)
        needed = teams * run * self.layout.group * 4 * (self.layout.head_size + 2)
        return most if needed <= _PARTIALS_BYTES else most // 2

    def _launch(
        self,
        source: str,
        name: str,
        grid: tuple[int, int],
        warps: int,
        arguments: Arguments,
        shared_bytes: int = 0,
        /,
        **defines: int,
    ) -> None:
        kernel = Kernel(source, name, (*defines.items(), *cache_defines(self.layout)))
        self.gpu.launch(Launch(kernel, grid, warps * WARP, arguments, shared_bytes))
