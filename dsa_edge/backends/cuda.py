"""The `cuda` back end: the operators' launchers in order, with a step of a few rows as one captured CUDA graph."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial

import numpy as np

from dsa_edge.backends import timing
from dsa_edge.backends.cuda_draft import CudaDraft
from dsa_edge.backends.cuda_encoder import CudaEncoder
from dsa_edge.backends.entries import as_entries
from dsa_edge.backends.gpu import Gpu
from dsa_edge.backends.memory import DEFAULT_RESERVE, NVMAP_ADVICE, Footprint, OutOfGpuMemoryError, check_fit, megabytes
from dsa_edge.backends.plan import MAX_LOGIT_ROWS, PREFILL_ROWS, MemoryPlan
from dsa_edge.backends.staging import InputStaging
from dsa_edge.backends.step_costs import BOUND_BY_MEMORY, ON_A_GPU
from dsa_edge.backends.stepping import SteppingBackend
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import Array, Tensors, prefixed
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.builder import HEAD_READS, HIDDEN, LOGITS, READS, for_context
from dsa_edge.ops.copy_prefix import copy_prefix_launch
from dsa_edge.ops.graph import Graph
from dsa_edge.ops.launching import FEW_ROWS, Buffer, Launch, is_memory_bound
from dsa_edge.ops.sample import RESULT, Draw, read_result, sample_launch
from dsa_edge.ops.step import DraftStep, Guess, PromptRows, Row, SampledStep, Sparsity, StepResult

_FEW_SMS = 8  # half a chunk of prefill keeps so few busy, and an urgent request then waits half as long


class CudaBackend(SteppingBackend):
    """All memory is allocated, and a prompt and a lone row have run once, by the time the constructor returns."""

    name = "cuda"

    def __init__(
        self, graph: Graph, shape: Architecture, context: int, gpu: Gpu, reserve: int = DEFAULT_RESERVE, slots: int = 1
    ) -> None:
        super().__init__(shape, context, slots)
        self._gpu, self.device = gpu, f"{gpu.name}, {gpu.sms} SMs"
        check_fit(lambda length: self._make_plan(graph, length).footprint, context, gpu.free_bytes(), reserve)
        self._plan = plan = self._make_plan(graph, context)
        chunk = plan.rows if gpu.sms > _FEW_SMS else min(plan.rows, PREFILL_ROWS // 2)
        self.footprint, self.prefill_rows = plan.footprint, min(chunk, self._rings.margin or chunk)
        self._base = self._allocate(graph)
        self.step_costs = BOUND_BY_MEMORY if is_memory_bound(gpu) else ON_A_GPU
        self._launches = lru_cache(maxsize=16)(partial(plan.launches, gpu, self._base))
        for name, offset, piece in for_context(graph, shape, context).pieces(evict=gpu.integrated):
            gpu.upload(self._address(name) + offset, piece)
            gpu.synchronize()

        self._inputs = InputStaging(gpu, self._base, plan, shape, graph.weights)
        self._states = gpu.pinned(4 * FEW_ROWS * shape.hidden).view(np.float32).reshape(FEW_ROWS, -1)
        self._logits = gpu.pinned(4 * shape.vocabulary).view(np.float32)[None]
        self._head_reads = gpu.pinned(4 * MAX_LOGIT_ROWS).view(np.float32)
        self._head_reads[:] = self._head_weights  # all of them, unless the head is gated
        self._reads = gpu.pinned(4 * plan.rows).view(np.float32)
        self._results = gpu.pinned(FEW_ROWS * RESULT.size).reshape(FEW_ROWS, -1)
        self._captured: dict[tuple[object, ...], Callable[[], None]] = {}
        if shape.draft:
            self._draft = CudaDraft(gpu, self._base, plan)
        if shape.vision:
            self._encoder = CudaEncoder(gpu, self._base, plan, shape.vision)

        # Every path runs once now, so that every kernel is compiled and loaded before the first prompt.
        self.prefill([0], 0, following=0 if shape.draft else None)
        self._inputs.write([Row(0, 0)], [0], profiled=True, draws=[Draw()])
        self._queue_sampled()
        gpu.synchronize()
        self._decode, self._decode_sampled = gpu.capture(self._queue_decode), gpu.capture(self._queue_sampled)

    def prefill(
        self,
        tokens: Sequence[int],
        start: int,
        slot: int = 0,
        following: int | None = None,
        images: PromptRows | None = None,
    ) -> Array:
        """The kernels for many rows give a row the same bits whatever runs with it, and those for few rows round
        differently. So a short run is padded with copies of its last row, which write the same values again."""
        self._check_prompt(tokens, start, slot, following)
        with self._rings.prefilling(slot, start, len(tokens)) as start:
            for first in range(start, len(tokens), self.prefill_rows):
                count = max(min(len(tokens) - first, self.prefill_rows), FEW_ROWS + 1)
                positions = np.arange(first, first + count).clip(max=len(tokens) - 1)
                if images:
                    rows = [images.row(tokens[at], at, slot) for at in positions.tolist()]
                    self._inputs.write(rows, [count - 1], profiled=False)
                else:
                    self._inputs.write_prompt(tokens, positions, slot)
                self._inputs.queue_upload(count)
                self._queue_graph(count, 1, profiled=False)
                self._download_head(self._logits)
                if following is not None:
                    entries = positions.tolist()
                    after = [tokens[at + 1] if at + 1 < len(tokens) else following for at in entries]
                    self._draft.fill_cache(after, entries, slot)
                self._gpu.synchronize()
                self._latest = range(count - 1, count)
        logits: Array = self._logits[0].copy()
        return logits

    def next_token(self, token: int, position: int, sparsity: Sparsity, draw: Draw, slot: int = 0) -> tuple[int, float]:
        rows = [Row(token, position, sparsity, slot)]
        self._admit(rows)
        self._inputs.write(rows, [0], profiled=True, draws=[draw])
        self._decode_sampled()
        self._gpu.synchronize()
        self.state, (drawn, reads) = self._states[0], read_result(self._results[0])
        return drawn, reads / self._layer_weights

    def next_tokens(self, rows: Sequence[Row], draws: Sequence[Draw], then: DraftStep | None = None) -> SampledStep:
        count = len(rows)
        if count > FEW_ROWS or self._shape.vocabulary % 4 or len(list(self._runs(rows))) > 1:
            return super().next_tokens(rows, draws)
        self._admit(rows)
        self._inputs.write(rows, list(range(count)), profiled=True, draws=draws)
        if then:
            self._check_draft(then, count)
            self._draft.write([0] * count, range(count), range(then.entry, then.entry + count), rows[0].slot, 0)
        self._replay(self._queue_sampled, count, then.guesses if then else 0)
        self._gpu.synchronize()
        tokens, reads = zip(*map(read_result, self._results[:count]), strict=True)
        rates, guess = [read / self._layer_weights for read in reads], self._draft.read(then.guesses) if then else None
        return SampledStep(tokens.__getitem__, self._states[:count], rates, guess)

    def logits(self, hidden: Array, head_threshold: float = 0.0) -> Array:
        logits, rows = np.empty((len(hidden), self._shape.vocabulary), np.float32), self._plan.rows
        for at in range(0, len(hidden), rows):
            some = np.ascontiguousarray(hidden[at : at + rows], np.float32)
            self._gpu.upload(self._address(HIDDEN), some)
            self._run_head(range(len(some)), [head_threshold] * len(some), logits[at : at + rows])
        return logits

    def cache_entries(self, slot: int = 0) -> Tensors:
        entries: Tensors = {}
        for layer in self._shape.layer_specs:
            name, layout, stored = f"{layer.name}.{layer.attention.name}", layer.attention.cache, {}
            for part, spec in layout.tensors(1, self.context).items():
                stored[part] = np.empty(spec.shape[1:], spec.dtype)
                self._gpu.download(stored[part], self._address(f"{name}.{part}") + slot * spec.nbytes)
            self._gpu.synchronize()
            entries |= prefixed(name, as_entries(layout, stored))
        return entries

    def read_ceiling(self) -> float:
        """The bytes per second at which these SMs can read the weights, doing nothing else."""
        return timing.read_ceiling(self._gpu, self._base, self.footprint.weights, self._results.ctypes.data)

    def step_seconds(self) -> float:
        """The GPU's own time for the latest `next_token`, which is run again."""
        return timing.busy_seconds(self._gpu, self._decode_sampled)

    def step_breakdown(self) -> dict[str, float]:
        """The same by kernel, and for the INT4 products by projection."""
        launches = [*self._launches(1, profiled=True), self._sample_launch()]
        matrices = {self._address(name): name.split(".")[-2] for name in self._plan.bound if name.endswith(".codes")}

        def label(launch: Launch) -> str:
            addresses = (argument.address for argument in launch.arguments if isinstance(argument, Buffer))
            return next((matrices[address] for address in addresses if address in matrices), launch.kernel.name)

        return timing.seconds_by_label(self._gpu, launches, [label(launch) for launch in launches])

    def close(self) -> None:
        self._gpu.close()

    def _copy_prefix(self, source: int, target: int, length: int) -> None:
        for name, spec in self._plan.caches.items():
            self._gpu.launch(copy_prefix_launch(self._address(name), spec, source, target, length))

    def _encode(self, inputs: Tensors) -> list[Array]:
        return self._encoder.encode(inputs)

    def _guess(self, following: Sequence[int], step: DraftStep, slot: int) -> Guess:
        """It runs all the step's rows, as `next_tokens` must, so that both give the same bits."""
        count = len(self._latest)
        tokens, entries = [*following, *[0] * (count - len(following))], range(step.entry, step.entry + count)
        self._draft.write(tokens, self._latest, entries, slot, len(following) - 1)
        self._replay(self._draft.queue_guesses, count, step.guesses)
        self._gpu.synchronize()
        return self._draft.read(step.guesses)

    def _extends(self, run: Sequence[Row], row: Row) -> bool:
        return len(run) < self._plan.rows

    def _run(self, rows: Sequence[Row]) -> StepResult:
        gpu, count = self._gpu, len(rows)
        wanted, with_state = [at for at, row in enumerate(rows) if row.logits], [bool(row.state) for row in rows]
        logits = np.empty((len(wanted), self._shape.vocabulary), np.float32)
        states = np.empty((count * any(with_state), self._shape.hidden), np.float32)
        # The graph always runs its head, and a captured one runs it on as many rows as the step has.
        first = (wanted + [0] * count)[:count] if count <= FEW_ROWS else wanted[:MAX_LOGIT_ROWS] or [0]
        profiled = count <= FEW_ROWS or rows[0].sparsity.profile is not None
        self._inputs.write(rows, first, profiled)
        if count == 1:
            self._decode()
            gpu.synchronize()
            logits[:], states[:] = self._logits, self._states[0]
        else:
            if count <= FEW_ROWS:
                self._replay(self._queue_few_rows, count)
            else:
                self._inputs.queue_upload(count)
                self._queue_graph(count, len(first), profiled)
            gpu.download(self._reads[:count], self._address(READS))
            if wanted:
                self._download_head(logits[:MAX_LOGIT_ROWS])
            if len(states):
                gpu.download(states, self._address(HIDDEN))
            gpu.synchronize()
        head_reads, rest = self._head_reads[: len(wanted)].tolist(), wanted[MAX_LOGIT_ROWS:]
        head_reads += self._run_head(rest, [rows[at].sparsity.head_threshold for at in rest], logits[MAX_LOGIT_ROWS:])
        rates = self._reads[:count].astype(np.float64) / self._layer_weights
        return StepResult(logits, states[with_state[: len(states)]], rates, np.divide(head_reads, self._head_weights))

    def _run_head(self, wanted: Sequence[int], thresholds: Sequence[float], logits: Array) -> list[float]:
        """Fills `logits` from those rows of the hidden states that are on the GPU, and returns what each scan read."""
        reads: list[float] = []
        for some in (slice(at, at + MAX_LOGIT_ROWS) for at in range(0, len(wanted), MAX_LOGIT_ROWS)):
            self._inputs.write_head(wanted[some], thresholds[some])
            self._inputs.queue_upload(1)
            for launch in self._launches(self._plan.rows, head_only=True, logit_rows=len(wanted[some])):
                self._gpu.launch(launch)
            self._download_head(logits[some])
            self._gpu.synchronize()
            reads += self._head_reads[: len(wanted[some])].tolist()
        return reads

    def _download_head(self, logits: Array) -> None:
        self._gpu.download(logits, self._address(LOGITS))
        if HEAD_READS in self._plan.offsets:
            self._gpu.download(self._head_reads[: len(logits)], self._address(HEAD_READS))

    def _allocate(self, graph: Graph) -> int:
        return _allocate(self._gpu, graph, self.footprint)

    def _make_plan(self, graph: Graph, context: int) -> MemoryPlan:
        return MemoryPlan(graph, context, slots=self.slots)

    def _queue_graph(self, rows: int, logit_rows: int, profiled: bool) -> None:
        for launch in self._launches(rows, logit_rows=logit_rows, profiled=profiled):
            self._gpu.launch(launch)

    def _address(self, name: str) -> int:
        return self._base + self._plan.offsets[name]

    def _sample_launch(self, rows: int = 1) -> Launch:
        logits, reads = Buffer(self._address(LOGITS), (rows, self._shape.vocabulary)), Buffer(self._address(READS))
        state, result = Buffer(self._address(HIDDEN), (rows, self._shape.hidden)), Buffer(self._results.ctypes.data)
        draw, state_out = Buffer(self._base + self._plan.draw), Buffer(self._states.ctypes.data)
        return sample_launch(logits, draw, reads, result, state, state_out)

    def _replay(self, queue: Callable[..., None], *sizes: int) -> None:
        """Work of these sizes is captured after its first run, which has loaded its kernels."""
        if replay := self._captured.get((queue, *sizes)):
            replay()
            return
        queue(*sizes)
        self._gpu.synchronize()
        self._captured[(queue, *sizes)] = self._gpu.capture(partial(queue, *sizes))

    def _queue_few_rows(self, rows: int) -> None:
        """A captured graph's addresses are fixed, so it always reads the means and biases in the profile's place."""
        self._inputs.queue_upload(rows)
        self._queue_graph(rows, rows, profiled=True)

    def _queue_decode(self) -> None:
        self._queue_few_rows(1)
        self._gpu.download(self._states[0], self._address(HIDDEN))
        self._download_head(self._logits)
        self._gpu.download(self._reads[:1], self._address(READS))

    def _queue_sampled(self, rows: int = 1, guesses: int = 0) -> None:
        self._queue_few_rows(rows)
        self._gpu.launch(self._sample_launch(rows))
        if guesses:
            self._draft.queue_guesses(rows, guesses, self._results)


def _allocate(gpu: Gpu, graph: Graph, footprint: Footprint) -> int:
    if not gpu.integrated:
        return gpu.allocate(footprint.total)
    with suppress(OutOfGpuMemoryError):
        return gpu.allocate(footprint.total)
    if graph.mapping:  # checking the bundle has just filled the page cache with the weights
        graph.mapping.release(evict=True)
    try:
        return gpu.allocate(footprint.total)
    except OutOfGpuMemoryError as error:
        raise DsaEdgeError(
            f"The GPU refused {footprint}, though {megabytes(gpu.free_bytes())} is available. {NVMAP_ADVICE}"
        ) from error
