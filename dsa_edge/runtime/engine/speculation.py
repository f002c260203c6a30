"""A request's drafts on a back end: what each step verifies, and the draft layer's work after it."""

from collections.abc import Sequence

from dsa_edge.backends.backend import Backend
from dsa_edge.ops.step import DraftResult, DraftStep, Span
from dsa_edge.runtime.costs import TrafficMeter
from dsa_edge.runtime.engine.drafting import Candidates, Drafter, Sources, row_chances
from dsa_edge.runtime.engine.request_state import OwnFault, Request

_LEAST_CHANCE = 0.05  # with which a row counts in the choice of planes, so that none is left without its large inputs


class Speculator:
    """Plans drafts. A step that runs again gets the draft that it had, and gives the draft layer the same rows."""

    def __init__(self, backend: Backend, sources: Sources, meter: TrafficMeter | None) -> None:
        self._backend = backend
        self._sources = sources
        self._meter = meter

    def with_draft(self, request: Request, row: Span) -> Span:
        """Returns the row with any draft tokens after it. A step that runs again has their sparsity already."""
        if not row.logits:
            return row._replace(tokens=[*row.tokens, *request.steps[row.position - len(request.prompt)].draft])
        draft = self._new_draft(request, row)
        if not draft:
            return row
        tokens = [*row.tokens, *(token for token, _ in draft)]
        chances = [max(chance, _LEAST_CHANCE) for chance in row_chances(draft)]
        return row._replace(tokens=tokens, sparsity=row.sparsity.for_draft(chances), logits=range(len(tokens)))

    def plan(self, request: Request, span: Span) -> DraftStep | None:
        """Returns the draft layer's work after these rows, if it has any."""
        if not self._sources.layer:
            return None
        if span.logits:
            length = self._drafter(request, span).length_wanted()
        else:
            length = int(request.steps[span.position - len(request.prompt)].drafted)
        length = min(length, self._backend.context + 1 - request.draft_entry - len(span.tokens))
        return DraftStep(request.draft_entry, length) if length else None

    def after_prefill(self, request: Request) -> int:
        """Gives the layer the prompt's last row again, with the token that followed it. Returns the tokens drafted."""
        last = Span([0], len(request.prompt) - 1, request.selection.sparsity, logits=() if request.steps else [0])
        wanted = self._drafter(request, last).length_wanted() if last.logits else 1
        step = DraftStep(last.position, min(wanted, self._backend.context - last.position))
        return self._follow(request, step, last, None)

    def after_step(self, request: Request, step: DraftStep, span: Span, made: DraftResult | None) -> int:
        """Gives the layer a step's accepted rows, unless the back end has `made` the draft. Returns its length."""
        if request.error:
            return 0
        index = span.position - len(request.prompt)
        request.steps[index] = request.steps[index]._replace(drafted=True)
        return self._follow(request, step, span, made)

    def _follow(self, request: Request, step: DraftStep, span: Span, made: DraftResult | None) -> int:
        if request.error or request.usage.finish_reason:
            return len(made.tokens) if made else 0
        answer = request.usage.tokens
        kept = request.position - span.position
        following = answer[span.position + 1 - len(request.prompt) :][:kept]
        made = made or self._backend.draft(following, step, request.slot or 0)
        request.draft_entry = step.entry + kept
        if request.drafter and span.logits and made.rows == kept:
            request.drafter.offer(answer, made)
        return step.length

    def _new_draft(self, request: Request, row: Span) -> Candidates:
        forced: Sequence[int] = ()
        with OwnFault(request):
            forced = request.sampler.certain_tokens()
        answer = request.usage.tokens
        most = min(request.max_tokens - len(answer), self._backend.context - row.position) - 1
        return self._drafter(request, row).draft(answer, forced, most, row.sparsity)

    def _drafter(self, request: Request, span: Span) -> Drafter:
        costs = self._backend.step_costs
        if not request.drafter:
            room = self._backend.context - len(request.prompt) + 1
            request.drafter = Drafter(request.prompt, room, costs, self._sources.lookup, request.sampler.temperature)
        request.drafter.costs = self._meter.costs_at(costs, span) if self._meter else costs
        return request.drafter
