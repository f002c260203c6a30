"""The launch shape of plugins/matvec.cu, which SparseLinear and Head share."""

from dsa_edge.bundle.layout import ceil_div
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.launching import NULL, WARP, Buffer, Kernel, Launch, Launcher
from dsa_edge.ops.operator import Buffers

_CHUNK = 256  # inputs that one warp lists and streams at a time
_CHUNK_BYTES = 1072  # sizeof(Chunk)
_STEP = 16  # rows in one stage of a warp's pipeline
_MAX_WARPS = 16
TUNE = {"columns": lambda k, n: 128, "stages": lambda k, n: 4, "per_sm": lambda k, n: 4, "warps": lambda k, n: 16}


def launch_matvec(gpu: Launcher, t: Buffers, norm: Buffer, residual: Buffer, swiglu: bool, epsilon: float) -> None:
    """One row through an INT4 matrix. Without `saliency` in `t`, nothing is gated or counted."""
    inputs, outputs = t["codes"].shape[0], t["scales"].shape[1]
    columns, stages = TUNE["columns"](inputs, outputs), TUNE["stages"](inputs, outputs)
    chunks = ceil_div(inputs, _CHUNK)
    warp_bytes = stages * _STEP * columns // 2 + 4 * columns  # its pipeline and its partial sums
    most_warps = min(TUNE["warps"](inputs, outputs), (gpu.max_shared_bytes - 256 - chunks * _CHUNK_BYTES) // warp_bytes)
    if most_warps < 1:
        raise DsaEdgeError(f"A projection of {inputs:,} inputs is too wide for this GPU. Use a smaller model.")
    warps = ceil_div(chunks, ceil_div(chunks, most_warps))  # the fewest that take the same number of turns
    shared = chunks * _CHUNK_BYTES + warps * warp_bytes
    tiles = ceil_div(outputs, columns)
    resident = gpu.sms * max(1, min(TUNE["per_sm"](inputs, outputs), gpu.max_shared_bytes // (shared + 1024)))
    blocks = ceil_div(tiles, ceil_div(tiles, resident))
    gate = [t.get(name, NULL) for name in ("saliency", "control", "threshold", "reads", "reads_out")]
    arguments = (
        *(t["x"], norm, epsilon, t["mean"], *gate),
        *(t["codes"], t["scales"], t["bias"], residual, t["y"]),
        *(inputs, outputs, t["y"].shape[-1], int(swiglu)),
    )
    kernel = Kernel("matvec.cu", "matvec", (("COLUMNS", columns), ("STAGES", stages)))
    gpu.launch(Launch(kernel, (blocks, 1), warps * WARP, arguments, shared))
