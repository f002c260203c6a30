"""Where each of a graph's tensors lives in one block of device memory, and the launches over them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from onnx import helper

from dsa_edge.backends.memory import Footprint
from dsa_edge.description.architecture import of_decoder
from dsa_edge.description.draft import of_draft
from dsa_edge.description.tensors import TensorSpec, round_up
from dsa_edge.description.vision import of_vision
from dsa_edge.ops.builder import HEAD_THRESHOLD, LOGIT_ROWS, ROWS, SLOTS, capacities
from dsa_edge.ops.draft_io import DRAFT_ROWS
from dsa_edge.ops.graph import Graph
from dsa_edge.ops.launching import FEW_ROWS, Buffer, Launch, Launcher, Workspace, is_memory_bound
from dsa_edge.ops.operator import Call
from dsa_edge.ops.registry import calls
from dsa_edge.ops.sample import DRAW
from dsa_edge.ops.vision.frame_io import PATCHES

STEP_INPUTS = ("logit_rows", "tokens", "threshold", "control")  # side by side after the draw, so one copy sets them
PREFILL_ROWS = 512  # at a time, so that the workspace does not grow with the prompt
MAX_DRAFT_ROWS = 128  # in one run of the draft layer, whose input is four times as wide
MAX_LOGIT_ROWS = FEW_ROWS  # in one run of the head
_MATRICES = (".codes", ".scales", ".rows")  # with the cache, nearly all that a token reads
_SCRATCH_ALIGNMENT = 512  # what TensorRT asks of the memory that it is lent


@dataclass
class LaunchRecorder:
    """A launcher that only keeps the launches."""

    sms: int
    max_shared_bytes: int
    launches: list[Launch] = field(default_factory=list)
    memory_bound: bool = False

    def launch(self, launch: Launch) -> None:
        self.launches.append(launch)


def roomiest_gpu() -> LaunchRecorder:
    """No real GPU's launchers take more workspace than this one's, and it refuses no size."""
    return LaunchRecorder(sms=1 << 16, max_shared_bytes=1 << 30)


class MemoryPlan:
    """Offsets of the graph's inputs, weights and outputs, followed by scratch memory. It reads no weight's value.

    The scratch holds the activations, each reused after its last reader, and the launchers'
    workspace. An engine arranges those itself, in the `engine_scratch` bytes that it asks for. It does not hold the
    draft layer or the vision encoder, whose scratch therefore lies in the same bytes.

    The means and biases have a second place, for a profile's, so that the bundle's own are never unloaded.
    """

    def __init__(self, graph: Graph, context: int, engine_scratch: int | None = None, slots: int = 1) -> None:
        declared, self._calls = graph.model.graph, calls(graph.model)
        self.draft_calls, self._encoder_calls = calls(graph.model, of_draft), calls(graph.model, of_vision)
        every = [*self._calls, *self.draft_calls]
        self.largest = {entry.key: int(entry.value) for entry in graph.model.metadata_props}  # of a frame's sizes
        self._fixed_sizes = {SLOTS: slots, **capacities(graph.model, context)}
        self.rows = min(PREFILL_ROWS, context * slots + FEW_ROWS)
        self._tensors = {tensor.name: (tensor.data_type, tuple(tensor.dims)) for tensor in declared.initializer}
        weights = list(self._tensors)
        for value in (*declared.input, *declared.output, *declared.value_info):
            kind = value.type.tensor_type
            self._tensors[value.name] = kind.elem_type, tuple(d.dim_param or d.dim_value for d in kind.shape.dim)
        in_place = {output: name for call in every for output, name in call.in_place.items()}
        own_place = [value.name for value in (*declared.input, *declared.output) if value.name not in in_place]

        block = Workspace()
        self.draw = block.take(FEW_ROWS * DRAW.size).address  # for sampling, which follows the graph
        names = dict.fromkeys(
            (*[HEAD_THRESHOLD] * (HEAD_THRESHOLD in self._tensors), *STEP_INPUTS, *weights, *own_place)
        )
        self.offsets = {name: block.take(self._size(name)).address for name in names}
        self.offsets |= {output: self.offsets[name] for output, name in in_place.items()}
        gated = [c.tensors[key] for c in self._calls[:-1] if "saliency" in c.tensors for key in ("mean", "bias")]
        self.profile_offsets = {name: block.take(self._size(name)).address for name in gated}
        self.large = [*(name for name in weights if name.endswith(_MATRICES)), *in_place.values()]
        self.caches = {name: self._spec(name) for name in in_place.values()}
        self.bound = [name for name in self.offsets if of_decoder(name)]  # the tensors that an engine is given
        self.scratch = self._workspace = block.used = round_up(block.used, _SCRATCH_ALIGNMENT)
        launched = every if engine_scratch is None else self.draft_calls
        self._place_activations(block, [*self._encoder_calls, *launched])
        self._workspace = block.used
        runs = (FEW_ROWS, launched), (self.rows, launched), (self.largest.get(PATCHES, 0), self._encoder_calls)
        block.take(max(self._record(roomiest_gpu(), 0, rows, some, FEW_ROWS, False) for rows, some in runs))
        block.take(max(self.scratch + (engine_scratch or 0) - block.used, 0))
        weight_bytes, cache_bytes = (sum(map(self._size, some)) for some in (weights, in_place))
        self.footprint = Footprint(weight_bytes, cache_bytes, block.used - weight_bytes - cache_bytes)

    def shape(self, name: str, rows: int, logit_rows: int = 1) -> tuple[int, ...]:
        """The vision encoder's `rows` are patches."""
        sizes = {ROWS: rows, DRAFT_ROWS: min(rows, MAX_DRAFT_ROWS), LOGIT_ROWS: logit_rows, **self._fixed_sizes}
        if self.largest:
            sizes |= {name: rows * most // self.largest[PATCHES] for name, most in self.largest.items()}
        return tuple(sizes.get(size, size) for size in self._tensors[name][1])

    def move_to(self, names: Sequence[str], take: Callable[[int], int]) -> tuple[int, int]:
        """Gives these tensors a block of their own, and returns its offset and size. `take` allocates it."""
        block = Workspace()
        within = {self.offsets[name]: block.take(self._size(name)).address for name in names}
        start = take(block.used)
        self.offsets = {name: start + within[at] if at in within else at for name, at in self.offsets.items()}
        return start, block.used

    def offset(self, name: str, profiled: bool) -> int:
        return self.profile_offsets[name] if profiled and name in self.profile_offsets else self.offsets[name]

    def launches(
        self, gpu: Launcher, base: int, rows: int, head_only: bool = False, logit_rows: int = 1, profiled: bool = False
    ) -> list[Launch]:
        """One run of the graph, in the block at address `base`."""
        return self._launches(gpu, base, rows, self._calls[-1:] if head_only else self._calls, logit_rows, profiled)

    def draft_launches(self, gpu: Launcher, base: int, rows: int, cache_only: bool = False) -> list[Launch]:
        """The same for the draft layer. With `cache_only`, they end once its cache is written."""
        end = next(at + 1 for at, call in enumerate(self.draft_calls) if call.in_place) if cache_only else None
        return self._launches(gpu, base, rows, self.draft_calls[:end])

    def encoder_launches(self, gpu: Launcher, base: int, patches: int) -> list[Launch]:
        return self._launches(gpu, base, patches, self._encoder_calls)

    def _launches(
        self, gpu: Launcher, base: int, rows: int, some: list[Call], logit_rows: int = 1, profiled: bool = False
    ) -> list[Launch]:
        recorder = LaunchRecorder(gpu.sms, gpu.max_shared_bytes, memory_bound=is_memory_bound(gpu))
        self._record(recorder, base, rows, some, logit_rows, profiled)
        return recorder.launches

    def _size(self, name: str) -> int:
        return self._spec(name).nbytes

    def _spec(self, name: str) -> TensorSpec:
        dtype = helper.tensor_dtype_to_np_dtype(self._tensors[name][0]).name
        return TensorSpec(
            dtype, self.shape(name, self.largest[PATCHES] if of_vision(name) else self.rows, MAX_LOGIT_ROWS)
        )

    def _record(self, gpu: Launcher, base: int, rows: int, some: list[Call], logit_rows: int, profiled: bool) -> int:
        """Launch these calls. Returns the most workspace that one took."""
        needed = 0
        for call in some:
            buffers = {
                key: Buffer(base + self.offset(name, profiled), self.shape(name, rows, logit_rows))
                for key, name in call.tensors.items()
            }
            workspace = Workspace(base + self._workspace)
            call.operator.launch(gpu, buffers, call.attributes, workspace)
            needed = max(needed, workspace.used)
        return needed

    def _place_activations(self, block: Workspace, some: list[Call]) -> None:
        last_use = {name: call for call in some for name in call.tensors.values()}
        free: list[tuple[int, int]] = []  # slots, as (size, offset)
        held: dict[str, tuple[int, int]] = {}
        for call in some:
            for name in (call.tensors[key] for key in call.operator.outputs_with(call.attributes)):
                if name not in self.offsets:
                    size = self._size(name)
                    if not any(slot[0] >= size for slot in free):
                        free.append((size, block.take(size).address))
                    held[name] = min(slot for slot in free if slot[0] >= size)
                    free.remove(held[name])
                    self.offsets[name] = held[name][1]
            free += [held.pop(name) for name in list(held) if last_use[name] is call]
