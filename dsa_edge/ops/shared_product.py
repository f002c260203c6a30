"""The INT4 product for several rows that share one read of the weights: plugins/few_rows.cu and plugins/matmul.cu."""

from functools import cache

from dsa_edge.description.tensors import ceil_div
from dsa_edge.description.weights import GROUP
from dsa_edge.ops.launching import (
    FEW_ROWS,
    NULL,
    WARP,
    Argument,
    Buffer,
    Kernel,
    Launch,
    Launcher,
    Workspace,
    is_memory_bound,
)
from dsa_edge.ops.matvec import Tiling, tilings
from dsa_edge.ops.operator import Buffers

BLOCK = 128  # the rows and the columns of one block of tiles.cuh
_STAGES = 3  # of few_rows.cu
_CHUNK = 256  # the inputs that a tiling's cost counts by


def _shared_bytes(tiling: Tiling, rows: int) -> int:
    """Each warp has its stages, with room for FP16 scales, and its partial sums."""
    stage = FEW_ROWS // rows * tiling.columns * (GROUP // 2 + 2)
    return tiling.team * tiling.teams * (_STAGES * stage + 4 * rows * tiling.columns)


@cache
def choose_shared_tiling(
    rows: int, inputs: int, outputs: int, sms: int, max_shared_bytes: int, memory_bound: bool
) -> Tiling:
    chunks = ceil_div(inputs, _CHUNK)
    fitting = (
        one for one in tilings(chunks, outputs, sms, memory_bound) if _shared_bytes(one, rows) <= max_shared_bytes
    )
    return min(fitting, key=lambda tiling: tiling.cost(chunks, outputs))


def launch_shared_product(
    gpu: Launcher,
    t: Buffers,
    workspace: Workspace,
    norm: Buffer,
    residual: Buffer,
    epsilon: float,
    scale_type: int,
    glu: bool = False,
    gelu: bool = False,
) -> None:
    """Each row keeps its own threshold. `t` has the operator's tensors; any other is passed as null."""
    (rows, stored), inputs, (outputs,) = t["y"].shape, t["codes"].shape[0], t["bias"].shape
    staged = workspace.take(2 * rows * inputs), workspace.take(4 * rows)
    gate = [t.get(name, NULL) for name in ("mean", "saliency", "threshold", "reads", "reads_out")]
    stage: tuple[Argument, ...] = (t["x"], t.get("logit_rows", NULL), norm, epsilon, *gate, *staged, inputs, outputs)
    gpu.launch(Launch(Kernel("stage_rows.cu", "stage_rows"), (rows, 1), 256, stage))
    matrix = t["codes"], t["scales"], t.get("scale_units", NULL), t["bias"]
    product: tuple[Argument, ...] = (*staged, *matrix, residual, t["y"], rows, inputs, outputs)
    defines = ("INT8_SCALES", scale_type), ("GELU", int(gelu))
    if rows > FEW_ROWS:
        grid = ceil_div(rows, BLOCK), ceil_div(outputs, BLOCK)
        gpu.launch(Launch(Kernel("matmul.cu", "matmul", defines), grid, 128, (*product, int(glu))))
        return
    room = FEW_ROWS // 2 if rows <= FEW_ROWS // 2 else FEW_ROWS
    tiling = choose_shared_tiling(room, inputs, outputs, gpu.sms, gpu.max_shared_bytes, is_memory_bound(gpu))
    kernel = Kernel("few_rows.cu", "few_rows", (*defines, ("COLUMNS", tiling.columns), ("ROWS", room)))
    threads, arguments = tiling.teams * tiling.team * WARP, (*product, stored, int(glu), tiling.team)
    gpu.launch(Launch(kernel, (tiling.blocks, 1), threads, arguments, _shared_bytes(tiling, room)))
