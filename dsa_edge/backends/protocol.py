"""What the runtime needs of a back end."""

from collections.abc import Sequence
from typing import Protocol

from dsa_edge.backends.memory import Footprint
from dsa_edge.backends.step_costs import StepCosts
from dsa_edge.description.tensors import Array, Tensors
from dsa_edge.ops.sample import Draw
from dsa_edge.ops.step import DraftStep, Guess, PromptRows, Row, SampledStep, Sparsity, StepResult


class Backend(Protocol):
    """A model and its KV cache, which has `slots` sequences of `context` positions each.

    `step` says all that it can do. The methods after it are the usual steps, and work on slot 0 unless they take one.
    """

    name: str
    device: str
    context: int
    slots: int
    prefill_rows: int  # that it runs at a time, so a caller loses nothing by stopping at each multiple
    footprint: Footprint
    step_costs: StepCosts
    state: Array  # the final hidden state of the latest `decode` or `next_token`

    def step(self, rows: Sequence[Row]) -> StepResult:
        """Run any rows. Those of one slot have consecutive positions, and the slot holds every earlier one.

        A sliding layer forgets, so a step that goes back further than its margin is refused. `prefill` never is.
        """

    def prefill(
        self,
        tokens: Sequence[int],
        start: int,
        slot: int = 0,
        following: int | None = None,
        images: PromptRows | None = None,
    ) -> Array:
        """Run tokens[start:] dense, the earlier ones being in the cache. Returns the last one's logits.

        The result has the same bits wherever it starts, for which a few rows before `start` may run again. Where
        a sliding layer no longer holds what `start` needs, all of them do.

        Given the token `following` the last, it also fills the draft layer's cache, one entry for each position.
        """

    def encode(self, frame: Array) -> Array:
        """The vision encoder, from uint8 [height, width, 3] to an embedding for each token, row after row."""

    def decode(self, token: int, position: int, sparsity: Sparsity, slot: int = 0) -> tuple[Array, float]:
        """Run one token. Returns its logits and the activation rate that was counted."""

    def next_token(self, token: int, position: int, sparsity: Sparsity, draw: Draw, slot: int = 0) -> tuple[int, float]:
        """The same, but the logits stay where they are, and the token drawn from them is returned."""

    def next_tokens(self, rows: Sequence[Row], draws: Sequence[Draw], then: DraftStep | None = None) -> SampledStep:
        """The same for a step of a few rows, each with its own draw. The result holds until the next step.

        With `then`, it may go on to `guess` from the rows that ran on the token drawn before them.
        """

    def guess(self, following: Sequence[int], step: DraftStep, slot: int = 0) -> Guess:
        """Gives the draft layer the first rows of the latest step, each with the token that followed it.

        That step had a few rows of one slot. After a prefill, its last row stands for one.
        """

    def warm_up(self, rows: int) -> None:
        """Makes steps of up to so many rows as quick the first time as later. It overwrites the cache."""

    def copy_prefix(self, source: int, target: int, length: int) -> None:
        """Gives one slot the first positions of another, so that a prefill can go on from there."""

    def can_resume(self, position: int, slot: int = 0) -> bool:
        """Whether a prefill can go on from a position that the slot has reached. Only a sliding layer prevents it."""

    def score(self, tokens: Sequence[int], sparse_from: int, sparsity: Sparsity) -> tuple[Array, Array]:
        """Each token's final hidden state and activation rate, dense before `sparse_from` and sparse from there."""

    def logits(self, hidden: Array, head_threshold: float = 0.0) -> Array:
        """The head alone, on [rows, hidden] final hidden states."""

    def cache_entries(self, slot: int = 0) -> Tensors:
        """A copy of a slot's cache. Each tensor has its name in the graph, and is [entries, KV heads, width]."""

    def close(self) -> None: ...
