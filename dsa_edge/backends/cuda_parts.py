"""The draft layer and the vision encoder on a GPU. They run beside the decoder, under `cuda` and `tensorrt` alike."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np

from dsa_edge.backends.gpu import Gpu
from dsa_edge.backends.plan import MAX_DRAFT_ROWS, MemoryPlan
from dsa_edge.backends.staging import mark_padding
from dsa_edge.description.state import FEW_ROWS
from dsa_edge.description.tensors import Array, Tensors
from dsa_edge.description.vision import Vision
from dsa_edge.ops.builder import Subgraph
from dsa_edge.ops.frames import PIXELS, frame_inputs
from dsa_edge.ops.launching import WARP, Buffer, Kernel, Launch
from dsa_edge.ops.operators import draft
from dsa_edge.ops.step import MAX_DRAFT_TOKENS, DraftResult

_DRAFT_TOKEN = np.dtype([("token", np.int32), ("probability", np.float32)])  # as in draft.cu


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
        self._tokens = gpu.pinned(MAX_DRAFT_TOKENS * _DRAFT_TOKEN.itemsize).view(_DRAFT_TOKEN)
        self._last = gpu.pinned(4).view(np.int32)

    def write(self, inputs: Tensors) -> None:
        self._last[:] = inputs[draft.LAST]
        for name, values in inputs.items():
            start = self._plan.offsets[name] - self._plan.offsets[draft.LAST]
            self._pinned[start : start + values.nbytes] = values.ravel().view(np.uint8)

    def fill_cache(self, following: Sequence[int], entry: int, slot: int) -> None:
        """Gives it a run of prefill, in pieces. A short piece is padded, so that each gets the same kernels."""
        for start in range(0, len(following), MAX_DRAFT_ROWS):
            tokens = following[start : start + MAX_DRAFT_ROWS]
            padding = [0] * (FEW_ROWS + 1 - len(tokens))
            sources = [*range(start, start + len(tokens)), *padding]
            inputs = draft.draft_inputs([*tokens, *padding], sources, entry + start, slot, 0)
            mark_padding(inputs[draft.CONTROL], len(tokens))
            self.write(inputs)
            self._gpu.upload(self._buffer(draft.LAST).address, self._pinned)
            queue(self._gpu, self._cache_launches(len(sources)))
            self._gpu.synchronize()

    def queue_draft(self, rows: int, length: int, sampled: Array | None = None) -> None:
        """Queues a draft after some rows. With the results of sampling, the tokens and the last row come from those."""
        self._gpu.upload(self._buffer(draft.LAST).address, self._pinned)
        if sampled is not None:
            tensors = map(self._buffer, ("tokens", draft.TOKENS, draft.LAST))
            pointers = Buffer(sampled.ctypes.data), *tensors, Buffer(self._last.ctypes.data)
            self._gpu.launch(Launch(Kernel("draft.cu", "find_accepted"), (1, 1), WARP, (*pointers, rows)))
        outputs = draft.DRAFT_TOKEN, draft.DRAFT_PROBABILITY, draft.DRAFT_HIDDEN
        inputs = draft.PREVIOUS, draft.TOKENS, draft.SOURCES, draft.CONTROL, draft.LAST
        buffers = [self._buffer(name) for name in (*outputs, *inputs)]
        hidden = self._plan.spec(draft.PREVIOUS).shape[1]
        for index in range(length):
            report = Buffer(self._tokens[index:].ctypes.data)
            follow = Launch(Kernel("draft.cu", "follow_token"), (1, 1), 256, (*buffers, report, hidden))
            queue(self._gpu, [*self._launches(1 if index else rows), follow])

    def read(self, length: int) -> DraftResult:
        made = self._tokens[:length]
        return DraftResult(int(self._last[0]) + 1, made["token"].tolist(), made["probability"].tolist())

    def _buffer(self, name: str) -> Buffer:
        return Buffer(self._base + self._plan.offsets[name])


class CudaEncoder:
    """Runs the vision encoder. A frame of the largest size, as every tile is, is one captured graph."""

    def __init__(self, gpu: Gpu, base: int, plan: MemoryPlan, encoder: Subgraph, vision: Vision) -> None:
        self._gpu = gpu
        self._base = base
        self._plan = plan
        self._encoder = encoder
        self._captured: dict[int, Callable[[], None]] = {}
        side = vision.token_side
        self.encode(frame_inputs(vision, np.zeros((side, side, 3), np.uint8)))  # which loads the kernels
        self._captured[vision.most_patches] = gpu.capture(partial(self._queue, vision.most_patches))

    def encode(self, inputs: Tensors) -> list[Array]:
        patches = len(inputs[PIXELS])
        for name, array in inputs.items():
            self._gpu.upload(self._base + self._plan.offsets[name], array)
        self._captured.get(patches, partial(self._queue, patches))()
        features: Tensors = {name: np.empty(self._plan.shape(name, patches), "f") for name in self._encoder.outputs}
        for name, array in features.items():
            self._gpu.download(array, self._base + self._plan.offsets[name])
        self._gpu.synchronize()
        return list(features.values())

    def _queue(self, patches: int) -> None:
        queue(self._gpu, self._plan.launches(self._gpu, self._base, self._encoder.calls, patches))
