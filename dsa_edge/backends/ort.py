"""The `onnxruntime` back end: every operator lowered to stock ones. With `exact`, it is the reference."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from onnx import TensorProto

from dsa_edge.backends.memory import DEFAULT_RESERVE, Footprint, available_host_bytes, check_fit
from dsa_edge.backends.ort_draft import OrtDraft
from dsa_edge.backends.ort_session import COVERAGE, Session, has_cuda_provider
from dsa_edge.backends.step_costs import ON_A_CPU
from dsa_edge.backends.stepping import SteppingBackend
from dsa_edge.description.architecture import Architecture, of_decoder
from dsa_edge.description.draft import of_draft
from dsa_edge.description.tensors import Array, Tensors, TensorSpecs, floats, total_bytes
from dsa_edge.description.vision import of_vision
from dsa_edge.ops.attention.lowering import lowered_caches
from dsa_edge.ops.builder import CUTOFFS, HEAD_READS, HEAD_THRESHOLD, HIDDEN, LOGITS, READS, ROPE_OFFSETS, for_context
from dsa_edge.ops.graph import Graph
from dsa_edge.ops.registry import calls
from dsa_edge.ops.sparse_attention import attention_spec
from dsa_edge.ops.step import (
    CONTROL_WIDTH,
    DraftStep,
    Guess,
    PromptRows,
    Row,
    StepInputs,
    StepResult,
    cutoffs_of,
    embeddings_of,
)
from dsa_edge.ops.vision.frame_io import PIXELS, PLACES, feature_names

_ROWS = 256  # in one run of the layers, which bounds attention's scores
_HEAD_ROWS = 32

logger = logging.getLogger(__name__)


def _caches(graph: Graph, margin: int, slots: int, context: int) -> tuple[TensorSpecs, dict[str, int]]:
    """The lowering's caches by their names in the graph, and the positions that an entry of each stands for.

    They follow the graph, since a description from an earlier release does not name its router.
    """
    specs, spans = {}, {}
    for call in (call for part in (of_decoder, of_draft) for call in calls(graph.model, part) if call.in_place):
        layout = attention_spec(call.attributes).cache
        layout = replace(layout, margin=context if of_draft(call.tensors["keys"]) else margin)
        for key, (span, width) in lowered_caches(layout).items():
            name = call.tensors[key]
            specs[name], spans[name] = floats(slots, 1 + layout.capacity(context) // span, layout.kv_heads, width), span
    return specs, spans


def _allocate(specs: TensorSpecs) -> Tensors:
    """Zeros, with every page touched. They share one block, since NumPy asks for huge pages only for a large one."""
    ends = np.cumsum([spec.nbytes for spec in specs.values()])
    parts = np.split(np.full(ends[-1], 0, np.uint8), ends[:-1])
    return {
        name: part.view(spec.dtype).reshape(spec.shape) for (name, spec), part in zip(specs.items(), parts, strict=True)
    }


def _append(ring: Array, first: int, entries: Array) -> None:
    """Only a sliding layer's cache ever wraps."""
    at = first % max(len(ring), 1)
    fitting = min(len(entries), len(ring) - at)
    ring[at : at + fitting] = entries[:fitting]
    if fitting < len(entries):
        ring[: len(entries) - fitting] = entries[fitting:]


def footprint(graph: Graph, shape: Architecture, context: int, slots: int = 1) -> Footprint:
    """An estimate, since ONNX Runtime allocates for itself. It holds the INT4 weights in two layouts."""
    copies = {"codes": 2, "levels": 2, "scales": 8 if shape.weight_format.scale_type == "int8" else 4}
    weights = sum(array.nbytes * copies.get(name.rpartition(".")[2], 1) for name, array in graph.weights.items())
    scores = 4 * 4 * shape.heads * min(_ROWS, context)  # four FP32 tensors of them are alive at once
    activations = 4 * 6 * min(_ROWS, context) * max(shape.ffn)
    if vision := shape.vision:
        activations += 4 * 6 * vision.most_patches * vision.ffn
    cache = total_bytes(_caches(graph, shape.window_margin, slots, context)[0])
    return Footprint(weights, cache, scores * context + activations)


class OrtBackend(SteppingBackend):
    name = "onnxruntime"
    prefill_rows = 64
    step_costs = ON_A_CPU

    def __init__(
        self,
        graph: Graph,
        shape: Architecture,
        context: int,
        exact: bool = False,
        reserve: int = DEFAULT_RESERVE,
        measure_coverage: bool = False,
        observe: Callable[[int, Tensors], None] | None = None,
        slots: int = 1,
    ) -> None:
        """With `measure_coverage`, `coverage` holds the share of each position's true attention that was read.

        `observe` gets each run's first position, and its projections' centred inputs by the names of their means.
        """
        super().__init__(shape, context, slots)
        self.coverage, self._observe = np.ones(context), observe
        self._step_thresholds: list[float] = []  # of the head, for each wanted row of the run that is under way
        self._head_rates = np.ones(0)  # of the latest call of `logits`
        check_fit(partial(footprint, graph, shape, slots=slots), context, available_host_bytes(), reserve)
        self.footprint = footprint(graph, shape, context, slots)
        *layers, head = calls(graph.model)
        specs, self._spans = _caches(graph, shape.window_margin, slots, context)
        self._caches = _allocate(specs)
        self._appended = {out: name for call in layers for out, name in call.in_place.items() if name in specs}
        self._draft = OrtDraft(graph, shape, self._caches, exact) if shape.draft else None
        self._taps = dict.fromkeys(self._draft.taps if self._draft else (), np.zeros(0))  # of the latest run
        real, whole = TensorProto.FLOAT, TensorProto.INT32
        self._bypasses = any(CUTOFFS in call.tensors for call in layers)
        means, biases = ([c.tensors[key] for c in layers if "saliency" in c.tensors] for key in ("mean", "bias"))
        self._observed = means if observe else []
        measure_coverage &= len(shape.windows) < shape.layers  # a model whose layers all slide has no router
        fed = ["threshold", "embeddings", *self._appended.values(), *[CUTOFFS] * self._bypasses]
        fed += [ROPE_OFFSETS] * shape.rope_axes
        wanted = [HIDDEN, READS, *self._appended, *[COVERAGE] * measure_coverage, *self._observed, *self._taps]
        self._layers = Session(
            layers,
            for_context(graph, shape, context).weights,
            {"tokens": whole, "control": whole, **dict.fromkeys(fed, real)},
            dict.fromkeys(wanted, real),
            exact,
            [*means, *biases],
        )
        self._gates_head = HEAD_THRESHOLD in head.tensors.values()
        given = {HIDDEN: real, "logit_rows": whole, HEAD_THRESHOLD: real}
        results = dict.fromkeys([LOGITS, *[HEAD_READS] * self._gates_head], real)
        self._head = Session([head], graph.weights, given, results, exact)
        if shape.vision:
            given, results = (dict.fromkeys(names, real) for names in ((PIXELS, PLACES), feature_names(shape.vision)))
            self._encoder = Session(calls(graph.model, of_vision), graph.weights, given, results, exact)
        self.device = "GPU (CUDA provider)" if self._layers.on_gpu else "CPU"
        if has_cuda_provider() and not (exact or self._layers.on_gpu):
            logger.warning("ONNX Runtime's CUDA provider did not start, so the model runs on the CPU.")

    def prefill(
        self,
        tokens: Sequence[int],
        start: int,
        slot: int = 0,
        following: int | None = None,
        images: PromptRows | None = None,
    ) -> Array:
        """A row's last bits depend on the rows that run with it, so blocks always begin at the same places."""
        size = self.prefill_rows
        self._check_prompt(tokens, start, slot, following)
        with self._rings.prefilling(slot, start // size * size, len(tokens)) as start:
            row_of = images.row if images else Row
            rows = [row_of(tokens[at], at, slot=slot) for at in range(start, len(tokens))]
            rows[-1] = rows[-1]._replace(logits=True)
            for block in (rows[at : at + size] for at in range(0, len(rows), size)):
                result, first, self._latest = self._run(block), block[0].position, range(len(block))
                if following is not None:
                    self._guess([*tokens[first + 1 : first + 1 + size], following][:size], DraftStep(first, 1), slot)
        self._latest = self._latest[-1:]
        logits: Array = result.logits[0]
        return logits

    def can_resume(self, position: int, slot: int = 0) -> bool:
        return super().can_resume(position // self.prefill_rows * self.prefill_rows, slot)

    def cache_entries(self, slot: int = 0) -> Tensors:
        return {name: self._caches[name][slot, 1:].copy() for name in self._appended.values()}

    def load_cache(self, entries: Tensors, length: int, slot: int = 0) -> None:
        """Takes the first `length` positions from the `cache_entries` of any back end that has the same context."""
        with self._rings.prefilling(slot, 0, length):
            for name in self._appended.values():
                written = entries[name][: length // self._spans[name]]
                self._caches[name][slot, 1 : 1 + len(written)] = written

    def logits(self, hidden: Array, head_threshold: float = 0.0) -> Array:
        """Every step's logits come from here, by `hidden` alone, so that a subclass may override it in that form."""
        thresholds = np.full(len(hidden), self._step_thresholds or head_threshold, np.float32)[:, None]
        logits, self._head_rates = np.empty((len(hidden), self._shape.vocabulary), np.float32), np.ones(len(hidden))
        for some in (slice(at, at + _HEAD_ROWS) for at in range(0, len(hidden), _HEAD_ROWS)):
            every_row = np.arange(len(hidden[some]), dtype=np.int32)
            outputs = self._head.run({HIDDEN: hidden[some], "logit_rows": every_row, HEAD_THRESHOLD: thresholds[some]})
            logits[some] = outputs[LOGITS]
            if self._gates_head:
                self._head_rates[some] = outputs[HEAD_READS][:, 0].astype(np.float64) / self._head_weights
        return logits

    def close(self) -> None:
        self._caches.clear()
        self._layers.close()
        self._head.close()
        if self._draft:
            self._draft.close()
        if self._shape.vision:
            self._encoder.close()

    def _encode(self, inputs: Tensors) -> list[Array]:
        return list(self._encoder.run(inputs).values())

    def _copy_prefix(self, source: int, target: int, length: int) -> None:
        for name, cache in self._caches.items():
            entries = 1 + length // self._spans[name]
            cache[target, :entries] = cache[source, :entries]

    def _guess(self, following: Sequence[int], step: DraftStep, slot: int) -> Guess:
        assert self._draft
        return self._draft.guess(self._taps, self._latest, following, step, slot)

    def _extends(self, run: Sequence[Row], row: Row) -> bool:
        return len(run) < _ROWS and row.slot == run[0].slot

    def _run(self, rows: Sequence[Row]) -> StepResult:
        (_, position, sparsity, slot, *_), (tokens, control, threshold) = rows[0], StepInputs.of(rows)
        inputs = {
            "tokens": np.array(tokens, np.int32),
            "control": np.array(control, np.int32).reshape(-1, CONTROL_WIDTH),
            "threshold": np.array(threshold, np.float32)[:, None],
            "embeddings": embeddings_of(rows, self._embedding_width),
            **(
                {ROPE_OFFSETS: np.array([row.rope_offsets for row in rows], np.float32)}
                if self._shape.rope_axes
                else {}
            ),
            **({CUTOFFS: cutoffs_of(rows, self._shape.layers)} if self._bypasses else {}),
            **(sparsity.profile.tensors if sparsity.profile else {}),
            **{name: self._caches[name][slot, : 1 + position // self._spans[name]] for name in self._appended.values()},
        }
        outputs = self._layers.run(inputs)
        self._taps = {name: outputs[name] for name in self._taps}
        if self._observe:
            self._observe(position, {name: outputs[name] for name in self._observed})
        for output, name in self._appended.items():
            _append(self._caches[name][slot, 1:], position // self._spans[name], outputs[output])
        self.coverage[position : position + len(rows)] = outputs.get(COVERAGE, 1)
        hidden, rates = outputs[HIDDEN], outputs[READS][:, 0].astype(np.float64) / self._layer_weights
        wanted = [index for index, row in enumerate(rows) if row.logits]
        logits, self._head_rates = np.empty((0, self._shape.vocabulary), np.float32), np.ones(len(wanted))
        try:
            self._step_thresholds = [rows[index].sparsity.head_threshold for index in wanted]
            logits = self.logits(hidden[wanted]) if wanted else logits
        finally:
            self._step_thresholds = []
        return StepResult(logits, hidden[[bool(row.state) for row in rows]], rates, self._head_rates)
