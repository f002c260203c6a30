"""What every back end shares: checking a step, cutting it into runs of the graph, and the usual kinds of step."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from dsa_edge.backends.rings import Rings
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.cache import TILE
from dsa_edge.description.tensors import Array, Tensors
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.launching import FEW_ROWS
from dsa_edge.ops.sample import Draw, pick
from dsa_edge.ops.step import (
    MAX_BUDGET,
    MOST_GUESSES,
    NO_SPARSITY,
    DraftStep,
    Guess,
    Row,
    SampledStep,
    Sparsity,
    StepResult,
)
from dsa_edge.ops.vision.frame_io import frame_inputs

MAX_SLOTS = 64
_MAX_ROPE_POSITION = 1 << 24  # FP32 holds every whole number up to it


class SteppingBackend(ABC):
    """A subclass runs the graph once, on rows that it has said can go together."""

    def __init__(self, shape: Architecture, context: int, slots: int) -> None:
        if not 1 <= slots <= MAX_SLOTS:
            raise DsaEdgeError(f"{slots} slots are out of range. Choose from 1 to {MAX_SLOTS}.")
        self.context, self.slots, self._shape, self._layer_weights = context, slots, shape, shape.layer_weights
        self._head_weights, self._embedding_width = shape.hidden * shape.head.outputs, shape.embedding_width
        self.state = np.zeros(shape.hidden, np.float32)
        self._rings = Rings(shape, context, slots)
        self._latest = range(0)  # the rows of the latest run that the draft layer can be given

    def step(self, rows: Sequence[Row]) -> StepResult:
        self._admit(rows)
        results = [self._run(run) for run in self._runs(rows)]
        return results[0] if len(results) == 1 else StepResult(*map(np.concatenate, zip(*results, strict=True)))

    def decode(self, token: int, position: int, sparsity: Sparsity, slot: int = 0) -> tuple[Array, float]:
        logits, states, rates, _ = self.step([Row(token, position, sparsity, slot, logits=True, state=True)])
        self.state = states[0]
        return logits[0], float(rates[0])

    def next_token(self, token: int, position: int, sparsity: Sparsity, draw: Draw, slot: int = 0) -> tuple[int, float]:
        logits, rate = self.decode(token, position, sparsity, slot)
        return pick(logits, draw), rate

    def next_tokens(self, rows: Sequence[Row], draws: Sequence[Draw], then: DraftStep | None = None) -> SampledStep:
        logits, states, rates, _ = self.step([row._replace(logits=True, state=True) for row in rows])
        return SampledStep(lambda index: pick(logits[index], draws[index]), states, rates.tolist())

    def guess(self, following: Sequence[int], step: DraftStep, slot: int = 0) -> Guess:
        self._check_draft(step, len(self._latest))
        if not 1 <= len(following) <= len(self._latest):
            raise DsaEdgeError(f"The draft layer was given {len(following)} tokens for {len(self._latest)} rows.")
        self._check([Row(token, step.entry + at, slot=slot) for at, token in enumerate(following)])
        return self._guess(following, step, slot)

    def encode(self, frame: Array) -> Array:
        if not self._shape.vision:
            raise DsaEdgeError("This model has no vision encoder. Export a vision-language model.")
        return np.concatenate(self._encode(frame_inputs(self._shape.vision, frame)), axis=1)

    def warm_up(self, rows: int) -> None:
        for count in range(2, min(rows, self.context * self.slots) + 1):
            step = [Row(0, at % self.context, slot=at // self.context) for at in range(count)]
            then = DraftStep(0, 2) if self._shape.draft and count < self.context else None
            self.next_tokens(step, [Draw()] * count, then)

    def score(self, tokens: Sequence[int], sparse_from: int, sparsity: Sparsity) -> tuple[Array, Array]:
        rows = [Row(t, at, sparsity if at >= sparse_from else NO_SPARSITY, state=True) for at, t in enumerate(tokens)]
        _, states, rates, _ = self.step(rows)
        return states, rates

    def copy_prefix(self, source: int, target: int, length: int) -> None:
        self._check([Row(0, length - 1, slot=source)])
        self._check([Row(0, length - 1, slot=target)])
        with self._rings.filling(target, like=source):
            self._copy_prefix(source, target, length)

    def can_resume(self, position: int, slot: int = 0) -> bool:
        return self._rings.can_resume(slot, position)

    @abstractmethod
    def _copy_prefix(self, source: int, target: int, length: int) -> None: ...

    @abstractmethod
    def _encode(self, inputs: Tensors) -> list[Array]: ...

    @abstractmethod
    def _guess(self, following: Sequence[int], step: DraftStep, slot: int) -> Guess: ...

    @abstractmethod
    def _run(self, rows: Sequence[Row]) -> StepResult: ...

    @abstractmethod
    def _extends(self, run: Sequence[Row], row: Row) -> bool:
        """Whether one run of the graph can take this row after those."""

    def _runs(self, rows: Sequence[Row]) -> Iterator[list[Row]]:
        """A profile replaces weights, so the rows of a run always share theirs."""
        run = [rows[0]]
        for row in rows[1:]:
            is_full = len(run) == self._rings.margin or not self._extends(run, row)
            if is_full or row.sparsity.profile is not run[0].sparsity.profile:
                yield run
                run = []
            run.append(row)
        yield run

    def _admit(self, rows: Sequence[Row]) -> None:
        """Checks a step that is about to run, and notes what it will overwrite."""
        self._check(rows)
        self._latest = range(len(rows) if len(rows) <= FEW_ROWS and rows[0].slot == rows[-1].slot else 0)
        if self._rings.margin is None:
            return
        firsts, lasts = ({row.slot: row.position for row in order} for order in (rows[::-1], rows))
        for slot, position in firsts.items():
            if not self._rings.can_resume(slot, position):
                raise DsaEdgeError(
                    f"The sliding layers of slot {slot} do not hold the keys before position {position}. A step can go "
                    f"back by {self._rings.margin:,} positions. Prefill the tokens again first."
                )
        for slot, position in firsts.items():
            self._rings.write(slot, position, lasts[slot])

    def _check_draft(self, step: DraftStep, rows: int) -> None:
        if not self._shape.draft:
            raise DsaEdgeError("This model has no draft layer. `dsa-edge tune` makes one.")
        if not (1 <= step.guesses <= MOST_GUESSES and 0 <= step.entry <= self.context + 1 - rows - step.guesses):
            raise DsaEdgeError(
                f"The draft layer cannot make {step.guesses} guesses after {rows} rows at position {step.entry}. "
                f"It makes 1 to {MOST_GUESSES}, within a context of {self.context}."
            )

    def _check_prompt(self, tokens: Sequence[int], start: int, slot: int, following: int | None = None) -> None:
        """Its extremes stand for all its rows."""
        if not 0 <= start < len(tokens):
            raise DsaEdgeError(f"Prefill from position {start} of {len(tokens)} tokens has no rows. Give at least one.")
        for token in (min(tokens[start:]), max(tokens[start:])):
            self._check([Row(token, len(tokens) - 1, slot=slot)])
        if following is not None:
            self._check_draft(DraftStep(len(tokens) - 1, 1), 1)
            self._check([Row(following, 0)])

    def _check(self, rows: Sequence[Row]) -> None:
        """A kernel trusts its inputs, so a row that is out of range would reach into other memory."""
        if not rows:
            raise DsaEdgeError("A step has no rows. Give it at least one.")
        shape, width, latest = self._shape, self._embedding_width, dict[int, int]()
        for index, (token, position, sparsity, slot, rope_position, _, _, _) in enumerate(rows):
            budget = sparsity.attention_budget
            if not 0 <= slot < self.slots:
                fault = f"slot {slot}, and the cache has slots 0 to {self.slots - 1}"
            elif not 0 <= position < self.context:
                fault = f"position {position}, and a slot has positions 0 to {self.context - 1}"
            elif latest.get(slot, position - 1) != position - 1:
                fault = f"position {position}, which does not follow position {latest[slot]} of the same slot"
            elif token.shape != (width,) if isinstance(token, np.ndarray) else not 0 <= token < shape.vocabulary:
                fault = f"neither a token from 0 to {shape.vocabulary - 1} nor an embedding of {width} values"
            elif rope_position is not None and not 0 <= rope_position <= _MAX_ROPE_POSITION:
                fault = f"the rotary position {rope_position}, which is not from 0 to {_MAX_ROPE_POSITION:,}"
            elif budget and not TILE <= budget <= MAX_BUDGET:
                fault = f"the budget {budget}, which is not from {TILE} to {MAX_BUDGET:,}"
            elif sparsity.cutoffs and len(sparsity.cutoffs) != shape.layers:
                fault = f"{len(sparsity.cutoffs)} cutoffs, and the model has {shape.layers} layers"
            else:
                latest[slot] = position
                continue
            raise DsaEdgeError(f"Row {index} of the step has {fault}.")
