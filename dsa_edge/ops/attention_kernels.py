"""SparseAttention's launcher."""

from dsa_edge.description.cache import (
    DENSE_PROMPT,
    LARGE_HEAD,
    PROMPT_TILE,
    SMALL_HEAD,
    TILE,
    VOTER_GAP,
    WARP_HEADS,
    CacheLayout,
)
from dsa_edge.description.state import FEW_ROWS
from dsa_edge.description.tensors import ceil_div, round_up
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.launching import NULL, WARP, Arguments, Buffer, Kernel, Launch, Launcher, Workspace
from dsa_edge.ops.operator import Attributes, Buffers

_ROUTE_BYTES = 10240  # route.cu's static shared memory
_PARTIALS_BYTES = 36 << 10  # the static shared memory that the router leaves for attention.cuh's partial results
_APPENDING_WARPS = 4  # the most in a block of append.cu
_MAX_BLOCKS = 16  # that share a KV head
_BLOCKS_FOR_AN_SM = 4  # in a grid that deals out the runs of several rows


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
    if attributes["output_gate"]:
        arguments = t["qkv"], t["y"], t["qkv"].shape[1], t["y"].shape[1]
        gpu.launch(Launch(Kernel("output_gate.cu", "output_gate"), (attention.rows, 1), 512, arguments))


def launch_pool(gpu: Launcher, t: Buffers, attributes: Attributes) -> None:
    """Launches the kernel that makes a pooled router's sketches from the cached keys, at the positions of `control`."""
    layout = CacheLayout.of(attributes)
    if layout.router != "pooled" or "router_key" not in t:
        return
    kernel = Kernel("append.cu", "pool", (*_append_defines(attributes).items(), *cache_defines(layout)))
    tensors = [t.get(name, NULL) for name in ("control", "keys", "cache_scales", "router_key", "router_bias")]
    threads = WARP * max(4, ceil_div(layout.head_size, WARP))
    grid = t["control"].shape[0], layout.kv_heads
    gpu.launch(Launch(kernel, grid, threads, (*tensors, t["sketches"], t["keys"].shape[2])))


def _append_defines(attributes: Attributes, writes: bool = True) -> dict[str, int]:
    return {"HEAD_NORMS": attributes["head_norms"], "ROPE_AXES": attributes["rope_axes"], "WRITES": int(writes)}


def cache_defines(layout: CacheLayout) -> tuple[tuple[str, int], ...]:
    """Returns the defines that cache.cuh needs."""
    attributes = layout.attributes()
    sizes = {"HEAD_SIZE": layout.head_size, "GROUP_HEADS": layout.group, "WINDOW": attributes["window"]}
    kinds = {"INT8_CACHE": attributes["cache_type"], "ROUTER": attributes["router"]}
    return tuple((sizes | kinds).items())


def flash_launch(
    layout: CacheLayout,
    buffers: tuple[Buffer, ...],
    rows: int,
    capacity: int,
    lists: Arguments = (),
    lookahead: Buffer | None = None,
) -> Launch:
    """Returns flash attention's launch. `buffers` are queries, control, keys, values, their scales and the output.

    `lists` are the tiles that route_prompt.cu chose, their counts, and the stride between two lists.
    """
    keys = 64 if layout.head_size <= LARGE_HEAD else 32 // layout.value_parts  # in a stage
    parts = layout.value_parts**2  # the blocks that share a head's values
    shared = 2 * 2 * keys * (layout.head_size + 8) * 2  # two stages of padded FP16 keys and values
    pieces = keys * layout.head_size // (16 if layout.dtype == "int8" else 8)  # of 16 bytes, in a stage's cached keys
    if layout.dtype == "int8":
        shared += (2 * 16 + 4) * pieces  # as they are cached, with their scales
    if lists:
        shared += 4 * pieces
    options = ("LISTED", int(bool(lists))), ("LOOKAHEAD", int(lookahead is not None))
    defines = ("KEYS", keys), ("PARTS", parts), *options, *cache_defines(layout)
    grid = layout.heads * parts, ceil_div(rows, PROMPT_TILE)
    arguments = *buffers, *(lists or (NULL, NULL, 0)), rows, capacity, lookahead or NULL
    return Launch(Kernel("flash_attention.cu", "flash_attention", defines), grid, 8 * WARP, arguments, shared)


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
        self.coverage = t.get("coverage", NULL), t.get("router_dense", NULL)
        queries = self.rows * layout.heads
        self.queries = self.take(2 * queries * layout.head_size)
        self.probes = self.take(queries * layout.sketch_width), self.take(4 * queries)  # and their units
        self.tickets = self.take(8 * self.rows * layout.kv_heads)

    def append(self, attributes: Attributes) -> None:
        t = self.t
        grid = ceil_div(self.rows, _APPENDING_WARPS) * (self.layout.group + 2), self.layout.kv_heads
        inputs = [t.get(name, NULL) for name in ("qkv", "control", "frequencies", "rope_offsets", "rope_axes")]
        norms = t.get("head_norms", NULL), attributes["epsilon"]
        router = [t.get(f"router_{part}", NULL) for part in ("query", "key", "bias")]
        written = *self.cache, self.sketches, self.queries, *self.probes, self.tickets
        arguments = *inputs, *norms, *router, *written, self.rows, self.capacity, t["qkv"].shape[1]
        defines = _append_defines(attributes, "keys_out" in t)
        self._launch("append.cu", "append", grid, min(self.rows, _APPENDING_WARPS), arguments, **defines)
        launch_pool(self.gpu, t, attributes)

    def attend_few_rows(self) -> None:
        """Gives each KV head of each run of rows to one block, or to several."""
        layout = self.layout
        chosen = self.take(4 * self.rows * layout.kv_heads * self.stride)
        listed = self.take(4 * self.rows * layout.kv_heads)
        if layout.router != "none":
            self._route(chosen, listed)
        blocks = self._blocks(layout.kv_heads)
        partials = self.take(4 * self.rows * layout.heads * blocks * (layout.head_size + 2))
        # A block that has an SM to itself takes as many warps as there are registers for.
        most = 16 if layout.head_size <= SMALL_HEAD and layout.kv_heads <= self.gpu.sms else 8
        own_heads = layout.own_heads if self.rows > WARP_HEADS else 1
        warps = self._attending_warps(most, layout.group if self.rows == 1 else WARP_HEADS, own_heads)
        tensors = self.queries, self.t["control"], self.t["ancestry"], *self.cache, chosen, listed, partials
        arguments = *tensors, self.tickets, self.t["y"], self.capacity, self.stride, self.rows, self.gpu.sms
        defines = {
            "WARPS": warps,
            "OWN_HEADS": own_heads,
            "KV_HEADS": layout.kv_heads,
            "RUN_ROWS": layout.rows_per_read if self.rows > 1 else 1,
        }
        self._launch("attend.cu", "attend", self._grid(blocks), warps, arguments, **defines)

    def attend_many_rows(self) -> None:
        """Lets the rows that can share a pass over the cache do so. A second kernel serves the others one by one."""
        kv_heads = self.layout.kv_heads
        control = self.t["control"]
        buffers = self.queries, control, *self.cache, self.t["y"]
        lists = self._route_prompt() if self.layout.router != "none" and self.capacity > DENSE_PROMPT else ()
        self.gpu.launch(flash_launch(self.layout, buffers, self.rows, self.capacity, lists, self.t.get("lookahead")))

        blocks = self._blocks(kv_heads)
        masses = self.take(4 * blocks * self.layout.heads * self.stride)
        sums = self.take(self.sums_bytes * blocks * kv_heads)
        ranks, chosen = (self.take(4 * blocks * kv_heads * self.stride) for _ in range(2))
        inputs = self.queries, *self.probes, control, *self.coverage, *self.cache, self.sketches
        arguments = *inputs, masses, sums, ranks, chosen, self.t["y"], self.rows, self.capacity, self.stride
        warps = self._attending_warps(8, self.layout.group)
        defines = {"WARPS": warps, "OWN_HEADS": 1, "RUN_ROWS": 1}
        self._launch("attend_rows.cu", "attend_rows", (blocks, kv_heads), warps, arguments, **defines)

    def _route(self, chosen: Buffer, listed: Buffer) -> None:
        layout = self.layout
        most = (self.gpu.max_shared_bytes - _ROUTE_BYTES) // (4 * WARP) * WARP
        if self.stride > most:
            raise DsaEdgeError(f"This GPU routes up to {most * TILE:,} tokens. Lower --context.")
        blocks = self._blocks(layout.kv_heads)
        masses = self.take(4 * self.rows * layout.heads * self.stride)
        sums = self.take(self.sums_bytes * self.rows * layout.kv_heads * blocks)
        inputs = *self.probes, self.t["control"], self.t["ancestry"], *self.coverage, self.sketches
        tensors = *inputs, masses, sums, chosen, listed, self.tickets
        arguments = *tensors, self.capacity, self.stride, self.rows, self.gpu.sms
        warps = self._routing_warps()
        grid = self._grid(min(blocks, ceil_div(self.stride, warps * WARP // 4)))
        defines = {"WARPS": warps, "KV_HEADS": layout.kv_heads, "RUN_ROWS": FEW_ROWS if self.rows > 1 else 1}
        self._launch("route.cu", "route", grid, warps, arguments, 4 * self.stride, **defines)

    def _route_prompt(self) -> Arguments:
        """Lists the keys for each tile of rows that is routed, and returns what flash attention needs of the lists."""
        grid = ceil_div(self.rows, PROMPT_TILE), self.layout.kv_heads
        lists = grid[0] * grid[1]
        masses = self.take(4 * lists * round_up(self.layout.group, 4) * self.stride)
        sums = self.take(self.sums_bytes * lists)
        ranks, chosen = (self.take(4 * lists * self.stride) for _ in range(2))
        listed = self.take(4 * lists)
        inputs = *self.probes, self.t["control"], *self.coverage, self.sketches
        arguments = *inputs, masses, sums, ranks, chosen, listed, self.capacity, self.stride
        warps = self._routing_warps()
        voters = PROMPT_TILE // VOTER_GAP
        self._launch("route_prompt.cu", "route_prompt", grid, warps, arguments, WARPS=warps, RUN_ROWS=voters)
        return chosen, listed, self.stride

    def _routing_warps(self) -> int:
        most_heads = WARP_HEADS if self.rows == 1 else WARP_HEADS // 2  # for which 16 warps have registers
        return 16 if self.layout.group <= most_heads and self.layout.sketch_width <= LARGE_HEAD else 8

    def _blocks(self, tasks: int) -> int:
        return min(max(self.gpu.sms // tasks, 1), _MAX_BLOCKS)

    def _grid(self, blocks: int) -> tuple[int, int]:
        """Returns the grid that runs.cuh expects, where a KV head of a lone row has so many blocks."""
        kv_heads = self.layout.kv_heads
        if self.rows == 1:
            return blocks, kv_heads
        return min(self.rows * kv_heads * self._blocks(kv_heads), _BLOCKS_FOR_AN_SM * self.gpu.sms), 1

    def _attending_warps(self, most: int, heads: int, own_heads: int = 1) -> int:
        """Returns the warps that shared memory allows, where each team keeps partial results for so many heads."""
        teams = most // (ceil_div(heads, WARP_HEADS) * self.layout.value_parts)
        partials = teams * heads * own_heads
        return most if partials * 4 * (self.layout.head_size + 2) <= _PARTIALS_BYTES else most // 2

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
