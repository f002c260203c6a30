"""The governor's thread: it reads the board, asks the controller, and acts. Tokens only leave it notes."""

import atexit
import logging
import math
import threading
import time
from collections import deque
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from dsa_edge.errors import DsaEdgeError
from dsa_edge.power.dvfs import control
from dsa_edge.power.dvfs.actuator import Actuator
from dsa_edge.power.dvfs.estimators import Energy
from dsa_edge.power.dvfs.plan import ControlPlan, Rates, check_rails, choose_memory_step, why_no_auto_memory
from dsa_edge.power.dvfs.policy import Cap, Policy, load_policy
from dsa_edge.power.dvfs.state import TICK_S, ControllerState
from dsa_edge.power.hardware.jetson import open_jetson
from dsa_edge.power.hardware.sensors import total_watts
from dsa_edge.power.logs.recorder import WARNING, PowerRecorder
from dsa_edge.power.model import BoardModel
from dsa_edge.power.signals import Decision, Reading, Work

_THERMAL_S = 1.0  # between readings of the zones
_STALL_S = 2.0  # without a token, after which an answer that nobody reads counts as rest
_WARN_AGAIN_S = 600.0

logger = logging.getLogger(__name__)


class _Token(NamedTuple):
    rate: float
    seconds: float
    equivalent_rate: float


@dataclass(frozen=True)
class PowerSettings:
    policy: Policy | None = None  # without one, the board is only watched
    log: Path | None = None
    allow_mode_switch: bool = False

    @classmethod
    def of(cls, policy: str | None, log: str | Path | None, allow_mode_switch: bool) -> "PowerSettings | None":
        if allow_mode_switch and policy is None:
            raise DsaEdgeError("--allow-mode-switch is for a policy. Add --power, or drop it.")
        if policy is None and log is None:
            return None
        return cls(None if policy is None else load_policy(policy), Path(log) if log else None, allow_mode_switch)


class Governor:
    """Follows a policy, or only logs, from its making until `close` or the end of the process."""

    def __init__(self, settings: PowerSettings, rates: Rates) -> None:
        self.jetson = jetson = open_jetson()
        self.decision = Decision()
        self._rails = check_rails(settings.policy, list(jetson.sensors.rails), jetson.total_rails)
        self._bits = rates.bits
        self._work = Work(since=time.monotonic(), rate=rates.asked)
        self._counted = deque[_Token]()
        self._last_token = self._thermal_read = -math.inf
        self._headroom_c: float | None = None
        self._energy = Energy(time.monotonic(), total_watts(jetson.sensors.watts(), jetson.total_rails))
        self._warned: dict[str, float] = {}
        self._wake = threading.Event()
        self._closing = False
        self._control: tuple[Actuator, ControlPlan, ControllerState] | None = None
        with ExitStack() as stack:
            self._recorder = stack.enter_context(closing(PowerRecorder(jetson, settings.log))) if settings.log else None
            if policy := settings.policy:
                actuator = stack.enter_context(closing(Actuator(jetson, policy, settings.allow_mode_switch)))
                plan = self._plan(policy, rates, actuator)
                caps_memory = policy.memory_mhz is not None and self._cap_memory(plan, actuator)
                plan = _as_the_board_is(plan, actuator)
                self._control = actuator, plan, ControllerState.first(plan, time.monotonic())
                self._announce(plan, actuator, caps_memory)
            self._thread = threading.Thread(target=self._run, args=[stack.pop_all()], name="governor", daemon=True)
            atexit.register(self.close)
            self._thread.start()

    def prefilling(self, tokens: int, rate: float, rate_floor: float = 0) -> None:
        self._tell(Work("prefill", time.monotonic(), rate, rate_floor, tokens))

    def decoding(self) -> float | None:
        """Note that a decode step begins. Returns the rung to which the rate is lowered, if it is."""
        self._last_token = now = time.monotonic()
        work = self._work
        if work.phase == "prefill":
            self._tell(work._replace(phase="decode", since=now, prefill_s=now - work.since))
        return self.decision.rate

    def count(self, rate: float, seconds: float, equivalent_rate: float | None = None) -> None:
        """Note a token, with the rate at which its row ran. That one is logged.

        For drafts and batches, the controller goes by the `equivalent_rate` at which a lone row reads as many bytes.
        """
        if not self._closing:
            self._counted.append(_Token(rate, seconds, rate if equivalent_rate is None else equivalent_rate))

    def resting(self) -> None:
        self._tell(Work("idle", time.monotonic(), self._work.rate))

    def energy(self) -> Energy:
        """Return the joules so far, carried on from the latest reading, so that no caller waits for the sensor."""
        latest = self._energy
        return latest.after(time.monotonic(), latest.watts)

    def close(self) -> None:
        """Stop the thread. It restores the board itself, so a second Ctrl-C cannot cut that short."""
        self._closing = True
        self._wake.set()
        self._thread.join()
        atexit.unregister(self.close)

    def _tell(self, work: Work) -> None:
        self._work = work
        self._wake.set()

    def _plan(self, policy: Policy, rates: Rates, actuator: Actuator) -> ControlPlan:
        steps = self.jetson.clock.steps if actuator.sets_clock else (actuator.ceiling_mhz,)
        model = BoardModel.of(self.jetson.profile, mode=self.jetson.present_mode())
        return ControlPlan(policy, rates, model, steps, actuator.ceiling_mhz, actuator.floor_mhz)

    def _cap_memory(self, plan: ControlPlan, actuator: Actuator) -> bool:
        """Choose the memory's cap for requests. False where it cannot be set: the governor goes on without it."""
        if obstacle := actuator.why_no_memory_cap() or why_no_auto_memory(plan.policy, self.jetson.profile):
            actuator.notes.append(f"the memory's clock is not capped as asked, since {obstacle}")
            return False
        assert self.jetson.memory
        actuator.cap_memory_at(choose_memory_step(_as_the_board_is(plan, actuator), self.jetson.memory.steps))
        self._log(f"memory {actuator.memory_mhz:g} MHz", f"the policy asks for {plan.policy.memory_mhz}")
        return True

    def _announce(self, plan: ControlPlan, actuator: Actuator, caps_memory: bool) -> None:
        policy = plan.policy
        logger.info("%s", plan.describe(self._rails, actuator.sets_clock, caps_memory))
        if isinstance(policy, Cap) and self._recorder:
            self._recorder.cap(policy.watts, self._rails)
        notes = actuator.notes
        notes += plan.notes()
        if isinstance(policy, Cap) and not self._rails:
            notes.append("it finds no power rails, so requests run at the lowest clock")
        if mhz := self.jetson.clock.throttled_mhz():
            notes.append(f"the kernel holds the GPU to {mhz:g} MHz until the board cools")
        self._pass_on_notes(policy, actuator)

    def _pass_on_notes(self, policy: Policy, actuator: Actuator) -> None:
        while actuator.notes:
            self._warn(policy, actuator.notes.pop(0))

    def _run(self, held: ExitStack) -> None:
        try:
            with held:
                while not self._closing:
                    self._tick()
                    self._wake.wait(TICK_S)
                    self._wake.clear()
                self._read()  # so that the log has the last tokens
        except Exception as error:  # generation goes on, ungoverned
            logger.error("The governor stopped: %s. Run `dsa-edge power restore`.", str(error).rstrip("."))
        finally:
            self._closing = True
            self.decision = Decision()
            self._energy = self._energy.after(time.monotonic(), None)

    def _read(self) -> Reading:
        total = self.jetson.total_rails
        watts = self.jetson.sensors.watts({*self._rails, *total})
        work = self._work
        now = time.monotonic()
        self._energy = self._energy.after(now, total_watts(watts, total))
        if self._control and now - self._thermal_read >= _THERMAL_S:
            self._thermal_read = now
            self._headroom_c = self.jetson.sensors.headroom_c()
        if work.phase == "decode" and now - self._last_token > _STALL_S:
            work = Work("idle", self._last_token + _STALL_S, work.rate)
        counted = [self._counted.popleft() for _ in range(len(self._counted))]
        if self._recorder and counted:
            self._recorder.count(len(counted), sum(token.rate for token in counted) / len(counted), self._bits)
        rate = sum(token.equivalent_rate for token in counted) / max(len(counted), 1)
        seconds = sum(token.seconds for token in counted)
        return Reading(now, work, total_watts(watts, self._rails), self._headroom_c, len(counted), seconds, rate)

    def _tick(self) -> None:
        reading = self._read()
        if self._control is None:
            return
        actuator, plan, state = self._control
        plan = _as_the_board_is(plan, actuator)
        state = control.step(plan, state, reading)
        self._control = actuator, plan, state
        decision = state.decision if actuator.sets_clock else state.decision._replace(mhz=None, ceiling_mhz=None)
        if _in_words(decision) != _in_words(self.decision):
            self._log(_in_words(decision), decision.reason)
        self.decision = decision
        if state.power.fault:
            self._energy = self._energy.after(reading.time, None)
        for fault in decision.faults:
            self._warn(plan.policy, fault)
        try:
            for news in actuator.apply(decision, reading.time):
                self._log("board", news)
        except OSError as error:
            self._warn(plan.policy, f"the clock was not set ({error})")
        self._pass_on_notes(plan.policy, actuator)

    def _warn(self, policy: Policy, trouble: str) -> None:
        message = f"Policy {policy.name}: {trouble}."
        if time.monotonic() - self._warned.get(message, -math.inf) > _WARN_AGAIN_S:
            self._warned[message] = time.monotonic()
            logger.warning("%s", message)
            self._log(WARNING, message)

    def _log(self, decision: str, reason: str) -> None:
        if self._recorder:
            self._recorder.event(decision, reason)


def _in_words(decision: Decision) -> str:
    if decision.ceiling_mhz:
        return f"up to {decision.ceiling_mhz:g} MHz"
    clock = f"{decision.mhz:g} MHz" if decision.mhz else "clock left alone"
    return f"{clock}, rate {decision.rate:g}" if decision.rate and decision.stage == "work" else clock


def _as_the_board_is(plan: ControlPlan, actuator: Actuator) -> ControlPlan:
    if (actuator.floor_mhz, actuator.ceiling_mhz) != (plan.floor_mhz, plan.ceiling_mhz):
        plan = replace(plan, floor_mhz=actuator.floor_mhz, ceiling_mhz=actuator.ceiling_mhz)
    mhz = actuator.memory_mhz
    return plan.with_memory(mhz) if mhz and mhz != plan.model.memory_mhz else plan
