"""The parts of `doctor --full` that check what the GPU computes."""

import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from dsa_edge.backends import select
from dsa_edge.backends.check import routed_states
from dsa_edge.backends.cuda import CudaBackend
from dsa_edge.backends.tensorrt import builder, library
from dsa_edge.backends.tensorrt.verify import verify_engine
from dsa_edge.bundle.store import open_bundle
from dsa_edge.doctor.finding import Finding
from dsa_edge.doctor.isolation import SEND_IT
from dsa_edge.doctor.measures import time_mode, timing_context
from dsa_edge.doctor.report import try_backend
from dsa_edge.ops.sample import Sampling
from dsa_edge.ops.step import Span


def check_backend(path: Path, reserve: int, name: str) -> Iterator[Finding]:
    yield try_backend(name, open_bundle(path), reserve)


def check_repeats(path: Path, reserve: int) -> Iterator[Finding]:
    """The stored outputs reach neither the router nor the sampler. A race would show as two runs that differ."""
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
    """The engine is not saved, so the bundle runs afterwards as it did before."""
    try:
        version = library.version()
    except library.AbsentError as error:
        yield Finding("engine", "skipped", str(error))
        return
    bundle, started = open_bundle(path), time.monotonic()
    shape = bundle.manifest.architecture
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

    model = bundle.graph, timing_context(shape)
    with closing(select.open_gpu()) as gpu, closing(TensorrtBackend(engine, *model, gpu, reserve)) as backend:
        mode = bundle.manifest.default_mode
        yield time_mode(f"engine, {mode}", bundle, backend, mode)
