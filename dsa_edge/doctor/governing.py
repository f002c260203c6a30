"""The parts of `doctor --full` that read and change the board's clocks."""

from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import psutil

from dsa_edge.backends import select
from dsa_edge.backends.cuda import CudaBackend
from dsa_edge.bundle.store import open_bundle
from dsa_edge.doctor.comparison import Figure, beside_plan
from dsa_edge.doctor.finding import Finding
from dsa_edge.doctor.isolation import SEND_IT
from dsa_edge.doctor.measures import jetson_at_hand, planned, time_reading
from dsa_edge.evaluate.policies import CONTEXT, check_policies
from dsa_edge.power.hardware.jetson import Jetson
from dsa_edge.power.hardware.journal import PERMISSION_FIX, BoardBusyError, BoardTransaction, has_journal, may_write
from dsa_edge.power.hardware.status import board_status

_DYING_S = 5
_STOP_IT = "Stop the service while this runs."


def read_board() -> Iterator[Finding]:
    if (jetson := jetson_at_hand()) is None:
        yield Finding("clocks", "skipped", "not a Jetson")
        return
    found = board_status(jetson)
    memory = f"memory up to {found['memory_cap_mhz']:g} MHz" if jetson.memory else "no cap on the memory was found"
    power = f"{found['total_watts']:.1f} W" if found["total_watts"] else "no power reading"
    detail = f"mode {found['mode'] or 'not set'}, GPU up to {found['max_mhz']:g} MHz, {memory}, {power}"
    if found["changed"]:
        fix = f"{_STOP_IT} If no governor is running, use `dsa-edge power restore`."
        yield Finding("clocks", "warning", f"{detail}; a governor has changed them", fix, found)
    else:
        yield Finding("clocks", "ok", detail, None, found)


def check_power(path: Path, reserve: int, seconds: float) -> Iterator[Finding]:
    """`power check`, with each trial beside the estimate for the clock that it ran at."""
    if (jetson := (yield from _board_to_change("power check"))) is None:
        return
    bundle, name = open_bundle(path), "onnxruntime" if select.why_no_cuda() else "cuda"
    with closing(select.open_on_bundle(name, bundle, CONTEXT, reserve)) as backend:
        for trial in check_policies(jetson, bundle.manifest, backend, seconds):
            plan = planned(bundle, backend, CONTEXT, trial.mhz)
            mode = plan.modes[trial.mode] if plan else None
            figures = [
                Figure("tokens_per_s", "tokens/s", trial.tokens_per_s, mode.tokens_per_s if mode else None),
                Figure("watts", "W", trial.watts, mode.watts if mode else None),
            ]
            setting = f"at {trial.mhz or 0:g} MHz" + f"; expected: {trial.expected}" * bool(trial.expected)
            found = beside_plan(f"policy {trial.policy}, {trial.mode}", figures, setting, limits=trial.limits)
            yield found if trial.ok else replace(found, status="fault", fix=SEND_IT)


def check_memory_cap(path: Path, reserve: int) -> Iterator[Finding]:
    """The read ceiling with the memory one step slower. The cap's file cannot show that the clock obeys it."""
    check = "memory cap"
    if (jetson := (yield from _board_to_change(check, memory=True))) is None:
        return
    found = jetson.memory_cap_mhz() or 0
    lower = max((step for step in (jetson.memory.steps if jetson.memory else ()) if step < found), default=None)
    if (obstacle := select.why_no_cuda()) or lower is None:
        yield Finding(check, "skipped", obstacle or "no lower step of the memory's clock is known")
        return
    bundle = open_bundle(path)
    with closing(BoardTransaction(jetson)) as transaction, closing(select.open_gpu()) as gpu:
        backend = CudaBackend(bundle.graph, 2, gpu, reserve)
        try:
            transaction.cap_memory(lower)
            held = jetson.memory_cap_mhz()
            timed = time_reading(f"read ceiling, memory at {lower:g} MHz", bundle, backend)
        finally:
            transaction.restore()
    after = jetson.memory_cap_mhz()
    detail = f"asked for {lower:g} MHz, read back {held or 0:g}, and left it at {after or 0:g} (it was {found:g})"
    yield Finding(check, "ok", detail) if (held, after) == (lower, found) else Finding(check, "fault", detail, SEND_IT)
    yield timed


def restore_board() -> Iterator[Finding]:
    """For a part that was killed while it held the clocks. It keeps the lock until it is quite dead."""
    if (jetson := jetson_at_hand()) and has_journal(jetson) and may_write(jetson):
        psutil.wait_procs(psutil.Process().children(), _DYING_S)
        with suppress(BoardBusyError), closing(BoardTransaction(jetson)) as transaction:  # a live governor's is its own
            yield Finding("restore", "ok", f"restored {transaction.restore()}")


def _board_to_change(check: str, memory: bool = False) -> Generator[Finding, None, Jetson | None]:
    """Returns the board, free of what a dead governor left, or else reports why its clocks cannot be changed."""
    if (jetson := jetson_at_hand()) is None:
        yield Finding(check, "skipped", "not a Jetson")
    elif not may_write(jetson) or (memory and jetson.memory and not jetson.memory.writable):
        yield Finding(check, "warning", "not run, since this user may not change that clock", PERMISSION_FIX)
    else:
        try:
            with closing(BoardTransaction(jetson)) as transaction:
                transaction.restore()
            return jetson
        except BoardBusyError:
            yield Finding(check, "warning", "not run, since another governor is running", _STOP_IT)
    return None
