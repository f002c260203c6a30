"""What a back end does, and what all share: checking a step, cutting it into runs, and the slots' books."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from dsa_edge.backends.adapter_pool import AdapterPool
from dsa_edge.backends.ledger import Ledger
from dsa_edge.backends.memory import Footprint
from dsa_edge.backends.step_costs import StepCosts
from dsa_edge.description.cache import DENSE_PROMPT, PROMPT_TILE, TILE
from dsa_edge.description.state import FEW_ROWS
from dsa_edge.description.tensors import Array, Tensors, round_up
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.frames import Patches, cut_patches
from dsa_edge.ops.graph import Graph
from dsa_edge.ops.sample import Sampling
from dsa_edge.ops.step import (
    MAX_BUDGET,
    MAX_DRAFT_PASSES,
    MAX_DRAFT_WIDTH,
    DraftResult,
    DraftStep,
    Span,
    StepResult,
    last_cut,
    next_cut,
)
from dsa_edge.ops.tree import chain, has_branches, is_path, is_tree

MAX_SLOTS = 64
_MAX_ROPE_POSITION = 1 << 24  # FP32 holds every whole number up to it


class Backend(ABC):
    """A model and its state, which has `slots` sequences of up to `context` positions each.

    `step` is the one way to run rows, `commit` keeps them, and `resume_point` says how far a slot can go back.
    A subclass runs the graph once, on rows that can go together.
    """

    name: str
    device: str
    footprint: Footprint
    step_costs: StepCosts
    adapters: AdapterPool
    prefill_rows: int  # in one run of a prompt
    alignment = 1  # a prompt's rows have the same bits however it is cut, if it is cut at multiples of this
    _run_rows: int  # the most in one run of the graph
    _mixes_slots: bool  # whether a run may have rows of several slots, or of several adapters

    def __init__(self, graph: Graph, context: int, slots: int) -> None:
        if not 1 <= slots <= MAX_SLOTS:
            raise DsaEdgeError(f"{slots} slots are out of range. Choose from 1 to {MAX_SLOTS}.")
        self.architecture = architecture = graph.architecture
        self.context = context
        self.slots = slots
        self._code_bytes = architecture.code_bytes
        self._head_bytes = architecture.head.code_bytes
        self._ledgers = [Ledger(graph.decoder.states.values(), context) for _ in range(slots)]
        self._ring_margin = self._ledgers[0].rings.margin  # a run writes all its keys first, so it is no longer
        self._image_rows = min(architecture.bidirectional_rows, self._ring_margin)
        self._takes_branches = architecture.takes_branches
        self._draftable: Sequence[int] = ()  # the rows of the latest run that the draft layer can be given
        self._tree: Span | None = None  # the latest step, if it was one
        self._moved: list[int] = []  # the path through it whose state has been moved into place, if any has
        self._meanwhile: Callable[[], None] | None = None

    def step(
        self,
        batch: Sequence[Span],
        sampling: Sequence[Sampling] = (),
        draft: DraftStep | None = None,
        *,
        hidden: bool = False,
        prefill: bool = False,
        meanwhile: Callable[[], None] | None = None,
    ) -> StepResult:
        """Runs some rows. What they write is tentative until `commit`. The result holds until the next step.

        A slot's rows follow what it has committed, or begin earlier, wherever its states can go back to.

        A tree has the step to itself. The spans' adapters are loaded, and must all fit into the pool at once.

        With `sampling` for every row, the back end may sample their tokens itself. It then follows those tokens down
        from the first row, and goes on to `draft` from that path. Only a start of that path can be committed.
        With `hidden`, the rows' final hidden states come back.
        With `prefill`, the batch is one span of a prompt. Its rows get the same bits wherever it begins.
        A back end that waits for a GPU calls `meanwhile` first, once the rows are queued.
        """
        self._meanwhile = meanwhile
        rows = self._check(batch, prefill)
        if draft:
            self._check_draft(draft, rows)
        if adapters := [span.adapter for span in batch if span.adapter]:
            self.adapters.hold(adapters)
        if self._tree and has_branches(self._tree.parents):
            self._ledgers[self._tree.slot].commit(0)  # if none was committed, no path through it can be any more
        self._tree = batch[0] if batch[0].parents else None
        self._moved = []
        if prefill:
            return self._prefill(*batch)
        for span in batch:
            ledger = self._ledgers[span.slot]
            if ledger.tentative or span.position != ledger.length:
                self._go_back(batch)
                break
        for span in batch:
            self._ledgers[span.slot].write(len(span.tokens))
        runs = [batch] if rows == 1 else list(self._runs(batch))
        if len(runs) > 1:
            self._draftable = range(0)
            return _joined([self._run(run, (), None, hidden) for run in runs])
        self._draftable = range(rows if rows <= FEW_ROWS and batch[0].slot == batch[-1].slot else 0)
        if self._tree and has_branches(self._tree.parents):
            self._draftable = range(1)  # until a path is committed
        return self._run(batch, sampling, draft, hidden)

    def commit(self, slot: int, path: Sequence[int]) -> None:
        """Keeps some of the rows that the latest step gave a slot, and forgets the others.

        They lead down from the first row, so they are the first few unless the step was a tree. Every state can forget
        up to FEW_ROWS.
        """
        ledger = self._ledgers[slot]
        tree = self._tree if self._tree and self._tree.slot == slot and ledger.tentative else None
        rows = list(path)
        in_place = rows == list(range(len(rows)))
        if tree and self._moved and rows != self._moved[: len(rows)]:
            raise DsaEdgeError(f"Slot {slot} cannot keep the rows {rows}, since it has sampled the path {self._moved}.")
        if not (is_path(tree.parents, rows) if tree else in_place):
            raise DsaEdgeError(f"Slot {slot} cannot keep the rows {rows}, which are no path through its latest step.")
        if not ledger.commit(len(rows)):
            raise DsaEdgeError(
                f"Slot {slot} cannot keep just {len(rows)} of the {ledger.tentative} rows of its latest step."
            )
        if tree:
            self._draftable = rows
            if not (in_place or self._moved):
                self._keep_path(tree, rows)

    def run_end(self, position: int, routed: bool = False) -> int:
        """Returns where a prefill from `position` is next cut, so that a caller loses nothing by stopping there."""
        rows = max(self.prefill_rows // PROMPT_TILE, 1) * PROMPT_TILE if routed else self.prefill_rows
        return round_up(position + 1, rows)

    def resume_point(self, slot: int, length: int) -> int:
        """Returns the longest start of a slot, up to `length`, from which a prefill can go on with the same bits."""
        ledger = self._ledgers[slot]
        point = ledger.resume_point(length)
        while (cut := last_cut(point, self.alignment, ledger.images)) < point:
            point = ledger.resume_point(cut)
        return point

    def copy_prefix(self, source: int, target: int, length: int) -> None:
        """Gives one slot the first positions of another, up to a resume point of that one."""
        self._check([Span([0], length - 1, slot=source)])
        self._check([Span([0], length - 1, slot=target)])
        self._check_resumable(source, length)
        if source == target:
            return
        self._ledgers[target].clear()  # which stays true if the copy is interrupted
        self._copy_prefix(source, target, length)
        self._ledgers[target].copy_from(self._ledgers[source], length)

    def draft(self, following: Sequence[int], step: DraftStep, slot: int = 0) -> DraftResult:
        """Gives the draft layer the first rows of the latest step, each with the token that followed it.

        That step had a few rows of one slot. Of a tree, it takes those that were committed.
        After a prefill, its last row stands for one.
        """
        self._check_draft(step, len(self._tree.tokens if self._tree else self._draftable))
        if not 1 <= len(following) <= len(self._draftable):
            raise DsaEdgeError(f"The draft layer was given {len(following)} tokens for {len(self._draftable)} rows.")
        self._check([Span(following, step.entry, slot=slot)])
        return self._draft(following, step, slot)

    def encode(self, frame: Array) -> Array:
        """Runs the vision encoder on uint8 [height, width, 3], and returns an embedding for each token."""
        if not self.architecture.vision:
            raise DsaEdgeError("This model has no vision encoder. Export a vision-language model.")
        return np.concatenate(self._encode(cut_patches(self.architecture.vision, frame)), axis=1)

    def warm_up(self, parallel: int, drafts: bool) -> None:
        """Makes batches of so many rows, and any step with `drafts`, nearly as quick the first time as later.

        It empties the slots.
        """
        for count in range(2, min(parallel, self.slots) + 1):
            self.step([Span([0], 0, slot=slot, logits=[0]) for slot in range(count)], [Sampling()] * count)
        most = min(1 + len(self.step_costs.verify), self.context - MAX_DRAFT_WIDTH) if drafts else 0
        for count in range(2, most + 1):
            # The draft layer takes as many rows as a tree is deep, so each is a chain with at most one more branch.
            draft = DraftStep(0, 2, MAX_DRAFT_WIDTH if count % 2 else 1) if self.architecture.draft else None
            parents = (*chain(count - 1), 0) if draft and self._takes_branches else chain(count)
            self.step([Span([0] * count, 0, logits=range(count), parents=parents)], [Sampling()] * count, draft)

    @abstractmethod
    def logits(self, hidden: Array, head_threshold: float = 0.0) -> Array:
        """Runs the head alone, on [rows, hidden] final hidden states."""

    @abstractmethod
    def state_entries(self, slot: int = 0) -> Tensors:
        """Returns a copy of a slot's state as the lowering keeps it, with each tensor under its name in the graph."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _run(
        self, run: Sequence[Span], sampling: Sequence[Sampling], draft: DraftStep | None, hidden: bool
    ) -> StepResult: ...

    @abstractmethod
    def _run_prompt(self, span: Span) -> StepResult:
        """Runs a chunk of a prompt, gives it to the draft layer if asked, and sets `_draftable`.

        The chunk has up to `prefill_rows`, or is one bidirectional image.
        """

    @abstractmethod
    def _draft(self, following: Sequence[int], step: DraftStep, slot: int) -> DraftResult: ...

    @abstractmethod
    def _keep_path(self, span: Span, path: Sequence[int]) -> None:
        """Moves the state of a path through the latest step's tree into consecutive positions."""

    @abstractmethod
    def _encode(self, patches: Patches) -> list[Array]: ...

    @abstractmethod
    def _copy_prefix(self, source: int, target: int, length: int) -> None: ...

    @abstractmethod
    def _copy_recurrent(self, slot: int, source: int, target: int) -> None:
        """Copies a slot's recurrent states between two places, of which 0 is the live one and the others snapshots."""

    def _prefill(self, span: Span) -> StepResult:
        if span.parents:
            raise DsaEdgeError("A prompt cannot be a tree. Leave out its parents.")
        if span.next_token is not None:
            self._check_draft(DraftStep(span.positions[-1], 1), 1)
            self._check([Span([span.next_token], 0)])
        self._go_back([span])
        ledger = self._ledgers[span.slot]
        results = []
        done = 0
        while done < len(span.tokens):
            start = span.position + done
            stop = next_cut(start, self.run_end(start, bool(span.prefill_coverage)), span.bidirectional)
            part = span.part(done, stop - span.position)
            ledger.write(len(part.tokens), part.bidirectional)
            results.append(self._run_prompt(part))
            done += len(part.tokens)
            if (span.position + done) % self.alignment == 0 and (place := ledger.take_snapshot()):
                self._copy_recurrent(span.slot, 0, place)
        return _joined(results)

    def _go_back(self, batch: Sequence[Span]) -> None:
        """Cuts each slot to where its rows begin. If any slot cannot go there, none is changed."""
        starts = {span.slot: span.position for span in reversed(batch)}
        for slot, position in starts.items():
            self._check_resumable(slot, position)
        for slot, position in starts.items():
            if place := self._ledgers[slot].go_back(position):
                self._copy_recurrent(slot, place, 0)

    def _runs(self, batch: Sequence[Span]) -> Iterator[list[Span]]:
        """Cuts a step into runs of the graph. A profile replaces weights, so the rows of a run always share theirs.

        Rows that share a choice have a run to themselves.
        """
        most = min(self._run_rows, self._ring_margin)
        run = list[Span]()
        room = most
        for span in batch:
            while True:
                if run and not (room and self._go_together(run[0], span)):
                    yield run
                    run = []
                    room = most
                if len(span.tokens) <= room:
                    break
                run.append(span.part(0, room))
                span = span.part(room, len(span.tokens))
                room = 0
            run.append(span)
            room -= len(span.tokens)
        yield run

    def _go_together(self, first: Span, other: Span) -> bool:
        if first.sparsity.chances or other.sparsity.chances:
            return False
        is_alike = other.slot == first.slot and other.adapter is first.adapter
        return other.sparsity.profile is first.sparsity.profile and (self._mixes_slots or is_alike)

    def _check_resumable(self, slot: int, position: int) -> None:
        point = self._ledgers[slot].resume_point(position)
        if point != position:
            raise DsaEdgeError(
                f"Slot {slot} does not hold the state before position {position}. "
                f"The longest start that it can give back has {point} positions, so prefill from there."
            )

    def _check_draft(self, step: DraftStep, rows: int) -> None:
        if not self.architecture.draft:
            raise DsaEdgeError("This model has no draft layer. `dsa-edge tune` makes one.")
        if not (1 <= step.passes <= MAX_DRAFT_PASSES and 1 <= step.width <= MAX_DRAFT_WIDTH):
            raise DsaEdgeError(
                f"The draft layer cannot take {step.passes} passes of {step.width} rows. "
                f"It takes 1 to {MAX_DRAFT_PASSES}, of 1 to {MAX_DRAFT_WIDTH} rows."
            )
        if not 0 <= step.entry <= self.context + 1 - rows - step.nodes:
            raise DsaEdgeError(
                f"The draft layer cannot grow a tree of {step.nodes} nodes after {rows} rows at position {step.entry}, "
                f"within a context of {self.context}."
            )

    def _check(self, batch: Sequence[Span], prefill: bool = False) -> int:
        """Counts a step's rows. A kernel trusts its inputs, so a row that is out of range would reach other memory."""
        rows = 0
        ends = dict[int, int]()
        for index, span in enumerate(batch):
            if fault := self._fault(span, ends.get(span.slot, span.position)):
                raise DsaEdgeError(f"Span {index} of the step has {fault}.")
            if span.prefill_coverage and not (prefill and self._is_whole_tiles(span)):
                raise DsaEdgeError(
                    f"Span {index} of the step is routed as a prompt. That takes a prefill of whole tiles of "
                    f"{PROMPT_TILE} rows, from position {DENSE_PROMPT:,} on, which want no logits."
                )
            if span.images and span.bidirectional and not (prefill and self._is_whole_images(span)):
                raise DsaEdgeError(
                    f"Span {index} of the step has rows of a bidirectional image. That takes a prefill of the whole "
                    f"image, with every key read and at most {self._image_rows} rows in the image."
                )
            if span.parents and len(batch) > 1:
                raise DsaEdgeError(f"Span {index} of the step is a tree, which must have the step to itself.")
            ends[span.slot] = span.position + len(span.tokens)
            rows += len(span.tokens)
        if not rows:
            raise DsaEdgeError("A step has no rows. Give it at least one.")
        return rows

    def _is_whole_tiles(self, span: Span) -> bool:
        is_aligned = span.position % PROMPT_TILE == len(span.tokens) % PROMPT_TILE == 0
        return is_aligned and span.position >= DENSE_PROMPT and not span.logits and self._ring_margin >= PROMPT_TILE

    def _is_whole_images(self, span: Span) -> bool:
        images = span.bidirectional
        is_whole = span.position <= images[0].start and images[-1].stop <= span.positions.stop
        is_routed = span.sparsity.attention_budget or span.prefill_coverage
        return is_whole and not is_routed and max(map(len, images)) <= self._image_rows

    def _fault(self, span: Span, expected: int) -> str | None:
        tokens, position, sparsity, slot, logits, rope_shift, images, _, parents, _, prefill_coverage = span
        architecture = self.architecture
        end = position + len(tokens)
        if not tokens:
            return "no rows"
        if not 0 <= slot < self.slots:
            return f"slot {slot}, and the cache has slots 0 to {self.slots - 1}"
        if position < 0 or end > self.context:
            return f"position {min(position, 0) or end - 1}, and a slot has positions 0 to {self.context - 1}"
        if position != expected:
            return f"position {position}, which does not follow position {expected - 1} of the same slot"
        if min(tokens) < 0 or max(tokens) >= architecture.vocabulary:
            return f"a token that is not from 0 to {architecture.vocabulary - 1}"
        if logits and (logits[0] < 0 or logits[-1] >= len(tokens)):
            return "logits wanted of a row that it lacks"
        if sparsity.attention_budget and not TILE <= sparsity.attention_budget <= MAX_BUDGET:
            return f"the budget {sparsity.attention_budget}, which is not from {TILE} to {MAX_BUDGET:,}"
        if not (0 <= sparsity.attention_coverage < 1 and 0 <= sparsity.long_coverage < 1 and 0 <= prefill_coverage < 1):
            return "a coverage that is not from 0 to under 1"
        if sparsity.cutoffs and len(sparsity.cutoffs) != architecture.layers:
            return f"{len(sparsity.cutoffs)} cutoffs, and the model has {architecture.layers} layers"
        if sparsity.chances and not (len(sparsity.chances) == len(tokens) <= FEW_ROWS and min(sparsity.chances) > 0):
            return f"chances, and rows that share a choice are at most {FEW_ROWS}, each with a chance above 0"
        if parents and not (len(parents) == len(tokens) <= FEW_ROWS and is_tree(parents) and not images):
            return f"parents, and a tree has at most {FEW_ROWS} rows of text, each after its parent"
        if parents and not self._takes_branches and has_branches(parents):
            return "branches, and a model with recurrent state can only verify a chain"
        if not (images or rope_shift):
            return None
        width = architecture.embedding_width
        for at in span.positions:
            rope_position = images.rope[at][0] if images else at + rope_shift
            if not 0 <= rope_position <= _MAX_ROPE_POSITION:
                return f"the rotary position {rope_position}, which is not from 0 to {_MAX_ROPE_POSITION:,}"
            if images and at in images.embeddings and images.embeddings[at].shape != (width,):
                return f"an embedding that does not have {width} values"
        return None


def _joined(results: Sequence[StepResult]) -> StepResult:
    return StepResult(
        np.concatenate([result.logits for result in results]),
        np.concatenate([result.hidden for result in results]),
        list(itertools.chain.from_iterable(result.rates for result in results)),
        list(itertools.chain.from_iterable(result.head_rates for result in results)),
    )
