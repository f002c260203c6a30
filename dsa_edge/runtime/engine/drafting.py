"""Which draft tokens a step should verify, if any. It reads no clock, so a request always gets the same steps."""

import heapq
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, count, islice
from typing import NamedTuple

from dsa_edge.backends.step_costs import StepCosts
from dsa_edge.description.architecture import Architecture
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.step import DRAFT_RANKS, MAX_DRAFT_PASSES, MAX_DRAFT_WIDTH, DraftResult, DraftStep, Sparsity
from dsa_edge.runtime.engine.lookup import Lookup

SPECULATE = ("auto", "off", "lookup", "draft")

_MATCHES = (1, 2, 3, 5, 8)  # the shortest match of each kind whose acceptance is tracked
_FIRST_ACCEPTANCE = (0.2, 0.35, 0.5, 0.65, 0.8)  # of each kind, before the request has shown its own
_LAYERS_ACCEPTANCE = 0.6  # the same for the draft layer's first choice
_LATER_RANKS = (0.3, 0.14, 0.08, 0.05)  # the shares of that choice's misses that its next ones typically catch
_IN_A_RUN = 1.25  # times the mean acceptance, deep in a tree: tokens that are easy to draft come together
_MOST_IN_A_RUN = 0.95
_ACCEPTANCE_STEPS = 20  # in which that acceptance is rounded, so that plans repeat
_FIRST_WEIGHT = 3.0  # that prior counts as so many tokens
_MEMORY = 0.9  # each new token fades the earlier ones by this
_MARGIN = 1.05  # that a draft must promise to gain
_SUREST = 0.97
_FIRST_GAIN = 1.3
_GAIN_MEMORY = 0.85
_RESTS = (2, 4, 8, 16, 32)  # steps without the draft layer, each time in a row that it fails to pay


class Sources(NamedTuple):
    """Where draft tokens come from. With either, the tokens that a grammar forces are drafted too."""

    lookup: bool = False
    layer: bool = False

    @classmethod
    def of(cls, speculate: str, architecture: Architecture) -> "Sources":
        has_layer = architecture.draft is not None
        if speculate not in SPECULATE:
            raise DsaEdgeError(f"There is no --speculate {speculate!r}. Choose one of {', '.join(SPECULATE)}.")
        if speculate == "draft" and not has_layer:
            raise DsaEdgeError(
                "This bundle has no draft layer. `dsa-edge tune BUNDLE -o OUT` makes one. "
                "Use --speculate lookup, which works with any bundle, until then."
            )
        return cls(speculate in ("auto", "lookup"), has_layer and speculate in ("auto", "draft"))


def choose_speculate(speculate: str | None, architecture: Architecture) -> str:
    """Returns the way that was asked for, once checked, or else this model's default."""
    if speculate is None:
        return "auto" if architecture.draft else "off"
    Sources.of(speculate, architecture)
    return speculate


class Candidate(NamedTuple):
    """A draft token. Those of a draft are the rows of a tree from 1 on, and row 0 has the answer's latest token."""

    token: int
    parent: int  # a row
    chance: float  # that it is accepted, with all its ancestors


class _Place(NamedTuple):
    """Which sources have agreed with the path to a row, and so can say what follows it."""

    depth: int
    forced: bool
    looked_up: bool
    node: int | None  # of the draft layer's tree


class _Work(NamedTuple):
    """The draft layer's work after a step, and the tokens that it should give for the cost of a lone dense row."""

    passes: int
    width: int
    speed: float


class _Ratio:
    """A ratio of two sums that fade, beside a prior that stays."""

    def __init__(self, first: float) -> None:
        self.value = first
        self._first = first
        self._above = 0.0
        self._below = 0.0

    def add(self, above: float, below: float = 1.0) -> None:
        self._above = _MEMORY * self._above + above
        self._below = _MEMORY * self._below + below
        self.value = (self._above + _FIRST_WEIGHT * self._first) / (self._below + _FIRST_WEIGHT)


class Drafter:
    """Chooses one request's drafts. It scores every proposal as the answer grows, even one that was not verified."""

    def __init__(
        self,
        prompt: Sequence[int],
        costs: StepCosts,
        lookup: bool = True,
        temperature: float = 0.0,
        branches: bool = True,
    ) -> None:
        """Without `branches`, every draft is a chain."""
        trust = 1 / (1 + temperature**4 / 2) if temperature < 10 else 0.0  # a hot sampler seldom takes the likeliest
        self.costs = costs
        self._branches = branches
        self._seen = 0  # tokens of the answer
        self._lookup = Lookup(prompt) if lookup else None
        self._of_matches = [_Ratio(trust * first) for first in _FIRST_ACCEPTANCE]
        self._of_layer = _Ratio(trust * _LAYERS_ACCEPTANCE)
        self._calibrations = _Ratio(trust), _Ratio(trust)  # of the layer's first choices, and of its others
        self._tree = DraftResult(0, [], [], [])
        self._nodes = dict[int, int]()  # of that tree, by the proposals that they are
        self._node: int | None = None  # to which the answer has followed it
        self._paid = 0.0  # for the layer's work towards the coming step
        self._gain = 1 + trust * (_FIRST_GAIN - 1)
        self._rest = 0
        self._failures = 0
        if self._best_work().speed < 1:  # as in a mixture of experts, where a check's rows cost more than they give
            self._failures = len(_RESTS)
            self._start_rest()

    def offer(self, answer: Sequence[int], step: DraftStep, result: DraftResult) -> None:
        """Takes the draft layer's prediction of what follows `answer`."""
        self._follow(answer)
        self._tree = result
        self._nodes = {proposal: node for node, proposal in enumerate(result.ran, 1)}
        self._node = 0
        self._paid = self.costs.of_layer(step.passes, step.width)

    def draft(
        self, answer: Sequence[int], forced: Sequence[int], most: int, deepest: int, sparsity: Sparsity
    ) -> list[Candidate]:
        """Returns a tree of up to `most` tokens to follow `answer`, or none if a lone row at `sparsity` costs less.

        No path has more than `deepest` of them. `forced` are tokens that are known to come next.
        """
        self._follow(answer)
        if not (forced or self._node is not None or self._lookup_may_pay(sparsity)):
            return []
        most = min(most, len(self.costs.verify))
        looked_up = self._looked_up(most)
        root = _Place(0, True, True, None)
        draft, speed = self._best(self._search(root, forced, looked_up, deepest), most, sparsity, 0.0)
        if self._node is not None:
            candidates = self._search(root._replace(node=self._node), forced, looked_up, deepest)
            draft, faster = self._best(candidates, most, sparsity, self._paid)
            if self._paid:
                self._judge(faster / speed)
        self._paid = 0.0
        return draft

    def work_wanted(self) -> tuple[int, int]:
        """Returns the passes that the draft layer should take after the coming step, and their width.

        Call it once for each step.
        """
        if self._rest:
            self._rest -= 1
            return 0, 1
        passes, width, _ = self._best_work()
        return passes, width

    def _best_work(self) -> _Work:
        in_a_run = min(_IN_A_RUN * self._of_layer.value, _MOST_IN_A_RUN)
        acceptance = round(in_a_run * _ACCEPTANCE_STEPS) / _ACCEPTANCE_STEPS
        return _best_work(self.costs, acceptance, self._branches)

    def _search(
        self, root: _Place, forced: Sequence[int], looked_up: Sequence[tuple[int, float]], deepest: int
    ) -> Iterator[Candidate]:
        """Yields the tokens of all the sources, from the likeliest down. So each follows its parent."""
        waiting = list[tuple[float, int, int, _Place]]()
        place = root
        chance = 1.0
        for row in count():
            if place.depth < deepest:
                for token, probability, child in self._children(place, forced, looked_up):
                    heapq.heappush(waiting, (-chance * probability, row, token, child))
            if not waiting:
                return
            negated, parent, token, place = heapq.heappop(waiting)
            chance = -negated
            yield Candidate(token, parent, chance)

    def _children(
        self, place: _Place, forced: Sequence[int], looked_up: Sequence[tuple[int, float]]
    ) -> list[tuple[int, float, _Place]]:
        """Returns the different tokens that may follow a row. The surer come first, and the others get what is left."""
        depth = place.depth
        probabilities = dict[int, float]()
        nodes = dict[int, int | None]()
        if place.node is not None:
            for rank in range(DRAFT_RANKS):
                at = place.node * DRAFT_RANKS + rank
                token = self._tree.tokens[at]
                probabilities[token] = self._tree.probabilities[at] * self._calibrations[rank > 0].value
                nodes[token] = self._nodes.get(at)
        copied = None
        if place.looked_up and depth < len(looked_up):
            copied, probability = looked_up[depth]
            probabilities[copied] = max(probability, probabilities.get(copied, 0.0))
        if place.forced and depth < len(forced):
            token = forced[depth]
            return [(token, 1.0, _Place(depth + 1, True, token == copied, nodes.get(token)))]
        children = []
        left = _SUREST
        for token in sorted(probabilities, key=probabilities.__getitem__, reverse=True):
            probability = min(probabilities[token], left)
            children.append((token, probability, _Place(depth + 1, False, token == copied, nodes.get(token))))
            left -= probability
            if left <= 0 or not self._branches:
                break
        return children

    def _best(
        self, candidates: Iterable[Candidate], most: int, sparsity: Sparsity, spent: float
    ) -> tuple[list[Candidate], float]:
        """Returns the start of the candidates that gives the most tokens for its cost, and that speed.

        The GPU waits for this. So it stops once the rest would not pay even if free, and as likely as the last.
        """
        best = 0
        best_speed = 1 / (self.costs.of_one_row(sparsity.rate) + spent)
        to_beat = _MARGIN * best_speed
        seen = list[Candidate]()
        chances = [1.0]
        for candidate in islice(candidates, most):
            seen.append(candidate)
            chances.append(candidate.chance)
            tokens = sum(chances)
            cost = self.costs.of_draft(len(seen), sparsity.check_rate(chances)) + spent
            if tokens / cost > to_beat:
                best = len(seen)
                best_speed = to_beat = tokens / cost
            elif (tokens + (most - len(seen)) * candidate.chance) / cost <= to_beat:
                break
        return seen[:best], best_speed

    def _judge(self, gain: float) -> None:
        """Notes how much faster the layer has made a step, its own cost included, and rests it if it does not pay."""
        self._gain = _GAIN_MEMORY * self._gain + (1 - _GAIN_MEMORY) * gain
        if self._gain > _MARGIN:
            self._failures = 0
        elif self._gain < 1:
            self._start_rest()

    def _start_rest(self) -> None:
        self._rest = _RESTS[min(self._failures, len(_RESTS) - 1)]
        self._gain = 1.0
        self._failures += 1

    def _lookup_may_pay(self, sparsity: Sparsity) -> bool:
        """Tells without a search, since most steps of most answers have no match that is worth one."""
        if not (self._lookup and self._lookup.matched):
            return False
        rate = min(sparsity.rate, sparsity.check.rate) if sparsity.check else 1.0
        return self._of_match(self._lookup.matched).value > _least_chance(self.costs, sparsity.rate, rate)

    def _looked_up(self, most: int) -> list[tuple[int, float]]:
        """Returns lookup's chain of tokens, each with its probability if those before it hold."""
        if not self._lookup:
            return []
        matches = enumerate(self._lookup.propose(most), self._lookup.matched)
        return [(token, self._of_match(matched).value) for matched, token in matches]

    def _of_match(self, matched: int) -> _Ratio:
        return self._of_matches[bisect_right(_MATCHES, matched) - 1]

    def _follow(self, answer: Sequence[int]) -> None:
        for token in answer[self._seen :]:
            if self._node is not None:
                self._follow_tree(self._node * DRAFT_RANKS, token)
            if self._lookup:
                if found := self._lookup.propose(1):
                    self._of_match(self._lookup.matched).add(found[0] == token)
                self._lookup.append(token)
        self._seen = len(answer)

    def _follow_tree(self, first: int, token: int) -> None:
        """Scores one node's proposals, which begin at `first`, and moves on to the node of the token that came."""
        tokens = self._tree.tokens[first : first + DRAFT_RANKS]
        likeliest, *others = self._tree.probabilities[first : first + DRAFT_RANKS]
        self._of_layer.add(token == tokens[0])
        self._calibrations[0].add(token == tokens[0], likeliest)
        self._calibrations[1].add(token in tokens[1:], sum(others))
        self._node = self._nodes.get(first + tokens.index(token)) if token in tokens else None
        self._paid = 0.0


@lru_cache(256)
def _least_chance(costs: StepCosts, rate: float, check_rate: float) -> float:
    """Returns the chance up to which a draft's first token cannot pay, even if all the others were as likely."""
    to_beat = _MARGIN / costs.of_one_row(rate)
    return min((to_beat * costs.of_draft(size, check_rate) - 1) / size for size in range(1, len(costs.verify) + 1))


@lru_cache(256)
def _best_work(costs: StepCosts, acceptance: float, branches: bool) -> _Work:
    """Returns the passes and the width that give the most tokens for their cost, in a typical tree.

    In that tree, each node's first choice has this `acceptance`.
    """
    missed = min(acceptance, 1 - acceptance)  # a layer that is mostly wrong is no better at its next choices
    ranks = [acceptance, *(missed * share for share in _LATER_RANKS if branches)]
    works = []
    for width in (1, MAX_DRAFT_WIDTH) if branches else (1,):
        proposed = list[float]()
        waiting = [1.0]
        for passes in range(1, MAX_DRAFT_PASSES + 1):
            children = [chance * rank for chance in waiting[:width] for rank in ranks]
            waiting = sorted(waiting[width:] + children, reverse=True) if width > 1 else children[:1]
            proposed = sorted(proposed + children, reverse=True)
            spent = costs.of_layer(passes, width)
            gains = enumerate(accumulate(proposed[: len(costs.verify)]), 1)
            speed = max((1 + tokens) / (costs.of_draft(size, 1.0) + spent) for size, tokens in gains)
            works.append(_Work(passes, width, speed))
    return max(works, key=lambda work: work.speed)
