"""The launch shape of plugins/matvec.cu, which SparseLinear and Head share."""

from dsa_edge.bundle.layout import ceil_div
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.launching import NULL, WARP, Argument, Buffer, Kernel, Launch, Launcher
from dsa_edge.ops.operator import Buffers

_CHUNK = 256  # inputs that one warp lists and streams at a time
_CHUNK_BYTES = 1072  # sizeof(Chunk)
_STEP = 16  # rows in one stage of a warp's pipeline
_COLUMNS, _STAGES = 128, 4  # outputs that a block sums at a time, and the depth of the pipeline
_WARP_BYTES = _STAGES * _STEP * _COLUMNS // 2 + 4 * _COLUMNS  # its pipeline and its partial sums
_WARPS_PER_SM = 16  # as many as an SM has registers for
_KERNEL = Kernel("matvec.cu", "matvec", (("COLUMNS", _COLUMNS), ("STAGES", _STAGES)))


def launch_matvec(gpu: Launcher, t: Buffers, norm: Buffer, residual: Buffer, swiglu: bool, epsilon: float) -> None:
    """One row through an INT4 matrix. Without `saliency` in `t`, nothing is gated or counted."""
    inputs, outputs = t["codes"].shape[0], t["scales"].shape[1]
    chunks = ceil_div(inputs, _CHUNK)
    most_warps = min(_WARPS_PER_SM, (gpu.max_shared_bytes - 256 - chunks * _CHUNK_BYTES) // _WARP_BYTES)
    if most_warps < 1:
        raise DsaEdgeError(f"A projection of {inputs:,} inputs is too wide for this GPU. Use a smaller model.")
    warps = ceil_div(chunks, ceil_div(chunks, most_warps))  # the fewest that take the same number of turns
    shared = chunks * _CHUNK_BYTES + warps * _WARP_BYTES
    # No more blocks than run at once: each builds its lists once, and then takes tile after tile.
    tiles = ceil_div(outputs, _COLUMNS)
    resident = gpu.sms * max(1, min(_WARPS_PER_SM // warps, gpu.max_shared_bytes // (shared + 1024)))
    blocks = ceil_div(tiles, ceil_div(tiles, resident))
    gate = [t.get(name, NULL) for name in ("saliency", "control", "threshold", "reads", "reads_out")]
    product = t["codes"], t["scales"], t["bias"], residual, t["y"]
    sizes = inputs, outputs, t["y"].shape[-1], int(swiglu)
    arguments: tuple[Argument, ...] = (t["x"], norm, epsilon, t["mean"], *gate, *product, *sizes)
    gpu.launch(Launch(_KERNEL, (blocks, 1), warps * WARP, arguments, shared))
