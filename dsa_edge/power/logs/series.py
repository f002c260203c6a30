"""A power log as read from any format: its sums, and how well each cap was held."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby, pairwise
from statistics import fmean, median_low
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsa_edge.power.signals import WINDOW_S

SENSOR_SLACK = 1.02  # of a cap, that a sensor's noise may show

LONGEST_STEP_S = 120.0
_GAP_STEPS = 3  # usual steps, past which a step is a gap


class LoggedCap(NamedTuple):
    watts: float
    rails: tuple[str, ...] = ()  # none where the log does not name them, and its total stands in


class CapReading(NamedTuple):
    """A cap in force, and what its rails drew."""

    cap: LoggedCap
    watts: float


@dataclass(frozen=True)
class CapSummary:
    """How well a cap was held, by its own rails."""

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
    """Sum up unbroken stretches of timed readings: once for each different cap, in the order in which they appear."""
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


class Point(NamedTuple):
    time: float
    watts: float
    rails: dict[str, float]
    mhz: float | None = None
    temperature_c: float | None = None
    rate: float | None = None
    tokens: float = 0  # since the point before
    fresh: bool = False  # the log says that something is missing before it
    memory_mhz: float | None = None  # tegrastats gives the memory's clock, and our own log its cap
    capped: CapReading | None = None


@dataclass(frozen=True)
class Summary:
    format: str
    samples: int
    seconds: float  # that were integrated
    gaps: int
    mean_watts: float
    peak_watts: float
    joules: float
    tokens: int | None
    joules_per_token: float | None
    total_of: list[str]
    rail_watts: dict[str, float]
    warnings: list[str]
    memory_mhz: float | None  # the highest
    cap_watts: float | None  # the latest
    caps: list[CapSummary]
    files: list[str]  # that were read, the oldest first


@dataclass
class Series:
    format: str
    points: list[Point] = field(default_factory=list)
    total_of: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # of the reader's own
    logged_warnings: Counter[str] = field(default_factory=Counter)  # the governor's, and how often each was logged
    files: list[str] = field(default_factory=list, compare=False)
    last_cap: LoggedCap | None = None  # in force where the file ends
    ends_in_gap: bool = False

    @cached_property
    def stretches(self) -> list[list[Point]]:
        """The points, cut wherever time runs backwards or a step is far longer than is usual in its run."""
        runs: list[list[Point]] = []
        for point in self.points:
            if point.fresh or not runs:
                runs.append([])
            runs[-1].append(point)
        stretches = []
        for run in runs:
            usual = median_low([b.time - a.time for a, b in pairwise(run) if b.time > a.time] or [0])
            stretches.append([run[0]])
            for before, point in pairwise(run):
                if not 0 <= point.time - before.time <= min(_GAP_STEPS * usual, LONGEST_STEP_S):
                    stretches.append([])
                stretches[-1].append(point)
        return stretches

    def summary(self) -> Summary:
        steps = [pair for stretch in self.stretches for pair in pairwise(stretch)]
        seconds = sum(b.time - a.time for a, b in steps)
        joules = sum((b.time - a.time) * (a.watts + b.watts) / 2 for a, b in steps)
        tokens = round(sum(b.tokens for _, b in steps))
        names = dict.fromkeys(name for point in self.points for name in point.rails)
        caps = summarize_caps([[(p.time, p.capped) for p in stretch if p.capped] for stretch in self.stretches])
        passed = [
            f"The cap of {cap.watts:g} W was passed: the mean was {cap.mean_watts:.1f} W, "
            f"and {cap.worst_watts:.1f} W at worst."
            for cap in caps
            if cap.passed
        ]
        logged = [text if n == 1 else f"{text} ({n:,} times)" for text, n in self.logged_warnings.items()]
        return Summary(
            format=self.format,
            samples=len(self.points),
            seconds=seconds,
            gaps=len(self.stretches) - 1,
            mean_watts=joules / seconds if seconds else fmean(point.watts for point in self.points),
            peak_watts=max(point.watts for point in self.points),
            joules=joules,
            tokens=tokens or None,
            joules_per_token=joules / tokens if tokens else None,
            total_of=self.total_of,
            rail_watts={name: self._rail_mean(name, steps) for name in names},
            warnings=[*self.warnings, *logged, *passed],
            memory_mhz=max(filter(None, (point.memory_mhz for point in self.points)), default=None),
            cap_watts=next((point.capped.cap.watts for point in reversed(self.points) if point.capped), None),
            caps=caps,
            files=self.files,
        )

    def _rail_mean(self, name: str, steps: list[tuple[Point, Point]]) -> float:
        """Average a rail over time, as the total is, so that a rail which is the total shows the same figure."""
        read = [(a, b) for a, b in steps if name in a.rails and name in b.rails]
        if seconds := sum(b.time - a.time for a, b in read):
            return sum((b.time - a.time) * (a.rails[name] + b.rails[name]) / 2 for a, b in read) / seconds
        return fmean(point.rails[name] for point in self.points if name in point.rails)
