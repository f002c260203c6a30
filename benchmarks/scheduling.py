"""Times priorities and batches on a GPU, with the daemon's generation loop, random weights and no HTTP."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from statistics import median

import click
import numpy as np

from dsa_edge.backends.select import open_backend
from dsa_edge.cli.console import print_table
from dsa_edge.evaluate.shapes import SHAPES, as_exported, default_head_rate, default_modes, random_graph
from dsa_edge.evaluate.speed import Benchmark
from dsa_edge.ops.step import Sparsity
from dsa_edge.runtime.answer import Stream
from dsa_edge.runtime.engine.request_state import Request, SparsitySelection
from dsa_edge.runtime.engine.thread import Engine
from dsa_edge.runtime.generation import Generator
from dsa_edge.runtime.sampling import Sampler

# Lengths, in tokens.
SYSTEM = 400
QUESTION = 20
LONG = 2400
PROMPT = 512
STEPS = 32

shape_option = click.option("--shape", "name", type=click.Choice(list(SHAPES)), default="llama-3.2-1b")


def random_tokens(vocabulary: int) -> Callable[[int], list[int]]:
    random = np.random.default_rng(0)
    return lambda count: random.integers(vocabulary, size=count).tolist()


def request(prompt: Sequence[int], tokens: int, sparsity: Sparsity, priority: int = 0) -> Request:
    sampler = Sampler(temperature=0.8, top_k=40, top_p=0.95, seed=prompt[0])
    return Request(prompt, tokens, sampler, None, SparsitySelection(sparsity), priority=priority)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@shape_option
@click.option("--sms", default=8)
@click.option("--runs", default=20)
def urgent(name: str, sms: int, runs: int) -> None:
    """Time the first token of an urgent question whose system prompt is cached: alone, and behind a long prompt."""
    architecture = as_exported(name)
    backend = open_backend("cuda", random_graph(architecture), 4096, sms=sms, slots=2)
    tokens = random_tokens(architecture.vocabulary)
    system = tokens(SYSTEM)
    engine = Engine(Generator(backend))

    def first_token_s(prompt: list[int], priority: int) -> float:
        began = time.perf_counter()
        Stream(request(prompt, 1, Sparsity(), priority), engine, None, None).finish()
        return time.perf_counter() - began

    with closing(backend), ThreadPoolExecutor(1) as pool:
        for _ in range(2):
            first_token_s(system + tokens(QUESTION), -1)
        long = first_token_s(tokens(LONG), 0)
        alone = []
        behind = []
        for run in range(runs):
            alone.append(first_token_s(system + tokens(QUESTION), -1))
            lesser = pool.submit(first_token_s, tokens(LONG), 0)
            time.sleep(0.9 * long * (run + 0.5) / runs)
            behind.append(first_token_s(system + tokens(QUESTION), -1))
            lesser.result()
    results = {"The long prompt": [long], "Alone": alone, "Behind it": behind}
    rows = [(label, f"{1e3 * median(times):.1f}", f"{1e3 * max(times):.1f}") for label, times in results.items()]
    print_table(rows, ("First token", "Median, ms", "Slowest, ms"))


@main.command()
@shape_option
@click.option("--sms", default=16)
@click.option("--rate", default=default_modes(tuned=True)["adaptive"].rate)
def batch(name: str, sms: int, rate: float) -> None:
    """Measure the total tokens/s of 1 to 8 answers at once on a starved card."""
    architecture = as_exported(name)
    graph = random_graph(architecture)
    backend = open_backend("cuda", graph, PROMPT + 4 * STEPS, sms=sms, slots=8, starved=True)
    with closing(backend):
        backend.warm_up(8, drafts=False)
        benchmark = Benchmark(backend, architecture.vocabulary, PROMPT)
        sparsity = benchmark.fit_sparsity(rate, STEPS, default_head_rate(rate))
        tokens = random_tokens(architecture.vocabulary)
        speeds = {}
        for parallel in (1, 2, 4, 8):
            generator = Generator(backend, parallel=parallel)
            states = [request(tokens(PROMPT), 4 * STEPS, sparsity) for _ in range(parallel)]
            for state in states:
                generator.add(state)
            while not all(state.steps for state in states):
                generator.turn()
            seconds = []
            for _ in range(STEPS):
                began = time.perf_counter()
                generator.turn()
                seconds.append(time.perf_counter() - began)
                assert len(generator.served) == parallel
            speeds[parallel] = parallel / median(seconds)
    rows = [(str(parallel), f"{speed:.1f}", f"{speed / speeds[1]:.2f}x") for parallel, speed in speeds.items()]
    print_table(rows, ("--parallel", "Tokens/s in all", "Against 1"))


if __name__ == "__main__":
    main()
