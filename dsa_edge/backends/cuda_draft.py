"""The draft layer on a GPU. Its guesses are only queued, so that a back end can capture them together with a step."""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np

from dsa_edge.backends.gpu import Gpu
from dsa_edge.backends.plan import MAX_DRAFT_ROWS, MemoryPlan
from dsa_edge.description.tensors import Array
from dsa_edge.ops.draft_io import CHANCE, CONTROL, DRAFT_HIDDEN, GUESS, LAST, PREVIOUS, SOURCES, TOKENS, draft_inputs
from dsa_edge.ops.launching import WARP, Buffer, Kernel, Launch
from dsa_edge.ops.step import MOST_GUESSES, Guess

_GUESS = np.dtype([("token", np.int32), ("chance", np.float32)])  # as in draft_round.cu


class CudaDraft:
    """Its inputs lie side by side in the plan, from `logit_rows` up to `previous`, and pinned memory mirrors them."""

    def __init__(self, gpu: Gpu, base: int, plan: MemoryPlan) -> None:
        self._gpu, self._base, self._plan = gpu, base, plan
        self._launches = lru_cache(maxsize=16)(partial(plan.draft_launches, gpu, base))
        self._pinned = gpu.pinned(plan.offsets[PREVIOUS] - plan.offsets[LAST])
        self._guesses = gpu.pinned(MOST_GUESSES * _GUESS.itemsize).view(_GUESS)
        self._last = gpu.pinned(4).view(np.int32)

    def write(
        self, tokens: Sequence[int], sources: Sequence[int], entries: Sequence[int], slot: int, last: int
    ) -> None:
        self._last[0] = last
        for name, values in draft_inputs(tokens, sources, entries, slot, last).items():
            start = self._plan.offsets[name] - self._plan.offsets[LAST]
            self._pinned[start : start + values.nbytes] = values.ravel().view(np.uint8)

    def fill_cache(self, tokens: Sequence[int], entries: Sequence[int], slot: int) -> None:
        """From a run of prefill. The last piece overlaps the one before it, so that each gets the same kernels."""
        rows = min(len(tokens), MAX_DRAFT_ROWS)
        for start in range(0, len(tokens), rows):
            first = min(start, len(tokens) - rows)
            self.write(tokens[first : first + rows], range(first, first + rows), entries[first : first + rows], slot, 0)
            self._gpu.upload(self._buffer(LAST).address, self._pinned)
            self._queue(self._launches(rows, cache_only=True))
            self._gpu.synchronize()

    def queue_guesses(self, rows: int, guesses: int, results: Array | None = None) -> None:
        """With the `results` of sampling, the tokens and the last row are taken from those."""
        self._gpu.upload(self._buffer(LAST).address, self._pinned)
        if results is not None:
            tensors = map(self._buffer, ("tokens", TOKENS, LAST))
            pointers = Buffer(results.ctypes.data), *tensors, Buffer(self._last.ctypes.data)
            self._gpu.launch(Launch(Kernel("draft_round.cu", "find_accepted"), (1, 1), WARP, (*pointers, rows)))
        buffers = list(map(self._buffer, (GUESS, CHANCE, DRAFT_HIDDEN, PREVIOUS, TOKENS, SOURCES, CONTROL, LAST)))
        hidden = self._plan.shape(PREVIOUS, 1)[1]
        for index in range(guesses):
            report = Buffer(self._guesses[index:].ctypes.data)
            advance = Launch(Kernel("draft_round.cu", "follow_guess"), (1, 1), 256, (*buffers, report, hidden))
            self._queue([*self._launches(1 if index else rows), advance])

    def read(self, guesses: int) -> Guess:
        made = self._guesses[:guesses]
        return Guess(int(self._last[0]) + 1, made["token"].tolist(), made["chance"].tolist())

    def _queue(self, launches: Sequence[Launch]) -> None:
        for launch in launches:
            self._gpu.launch(launch)

    def _buffer(self, name: str) -> Buffer:
        return Buffer(self._base + self._plan.offsets[name])
