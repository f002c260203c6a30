"""The kernels of the gated product, which SparseLinear, ExpertLinear and the heads share, and their launch shapes."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from dsa_edge.description.state import FEW_ROWS
from dsa_edge.description.tensors import ceil_div, round_up
from dsa_edge.description.weights import ACTIVATIONS, GROUP
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.launching import NULL, WARP, Argument, Buffer, Kernel, Launch, Launcher, Workspace
from dsa_edge.ops.operator import Attributes, Buffers

GEGLU = ACTIVATIONS.index("geglu")
BLOCK = 128  # the columns of one block of tiles.cuh, and its most rows
WIDE = 256  # the columns that make an input's codes a whole cache line of 128 bytes

_DIGITS_BYTES = 2 * GROUP  # this and the next are the sizes of digits.cuh's types
_SUMMARY_BYTES = 16
_OPERANDS_BYTES = FEW_ROWS * (2 * GROUP + 8)  # this and the next are those of halves.cuh's
_HEADER_BYTES = 4 * FEW_ROWS + 16
_ROOMS = 4, 8, FEW_ROWS  # the rows that the kernels for several have room for
BLOCK_ROWS = 32, 64  # of matmul.cu, for a run that has no more
_STATIC_BYTES = 256
_RESERVED_BYTES = 1024  # of shared memory, that the driver keeps for a further block
_GATE_THREADS = 256
_STAGED_BY_THREAD = 32  # the inputs that a thread of stage_rows.cu has registers for
_LEAST_STAGING = 128  # this and the next are threads for a row
_MOST_STAGING = 1024
_MOST_FOR_GATE = 0.6  # of shared memory

# What tilings are compared by. The first three were fitted to timings on 2, 8 and 16 SMs.
_STEP_COST = {256: 2.0, 128: 1.4, 64: 1.0}  # by a tile's columns
_TILE_COST = 3.0  # of filling a ring and of summing a tile across its team, in groups
_LATENCY_WARPS = 8  # a step's waits are worth the instructions of this many warps
_BLOCK_COST = 250  # of starting a block and gating its row
_WORTH_OF_LINES = 1.25  # the cost in instructions that reading whole cache lines makes up for


class Product(NamedTuple):
    """The sizes that a launch of matvec.cu depends on."""

    inputs: int
    outputs: int
    fine: int = 0
    graded: bool = False
    scale_bytes: int = 1
    rows: int = 1  # that it has room for: 1, or one of _ROOMS

    @classmethod
    def of(cls, t: Buffers, attributes: Attributes, rows: int) -> "Product":
        fine = t["fine_codes"].shape[0] if "fine_codes" in t else 0
        scale_bytes = 1 if attributes["scale_type"] else 2
        return cls(t["codes"].shape[0], t["bias"].shape[0], fine, attributes.get("planes", 1) > 1, scale_bytes, rows)

    @property
    def groups(self) -> int:
        return self.inputs // GROUP

    @property
    def planes(self) -> int:
        """The most that an input has."""
        return 3 if self.graded else 1

    @property
    def pass_groups(self) -> int:
        """The groups that a warp takes together."""
        return 4 if self.rows == 1 else 1

    @property
    def mask_bytes(self) -> int:
        return ((2 if self.graded else 1) * self.inputs + self.fine) // 8

    @property
    def swept_mask_bytes(self) -> int:
        """The size of the masks of every sweep that several rows may take."""
        return self.mask_bytes * (self.planes if self.rows == FEW_ROWS else 1)

    @property
    def gated_bytes(self) -> int:
        """The size of the gate's results."""
        if self.rows == FEW_ROWS:
            by_group = self.planes * _OPERANDS_BYTES + 4 * self.rows
            return _HEADER_BYTES + self.groups * by_group + self.swept_mask_bytes
        return self.mask_bytes + self.rows * (_DIGITS_BYTES * self.mask_bytes // 4 + _SUMMARY_BYTES * self.groups)

    def stage_bytes(self, columns: int) -> int:
        weights = columns * (GROUP * (6 if self.graded else 4) // 8 + self.scale_bytes)
        if self.rows == FEW_ROWS:
            return weights + _OPERANDS_BYTES
        return weights if self.rows == 1 else weights + self.rows * (self.planes * _DIGITS_BYTES + _SUMMARY_BYTES)

    def most_warps(self, columns: int) -> int:
        """Returns as many as an SM has registers for, as matvec.cu declares."""
        return 8 if columns == WIDE else 12 if columns == 128 and self.rows >= 8 else 16


class Pairs(NamedTuple):
    """What the kernels take for a stack of matrices, whose rows are pairs of a row and an expert. See experts.cuh."""

    experts: Buffer
    runs: Buffer
    places: Buffer  # the pairs, sorted by expert
    per_row: int
    most_runs: int
    room: int  # for the pairs of a run


class Tiling(NamedTuple):
    columns: int  # outputs in a tile
    team: int  # warps that share a tile
    teams: int  # in a block
    blocks: int  # one for each SM at most, since each gates a lone row for itself
    stages: int = 4  # in a warp's ring

    @property
    def warps(self) -> int:
        return self.team * self.teams

    def shared_bytes(self, product: Product) -> int:
        """Returns matvec.cu's dynamic shared memory."""
        rings = self.warps * self.stages * product.stage_bytes(self.columns)
        return rings + (product.gated_bytes if product.rows == 1 else product.swept_mask_bytes)

    def cost(self, product: Product) -> float:
        """Returns the time of the busiest SM, in no particular unit."""
        tiles = ceil_div(product.outputs, self.columns * self.teams * self.blocks)
        groups = product.pass_groups * ceil_div(product.groups, product.pass_groups * self.team)
        return tiles * (groups + _TILE_COST) * _STEP_COST[self.columns] * (_LATENCY_WARPS + self.warps)


def tilings(product: Product, sms: int, shared_bytes: int) -> Iterator[Tiling]:
    """Yields every launch shape that fits into shared memory."""
    for columns in _STEP_COST:
        most = product.most_warps(columns)
        for team in range(1, min(ceil_div(product.groups, product.pass_groups), most) + 1):
            for teams in range(1, most // team + 1):
                blocks = min(sms, ceil_div(product.outputs, columns * teams))
                for stages in (4, 3):
                    tiling = Tiling(columns, team, teams, blocks, stages)
                    if tiling.shared_bytes(product) + _STATIC_BYTES <= shared_bytes:
                        yield tiling


@cache
def choose_tiling(product: Product, sms: int, shared_bytes: int, saturating_sms: int | None) -> Tiling:
    """Returns the cheapest tiling. Where memory is the wall, it reads whole lines if the SMs can still keep up."""
    fitting = sorted(tilings(product, sms, shared_bytes), key=lambda tiling: tiling.cost(product))
    if not fitting:
        raise DsaEdgeError(f"A projection of {product.inputs:,} inputs is too wide for this GPU. Use a smaller model.")
    if not saturating_sms:
        return fitting[0]
    affordable = fitting[0].cost(product) * _WORTH_OF_LINES * max(sms / saturating_sms, 1)
    return next((wide for wide in fitting if wide.columns == WIDE and wide.cost(product) <= affordable), fitting[0])


@cache
def choose_run_tiling(product: Product, runs: int, sms: int, shared_bytes: int, saturating_sms: int | None) -> Tiling:
    """Returns the tiling for each of several experts, whose blocks take the SMs in waves."""

    def on(own: int) -> Tiling:
        return choose_tiling(product, own, shared_bytes, saturating_sms and ceil_div(own * saturating_sms, sms))

    def cost(tiling: Tiling) -> float:
        return ceil_div(runs * tiling.blocks, sms) * (tiling.cost(product) + _BLOCK_COST)

    best = min(map(on, range(1, min(sms, ceil_div(product.outputs, min(_STEP_COST))) + 1)), key=cost)
    if product.rows > 1 or runs * best.blocks <= sms:
        return best
    # Two blocks of half the size share an SM, so that one streams its codes while the other gates its row.
    halves = tilings(product, best.blocks, (shared_bytes - _RESERVED_BYTES) // 2)
    alike = (half for half in halves if (half.columns, 2 * half.warps) == (best.columns, best.warps))
    return min(alike, key=lambda half: half.cost(product), default=best)


def room_for(rows: int) -> int:
    """Returns the rows that the kernel for a few rows has room for. It takes about as long for any number of them."""
    return next(room for room in _ROOMS if room >= rows)


def gates_itself(gpu: Launcher, t: Buffers, attributes: Attributes) -> bool:
    """Whether a block has room for a lone row's gate beside its rings. A wider row takes the way of a few rows."""
    return Product.of(t, attributes, 1).gated_bytes <= _MOST_FOR_GATE * gpu.max_shared_bytes


def launch_lone_rows(gpu: Launcher, t: Buffers, attributes: Attributes, pairs: Pairs | None = None) -> None:
    """Launches the product for each row of `y` by itself."""
    _launch_matvec(gpu, t, attributes, Product.of(t, attributes, 1), NULL, pairs)


def launch_few_rows(
    gpu: Launcher, t: Buffers, attributes: Attributes, workspace: Workspace, pairs: Pairs | None = None
) -> None:
    """Launches the product for up to FEW_ROWS rows, which share one read of all that any of them chose."""
    rows = t.get("logit_rows", t["x"]).shape[0]
    product = Product.of(t, attributes, pairs.room if pairs else room_for(rows))
    runs = pairs.most_runs if pairs else 1
    gated = workspace.take(runs * round_up(product.gated_bytes, 16))
    defines = ("GRADED", int(product.graded)), ("ROWS", product.rows)
    arguments = (*_tensors(t, "x", "logit_rows"), *_gate(t, attributes), t.get("chances", NULL), gated)
    # Every block measures every row, so small blocks pay only while each has an SM to itself.
    threads = (
        _GATE_THREADS if product.inputs <= 4 * _GATE_THREADS * gpu.sms else max(_GATE_THREADS, WARP * product.rows)
    )
    grid = ceil_div(product.inputs, 4 * threads), runs
    kernel = Kernel("gate_rows.cu", "gate_rows", defines)
    gpu.launch(_for_pairs(Launch(kernel, grid, threads, (*arguments, rows, product.inputs, product.fine)), pairs))
    _launch_matvec(gpu, t, attributes, product, gated, pairs)


def launch_many_rows(
    gpu: Launcher, t: Buffers, attributes: Attributes, workspace: Workspace, pairs: Pairs | None = None
) -> None:
    """Launches the product for any number of rows. It reads every plane, and each row keeps its own choice."""
    rows = t["y"].shape[0]
    product = Product.of(t, attributes, rows)
    sizes = product.inputs, product.fine, product.outputs
    masks = workspace.take(rows * product.mask_bytes) if product.graded else NULL
    staged = workspace.take(2 * rows * product.inputs), workspace.take(4 * rows), masks
    in_int8 = "INT8_PREFILL", attributes["int8_prefill"]
    threads = min(max(round_up(product.inputs // _STAGED_BY_THREAD, WARP), _LEAST_STAGING), _MOST_STAGING)
    shape = ("THREADS", threads), ("TURNS", ceil_div(product.inputs, 4 * threads))
    kernel = Kernel("stage_rows.cu", "stage_rows", (("GRADED", int(product.graded)), in_int8, *shape))
    arguments = (t["x"], *_gate(t, attributes), *_tensors(t, "reads", "reads_out"), *staged, *sizes)
    gpu.launch(_for_pairs(Launch(kernel, (rows, 1), threads, arguments), pairs))
    block_rows = pairs.room if pairs else next((most for most in BLOCK_ROWS if rows <= most), BLOCK)
    kernel = Kernel("matmul.cu", "matmul", (*_defines(product, attributes), in_int8, ("BLOCK_ROWS", block_rows)))
    arguments = (*staged, t["threshold"], *_matrix(t), rows, *sizes, _is_glu(attributes))
    grid = pairs.most_runs if pairs else ceil_div(rows, block_rows), ceil_div(product.outputs, BLOCK)
    gpu.launch(_for_pairs(Launch(kernel, grid, BLOCK, arguments), pairs))


def _launch_matvec(
    gpu: Launcher, t: Buffers, attributes: Attributes, product: Product, gated: Buffer, pairs: Pairs | None
) -> None:
    rows, stored = t["y"].shape
    runs, rows_together = (rows, 1) if product.rows == 1 else (1, rows)
    limits = gpu.sms, gpu.max_shared_bytes, gpu.saturating_sms
    if pairs:
        runs = pairs.most_runs
    tiling = choose_run_tiling(product, runs, *limits) if pairs else choose_tiling(product, *limits)
    shape = ("COLUMNS", tiling.columns), ("STAGES", tiling.stages), ("ROWS", product.rows)
    kernel = Kernel("matvec.cu", "matvec", (*shape, *_defines(product, attributes)))
    gate = (*_tensors(t, "x", "logit_rows"), *_gate(t, attributes), gated, *_tensors(t, "reads", "reads_out"))
    sizes = rows_together, product.inputs, product.fine, product.outputs, stored
    arguments = (*gate, *_matrix(t), *sizes, _is_glu(attributes), tiling.team)
    launch = Launch(kernel, (tiling.blocks, runs), WARP * tiling.warps, arguments, tiling.shared_bytes(product))
    gpu.launch(_for_pairs(launch, pairs))


def _for_pairs(launch: Launch, pairs: Pairs | None) -> Launch:
    if not pairs:
        return launch
    kernel = launch.kernel._replace(defines=(*launch.kernel.defines, ("EXPERTS", 1)))
    further = pairs.experts, pairs.runs, pairs.places, pairs.per_row
    return launch._replace(kernel=kernel, arguments=(*launch.arguments, *further))


def _defines(product: Product, attributes: Attributes) -> tuple[tuple[str, int], ...]:
    is_gelu = attributes.get("activation") == GEGLU
    return ("GRADED", int(product.graded)), ("INT8_SCALES", attributes["scale_type"]), ("GELU", int(is_gelu))


def _is_glu(attributes: Attributes) -> int:
    return int(attributes.get("activation", 0) > 0)


def _tensors(t: Buffers, *names: str) -> list[Buffer]:
    """Returns some tensors as arguments. One that the operator lacks is null."""
    return [t.get(name, NULL) for name in names]


def _gate(t: Buffers, attributes: Attributes) -> list[Argument]:
    return [*_tensors(t, "order", "norm"), attributes["epsilon"], *_tensors(t, "mean", "saliency", "threshold")]


def _matrix(t: Buffers) -> list[Buffer]:
    return _tensors(t, "codes", "fine_codes", "scales", "scale_units", "bias", "residual", "y")
