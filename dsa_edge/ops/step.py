"""A step: the rows that go through the model together. It means the same on every back end.

Prefill, decode, checking a draft and a batch are all steps. A row attends to the positions of its slot up to its
own, which earlier steps or earlier rows of the same step have written. No other row changes its result beyond rounding.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np

from dsa_edge.description.tensors import Array, Tensors

MAX_BUDGET = 1 << 24
BUDGET_STEP = 256  # keys by which a budget grows with the context
MOST_GUESSES = 5  # that the draft layer makes after one step
NO_TOKEN = -1  # in the graph's `tokens`, for a row that has an embedding
CONTROL_WIDTH = 4
SLOT, POSITION, ROPE_POSITION, BUDGET = range(CONTROL_WIDTH)  # the columns of its `control`
ALWAYS, NEVER = 1e38, -1e38  # as a cutoff, when a block is bypassed. A threshold of ALWAYS drops every input


def grown_budget(budget: int | None, share: float, position: int) -> int | None:
    """The keys that the row at `position` may read: `budget`, or that share of its context if it is more."""
    return budget and max(budget, round(share * (position + 1) / BUDGET_STEP) * BUDGET_STEP)


@dataclass(frozen=True, eq=False)
class Profile:
    """The gate, recalibrated for one kind of text."""

    name: str
    thresholds: dict[float, float]  # by rate
    tensors: Tensors  # the means and biases that replace the bundle's
    state_mean: Array  # of the head's input, in place of `head.mean`. Drift is measured from it


class Routing(Protocol):
    """A mode, or a row's sparsity."""

    @property
    def attention_budget(self) -> int | None: ...

    @property
    def attention_share(self) -> float: ...


@dataclass(frozen=True)
class Sparsity:
    """What one row may skip. The default skips nothing."""

    threshold: float = 0.0
    attention_budget: int | None = None
    cutoffs: tuple[float, ...] = ()  # for each FFN block, in a graph that can bypass them
    profile: Profile | None = None
    rate: float = field(default=1.0, compare=False)  # that these were calibrated to give
    head_threshold: float = 0.0  # for the head's scan, in a graph that gates it
    attention_share: float = 0.0  # of a long context, to which the budget grows

    def budget_at(self, position: int) -> int | None:
        return grown_budget(self.attention_budget, self.attention_share, position)

    def routed_as(self, other: Routing) -> "Sparsity":
        return replace(self, attention_budget=other.attention_budget, attention_share=other.attention_share)

    def forcing(self, keep: Collection[int], skip: Collection[int], layers: int) -> "Sparsity":
        usual = enumerate(self.cutoffs or [NEVER] * layers)
        return replace(self, cutoffs=tuple(NEVER if i in keep else ALWAYS if i in skip else c for i, c in usual))


NO_SPARSITY = Sparsity()


class Row(NamedTuple):
    token: int | Array  # or, in its place, an embedding of the model's `embedding_width`
    position: int  # in the cache
    sparsity: Sparsity = NO_SPARSITY
    slot: int = 0
    rope_position: int | None = None  # None is `position`
    logits: bool = False  # whether its logits are wanted
    state: bool = False  # and whether its final hidden state is
    rope_offsets: tuple[int, int] = (0, 0)  # where RoPE has three axes, an image token's row and column


class PromptRows(NamedTuple):
    """What a prompt's tokens do not say of its rows, if it has images."""

    embeddings: Mapping[int, Array]  # by position, in place of the token there
    rope: Sequence[tuple[int, int, int]]  # each row's `rope_position` and `rope_offsets`

    def row(self, token: int, position: int, slot: int) -> Row:
        rope_position, down, across = self.rope[position]
        return Row(
            self.embeddings.get(position, token),
            position,
            NO_SPARSITY,
            slot,
            rope_position,
            rope_offsets=(down, across),
        )


class StepResult(NamedTuple):
    logits: Array  # [rows that want them, vocabulary]
    states: Array  # [rows that want them, hidden]
    rates: Array  # [rows]: the activation rate that was counted
    head_rates: Array  # [rows that want logits]: the share of the head's scan that was read


class DraftStep(NamedTuple):
    """What the draft layer does after a step. It counts its own positions, so it need not be given every row."""

    entry: int  # its position for the first row of the step
    guesses: int


class Guess(NamedTuple):
    rows: int  # of the step, that it followed
    tokens: list[int]
    chances: list[float]  # the draft layer's own, of each token


class SampledStep(NamedTuple):
    token: Callable[[int], int]  # of a row, by its index. It may be drawn only when it is asked for
    states: Array  # [rows, hidden]
    rates: list[float]
    guess: Guess | None = None  # the draft layer's, if it was asked for and the back end made it in the same run


class StepInputs(NamedTuple):
    """Some rows as the graph's inputs. They are flat, since NumPy is slow to convert nested lists."""

    tokens: list[int]
    control: list[int] | Array
    threshold: list[float] | Array

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "StepInputs":
        """Position 0 is the attention sink, and is never gated."""
        tokens, control, threshold = list[int](), list[int](), list[float]()
        for token, position, sparsity, slot, rope_position, _, _, _ in rows:
            rotated_as = position if rope_position is None else rope_position
            tokens.append(NO_TOKEN if isinstance(token, np.ndarray) else token)
            control += slot, position, rotated_as, sparsity.budget_at(position) or MAX_BUDGET
            threshold.append(sparsity.threshold if position else 0.0)
        return cls(tokens, control, threshold)

    @classmethod
    def of_prompt(cls, tokens: Sequence[int], positions: Array, slot: int) -> "StepInputs":
        """The same for dense rows of a prompt, without the cost of a Row for each."""
        control = np.stack(np.broadcast_arrays(slot, positions, positions, MAX_BUDGET), axis=1).ravel()
        return cls([tokens[at] for at in positions.tolist()], control, np.zeros(len(positions)))


def cutoffs_of(rows: Sequence[Row], layers: int) -> Array:
    """The graph's `cutoffs`. Position 0 is never bypassed."""
    cutoffs = np.full((len(rows), layers), NEVER, np.float32)
    for index, row in enumerate(rows):
        if row.sparsity.cutoffs and row.position:
            cutoffs[index] = row.sparsity.cutoffs
    return cutoffs


def embeddings_of(rows: Sequence[Row], width: int) -> Array:
    """The graph's `embeddings`. Those of rows with a token are not read."""
    embeddings = np.zeros((len(rows), width), np.float32)
    for index, row in enumerate(rows):
        if isinstance(row.token, np.ndarray):
            embeddings[index] = row.token
    return embeddings
