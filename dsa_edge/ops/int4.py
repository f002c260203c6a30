"""The gated INT4 product, which SparseLinear and the heads share: its lowering, and its kernels' launch shapes."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from dsa_edge.description.state import FEW_ROWS
from dsa_edge.description.tensors import Array, ceil_div
from dsa_edge.description.weights import ACTIVATIONS, GROUP, SCALE_TYPES, WeightFormat, pack_nibbles, unpack_codes
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.launching import NULL, WARP, Argument, Arguments, Buffer, Kernel, Launch, Launcher, Workspace
from dsa_edge.ops.lowering import Lowering
from dsa_edge.ops.operator import Attributes, Buffers, ByAttribute, ElementTypes, Names

MATRIX_INPUTS: ElementTypes = {
    "codes": "int32",
    "scales": ByAttribute("scale_type", ("float16", "int32")),
    "scale_units": ByAttribute("scale_type", (None, "float")),
}
GEGLU = ACTIVATIONS.index("geglu")

_CHUNK = 256  # inputs that one warp lists and streams at a time
_CHUNK_BYTES = 1072  # sizeof(Chunk)
_STAGED_ROWS = 4 * 16  # in a warp's pipeline
_STATIC_BYTES = 256
_MAX_WARPS = {256: 8, 128: 16, 64: 16}  # by a tile's columns: as many as an SM has registers for
_WIDE = 256  # the columns that make a row's piece a whole line of 128 bytes
_WIDE_TILES = 4  # the least of those for an SM
_STAGES = 3  # of few_rows.cu
BLOCK = 128  # the rows and the columns of one block of tiles.cuh

# What tilings are compared by. The three were fitted to timings on 8, 16 and 132 SMs.
_STEP_COST = {256: 2.0, 128: 1.0, 64: 0.7}  # by a tile's columns
_TILE_COST = 0.25  # of summing a tile across its team, in chunks
_LATENCY_WARPS = 8  # a step's waits are worth the instructions of this many warps


def lower_gate(g: Lowering, centred: str, t: Names) -> tuple[str, str]:
    """Returns the inputs with zero for those that are dropped, and the weights that each row uses, as [rows, 1]."""
    scores = g("Mul", g("Abs", centred), g.weight(t["saliency"]))
    keep = g("Cast", g("GreaterOrEqual", scores, t["threshold"]), to=TensorProto.FLOAT)
    per_input = np.full((1, len(g.weights[t["codes"]])), g.weights[t["bias"]].size, np.float32)
    earlier = [t["reads"]] if "reads" in t else []
    return g("Mul", centred, keep), g("Gemm", keep, per_input, *earlier, transB=1)


def lower_product(g: Lowering, x: str, t: Names, attributes: Attributes) -> str:
    """Returns x @ W + bias by MatMulNBits, which wants the same codes and scales output-major.

    The bias is a separate Add, since the CUDA provider of ONNX Runtime 1.23 refuses it as an input. The CPU provider
    fuses the two again.
    """
    outputs = g.weights[t["bias"]].size

    def repack(packed: Array) -> Array:
        return np.ascontiguousarray(pack_nibbles(unpack_codes(packed).T)).reshape(outputs, -1, GROUP // 2)

    def float_scales(scales: Array) -> Array:
        stored = {"matrix.scales": scales}
        if "scale_units" in t:
            stored["matrix.scale_units"] = g.weights[t["scale_units"]]
        return WeightFormat(scale_type=SCALE_TYPES[attributes["scale_type"]]).unpack_scales(stored, "matrix").T

    operands = g.weight(t["codes"], repack), g.weight(t["scales"], float_scales)
    sizes = {"K": len(g.weights[t["codes"]]), "N": outputs, "bits": 4, "block_size": GROUP}
    product = g("MatMulNBits", x, *operands, domain="com.microsoft", accuracy_level=g.accuracy_level, **sizes)
    return g("Add", product, g.weight(t["bias"]))


class Tiling(NamedTuple):
    columns: int  # outputs in a tile
    team: int  # warps that share a tile
    teams: int  # in a block
    blocks: int  # one for each SM at most, since each lists all the inputs for itself

    def matvec_bytes(self, chunks: int) -> int:
        """Returns matvec.cu's dynamic shared memory."""
        by_warp = _STAGED_ROWS * self.columns // 2 + 4 * self.columns  # its pipeline and its partial sums
        return chunks * _CHUNK_BYTES + self.team * self.teams * by_warp

    @property
    def threads(self) -> int:
        return self.teams * self.team * WARP

    def few_rows_bytes(self, rows: int) -> int:
        """Returns few_rows.cu's shared memory: each warp's stages, with room for FP16 scales, and its partial sums."""
        stage = FEW_ROWS // rows * self.columns * (GROUP // 2 + 2)
        return self.team * self.teams * (_STAGES * stage + 4 * rows * self.columns)

    def cost(self, chunks: int, outputs: int) -> float:
        """Returns the time of the busiest SM, in no particular unit."""
        tiles = ceil_div(outputs, self.columns * self.teams * self.blocks)
        turns = tiles * (ceil_div(chunks, self.team) + _TILE_COST)
        return turns * _STEP_COST[self.columns] * (_LATENCY_WARPS + self.team * self.teams)


def tilings(chunks: int, outputs: int, sms: int, memory_bound: bool) -> Iterator[Tiling]:
    """Yields every launch shape. Wide tiles waste less bandwidth but more time, so only `memory_bound` gets them."""
    wide = memory_bound and outputs >= _WIDE_TILES * _WIDE * sms
    return (
        Tiling(columns, team, teams, min(sms, ceil_div(outputs, columns * teams)))
        for columns in _STEP_COST
        if (columns == _WIDE) == wide
        for team in range(1, min(chunks, _MAX_WARPS[columns]) + 1)
        for teams in range(1, _MAX_WARPS[columns] // team + 1)
    )


@cache
def choose_tiling(inputs: int, outputs: int, sms: int, shared_bytes: int, memory_bound: bool, rows: int = 1) -> Tiling:
    """Returns the cheapest tiling that fits into shared memory: of matvec.cu for one row, or else of few_rows.cu."""
    chunks = ceil_div(inputs, _CHUNK)

    def fits(tiling: Tiling) -> bool:
        needed = tiling.matvec_bytes(chunks) + _STATIC_BYTES if rows == 1 else tiling.few_rows_bytes(rows)
        return needed <= shared_bytes

    fitting = list(filter(fits, tilings(chunks, outputs, sms, memory_bound)))
    if not fitting:
        raise DsaEdgeError(f"A projection of {inputs:,} inputs is too wide for this GPU. Use a smaller model.")
    return min(fitting, key=lambda tiling: tiling.cost(chunks, outputs))


def launch_matvec(gpu: Launcher, t: Buffers, attributes: Attributes) -> None:
    """Launches the product for each row of `y` by itself, which streams only the weights that the row keeps."""
    rows, stored = t["y"].shape
    inputs = t["codes"].shape[0]
    outputs = t["bias"].shape[0]
    tiling = choose_tiling(inputs, outputs, gpu.sms, gpu.max_shared_bytes, gpu.memory_bound)
    activation = attributes.get("activation", 0)
    defines = {"COLUMNS": tiling.columns, "RAGGED": int(outputs % tiling.columns > 0)}
    defines["BYPASSABLE"] = attributes.get("bypassable", 0)
    kernel = Kernel("matvec.cu", "matvec", (*defines.items(), *_defines(attributes)))
    arguments = (*_gate(t, attributes), *_matrix(t), inputs, outputs, stored, int(activation > 0), tiling.team)
    shared_bytes = tiling.matvec_bytes(ceil_div(inputs, _CHUNK))
    gpu.launch(Launch(kernel, (tiling.blocks, rows), tiling.threads, arguments, shared_bytes))


def launch_shared_product(gpu: Launcher, t: Buffers, attributes: Attributes, workspace: Workspace) -> None:
    """Launches the product for several rows that share one read of the weights. Each keeps its own threshold."""
    rows, stored = t["y"].shape
    inputs = t["codes"].shape[0]
    outputs = t["bias"].shape[0]
    glu = int(attributes.get("activation", 0) > 0)
    staged = workspace.take(2 * rows * inputs), workspace.take(4 * rows)
    stage: Arguments = (*_gate(t, attributes), *staged, inputs, outputs)
    gpu.launch(Launch(Kernel("stage_rows.cu", "stage_rows"), (rows, 1), 256, stage))
    product: Arguments = (*staged, *_matrix(t), rows, inputs, outputs)
    if rows > FEW_ROWS:
        grid = ceil_div(rows, BLOCK), ceil_div(outputs, BLOCK)
        gpu.launch(Launch(Kernel("matmul.cu", "matmul", _defines(attributes)), grid, 128, (*product, glu)))
        return
    room = FEW_ROWS // 2 if rows <= FEW_ROWS // 2 else FEW_ROWS
    tiling = choose_tiling(inputs, outputs, gpu.sms, gpu.max_shared_bytes, gpu.memory_bound, room)
    kernel = Kernel("few_rows.cu", "few_rows", (*_defines(attributes), ("COLUMNS", tiling.columns), ("ROWS", room)))
    arguments = (*product, stored, glu, tiling.team)
    gpu.launch(Launch(kernel, (tiling.blocks, 1), tiling.threads, arguments, tiling.few_rows_bytes(room)))


def _defines(attributes: Attributes) -> tuple[tuple[str, int], ...]:
    return ("INT8_SCALES", attributes["scale_type"]), ("GELU", int(attributes.get("activation") == GEGLU))


def _gate(t: Buffers, attributes: Attributes) -> list[Argument]:
    """Returns the kernels' arguments for the norm and the gate. A tensor that the operator lacks is null."""
    rows = [t.get(name, NULL) for name in ("x", "logit_rows", "norm")]
    gate = [t.get(name, NULL) for name in ("mean", "saliency", "threshold", "reads", "reads_out")]
    return [*rows, attributes["epsilon"], *gate]


def _matrix(t: Buffers) -> list[Buffer]:
    return [t.get(name, NULL) for name in ("codes", "scales", "scale_units", "bias", "residual", "y")]
