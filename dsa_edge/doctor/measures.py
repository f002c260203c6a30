"""The parts of `doctor --full` that measure memory and speed, each beside `plan`'s estimate for the board as it is."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import psutil

from dsa_edge.backends import select
from dsa_edge.backends.backend import Backend
from dsa_edge.backends.cuda import CudaBackend
from dsa_edge.backends.memory import available_host_bytes
from dsa_edge.bundle.store import Bundle, open_bundle
from dsa_edge.description.architecture import Architecture
from dsa_edge.doctor.comparison import Figure, beside_plan
from dsa_edge.doctor.finding import Finding
from dsa_edge.evaluate.fit import PROCESS_BYTES, fit_on
from dsa_edge.evaluate.forecast import BoardSetup, Forecast, forecast
from dsa_edge.evaluate.outline import ModelOutline
from dsa_edge.evaluate.speed import Benchmark, gpu_use
from dsa_edge.power.dvfs.governor import PowerSettings
from dsa_edge.power.hardware.boards import detect_board, is_jetson
from dsa_edge.power.hardware.jetson import Jetson, open_jetson
from dsa_edge.power.hardware.sysfs import board_root
from dsa_edge.runtime.costs import USUAL_PROMPT
from dsa_edge.runtime.model import load
from dsa_edge.runtime.steering import Steering

STEPS, REPEATS = 64, 3
_UNITS = {
    "tokens_per_s": "tokens/s",
    "first_token_s": "s to the first token",
    "joules_per_token": "J a token",
}


def jetson_at_hand() -> Jetson | None:
    return open_jetson(wait_s=0) if is_jetson(board_root()) else None


def timing_context(shape: Architecture) -> int:
    return min(USUAL_PROMPT + STEPS, shape.max_context)


def planned(bundle: Bundle, backend: Backend, prompt: int, mhz: float | None = None) -> Forecast | None:
    """At the GPU clock `mhz`, or else at its cap. There is none for a CPU, or for a board without a profile."""
    jetson = jetson_at_hand()
    setup = jetson and BoardSetup.of_jetson(jetson)
    if not (setup and setup.mode and isinstance(backend, CudaBackend)):
        return None
    mode = setup.mode.model_copy(update={"gpu_mhz": mhz or setup.mode.gpu_mhz})
    return forecast(ModelOutline.of_bundle(bundle.manifest), replace(setup, mode=mode), prompt)


def measure_memory(path: Path, reserve: int) -> Iterator[Finding]:
    """A board's GPU takes the system's memory, so all of it shows as a fall in what is available."""
    board, obstacle = detect_board(), select.why_no_cuda()
    if board is None or obstacle:
        yield Finding("memory use", "skipped", obstacle or "not a known Jetson")
        return
    unused = available_host_bytes() + psutil.Process().memory_full_info().uss
    with load(path, backend="cuda", reserve_memory=reserve) as model:
        used, context = unused - available_host_bytes(), model.prompts.context
    fit = fit_on(board, open_bundle(path), context, reserve)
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
        yield time_reading(
            "read ceiling", bundle, CudaBackend(bundle.graph, 2, gpu, reserve)
        )


def time_reading(check: str, bundle: Bundle, backend: CudaBackend) -> Finding:
    """The best of a few, since the clocks take a moment to rise from rest."""
    measured, plan = max(backend.read_ceiling() for _ in range(REPEATS)) / 1e9, planned(bundle, backend, 1)
    ceiling = Figure("gb_per_s", "GB/s", measured, plan.read_ceiling_gb_per_s if plan else None)
    return beside_plan(check, [ceiling], f"on {backend.device}", **_clocks())


def measure_mode(path: Path, reserve: int, mode: str) -> Iterator[Finding]:
    bundle, name = open_bundle(path), "onnxruntime" if select.why_no_cuda() else "cuda"
    context = timing_context(bundle.manifest.architecture)
    with closing(select.open_on_bundle(name, bundle, context, reserve)) as backend:
        yield time_mode(f"mode {mode}", bundle, backend, mode)


def time_mode(check: str, bundle: Bundle, backend: Backend, mode: str) -> Finding:
    """On a prompt of random tokens. The board is watched for its joules, and not governed."""
    shape, sparsity = bundle.manifest.architecture, bundle.manifest.sparsity(mode)
    steps = min(STEPS, timing_context(shape) // 2)
    prompt = timing_context(shape) - steps
    benchmark, steering = Benchmark(backend, shape.vocabulary, prompt), None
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
    """Straight after the work, so that a board that was throttled or slow to raise its clock shows it."""
    if (jetson := jetson_at_hand()) is None:
        return {}
    clocks = {"gpu_mhz": jetson.clock.mhz(), "throttled_mhz": jetson.clock.throttled_mhz()}
    return {**clocks, "memory_cap_mhz": jetson.memory_cap_mhz(), "headroom_c": jetson.sensors.headroom_c()}
