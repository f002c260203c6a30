"""What a step takes and gives. It means the same on every back end.

Prefill, decode, verifying a draft and a batch are all steps. A step is a list of spans, each of which is consecutive
rows of one slot. A row sees the positions of its slot up to its own, or in a tree only its ancestors' among the
span's. A row of a bidirectional image also sees the rest of that image. No other row changes its result beyond
rounding, unless its span has chances or is a routed tree or prompt.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from dsa_edge.description.architecture import Architecture
from dsa_edge.description.blocks.layer_embedding import LAYER_TABLE
from dsa_edge.description.cache import DENSE_PROMPT, PROMPT_TILE, TILE, skipped_tiles
from dsa_edge.description.state import FEW_ROWS
from dsa_edge.description.tensors import Array, Tensors, TensorSpec, floats, ints, round_up
from dsa_edge.description.weights import unpack_table
from dsa_edge.ops.adapter import Adapter
from dsa_edge.ops.mapping import read_rows
from dsa_edge.ops.tree import Parents, ancestry, depths

MAX_BUDGET = 1 << 24
BUDGET_STEP = 256  # keys by which a budget grows with the context
COVERED_FLOOR = 0.25  # the share of its budget that a head reads, however sharp it is
LONG_CONTEXT = 32768  # from DENSE_PROMPT tokens to so many, a mode's coverage falls to its `long_coverage`
PROMPT_BUDGET = 1024  # the least keys that a tile of a routed prompt reads
TREE_BUDGETS = 2  # that a tree's rows share. With one, they would be twice as far from dense as each is alone
MAX_DRAFT_PASSES = 6  # of the draft layer after one step
MAX_DRAFT_WIDTH = 4  # rows in each of its passes after the first
DRAFT_RANKS = 8  # tokens that it proposes after each of its rows
NO_TOKEN = -1  # in the graph's `tokens`, for a row that has an embedding
CONTROL_WIDTH = 4
SLOT, POSITION, ROPE_POSITION, BUDGET = range(CONTROL_WIDTH)  # the columns of its `control`
PADDING = -1  # as the ROPE_POSITION of a row that only fills a run. Such a row writes no state
ALWAYS = 1e38  # as a cutoff, the block is always bypassed. As a threshold, it drops every input
NEVER = -1e38
PROMPT = -1.0  # as the threshold of every row of a run, it drops no input and allows products in INT8
NEAR_BEST = 8.0  # a draft's rows scan the whole head, and rescore only the logits within this of their best
CHECK_CHANCES = (1.0, 0.62, 0.38, 0.24)  # that each row of a typical draft is accepted
ROWS = "rows"  # a symbolic size of the graph


def routed_rows(length: int, images: Sequence[range] = ()) -> range:
    """Returns the rows of a prompt that sparse prefill routes. They are whole tiles, and leave at least one at its end.

    The question is usually there, and only a few rows of a tile have a say in what it reads. They follow every
    bidirectional image, which their tiles would cut.
    """
    after_images = round_up(images[-1].stop, PROMPT_TILE) if images else 0
    return range(max(after_images, DENSE_PROMPT), (length // PROMPT_TILE - 1) * PROMPT_TILE)


def image_across(images: Sequence[range], cut: int) -> range | None:
    """Returns the image that has rows both before this position and from it on."""
    return next((image for image in images if image.start < cut < image.stop), None)


def next_cut(start: int, stop: int, images: Sequence[range]) -> int:
    """Moves the end of a run out of a bidirectional image: to its start, unless the run begins there."""
    image = image_across(images, stop)
    if not image:
        return stop
    return image.start if start < image.start else image.stop


def last_cut(length: int, multiple: int, images: Sequence[range]) -> int:
    """Rounds a length down to where a run of prefill ends: at a multiple, or after a bidirectional image across it."""
    cut = length - length % multiple
    image = image_across(images, cut)
    return image.stop if image and image.stop <= length else cut


@dataclass(frozen=True, eq=False)
class Profile:
    """The gate, recalibrated for one kind of text."""

    name: str
    thresholds: dict[float, float]  # by rate
    tensors: Tensors  # the means and biases that replace the bundle's
    state_mean: Array  # of the head's input, in place of `head.mean`. Drift is measured from it


class Routing(Protocol):
    """What attention reads in a mode, or under a row's sparsity."""

    @property
    def attention_budget(self) -> int | None: ...

    @property
    def attention_share(self) -> float: ...

    @property
    def attention_coverage(self) -> float: ...

    @property
    def attention_floor(self) -> float: ...

    @property
    def prefill_coverage(self) -> float: ...

    @property
    def long_coverage(self) -> float: ...

    @property
    def long_share(self) -> float: ...


def grown_budget(routing: Routing, position: int) -> int | None:
    """Returns the keys that the row at `position` may read: the budget, or a share of its context if that is more."""
    budget = routing.attention_budget
    keys = routing.attention_share * (position + 1)
    if routing.long_share and position >= DENSE_PROMPT:
        keys = max(routing.attention_share * DENSE_PROMPT, routing.long_share * (position + 1))
    return budget and max(budget, round(keys / BUDGET_STEP) * BUDGET_STEP)


class CheckFit(NamedTuple):
    """What keeps a lone row's KL when rows with CHECK_CHANCES share one choice of planes."""

    ratio: float  # of their threshold to the lone row's
    rate: float


def _others_share(chances: Sequence[float]) -> float:
    return 1 - (math.hypot(*chances) / sum(chances)) ** 2


_CHECKS_SHARE = _others_share(CHECK_CHANCES)


def sharing(chances: Sequence[float]) -> float:
    """Returns how far a shared choice is from a row's own: 0 for a lone row, and 1 for CHECK_CHANCES."""
    return _others_share(chances) / _CHECKS_SHARE


@dataclass(frozen=True)
class Sparsity:
    """What one row may skip. The default skips nothing."""

    threshold: float = 0.0
    attention_budget: int | None = None
    cutoffs: tuple[float, ...] = ()  # for each layer, in a graph that can bypass blocks
    profile: Profile | None = None
    rate: float = field(default=1.0, compare=False)  # that these were calibrated to give
    head_threshold: float = 0.0  # for the head, in a graph that gates it. See operators/head.py for a negative one
    attention_share: float = 0.0  # of a long context, to which the budget grows
    chances: tuple[float, ...] = ()  # with one for each row of its span, those rows share one choice of planes
    check: CheckFit | None = field(default=None, compare=False)  # without it, a draft is verified in dense
    attention_coverage: float = 0.0  # in a context past the budget, a head reads on until it has this of its attention
    attention_floor: float = 1.0  # the share of the budget that it reads in any case
    prefill_coverage: float = 0.0  # for the long prompt of a request that has this sparsity. 0 reads every key
    long_coverage: float = 0.0  # this and the next replace attention's own in a long context, unless they are 0
    long_share: float = 0.0

    def budget_at(self, position: int) -> int | None:
        return grown_budget(self, position)

    def coverage_at(self, position: int) -> float:
        if position < DENSE_PROMPT or not self.long_coverage:
            return self.attention_coverage
        way = min((position - DENSE_PROMPT) / (LONG_CONTEXT - DENSE_PROMPT), 1)
        return self.attention_coverage + way * (self.long_coverage - self.attention_coverage)

    def routed_as(self, other: Routing) -> "Sparsity":
        return replace(
            self,
            attention_budget=other.attention_budget,
            attention_share=other.attention_share,
            attention_coverage=other.attention_coverage,
            attention_floor=other.attention_floor,
            prefill_coverage=other.prefill_coverage,
            long_coverage=other.long_coverage,
            long_share=other.long_share,
        )

    def routed_also_as(self, other: Routing) -> "Sparsity":
        """Returns the same gate, with attention that reads all that this one's and the other's do."""
        if not (self.attention_budget and other.attention_budget):
            return self.routed_as(NO_SPARSITY)
        prefills = self.prefill_coverage, other.prefill_coverage
        both: tuple[Routing, Routing] = self, other
        falls = any(one.long_coverage for one in both)
        return replace(
            self,
            attention_budget=max(self.attention_budget, other.attention_budget),
            attention_share=max(self.attention_share, other.attention_share),
            attention_coverage=max(self.attention_coverage, other.attention_coverage),
            attention_floor=max(self.attention_floor, other.attention_floor),
            prefill_coverage=min(prefills) and max(prefills),
            long_coverage=max(one.long_coverage or one.attention_coverage for one in both) if falls else 0.0,
            long_share=max(one.long_share or one.attention_share for one in both) if falls else 0.0,
        )

    def for_draft(self, chances: Sequence[float]) -> "Sparsity":
        """Returns the sparsity of this quality for rows that verify a draft, which count with these chances."""
        if not self.check:
            return Sparsity(profile=self.profile).routed_as(self)
        threshold = self.threshold * self.check.ratio ** sharing(chances)
        head_threshold = -NEAR_BEST if self.head_threshold else 0.0
        shared = Sparsity(threshold, head_threshold=head_threshold, chances=tuple(chances))
        return replace(shared, profile=self.profile, rate=self.check_rate(chances)).routed_as(self)

    def check_rate(self, chances: Sequence[float] = CHECK_CHANCES) -> float:
        """Returns about the activation rate of those rows."""
        return min(self.rate + (self.check.rate - self.rate) * sharing(chances), 1.0) if self.check else 1.0

    def forcing(self, keep: Collection[int], skip: Collection[int], layers: int) -> "Sparsity":
        usual = enumerate(self.cutoffs or [NEVER] * layers)
        return replace(self, cutoffs=tuple(NEVER if i in keep else ALWAYS if i in skip else c for i, c in usual))


NO_SPARSITY = Sparsity()


class PromptRows(NamedTuple):
    """What the tokens of a prompt with images do not say of its rows, by position."""

    embeddings: Mapping[int, Array]  # in place of the token there, each of the model's `embedding_width`
    rope: Sequence[tuple[int, int, int]]  # the position for RoPE, and an image token's row and column
    bidirectional: Sequence[range] = ()  # the images whose rows all see each other, in order. Each takes one run


class Span(NamedTuple):
    """Consecutive rows of one slot, with one sparsity."""

    tokens: Sequence[int]
    position: int  # of its first row
    sparsity: Sparsity = NO_SPARSITY
    slot: int = 0
    logits: Sequence[int] = ()  # the rows whose logits are wanted, counted from its first
    rope_shift: int = 0  # is added to a position for RoPE, where `images` does not say
    images: PromptRows | None = None
    next_token: int | None = None  # the one after its last. With it, a prefill also fills the draft layer's cache
    parents: Parents = ()  # with one for each row, they are a tree, and share one choice of the cache's tiles
    adapter: Adapter | None = None
    prefill_coverage: float = 0.0  # with it, the rows are some of a prompt's `routed_rows`, in whole tiles

    @property
    def positions(self) -> range:
        return range(self.position, self.position + len(self.tokens))

    @property
    def depths(self) -> Sequence[int]:
        """How many of its rows come before each one in the text."""
        return depths(self.parents) if self.parents else range(len(self.tokens))

    @property
    def bidirectional(self) -> list[range]:
        """The bidirectional images of which it has rows."""
        images = self.images.bidirectional if self.images else ()
        return [image for image in images if image.start < self.positions.stop and self.position < image.stop]

    def budget_at(self, position: int) -> int | None:
        """Returns the keys that one of its rows may read. A tree's rows share theirs, and so get more."""
        if len(self.parents) < 2:
            return self.sparsity.budget_at(position)
        budget = self.sparsity.budget_at(self.position)
        return budget and min(TREE_BUDGETS * budget, MAX_BUDGET)

    def least_keys(self, position: int) -> int:
        """Returns the budget in the graph's `control`: the keys that one of its rows reads, whatever its coverage."""
        if self.prefill_coverage:
            return -PROMPT_BUDGET
        budget = self.budget_at(position) or MAX_BUDGET
        floor = self.sparsity.attention_floor
        return max(int(floor * budget), TILE) if floor < 1 and skipped_tiles(position, budget) else budget

    def part(self, start: int, stop: int) -> "Span":
        """Returns the rows from `start` to `stop`, counted from its first."""
        is_cut = self.next_token is not None and stop < len(self.tokens)
        return self._replace(
            tokens=self.tokens[start:stop],
            position=self.position + start,
            logits=[row - start for row in self.logits if start <= row < stop],
            next_token=self.tokens[stop] if is_cut else self.next_token,
        )


class DraftStep(NamedTuple):
    """What the draft layer does after a step. It has its own KV cache, so it need not be given every row.

    It grows a tree. Its first pass takes the step's accepted rows, the last of which is the root. Each further pass
    runs the `width` likeliest tokens that have been proposed and not run. A width of 1 keeps to first choices.
    """

    entry: int  # its own position for the first row of the step
    passes: int
    width: int = 1

    @property
    def nodes(self) -> int:
        """The rows after which it proposes tokens, the root included."""
        return 1 + (self.passes - 1) * self.width


def usual_draft(branches: bool) -> tuple[int, DraftStep]:
    """Returns the rows that a board usually verifies, and the draft layer's work for them."""
    return (FEW_ROWS, DraftStep(0, 4, MAX_DRAFT_WIDTH)) if branches else (len(CHECK_CHANCES), DraftStep(0, 3))


class DraftResult(NamedTuple):
    """The draft layer's tree. Each node has DRAFT_RANKS proposals, from the likeliest down, and all lie in one list."""

    rows: int  # of the step, that the draft follows
    tokens: list[int]
    probabilities: list[float]  # the draft layer's own, of each token after its node
    ran: list[int]  # for each node after the root, the proposal that it is


class StepResult(NamedTuple):
    """The results of a step, in the order of its rows. Where the back end sampled, it has tokens and no logits."""

    logits: Array  # [rows that want them, vocabulary]
    hidden: Array  # [rows, hidden]: the final hidden states, if they were asked for
    rates: list[float]  # each row's counted activation rate
    head_rates: Sequence[float] = ()  # beside each row of logits, the share of the head's scan that was read
    tokens: Sequence[int] = ()
    draft: DraftResult | None = None  # if it was asked for, and the back end made it in the same run


class Model(Protocol):
    """What a row's inputs may depend on, beside its span."""

    @property
    def architecture(self) -> Architecture: ...

    @property
    def weights(self) -> Tensors: ...


def _tokens(span: Span, _: Model) -> Sequence[int]:
    if span.images is None:
        return span.tokens
    pairs = zip(span.tokens, span.positions, strict=True)
    return [NO_TOKEN if position in span.images.embeddings else token for token, position in pairs]


def _threshold(span: Span, _: Model) -> list[float]:
    """Position 0 is the attention sink, and is never gated."""
    thresholds = [span.sparsity.threshold] * len(span.tokens)
    if span.position == 0:
        thresholds[0] = 0.0
    return thresholds


def _chances(span: Span, _: Model) -> list[float]:
    chances = span.sparsity.chances
    return [chance / sum(chances) for chance in chances] or [0.0] * len(span.tokens)


def _control(span: Span, _: Model) -> list[int]:
    tokens, position, sparsity, slot, _logits, rope_shift, images, _next, parents, _adapter, routes_prompt = span
    if len(tokens) == 1 and images is None:  # as for every decoded token
        return [slot, position, position + rope_shift, span.least_keys(position)]
    positions = span.positions
    if parents:
        budget = span.least_keys(position)
        places = zip(positions, span.depths, strict=True)
        return [number for at, depth in places for number in (slot, at, position + depth + rope_shift, budget)]
    control = [slot, 0, 0, MAX_BUDGET] * len(tokens)
    control[POSITION::CONTROL_WIDTH] = positions
    if images:
        control[ROPE_POSITION::CONTROL_WIDTH] = [images.rope[at][0] for at in positions]
    else:
        control[ROPE_POSITION::CONTROL_WIDTH] = range(positions.start + rope_shift, positions.stop + rope_shift)
    if sparsity.attention_budget or routes_prompt:
        control[BUDGET::CONTROL_WIDTH] = map(span.least_keys, positions)
    return control


def _coverage(span: Span, _: Model) -> list[float]:
    if span.prefill_coverage or span.parents or not span.sparsity.long_coverage:
        return [span.prefill_coverage or span.sparsity.coverage_at(span.position)] * len(span.tokens)
    return list(map(span.sparsity.coverage_at, span.positions))


def _ancestry(span: Span, _: Model) -> list[int]:
    return ancestry(span.parents) if span.parents else [0] * len(span.tokens)


def _lookahead(span: Span, _: Model) -> list[int]:
    later = [0] * len(span.tokens)
    for image in span.bidirectional:
        later[image.start - span.position : image.stop - span.position] = reversed(range(len(image)))
    return later


def _rope_offsets(span: Span, _: Model) -> list[int]:
    if span.images is None:
        return [0, 0] * len(span.tokens)
    return [offset for position in span.positions for offset in span.images.rope[position][1:]]


def _cutoffs(span: Span, model: Model) -> Array:
    """Position 0 is never bypassed. Nor is a row with an adapter, whose changes the bypass gates do not know."""
    cutoffs = np.full((len(span.tokens), model.architecture.layers), NEVER, np.float32)
    if span.sparsity.cutoffs and not span.adapter:
        cutoffs[0 if span.position else 1 :] = span.sparsity.cutoffs
    return cutoffs.ravel()


def _embeddings(span: Span, model: Model) -> Array:
    """Those of rows with a token are not read."""
    width = model.architecture.embedding_parts * model.architecture.hidden
    return _with_images(span, np.zeros((len(span.tokens), width), np.float32), slice(width))


def _layer_inputs(span: Span, model: Model) -> Array:
    of_tokens = layer_embeddings(model.weights, np.array(span.tokens))
    return _with_images(span, of_tokens, slice(-of_tokens.shape[1], None))


def _with_images(span: Span, values: Array, part: slice) -> Array:
    """Gives each row of an image this part of its embeddings."""
    for row, position in enumerate(span.positions):
        if span.images and position in span.images.embeddings:
            values[row] = span.images.embeddings[position][part]
    return values.ravel()


def layer_embeddings(weights: Tensors, tokens: Array) -> Array:
    """Reads some tokens' per-layer embeddings, as [tokens, values]."""
    rows, scales = (read_rows(weights[f"{LAYER_TABLE}.{name}"], tokens) for name in ("rows", "row_scales"))
    return unpack_table(rows.reshape(scales.size, -1), scales.ravel()).reshape(len(tokens), -1)


class RowInput(NamedTuple):
    """One of the graph's inputs that has values for each row. A graph has those that its nodes take."""

    spec: Callable[[Architecture], TensorSpec]
    values: Callable[[Span, Model], Any]  # for a span's rows. They are flat, since NumPy is slow on nested lists
    only_images: bool = False  # it is large, and only a span with images needs it


ROW_INPUTS = {
    "tokens": RowInput(lambda _: ints(ROWS), _tokens),
    "threshold": RowInput(lambda _: floats(ROWS, 1), _threshold),
    "chances": RowInput(lambda _: floats(ROWS, 1), _chances),
    "ancestry": RowInput(lambda _: ints(ROWS, 1), _ancestry),
    "lookahead": RowInput(lambda _: ints(ROWS, 1), _lookahead),
    "coverage": RowInput(lambda _: floats(ROWS, 1), _coverage),
    "control": RowInput(lambda _: ints(ROWS, CONTROL_WIDTH), _control),
    "rope_offsets": RowInput(lambda _: floats(ROWS, 2), _rope_offsets),
    "cutoffs": RowInput(lambda architecture: floats(ROWS, architecture.layers), _cutoffs),
    "layer_inputs": RowInput(lambda architecture: floats(ROWS, architecture.layer_width), _layer_inputs),
    "embeddings": RowInput(lambda model: floats(ROWS, model.embedding_parts * model.hidden), _embeddings, True),
}


def row_values(name: str, run: Sequence[Span], model: Model) -> Array:
    """Returns one of the row inputs for some spans, in the graph's type and shape."""
    spec = ROW_INPUTS[name].spec(model.architecture)
    parts = [np.asarray(ROW_INPUTS[name].values(span, model), spec.dtype) for span in run]
    return np.concatenate(parts).reshape(-1, *spec.shape[1:])


def wanted_logits(run: Sequence[Span]) -> tuple[list[int], list[float]]:
    """Returns the rows of a run that want logits, and the head's threshold for each."""
    rows = list[int]()
    thresholds = list[float]()
    first = 0
    for span in run:
        for row in span.logits:
            rows.append(first + row)
            thresholds.append(span.sparsity.head_threshold)
        first += len(span.tokens)
    return rows, thresholds
