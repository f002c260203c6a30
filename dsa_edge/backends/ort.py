"""The `onnxruntime` back end: every operator lowered to stock ones. With `exact`, it is the reference."""

import heapq
import logging
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from dsa_edge.backends.backend import Backend
from dsa_edge.backends.memory import DEFAULT_RESERVE, Footprint, available_host_bytes, check_fit
from dsa_edge.backends.ort_adapters import OrtAdapters
from dsa_edge.backends.ort_session import ATTENTION_READS, Session, has_cuda_provider
from dsa_edge.backends.step_costs import ON_A_CPU
from dsa_edge.description.blocks.attention import Attention
from dsa_edge.description.cache import POOL
from dsa_edge.description.tensors import Array, Tensors, TensorSpecs, floats, total_bytes
from dsa_edge.description.weights import GROUP
from dsa_edge.ops.attention_lowering import pooled_sketches
from dsa_edge.ops.builder import HEAD_READS, HEAD_THRESHOLD, HIDDEN, LOGITS, READS, Subgraph
from dsa_edge.ops.frames import Patches
from dsa_edge.ops.graph import Graph
from dsa_edge.ops.low_rank import tensor_of, with_adapters
from dsa_edge.ops.mapping import in_memory
from dsa_edge.ops.operators import draft as draft_io
from dsa_edge.ops.sample import Sampling
from dsa_edge.ops.step import (
    DRAFT_RANKS,
    POSITION,
    ROW_INPUTS,
    DraftResult,
    DraftStep,
    Span,
    StepResult,
    row_values,
    wanted_logits,
)
from dsa_edge.ops.tree import NO_PARENT

_ROWS = 256  # in one run of the layers, which bounds attention's scores
_HEAD_ROWS = 32

logger = logging.getLogger(__name__)


class _Store(NamedTuple):
    """One tensor of a state, as the lowering keeps it. A run takes its past, and gives only the new entries."""

    array: Array  # [slots, the live copy and any snapshots, a spare entry of zeros and the others, heads, width]
    span: int  # the positions that one entry stands for

    def past(self, slot: int, position: int) -> Array:
        return self.array[slot, 0, : 1 + position // self.span]

    def append(self, slot: int, position: int, entries: Array) -> None:
        ring = self.array[slot, 0, 1:]
        skipped = max(len(entries) - len(ring), 0)  # a run may be longer than a recurrent state
        entries = entries[skipped:]
        at = (position // self.span + skipped) % max(len(ring), 1)
        fitting = min(len(entries), len(ring) - at)
        ring[at : at + fitting] = entries[:fitting]
        if fitting < len(entries):
            ring[: len(entries) - fitting] = entries[fitting:]


def _state_specs(graph: Graph, slots: int, context: int) -> tuple[TensorSpecs, dict[str, int]]:
    """Returns the shape of each store and its span, by its name in the graph."""
    specs = {}
    spans = {}
    for prefix, state in (graph.decoder.states | graph.drafter.states).items():
        for name, (heads, width, span, capacity) in state.entries().items():
            entries = 1 + (capacity or state.capacity(context)) // span
            specs[f"{prefix}.{name}"] = floats(slots, 1 + state.snapshots, entries, heads, width)
            spans[f"{prefix}.{name}"] = span
    return specs, spans


def _allocate(specs: TensorSpecs, spans: dict[str, int]) -> dict[str, _Store]:
    """Returns zeros, with every page touched. They share one block, since only a large one gets huge pages."""
    ends = np.cumsum([spec.nbytes for spec in specs.values()])
    parts = np.split(np.full(ends[-1], 0, np.uint8), ends[:-1])
    pairs = zip(specs.items(), parts, strict=True)
    return {name: _Store(part.view(spec.dtype).reshape(spec.shape), spans[name]) for (name, spec), part in pairs}


def footprint(graph: Graph, context: int, slots: int = 1) -> Footprint:
    """Estimates the memory, since ONNX Runtime allocates for itself. It holds the codes in two layouts.

    Each plane of a graded matrix takes as much there as a whole INT4 matrix does.
    """
    architecture = graph.architecture
    weights = 0
    for spec in architecture.loaded_tensors().values():
        widened = 8 if spec.dtype == "int32" else 4
        weights += spec.nbytes * {"codes": 2, "levels": 2, "scales": widened}.get(spec.role, 1)
    for projection in architecture.projections.values():
        further_groups = (sum(projection.plane_sizes) - projection.inputs) // GROUP
        each = 2 * projection.code_bytes // projection.chosen + 8 * further_groups * projection.outputs
        weights += max(projection.experts, 1) * each if further_groups else 0
    rows = min(_ROWS, context)
    heads = max((block.heads for block in architecture.blocks_of(Attention)), default=0)
    workspace = 4 * 4 * heads * rows * context  # four FP32 tensors of scores are alive at once
    workspace += (
        4 * 3 * rows * max(projection.chosen * projection.outputs for projection in architecture.projections.values())
    )
    if vision := architecture.vision:
        workspace += 4 * 6 * vision.most_patches * vision.ffn
    return Footprint(weights, total_bytes(_state_specs(graph, slots, context)[0]), workspace)


class OrtBackend(Backend):
    name = "onnxruntime"
    step_costs = ON_A_CPU
    adapters: OrtAdapters
    prefill_rows = 64
    alignment = 64  # a row's last bits depend on the rows that run with it
    _run_rows = _ROWS
    _mixes_slots = False
    _layers: Session

    def __init__(
        self,
        graph: Graph,
        context: int,
        exact: bool = False,
        reserve: int = DEFAULT_RESERVE,
        measure_coverage: bool = False,
        observe: Callable[[int, Tensors], None] | None = None,
        slots: int = 1,
    ) -> None:
        """With `measure_coverage`, `coverage` holds the share of each position's true attention that was read, and
        `keys_read` the mean keys of a routed layer's head.

        `observe` gets each run's first position, and its projections' centred inputs by the names of their means.
        """
        super().__init__(graph, context, slots)
        check_fit(partial(footprint, graph, slots=slots), context, available_host_bytes(), reserve)
        self.footprint = footprint(graph, context, slots)
        self.coverage = np.ones(context)
        self.keys_read = np.arange(1.0, context + 1)
        self._graph = graph
        self._observe = observe
        self._stores = _allocate(*_state_specs(graph, slots, context))
        self._appended = self._outputs_to_stores(graph.decoder)
        self._draft_appended = self._outputs_to_stores(graph.drafter)
        self._row_inputs = [name for name in ROW_INPUTS if name in graph.decoder.inputs]
        self._taps = [name for name in graph.drafter.inputs if name in graph.decoder.outputs]
        self._latest: Tensors = {}  # their values in the latest run
        self._previous = np.zeros((draft_io.MAX_NODES, self.architecture.draft_width), np.float32)
        self._pooled = [
            (
                t["keys"],
                t["sketches"],
                in_memory(graph.weights[t["router_key"]]),
                in_memory(graph.weights[t["router_bias"]]),
            )
            for t in (call.tensors for call in graph.decoder.calls)
            if "sketches_out" in t and self._stores[t["sketches"]].span == POOL
        ]

        *layers, head = graph.decoder.calls
        weights = graph.for_context(context).weights
        profiled = () if self.architecture.has_experts else self.architecture.projections
        means = [f"{name}.mean" for name in profiled]
        biases = [f"{name}.bias" for name in profiled]
        self._observed = means if observe else []
        wanted = [HIDDEN, READS, *self._appended, *self._observed, *self._taps]
        if measure_coverage:
            wanted.append(ATTENTION_READS)

        def start_layers(adapted: Collection[str]) -> None:
            factors = [tensor_of(name, key) for name in adapted for key in ("down", "up")]
            inputs = [*self._row_inputs, *self._appended.values(), *factors]
            calls = list(with_adapters(layers, adapted))
            self._layers = Session(calls, weights, inputs, wanted, exact, [*means, *biases])

        def restart_layers(adapted: Collection[str]) -> None:
            if graph.mapping:
                graph.mapping.read_span(0, 0)  # which raises if the weights can no longer be read
            self._layers.close()  # first, or the weights would be in memory twice
            start_layers(adapted)

        start_layers(())
        self.adapters = OrtAdapters(graph.decoder, reserve, restart_layers)
        given = [name for name in head.inputs if name not in weights]
        self._head = Session([head], weights, given, head.outputs, exact)
        self._drafter = self._start(graph.drafter, weights, exact)
        self._encoder = self._start(graph.encoder, weights, exact)
        self.device = "GPU (CUDA provider)" if self._layers.on_gpu else "CPU"
        if has_cuda_provider() and not (exact or self._layers.on_gpu):
            logger.warning("ONNX Runtime's CUDA provider did not start, so the model runs on the CPU.")

    def logits(self, hidden: Array, head_threshold: float = 0.0) -> Array:
        return self._run_head(hidden, [head_threshold] * len(hidden))[0]

    def state_entries(self, slot: int = 0) -> Tensors:
        return {name: self._stores[name].array[slot, 0, 1:].copy() for name in self._appended.values()}

    def load_state(self, entries: Tensors, length: int, slot: int = 0) -> None:
        """Fills a slot from the `state_entries` of any back end that has the same context and has run `length` rows."""
        ledger = self._ledgers[slot]
        ledger.clear()
        ledger.write(length)
        for name in self._appended.values():
            store = self._stores[name]
            store.append(slot, 0, entries[name][: length // store.span])
        ledger.commit(length)

    def close(self) -> None:
        self._stores.clear()
        self.adapters.close()
        for session in filter(None, (self._layers, self._head, self._drafter, self._encoder)):
            session.close()

    def _outputs_to_stores(self, part: Subgraph) -> dict[str, str]:
        return {output: name for output, name in part.in_place.items() if name in self._stores}

    def _start(self, part: Subgraph, weights: Tensors, exact: bool) -> Session | None:
        if not part.calls:
            return None
        unkept = {name for pair in part.in_place.items() for name in pair if pair[1] not in self._stores}
        inputs, outputs = ([name for name in side if name not in unkept] for side in (part.inputs, part.outputs))
        return Session(part.calls, weights, inputs, outputs, exact)

    def _run(
        self, run: Sequence[Span], sampling: Sequence[Sampling], draft: DraftStep | None, hidden: bool
    ) -> StepResult:
        """Runs the layers and then the head. It leaves sampling and drafting to its caller, who may need few rows'."""
        _, position, sparsity, slot, *_ = run[0]
        inputs = {name: row_values(name, run, self._graph) for name in self._row_inputs}
        inputs |= {name: self._stores[name].past(slot, position) for name in self._appended.values()}
        inputs |= self.adapters.inputs(run[0].adapter)
        outputs = self._layers.run(inputs | (sparsity.profile.tensors if sparsity.profile else {}))
        for output, name in self._appended.items():
            self._stores[name].append(slot, position, outputs[output])
        self._latest = {name: outputs[name] for name in self._taps}
        if self._observe:
            self._observe(position, {name: outputs[name] for name in self._observed})
        states = outputs[HIDDEN]
        if ATTENTION_READS in outputs:
            rows = slice(position, position + len(states))
            self.coverage[rows], self.keys_read[rows] = outputs[ATTENTION_READS][:, 0]
        wanted, thresholds = wanted_logits(run)
        logits, head_rates = self._run_head(states[wanted], thresholds)
        rates = [reads / self._code_bytes for reads in outputs[READS][:, 0].tolist()]
        return StepResult(logits, states if hidden else states[:0], rates, head_rates)

    def _run_prompt(self, span: Span) -> StepResult:
        result = self._run([span], (), None, False)
        rows = range(len(span.tokens))
        if span.next_token is not None:
            following = [*span.tokens[1:], span.next_token]
            sources = draft_io.prompt_sources(self.architecture, rows)
            self._run_drafter(draft_io.draft_inputs(following, sources, span.position, span.slot, [0]), span.slot)
        self._draftable = rows[-1:]
        return result

    def _run_head(self, hidden: Array, thresholds: Sequence[float]) -> tuple[Array, list[float]]:
        logits = np.empty((len(hidden), self.architecture.vocabulary), np.float32)
        reads = np.full(len(hidden), self._head_bytes, np.float64)
        for at in range(0, len(hidden), _HEAD_ROWS):
            some = slice(at, at + _HEAD_ROWS)
            inputs = {HIDDEN: hidden[some], "logit_rows": np.arange(len(hidden[some]), dtype=np.int32)}
            if self.architecture.gated_head:
                inputs[HEAD_THRESHOLD] = np.array(thresholds[some], np.float32)[:, None]
            outputs = self._head.run(inputs)
            logits[some] = outputs[LOGITS]
            if self.architecture.gated_head:
                reads[some] = outputs[HEAD_READS][:, 0]
        return logits, (reads / self._head_bytes).tolist()

    def _draft(self, following: Sequence[int], step: DraftStep, slot: int) -> DraftResult:
        """Grows the tree as grow_tree in draft.cu does."""
        rows = len(following)
        inputs = draft_io.draft_inputs(following, self._draftable[:rows], step.entry, slot, [rows - 1])
        result = DraftResult(rows, [], [], [])
        parents = [NO_PARENT]
        node_chances = [1.0]
        waiting = dict[int, float]()  # each proposal that may yet be run, with its chance along the whole path
        while True:
            outputs = self._run_drafter(inputs, slot)
            first = len(result.tokens)
            self._previous[first // DRAFT_RANKS : len(parents)] = outputs[draft_io.DRAFT_HIDDEN][inputs[draft_io.LAST]]
            result.tokens.extend(outputs[draft_io.DRAFT_BEST].ravel().tolist())
            result.probabilities.extend(np.nan_to_num(outputs[draft_io.DRAFT_PROBABILITIES]).ravel().tolist())
            if len(parents) == step.nodes:
                return result
            for at in range(first, len(result.tokens), 1 if step.width > 1 else DRAFT_RANKS):
                waiting[at] = node_chances[at // DRAFT_RANKS] * result.probabilities[at]
            chosen = heapq.nlargest(step.width, waiting, key=waiting.__getitem__)
            result.ran.extend(chosen)
            node_chances += map(waiting.pop, chosen)
            parents += [at // DRAFT_RANKS for at in chosen]
            tokens = [result.tokens[at] for at in chosen]
            sources = [-1 - parent for parent in parents[-step.width :]]
            root = step.entry + rows - 1
            inputs = draft_io.draft_inputs(tokens, sources, root, slot, range(step.width), tuple(parents))

    def _run_drafter(self, inputs: Tensors, slot: int) -> Tensors:
        """Shows the lowering only the window, as though the cache began there. RoPE keeps the true positions."""
        assert self._drafter and self.architecture.draft
        entry = int(inputs[draft_io.CONTROL][0, POSITION])
        behind_root = max(int(inputs[draft_io.ANCESTRY][0, 0]).bit_length() - 1, 0)
        oldest = max(entry - behind_root - self.architecture.draft.window, 0)
        inputs[draft_io.CONTROL][:, POSITION] -= oldest
        pasts = {name: self._stores[name].past(slot, entry)[oldest:] for name in self._draft_appended.values()}
        outputs = self._drafter.run(inputs | self._latest | pasts | {draft_io.PREVIOUS: self._previous})
        for output, name in self._draft_appended.items():
            self._stores[name].append(slot, entry, outputs[output])
        return outputs

    def _keep_path(self, span: Span, path: Sequence[int]) -> None:
        for name in self._appended.values():
            if self._stores[name].span == 1:
                ring = self._stores[name].array[span.slot, 0, 1:]
                self._stores[name].append(span.slot, span.position, ring[(span.position + np.array(path)) % len(ring)])
        for keys, sketches, *router in self._pooled:
            start = span.position // POOL * POOL
            cached = self._stores[keys].past(span.slot, span.position + len(path))[1 + start :]
            self._stores[sketches].append(span.slot, start, pooled_sketches(cached, *router))

    def _encode(self, patches: Patches) -> list[Array]:
        assert self._encoder and self.architecture.vision
        return list(self._encoder.run(patches.as_inputs(self.architecture.vision)).values())

    def _copy_prefix(self, source: int, target: int, length: int) -> None:
        for array, span in self._stores.values():
            entries = 1 + length // span
            array[target, :, :entries] = array[source, :, :entries]

    def _copy_recurrent(self, slot: int, source: int, target: int) -> None:
        for array, _ in self._stores.values():
            if array.shape[1] > 1:
                array[slot, target] = array[slot, source]
