"""What runs beside the decoder on a GPU, under `cuda` and `tensorrt` alike: drafts, their paths, and the encoder."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np

from dsa_edge.backends.gpu import Gpu
from dsa_edge.backends.plan import MAX_DRAFT_ROWS, PATH_BYTES, MemoryPlan
from dsa_edge.backends.staging import mark_padding
from dsa_edge.description.cache import CacheLayout
from dsa_edge.description.state import FEW_ROWS
from dsa_edge.description.tensors import Array, Tensors
from dsa_edge.description.vision import Vision
from dsa_edge.ops.attention_kernels import launch_pool
from dsa_edge.ops.builder import Subgraph
from dsa_edge.ops.frames import PIXELS, PLACES, Patches, cut_patches, normalise_launch
from dsa_edge.ops.launching import NULL, WARP, Buffer, Kernel, Launch
from dsa_edge.ops.operators import draft
from dsa_edge.ops.operators.sparse_attention import SPARSE_ATTENTION
from dsa_edge.ops.step import DRAFT_RANKS, DraftResult, DraftStep

_PROPOSALS = draft.MAX_NODES * DRAFT_RANKS
_REPORT = np.dtype(  # as in draft.cu
    [
        ("tokens", np.int32, _PROPOSALS),
        ("probabilities", np.float32, _PROPOSALS),
        ("ran", np.int32, draft.MAX_NODES - 1),
    ]
)
_STATE_TENSOR = np.dtype([("address", np.uint64), ("sizes", np.int32, 4)])  # as in paths.cu
_THREADS = 256


def queue(gpu: Gpu, launches: Sequence[Launch]) -> None:
    for launch in launches:
        gpu.launch(launch)


class CudaDrafter:
    """Runs the draft layer. Its drafts are only queued, so that a back end can capture them together with a step.

    Its inputs lie side by side in the plan, from `logit_rows` up to `previous`, and pinned memory mirrors them.
    """

    def __init__(self, gpu: Gpu, base: int, plan: MemoryPlan, drafter: Subgraph) -> None:
        self._gpu = gpu
        self._base = base
        self._plan = plan
        cache_written = next(at + 1 for at, call in enumerate(drafter.calls) if call.in_place)
        self._launches = lru_cache(16)(partial(plan.launches, gpu, base, drafter.calls))
        self._cache_launches = lru_cache(16)(partial(plan.launches, gpu, base, drafter.calls[:cache_written]))
        self._pinned = gpu.pinned(plan.offsets[draft.PREVIOUS] - plan.offsets[draft.LAST])
        self._report = gpu.pinned(_REPORT.itemsize).view(_REPORT)
        self.path_inputs = [self._buffer(name) for name in (draft.SOURCES, draft.TOKENS, draft.LAST)]

    def write(self, inputs: Tensors) -> None:
        for name, values in inputs.items():
            start = self._plan.offsets[name] - self._plan.offsets[draft.LAST]
            self._pinned[start : start + values.nbytes] = values.ravel().view(np.uint8)

    def fill_cache(self, following: Sequence[int], rows: Sequence[int], entry: int, slot: int) -> None:
        """Gives it a run of prefill, in pieces. A short piece is padded, so that each gets the same kernels."""
        for start in range(0, len(following), MAX_DRAFT_ROWS):
            tokens = following[start : start + MAX_DRAFT_ROWS]
            padding = [0] * (FEW_ROWS + 1 - len(tokens))
            sources = [*rows[start : start + MAX_DRAFT_ROWS], *padding]
            inputs = draft.draft_inputs([*tokens, *padding], sources, entry + start, slot, [0])
            mark_padding(inputs[draft.CONTROL], len(tokens))
            self.write(inputs)
            self.queue_upload()
            queue(self._gpu, self._cache_launches(len(sources)))
            self._gpu.synchronize()

    def queue_upload(self) -> None:
        self._gpu.upload(self._buffer(draft.LAST).address, self._pinned)

    def queue_draft(self, rows: int, passes: int, width: int) -> None:
        """Queues the passes that grow a tree, after so many rows whose inputs are on the GPU."""
        outputs = draft.DRAFT_BEST, draft.DRAFT_PROBABILITIES, draft.DRAFT_HIDDEN
        inputs = draft.PREVIOUS, draft.TOKENS, draft.SOURCES, draft.CONTROL, draft.ANCESTRY, draft.LAST
        buffers = [self._buffer(name) for name in (*outputs, *inputs)]
        buffers += Buffer(self._base + self._plan.draft_tree), Buffer(self._report.ctypes.data)
        hidden = self._plan.spec(draft.PREVIOUS).shape[1]
        nodes = 0
        wanted = 1
        for left in reversed(range(passes)):
            sizes = hidden, nodes, wanted, width if left else 0
            grow = Launch(Kernel("draft.cu", "grow_tree"), (1, 1), _THREADS, (*buffers, *sizes))
            queue(self._gpu, [*self._launches(rows, wanted), grow])
            nodes += wanted
            rows = wanted = width

    def read(self, rows: int, step: DraftStep) -> DraftResult:
        """Returns the tree that was grown after so many accepted rows."""
        tokens, probabilities = (
            self._report[name][0, : step.nodes * DRAFT_RANKS] for name in ("tokens", "probabilities")
        )
        return DraftResult(
            rows, tokens.tolist(), probabilities.tolist(), self._report["ran"][0, : step.nodes - 1].tolist()
        )

    def _buffer(self, name: str) -> Buffer:
        return Buffer(self._base + self._plan.offsets[name])


class CudaPaths:
    """Finds the accepted path through the latest run's tree, and moves its state into place. All is only queued."""

    def __init__(self, gpu: Gpu, base: int, plan: MemoryPlan, decoder: Subgraph) -> None:
        self._gpu = gpu
        self._base = base
        self._plan = plan
        self._path = Buffer(base + plan.path)
        self._pinned = gpu.pinned(PATH_BYTES).view(np.int32)  # its length, and its rows
        attention = [call for call in decoder.calls if call.operator is SPARSE_ATTENTION]
        self._pooled = [call for call in attention if CacheLayout.of(call.attributes).router == "pooled"]
        remade = {call.tensors["sketches"] for call in self._pooled}
        moved = [name for call in attention for name in call.in_place.values() if name not in remade]
        table = np.zeros(len(moved), _STATE_TENSOR)
        for index, name in enumerate(moved):
            spec = plan.spec(name)
            _, heads, capacity, width = spec.shape
            table[index] = self._buffer(name).address, (heads, capacity, width * np.dtype(spec.dtype).itemsize // 4, 0)
        self._tensors = len(table)
        if moved:
            gpu.upload(base + plan.state_tensors, table)
            gpu.synchronize()

    @property
    def found(self) -> list[int]:
        """The path of the latest search that has finished."""
        rows: list[int] = self._pinned[1 : 1 + self._pinned[0]].tolist()
        return rows

    def queue_find(self, rows: int, sampled: Array, draft_inputs: Sequence[Buffer], draft_rows: int) -> None:
        """Follows the results of sampling. With `draft_rows`, it gives the path to the draft layer's `path_inputs`."""
        step = Buffer(sampled.ctypes.data), self._buffer("tokens"), self._buffer("ancestry")
        outputs = self._path, Buffer(self._pinned.ctypes.data), *(draft_inputs if draft_rows else [NULL] * 3)
        self._gpu.launch(Launch(Kernel("paths.cu", "find_path"), (1, 1), WARP, (*step, *outputs, rows, draft_rows)))

    def write(self, path: Sequence[int]) -> None:
        """Gives the GPU a path that the host has found."""
        self._pinned[: 1 + len(path)] = len(path), *path
        self._gpu.upload(self._path.address, self._pinned)

    def queue_keep(self, rows: int) -> None:
        """Moves each position's entries. A pooled router's sketches stand for several keys, so they are made again."""
        arguments = Buffer(self._base + self._plan.state_tensors), self._buffer("control"), self._path
        self._gpu.launch(Launch(Kernel("paths.cu", "keep_path"), (self._tensors, 1), _THREADS, arguments))
        for call in self._pooled:
            lasting = {key: name for key, name in call.tensors.items() if name in self._plan.offsets}
            launch_pool(self._gpu, {key: self._buffer(name, rows) for key, name in lasting.items()}, call.attributes)

    def _buffer(self, name: str, rows: int = 1) -> Buffer:
        return Buffer(self._base + self._plan.offsets[name], self._plan.shape(name, rows))


class CudaEncoder:
    """Runs the vision encoder. A frame of the largest size, as every tile is, is one captured graph."""

    def __init__(self, gpu: Gpu, base: int, plan: MemoryPlan, encoder: Subgraph, vision: Vision) -> None:
        self._gpu = gpu
        self._base = base
        self._plan = plan
        self._encoder = encoder
        self._vision = vision
        self._captured: dict[int, Callable[[], None]] = {}
        side = vision.token_side
        self.encode(cut_patches(vision, np.zeros((side, side, 3), np.uint8)))  # which loads the kernels
        self._captured[vision.most_patches] = gpu.capture(partial(self._queue, vision.most_patches))

    def encode(self, given: Patches) -> list[Array]:
        patches = len(given.levels)
        self._gpu.upload(self._base + self._plan.frame_levels, np.ascontiguousarray(given.levels))
        self._gpu.upload(self._base + self._plan.offsets[PLACES], given.places)
        self._captured.get(patches, partial(self._queue, patches))()
        features: Tensors = {name: np.empty(self._plan.shape(name, patches), "f") for name in self._encoder.outputs}
        for name, array in features.items():
            self._gpu.download(array, self._base + self._plan.offsets[name])
        self._gpu.synchronize()
        return list(features.values())

    def _queue(self, patches: int) -> None:
        levels = Buffer(self._base + self._plan.frame_levels)
        self._gpu.launch(
            normalise_launch(self._vision, levels, Buffer(self._base + self._plan.offsets[PIXELS]), patches)
        )
        queue(self._gpu, self._plan.launches(self._gpu, self._base, self._encoder.calls, patches))
