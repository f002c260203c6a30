"""Carries the controller's decisions out on the board: the clock's limits and, if allowed, the mode."""

import logging
import math
from contextlib import closing

from dsa_edge.errors import DsaEdgeError
from dsa_edge.power.custody import PERMISSION_FIX, Custody, may_write
from dsa_edge.power.devfreq import Limits, snap_down
from dsa_edge.power.jetson import Jetson
from dsa_edge.power.nvpmodel import PowerMode
from dsa_edge.power.policy import AUTO, Activation, Policy
from dsa_edge.power.signals import Decision

MODE_DWELL_S = 10.0  # a switch takes seconds
_CHECK_S = 1.0  # between looks at whether someone else has written

logger = logging.getLogger(__name__)


class Actuator:
    def __init__(self, jetson: Jetson, policy: Policy, allow_mode_switch: bool) -> None:
        self._jetson, self._policy = jetson, policy
        self.notes: list[str] = []  # why it cannot act
        self._custody = Custody(jetson) if may_write(jetson) else None
        try:
            if self._custody and (restored := self._custody.restore()):
                logger.warning("An earlier governor did not end cleanly. Restored %s.", restored)
            self._mode, self._free = jetson.nvpmodel.current(), jetson.clock.limits()  # as they are without us
            self._written: Limits | None = None
            self._checked = self._switched = -math.inf
            self._modes = self._choose_modes(allow_mode_switch)
            if policy.nvpmodel and self._modes:
                self._switch(self._modes["high"])
        except BaseException:
            if self._custody:
                self._custody.close()
            raise
        if not self._custody and (policy.kind != "shared" or policy.floor_mhz):
            self.notes.append(f"this user may not change the clock, so it is left alone. {PERMISSION_FIX[:-1]}")

    @property
    def sets_clock(self) -> bool:
        return self._custody is not None

    @property
    def ceiling_mhz(self) -> float:
        high = self._modes.get("high")
        return high.gpu_mhz if high and high != self._mode else self._cap()

    def apply(self, decision: Decision, now: float) -> str | None:
        """Says what became of the mode, if anything did."""
        due, news = now - self._checked >= _CHECK_S, None
        wanted = self._modes.get(decision.level or "")
        switching = wanted not in (None, self._mode) and now - self._switched >= MODE_DWELL_S
        if self._custody is None or not (due or switching or self._limits(decision) != self._written):
            return None
        self._checked = now
        if (mode := self._jetson.nvpmodel.current()) != self._mode:
            news = self._adopt(mode, self._custody)
        elif switching and wanted:
            self._switched, news = now, self._switch(wanted)
        if (limits := self._limits(decision)) and limits != self._jetson.clock.limits():
            self._custody.set_limits(limits)
            if (found := self._jetson.clock.limits()) != limits and limits != self._written:
                news = f"asked for {limits.high:g} MHz, and the driver holds {found.low:g} to {found.high:g}"
        self._written = limits
        return news

    def close(self) -> None:
        if self._custody:
            with closing(self._custody):
                self._custody.restore()

    def _cap(self) -> float:
        return min(self._free.high, self._mode.gpu_mhz if self._mode else math.inf)

    def _limits(self, decision: Decision) -> Limits | None:
        steps, floor = self._jetson.clock.steps, self._policy.floor_mhz
        if decision.mhz:
            return Limits(*[snap_down(min(decision.mhz, self._cap()), steps)] * 2)
        if floor:
            wanted = min((step for step in steps if step >= floor), default=steps[-1])
            return Limits(max(self._free.low, snap_down(min(wanted, self._cap()), steps)), self._free.high)
        return None

    def _switch(self, mode: PowerMode) -> str:
        assert self._custody
        if mode == self._mode:
            return f"the mode is {mode.name}"
        try:
            self._custody.set_limits(self._free)  # so that what is read afterwards is nvpmodel's doing alone
            self._custody.switch(mode)
            return f"switched to {mode.name}"
        except DsaEdgeError as error:
            self._modes = {}
            logger.warning("%s The governor goes on without switching modes.", error)
            return str(error)
        finally:
            self._mode, self._free = self._jetson.nvpmodel.current(), self._jetson.clock.limits()

    def _adopt(self, mode: PowerMode | None, custody: Custody) -> str:
        """The user's own choice of mode outranks the policy's, and is what will be left behind."""
        clock, self._modes = self._jetson.clock, {}
        if clock.limits() == self._written:
            clock.set_limits(Limits(clock.steps[0], snap_down(mode.gpu_mhz if mode else math.inf, clock.steps)))
        self._mode, self._free = mode, clock.limits()
        custody.forget()
        return f"someone else set {mode.name if mode else 'no mode'}"

    def _choose_modes(self, allowed: bool) -> dict[str, PowerMode]:
        """By the activation policy's level. The others have only a high one."""
        policy, nvpmodel = self._policy, self._jetson.nvpmodel
        asked = {"high": (policy.nvpmodel, math.inf)}
        if isinstance(policy, Activation) and not policy.nvpmodel:
            asked = {"low": (policy.low_nvpmodel, policy.low_mhz), "high": (policy.high_nvpmodel, policy.high_mhz)}
        if not any(name for name, _ in asked.values()):
            return {}
        named = {name: nvpmodel.named(name) for name, _ in asked.values() if name and name != AUTO and allowed}
        if (current := self._mode) is None:
            self.notes += ["the board has no mode to return to, so none is switched to"] * allowed
            return {}
        modes = {
            level: self._best_for(mhz, current) if name == AUTO else named.get(name or "", current)
            for level, (name, mhz) in asked.items()
        }
        if not allowed:
            if names := sorted({name for name, _ in asked.values() if name not in (None, AUTO, current.name)}, key=str):
                self.notes.append(f"it names the mode {' and '.join(map(str, names))}, which needs --allow-mode-switch")
        elif rebooting := [mode.name for mode in modes.values() if mode.needs_reboot(current)]:
            self.notes.append(f"{rebooting[0]} cannot follow {current.name} without a reboot, so the mode stays")
        elif not (self._custody and nvpmodel.writable):
            self.notes.append("switching modes needs root, so the mode stays")
        else:
            return modes
        return {}

    def _best_for(self, mhz: float, current: PowerMode) -> PowerMode:
        """Of the modes that need no reboot, the tightest that allows a clock, or else the loosest."""
        steps = self._jetson.clock.steps

        def misfit(mode: PowerMode) -> tuple[bool, float, bool]:
            room = snap_down(mode.gpu_mhz, steps) - snap_down(mhz, steps)
            return room < 0, abs(room), mode != current

        return min((mode for mode in self._jetson.nvpmodel.modes if not mode.needs_reboot(current)), key=misfit)
