"""Which draft tokens a step should verify, if any. It reads no clock, so a request always gets the same steps."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple, TypeAlias

import numpy as np

from dsa_edge.backends.step_costs import StepCosts
from dsa_edge.description.architecture import Architecture
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.step import MAX_DRAFT_TOKENS, DraftResult, Sparsity

SPECULATE = ("auto", "off", "lookup", "draft")
LONGEST_MATCH = 16  # tokens. A longer one counts as no better

_MATCHES = (1, 2, 3, 5, 8)  # the shortest match of each kind whose acceptance is tracked
_FIRST_ACCEPTANCE = (0.2, 0.35, 0.5, 0.65, 0.8)  # of each kind, before the request has shown its own
_LAYERS_ACCEPTANCE = 0.6  # the same for the draft layer
_FIRST_WEIGHT = 3.0  # that prior counts as so many tokens
_MEMORY = 0.9  # each new token fades the earlier ones by this
_MARGIN = 1.05  # that a draft must promise to gain
_SUREST = 0.97
_FIRST_GAIN = 1.3
_GAIN_MEMORY = 0.85
_RESTS = (2, 4, 8, 16, 32)  # steps without the draft layer, each time in a row that it fails to pay

Candidates: TypeAlias = list[tuple[int, float]]  # tokens, each with its probability if those before it hold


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


class Lookup:
    """Prompt lookup: drafts an answer's next tokens from what followed the same tokens in its prompt or in itself."""

    def __init__(self, prompt: Sequence[int], room: int) -> None:
        """Indexes a prompt, with `room` for the most tokens that will be appended."""
        self._tokens = np.empty(len(prompt) + room, np.int32)
        self._length = max(len(prompt) - LONGEST_MATCH, 0)
        self._tokens[: self._length] = prompt[: self._length]
        self._matches = np.zeros(len(self._tokens), np.int8)  # how many tokens before each place equal the latest ones
        self._source = 0  # the place after the best match
        self.matched = 0  # that match's length
        for token in prompt[self._length :]:
            self.append(token)

    def append(self, token: int) -> None:
        """Adds a token and finds the longest match. Of equals it takes the one being followed, or else the latest."""
        places = np.flatnonzero(self._tokens[: self._length] == token)
        lengths = np.minimum(self._matches[places] + 1, LONGEST_MATCH)
        self._matches[: self._length + 1] = 0
        self._matches[places + 1] = lengths
        self._tokens[self._length] = token
        self._length += 1
        self.matched = int(lengths.max(initial=0))
        if self.matched:
            following = self._matches[self._source + 1] == self.matched
            self._source = self._source + 1 if following else int(places[lengths == self.matched][-1]) + 1

    def propose(self, count: int) -> list[int]:
        """Returns the tokens after the best match. A match that runs into the present repeats itself."""
        ahead: list[int] = self._tokens[self._source : self._length][:count].tolist() if self.matched else []
        return (ahead * count)[:count]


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
        self, prompt: Sequence[int], room: int, costs: StepCosts, lookup: bool = True, temperature: float = 0.0
    ) -> None:
        trust = 1 / (1 + temperature**4 / 2) if temperature < 10 else 0.0  # a hot sampler seldom takes the likeliest
        self.costs = costs
        self._seen = 0  # tokens of the answer
        self._lookup = Lookup(prompt, room) if lookup else None
        self._of_matches = [_Ratio(trust * first) for first in _FIRST_ACCEPTANCE]
        self._of_layer = _Ratio(trust * _LAYERS_ACCEPTANCE)
        self._calibration = _Ratio(trust)
        self._predicted: Candidates = []  # by the draft layer, as far as the answer has followed it
        self._paid = 0  # the tokens that the layer predicted for the coming step
        self._gain = 1 + trust * (_FIRST_GAIN - 1)
        self._rest = 0
        self._failures = 0

    def offer(self, answer: Sequence[int], result: DraftResult) -> None:
        """Takes the draft layer's prediction of what follows `answer`."""
        self._follow(answer)
        self._predicted = list(zip(result.tokens, result.probabilities, strict=True))
        self._paid = len(result.tokens)

    def draft(self, answer: Sequence[int], forced: Sequence[int], most: int, sparsity: Sparsity) -> Candidates:
        """Returns up to `most` tokens to follow `answer`, or none if a lone row at `sparsity` costs less for a token.

        `forced` are tokens that are known to come next.
        """
        self._follow(answer)
        most = min(most, len(self.costs.verify))
        others = [(token, 1.0) for token in forced], self._looked_up(most)
        tokens, speed = self._best(_merged(others, most), sparsity, 0.0)
        if self._predicted:
            predicted = [(token, min(p * self._calibration.value, _SUREST)) for token, p in self._predicted]
            tokens, faster = self._best(_merged((*others, predicted), most), sparsity, self._paid * self.costs.draft)
            if self._paid:
                self._judge(faster / speed)
        self._paid = 0
        return tokens

    def length_wanted(self) -> int:
        """Returns how many tokens the draft layer should predict after the coming step. Call it once for each step."""
        if self._rest:
            self._rest -= 1
            return 0

        def speed(length: int) -> float:
            tokens = sum(self._of_layer.value**held for held in range(length + 1))
            return tokens / (self.costs.verify[length - 1] + length * self.costs.draft)

        return max(range(1, MAX_DRAFT_TOKENS + 1), key=speed)

    def _best(self, candidates: Candidates, sparsity: Sparsity, spent: float) -> tuple[Candidates, float]:
        """Returns the start of the candidates that gives the most tokens for its cost, and that speed."""
        best = 0
        best_speed = 1 / (self.costs.of_one_row(sparsity.rate) + spent)
        chances = row_chances(candidates)
        for count in range(1, len(chances)):
            rows = chances[: count + 1]
            speed = sum(rows) / (self.costs.of_draft(count, sparsity.check_rate(rows)) + spent)
            if speed > best_speed * (1 if best else _MARGIN):
                best = count
                best_speed = speed
        return candidates[:best], best_speed

    def _judge(self, gain: float) -> None:
        """Notes how much faster the layer has made a step, its own cost included, and rests it if it does not pay."""
        self._gain = _GAIN_MEMORY * self._gain + (1 - _GAIN_MEMORY) * gain
        if self._gain > _MARGIN:
            self._failures = 0
        elif self._gain < 1:
            self._rest = _RESTS[min(self._failures, len(_RESTS) - 1)]
            self._gain = 1.0
            self._failures += 1

    def _looked_up(self, most: int) -> Candidates:
        if not self._lookup:
            return []
        matches = enumerate(self._lookup.propose(most), self._lookup.matched)
        return [(token, self._of_match(matched).value) for matched, token in matches]

    def _of_match(self, matched: int) -> _Ratio:
        return self._of_matches[bisect_right(_MATCHES, matched) - 1]

    def _follow(self, answer: Sequence[int]) -> None:
        for token in answer[self._seen :]:
            if self._predicted:
                predicted, probability = self._predicted[0]
                self._of_layer.add(predicted == token)
                self._calibration.add(predicted == token, probability)
                self._predicted = self._predicted[1:] if predicted == token else []
                self._paid = 0
            if self._lookup:
                if found := self._lookup.propose(1):
                    self._of_match(self._lookup.matched).add(found[0] == token)
                self._lookup.append(token)
        self._seen = len(answer)


def row_chances(candidates: Candidates) -> list[float]:
    """Returns the chance that each row counts, in a step that verifies these tokens. Its first row always does."""
    return list(accumulate((acceptance for _, acceptance in candidates), mul, initial=1.0))


def _merged(sources: Iterable[Candidates], most: int) -> Candidates:
    """Takes, at each place, the likeliest token of the sources that have agreed with the result so far."""
    merged: Candidates = []
    for place in range(most):
        sources = [source for source in sources if len(source) > place]
        if not sources:
            break
        merged.append(max((source[place] for source in sources), key=lambda candidate: candidate[1]))
        sources = [source for source in sources if source[place][0] == merged[-1][0]]
    return merged
