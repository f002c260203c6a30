"""How well each cap that a log states was held."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsa_edge.power.estimation.signals import WINDOW_S

SENSOR_SLACK = 1.02  # of a cap, that a sensor's noise may show


class LoggedCap(NamedTuple):
    watts: float
    rails: tuple[str, ...] = ()  # none where the log does not name them, and its total stands in


class CapReading(NamedTuple):
    """A cap in force, and what its rails drew."""

    cap: LoggedCap
    watts: float


@dataclass(frozen=True)
class CapSummary:
    """The figures are for the cap's own rails."""

    watts: float
    rails: list[str]
    seconds: float  # for which it was in force
    mean_watts: float
    worst_watts: float  # the highest mean of ten seconds, or of a whole run that is shorter
    passed: bool


class _Held(NamedTuple):
    """An unbroken time under one cap."""

    seconds: float
    joules: float
    worst_watts: float


def summarize_caps(stretches: Sequence[Sequence[tuple[float, CapReading]]]) -> list[CapSummary]:
    """Sums up unbroken stretches of timed readings: once for each different cap, in the order in which they appear."""
    found: dict[LoggedCap, list[_Held]] = {}
    for stretch in stretches:
        for cap, readings in groupby(stretch, lambda timed: timed[1].cap):
            times, watts = np.array([(time, reading.watts) for time, reading in readings]).T
            found.setdefault(cap, []).append(_held(times, watts))
    return [_summary(cap, parts) for cap, parts in found.items()]


def _held(times: NDArray[np.float64], watts: NDArray[np.float64]) -> _Held:
    seconds = float(times[-1] - times[0])
    if not seconds:
        return _Held(0.0, 0.0, float(watts.mean()))
    joules = np.append(0, np.cumsum(np.diff(times) * (watts[1:] + watts[:-1]) / 2))
    window = min(WINDOW_S, seconds)
    ends = np.maximum(times, times[0] + window)
    in_window = np.interp(ends, times, joules) - np.interp(ends - window, times, joules)
    return _Held(seconds, float(joules[-1]), float(in_window.max()) / window)


def _summary(cap: LoggedCap, parts: Sequence[_Held]) -> CapSummary:
    seconds = sum(part.seconds for part in parts)
    worst = max(part.worst_watts for part in parts)
    mean = sum(part.joules for part in parts) / seconds if seconds else worst
    return CapSummary(cap.watts, list(cap.rails), seconds, mean, worst, worst > SENSOR_SLACK * cap.watts)
