"""Carries the controller's decisions out on the board: the clocks' limits and, if allowed, the mode.

Whatever it changes for a request it puts back afterwards. What others set while it holds nothing is how the board is
found from then on.
"""

import logging
import math
from contextlib import closing

from dsa_edge.errors import DsaEdgeError
from dsa_edge.power.dvfs.policy import AUTO, Activation, Policy
from dsa_edge.power.hardware.clocks import Limits, snap_down, snap_up
from dsa_edge.power.hardware.jetson import Jetson
from dsa_edge.power.hardware.journal import PERMISSION_FIX, BoardTransaction, may_write
from dsa_edge.power.hardware.nvpmodel import PowerMode, same_mode
from dsa_edge.power.signals import Decision

MODE_DWELL_S = 10.0  # between two of a policy's own modes, and between tries at returning to the one found
_CHECK_S = 1.0  # between looks at whether someone else has written

logger = logging.getLogger(__name__)


class Actuator:
    def __init__(self, jetson: Jetson, policy: Policy, allow_mode_switch: bool) -> None:
        self._jetson = jetson
        self._policy = policy
        self.notes: list[str] = []  # why it cannot act. The governor takes them from here
        self._switched_away = False  # from the mode that was found
        self._memory_step: float | None = None  # that the policy caps the memory's clock at
        self._checked = -math.inf
        self._switched = -math.inf
        self._return_failed = -math.inf
        self._transaction = BoardTransaction(jetson) if may_write(jetson) else None
        try:
            restored = self._transaction and self._transaction.restore()
            if restored:
                logger.warning("An earlier governor did not end cleanly. Restored %s.", restored)
            self._read_board()
            self._modes = self._choose_modes(allow_mode_switch)
        except BaseException:
            if self._transaction:
                self._transaction.close()
            raise
        if fault := jetson.nvpmodel.conf_fault:
            self.notes.append(f"{fault}, so the clock's present limits stand in for the mode's")
        if not self._transaction and (policy.kind != "shared" or policy.floor_mhz):
            self.notes.append(f"this user may not change the clock, so it is left alone. {PERMISSION_FIX[:-1]}")

    @property
    def sets_clock(self) -> bool:
        return self._transaction is not None

    @property
    def ceiling_mhz(self) -> float:
        """The highest clock that a request may get."""
        coming = self._coming_mode()
        return coming.gpu_mhz if coming else self._cap()

    @property
    def floor_mhz(self) -> float:
        """The mode's lowest clock, or with no mode the minimum found, unless jetson_clocks raised that to the top."""
        if self._mode:
            return self._mode.gpu_floor_mhz
        return self._free.low if self._free.low < self._free.high else 0

    @property
    def memory_ceiling_mhz(self) -> float | None:
        """The memory's cap that a request would meet without the policy's own. None where no file caps it."""
        memory = self._jetson.memory
        if memory is None or self._free_memory is None:
            return None
        if coming := self._coming_mode():
            return min(coming.memory_mhz, max(memory.steps, default=self._free_memory))
        return min(self._free_memory, self._mode.memory_mhz if self._mode else math.inf)

    @property
    def memory_mhz(self) -> float | None:
        """The memory's cap that a request meets, whoever sets it."""
        ceiling = self.memory_ceiling_mhz
        return ceiling and min(ceiling, self._memory_step or math.inf)

    def why_no_memory_cap(self) -> str | None:
        memory = self._jetson.memory
        if memory is None:
            return "this board has no file that caps it"
        if not memory.steps:
            return "its steps are not known"
        return None if self._transaction and memory.writable else f"this user may not cap it. {PERMISSION_FIX[:-1]}"

    def cap_memory_at(self, mhz: float) -> None:
        """Set the cap for requests. It only ever lowers the one found, so the mode's holds, and so does a user's."""
        self._memory_step = mhz

    def apply(self, decision: Decision, now: float) -> list[str]:
        """Bring the board to the decision. Returns what happened to it besides, for the log."""
        transaction = self._transaction
        if transaction is None:
            return []
        resting = decision.stage == "rest"
        settled = (
            self._limits(decision) == self._written
            and self._mode_to_take(decision, now) is None
            and not (resting and self._may_return(now))
            and self._memory_cap(decision) == self._written_memory
        )
        if settled and now - self._checked < _CHECK_S:
            return []
        self._checked = now
        news = [self._notice_others(transaction)]
        if mode := self._mode_to_take(decision, now):
            news.append(self._switch(transaction, mode, now))
        elif resting and self._may_return(now):
            news.append(self._return(transaction, now))
        news.append(self._set_limits(transaction, self._limits(decision)))
        self._set_memory_cap(transaction, self._memory_cap(decision))
        return list(filter(None, news))

    def close(self) -> None:
        if self._transaction:
            with closing(self._transaction):
                try:
                    self._notice_others(self._transaction)
                finally:
                    self._transaction.restore()

    def _read_board(self) -> None:
        """Take the board for what it is without the governor's limits and cap."""
        self._mode = self._jetson.nvpmodel.current()
        self._free = self._jetson.requested_limits()
        self._free_memory = self._jetson.memory_cap_mhz()
        self._written: Limits | None = None
        self._written_memory: float | None = None
        if self._transaction:
            self._transaction.amend(limits=self._free)

    def _coming_mode(self) -> PowerMode | None:
        high = self._modes.get("high")
        return None if high == self._mode else high

    def _cap(self) -> float:
        return min(self._free.high, self._mode.gpu_mhz if self._mode else math.inf)

    def _limits(self, decision: Decision) -> Limits | None:
        """Choose the GPU's limits. None leaves them as they were found."""
        steps = self._jetson.clock.steps

        def allowed(mhz: float) -> float:
            return snap_down(min(max(mhz, snap_up(self.floor_mhz, steps)), self._cap()), steps)

        if decision.mhz:
            return Limits(allowed(decision.mhz), allowed(decision.mhz))
        if decision.ceiling_mhz:
            high = allowed(decision.ceiling_mhz)
            return Limits(min(self._free.low, high), high)
        if decision.stage == "work" and self._policy.floor_mhz:
            return Limits(max(self._free.low, allowed(snap_up(self._policy.floor_mhz, steps))), self._free.high)
        return None

    def _set_limits(self, transaction: BoardTransaction, limits: Limits | None) -> str | None:
        clock = self._jetson.clock
        before = self._written
        if limits is None:
            if before:
                transaction.set_limits(self._free)
                self._written = None
            return None
        # A thermal limit can make the old limits read back like the new ones, so new ones are always written.
        if limits == before == clock.limits():
            return None
        self._written = limits  # first, so that limits which were half written are put back too
        transaction.set_limits(limits)
        found = clock.limits()
        if found != limits and limits != before:
            return f"asked for {limits.high:g} MHz, and the driver holds {found.low:g} to {found.high:g}"
        return None

    def _memory_cap(self, decision: Decision) -> float | None:
        """Choose the memory's cap, which work sets and a pause keeps. None leaves it as it was found."""
        if decision.stage == "pause":
            return self._written_memory
        if decision.stage == "rest" or not (self._memory_step and self._free_memory):
            return None
        mhz = min(self._memory_step, self._mode.memory_mhz if self._mode else math.inf)
        return mhz if mhz < self._free_memory else None

    def _set_memory_cap(self, transaction: BoardTransaction, mhz: float | None) -> None:
        if mhz == self._written_memory:
            return
        assert self._free_memory
        if mhz is None:
            transaction.cap_memory(self._free_memory)
            self._written_memory = None
            return
        try:
            transaction.cap_memory(mhz)
        except OSError as error:
            obstacle = f"its cap was not set ({error})"
        else:
            self._written_memory = held = self._jetson.memory_cap_mhz()
            if held == mhz:
                return
            obstacle = f"the driver holds {held or 0:g} MHz in place of {mhz:g}"
        self._memory_step = None
        self.notes.append(f"the memory's clock is not capped as asked, since {obstacle}")

    def _mode_to_take(self, decision: Decision, now: float) -> PowerMode | None:
        wanted = self._modes.get(decision.level or "high", self._modes.get("high"))
        if decision.stage != "work" or wanted == self._mode:
            return None
        return wanted if now - self._switched >= MODE_DWELL_S else None

    def _may_return(self, now: float) -> bool:
        return self._switched_away and now - self._return_failed >= MODE_DWELL_S

    def _switch(self, transaction: BoardTransaction, mode: PowerMode, now: float) -> str:
        self._set_limits(transaction, None)  # so that what is read afterwards is nvpmodel's doing alone
        self._switched = now
        self._switched_away = True
        try:
            transaction.switch(mode)
            return f"switched to {mode.name}"
        except DsaEdgeError as error:
            self._modes = {}
            self.notes.append(f"{str(error).rstrip('.')}. The governor goes on without switching modes")
            return f"did not switch to {mode.name}"
        finally:
            self._read_board()

    def _return(self, transaction: BoardTransaction, now: float) -> str | None:
        """Go back to the mode that was found, with the limits and the cap that were found in it."""
        try:
            restored = transaction.restore()
        except DsaEdgeError as error:
            self._modes = {}
            self._return_failed = now
            self.notes.append(f"{str(error).rstrip('.')}. The governor keeps trying to put that mode back")
            return None
        finally:
            self._read_board()
        self._switched = -math.inf
        self._switched_away = False
        return restored and f"restored {restored}"

    def _notice_others(self, transaction: BoardTransaction) -> str | None:
        """Adopt what someone else has set as the state to leave. Their mode or memory cap outranks the policy's."""
        jetson = self._jetson
        mode = jetson.nvpmodel.current()
        if mode != self._mode:
            if self._written and self._shows(self._written):  # ours were written over nvpmodel's
                jetson.clock.set_limits(jetson.mode_limits(mode))
            self._modes = {}
            self._memory_step = None
            self._switched_away = False
            transaction.forget()
            self._read_board()
            return f"someone else set {mode.name if mode else 'no mode'}"
        news = None
        moved = self._written is None and not self._shows(self._free)
        limits = jetson.requested_limits() if moved else self._free
        if limits != self._free:
            self._free = limits
            transaction.amend(limits=limits)
            news = f"someone else set GPU limits of {limits.low:g} to {limits.high:g} MHz"
        mhz = jetson.memory_cap_mhz()
        if mhz and mhz != (self._written_memory or self._free_memory):
            self._free_memory = mhz
            self._written_memory = None
            self._memory_step = None
            transaction.amend(memory_mhz=mhz)
            news = "someone else set the memory's cap"
        return news

    def _shows(self, limits: Limits) -> bool:
        """Whether the driver reports these limits, as far as a thermal limit lets them be seen."""
        clock = self._jetson.clock
        throttled = clock.throttled_mhz() or math.inf
        return clock.limits() == Limits(min(limits.low, throttled), min(limits.high, throttled))

    def _choose_modes(self, allowed: bool) -> dict[str, PowerMode]:
        """Choose a mode for each level of the activation policy. The other policies have only a high one."""
        policy = self._policy
        nvpmodel = self._jetson.nvpmodel
        asked = {"high": (policy.nvpmodel, math.inf)}
        if isinstance(policy, Activation) and not policy.nvpmodel:
            asked = {"low": (policy.low_nvpmodel, policy.low_mhz), "high": (policy.high_nvpmodel, policy.high_mhz)}
        if not any(name for name, _ in asked.values()):
            return {}
        names = [name for name, _ in asked.values() if name and name != AUTO]
        current = self._mode
        if not allowed:
            if current:
                self._note_unused_modes(names, current)
            return {}
        named = {name: nvpmodel.named(name) for name in names}
        if current is None:
            self.notes.append("the board has no mode to return to, so none is switched to")
            return {}
        modes = {
            level: self._best_for(mhz, current) if name == AUTO else named.get(name or "", current)
            for level, (name, mhz) in asked.items()
        }
        if rebooting := [mode.name for mode in modes.values() if mode.needs_reboot(current)]:
            self.notes.append(f"{rebooting[0]} cannot follow {current.name} without a reboot, so the mode stays")
        elif not (self._transaction and nvpmodel.writable):
            self.notes.append("switching modes needs root, so the mode stays")
        else:
            return modes
        return {}

    def _note_unused_modes(self, names: list[str], current: PowerMode) -> None:
        for name in sorted(set(names)):
            if not any(same_mode(name, mode.name) for mode in self._jetson.nvpmodel.modes):
                self.notes.append(f"it names the mode {name}, which this board lacks")
            elif not same_mode(name, current.name):
                self.notes.append(f"it names the mode {name}, which needs --allow-mode-switch")

    def _best_for(self, mhz: float, current: PowerMode) -> PowerMode:
        """Choose, of the modes that need no reboot, the tightest that allows a clock, or else the loosest."""
        steps = self._jetson.clock.steps

        def misfit(mode: PowerMode) -> tuple[bool, float, bool]:
            room = snap_down(mode.gpu_mhz, steps) - snap_down(mhz, steps)
            return room < 0, abs(room), mode != current

        return min((mode for mode in self._jetson.nvpmodel.modes if not mode.needs_reboot(current)), key=misfit)
