"""The controller: a pure function from a reading to a decision. It touches no file, clock or thread."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from dsa_edge.power.dvfs.estimators import OperatingPoint, features
from dsa_edge.power.dvfs.plan import ControlPlan
from dsa_edge.power.dvfs.policy import Activation, Cap, Efficient, Shared, Targeted
from dsa_edge.power.dvfs.state import DWELL_S, TICK_S, ControllerState
from dsa_edge.power.hardware.clocks import snap_down
from dsa_edge.power.model import BoardModel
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
    """The next state, which holds the decision."""
    state = state.after(plan, reading)
    last, now = state.decision, reading.time
    faults = [state.draw.fault, state.heat.fault]
    if (stage := state.stage(plan)) != "work":
        return replace(state, decision=_outside_work(plan, state, stage, faults))
    wish = _wish(plan, state)
    if isinstance(plan.policy, Cap) and wish.mhz == plan.steps[0] and state.spans and not state.draw.fault:
        faults.append(_cap_shortfall(plan.model, plan.steps[0], plan.policy.watts, state))
    woke = last.stage != "work"
    mhz = wish.mhz if wish.urgent or woke or now - state.clock_since >= DWELL_S - 1e-6 else last.mhz
    rate = wish.rate if now - state.rate_since >= DWELL_S - 1e-6 else last.rate
    reason = wish.reason if mhz == wish.mhz else last.reason
    level = state.level if isinstance(plan.policy, Activation) and state.work.phase != "idle" else last.level
    since = now if woke else max(now, min(now, state.clock_since) + DWELL_S)  # an early change delays the next
    return replace(
        state,
        decision=Decision(
            mhz, _allowed_rate(plan, state.work, rate), level, reason, tuple(filter(None, faults)), stage
        ),
        clock_since=state.clock_since if mhz == last.mhz else since,
        rate_since=state.rate_since if rate == last.rate else now,
    )


def _outside_work(plan: ControlPlan, state: ControllerState, stage: Stage, faults: list[str | None]) -> Decision:
    """The clock is left alone, but for a ceiling while other programs pass the cap. The rate is kept for the next."""
    last, resting = state.decision, state.resting
    reason = "idle"
    if isinstance(plan.policy, Cap) and resting.ceiling_mhz:
        reason = f"other programs would pass the cap of {plan.policy.watts:g} W"
        if resting.ceiling_mhz == plan.steps[0] and resting.passed(plan.policy.watts, state.time):
            faults = [*faults, "the board passes the cap while the model rests, even at the lowest clock allowed"]
    return Decision(None, last.rate, last.level, reason, tuple(filter(None, faults)), stage, resting.ceiling_mhz)


def _allowed_rate(plan: ControlPlan, work: Work, rate: float | None) -> float | None:
    """The rung that a ceiling of `rate` gives this request. Its floor holds at once, whatever the dwell."""
    if rate is None:
        return None
    rates = plan.rates_under(work.rate, work.rate_floor)
    return min((rung for rung in rates[1:] if rung >= rate), default=None)


def _wish(plan: ControlPlan, state: ControllerState) -> Setpoint:
    policy, work, last, heat = plan.policy, state.work, state.decision, state.heat
    if isinstance(policy, Shared):
        return _shared(plan, policy, state)
    if fault := heat.fault or (isinstance(policy, Cap) and state.draw.fault):
        return Setpoint(plan.steps[0], last.rate, f"safe clock: {fault}", urgent=True)
    if work.phase == "idle":
        return Setpoint(last.mhz, last.rate, last.reason)
    steps = plan.steps[: None if heat.ceiling is None else heat.ceiling + 1]
    if isinstance(policy, Activation):
        wish = _activation(plan, policy, state, steps)
    elif isinstance(policy, Cap):
        wish = _cap(plan, policy, state, steps)
    else:
        wish = _efficient(plan, policy, state, steps)
    if wish.mhz == steps[-1] < plan.steps[-1] and heat.headroom_c is not None:
        return wish._replace(reason=f"thermal: {heat.headroom_c:.1f} C under the trip")
    return wish


def _activation(plan: ControlPlan, policy: Activation, state: ControllerState, steps: Sequence[float]) -> Setpoint:
    low, high = (snap_down(min(mhz, steps[-1]), plan.allowed) for mhz in (policy.low_mhz, policy.high_mhz))
    if state.prefill_left_s(high) > _BOOST_S:
        return Setpoint(high, None, "prefill")
    mhz = high if state.level == "high" else low
    return Setpoint(mhz, None, f"activation rate {state.counted_rate:.3f} counts as {state.level}")


def _cap(plan: ControlPlan, policy: Cap, state: ControllerState, steps: Sequence[float]) -> Setpoint:
    choice = _choose_cap_clock(plan.model, steps, policy.watts, state)

    def speed_at(rate: float) -> float:
        low, high = (
            state.speeds.tokens_per_s(plan.model, OperatingPoint(mhz, rate)) for mhz in (choice.base, choice.above)
        )
        return low + choice.duty * (high - low)

    rate, why = _rate(plan, state, _target(plan, policy, state), speed_at)
    reason = f"{state.work.phase} at {choice.watts:.1f} W of {policy.watts:g}{why}"
    return Setpoint(choice.mhz, rate, reason, choice.urgent)


def _efficient(plan: ControlPlan, policy: Efficient, state: ControllerState, steps: Sequence[float]) -> Setpoint:
    speeds, rate, current = state.speeds, state.work.rate, state.mhz(plan)
    if state.prefill_left_s(steps[-1]) > _BOOST_S:
        return Setpoint(steps[-1], None, "prefill")
    if (target := _target(plan, policy, state)) is None:
        return Setpoint(steps[-1], None, "measuring")

    def holds(mhz: float) -> bool:
        spare = _SPARE if mhz < current else 1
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
    if target := _target(plan, policy, state):
        # A neighbour slows every setting alike, so a share is of the best time seen.
        target *= 1 if policy.target_tokens_per_s else state.speeds.scale / state.speeds.best_scale
    rate, why = _rate(
        plan, state, target, lambda r: state.speeds.tokens_per_s(plan.model, OperatingPoint(plan.steps[-1], r))
    )
    return Setpoint(None, rate, f"shared{why}")


def _target(plan: ControlPlan, policy: Targeted, state: ControllerState) -> float | None:
    """Tokens/s; None before any were measured."""
    if not state.speeds.scale:
        return None
    top = state.speeds.tokens_per_s(plan.model, OperatingPoint(plan.steps[-1], state.work.rate))
    return policy.target_tokens_per_s or (policy.target_share and policy.target_share * top)


def _rate(
    plan: ControlPlan, state: ControllerState, target: float | None, speed_at: Callable[[float], float]
) -> tuple[float | None, str]:
    """The highest rate that keeps the target, or else the floor. None is the rate asked for."""
    work, last = state.work, state.decision.rate
    if target is None or work.phase != "decode":
        return last, ""
    rates = plan.rates_under(work.rate, work.rate_floor)
    rate = next((r for r in rates if speed_at(r) >= target * (_SPARE if r > (last or 1) else 1)), rates[-1])
    return None if rate == work.rate else rate, f"; {speed_at(rate):.1f} tokens/s for a target of {target:.1f}"


class CapChoice(NamedTuple):
    mhz: float
    base: float  # the highest step that fits by itself
    above: float
    duty: float  # the share of the time for which `above` is affordable
    watts: float  # predicted at `mhz`
    urgent: bool


def _choose_cap_clock(model: BoardModel, steps: Sequence[float], cap: float, state: ControllerState) -> CapChoice:
    def next_second(mhz: float) -> float:
        prefill = min(1, state.prefill_left_s(mhz) / DWELL_S)
        return state.draw.at_most(
            prefill * features(model, mhz, "prefill") + (1 - prefill) * features(model, mhz, "decode")
        )

    fresh = not state.spans or state.time - state.spans[0].start < _BURST_S
    mixed = any(span.phase == "prefill" for span in state.spans[1:])
    aim, current = (_BURST_AIM if fresh else _MIXED_AIM if mixed else _AIM) * cap, state.decision.mhz or steps[0]
    index = min(len(steps) - 1, sum(step < current for step in steps))
    while index > 0 and next_second(steps[index]) > aim:
        index -= 1
    while index < len(steps) - 1 and next_second(steps[index + 1]) <= aim:
        index += 1
    base, above = steps[index], steps[min(index + 1, len(steps) - 1)]
    low, high = next_second(base), next_second(above)
    in_burst = state.work.phase == "prefill" or state.time - state.work.since < _BURST_S
    allowed = high <= _TOLERATED * cap or not in_burst
    duty = max(0, (aim - low) / (high - low)) if high > max(low, aim) else 0

    ahead = (0 if current == above else DWELL_S) + 1.25 * TICK_S  # until the next chance to step down
    if allowed and duty and _saved(model, state, aim, low, WINDOW_S - ahead) >= (high - aim) * ahead:
        return CapChoice(above, base, above, duty, high, current > above)
    too_high = next_second(current) > _TOLERATED * cap and (in_burst or current > above)
    return CapChoice(base, base, above, duty, low, current > base and too_high)


def _saved(model: BoardModel, state: ControllerState, aim: float, low: float, seconds: float) -> float:
    """Joules under the aim. Time under `low` earns no more, or the sum would jump as that time left the window."""
    saved, end = 0.0, state.time
    for span in reversed(state.spans):
        start = max(span.start, state.time - seconds)
        watts = max(low, state.draw.at_most(features(model, span.mhz, span.phase)))
        saved += max(0, end - start) * (aim - watts)
        end = start
    return saved


def _cap_shortfall(model: BoardModel, lowest_mhz: float, cap: float, state: ControllerState) -> str | None:
    over = state.draw.watts(features(model, lowest_mhz, state.work.phase)) > cap
    settled = state.time - state.spans[0].start > DWELL_S
    return "the lowest clock allowed draws more than the cap" if over and settled else None
