"""The parts of `doctor --full`: they measure memory and speed, check what the GPU computes, and try the clocks."""

import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from dsa_edge.backends import select
from dsa_edge.backends.backend import Backend
from dsa_edge.backends.check import routed_states
from dsa_edge.backends.cuda import CudaBackend
from dsa_edge.backends.memory import available_host_bytes
from dsa_edge.backends.tensorrt import builder, library
from dsa_edge.backends.tensorrt.verify import verify_engine
from dsa_edge.bundle.store import Bundle, open_bundle
from dsa_edge.description.architecture import Architecture
from dsa_edge.doctor.finding import Figure, Finding, beside_plan
from dsa_edge.doctor.isolation import SEND_IT
from dsa_edge.doctor.report import try_backend
from dsa_edge.evaluate.planning import PROCESS_BYTES, BoardSetup, Forecast, ModelOutline, fit_on, forecast
from dsa_edge.evaluate.policies import CONTEXT, check_policies
from dsa_edge.evaluate.speed import Benchmark, gpu_use
from dsa_edge.ops.sample import Sampling
from dsa_edge.ops.step import Span
from dsa_edge.power.dvfs.governor import PowerSettings
from dsa_edge.power.hardware.boards import detect_board, is_jetson
from dsa_edge.power.hardware.jetson import Jetson, open_jetson
from dsa_edge.power.hardware.journal import PERMISSION_FIX, BoardBusyError, BoardTransaction, has_journal, may_write
from dsa_edge.power.hardware.status import board_status
from dsa_edge.power.hardware.sysfs import board_root
from dsa_edge.runtime.costs import USUAL_PROMPT
from dsa_edge.runtime.model import load
from dsa_edge.runtime.steering import Steering

STEPS = 64
REPEATS = 3
_UNITS = {"tokens_per_s": "tokens/s", "first_token_s": "s to the first token", "joules_per_token": "J a token"}

_DYING_S = 5
_STOP_IT = "Stop the service while this runs."


def jetson_at_hand() -> Jetson | None:
    return open_jetson(wait_s=0) if is_jetson(board_root()) else None


def timing_context(architecture: Architecture) -> int:
    return min(USUAL_PROMPT + STEPS, architecture.max_context)


def planned(bundle: Bundle, backend: Backend, prompt: int, mhz: float | None = None) -> Forecast | None:
    """Estimate as `plan` does, at the GPU clock `mhz` or else at its cap. None for a CPU or an unknown board."""
    jetson = jetson_at_hand()
    setup = jetson and BoardSetup.of_jetson(jetson)
    if not (setup and setup.mode and isinstance(backend, CudaBackend)):
        return None
    mode = setup.mode.model_copy(update={"gpu_mhz": mhz or setup.mode.gpu_mhz})
    return forecast(ModelOutline.of_bundle(bundle.manifest, drafts=False), replace(setup, mode=mode), prompt)


def measure_memory(path: Path, reserve: int) -> Iterator[Finding]:
    """Measure the fall in available memory as a model starts. A board's GPU takes the system's memory."""
    board = detect_board()
    obstacle = select.why_no_cuda()
    if board is None or obstacle:
        yield Finding("memory use", "skipped", obstacle or "not a known Jetson")
        return
    unused = available_host_bytes() + psutil.Process().memory_full_info().uss
    with load(path, backend="cuda", reserve_memory=reserve) as model:
        used = unused - available_host_bytes()
        context = model.prompts.context
    fit = fit_on(board, model.backend.architecture, context, reserve)
    in_use = Figure("mb", "MB", used / 1e6, (fit.needed.total + PROCESS_BYTES) / 1e6)
    yield beside_plan("memory use", [in_use], f"with Python and CUDA, at a context of {context:,}")
    free = Figure("mb", "MB", unused / 1e6, board.available_mb)
    yield beside_plan("memory free", [free], "before the model started")


def measure_ceiling(path: Path, reserve: int) -> Iterator[Finding]:
    if obstacle := select.why_no_cuda():
        yield Finding("read ceiling", "skipped", obstacle)
        return
    bundle = open_bundle(path)
    with closing(select.open_gpu()) as gpu:
        yield time_reading("read ceiling", bundle, CudaBackend(bundle.graph, 2, gpu, reserve))


def time_reading(check: str, bundle: Bundle, backend: CudaBackend) -> Finding:
    """Measure the read ceiling as the best of a few tries, since the clocks take a moment to rise from rest."""
    measured = max(backend.read_ceiling() for _ in range(REPEATS)) / 1e9
    plan = planned(bundle, backend, 1)
    ceiling = Figure("gb_per_s", "GB/s", measured, plan.read_ceiling_gb_per_s if plan else None)
    return beside_plan(check, [ceiling], f"on {backend.device}", **_clocks())


def _open_backend(bundle: Bundle, context: int, reserve: int) -> "closing[Backend]":
    return closing(select.open_on_bundle("onnxruntime" if select.why_no_cuda() else "cuda", bundle, context, reserve))


def measure_mode(path: Path, reserve: int, mode: str) -> Iterator[Finding]:
    bundle = open_bundle(path)
    with _open_backend(bundle, timing_context(bundle.manifest.architecture), reserve) as backend:
        yield time_mode(f"mode {mode}", bundle, backend, mode)


def time_mode(check: str, bundle: Bundle, backend: Backend, mode: str) -> Finding:
    """Time a mode on a prompt of random tokens. The board is watched for its joules, and not governed."""
    architecture = bundle.manifest.architecture
    sparsity = bundle.manifest.sparsity(mode)
    steps = min(STEPS, timing_context(architecture) // 2)
    prompt = timing_context(architecture) - steps
    benchmark = Benchmark(backend, architecture.vocabulary, prompt)
    steering = None
    with ExitStack() as stack:
        if jetson_at_hand():
            steering = stack.enter_context(closing(Steering.of_bundle(PowerSettings(), bundle.manifest, sparsity)))
        speed = benchmark.measure(sparsity, steps, REPEATS, steering=steering)
        details: dict[str, Any] = {"activation_rate": speed.activation_rate, "runs": speed.runs, **_clocks()}
    if isinstance(backend, CudaBackend):
        by_kernel = mode == bundle.manifest.default_mode and backend.name == "cuda"
        details |= asdict(gpu_use(backend, speed, steps, sparsity, by_kernel))
    plan = planned(bundle, backend, prompt)
    wanted = {**asdict(plan), **asdict(plan.modes[mode])} if plan else {}
    figures = [Figure(key, unit, getattr(speed, key), wanted.get(key)) for key, unit in _UNITS.items()]
    return beside_plan(check, figures, f"after {prompt:,} tokens on {backend.device}", **details)


def _clocks() -> dict[str, Any]:
    """Read the clocks straight after the work, so that a board that was throttled or slow to rise shows it."""
    jetson = jetson_at_hand()
    if jetson is None:
        return {}
    clocks = {"gpu_mhz": jetson.clock.mhz(), "throttled_mhz": jetson.clock.throttled_mhz()}
    return {**clocks, "memory_cap_mhz": jetson.memory_cap_mhz(), "headroom_c": jetson.sensors.headroom_c()}


def check_backend(path: Path, reserve: int, name: str) -> Iterator[Finding]:
    yield try_backend(name, open_bundle(path), reserve)


def check_repeats(path: Path, reserve: int) -> Iterator[Finding]:
    """Check the router and the sampler, which the stored outputs do not reach. A race shows as two runs that differ."""
    if obstacle := select.why_no_cuda():
        yield Finding("router and sampler", "skipped", obstacle)
        return
    bundle = open_bundle(path)
    expected = bundle.expected()
    tokens = expected.tokens
    with closing(select.open_gpu()) as gpu:
        backend = CudaBackend(bundle.graph, len(tokens), gpu, reserve)
        first, second = (routed_states(backend, expected) for _ in range(2))
        last = [Span(tokens[-1:], len(tokens) - 1, logits=[0])]
        likeliest = int(backend.step(last).logits.argmax())
        sampled = backend.step(last, [Sampling()]).tokens[0]
    faults = {
        "routed attention gave values that are not finite": not np.isfinite(first).all(),
        "two runs with the gate and the router at work differ": not np.array_equal(first, second, equal_nan=True),
        "greedy sampling on the GPU did not take the likeliest token": sampled != likeliest,
    }
    if found := [fault for fault, happened in faults.items() if happened]:
        yield Finding("router and sampler", "fault", "; ".join(found), SEND_IT)
    else:
        yield Finding("router and sampler", "ok", "two routed runs give the same bits, and greedy sampling is right")


def check_engine(path: Path, reserve: int) -> Iterator[Finding]:
    """Build, verify and time an engine. It is not saved, so the bundle runs afterwards as it did before."""
    try:
        version = library.version()
    except library.AbsentError as error:
        yield Finding("engine", "skipped", str(error))
        return
    bundle = open_bundle(path)
    started = time.monotonic()
    architecture = bundle.manifest.architecture
    builder.check_builder_memory(reserve)
    engine, layers = builder.build_engine(bundle.graph)
    figures = {"seconds": time.monotonic() - started, "bytes": len(engine), "plugins": dict(layers)}
    detail = f"{version} built {len(engine) / 1e6:.1f} MB in {figures['seconds']:.0f} s"
    yield Finding("engine build", "ok", detail, None, figures)
    if obstacle := select.why_no_cuda():
        yield Finding("engine", "skipped", obstacle)
        return
    status, detail = verify_engine(bundle, engine, select.open_gpu, reserve)
    if status != "verified":
        yield Finding("engine", "warning", detail, "Use --backend cuda.")
        return
    yield Finding("engine", "ok", detail)
    from dsa_edge.backends.tensorrt.backend import TensorrtBackend

    model = bundle.graph, timing_context(architecture)
    with closing(select.open_gpu()) as gpu, closing(TensorrtBackend(engine, *model, gpu, reserve)) as backend:
        mode = bundle.manifest.default_mode
        yield time_mode(f"engine, {mode}", bundle, backend, mode)


def read_board() -> Iterator[Finding]:
    jetson = jetson_at_hand()
    if jetson is None:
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
    """Run `power check`, with each trial beside the estimate for the clock that it ran at."""
    jetson = yield from _board_to_change("power check")
    if jetson is None:
        return
    bundle = open_bundle(path)
    with _open_backend(bundle, CONTEXT, reserve) as backend:
        for trial in check_policies(jetson, bundle.manifest, backend, seconds):
            plan = planned(bundle, backend, CONTEXT, trial.mhz)
            mode = plan.modes[trial.mode] if plan else None
            figures = [
                Figure("tokens_per_s", "tokens/s", trial.tokens_per_s, mode.tokens_per_s if mode else None),
                Figure("watts", "W", trial.watts, mode.watts if mode else None),
            ]
            setting = f"at {trial.mhz or 0:g} MHz" + (f"; expected: {trial.expected}" if trial.expected else "")
            found = beside_plan(f"policy {trial.policy}, {trial.mode}", figures, setting, limits=trial.limits)
            yield found if trial.ok else replace(found, status="fault", fix=SEND_IT)


def check_memory_cap(path: Path, reserve: int) -> Iterator[Finding]:
    """Measure the read ceiling with the memory a step slower. The cap's file cannot show that the clock obeys it."""
    check = "memory cap"
    jetson = yield from _board_to_change(check, memory=True)
    if jetson is None:
        return
    found = jetson.memory_cap_mhz() or 0
    lower = max((step for step in (jetson.memory.steps if jetson.memory else ()) if step < found), default=None)
    obstacle = select.why_no_cuda()
    if obstacle or lower is None:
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
    """Put the clocks back after a part that was killed. It keeps the lock until it is quite dead."""
    jetson = jetson_at_hand()
    if jetson and has_journal(jetson) and may_write(jetson):
        psutil.wait_procs(psutil.Process().children(), _DYING_S)
        with suppress(BoardBusyError), closing(BoardTransaction(jetson)) as transaction:  # a live governor's is its own
            yield Finding("restore", "ok", f"restored {transaction.restore()}")


def _board_to_change(check: str, memory: bool = False) -> Generator[Finding, None, Jetson | None]:
    """Return the board, free of what a dead governor left, or else report why its clocks cannot be changed."""
    jetson = jetson_at_hand()
    if jetson is None:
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
