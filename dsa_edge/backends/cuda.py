"""The `cuda` back end: the operators' launchers in order, with decode as one captured CUDA graph."""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np

from dsa_edge.backends.gpu import Gpu
from dsa_edge.backends.plan import STEP_INPUTS, Plan
from dsa_edge.backends.protocol import control_inputs
from dsa_edge.bundle.graph import Graph
from dsa_edge.bundle.layout import Array
from dsa_edge.bundle.manifest import Architecture, Sparsity
from dsa_edge.ops.chain import HIDDEN, LOGITS, READS

PREFILL_ROWS = 512  # at a time, so that the workspace does not grow with the prompt


class CudaBackend:
    name = "cuda"

    def __init__(self, graph: Graph, shape: Architecture, context: int, gpu: Gpu) -> None:
        self.context, self.device = context, f"{gpu.name}, {gpu.sms} SMs"
        self._gpu, self._width, self._layer_weights = gpu, shape.hidden, shape.layer_weights
        rows = min(PREFILL_ROWS, context)
        self._plan = plan = Plan(graph, context, rows, gpu)
        self._base = gpu.allocate(plan.bytes)
        self._launches = lru_cache(maxsize=8)(partial(plan.launches, self._base))
        for name, array in graph.weights.items():
            gpu.upload(self._address(name), np.ascontiguousarray(array))

        self._step = gpu.pinned(plan.offsets["tokens"] + 4 * rows)
        self._control, threshold, self._tokens = (self._step[plan.offsets[n] :].view(np.int32) for n in STEP_INPUTS)
        self._threshold = threshold.view(np.float32)
        self._logits = gpu.pinned(4 * shape.vocabulary).view(np.float32)
        self._reads = gpu.pinned(4 * rows).view(np.float32)

        # Both paths run once now, so that every kernel is compiled and loaded before the first prompt.
        for count in (min(2, context), 1):
            self._run([0] * count, 0, context, Sparsity())
        self._decode = gpu.capture(partial(self._queue, 1))

    def prefill(self, tokens: Sequence[int], start: int) -> Array:
        for first, end in _chunks(start, len(tokens)):
            self._run(tokens[first:end], first, end, Sparsity())
        return self._logits.copy()

    def decode(self, token: int, position: int, sparsity: Sparsity) -> tuple[Array, float]:
        self._set_step([token], position, position, sparsity)
        self._decode()
        self._gpu.synchronize()
        return self._logits.copy(), float(self._reads[0]) / self._layer_weights

    def score(self, tokens: Sequence[int], sparse_from: int, sparsity: Sparsity) -> tuple[Array, Array]:
        hidden, reads = np.empty((len(tokens), self._width), np.float32), np.empty(len(tokens))
        dense = min(sparse_from, len(tokens))
        for first, end in (*_chunks(0, dense), *((at, at + 1) for at in range(dense, len(tokens)))):
            if first < dense:
                self._run(tokens[first:end], first, end, Sparsity())
            else:
                self.decode(tokens[first], first, sparsity)
            reads[first:end] = self._reads[: end - first]
            self._gpu.download(hidden[first:end], self._address(HIDDEN))
            self._gpu.synchronize()
        return hidden, reads / self._layer_weights

    def logits(self, hidden: Array) -> Array:
        logits = np.empty((len(hidden), len(self._logits)), np.float32)
        for state, row in zip(np.ascontiguousarray(hidden, np.float32), logits, strict=True):
            self._gpu.upload(self._address(HIDDEN), state)
            for launch in self._launches(1, head_only=True):
                self._gpu.launch(launch)
            self._gpu.download(row, self._address(LOGITS))
            self._gpu.synchronize()
        return logits

    def close(self) -> None:
        self._gpu.close()

    def _address(self, name: str) -> int:
        return self._base + self._plan.offsets[name]

    def _set_step(self, tokens: Sequence[int], position: int, sparse_from: int, sparsity: Sparsity) -> None:
        self._control[:3], self._threshold[:1] = control_inputs(position, sparse_from, sparsity)
        self._tokens[: len(tokens)] = tokens

    def _queue(self, rows: int) -> None:
        self._gpu.upload(self._base, self._step[: self._plan.offsets["tokens"] + 4 * rows])
        for launch in self._launches(rows):
            self._gpu.launch(launch)
        self._gpu.download(self._logits, self._address(LOGITS))
        self._gpu.download(self._reads[:rows], self._address(READS))

    def _run(self, tokens: Sequence[int], position: int, sparse_from: int, sparsity: Sparsity) -> None:
        self._set_step(tokens, position, sparse_from, sparsity)
        self._queue(len(tokens))
        self._gpu.synchronize()


def _chunks(start: int, end: int) -> list[tuple[int, int]]:
    """Spans of prefill. A lone row would run the decode kernels, which round differently, so it
    takes the row before it along: then a cached row has the same bits however its prompt arrived."""
    spans = [(first, min(first + PREFILL_ROWS, end)) for first in range(start, end, PREFILL_ROWS)]
    return [(max(0, min(first, stop - 2)), stop) for first, stop in spans]
