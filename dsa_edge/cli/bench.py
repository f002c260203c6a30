"""`bench`."""

from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import click

from dsa_edge.backends.select import check_backend, open_backend
from dsa_edge.bundle.manifest import Sparsity, choose_mode
from dsa_edge.bundle.store import open_bundle
from dsa_edge.cli.console import ConsoleProgress, print_json, print_table
from dsa_edge.cli.options import PATH, POSITIVE, as_json, model_options
from dsa_edge.evaluate.shapes import SHAPES, default_modes, random_tensors
from dsa_edge.evaluate.speed import Benchmark, prompt_length
from dsa_edge.ops.chain import build_graph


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
@model_options
@as_json
def bench(
    bundle: Path | None,
    shape: str | None,
    contexts: list[int] | None,
    sms: int | None,
    tokens: int,
    repeats: int,
    reserve: int,
    backend: str,
    mode: str,
    rate: float | None,
    attention_budget: int | None,
    as_json: bool,
) -> None:
    """Time decoding with BUNDLE, or with random weights of a --shape."""
    if (bundle is None) == (shape is None):
        raise click.UsageError("Give either a BUNDLE or --shape NAME.")
    opened = open_bundle(bundle) if bundle else None
    sizes = opened.manifest.architecture if opened else SHAPES[str(shape)]
    chosen = choose_mode(opened.manifest.modes if opened else default_modes(), mode, rate, attention_budget)
    sparsity = opened.manifest.sparsity(mode, rate, attention_budget) if opened else None
    lengths = [prompt_length(n, tokens, sizes.max_context) for n in contexts or [min(512, sizes.max_context)]]
    check_backend(backend, sms)
    graph = opened.graph if opened else build_graph(sizes, random_tensors(sizes))

    results = []
    running = open_backend(backend, graph, sizes, max(lengths) + tokens, bundle=opened, sms=sms, reserve=reserve)
    with closing(running):
        for length in lengths:
            benchmark = Benchmark(running, sizes.vocabulary, length)
            setting = sparsity or Sparsity(benchmark.fit_threshold(chosen.rate, tokens), chosen.attention_budget)
            results.append(benchmark.measure(setting, tokens, repeats, ConsoleProgress()))
    name = str(bundle or shape)
    if as_json:
        facts = {"model": name, "backend": running.name, "device": running.device, "mode": mode, **chosen.model_dump()}
        print_json({**facts, "results": [asdict(result) for result in results]})
        return
    click.echo(f"{name}{'' if opened else ' (random weights)'}, {mode}, {running.name} on {running.device}")
    rows = [
        (f"{r.context:,}", f"{r.tokens_per_s:,.1f}", f"{r.activation_rate:.3f}", f"{r.prefill_tokens_per_s:,.0f}")
        for r in results
    ]
    print_table(rows, ("Context", "Decode tokens/s", "Activation rate", "Prefill tokens/s"))
