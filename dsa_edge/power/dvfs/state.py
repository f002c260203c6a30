"""What the controller remembers, and how a reading changes it."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from dsa_edge.power.dvfs.estimators import OperatingPoint, PowerEstimate, SpeedEstimate, ThermalBackoff, features
from dsa_edge.power.dvfs.plan import ControlPlan
from dsa_edge.power.dvfs.policy import Activation, Cap
from dsa_edge.power.dvfs.rest import RestingCap, Sample
from dsa_edge.power.signals import WINDOW_S, Decision, Phase, Reading, Stage, Work

TICK_S = 0.2  # between readings, and there is one more at each change of phase
DWELL_S = 1.0  # between changes of the clock
PAUSE_S = 0.5  # a shorter gap does not end a stretch of work
_TAIL_S = 1.5  # after work, for which the sensor may still show it
_RATE_TOKENS = 8  # that the counted rate is averaged over
_LONG_PROMPT = 256  # tokens, until a prefill has been timed


class Span(NamedTuple):
    start: float
    mhz: float
    phase: Phase


@dataclass(frozen=True)
class ControllerState:
    time: float
    power: PowerEstimate
    work: Work
    resting: RestingCap
    decision: Decision = field(default_factory=Decision)
    clock_since: float = -math.inf
    rate_since: float = -math.inf
    spans: tuple[Span, ...] = ()  # of the present stretch of work, as far back as a cap looks
    speeds: SpeedEstimate = field(default_factory=SpeedEstimate)
    heat: ThermalBackoff = field(default_factory=ThermalBackoff)
    counted_rate: float = 1.0
    level: Literal["low", "high"] = "high"
    prefill_cycles: float | None = None  # millions for a token, in the latest prefill

    @classmethod
    def first(cls, plan: ControlPlan, time: float) -> "ControllerState":
        power = PowerEstimate.first(features(plan.model, plan.steps[0], "idle"))
        return cls(time, power, Work(since=time), RestingCap(time))

    def stage(self, plan: ControlPlan) -> Stage:
        """Return the present stage. Only work leads away from rest, so nothing changes before the first request."""
        if self.work.phase != "idle":
            return "work"
        idle_s = self.time - self.work.since
        if self.decision.stage == "rest" or idle_s >= plan.policy.idle_s:
            return "rest"
        return "work" if self.decision.stage == "work" and idle_s < PAUSE_S else "pause"

    def mhz(self, plan: ControlPlan) -> float:
        """Return the present clock. One that is left alone is taken for the top one."""
        return self.decision.mhz or plan.steps[-1]

    def prefill_left_s(self, mhz: float) -> float:
        """Predict the rest of a prefill by the latest one. One that overruns is taken to go on as long again."""
        if self.work.phase != "prefill":
            return 0.0
        elapsed = self.time - self.work.since
        tokens = self.work.prompt_tokens
        expected = tokens / _LONG_PROMPT if self.prefill_cycles is None else tokens * self.prefill_cycles / mhz
        return expected - elapsed if elapsed <= expected else elapsed

    def after(self, plan: ControlPlan, reading: Reading) -> "ControllerState":
        """Take in a reading. The last decision and the last phase have held until now."""
        seconds = reading.time - self.time
        mhz = self.mhz(plan)
        before = self.work
        work = reading.work
        step = None if before.phase == "idle" else bisect_left(plan.steps, mhz)
        counted = self.counted_rate if work.rate == before.rate else work.rate  # assumed, until tokens are counted
        counted += (reading.counted_rate - counted) * (1 - math.exp(-reading.tokens / _RATE_TOKENS))
        cycles = self.prefill_cycles
        if work != before and work.prefill_s and work.prompt_tokens >= 16:  # fewer take no less time
            cycles = work.prefill_s * mhz / work.prompt_tokens
        setting = OperatingPoint(mhz, min(before.rate, max(self.decision.rate or 1, before.rate_floor)))
        return replace(
            self,
            time=reading.time,
            work=work,
            power=self.power.after(seconds, features(plan.model, mhz, before.phase), reading.watts),
            resting=self._resting(plan, reading),
            spans=self._spans(mhz, reading.time),
            speeds=self.speeds.after(plan.model, setting, reading),
            heat=self.heat.after(seconds, reading.headroom_c, plan.policy.thermal_margin_c, step, len(plan.steps) - 1),
            counted_rate=counted,
            level=self._level(plan, counted),
            prefill_cycles=cycles,
        )

    def _level(self, plan: ControlPlan, rate: float) -> Literal["low", "high"]:
        if not isinstance(plan.policy, Activation):
            return self.level
        low, high = plan.thresholds
        if rate < low:
            return "low"
        return "high" if rate > high else self.level

    def _resting(self, plan: ControlPlan, reading: Reading) -> RestingCap:
        if not isinstance(plan.policy, Cap) or self.decision.stage == "work":
            return self.resting
        if self.power.fault:  # without a sensor no cap is known to be passed, so the ceiling goes
            return RestingCap(reading.time)
        watts = reading.watts
        cap = plan.policy.watts
        if watts is None:
            return self.resting
        if self.time - self.work.since < _TAIL_S and cap < watts < (self.power.last_watts or 0):
            return self.resting
        return self.resting.after(plan, cap, Sample(reading.time, reading.time - self.time, watts))

    def _spans(self, mhz: float, now: float) -> tuple[Span, ...]:
        spans = self.spans
        phase = self.work.phase
        if phase == "idle":
            return spans if now - self.work.since < PAUSE_S else ()
        if not spans or spans[-1][1:] != (mhz, phase):
            spans = (*spans, Span(self.time, mhz, phase))
        old = bisect_right(spans, now - WINDOW_S, key=lambda span: span.start)
        return spans[max(0, old - 1) :]
