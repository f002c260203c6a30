"""Measures what a step of a few rows costs, and what speculative decoding gains."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import click
import numpy as np
import yaml

from dsa_edge.backends.backend import Backend
from dsa_edge.backends.plan import MemoryPlan
from dsa_edge.backends.running import advance, prefill
from dsa_edge.backends.select import open_backend, open_gpu
from dsa_edge.backends.step_costs import BOUND_BY_MEMORY
from dsa_edge.bundle.store import Bundle, open_bundle
from dsa_edge.cli.console import print_table
from dsa_edge.cli.options import PATH, together
from dsa_edge.description.state import FEW_ROWS
from dsa_edge.description.tensors import Array
from dsa_edge.evaluate.divergence import Divergence
from dsa_edge.evaluate.shapes import (
    SHAPES,
    as_exported,
    default_head_rate,
    default_modes,
    random_graph,
    with_default_draft,
)
from dsa_edge.evaluate.speed import Benchmark
from dsa_edge.ops.graph import Graph
from dsa_edge.ops.sample import Sampling, sample
from dsa_edge.ops.step import MAX_DRAFT_WIDTH, DraftStep, Span, Sparsity, StepResult
from dsa_edge.ops.tree import chain
from dsa_edge.runtime.engine.request_state import Usage
from dsa_edge.runtime.model import Model
from dsa_edge.runtime.prefix import shared_length
from dsa_edge.runtime.prompts import Prompts

PROMPTS = yaml.safe_load(Path(__file__).with_name("draft_prompts.yaml").read_text())
SETS = {name: PROMPTS[name] for name in ("open", "spanish")}
SETS["edits"] = [f"{ask}\n\n{text}" for text in PROMPTS["texts"] for ask in PROMPTS["edits"]]
CONTEXT = 512
TOKENS = 128  # of an answer
TREE = -1, 0, 1, 0, 2, 0, 3, 1, 4, 0, 2, 5, 6, 1, 7, 0  # this and the next are a typical draft's parents and chances
CHANCES = 1.0, 0.62, 0.38, 0.11, 0.24, 0.05, 0.07, 0.07, 0.15, *[0.05] * 7

machine = together(
    click.option("--backend", default="auto"), click.option("--sms", type=int), click.option("--starved", is_flag=True)
)
board_costs = click.option(
    "--board-costs", is_flag=True, help="Choose drafts as a board would, on any back end. Speeds then mean nothing."
)


@click.group(help=__doc__)
def main() -> None:
    pass


def run_step(backend: Backend, span: Span, draft: DraftStep | None = None) -> None:
    """Runs and samples some rows as generation does, and drafts after them. It commits none."""
    rows = len(span.tokens)
    result = backend.step([span._replace(logits=range(rows))], [Sampling()] * rows, draft)
    tokens = result.tokens or [sample(logits, Sampling()) for logits in result.logits]
    if draft and not result.draft:
        backend.draft(tokens[:1], draft)


def start(stack: ExitStack, bundle: Bundle, context: int, backend: str, board_costs: bool, **where: Any) -> Backend:
    running = stack.enter_context(closing(open_backend(backend, bundle.graph, context, bundle=bundle, **where)))
    running.step_costs = BOUND_BY_MEMORY if board_costs else running.step_costs
    running.warm_up(1, drafts=True)
    return running


@main.command()
@click.argument("model")
@machine
@click.option("--position", default=128)
@click.option("--rate", default=default_modes(tuned=True)["adaptive"].rate, help="Of the gated lone row.")
@click.option("--budget", type=int, help="Of attention, for a lone row.")
@click.option("--runs", default=15)
def costs(model: str, backend: str, position: int, rate: float, budget: int | None, runs: int, **where: bool) -> None:
    """Time steps of 1 to 16 rows, in turns. MODEL is a tuned bundle, or a shape of `bench`."""
    bundle = None if model in SHAPES else open_bundle(Path(model))
    architecture = bundle.manifest.architecture if bundle else with_default_draft(as_exported(model))
    graph = bundle.graph if bundle else random_graph(architecture)
    context = position + 4 * FEW_ROWS
    with closing(open_backend(backend, graph, context, bundle=bundle, **where)) as running:
        benchmark = Benchmark(running, architecture.vocabulary, position)
        if bundle:
            gated = bundle.manifest.sparsity(rate=rate)
        else:
            gated = benchmark.fit_sparsity(rate, FEW_ROWS, default_head_rate(rate))
        prefill(running, [at % architecture.vocabulary for at in range(position)], 0, next_token=0)
        routed = Sparsity(attention_budget=budget)
        tree = TREE if architecture.takes_branches else chain(FEW_ROWS)
        counts = range(2, FEW_ROWS + 1)
        spans = {count: Span(range(9, 9 + count), position, routed, parents=tree[:count]) for count in counts}
        steps = {"1 dense": partial(run_step, running, Span([9], position, routed))}
        steps["1 gated"] = partial(run_step, running, Span([9], position, gated.routed_as(routed)))
        steps |= {f"{count} dense": partial(run_step, running, rows) for count, rows in spans.items()}
        for count in (4, 8, FEW_ROWS):
            chances = CHANCES[:count]
            shared = gated.for_draft(chances) if bundle else Sparsity(gated.threshold, chances=chances)
            check = spans[count]._replace(sparsity=shared.routed_as(routed))
            steps[f"{count} at the rate {running.step([check]).rates[0]:.2f}"] = partial(run_step, running, check)
        for passes, width in (1, 1), (4, 1), (4, MAX_DRAFT_WIDTH):
            name = f"{FEW_ROWS} dense, and {passes} passes of {width}"
            steps[name] = partial(run_step, running, spans[FEW_ROWS], DraftStep(position, passes, width))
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
@board_costs
@click.option("--baseline", type=PATH, help="Another bundle, for the first way of each case.")
@click.option("--document", type=PATH, help="A text whose start fills the context before each prompt.")
@click.option("--context", default=CONTEXT)
@click.option("--peer", is_flag=True, help="Also time the PyTorch decoder in this model's shape, on the same SMs.")
def speed(
    path: Path,
    cases: tuple[str, ...],
    baseline: Path | None,
    document: Path | None,
    context: int,
    peer: bool,
    **where: Any,
) -> None:
    """Compare the speed and the answers of several ways to answer, which take turns at each prompt.

    Each of CASES is a set of prompts, a temperature and the ways, as in "open 0 dense/off dense/auto adaptive/auto/5".
    That last way answers every fifth prompt. Each way is compared with the first.
    """
    bundle = open_bundle(path)
    tokenizer = Prompts(bundle).tokenizer
    start_of_it = tokenizer.encode_plain(document.read_text()[: 8 * context])[: context - CONTEXT] if document else []
    system = [{"role": "system", "content": tokenizer.spell(start_of_it)}] if start_of_it else []
    click.echo(
        "Prompts, temperature, way: tokens a step, MB a token, tokens/s, speed, same answers, tokens it can guess"
    )
    with ExitStack() as stack:
        opened = cache(lambda folder: bundle if folder == path else open_bundle(folder))
        running = cache(lambda folder: start(stack, opened(folder), context, **where))

        @cache
        def model(folder: Path, speculate: str) -> Model:
            prompts = Prompts(opened(folder), context)
            return Model(opened(folder), prompts, Sparsity(), running(folder), speculate=speculate)

        for name, temperature, *ways in map(str.split, cases):
            chats = [[*system, {"role": "user", "content": text}] for text in SETS[name]]
            answers = [dict[int, Usage]() for _ in ways]
            reuses = bool(baseline) and len(ways) == 2 and len(cases) == 1  # then each way has a back end to itself
            for (number, chat), (index, way) in product(enumerate(chats), enumerate(ways)):
                mode, speculate, *every = way.split("/")
                if not every or number % int(every[0]) == 0:
                    options = {"mode": mode, "temperature": float(temperature), "seed": number, "max_tokens": TOKENS}
                    answering = model(path if index else baseline or path, speculate)
                    answers[index][number] = answering.generate(chat, top_p=1.0, reuse_cache=reuses, **options).usage
            for way, usages in zip(ways, answers, strict=True):
                figures = _figures(usages, answers[0], bundle.graph.weights.get("draft.head.choices", []))
                click.echo(f"{len(usages)} {name}, {temperature}, {way}: {figures}")
            if temperature == "0" and not baseline and [way.split("/")[0] for way in ways[:2]] == ["dense"] * 2:
                first, second = answers[:2]
                asked = {number: tokenizer.encode_chat(chats[number]) for number in first.keys() & second.keys()}
                gaps = [_gap(running(path), prompt, first[n].tokens, second[n].tokens) for n, prompt in asked.items()]
                click.echo(f"Where those two part, their tokens' logits differ by at most {max(gaps):.3f}.")
    if peer:
        theirs = peer_speed(bundle, len(start_of_it) + TOKENS, where["sms"], where["starved"])
        click.echo(f"PyTorch: {theirs:.1f} tokens/s")


def peer_speed(bundle: Bundle, position: int, sms: int | None, starved: bool) -> float:
    """Returns the PyTorch decoder's tokens/s at one position."""
    from torch_peer import TorchPeer

    with closing(open_gpu(sms)) as gpu:
        return TorchPeer(bundle.manifest.architecture, starved).tokens_per_s(position, gpu.stream)


class AcceptedRows:
    """Keeps the logits of the rows that a back end commits after a prompt, and counts all that it ran."""

    def __init__(self, backend: Backend) -> None:
        self.logits = list[Array]()
        self.rows = 0
        self._backend = backend
        self._latest: Array | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def step(self, batch: Sequence[Span], *given: Any, prefill: bool = False, **options: Any) -> StepResult:
        result = self._backend.step(batch, *given, prefill=prefill, **options)
        self._latest = None if prefill else result.logits
        self.rows += 0 if prefill else len(result.logits)
        return result

    def commit(self, slot: int, path: Sequence[int]) -> None:
        self._backend.commit(slot, path)
        if self._latest is not None:
            self.logits += list(self._latest[list(path)])


@main.command()
@click.argument("path", type=PATH)
@machine
@board_costs
@click.option("--mode", help="[default: the bundle's]")
@click.option("--every", default=1, help="Take only every so many of the open prompts.")
@click.option("--reference", help="The source checkpoint, if it has moved.")
def quality(path: Path, mode: str | None, every: int, reference: str | None, **where: Any) -> None:
    """Score the accepted rows of greedy answers against the source, and the same tokens as lone rows."""
    from dsa_edge.evaluate.reference import Reference

    bundle = open_bundle(path)
    source = Reference(bundle.manifest.source, bundle.manifest.architecture, reference)
    source.use_gpu(CONTEXT)
    prompts = Prompts(bundle, CONTEXT)
    sparsity = bundle.manifest.sparsity(mode)
    drafted = Divergence()
    lone = Divergence()
    steps = 0
    with ExitStack() as stack:
        running = start(stack, bundle, CONTEXT, **where)
        accepted: Any = AcceptedRows(running)
        model = Model(bundle, prompts, sparsity, accepted, speculate="auto")
        for text in SETS["open"][::every]:
            accepted.logits.clear()
            usage = model.generate(text, temperature=0, max_tokens=TOKENS, logprobs=0, reuse_cache=False).usage
            steps += usage.steps
            prompt = prompts.tokenizer.encode_chat([{"role": "user", "content": text}])
            inputs = usage.tokens[: len(accepted.logits)]
            expected = source.logits(source.hidden(prompt + inputs)[len(prompt) :])
            prefill(running, prompt)
            alone = advance(running, Span(inputs, len(prompt), sparsity, logits=range(len(inputs)))).logits
            drafted.add(expected, np.array(accepted.logits), expected.argmax(axis=1))
            lone.add(expected, alone, expected.argmax(axis=1))
    click.echo(f"A step verified {accepted.rows / steps:.1f} rows, and gave {drafted.tokens / steps:.2f} tokens.")
    click.echo(f"Over {lone.tokens:,} tokens, the KL is {drafted.kl:.4f} with drafts and {lone.kl:.4f} without.")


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
