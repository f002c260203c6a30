"""What the controller remembers, and how a reading changes it."""

import math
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
    draw: PowerEstimate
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
        draw = PowerEstimate.first(features(plan.model, plan.steps[0], "idle"))
        return cls(time, draw, Work(since=time), RestingCap(time))

    def stage(self, plan: ControlPlan) -> Stage:
        """Only work leads away from rest, so a governor that has had no request changes nothing."""
        if self.work.phase != "idle":
            return "work"
        idle_s = self.time - self.work.since
        if self.decision.stage == "rest" or idle_s >= plan.policy.idle_s:
            return "rest"
        return "work" if self.decision.stage == "work" and idle_s < PAUSE_S else "pause"

    def mhz(self, plan: ControlPlan) -> float:
        """A clock that is left alone is taken for the top one."""
        return self.decision.mhz or plan.steps[-1]

    def prefill_left_s(self, mhz: float) -> float:
        """By the latest prefill. One that overruns is taken to go on as long again."""
        if self.work.phase != "prefill":
            return 0.0
        elapsed, tokens = self.time - self.work.since, self.work.prompt_tokens
        expected = tokens / _LONG_PROMPT if self.prefill_cycles is None else tokens * self.prefill_cycles / mhz
        return expected - elapsed if elapsed <= expected else elapsed

    def after(self, plan: ControlPlan, reading: Reading) -> "ControllerState":
        """The last decision and the last phase have held until now."""
        seconds, mhz, before, work = reading.time - self.time, self.mhz(plan), self.work, reading.work
        step = None if before.phase == "idle" else sum(step < mhz for step in plan.steps)
        counted = self.counted_rate if work.rate == before.rate else work.rate  # a guess, until tokens are counted
        counted += (reading.counted_rate - counted) * (1 - math.exp(-reading.tokens / _RATE_TOKENS))
        level, cycles = self.level, self.prefill_cycles
        if isinstance(plan.policy, Activation):
            low, high = plan.thresholds
            level = "low" if counted < low else "high" if counted > high else level
        if work != before and work.prefill_s and work.prompt_tokens >= 16:  # fewer take no less time
            cycles = work.prefill_s * mhz / work.prompt_tokens
        setting = OperatingPoint(mhz, min(before.rate, max(self.decision.rate or 1, before.rate_floor)))
        return replace(
            self,
            time=reading.time,
            work=work,
            draw=self.draw.after(seconds, features(plan.model, mhz, before.phase), reading.watts),
            resting=self._resting(plan, reading),
            spans=self._spans(mhz, reading.time),
            speeds=self.speeds.after(plan.model, setting, reading),
            heat=self.heat.after(seconds, reading.headroom_c, plan.policy.thermal_margin_c, step, len(plan.steps) - 1),
            counted_rate=counted,
            level=level,
            prefill_cycles=cycles,
        )

    def _resting(self, plan: ControlPlan, reading: Reading) -> RestingCap:
        """Without a sensor no cap is known to be passed, so the ceiling goes."""
        if not isinstance(plan.policy, Cap) or self.decision.stage == "work":
            return self.resting
        if self.draw.fault:
            return RestingCap(reading.time)
        watts, cap = reading.watts, plan.policy.watts
        if watts is None:
            return self.resting
        if self.time - self.work.since < _TAIL_S and cap < watts < (self.draw.last_watts or 0):
            return self.resting
        return self.resting.after(plan, cap, Sample(reading.time, reading.time - self.time, watts))

    def _spans(self, mhz: float, now: float) -> tuple[Span, ...]:
        spans, phase = self.spans, self.work.phase
        if phase == "idle":
            return spans if now - self.work.since < PAUSE_S else ()
        if not spans or spans[-1][1:] != (mhz, phase):
            spans = (*spans, Span(self.time, mhz, phase))
        return spans[max(0, sum(span.start <= now - WINDOW_S for span in spans) - 1) :]
