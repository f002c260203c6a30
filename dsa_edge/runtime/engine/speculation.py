"""A request's drafts on a back end: what each step checks, and the draft layer's work after it."""

from collections.abc import Sequence

from dsa_edge.backends.protocol import Backend
from dsa_edge.ops.step import DraftStep, Guess, Row
from dsa_edge.runtime.engine.drafting import Drafter, Sources
from dsa_edge.runtime.engine.request_state import State
from dsa_edge.runtime.engine.traffic_meter import TrafficMeter


class Speculator:
    """A step that is run again gets the draft that it had, and gives the draft layer the rows that it gave."""

    def __init__(self, backend: Backend, sources: Sources, meter: TrafficMeter | None) -> None:
        self._backend, self.sources, self._meter = backend, sources, meter

    def draft(self, state: State, row: Row, forced: Sequence[int]) -> Sequence[int]:
        """The tokens to check behind a new row."""
        answer, drafter = state.usage.tokens, self._drafter(state, row)
        most = min(state.max_tokens - len(answer), self._backend.context - row.position) - 1
        return drafter.draft(answer, forced, most, row.sparsity.rate)

    def plan(self, state: State, rows: Sequence[Row]) -> DraftStep | None:
        """The draft layer's work after these rows, if it has any."""
        if not self.sources.layer:
            return None
        if rows[0].logits:
            guesses = self._drafter(state, rows[0]).guesses_wanted()
        else:
            guesses = int(state.steps[rows[0].position - len(state.prompt)].guessed)
        guesses = min(guesses, self._backend.context + 1 - state.draft_entry - len(rows))
        return DraftStep(state.draft_entry, guesses) if guesses else None

    def after_prefill(self, state: State) -> int:
        """Gives the layer the prompt's last row again, now with the token that followed it. Returns its guesses."""
        last = Row(0, len(state.prompt) - 1, state.allowance.sparsity, logits=not state.steps)
        wanted = self._drafter(state, last).guesses_wanted() if last.logits else 1
        step = DraftStep(last.position, min(wanted, self._backend.context - last.position))
        return self.after_step(state, step, last, None)

    def after_step(self, state: State, step: DraftStep, first: Row, made: Guess | None) -> int:
        """`first` is the step's first row, and `made` is what the back end has guessed already. Returns the guesses."""
        answer, given = state.usage.tokens, state.position - first.position
        if state.error or state.usage.finish_reason:
            return len(made.tokens) if made else 0
        following = answer[first.position + 1 - len(state.prompt) :][:given]
        made = made or self._backend.guess(following, step, state.slot or 0)
        state.draft_entry = step.entry + given
        if state.drafter and first.logits and made.rows == given:
            state.drafter.offer(answer, made)
        return step.guesses

    def _drafter(self, state: State, row: Row) -> Drafter:
        costs = self._backend.step_costs
        if not state.drafter:
            room, temperature = self._backend.context - len(state.prompt) + 1, state.chooser.temperature
            state.drafter = Drafter(state.prompt, room, costs, self.sources.lookup, temperature)
        state.drafter.costs = self._meter.costs_at(costs, row) if self._meter else costs
        return state.drafter
