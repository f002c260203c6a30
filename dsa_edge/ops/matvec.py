"""The launch shape of plugins/matvec.cu, which SparseLinear and Head share."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from dsa_edge.description.tensors import ceil_div
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.launching import NULL, WARP, Argument, Buffer, Kernel, Launch, Launcher, is_memory_bound
from dsa_edge.ops.operator import Buffers

_CHUNK = 256  # inputs that one warp lists and streams at a time
_CHUNK_BYTES = 1072  # sizeof(Chunk)
_STAGED_ROWS = 4 * 16  # in a warp's pipeline
_STATIC_BYTES = 256
_MAX_WARPS = {256: 8, 128: 16, 64: 16}  # by a tile's columns: as many as an SM has registers for
_WIDE, _WIDE_TILES = 256, 4  # the columns that make a row's piece a whole line of 128 bytes, and the least for an SM

# What tilings are compared by. The three were fitted to timings on 8, 16 and 132 SMs.
_STEP_COST = {256: 2.0, 128: 1.0, 64: 0.7}  # by a tile's columns
_TILE_COST = 0.25  # of summing a tile across its team, in chunks
_LATENCY_WARPS = 8  # a step's waits are worth the instructions of this many warps


class Tiling(NamedTuple):
    columns: int  # outputs in a tile
    team: int  # warps that share a tile
    teams: int  # in a block
    blocks: int  # one for each SM at most, since each lists all the inputs for itself

    def shared_bytes(self, chunks: int) -> int:
        by_warp = _STAGED_ROWS * self.columns // 2 + 4 * self.columns  # its pipeline and its partial sums
        return chunks * _CHUNK_BYTES + self.team * self.teams * by_warp

    def cost(self, chunks: int, outputs: int) -> float:
        """The time of the busiest SM, in no particular unit."""
        tiles = ceil_div(outputs, self.columns * self.teams * self.blocks)
        turns = tiles * (ceil_div(chunks, self.team) + _TILE_COST)
        return turns * _STEP_COST[self.columns] * (_LATENCY_WARPS + self.team * self.teams)


def tilings(chunks: int, outputs: int, sms: int, memory_bound: bool) -> Iterator[Tiling]:
    """Wide tiles waste less bandwidth and take a little more time otherwise, so only `memory_bound` gets them."""
    wide = memory_bound and outputs >= _WIDE_TILES * _WIDE * sms
    return (
        Tiling(columns, team, teams, min(sms, ceil_div(outputs, columns * teams)))
        for columns in _STEP_COST
        if (columns == _WIDE) == wide
        for team in range(1, min(chunks, _MAX_WARPS[columns]) + 1)
        for teams in range(1, _MAX_WARPS[columns] // team + 1)
    )


@cache
def choose_tiling(
    chunks: int, outputs: int, sms: int, max_shared_bytes: int, memory_bound: bool = False
) -> Tiling | None:
    every = tilings(chunks, outputs, sms, memory_bound)
    fitting = (tiling for tiling in every if tiling.shared_bytes(chunks) + _STATIC_BYTES <= max_shared_bytes)
    return min(fitting, key=lambda tiling: tiling.cost(chunks, outputs), default=None)


def launch_matvec(
    gpu: Launcher,
    t: Buffers,
    norm: Buffer,
    residual: Buffer,
    swiglu: bool,
    epsilon: float,
    scale_type: int = 0,
    bypassable: int = 0,
    gelu: bool = False,
) -> None:
    """Each row of `y` through an INT4 matrix. `t` has the operator's tensors; any other is passed as null.

    `gelu` turns SwiGLU into GeGLU.
    """
    (rows, stored), inputs, (outputs,) = t["y"].shape, t["codes"].shape[0], t["bias"].shape
    chunks = ceil_div(inputs, _CHUNK)
    tiling = choose_tiling(chunks, outputs, gpu.sms, gpu.max_shared_bytes, is_memory_bound(gpu))
    if tiling is None:
        raise DsaEdgeError(f"A projection of {inputs:,} inputs is too wide for this GPU. Use a smaller model.")
    defines = {"COLUMNS": tiling.columns, "RAGGED": int(outputs % tiling.columns > 0)}
    defines |= {"BYPASSABLE": bypassable, "INT8_SCALES": scale_type, "GELU": int(gelu)}
    gate = [t.get(name, NULL) for name in ("mean", "saliency", "threshold", "reads", "reads_out")]
    product = t["codes"], t["scales"], t.get("scale_units", NULL), t["bias"], residual, t["y"]
    sizes = inputs, outputs, stored, int(swiglu), tiling.team
    arguments: tuple[Argument, ...] = (t["x"], t.get("logit_rows", NULL), norm, epsilon, *gate, *product, *sizes)
    kernel, threads = Kernel("matvec.cu", "matvec", tuple(defines.items())), tiling.teams * tiling.team * WARP
    gpu.launch(Launch(kernel, (tiling.blocks, rows), threads, arguments, tiling.shared_bytes(chunks)))
