"""The controller: a pure function from a reading to a decision. It touches no file, clock or thread."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from dsa_edge.power.dvfs.estimators import OperatingPoint, features
from dsa_edge.power.dvfs.plan import ControlPlan
from dsa_edge.power.dvfs.policy import Activation, Cap, Efficient, Shared, Targeted
from dsa_edge.power.dvfs.state import DWELL_S, TICK_S, ControllerState
from dsa_edge.power.hardware.clocks import snap_down
from dsa_edge.power.signals import WINDOW_S, Decision, Reading, Stage, Work

_BOOST_S = 0.5  # a prefill that is expected to last longer gets the high clock
_SPARE = 1.03  # of the target, that a slower setting must promise before it is taken

_AIM = 0.998  # of the cap
_MIXED_AIM = 0.992  # while requests come and go, since prefill is harder to predict
_BURST_S = 2.0
_BURST_AIM = 1.02  # for that long after a rest, which has paid for it
_TOLERATED = 1.035  # the most for any one second of a burst


class Setpoint(NamedTuple):
    """A policy's choice, before the rules that all policies share."""

    mhz: float | None
    rate: float | None
    reason: str
    urgent: bool = False  # it may not wait for the dwell


def step(plan: ControlPlan, state: ControllerState, reading: Reading) -> ControllerState:
    """Return the next state, which holds the decision."""
    state = state.after(plan, reading)
    last = state.decision
    now = reading.time
    faults = [fault for fault in (state.power.fault, state.heat.fault) if fault]
    stage = state.stage(plan)
    if stage != "work":
        return replace(state, decision=_outside_work(plan, state, stage, faults))
    setpoint = _setpoint(plan, state)
    if setpoint.mhz == plan.steps[0] and _cannot_hold_cap(plan, state):
        faults.append("the lowest clock allowed draws more than the cap")
    woke = last.stage != "work"
    mhz = setpoint.mhz if setpoint.urgent or woke or now - state.clock_since >= DWELL_S - 1e-6 else last.mhz
    rate = setpoint.rate if now - state.rate_since >= DWELL_S - 1e-6 else last.rate
    reason = setpoint.reason if mhz == setpoint.mhz else last.reason
    level = state.level if isinstance(plan.policy, Activation) and state.work.phase != "idle" else last.level
    since = now if woke else max(now, min(now, state.clock_since) + DWELL_S)  # an early change delays the next
    return replace(
        state,
        decision=Decision(mhz, _allowed_rate(plan, state.work, rate), level, reason, tuple(faults), stage),
        clock_since=state.clock_since if mhz == last.mhz else since,
        rate_since=state.rate_since if rate == last.rate else now,
    )


def _outside_work(plan: ControlPlan, state: ControllerState, stage: Stage, faults: list[str]) -> Decision:
    """Leave the clock alone, but for a ceiling while other programs pass the cap. The rate stays for the next."""
    last = state.decision
    resting = state.resting
    reason = "idle"
    if isinstance(plan.policy, Cap) and resting.ceiling_mhz:
        reason = f"other programs would pass the cap of {plan.policy.watts:g} W"
        if resting.ceiling_mhz == plan.steps[0] and resting.passed(plan.policy.watts, state.time):
            faults.append("the board passes the cap while the model rests, even at the lowest clock allowed")
    return Decision(None, last.rate, last.level, reason, tuple(faults), stage, resting.ceiling_mhz)


def _allowed_rate(plan: ControlPlan, work: Work, rate: float | None) -> float | None:
    """Find the rung that a ceiling of `rate` gives this request. Its floor holds at once, whatever the dwell."""
    if rate is None:
        return None
    rates = plan.rates_under(work.rate, work.rate_floor)
    return min((rung for rung in rates[1:] if rung >= rate), default=None)


def _setpoint(plan: ControlPlan, state: ControllerState) -> Setpoint:
    policy = plan.policy
    last = state.decision
    heat = state.heat
    if isinstance(policy, Shared):
        return _shared(plan, policy, state)
    if fault := heat.fault or (isinstance(policy, Cap) and state.power.fault):
        return Setpoint(plan.steps[0], last.rate, f"safe clock: {fault}", urgent=True)
    if state.work.phase == "idle":
        return Setpoint(last.mhz, last.rate, last.reason)
    steps = plan.steps if heat.ceiling is None else plan.steps[: heat.ceiling + 1]
    if isinstance(policy, Activation):
        setpoint = _activation(plan, policy, state, steps)
    elif isinstance(policy, Cap):
        setpoint = _cap(plan, policy, state, steps)
    else:
        setpoint = _efficient(plan, policy, state, steps)
    if setpoint.mhz == steps[-1] < plan.steps[-1] and heat.headroom_c is not None:
        return setpoint._replace(reason=f"thermal: {heat.headroom_c:.1f} C under the trip")
    return setpoint


def _activation(plan: ControlPlan, policy: Activation, state: ControllerState, steps: Sequence[float]) -> Setpoint:
    low, high = (snap_down(min(mhz, steps[-1]), plan.allowed) for mhz in (policy.low_mhz, policy.high_mhz))
    if state.prefill_left_s(high) > _BOOST_S:
        return Setpoint(high, None, "prefill")
    mhz = high if state.level == "high" else low
    return Setpoint(mhz, None, f"activation rate {state.counted_rate:.3f} counts as {state.level}")


def _cap(plan: ControlPlan, policy: Cap, state: ControllerState, steps: Sequence[float]) -> Setpoint:
    """Choose the clock under a watt cap, and then the rate.

    One step of the clock is a tenth of the power or more, so the highest step that fits can leave much unused. The step
    above it therefore runs whenever the watts saved in this stretch of work, over ten seconds at most, pay for it.
    """

    def next_second(mhz: float) -> float:
        prefill = min(1, state.prefill_left_s(mhz) / DWELL_S)
        mixed = prefill * features(plan.model, mhz, "prefill") + (1 - prefill) * features(plan.model, mhz, "decode")
        return state.power.at_most(mixed)

    aim = _aim(state) * policy.watts
    current = state.decision.mhz or steps[0]
    index = min(len(steps) - 1, bisect_left(steps, current))
    while index > 0 and next_second(steps[index]) > aim:
        index -= 1
    while index < len(steps) - 1 and next_second(steps[index + 1]) <= aim:
        index += 1
    base = steps[index]  # the highest step that fits by itself
    above = steps[min(index + 1, len(steps) - 1)]
    low, high = map(next_second, (base, above))
    duty = max(0, (aim - low) / (high - low)) if high > max(low, aim) else 0  # the affordable share of time at `above`

    def speed_at(rate: float) -> float:
        slow, fast = (state.speeds.tokens_per_s(plan.model, OperatingPoint(mhz, rate)) for mhz in (base, above))
        return slow + duty * (fast - slow)

    rate, why = _rate(plan, state, _target(plan, policy, state), speed_at)

    def setpoint(mhz: float, watts: float, urgent: bool) -> Setpoint:
        return Setpoint(mhz, rate, f"{state.work.phase} at {watts:.1f} W of {policy.watts:g}{why}", urgent)

    in_burst = state.work.phase == "prefill" or state.time - state.work.since < _BURST_S
    allowed = high <= _TOLERATED * policy.watts or not in_burst
    ahead = (0 if current == above else DWELL_S) + 1.25 * TICK_S  # until the next chance to step down
    if allowed and duty and _saved(plan, state, aim, low, WINDOW_S - ahead) >= (high - aim) * ahead:
        return setpoint(above, high, current > above)
    too_high = next_second(current) > _TOLERATED * policy.watts and (in_burst or current > above)
    return setpoint(base, low, current > base and too_high)


def _aim(state: ControllerState) -> float:
    if not state.spans or state.time - state.spans[0].start < _BURST_S:
        return _BURST_AIM
    return _MIXED_AIM if any(span.phase == "prefill" for span in state.spans[1:]) else _AIM


def _saved(plan: ControlPlan, state: ControllerState, aim: float, low: float, seconds: float) -> float:
    """Sum the joules under the aim. Time under `low` earns no more, or the sum would jump as it left the window."""
    saved = 0.0
    end = state.time
    for span in reversed(state.spans):
        start = max(span.start, state.time - seconds)
        watts = max(low, state.power.at_most(features(plan.model, span.mhz, span.phase)))
        saved += max(0, end - start) * (aim - watts)
        end = start
    return saved


def _cannot_hold_cap(plan: ControlPlan, state: ControllerState) -> bool:
    if not isinstance(plan.policy, Cap) or not state.spans or state.power.fault:
        return False
    least = state.power.watts(features(plan.model, plan.steps[0], state.work.phase))
    return least > plan.policy.watts and state.time - state.spans[0].start > DWELL_S


def _efficient(plan: ControlPlan, policy: Efficient, state: ControllerState, steps: Sequence[float]) -> Setpoint:
    if state.prefill_left_s(steps[-1]) > _BOOST_S:
        return Setpoint(steps[-1], None, "prefill")
    target = _target(plan, policy, state)
    if target is None:
        return Setpoint(steps[-1], None, "measuring")
    speeds = state.speeds
    rate = state.work.rate

    def holds(mhz: float) -> bool:
        spare = _SPARE if mhz < state.mhz(plan) else 1
        return speeds.tokens_per_s(plan.model, OperatingPoint(mhz, rate)) >= spare * target

    mhz = next(filter(holds, steps), steps[-1])
    below = snap_down(mhz - 1, steps)
    # Above the memory-bound knee a lower clock costs less than the model expects, and only a try shows it.
    if holds(mhz) and speeds.measured == (mhz, rate) and OperatingPoint(below, rate) not in speeds.corrections:
        return Setpoint(below, None, "trying the step below")
    verdict = "holds" if holds(mhz) else "falls short of"
    return Setpoint(mhz, None, f"the clock {verdict} {target:.1f} tokens/s")


def _shared(plan: ControlPlan, policy: Shared, state: ControllerState) -> Setpoint:
    if state.heat.fault or state.heat.ceiling is not None:
        return Setpoint(None, plan.rates_under(state.work.rate)[-1], state.heat.fault or "thermal: near the trip")
    target = _target(plan, policy, state)
    if target and not policy.target_tokens_per_s:
        # A neighbour slows every setting alike, so a share is of the best time seen.
        target *= state.speeds.scale / state.speeds.best_scale
    rate, why = _rate(
        plan, state, target, lambda r: state.speeds.tokens_per_s(plan.model, OperatingPoint(plan.steps[-1], r))
    )
    return Setpoint(None, rate, f"shared{why}")


def _target(plan: ControlPlan, policy: Targeted, state: ControllerState) -> float | None:
    """Return the tokens/s to keep, or None before any were measured."""
    if not state.speeds.scale:
        return None
    top = state.speeds.tokens_per_s(plan.model, OperatingPoint(plan.steps[-1], state.work.rate))
    return policy.target_tokens_per_s or (policy.target_share and policy.target_share * top)


def _rate(
    plan: ControlPlan, state: ControllerState, target: float | None, speed_at: Callable[[float], float]
) -> tuple[float | None, str]:
    """Choose the highest rate that keeps the target, or else the floor. None is the rate asked for."""
    work = state.work
    last = state.decision.rate
    if target is None or work.phase != "decode":
        return last, ""
    rates = plan.rates_under(work.rate, work.rate_floor)
    rate = next((r for r in rates if speed_at(r) >= target * (_SPARE if r > (last or 1) else 1)), rates[-1])
    return None if rate == work.rate else rate, f"; {speed_at(rate):.1f} tokens/s for a target of {target:.1f}"
