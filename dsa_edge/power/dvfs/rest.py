"""The ceiling on the GPU's clock while the model rests and other programs pass the cap.

Their load cannot be predicted as a request's can, so this goes by the sensor's mean over a whole window. Each move of
the ceiling shows how steeply their power follows the clock. The ceiling rises only where that says the cap will hold,
and once it has settled, only after their load has fallen. So a load is not released and caught again.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from dsa_edge.power.dvfs.plan import ControlPlan
from dsa_edge.power.signals import WINDOW_S

_SETTLE_S = 1.0  # after a move, for which the sensor still shows the clock before it
_AIM = 0.98  # of the cap, that a new ceiling must promise
_FIXED_SHARE = 0.7  # of the board model's idle watts, that no clock changes
_STEEPEST = 3.0  # power rises with the clock and with the square of the voltage
_FALLEN_PEAK = 0.96  # of a load's earlier peak
_FALLEN_MEAN = 0.75  # of its earlier mean, which swings as bursts enter and leave the window
_PROBE_S = 600.0  # at one ceiling, after which the step above is tried whatever was measured


class Sample(NamedTuple):
    time: float
    seconds: float  # that it stands for
    watts: float


class Load(NamedTuple):
    """What the board drew over a window, under one ceiling."""

    mhz: float
    mean_watts: float
    peak_watts: float  # which shows the clock's effect on a load that comes in bursts, where the mean does not

    def has_fallen_from(self, earlier: "Load") -> bool:
        return (
            self.peak_watts < _FALLEN_PEAK * earlier.peak_watts or self.mean_watts < _FALLEN_MEAN * earlier.mean_watts
        )


@dataclass(frozen=True)
class RestingCap:
    since: float  # from when the samples count
    ceiling_mhz: float | None = None  # None leaves the limits as they were found
    samples: tuple[Sample, ...] = ()  # of the latest window, and of rest alone
    before: Load | None = None  # under the ceiling before this one
    exponent: float | None = None  # of the clock, by which the load grows. The first window after a move gives it
    settled: Load | None = None  # under this ceiling, when no higher one would have held the cap

    def passed(self, cap: float, now: float) -> bool:
        """Whether the window is over the cap. Work counts as the cap itself, and time before `since` as nothing."""
        excess = sum(sample.seconds * (sample.watts - cap) for sample in self.samples)
        return excess > cap * max(0, self.since + WINDOW_S - now)

    def after(self, plan: ControlPlan, cap: float, sample: Sample) -> "RestingCap":
        now = sample.time
        if now <= self.since or sample.seconds <= 0:
            return self
        kept = [earlier for earlier in self.samples if earlier.time > now - WINDOW_S]
        state = replace(self, samples=(*kept, sample))
        passed = state.passed(cap, now)
        if not passed and (self.ceiling_mhz is None or now - self.since < WINDOW_S):
            return state
        load = state._load(plan)
        if state.exponent is None:
            state = replace(state, exponent=_exponent(plan, state.before, load))
        if not passed:
            return state._raised(plan, cap, load, now)
        if sample.watts <= cap or self.ceiling_mhz == plan.steps[0]:
            return state
        return state._lowered(plan, cap, load, sample)

    def _load(self, plan: ControlPlan) -> Load:
        seconds = sum(sample.seconds for sample in self.samples)
        joules = sum(sample.seconds * sample.watts for sample in self.samples)
        return Load(self.ceiling_mhz or plan.steps[-1], joules / seconds, max(sample.watts for sample in self.samples))

    def _lowered(self, plan: ControlPlan, cap: float, load: Load, sample: Sample) -> "RestingCap":
        """Lower the ceiling, or undo a failed rise. A new load is judged by its latest watts, which its mean lags."""
        start = sample.time + _SETTLE_S
        just_moved = sample.time - self.since <= 2 * WINDOW_S
        if self.before and self.before.mhz < load.mhz and just_moved:
            return RestingCap(start, self.before.mhz, before=load, settled=self.before)
        known = self.settled if self.settled and _FALLEN_PEAK * load.peak_watts <= self.settled.peak_watts else None
        judged = load if known else load._replace(mean_watts=max(load.mean_watts, sample.watts))
        exponent = self.exponent if known or just_moved else None
        lower = [mhz for mhz in plan.steps if mhz < load.mhz]
        mhz = max(_holding(plan, cap, judged, lower, exponent), default=plan.steps[0])
        return RestingCap(start, mhz, before=load, settled=known and _predicted(plan, known, mhz, exponent))

    def _raised(self, plan: ControlPlan, cap: float, load: Load, now: float) -> "RestingCap":
        higher = [mhz for mhz in plan.steps if mhz > load.mhz] or [plan.steps[-1]]
        holding = _holding(plan, cap, load, higher, self.exponent)
        if holding and (self.settled is None or load.has_fallen_from(self.settled)):
            mhz = holding[-1]
        elif now - self.since >= _PROBE_S:
            mhz = higher[0]
        else:
            return replace(self, settled=self.settled or load)
        return RestingCap(now + _SETTLE_S, None if mhz == plan.steps[-1] else mhz, before=load)


def _exponent(plan: ControlPlan, before: Load | None, after: Load) -> float | None:
    if before is None or before.mhz == after.mhz:
        return None
    fixed = _fixed_watts(plan)
    growth = max(after.peak_watts - fixed, 0.01) / max(before.peak_watts - fixed, 0.01)
    return min(max(math.log(growth) / math.log(after.mhz / before.mhz), 0), _STEEPEST)


def _holding(plan: ControlPlan, cap: float, load: Load, steps: list[float], exponent: float | None) -> list[float]:
    """Keep those of `steps` under which the load should hold the cap."""
    return [mhz for mhz in steps if _predicted(plan, load, mhz, exponent).mean_watts <= _AIM * cap]


def _predicted(plan: ControlPlan, load: Load, mhz: float, exponent: float | None) -> Load:
    """Predict a load under another ceiling. Until its exponent is measured, it is taken to follow the clock."""
    fixed = min(_fixed_watts(plan), load.mean_watts)
    growth = math.pow(mhz / load.mhz, 1 if exponent is None else exponent)
    return Load(mhz, fixed + (load.mean_watts - fixed) * growth, fixed + (load.peak_watts - fixed) * growth)


def _fixed_watts(plan: ControlPlan) -> float:
    """Return the watts that no clock changes. The model knows only the total, so a policy's own rails have none."""
    return 0.0 if plan.policy.rails else _FIXED_SHARE * plan.model.draw.idle_watts
