"""Compares our speed with other runtimes' and with the read ceiling, on one GPU in one run, with random weights."""

import json
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import click
import yaml

from dsa_edge.backends.cuda import CudaBackend, StarvedBackend
from dsa_edge.backends.driver import DriverGpu
from dsa_edge.backends.select import open_gpu
from dsa_edge.bundle.manifest import MODES
from dsa_edge.cli.console import note, print_table
from dsa_edge.cli.options import PATH
from dsa_edge.description.architecture import Architecture
from dsa_edge.evaluate.shapes import SHAPES, as_exported, default_head_rate, default_modes, random_graph
from dsa_edge.evaluate.speed import Benchmark, gpu_use
from dsa_edge.ops.graph import Graph
from dsa_edge.ops.sample import Sampling
from dsa_edge.ops.step import Span, Sparsity
from dsa_edge.runtime.sampling import Sampler

STEPS = 64
RUNS = 5
PREFILL = 4096  # tokens
RECORDED = yaml.safe_load((Path(__file__).parent / "recorded_peers.yaml").read_text())
RATES = {"dense": 1.0, "adaptive": default_modes(tuned=True)["adaptive"].rate}
PEERED = ["llama-3.2-1b", "smollm2-1.7b"]  # the shapes whose layers the PyTorch peer computes
Row = dict[str, Any]


def sampler() -> Sampler:
    """Returns a sampler with llama.cpp's defaults, so that the gate's and the router's choices vary with the tokens."""
    return Sampler(temperature=0.8, top_k=40, top_p=0.95, seed=0)


def sparsity_of(mode: str, benchmark: Benchmark) -> Sparsity:
    """Finds the threshold that gives a tuned mode's rate on random weights, and adds the mode's budget."""
    tuned = default_modes(tuned=True)[mode]
    rate = RATES.get(mode, tuned.rate)
    return benchmark.fit_sparsity(rate, STEPS, default_head_rate(rate)).routed_as(tuned)


def our_rows(
    name: str, graph: Graph, architecture: Architecture, sms: int | None, contexts: list[int], breakdown: bool
) -> Iterator[Row]:
    gpu = open_gpu(sms)
    with closing(CudaBackend(graph, max(*contexts, PREFILL) + STEPS, gpu)) as backend:
        where = {"gpu": gpu.name, "sms": gpu.sms, "shape": name}
        for context in contexts:
            benchmark = Benchmark(backend, architecture.vocabulary, context, sampler())
            for mode in RATES:
                sparsity = sparsity_of(mode, benchmark)
                speed = benchmark.measure(sparsity, STEPS, RUNS)
                use = gpu_use(backend, speed, STEPS, sparsity, breakdown and mode == "adaptive")
                yield {**where, "mode": mode, **asdict(speed), **asdict(use)}
        speed = Benchmark(backend, architecture.vocabulary, PREFILL).measure(Sparsity(), 1, 1)
        yield {**where, "mode": "dense", "context": "prefill", "tokens_per_s": speed.prefill_tokens_per_s}


def llama_bench(program: Path, gguf: Path, context: int | str) -> float:
    test = ["-p", PREFILL, "-n", 0] if context == "prefill" else ["-p", 0, "-n", STEPS, "-d", context]
    words = [program, "-m", gguf, "-fa", 1, "-o", "json", *test]
    return float(json.loads(subprocess.check_output(list(map(str, words))))[0]["avg_ts"])


def recorded_peers(row: Row) -> dict[str, float]:
    peers = RECORDED["sms"].get(row["sms"], {}).get(row["shape"], {}) if row["gpu"] == RECORDED["gpu"] else {}
    return {f"{name}, recorded": by[row["context"]] for name, by in peers.items() if row["context"] in by}


def cells(row: Row) -> list[str]:
    peers = row["peers"]
    speed = f"{row['tokens_per_s']:,.0f}"
    best_peer = ["", ""]
    if peers:
        best = max(peers, key=peers.get)
        best_peer = [f"{peers[best]:,.0f} ({best})", f"{row['tokens_per_s'] / peers[best]:.2f}x"]
    if row["context"] == "prefill":
        setting = [str(row["sms"]), row["shape"], f"prefill of {PREFILL:,}", row["mode"]]
        return [*setting, "", speed, "", *best_peer, "", "", ""]
    return [
        str(row["sms"]),
        row["shape"],
        f"{row['context']:,}",
        row["mode"],
        f"{row['activation_rate']:.3f}",
        speed,
        f"{peers['PyTorch']:,.0f}",
        *best_peer,
        f"{row['bytes_per_token'] / 1e6:,.0f}",
        f"{row['gb_per_s']:,.0f} of {row['ceiling_gb_per_s']:,.0f}",
        f"{row['host_s'] * 1e6:.0f}",
    ]


@click.group(help=__doc__)
@click.option("--rate", type=float, default=RATES["adaptive"], help="Of `adaptive`. The default is a tuned bundle's.")
def main(rate: float) -> None:
    RATES["adaptive"] = rate


@main.command()
@click.option("--sms", type=int, multiple=True, help="Confine the work to this many SMs; repeat it. 0 is all of them.")
@click.option("--shape", "shapes", type=click.Choice(PEERED), multiple=True, default=PEERED)
@click.option("--context", "contexts", type=int, multiple=True, default=[512, 8192, 32768])
@click.option("--breakdown", is_flag=True, help="Time each kernel of the adaptive rows, for --output.")
@click.option("--llama-bench", "program", type=PATH, help="Your llama-bench. It runs beside the rows on all SMs.")
@click.option("--gguf", "ggufs", type=(click.Choice(PEERED), PATH), multiple=True, help="A shape and its model.")
@click.option("-o", "--output", type=click.File("w"), help="Write every figure here as JSON, for `plot`.")
def table(
    sms: tuple[int, ...],
    shapes: tuple[str, ...],
    contexts: tuple[int, ...],
    breakdown: bool,
    program: Path | None,
    ggufs: tuple[tuple[str, Path], ...],
    output: Any,
) -> None:
    """Measure decoding and prefill on the card's own memory. The PyTorch peer needs a CUDA build of torch."""
    from torch_peer import TorchPeer

    if bool(program) != bool(ggufs):
        raise click.UsageError("--llama-bench and --gguf go together.")
    rows = []
    for name in shapes:
        architecture = as_exported(name)
        graph = random_graph(architecture)
        peer = TorchPeer(architecture)
        for count in sms or (0,):
            note(f"{name} on {count or 'all'} SMs")
            with closing(open_gpu(count or None)) as gpu:
                peers = {context: {"PyTorch": peer.tokens_per_s(context, gpu.stream)} for context in contexts}
            peers["prefill"] = {}
            if program and not count and name in dict(ggufs):
                for context, found in peers.items():
                    found["llama.cpp"] = llama_bench(program, dict(ggufs)[name], context)
            for row in our_rows(name, graph, architecture, count or None, list(contexts), breakdown):
                rows.append({**row, "peers": peers[row["context"]] | recorded_peers(row)})
    if output:
        json.dump(rows, output, indent=1)
    headers = ("SMs", "Shape", "Context", "Mode", "Rate", "Tokens/s", "PyTorch", "Best peer", "Ratio")
    print_table(map(cells, sorted(rows, key=lambda row: row["sms"])), (*headers, "MB a token", "GB/s", "Host us"))


@main.command()
@click.option("--shape", "name", type=click.Choice(PEERED), default="llama-3.2-1b")
@click.option("--context", "contexts", type=int, multiple=True, default=[512, 8192])
@click.option("--sms", default=16)
def starved(name: str, contexts: tuple[int, ...], sms: int) -> None:
    """Time our modes and the PyTorch peer in turns, with the weights and both caches in host memory."""
    from torch_peer import STEPS as PEER_STEPS
    from torch_peer import TorchPeer

    architecture = as_exported(name)
    graph = random_graph(architecture)
    peer = TorchPeer(architecture, starved=True)
    gpu = open_gpu(sms)
    rows = []
    with closing(StarvedBackend(graph, max(contexts) + PEER_STEPS, gpu)) as backend:
        for context in contexts:
            benchmark = Benchmark(backend, architecture.vocabulary, context, sampler())
            peer_run = peer.timer(context, gpu.stream)
            modes = {mode: sparsity_of(mode, benchmark) for mode in MODES}
            theirs = []
            ours = {mode: [] for mode in modes}
            for _ in range(RUNS):
                theirs.append(peer_run())
                for mode, sparsity in modes.items():
                    ours[mode].append(benchmark.measure(sparsity, PEER_STEPS, 1))
            results = {"PyTorch": (theirs, peer.bytes_per_token(context), "")}
            for mode, speeds in ours.items():
                use = gpu_use(backend, speeds[-1], PEER_STEPS, modes[mode], False)
                rates = f"{speeds[-1].activation_rate:.3f}, {use.head_rate:.3f}"
                results[mode] = [speed.tokens_per_s for speed in speeds], use.bytes_per_token, rates
            for decoder, (runs, read, rates) in results.items():
                speeds = (
                    f"{median(runs):.1f}",
                    f"{min(runs):.1f} to {max(runs):.1f}",
                    f"{median(runs) / median(theirs):.2f}x",
                )
                share = f"{read * median(runs) / 1e9 / use.ceiling_gb_per_s:.0%} of {use.ceiling_gb_per_s:.1f} GB/s"
                rows.append([f"{context:,}", decoder, rates, f"{read / 1e6:.0f}", *speeds, share])
            del peer_run  # its graph must go before its stream does
    print_table(rows, ("Context", "Decoder", "Rates", "MB a token", "Tokens/s", "Runs", "Ratio", "Of the ceiling"))


@main.command()
@click.option("--shape", "name", type=click.Choice(list(SHAPES)), default="llama-3.2-1b")
@click.option("--sms", type=int, multiple=True, default=[8, 16])
def prefill(name: str, sms: tuple[int, ...]) -> None:
    """Time a prompt with every product in FP16, and with every one in INT8."""
    architecture = as_exported(name)
    weights = random_graph(architecture).weights
    rows = []
    for count, names in product(sms, ((), architecture.projections)):
        graph = Graph(architecture.with_int8_prefill(names), weights)
        with closing(CudaBackend(graph, PREFILL + STEPS, open_gpu(count))) as backend:
            runs = (Benchmark(backend, architecture.vocabulary, PREFILL).measure(Sparsity(), 1, 1) for _ in range(3))
            speed = median(run.prefill_tokens_per_s for run in runs)
        rows.append([str(count), "INT8" if names else "FP16", f"{speed:,.0f}"])
    print_table(rows, ("SMs", "Products", "Tokens/s"))


@main.command()
@click.option("--sms", default=8)
def wait(sms: int) -> None:
    """Compare a blocking wait for each token with a spinning one, in speed and in CPU time."""
    architecture = as_exported("llama-3.2-1b")
    rows = []
    graph = random_graph(architecture)
    for blocking in (False, True):
        with closing(CudaBackend(graph, 32 + STEPS, DriverGpu(sms, blocking))) as backend:
            benchmark = Benchmark(backend, architecture.vocabulary, 32, sampler())
            cpu = time.process_time()
            wall = time.perf_counter()
            speed = benchmark.measure(Sparsity(), STEPS, RUNS)
            busy = (time.process_time() - cpu) / (time.perf_counter() - wall)
        rows.append(["blocking" if blocking else "spinning", f"{1e6 / speed.tokens_per_s:,.0f}", f"{busy:.0%}"])
    print_table(rows, ("Wait", "Microseconds a token", "Of a core"))


@main.command()
@click.argument("results", type=click.File())
@click.option("--sms", default=16)
@click.option("-o", "--output", type=PATH, required=True)
def plot(results: Any, sms: int, output: Path) -> None:
    """Draw speed against context, from the output of `table`."""
    from matplotlib.figure import Figure

    rows = [row for row in json.load(results) if row["sms"] == sms and row["context"] != "prefill"]
    shapes = list(dict.fromkeys(row["shape"] for row in rows))
    figure = Figure((9, 3.8), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(shapes), sharey=True, squeeze=False)[0], shapes, strict=True):
        by_mode = {mode: [r for r in rows if (r["shape"], r["mode"]) == (name, mode)] for mode in ("adaptive", "dense")}
        contexts = [row["context"] for row in by_mode["dense"]]
        for mode, some in by_mode.items():
            axes.plot(contexts, [row["tokens_per_s"] for row in some], "o-", label=f"dsa-edge, {mode}")
        for peer in (peer for peer in rows[0]["peers"] if peer != "PyTorch, recorded"):
            axes.plot(contexts, [row["peers"].get(peer) for row in by_mode["dense"]], "s--", label=peer)
        axes.set(title=f"{name} shape", xlabel="Context, tokens", xscale="log")
        axes.set_xticks(contexts, [f"{context:,}" for context in contexts])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.axes[0].set(ylabel="Decode tokens/s", ylim=0)
    figure.axes[-1].legend()
    figure.suptitle(f"{sms} SMs of an {rows[0]['gpu']}, random weights")
    figure.savefig(output, dpi=110)


@main.command()
@click.option("--shape", "name", type=click.Choice(list(SHAPES)), default="llama-3.2-1b")
@click.option("--context", default=512)
@click.option("--sms", type=int)
def step(name: str, context: int, sms: int | None) -> None:
    """Run one adaptive step between the profiler's start and stop, so that Nsight Compute can count its bytes.

    \b
    ncu --clock-control none --cache-control all --graph-profiling graph --profile-from-start off
        --metrics dram__bytes_read.sum python benchmarks/speed.py step --sms 16
    """
    from cuda.bindings import driver

    architecture = as_exported(name)
    graph = random_graph(architecture)
    with closing(CudaBackend(graph, context + STEPS, open_gpu(sms))) as backend:
        sparsity = sparsity_of("adaptive", Benchmark(backend, architecture.vocabulary, context, sampler()))
        row = Span([1], context, sparsity, logits=[0])
        driver.cuProfilerStart()
        (rate,) = backend.step([row], [Sampling()]).rates
        driver.cuProfilerStop()
        (scanned,) = backend.step([row]).head_rates
    read = architecture.weight_bytes_read(rate, scanned)
    read += architecture.state_bytes_read(context, sparsity.budget_at(context))
    click.echo(f"At the counted rate of {rate:.4f}, the step should read {read / 1e6:.1f} MB.")


if __name__ == "__main__":
    main()
