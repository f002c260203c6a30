"""Which tokens a step should check, if any. It reads no clock, so the same request always gets the same steps."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from dsa_edge.backends.step_costs import StepCosts
from dsa_edge.description.architecture import Architecture
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.step import MOST_GUESSES, Guess
from dsa_edge.runtime.engine.lookup import Lookup

SPECULATE = ("auto", "off", "lookup", "draft")

_MATCHES = (1, 2, 3, 5, 8)  # the shortest match of each kind whose acceptance is tracked
_FIRST_ACCEPTANCE = (0.2, 0.35, 0.5, 0.65, 0.8)  # of each kind, before the request has shown its own
_LAYERS_ACCEPTANCE = 0.6  # the same for the draft layer
_FIRST_WEIGHT, _MEMORY = 3.0, 0.9  # that guess counts as so many tokens, and each new token fades the earlier ones
_MARGIN = 1.05  # that a draft must promise to gain
_SUREST = 0.97
_FIRST_GAIN, _GAIN_MEMORY = 1.3, 0.85
_RESTS = (2, 4, 8, 16, 32)  # steps without the draft layer, each time in a row that it fails to pay

Candidates: TypeAlias = list[tuple[int, float]]  # tokens, each with its chance once those before it have held


class Sources(NamedTuple):
    """Of guesses. With either, the tokens that a grammar forces are drafted too."""

    lookup: bool = False
    layer: bool = False

    @classmethod
    def of(cls, speculate: str, shape: Architecture) -> "Sources":
        has_layer = shape.draft is not None
        if speculate not in SPECULATE:
            raise DsaEdgeError(f"There is no --speculate {speculate!r}. Choose one of {', '.join(SPECULATE)}.")
        if speculate == "draft" and not has_layer:
            raise DsaEdgeError(
                "This bundle has no draft layer. `dsa-edge tune BUNDLE -o OUT` makes one. "
                "Use --speculate lookup, which works with any bundle, until then."
            )
        return cls(speculate in ("auto", "lookup"), has_layer and speculate in ("auto", "draft"))


def choose_speculate(speculate: str | None, shape: Architecture) -> str:
    """The way that was asked for, once checked, or else this model's default."""
    if speculate is None:
        return "auto" if shape.draft else "off"
    Sources.of(speculate, shape)
    return speculate


class _Ratio:
    """Of two sums that fade, beside a first guess that stays."""

    def __init__(self, first: float) -> None:
        self.value, self._first, self._above, self._below = first, first, 0.0, 0.0

    def add(self, above: float, below: float = 1.0) -> None:
        self._above, self._below = _MEMORY * self._above + above, _MEMORY * self._below + below
        self.value = (self._above + _FIRST_WEIGHT * self._first) / (self._below + _FIRST_WEIGHT)


class Drafter:
    """One request's. It scores every guess as the answer grows, so one that was not checked teaches it as much."""

    def __init__(
        self, prompt: Sequence[int], room: int, costs: StepCosts, lookup: bool = True, temperature: float = 0.0
    ) -> None:
        self.costs, self._seen = costs, 0
        self._lookup = Lookup(prompt, room) if lookup else None
        trust = 1 / (1 + temperature**4 / 2) if temperature < 10 else 0.0  # a hot sampler seldom takes the likeliest
        self._of_matches = [_Ratio(trust * first) for first in _FIRST_ACCEPTANCE]
        self._of_layer, self._calibration = _Ratio(trust * _LAYERS_ACCEPTANCE), _Ratio(trust)
        self._guess: Candidates = []  # the draft layer's, with its own chances, as far as the answer has followed it
        self._paid = 0  # the guesses that the layer made for the coming step
        self._gain, self._rest, self._failures = 1 + trust * (_FIRST_GAIN - 1), 0, 0

    def offer(self, answer: Sequence[int], guess: Guess) -> None:
        """Takes the draft layer's guess at what follows `answer`."""
        self._follow(answer)
        self._guess, self._paid = list(zip(guess.tokens, guess.chances, strict=True)), len(guess.tokens)

    def draft(self, answer: Sequence[int], forced: Sequence[int], most: int, rate: float) -> list[int]:
        """Up to `most` tokens to follow `answer`, or none if a lone row at `rate` costs less for a token.

        `forced` are tokens that are known to come next.
        """
        self._follow(answer)
        most, lone = min(most, len(self.costs.checks)), self.costs.of_one_row(rate)
        others = [(token, 1.0) for token in forced], self._looked_up(most)
        tokens, speed = self._best(_merged(others, most), lone, 0.0)
        if self._guess:
            guessed = [(token, min(chance * self._calibration.value, _SUREST)) for token, chance in self._guess]
            tokens, faster = self._best(_merged((*others, guessed), most), lone, self._paid * self.costs.guess)
            if self._paid:
                self._judge(faster / speed)
        self._paid = 0
        return tokens

    def guesses_wanted(self) -> int:
        """From the draft layer, after the coming step. Call it once for each step."""
        if self._rest:
            self._rest -= 1
            return 0
        costs, counts = self.costs, range(1, MOST_GUESSES + 1)

        def speed(count: int) -> float:
            tokens = sum(self._of_layer.value**held for held in range(count + 1))
            return tokens / (costs.checks[count - 1] + count * costs.guess)

        return max(counts, key=speed)

    def _best(self, candidates: Candidates, lone: float, spent: float) -> tuple[list[int], float]:
        """The start of them that gives the most tokens for its cost, and that speed."""
        best, best_speed, chance, expected = 0, 1 / (lone + spent), 1.0, 1.0
        for count, ((_, acceptance), cost) in enumerate(zip(candidates, self.costs.checks, strict=False), 1):
            chance *= acceptance
            expected += chance
            if expected / (cost + spent) > best_speed * (1 if best else _MARGIN):
                best, best_speed = count, expected / (cost + spent)
        return [token for token, _ in candidates[:best]], best_speed

    def _judge(self, gain: float) -> None:
        """`gain` is how much faster the layer has made a step, its own cost included."""
        self._gain = _GAIN_MEMORY * self._gain + (1 - _GAIN_MEMORY) * gain
        if self._gain > _MARGIN:
            self._failures = 0
        elif self._gain < 1:
            self._rest, self._gain = _RESTS[min(self._failures, len(_RESTS) - 1)], 1.0
            self._failures += 1

    def _looked_up(self, most: int) -> Candidates:
        if not self._lookup:
            return []
        matches = enumerate(self._lookup.guess(most), self._lookup.matched)
        return [(token, self._of_match(matched).value) for matched, token in matches]

    def _of_match(self, matched: int) -> _Ratio:
        return self._of_matches[bisect_right(_MATCHES, matched) - 1]

    def _follow(self, answer: Sequence[int]) -> None:
        for token in answer[self._seen :]:
            if self._guess:
                guessed, chance = self._guess[0]
                self._of_layer.add(guessed == token)
                self._calibration.add(guessed == token, chance)
                self._guess, self._paid = self._guess[1:] if guessed == token else [], 0
            if self._lookup:
                if found := self._lookup.guess(1):
                    self._of_match(self._lookup.matched).add(found[0] == token)
                self._lookup.append(token)
        self._seen = len(answer)


def _merged(sources: Iterable[Candidates], most: int) -> Candidates:
    """At each place it takes the likeliest token of the sources that have agreed with it so far."""
    merged: Candidates = []
    while len(merged) < most and (sources := [source for source in sources if len(source) > len(merged)]):
        merged.append(max((source[len(merged)] for source in sources), key=lambda candidate: candidate[1]))
        sources = [source for source in sources if source[len(merged) - 1][0] == merged[-1][0]]
    return merged
