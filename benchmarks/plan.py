"""Compares `plan`'s estimates with real bundles, a starved GPU and published figures: `python -m benchmarks.plan`."""

from collections import defaultdict
from contextlib import closing
from pathlib import Path

import click

from benchmarks.fit_board_model import POINTS, read_points
from benchmarks.fit_kernel_model import H100_MHZ, MODELS, cost_of, exported, sized
from dsa_edge.backends.cuda import StarvedBackend
from dsa_edge.backends.plan import MemoryPlan
from dsa_edge.backends.select import open_gpu
from dsa_edge.bundle.store import open_bundle
from dsa_edge.cli.console import note, print_table
from dsa_edge.cli.options import PATH
from dsa_edge.cli.plan import open_outline
from dsa_edge.description.architecture import Architecture
from dsa_edge.evaluate.planning import BoardSetup, fit_on
from dsa_edge.evaluate.shapes import SHAPES, default_head_rate, default_modes, random_graph
from dsa_edge.evaluate.speed import Benchmark
from dsa_edge.power.hardware.boards import StockMode, find_board
from dsa_edge.power.model import BoardModel, KernelModel

STEPS = 32
RUNS = 5
MAX_ERROR = 0.15
STARVED = ("llama-3.2-1b", "smollm2-1.7b", "qwen3-0.6b")
_BY_GB = {"0.98": sized(1536, 28, 12, 2, 8960), "4.62": sized(4096, 32, 32, 8, 14336, 128_256)}  # llama.cpp's models


def span(errors: list[float]) -> str:
    return f"{min(errors):+.0%} to {max(errors):+.0%}" if errors else ""


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--pair", "pairs", type=(str, PATH), multiple=True, required=True, help="A model, and a bundle of it.")
@click.option("--recipe", help="That the bundles were made with.")
@click.option("--context", default=4096)
def memory(pairs: tuple[tuple[str, Path], ...], recipe: str | None, context: int) -> None:
    """Compare the memory planned from each model's config with what the cuda back end lays out for its bundle."""
    rows = []
    for model, path in pairs:
        outline = open_outline(model, None, recipe, None, False)
        planned = fit_on(find_board("orin-nano-8"), outline.architecture, context, 0)
        bundle = open_bundle(path)
        real = MemoryPlan(bundle.graph, context).footprint.total
        weights = bundle.files["weights.bin"]
        sizes = (f"{size / 1e6:,.1f}" for size in (planned.needed.weights, weights, planned.needed.total, real))
        rows.append((model, *sizes, f"{planned.needed.total / real - 1:+.2%}"))
    print_table(rows, ("Model", "Weights, planned", "weights.bin", "MB, planned", "MB, the bundle's", "Error"))


@main.command()
@click.option("--shape", "names", type=click.Choice(list(MODELS)), multiple=True, default=STARVED)
@click.option("--context", "contexts", type=int, multiple=True, default=[512, 8192])
@click.option("--sms", default=16)
@click.option("--mhz", default=H100_MHZ, help="The clock of this GPU's SMs.")
def starved(names: tuple[str, ...], contexts: tuple[int, ...], sms: int, mhz: int) -> None:
    """Compare the speed model, given this GPU's read ceiling, with what `bench --starved` measures. A miss exits 1."""
    rows = []
    worst = 0.0
    modes = default_modes()
    for name in names:
        architecture = exported(MODELS[name])
        gpu = open_gpu(sms)
        note(f"{name} on {gpu.sms} SMs")
        with closing(StarvedBackend(random_graph(architecture), max(contexts) + STEPS, gpu)) as backend:
            for context in contexts:
                benchmark = Benchmark(backend, architecture.vocabulary, context)
                for mode in ("dense", "adaptive"):
                    rate = modes[mode].rate
                    sparsity = benchmark.fit_sparsity(rate, STEPS, default_head_rate(rate))
                    measured = benchmark.measure(sparsity.routed_as(modes[mode]), STEPS, RUNS).tokens_per_s
                    ceiling = backend.read_ceiling() / 1e9
                    cost = cost_of(architecture, modes[mode].budget_at(context), rate, context)
                    planned = 1 / cost.gpu_s(rate, gpu.sms, mhz, ceiling)
                    worst = max(worst, abs(planned / measured - 1))
                    figures = (f"{value:.1f}" for value in (ceiling, measured, planned))
                    rows.append((name, f"{context:,}", mode, *figures, f"{planned / measured - 1:+.1%}"))
    print_table(rows, ("Shape", "Context", "Mode", "Ceiling, GB/s", "Tokens/s", "Planned", "Error"))
    click.get_current_context().exit(int(worst > MAX_ERROR))


@main.command()
def published() -> None:
    """Compare the speed model, given another runtime's bytes, with that runtime's published figures on boards."""
    decode = defaultdict(list)  # relative errors, by runtime and board
    prefill = defaultdict(list)
    watts = defaultdict(list)

    def modelled(architecture: Architecture, gb: float, context: int, board: BoardModel) -> KernelModel:
        return KernelModel.on(board, cost_of(exported(architecture), None, 1, context)._replace(gb=(gb,)))

    for point in read_points("edge_llm_points.csv"):
        setup = BoardSetup.named(point["board"], plain=point["flashed"] == "plain")
        architecture = MODELS[point["model"]]
        # It is taken to have an FP16 scale for 128 weights, an FP16 head and an FP16 cache.
        weights = architecture.layer_weights * (1 / 2 + 2 / 128) + 2 * architecture.hidden * architecture.vocabulary
        gb = (weights + architecture.state_bytes_read(2048, None)) / 1e9
        mhz = setup.steps[-1]
        model = modelled(architecture, gb, 2048, BoardModel.of(setup.board))
        key = "TensorRT Edge-LLM", setup.board.flashed_title
        decode[key].append(1 / model.token_s(mhz) / float(point["tokens_per_s"]) - 1)
        prefill[key].append(1e3 * 2048 / model.prefill_pace(mhz, 2048) / float(point["prefill_ms"]) - 1)
    for point in POINTS:
        if point["program"] == "matvec":
            continue
        board = find_board(point["board"])
        mhz = float(point["gpu_mhz"])
        idle = float(point["idle_watts"] or 0)
        mode = StockMode(name="", memory_mhz=float(point["memory_mhz"]), sms=int(point["sms"]), idle_watts=idle)
        architecture = _BY_GB.get(point["gb"], SHAPES["llama-3.2-1b"])
        model = modelled(architecture, float(point["gb"]), 128, BoardModel.of(board, mode=mode))
        key = point["program"], board.flashed_title
        decode[key].append(float(point["ms"]) / 1e3 / model.token_s(mhz) - 1)
        if point["watts"]:
            watts[key].append(model.watts(mhz) / float(point["watts"]) - 1)
    rows = [
        (*key, str(len(errors)), span(errors), span(prefill[key]), span(watts[key])) for key, errors in decode.items()
    ]
    print_table(rows, ("Runtime", "Board", "Points", "Tokens/s", "First token's time", "Watts"))


if __name__ == "__main__":
    main()
