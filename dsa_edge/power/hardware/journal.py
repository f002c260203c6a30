"""The only way in which the board is changed: under a lock, and after noting on disk how it was found."""

import fcntl
import os
import shutil
import time
from contextlib import suppress

import psutil
from pydantic import BaseModel, ValidationError

from dsa_edge.errors import DsaEdgeError, explain
from dsa_edge.files import PARTIAL, sync, write_file
from dsa_edge.power.hardware.clocks import Limits, MemoryClock
from dsa_edge.power.hardware.jetson import Jetson
from dsa_edge.power.hardware.nvpmodel import SWITCH_TIMEOUT_S, PowerMode
from dsa_edge.power.hardware.sysfs import in_root, read_word

STATE = "var/lib/dsa-edge"  # not under /run: a mode outlasts a reboot, so the journal must too
_JOURNAL = "journal.json"
PERMISSION_FIX = "Run as root, or install the rules that docs/power.md describes."


class BoardBusyError(DsaEdgeError):
    """A live process holds the board's lock."""


class BoardJournal(BaseModel):
    version: int = 1
    boot_id: str | None
    mode: str | None
    limits: Limits
    tried: list[str] = []  # modes that were asked for since
    conf: str | None = None  # the nvpmodel file that those names are from
    memory_mhz: float | None = None  # the cap on the memory's clock
    memory_capped: bool = False  # whether that cap was written since
    memory_file: str | None = None  # that holds it. Version 0.1.0 names none, and took the first of the usual files


def may_write(jetson: Jetson) -> bool:
    state = in_root(jetson.root, STATE)
    nearest = next(folder for folder in (state, *state.parents) if folder.exists())
    return jetson.clock.writable and os.access(nearest, os.W_OK)


def has_journal(jetson: Jetson) -> bool:
    return (in_root(jetson.root, STATE) / _JOURNAL).exists()


def is_changed(jetson: Jetson) -> bool:
    """Whether the board differs from its journal. A governor at rest keeps one, and has changed nothing."""
    path = in_root(jetson.root, STATE) / _JOURNAL
    try:
        journal = BoardJournal.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return path.exists()
    if journal.tried or journal.limits != jetson.requested_limits():
        return True
    return journal.memory_capped and journal.memory_mhz != jetson.memory_cap_mhz()


class BoardTransaction:
    """The right to change the board, which one process holds. Call `restore` first, for what a killed holder left."""

    def __init__(self, jetson: Jetson) -> None:
        if not may_write(jetson):
            raise DsaEdgeError(f"This user may not change the GPU's clock. {PERMISSION_FIX}")
        self._jetson = jetson
        folder = in_root(jetson.root, STATE)
        self._path = folder / _JOURNAL
        self._journal: BoardJournal | None = None
        self._found_limits: Limits | None = None  # as the holder read them, before a thermal limit could hide them
        folder.mkdir(parents=True, exist_ok=True)
        self._lock = os.open(folder, os.O_RDONLY)
        try:
            self._take_lock()
        except BaseException:
            self.close()
            raise
        for leftover in folder.glob(f"{PARTIAL}*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def set_limits(self, limits: Limits) -> None:
        self._note()
        self._jetson.clock.set_limits(limits)

    def cap_memory(self, mhz: float) -> None:
        assert self._jetson.memory
        self._note(memory=True)
        self._jetson.memory.set_cap(mhz)

    def switch(self, mode: PowerMode) -> None:
        self._note(mode.name)
        self._jetson.nvpmodel.switch(mode, [self._lock])

    def amend(self, limits: Limits | None = None, memory_mhz: float | None = None) -> None:
        """Note what the board is without its holder. A journal that returns to another mode keeps what it has."""
        self._found_limits = limits or self._found_limits
        journal = self._journal
        if journal and not journal.tried:
            found = {"limits": limits or journal.limits, "memory_mhz": memory_mhz or journal.memory_mhz}
            self._write(journal.model_copy(update=found))

    def forget(self) -> None:
        """Drop the journal, so that the board's present state is the one to return to."""
        self._journal = None
        self._found_limits = None
        self._path.unlink(missing_ok=True)
        sync(self._path.parent)

    def restore(self) -> str | None:
        """Undo what the journal covers, and say what that was. If it fails, the journal stays."""
        if not self._path.exists():
            return None
        try:
            journal = BoardJournal.model_validate_json(self._path.read_bytes())
        except ValidationError as error:
            raise DsaEdgeError(
                f"{self._path} is damaged ({explain(error)}). Delete it, and set the mode with nvpmodel."
            ) from error
        nvpmodel = self._jetson.nvpmodel
        name = nvpmodel.current_name()
        if name not in (journal.mode, *journal.tried) or journal.conf not in (None, nvpmodel.conf):
            self.forget()
            return f"nothing, since someone has set {name} in the meantime"
        same_boot = journal.boot_id == self._boot_id()
        restored = []
        try:
            if journal.mode and (name != journal.mode or (journal.tried and same_boot)):  # a switch may have half run
                nvpmodel.switch(nvpmodel.named(journal.mode), [self._lock])
                restored.append(f"the mode {journal.mode}")
        finally:
            if same_boot:  # a boot resets the clocks
                self._jetson.clock.set_limits(journal.limits)
                restored.append(f"GPU limits of {journal.limits.low:g} to {journal.limits.high:g} MHz")
                restored += self._restore_memory(journal)
        self.forget()
        return " and ".join(restored) or "nothing, since the board has rebooted"

    def close(self) -> None:
        os.close(self._lock)

    def _restore_memory(self, journal: BoardJournal) -> list[str]:
        """Put the memory's cap back. A switch of mode writes it too, so it may have replaced the user's."""
        memory = MemoryClock.find(self._jetson.root, [journal.memory_file] if journal.memory_file else [])
        found = journal.memory_mhz
        if not (memory and found and (journal.memory_capped or journal.tried)) or memory.cap_mhz() == found:
            return []
        memory.set_cap(found)
        return [f"a memory cap of {found:g} MHz"]

    def _note(self, trying: str | None = None, memory: bool = False) -> None:
        jetson = self._jetson
        journal = self._journal
        if journal is None:
            journal = BoardJournal(
                boot_id=self._boot_id(),
                mode=jetson.nvpmodel.current_name(),
                limits=self._found_limits or jetson.requested_limits(),
                conf=jetson.nvpmodel.conf,
                memory_mhz=jetson.memory_cap_mhz(),
                memory_file=jetson.memory.name if jetson.memory else None,
            )
        if memory and not journal.memory_capped:
            journal = journal.model_copy(update={"memory_capped": True})
        if trying and trying not in journal.tried:
            journal = journal.model_copy(update={"tried": [*journal.tried, trying]})
        if journal is not self._journal:
            self._write(journal)

    def _write(self, journal: BoardJournal) -> None:
        write_file(self._path, journal.model_dump_json().encode())
        self._journal = journal

    def _boot_id(self) -> str | None:
        return read_word(in_root(self._jetson.root, "proc/sys/kernel/random/boot_id"))

    def _take_lock(self) -> None:
        """Lock the board. A dead holder's nvpmodel may still have the lock, and is waited for."""
        holder_path = self._path.with_name("holder")
        deadline = time.monotonic() + SWITCH_TIMEOUT_S
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                holder_path.unlink(missing_ok=True)
                with suppress(OSError):  # it serves messages alone, and a full disk must not block a restore
                    holder_path.write_text(str(os.getpid()))
                return
            holder = read_word(holder_path) or "unknown"
            if (holder.isdecimal() and psutil.pid_exists(int(holder))) or time.monotonic() > deadline:
                raise BoardBusyError(f"Another governor is running (process {holder}). Stop it first.")
            time.sleep(0.01)
