"""A request's drafts on a back end: what each step verifies, and the draft layer's work after it."""

from collections.abc import Sequence

from dsa_edge.backends.backend import Backend
from dsa_edge.ops.step import DraftResult, DraftStep, Span
from dsa_edge.ops.tree import NO_PARENT
from dsa_edge.runtime.costs import TrafficMeter
from dsa_edge.runtime.engine.drafting import Candidate, Drafter, Sources
from dsa_edge.runtime.engine.request_state import OwnFault, Request

_LEAST_CHANCE = 0.05  # with which a row counts in the choice of planes, so that none is left without its large inputs


class Speculator:
    """Plans drafts. A step that runs again gets the draft that it had, and gives the draft layer the same rows."""

    def __init__(self, backend: Backend, sources: Sources, meter: TrafficMeter | None) -> None:
        self._backend = backend
        self._sources = sources
        self._meter = meter
        self._branches = backend.architecture.takes_branches

    def with_draft(self, request: Request, row: Span) -> Span:
        """Returns the row with any draft tokens after it. A step that runs again has their sparsity already."""
        if not row.logits:
            earlier = request.steps[row.position - len(request.prompt)]
            return row._replace(tokens=[*row.tokens, *earlier.draft], parents=earlier.parents)
        draft = self._new_draft(request, row)
        if not draft:
            return row
        chances = [1.0, *(max(candidate.chance, _LEAST_CHANCE) for candidate in draft)]
        return row._replace(
            tokens=[*row.tokens, *(candidate.token for candidate in draft)],
            sparsity=row.sparsity.for_draft(chances),
            logits=range(len(chances)),
            parents=(NO_PARENT, *(candidate.parent for candidate in draft)),
        )

    def plan(self, request: Request, span: Span) -> DraftStep | None:
        """Returns the draft layer's work after these rows, if it has any."""
        if not self._sources.layer:
            return None
        if span.logits:
            assert request.drafter  # `with_draft` has made it
            passes, width = request.drafter.work_wanted()
        else:
            passes = int(request.steps[span.position - len(request.prompt)].drafted)
            width = 1
        return self._within_context(DraftStep(request.draft_entry, passes, width), len(span.tokens))

    def after_prefill(self, request: Request) -> int:
        """Gives the layer the prompt's last row again, with the token that followed it. Returns its passes."""
        last = Span([0], len(request.prompt) - 1, request.selection.sparsity, logits=() if request.steps else [0])
        work = self._drafter(request, last).work_wanted() if last.logits else (1, 1)
        step = self._within_context(DraftStep(last.position, *work), 1)
        return self._follow(request, step, last, None) if step else 0

    def after_step(self, request: Request, step: DraftStep, span: Span, made: DraftResult | None) -> int:
        """Gives the layer a step's accepted rows, unless the back end has `made` the draft. Returns its passes."""
        if request.error:
            return 0
        index = span.position - len(request.prompt)
        request.steps[index] = request.steps[index]._replace(drafted=True)
        return self._follow(request, step, span, made)

    def _follow(self, request: Request, step: DraftStep, span: Span, made: DraftResult | None) -> int:
        if request.error or request.usage.finish_reason:
            return step.passes if made else 0
        answer = request.usage.tokens
        kept = request.position - span.position
        following = answer[span.position + 1 - len(request.prompt) :][:kept]
        made = made or self._backend.draft(following, step, request.slot or 0)
        request.draft_entry = step.entry + kept
        if request.drafter and span.logits and made.rows == kept:
            request.drafter.offer(answer, step, made)
        return step.passes

    def _within_context(self, step: DraftStep, rows: int) -> DraftStep | None:
        """Takes away the passes that the layer's cache has no room for, after so many rows."""
        room = self._backend.context - step.entry - rows
        passes = min(step.passes, 1 + room // step.width)
        return step._replace(passes=passes) if passes > 0 else None

    def _new_draft(self, request: Request, row: Span) -> list[Candidate]:
        forced: Sequence[int] = ()
        with OwnFault(request):
            forced = request.sampler.certain_tokens()
        answer = request.usage.tokens
        most = self._backend.context - row.position - 1
        deepest = request.max_tokens - len(answer) - 1
        return self._drafter(request, row).draft(answer, forced, most, deepest, row.sparsity)

    def _drafter(self, request: Request, span: Span) -> Drafter:
        costs = self._meter.costs_at(self._backend.step_costs, span) if self._meter else self._backend.step_costs
        if not request.drafter:
            temperature = request.sampler.temperature
            request.drafter = Drafter(request.prompt, costs, self._sources.lookup, temperature, self._branches)
        request.drafter.costs = costs
        return request.drafter
