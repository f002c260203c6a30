"""The `cuda` back end: the operators' launchers in order, with a step of a few rows as one captured CUDA graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial

import numpy as np

from dsa_edge.backends import timing
from dsa_edge.backends.backend import Backend
from dsa_edge.backends.cuda_adapters import CudaAdapters
from dsa_edge.backends.cuda_parts import CudaDrafter, CudaEncoder, CudaPaths, queue
from dsa_edge.backends.gpu import Gpu
from dsa_edge.backends.memory import DEFAULT_RESERVE, NVMAP_ADVICE, OutOfGpuMemoryError, check_fit, megabytes
from dsa_edge.backends.plan import MAX_DRAFT_ROWS, MAX_LOGIT_ROWS, MemoryPlan, most_rows
from dsa_edge.backends.staging import InputStaging
from dsa_edge.backends.step_costs import BOUND_BY_MEMORY, ON_A_GPU
from dsa_edge.description.cache import TILE
from dsa_edge.description.state import FEW_ROWS, StateLayout
from dsa_edge.description.tensors import Array, Tensors, TensorSpec, prefixed, round_up
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.builder import HEAD_READS, HIDDEN, LOGITS, READS
from dsa_edge.ops.frames import Patches
from dsa_edge.ops.graph import Graph
from dsa_edge.ops.launching import Buffer, Launch, copy_launch
from dsa_edge.ops.linear_kernels import BLOCK_ROWS, room_for
from dsa_edge.ops.operators.draft import draft_inputs, prompt_sources
from dsa_edge.ops.sample import RESULT, Sampling, read_results, sample_launch
from dsa_edge.ops.step import DraftResult, DraftStep, Span, StepResult, image_across, wanted_logits
from dsa_edge.ops.tree import chain, has_branches

_FEW_SMS = 8  # half a chunk of prefill keeps so few busy, and an urgent request then waits half as long
_WORTH_A_RUN = 128  # rows. Fewer take the kernels about as long as one does
_SHORT_RUNS = (FEW_ROWS + 1, 32, 64, 96, _WORTH_A_RUN)  # the host takes longer to launch these than a GPU to run them


class CudaBackend(Backend):
    """All memory is allocated, and a prompt and a lone row have run once, by the time the constructor returns."""

    name = "cuda"
    _mixes_slots = True
    adapters: CudaAdapters
    _runs_some_layers = True
    _is_starved = False
    _captures_prompts = True

    def __init__(self, graph: Graph, context: int, gpu: Gpu, reserve: int = DEFAULT_RESERVE, slots: int = 1) -> None:
        super().__init__(graph, context, slots)
        architecture = graph.architecture
        self._graph = graph
        self._gpu = gpu
        self.device = f"{gpu.name}, {gpu.sms} SMs"
        check_fit(lambda length: self._make_plan(length).footprint, context, gpu.free_bytes(), reserve)
        self._plan = plan = self._make_plan(context)
        self.footprint = plan.footprint
        self._run_rows = plan.rows
        chunk = most_rows(architecture) // (1 if gpu.sms > _FEW_SMS else 2)
        self.prefill_rows = min(plan.rows, self._ring_margin, chunk)
        self._short_runs = [rows for rows in _SHORT_RUNS if rows <= plan.rows and self._captures_prompts]
        self._captured_runs = {*self._short_runs, self.prefill_rows} if self._captures_prompts else set()
        self._base = self._allocate()
        self.step_costs = BOUND_BY_MEMORY if gpu.saturating_sms else ON_A_GPU
        self._launches = lru_cache(16)(partial(plan.launches, gpu, self._base, graph.decoder.calls))
        self._prompt_calls = 0  # those that write state, if the others may be skipped
        if self._runs_some_layers and architecture.prompt_layers < architecture.layers:
            self._prompt_calls = graph.decoder.layer_ends[architecture.prompt_layers - 1]
        calls = graph.decoder.calls[: self._prompt_calls]
        self._prompt_launches = lru_cache(16)(partial(plan.launches, gpu, self._base, calls))
        self.adapters = CudaAdapters(gpu, self._base, plan, graph.decoder, reserve, self._is_starved)
        self._adapted = 0  # the pool's version if the rows that are written have an adapter
        for name, offset, piece in graph.for_context(context).pieces(evict=gpu.integrated):
            gpu.upload(self._address(name) + offset, piece)
            gpu.synchronize()

        self._inputs = InputStaging(gpu, self._base, plan, graph)
        self._hidden = self._pinned_floats(FEW_ROWS, architecture.hidden)
        self._logits = self._pinned_floats(MAX_LOGIT_ROWS, architecture.vocabulary)
        self._no_logits = self._logits[:0]
        self._head_reads = self._pinned_floats(MAX_LOGIT_ROWS)
        self._head_reads[:] = self._head_bytes  # all of them, unless the head is gated
        self._reads = self._pinned_floats(plan.rows)
        self._sampled = gpu.pinned(FEW_ROWS * RESULT.size)
        self._captured: dict[tuple[object, ...], Callable[[], None]] = {}
        self._paths = CudaPaths(gpu, self._base, plan, graph.decoder)
        if architecture.draft:
            self._drafter = CudaDrafter(gpu, self._base, plan, graph.drafter)
        if architecture.vision:
            self._encoder = CudaEncoder(gpu, self._base, plan, graph.encoder, architecture.vision)

        # Every path runs once now, so that every kernel is compiled and loaded before the first prompt.
        row = Span([0], 0, logits=[0])
        self.step([row._replace(next_token=0 if architecture.draft else None)], prefill=True)
        self.step([row])
        self._inputs.write_head([0], [0.0], [Sampling()])
        self._replay(self._queue_sampled, 1)
        gpu.synchronize()
        self._load_prompt_kernels(plan)

    def logits(self, hidden: Array, head_threshold: float = 0.0) -> Array:
        parts = [self._no_logits]
        for at in range(0, len(hidden), self._plan.rows):
            some = np.ascontiguousarray(hidden[at : at + self._plan.rows], np.float32)
            self._gpu.upload(self._address(HIDDEN), some)
            parts += [logits for logits, _ in self._run_head(range(len(some)), [head_threshold] * len(some))]
        return np.concatenate(parts)

    def state_entries(self, slot: int = 0) -> Tensors:
        entries: Tensors = {}
        for prefix, state in self._graph.decoder.states.items():
            stored: Tensors = {}
            for name, spec in state.tensors(1, self.context).items():
                stored[name] = np.empty(spec.shape[1:], spec.dtype)
                self._gpu.download(stored[name], self._address(f"{prefix}.{name}") + slot * spec.nbytes)
            self._gpu.synchronize()
            entries |= prefixed(prefix, state.as_entries(stored))
        return entries

    def read_ceiling(self) -> float:
        """Returns the bytes per second at which these SMs can read the weights, doing nothing else."""
        weights = self._base + self._plan.first_weight
        return timing.read_ceiling(self._gpu, weights, self.footprint.weights, self._sampled.ctypes.data)

    def step_seconds(self) -> float:
        """Returns the GPU's own time for the latest lone row that it sampled from, which is run again."""
        return timing.busy_seconds(self._gpu, partial(self._replay, self._queue_sampled, 1))

    def step_breakdown(self) -> dict[str, float]:
        """Returns that time by kernel, and for the gated products by projection."""
        launches = [*self._launches(1, 1, True), self._sample_launch(1)]
        labels = {name: projection.name for name, projection in self.architecture.projections.items()}
        matrices = {self._address(f"{name}.codes"): label for name, label in (labels | {"head": "head"}).items()}

        def label(launch: Launch) -> str:
            addresses = (argument.address for argument in launch.arguments if isinstance(argument, Buffer))
            return next((matrices[address] for address in addresses if address in matrices), launch.kernel.name)

        return timing.seconds_by_label(self._gpu, launches, [label(launch) for launch in launches])

    def close(self) -> None:
        self._gpu.close()

    def _load_prompt_kernels(self, plan: MemoryPlan) -> None:
        """Loads the kernels for longer prompts than the one that has run. They are chosen by the number of rows."""
        for part, most in (self._graph.decoder, plan.rows), (self._graph.drafter, min(plan.rows, MAX_DRAFT_ROWS)):
            for rows in {min(rows, most) for rows in (*BLOCK_ROWS, most)}:
                for launch in plan.launches(self._gpu, 0, part.calls, rows):
                    self._gpu.load(launch.kernel)

    def _run(
        self, run: Sequence[Span], sampling: Sequence[Sampling], draft: DraftStep | None, hidden: bool
    ) -> StepResult:
        if 0 < len(sampling) <= FEW_ROWS:
            return self._run_sampled(run, sampling, draft)
        count = sum(len(span.tokens) for span in run)
        # A captured graph's addresses are fixed, so it always reads the means and biases in the profile's place.
        profiled = count <= FEW_ROWS or run[0].sparsity.profile is not None
        self._inputs.write(run, profiled)
        self._write_adapters(run, count)
        return self._run_written(run, count, profiled, hidden)

    def _run_prompt(self, span: Span) -> StepResult:
        """Skips the layers that write no state for the rows before the first that wants logits, where that pays."""
        real = len(span.tokens)
        ahead = min(span.logits, default=real) if self._prompt_calls and not span.sparsity.threshold else 0
        if image := image_across(span.bidirectional, span.position + ahead):
            ahead = image.start - span.position
        if ahead == real or ahead < _WORTH_A_RUN:
            return self._run_padded(span, ahead == real)
        self._run_padded(span.part(0, ahead), True)
        last = self._run_padded(span.part(ahead, real), False)
        return last._replace(rates=[1.0] * ahead + last.rates)

    def _run_padded(self, span: Span, only_states: bool) -> StepResult:
        """Pads a short run to a size that is captured.

        That is over FEW_ROWS, since only the kernels for many rows give a row the same bits whatever runs with it.
        """
        real = len(span.tokens)
        count = next((rows for rows in self._short_runs if rows >= real), max(real, FEW_ROWS + 1))
        self._inputs.write_padded(span, count)
        self._write_adapters([span], count)
        if only_states and self._prompt_calls:
            self._inputs.queue_upload(count)
            if self._adapted:
                self._queue_adapted(self._prompt_calls, count, 1, False)
            else:
                queue(self._gpu, self._prompt_launches(count))
            self._wait()
            result = StepResult(self._no_logits, self._hidden[:0], [1.0] * real)
        else:
            result = self._run_written([span], count, profiled=False, hidden=False)
        if span.next_token is not None:
            sources = prompt_sources(self.architecture, range(real))
            self._drafter.fill_cache([*span.tokens[1:], span.next_token], sources, span.position, span.slot)
        self._draftable = range(0) if only_states else range(real - 1, real)
        return result._replace(rates=result.rates[:real])

    def _run_sampled(self, run: Sequence[Span], sampling: Sequence[Sampling], draft: DraftStep | None) -> StepResult:
        """Runs the rows, samples from them, keeps the accepted path and drafts, as one captured graph with one wait."""
        count = len(sampling)
        self._inputs.write(run, True)
        self._write_adapters(run, count)
        self._inputs.write_head(*wanted_logits(run), sampling)
        moves = has_branches(run[0].parents)
        drafting = self._write_draft([0], draft, run[0].slot) if draft else ()
        if moves or draft:
            self._replay(self._queue_round, count, moves, *drafting, first_run=self._queue_round_in_parts)
        else:
            self._replay(self._queue_sampled, count)
        self._wait()
        if moves:
            self._moved = self._paths.found
        tokens, rates = read_results(self._sampled, count, self._code_bytes)
        drafted = self._drafter.read(len(self._paths.found), draft) if draft else None
        return StepResult(self._no_logits, self._hidden[:count], rates, (), tokens, drafted)

    def _run_written(self, run: Sequence[Span], count: int, profiled: bool, hidden: bool) -> StepResult:
        """Runs the rows whose inputs are written, and brings their results back."""
        wanted, thresholds = wanted_logits(run)
        # The graph always runs its head, and a captured one runs it on as many rows as the step has.
        head_rows = count if count <= FEW_ROWS else min(max(len(wanted), 1), MAX_LOGIT_ROWS)
        self._inputs.write_head((wanted + [0] * head_rows)[:head_rows], (thresholds + [0.0] * head_rows)[:head_rows])
        states = np.empty((count if hidden else 0, self.architecture.hidden), np.float32)
        if count <= FEW_ROWS or (count in self._captured_runs and head_rows == 1):
            self._replay(self._queue_unsampled, count, head_rows, profiled)
        else:
            self._queue_unsampled(count, head_rows, profiled)
        if hidden:
            self._gpu.download(states, self._address(HIDDEN))
        self._wait()
        rates = [reads / self._code_bytes for reads in self._reads[:count].tolist()]
        logits, head_rates = self._read_head(min(len(wanted), head_rows))
        if len(wanted) > head_rows:
            further = list(self._run_head(wanted[head_rows:], thresholds[head_rows:]))
            logits = np.concatenate([logits, *(some for some, _ in further)])
            head_rates += [rate for _, some in further for rate in some]
        return StepResult(logits, states, rates, head_rates)

    def _run_head(self, wanted: Sequence[int], thresholds: Sequence[float]) -> Iterator[tuple[Array, list[float]]]:
        """Runs the head on some of the hidden states that are on the GPU, and yields a few rows' results at a time."""
        head = self._graph.decoder.calls[-1:]
        for at in range(0, len(wanted), MAX_LOGIT_ROWS):
            rows = wanted[at : at + MAX_LOGIT_ROWS]
            self._inputs.write_head(rows, thresholds[at : at + MAX_LOGIT_ROWS])
            self._inputs.queue_upload(1)
            queue(self._gpu, self._plan.launches(self._gpu, self._base, head, self._plan.rows, len(rows)))
            self._queue_results(1, len(rows))
            self._gpu.synchronize()
            yield self._read_head(len(rows))

    def _write_adapters(self, run: Sequence[Span], rows: int) -> None:
        self._adapted = self.adapters.version if any(span.adapter for span in run) else 0
        if self._adapted:
            self.adapters.write(run, rows)

    def _wait(self) -> None:
        if self._meanwhile:
            self._meanwhile()
        self._gpu.synchronize()

    def _read_head(self, rows: int) -> tuple[Array, list[float]]:
        return self._logits[:rows].copy(), [reads / self._head_bytes for reads in self._head_reads[:rows].tolist()]

    def _draft(self, following: Sequence[int], step: DraftStep, slot: int) -> DraftResult:
        self._replay(self._queue_draft, *self._write_draft(following, step, slot))
        self._gpu.synchronize()
        return self._drafter.read(len(following), step)

    def _write_draft(self, following: Sequence[int], step: DraftStep, slot: int) -> tuple[int, int, int]:
        """Writes the draft layer's inputs, and returns the sizes of its work.

        It runs rows enough for any path of the latest step, as a sampled step must, so that both give the same bits.
        """
        count = (
            min(room_for(max(self._tree.depths) + 1), len(self._tree.tokens)) if self._tree else len(self._draftable)
        )
        padding = [0] * (count - len(following))
        sources = [*self._draftable[: len(following)], *padding]
        last = [len(following) - 1]
        self._drafter.write(draft_inputs([*following, *padding], sources, step.entry, slot, last, chain(count)))
        return count, step.passes, step.width

    def _keep_path(self, span: Span, path: Sequence[int]) -> None:
        self._paths.write(path)
        self._paths.queue_keep(len(span.tokens))

    def _encode(self, patches: Patches) -> list[Array]:
        return self._encoder.encode(patches)

    def _copy_prefix(self, source: int, target: int, length: int) -> None:
        """Copies whole tiles, since a sketch may span several keys."""
        for _, address, spec in self._state_tensors():
            _, heads, capacity, _ = spec.shape
            head_bytes = spec.nbytes // heads
            size = head_bytes // capacity * min(round_up(length, TILE), capacity)
            ends = address + source * spec.nbytes, address + target * spec.nbytes
            self._gpu.launch(copy_launch(*ends, heads, head_bytes, size))

    def _copy_recurrent(self, slot: int, source: int, target: int) -> None:
        for state, address, spec in self._state_tensors():
            if state.snapshots:
                size = spec.nbytes // (1 + state.snapshots)
                start = address + slot * spec.nbytes
                self._gpu.launch(copy_launch(start + source * size, start + target * size, 1, size, size))

    def _state_tensors(self) -> Iterator[tuple[StateLayout, int, TensorSpec]]:
        """Yields each tensor of each state, with its address and the shape of one slot."""
        for prefix, state in (self._graph.decoder.states | self._graph.drafter.states).items():
            for name, spec in state.tensors(1, self.context).items():
                yield state, self._address(f"{prefix}.{name}"), spec

    def _replay(
        self, queue_work: Callable[..., None], *sizes: int, first_run: Callable[..., None] | None = None
    ) -> None:
        """Queues some work. It is captured while the GPU is busy with its first run, which has loaded its kernels."""
        key = queue_work, self._adapted, *sizes
        if replay := self._captured.get(key):
            replay()
            return
        (first_run or queue_work)(*sizes)
        self._captured[key] = self._gpu.capture(partial(queue_work, *sizes))

    def _queue_run(self, rows: int, logit_rows: int, profiled: bool) -> None:
        self._inputs.queue_upload(rows)
        if self._adapted:
            self._queue_adapted(len(self._graph.decoder.calls), rows, logit_rows, profiled)
        else:
            self._queue_decoder(rows, logit_rows, profiled)

    def _queue_adapted(self, calls: int, rows: int, logit_rows: int, profiled: bool) -> None:
        self.adapters.queue_upload(rows)
        queue(self._gpu, self.adapters.launches(calls, rows, logit_rows, profiled))

    def _queue_decoder(self, rows: int, logit_rows: int, profiled: bool) -> None:
        queue(self._gpu, self._launches(rows, logit_rows, profiled))

    def _queue_results(self, rows: int, logit_rows: int) -> None:
        self._gpu.download(self._reads[:rows], self._address(READS))
        self._gpu.download(self._logits[:logit_rows], self._address(LOGITS))
        if self.architecture.gated_head:
            self._gpu.download(self._head_reads[:logit_rows], self._address(HEAD_READS))

    def _queue_unsampled(self, rows: int, logit_rows: int, profiled: bool) -> None:
        self._queue_run(rows, logit_rows, profiled)
        self._queue_results(rows, logit_rows)

    def _queue_sampled(self, rows: int) -> None:
        self._queue_run(rows, rows, True)
        self._gpu.launch(self._sample_launch(rows))

    def _queue_round(self, rows: int, moves: bool, *drafting: int) -> None:
        self._queue_sampled(rows)
        self._queue_after_sampling(rows, moves, *drafting)

    def _queue_round_in_parts(self, rows: int, moves: bool, *drafting: int) -> None:
        """Starts a round from the graph of its rows alone. Rounds come in too many sizes to capture at the start."""
        self._replay(self._queue_sampled, rows)
        self._queue_after_sampling(rows, moves, *drafting)

    def _queue_after_sampling(
        self, rows: int, moves: bool, draft_rows: int = 0, passes: int = 0, width: int = 0
    ) -> None:
        if passes:
            self._drafter.queue_upload()
        if moves or passes:
            self._paths.queue_find(rows, self._sampled, self._drafter.path_inputs if passes else (), draft_rows)
        if moves:
            self._paths.queue_keep(rows)
        if passes:
            self._drafter.queue_draft(draft_rows, passes, width)

    def _queue_draft(self, rows: int, passes: int, width: int) -> None:
        self._drafter.queue_upload()
        self._drafter.queue_draft(rows, passes, width)

    def _sample_launch(self, rows: int) -> Launch:
        return sample_launch(
            logits=Buffer(self._address(LOGITS), (rows, self.architecture.vocabulary)),
            sampling=Buffer(self._base + self._plan.sampling),
            reads=Buffer(self._address(READS)),
            result=Buffer(self._sampled.ctypes.data),
            hidden=Buffer(self._address(HIDDEN), (rows, self.architecture.hidden)),
            hidden_out=Buffer(self._hidden.ctypes.data),
        )

    def _make_plan(self, context: int) -> MemoryPlan:
        return MemoryPlan(self._graph, context, slots=self.slots)

    def _allocate(self) -> int:
        gpu = self._gpu
        if not gpu.integrated:
            return gpu.allocate(self.footprint.total)
        with suppress(OutOfGpuMemoryError):
            return gpu.allocate(self.footprint.total)
        if self._graph.mapping:  # checking the bundle has just filled the page cache with the weights
            self._graph.mapping.release(evict=True)
        try:
            return gpu.allocate(self.footprint.total)
        except OutOfGpuMemoryError as error:
            raise DsaEdgeError(
                f"The GPU refused {self.footprint}, though {megabytes(gpu.free_bytes())} is available. {NVMAP_ADVICE}"
            ) from error

    def _pinned_floats(self, *shape: int) -> Array:
        return self._gpu.pinned(4 * int(np.prod(shape))).view(np.float32).reshape(shape)

    def _address(self, name: str) -> int:
        return self._base + self._plan.offsets[name]


class StarvedBackend(CudaBackend):
    """The `cuda` back end with memory as the wall, as on a board, for timing a large card.

    The matrices and the state lie in pinned host memory, so their bytes cross PCIe. The rest stays on the card.
    """

    _is_starved = True

    def read_ceiling(self) -> float:
        return timing.read_ceiling(self._gpu, *self._on_host, self._sampled.ctypes.data)

    def _allocate(self) -> int:
        if self._gpu.integrated:
            raise DsaEdgeError(f"{self._gpu.name} has no memory of its own to be starved of. Drop --starved.")
        self._gpu.saturating_sms = 2  # so many have the instructions for a byte that an Orin has
        base = super()._allocate()
        offset, size = self._plan.move_to(self._plan.large, lambda size: self._gpu.pinned(size).ctypes.data - base)
        self._on_host = base + offset, size
        self.device += ", starved"
        return base
