"""Which mode to ship: each mode's paired difference from `dense` on the same tasks, and the cheapest that holds up."""

import math
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal, NamedTuple

MARGIN = 0.05  # the loss of accuracy that the tasks must rule out, before a mode is taken to be no worse
_Z = NormalDist().inv_cdf(0.975)
_BISECTIONS = 50


class Interval(NamedTuple):
    """A 95% confidence interval."""

    low: float
    high: float


def wilson_interval(correct: int, total: int) -> Interval:
    centre = correct + _Z**2 / 2
    spread = _Z * math.sqrt(correct * (total - correct) / total + _Z**2 / 4)
    return Interval(max((centre - spread) / (total + _Z**2), 0.0), min((centre + spread) / (total + _Z**2), 1.0))


def tango_interval(won: int, lost: int, total: int) -> Interval:
    """Returns Tango's score interval for a paired difference of accuracies. It holds even if no pair differs."""

    def plausible(difference: float) -> bool:
        linear = (2 * total - won + lost) * difference - won - lost
        discriminant = linear**2 + 8 * total * lost * difference * (1 - difference)
        likeliest_loss = (math.sqrt(max(discriminant, 0.0)) - linear) / (4 * total)
        variance = total * (2 * likeliest_loss + difference * (1 - difference))
        return (won - lost - total * difference) ** 2 <= _Z**2 * variance

    observed = (won - lost) / total
    return Interval(_edge(plausible, observed, -1.0), _edge(plausible, observed, 1.0))


def _edge(holds: Callable[[float], bool], inside: float, outside: float) -> float:
    for _ in range(_BISECTIONS):
        middle = (inside + outside) / 2
        if holds(middle):
            inside = middle
        else:
            outside = middle
    return inside


@dataclass(frozen=True)
class PairedDifference:
    """A mode's accuracy less that of `dense`, over the same tasks."""

    won: int  # tasks that only this mode got right
    lost: int
    difference: float
    interval: Interval
    verdict: Literal["no worse", "worse", "unknown"]

    @classmethod
    def of_misses(cls, misses: Set[int], dense_misses: Set[int], total: int) -> "PairedDifference":
        won = len(dense_misses - misses)
        lost = len(misses - dense_misses)
        interval = tango_interval(won, lost, total)
        figures = won, lost, (won - lost) / total, interval
        if interval.high < 0:
            return cls(*figures, "worse")
        # A loss is ruled out for no good reason where `dense` has next to nothing to lose.
        can_lose = total - len(dense_misses) > 2 * MARGIN * total
        return cls(*figures, "no worse" if can_lose and interval.low >= -MARGIN else "unknown")


@dataclass(frozen=True)
class Recommendation:
    mode: str | None  # None if the tasks are too few to tell
    reason: str


def recommend(differences: Mapping[str, PairedDifference], costs: Mapping[str, float]) -> Recommendation:
    """Names the cheapest mode that is not measurably worse than `dense`.

    `differences` are of the sparse modes, from the most careful down. The first that fails ends the search, so that
    trying several modes does not raise the odds that a bad one passes by luck.
    """
    passed = ["dense"]
    remark = ""
    for name, paired in differences.items():
        if paired.verdict == "worse":
            remark = f" {name} is measurably worse."
            break
        if paired.verdict == "unknown":
            doubt = f"to tell whether {name} is worse than dense. Add more that dense can answer."
            if len(passed) == 1:
                return Recommendation(None, f"The tasks are too few {doubt}")
            remark = f" The tasks are too few {doubt}"
            break
        passed.append(name)
    cheapest = min(passed, key=costs.__getitem__)
    if cheapest == "dense":
        return Recommendation(cheapest, f"Ship dense: no cheaper mode holds up.{remark}")
    bound = f"A loss of {100 * MARGIN:g} points is ruled out."
    return Recommendation(cheapest, f"Ship {cheapest}: the cheapest mode that is not measurably worse. {bound}{remark}")
