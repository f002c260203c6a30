"""`bench`."""

from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from dsa_edge.backends.cuda import CudaBackend
from dsa_edge.backends.memory import megabytes
from dsa_edge.backends.select import check_backend, open_backend
from dsa_edge.bundle.manifest import DEFAULT_MODE, choose_mode
from dsa_edge.bundle.profiles import choose_sparsity
from dsa_edge.bundle.store import Bundle, open_bundle
from dsa_edge.cli.console import ConsoleProgress, print_json, print_table
from dsa_edge.cli.options import PATH, POSITIVE, as_json, model_options, power_options, sampling_options
from dsa_edge.evaluate.shapes import (
    SHAPES,
    as_exported,
    default_bits,
    default_head_rate,
    default_ladder,
    default_modes,
    random_graph,
)
from dsa_edge.evaluate.speed import Benchmark, GpuUse, Speed, gpu_use, prompt_length
from dsa_edge.ops.step import Sparsity
from dsa_edge.power.dvfs.governor import PowerSettings
from dsa_edge.power.hardware.jetson import open_jetson
from dsa_edge.runtime.sampling import Sampler
from dsa_edge.runtime.steering import Steering


def _numbers(_: click.Context, __: click.Parameter, value: str | None) -> list[int] | None:
    try:
        return None if value is None else [int(number) for number in value.split(",")]
    except ValueError as error:
        raise click.BadParameter(f"{value!r} is not a list of whole numbers, such as 512,8192.") from error


@click.command()
@click.argument("bundle", type=PATH, required=False)
@click.option("--shape", type=click.Choice(list(SHAPES)), help="Time random weights of this shape, with no bundle.")
@click.option("--context", "contexts", metavar="N,N", callback=_numbers, help="Where decode starts.  [default: 512]")
@click.option("--sms", type=POSITIVE, help="Confine the work to this many of the GPU's SMs.")
@click.option("--tokens", type=POSITIVE, default=64, help="Decode steps in a run.")
@click.option("--repeats", type=POSITIVE, default=5, help="Runs, of which the median is reported.")
@click.option("--breakdown", is_flag=True, help="Also time each kernel of a step, on the cuda back end.")
@click.option(
    "--starved", is_flag=True, help="Leave the weights and the cache in host memory, so that bytes set the speed."
)
@sampling_options
@model_options
@power_options
@as_json
def bench(
    bundle: Path | None,
    shape: str | None,
    contexts: list[int] | None,
    sms: int | None,
    tokens: int,
    repeats: int,
    breakdown: bool,
    starved: bool,
    cache: str | None,
    reserve: int,
    backend: str,
    mode: str | None,
    rate: float | None,
    attention_budget: int | None,
    profile: str | None,
    power: str | None,
    power_log: Path | None,
    allow_mode_switch: bool,
    as_json: bool,
    **sampling: Any,
) -> None:
    """Time decoding with BUNDLE, or with random weights of a --shape."""
    if (bundle is None) == (shape is None):
        raise click.UsageError("Give either a BUNDLE or --shape NAME.")
    if shape and profile:
        raise click.UsageError("--profile belongs to a bundle. Drop it, or give a BUNDLE.")
    if (breakdown or starved) and backend not in ("auto", "cuda"):
        raise click.UsageError(f"{'--breakdown' if breakdown else '--starved'} needs --backend cuda.")
    backend = "cuda" if breakdown or starved else backend
    sampler = Sampler(**sampling)
    settings = PowerSettings.of(power, power_log, allow_mode_switch)
    opened = open_bundle(bundle, cache) if bundle else None
    architecture = opened.manifest.architecture if opened else as_exported(str(shape), cache)
    mode = mode or (opened.manifest.default_mode if opened else DEFAULT_MODE)
    modes = opened.manifest.modes if opened else default_modes(experts=architecture.has_experts)
    chosen = choose_mode(modes, mode, rate, attention_budget).without_coverage()
    sparsity = choose_sparsity(opened, mode, rate, attention_budget, profile) if opened else None
    lengths = [
        prompt_length(n, tokens, architecture.max_context) for n in contexts or [min(512, architecture.max_context)]
    ]
    check_backend(backend, sms)
    if settings:
        open_jetson()  # so that a missing board is refused before the slow start
    graph = opened.graph if opened else random_graph(architecture)

    results: list[tuple[Speed, GpuUse | None]] = []
    running = open_backend(
        backend, graph, max(lengths) + tokens, bundle=opened, sms=sms, reserve=reserve, starved=starved
    )
    with closing(running):
        for length in lengths:
            benchmark = Benchmark(running, architecture.vocabulary, length, sampler)
            setting = (sparsity or _fitted(benchmark, chosen.rate, tokens)).routed_as(chosen)
            with ExitStack() as stack:
                steering = None
                if settings:
                    steering = stack.enter_context(closing(_steering(settings, opened, benchmark, setting, tokens)))
                speed = benchmark.measure(setting, tokens, repeats, ConsoleProgress(), steering)
                use = None
                if isinstance(running, CudaBackend):
                    use = gpu_use(running, speed, tokens, setting, breakdown)
            results.append((speed, use))
    name = str(bundle or shape)
    if as_json:
        facts = {"model": name, "backend": running.name, "device": running.device, "mode": mode, **chosen.model_dump()}
        print_json({**facts, "results": [asdict(speed) | (asdict(use) if use else {}) for speed, use in results]})
        return
    click.echo(f"{name}{'' if opened else ' (random weights)'}, {mode}, {running.name} on {running.device}")
    columns = [_figures(speed, use) for speed, use in results]
    print_table([(label, *(column.get(label, "") for column in columns)) for label in columns[0]])


def _steering(
    settings: PowerSettings, bundle: Bundle | None, benchmark: Benchmark, sparsity: Sparsity, steps: int
) -> Steering:
    if bundle:
        return Steering.of_bundle(settings, bundle.manifest, sparsity)
    rungs = [_fitted(benchmark, rate, steps) for rate in default_ladder()]
    return Steering(settings, rungs, default_modes(), sparsity, bits=default_bits())


def _fitted(benchmark: Benchmark, rate: float, steps: int) -> Sparsity:
    return benchmark.fit_sparsity(rate, steps, default_head_rate(rate))


def _figures(speed: Speed, use: GpuUse | None) -> dict[str, str]:
    figures = {
        "Context": f"{speed.context:,}",
        "Decode tokens/s": f"{speed.tokens_per_s:,.1f}",
        "Activation rate": f"{speed.activation_rate:.3f}",
        "Bits a weight": f"{speed.bits_per_weight:.2f}",
        "Time to first token": f"{1e3 * speed.first_token_s:,.1f} ms",
        "Prefill tokens/s": f"{speed.prefill_tokens_per_s:,.0f}",
    }
    if speed.joules_per_token is not None:
        figures["Joules for a token"] = f"{speed.joules_per_token:.3f}"
    if use is None:
        return figures
    parts = use.breakdown_s or {}
    return figures | {
        "Read for a token": megabytes(use.bytes_per_token),
        "Bandwidth": f"{use.gb_per_s:,.0f} GB/s",
        "Share of the read ceiling": f"{use.ceiling_share:.0%} of {use.ceiling_gb_per_s:,.0f} GB/s",
        "Host time for a token": f"{1e6 * use.host_s:,.0f} us",
        **{f"  {name}": f"{1e6 * s:,.0f} us, {s * speed.tokens_per_s:.1%}" for name, s in parts.items()},
    }
