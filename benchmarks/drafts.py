"""Measures what a step of a few rows costs, and what speculative decoding gains."""

import time
from contextlib import closing
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import median

import click
import numpy as np
import yaml

from dsa_edge.backends.backend import Backend
from dsa_edge.backends.plan import MemoryPlan
from dsa_edge.backends.running import prefill
from dsa_edge.backends.select import open_backend
from dsa_edge.bundle.store import open_bundle
from dsa_edge.cli.console import print_table
from dsa_edge.cli.options import PATH, together
from dsa_edge.description.state import FEW_ROWS
from dsa_edge.evaluate.shapes import SHAPES, as_exported, default_head_rate, default_modes, random_graph
from dsa_edge.evaluate.speed import Benchmark
from dsa_edge.ops.graph import Graph
from dsa_edge.ops.sample import Sampling, sample
from dsa_edge.ops.step import CHECK_CHANCES, MAX_DRAFT_TOKENS, DraftStep, Span, Sparsity
from dsa_edge.runtime.engine.request_state import Usage
from dsa_edge.runtime.model import Model
from dsa_edge.runtime.prefix import shared_length
from dsa_edge.runtime.prompts import Prompts

PROMPTS = yaml.safe_load(Path(__file__).with_name("draft_prompts.yaml").read_text())
SETS = {name: PROMPTS[name] for name in ("open", "spanish")}
SETS["edits"] = [f"{ask}\n\n{text}" for text in PROMPTS["texts"] for ask in PROMPTS["edits"]]
CONTEXT = 512
TOKENS = 128  # of an answer

machine = together(
    click.option("--backend", default="auto"), click.option("--sms", type=int), click.option("--starved", is_flag=True)
)


@click.group(help=__doc__)
def main() -> None:
    pass


def run_step(backend: Backend, span: Span, draft_length: int = 0) -> None:
    """Runs and samples some rows as generation does, and drafts after them. It commits none."""
    draft = DraftStep(span.position, draft_length) if draft_length else None
    rows = len(span.tokens)
    result = backend.step([span._replace(logits=range(rows))], [Sampling()] * rows, draft)
    tokens = result.tokens or [sample(logits, Sampling()) for logits in result.logits]
    if draft and not result.draft:
        backend.draft(tokens[:2], draft)


@main.command()
@click.argument("model")
@machine
@click.option("--position", default=128)
@click.option("--rate", default=default_modes(tuned=True)["adaptive"].rate, help="Of the gated lone row.")
@click.option("--runs", default=15)
def costs(model: str, backend: str, position: int, rate: float, runs: int, **where: bool) -> None:
    """Time steps of 1 to 8 rows, in turns. MODEL is a tuned bundle, or a shape of `bench`."""
    bundle = None if model in SHAPES else open_bundle(Path(model))
    architecture = bundle.manifest.architecture if bundle else as_exported(model).with_draft(8192)
    graph = bundle.graph if bundle else random_graph(architecture)
    context = position + 4 * FEW_ROWS
    with closing(open_backend(backend, graph, context, bundle=bundle, **where)) as running:
        benchmark = Benchmark(running, architecture.vocabulary, position)
        if bundle:
            gated = bundle.manifest.sparsity(rate=rate)
        else:
            gated = benchmark.fit_sparsity(rate, FEW_ROWS, default_head_rate(rate))
        prefill(running, list(range(position)), 0, next_token=0)
        spans = {count: Span(range(9, 9 + count), position) for count in range(1, FEW_ROWS + 1)}
        steps = {f"{count} dense": partial(run_step, running, rows) for count, rows in spans.items()}
        steps["1 gated"] = partial(run_step, running, Span([9], position, gated))
        shared = gated.for_draft(CHECK_CHANCES) if bundle else Sparsity(gated.threshold, chances=CHECK_CHANCES)
        check = spans[4]._replace(sparsity=shared)
        steps[f"4 at the rate {running.step([check]).rates[0]:.2f}"] = partial(run_step, running, check)
        steps |= {f"4 dense, {count} draft tokens": partial(run_step, running, spans[4], count) for count in (1, 4)}
        seconds: dict[str, list[float]] = {name: [] for name in steps}
        for name, step in list(steps.items()) * runs:
            began = time.perf_counter()
            step()
            seconds[name].append(time.perf_counter() - began)
    ms = {name: 1e3 * median(values) for name, values in seconds.items()}
    rows = [(name, f"{one:.2f}", f"{one / ms['1 dense']:.3f}") for name, one in ms.items()]
    print_table(rows, ("Rows", "ms", "In lone dense rows"))


@main.command()
@click.argument("path", type=PATH)
@click.argument("cases", nargs=-1, required=True)
@machine
def speed(path: Path, cases: tuple[str, ...], backend: str, **where: bool) -> None:
    """Compare the speed and the answers of several ways to answer, which take turns at each prompt.

    Each of CASES is a set of prompts, a temperature and the ways, as in "open 0 dense/off dense/auto adaptive/auto/5".
    That last way answers every fifth prompt. Each way is compared with the first.
    """
    bundle = open_bundle(path)
    prompts = Prompts(bundle, CONTEXT)
    architecture = bundle.manifest.architecture
    click.echo(
        "Prompts, temperature, way: tokens a step, MB a token, tokens/s, speed, same answers, tokens it can guess"
    )
    with closing(open_backend(backend, bundle.graph, CONTEXT, bundle=bundle, **where)) as running:
        lengths = range(1 + MAX_DRAFT_TOKENS) if architecture.draft else [0]
        for count, length in product(range(1, FEW_ROWS + 1), lengths):
            run_step(running, Span([0] * count, 0), length)
        model = cache(lambda speculate: Model(bundle, prompts, Sparsity(), running, speculate=speculate))
        for name, temperature, *ways in map(str.split, cases):
            answers: dict[str, dict[int, Usage]] = {way: {} for way in ways}
            for (number, prompt), way in product(enumerate(SETS[name]), ways):
                mode, speculate, *every = way.split("/")
                if not every or number % int(every[0]) == 0:
                    options = {"mode": mode, "temperature": float(temperature), "seed": number, "max_tokens": TOKENS}
                    answers[way][number] = model(speculate).generate(prompt, top_p=1.0, **options).usage
            for way, usages in answers.items():
                figures = _figures(usages, answers[ways[0]], bundle.graph.weights.get("draft.head.choices", []))
                click.echo(f"{len(usages)} {name}, {temperature}, {way}: {figures}")
            if temperature == "0" and all(way.startswith("dense/") for way in ways[:2]) and len(ways) > 1:
                first, second = (answers[way] for way in ways[:2])
                asked = [prompts.tokenizer.encode_chat([{"role": "user", "content": text}]) for text in SETS[name]]
                gaps = [
                    _gap(running, asked[n], first[n].tokens, second[n].tokens) for n in first.keys() & second.keys()
                ]
                click.echo(f"Where those two part, their tokens' logits differ by at most {max(gaps):.3f}.")


@main.command()
@click.argument("path", type=PATH)
@click.option("--context", default=4096)
def memory(path: Path, context: int) -> None:
    """Print what the draft layer adds to the memory that a GPU allocates."""
    bundle = open_bundle(path)
    without = MemoryPlan(Graph(bundle.manifest.architecture.with_draft(0), {}), context).footprint
    whole = MemoryPlan(bundle.graph, context).footprint
    click.echo(f"Without it: {without}\nWith it: {whole}\nThat is {whole.total / without.total - 1:.1%} more.")


def _gap(backend: Backend, prompt: list[int], one: list[int], other: list[int]) -> float:
    """Returns the difference between the logits of the two answers' tokens, where they first differ."""
    same = shared_length(one, other)
    if same == min(len(one), len(other)):
        return 0.0
    logits = prefill(backend, prompt + one[:same], 0)
    return abs(float(logits[one[same]] - logits[other[same]]))


def _figures(usages: dict[int, Usage], first: dict[int, Usage], choices: list[int]) -> str:
    ours = _total(usages)
    both = usages.keys() & first.keys()
    same = len([number for number in both if usages[number].tokens == first[number].tokens])
    ratio = ours.tokens_per_s / _total(first).tokens_per_s
    listed = np.isin(ours.tokens, choices).mean()
    return (
        f"{ours.tokens_per_step:.2f}, {ours.bytes_per_token / 1e6:.0f}, {ours.tokens_per_s:.1f}, "
        f"{ratio:.2f}x, {same} of {len(both)}, {listed:.1%}"
    )


def _total(usages: dict[int, Usage]) -> Usage:
    sums = {name: sum(getattr(one, name) for one in usages.values()) for name in ("decode_s", "steps", "bytes_read")}
    lists = {name: [item for one in usages.values() for item in getattr(one, name)] for name in ("rates", "tokens")}
    return Usage(**sums, **lists)


if __name__ == "__main__":
    main()
