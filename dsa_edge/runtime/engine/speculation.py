"""A request's drafts on a back end: what each step checks, and the draft layer's work after it."""

from collections.abc import Sequence

from dsa_edge.backends.protocol import Backend
from dsa_edge.ops.step import DraftStep, Guess, Row
from dsa_edge.runtime.engine.drafting import Drafter, Sources
from dsa_edge.runtime.engine.request_state import Request
from dsa_edge.runtime.engine.traffic_meter import TrafficMeter


class Speculator:
    """A step that is run again gets the draft that it had, and gives the draft layer the rows that it gave."""

    def __init__(self, backend: Backend, sources: Sources, meter: TrafficMeter | None) -> None:
        self._backend, self.sources, self._meter = backend, sources, meter

    def draft(self, request: Request, row: Row, forced: Sequence[int]) -> Sequence[int]:
        """The tokens to check behind a new row."""
        answer, drafter = request.usage.tokens, self._drafter(request, row)
        most = min(request.max_tokens - len(answer), self._backend.context - row.position) - 1
        return drafter.draft(answer, forced, most, row.sparsity.rate)

    def plan(self, request: Request, rows: Sequence[Row]) -> DraftStep | None:
        """The draft layer's work after these rows, if it has any."""
        if not self.sources.layer:
            return None
        if rows[0].logits:
            guesses = self._drafter(request, rows[0]).guesses_wanted()
        else:
            guesses = int(request.steps[rows[0].position - len(request.prompt)].guessed)
        guesses = min(guesses, self._backend.context + 1 - request.draft_entry - len(rows))
        return DraftStep(request.draft_entry, guesses) if guesses else None

    def after_prefill(self, request: Request) -> int:
        """Gives the layer the prompt's last row again, now with the token that followed it. Returns its guesses."""
        last = Row(0, len(request.prompt) - 1, request.selection.sparsity, logits=not request.steps)
        wanted = self._drafter(request, last).guesses_wanted() if last.logits else 1
        step = DraftStep(last.position, min(wanted, self._backend.context - last.position))
        return self.after_step(request, step, last, None)

    def after_step(self, request: Request, step: DraftStep, first: Row, made: Guess | None) -> int:
        """`first` is the step's first row, and `made` is what the back end has guessed already. Returns the guesses."""
        answer, given = request.usage.tokens, request.position - first.position
        if request.error or request.usage.finish_reason:
            return len(made.tokens) if made else 0
        following = answer[first.position + 1 - len(request.prompt) :][:given]
        made = made or self._backend.guess(following, step, request.slot or 0)
        request.draft_entry = step.entry + given
        if request.drafter and first.logits and made.rows == given:
            request.drafter.offer(answer, made)
        return step.guesses

    def _drafter(self, request: Request, row: Row) -> Drafter:
        costs = self._backend.step_costs
        if not request.drafter:
            room, temperature = self._backend.context - len(request.prompt) + 1, request.sampler.temperature
            request.drafter = Drafter(request.prompt, room, costs, self.sources.lookup, temperature)
        request.drafter.costs = self._meter.costs_at(costs, row) if self._meter else costs
        return request.drafter
