"""Where each of a model's tensors lives in one block of device memory, and the launches over them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from dsa_edge.backends.memory import Footprint
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.cache import PROMPT_TILE
from dsa_edge.description.state import FEW_ROWS
from dsa_edge.description.tensors import TensorSpec, TensorSpecs, round_up, total_bytes
from dsa_edge.ops.builder import LOGIT_ROWS, SLOTS
from dsa_edge.ops.frames import FRAME_TOKENS, PATCHES
from dsa_edge.ops.graph import Graph
from dsa_edge.ops.launching import Buffer, Launch, Launcher, Workspace
from dsa_edge.ops.operator import Call
from dsa_edge.ops.operators.draft import DRAFT_ROWS, DRAFT_WANTED
from dsa_edge.ops.sample import SAMPLING
from dsa_edge.ops.step import MAX_DRAFT_WIDTH, ROWS

PREFILL_ROWS = 512  # at a time, so that the workspace does not grow with the prompt
MAX_DRAFT_ROWS = 128  # in one run of the draft layer, whose input is four times as wide
MAX_LOGIT_ROWS = FEW_ROWS  # in one run of the head
_TREE_BYTES = 2048  # enough for draft.cu's Tree
PATH_BYTES = 4 + 4 * FEW_ROWS  # this and the next are the sizes of paths.cu's types
_STATE_TENSOR_BYTES = 24
_SCRATCH_ALIGNMENT = 512  # what TensorRT asks of the memory that it is lent


def most_rows(architecture: Architecture) -> int:
    """Returns the rows of the longest run, which holds a whole bidirectional image.

    Each run of a prompt reads nearly every expert, so there it is longer.
    """
    usual = 2 * PREFILL_ROWS if architecture.has_experts else PREFILL_ROWS
    return max(usual, round_up(architecture.bidirectional_rows, 2 * PROMPT_TILE))


@dataclass
class LaunchRecorder:
    """A launcher that only keeps the launches."""

    sms: int
    max_shared_bytes: int
    launches: list[Launch] = field(default_factory=list)
    saturating_sms: int | None = None

    def launch(self, launch: Launch) -> None:
        self.launches.append(launch)


def roomiest_gpu() -> LaunchRecorder:
    """Returns a launcher that refuses no size, and takes as much workspace as any real GPU's."""
    return LaunchRecorder(sms=1 << 16, max_shared_bytes=1 << 30)


class MemoryPlan:
    """The offsets of the graphs' inputs, weights and outputs, followed by scratch memory. It reads no weight's value.

    The scratch holds the activations, each reused after its last reader, and the launchers'
    workspace. An engine arranges those itself, in the `engine_scratch` bytes that it asks for. What runs without
    it has its scratch in the same bytes: the draft layer, the vision encoder, and a run with an adapter.

    The means and biases have a second place, for a profile's, so that the bundle's own are never unloaded.
    """

    def __init__(self, graph: Graph, context: int, engine_scratch: int | None = None, slots: int = 1) -> None:
        self.rows = min(most_rows(graph.architecture), context * slots + FEW_ROWS)
        self._vision = graph.architecture.vision
        self._fixed_sizes = {SLOTS: slots, **graph.capacities(context)}
        patches = self._vision.most_patches if self._vision else 0
        self._largest = self._sizes(self.rows, MAX_LOGIT_ROWS) | self._frame_sizes(patches)
        weights = graph.architecture.loaded_tensors()
        placed: TensorSpecs = {}  # a run's inputs come first, so that one copy sets them
        in_place = dict[str, str]()
        self._specs = dict(weights)
        for part in (graph.decoder, graph.drafter, graph.encoder):
            placed |= part.inputs | part.outputs
            in_place |= part.in_place
            self._specs |= part.inputs | part.outputs | part.activations

        block = Workspace()
        self.sampling = block.take(FEW_ROWS * SAMPLING.size).address
        self.offsets = {name: block.take(self._size(name)).address for name in placed if name not in in_place}
        self.offsets |= {output: self.offsets[name] for output, name in in_place.items()}
        self.draft_tree = block.take(_TREE_BYTES).address
        self.path = block.take(PATH_BYTES).address
        self.state_tensors = block.take(_STATE_TENSOR_BYTES * len(graph.decoder.in_place)).address
        self.frame_levels = block.take(patches * 3 * self._vision.patch**2 if self._vision else 0).address
        self.first_weight = block.used
        self.offsets |= {name: block.take(self._size(name)).address for name in weights}
        profiled = () if graph.architecture.has_experts else graph.architecture.projections
        shifted = [f"{name}.{vector}" for name in profiled for vector in ("mean", "bias")]
        self.profile_offsets = {name: block.take(self._size(name)).address for name in shifted}
        matrices = [name for name, spec in weights.items() if spec.role in ("codes", "scales", "table")]
        self.large = [*matrices, *in_place.values()]  # nearly all that a token reads

        self.scratch = self._workspace = block.used = round_up(block.used, _SCRATCH_ALIGNMENT)
        launched = [*graph.decoder.calls, *graph.drafter.calls]
        self._place_activations(block, [*graph.encoder.calls, *launched])
        self._workspace = block.used
        runs = (launched, FEW_ROWS), (launched, self.rows), (graph.encoder.calls, patches)
        block.take(max(self._record(roomiest_gpu(), 0, calls, rows, FEW_ROWS, False, {}) for calls, rows in runs))
        block.take(max(self.scratch + (engine_scratch or 0) - block.used, 0))
        weight_bytes = total_bytes(weights)
        state_bytes = sum(map(self._size, in_place))
        self.footprint = Footprint(weight_bytes, state_bytes, block.used - weight_bytes - state_bytes)

    def spec(self, name: str) -> TensorSpec:
        """Returns a tensor's type, and the largest shape that it has room for."""
        return self._specs[name]._replace(shape=self._shape(name, self._largest))

    def shape(self, name: str, rows: int, logit_rows: int = 1) -> tuple[int, ...]:
        """Returns a tensor's shape in one run. The vision encoder's `rows` are patches."""
        return self._shape(name, self._sizes(rows, logit_rows))

    def offset(self, name: str, profiled: bool) -> int:
        return self.profile_offsets[name] if profiled and name in self.profile_offsets else self.offsets[name]

    def move_to(self, names: Sequence[str], take: Callable[[int], int]) -> tuple[int, int]:
        """Gives these tensors a block of their own, and returns its offset and size. `take` allocates it."""
        block = Workspace()
        within = {self.offsets[name]: block.take(self._size(name)).address for name in names}
        start = take(block.used)
        self.offsets = {name: start + within[at] if at in within else at for name, at in self.offsets.items()}
        return start, block.used

    def launches(
        self,
        gpu: Launcher,
        base: int,
        calls: Sequence[Call],
        rows: int,
        logit_rows: int = 1,
        profiled: bool = False,
        outside: Mapping[str, Buffer] | None = None,
    ) -> list[Launch]:
        """Returns the launches for one run of some calls, whose tensors lie in the block at `base` or `outside` it."""
        recorder = LaunchRecorder(gpu.sms, gpu.max_shared_bytes, saturating_sms=gpu.saturating_sms)
        self._record(recorder, base, calls, rows, logit_rows, profiled, outside or {})
        return recorder.launches

    def _sizes(self, rows: int, logit_rows: int) -> dict[str, int]:
        sizes = {ROWS: rows, DRAFT_ROWS: min(rows, MAX_DRAFT_ROWS), LOGIT_ROWS: logit_rows}
        sizes[DRAFT_WANTED] = min(logit_rows, MAX_DRAFT_WIDTH)
        return sizes | self._fixed_sizes | self._frame_sizes(rows)

    def _frame_sizes(self, patches: int) -> dict[str, int]:
        return {PATCHES: patches, FRAME_TOKENS: patches // self._vision.merge**2} if self._vision else {}

    def _shape(self, name: str, sizes: dict[str, int]) -> tuple[int, ...]:
        return tuple(sizes.get(size, size) for size in self._specs[name].shape)

    def _size(self, name: str) -> int:
        return self.spec(name).nbytes

    def _record(
        self,
        gpu: Launcher,
        base: int,
        calls: Sequence[Call],
        rows: int,
        logit_rows: int,
        profiled: bool,
        outside: Mapping[str, Buffer],
    ) -> int:
        """Launches these calls, and returns the most workspace that one took."""
        sizes = self._sizes(rows, logit_rows)
        needed = 0
        for call in calls:
            buffers = {
                key: outside.get(name) or Buffer(base + self.offset(name, profiled), self._shape(name, sizes))
                for key, name in call.tensors.items()
            }
            workspace = Workspace(base + self._workspace)
            call.operator.launch(gpu, buffers, call.attributes, workspace)
            needed = max(needed, workspace.used)
        return needed

    def _place_activations(self, block: Workspace, calls: Sequence[Call]) -> None:
        last_use = {name: call for call in calls for name in call.tensors.values()}
        free: list[tuple[int, int]] = []  # places, as (size, offset)
        held: dict[str, tuple[int, int]] = {}
        for call in calls:
            for name in call.outputs:
                if name not in self.offsets:
                    size = self._size(name)
                    if not any(place[0] >= size for place in free):
                        free.append((size, block.take(size).address))
                    held[name] = min(place for place in free if place[0] >= size)
                    free.remove(held[name])
                    self.offsets[name] = held[name][1]
            free += [held.pop(name) for name in list(held) if last_use[name] is call]
