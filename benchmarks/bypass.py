"""Block bypass: its quality beside the channel gate alone, what its gates should see, and its time on a GPU."""

import json
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import numpy as np

from dsa_edge.backends.select import open_backend
from dsa_edge.cli.console import ConsoleProgress, print_table
from dsa_edge.cli.options import PATH
from dsa_edge.description.layers import gate_units
from dsa_edge.evaluate.shapes import SHAPES, random_graph
from dsa_edge.evaluate.speed import Benchmark
from dsa_edge.evaluate.windows import spread_windows
from dsa_edge.files import read_text
from dsa_edge.ops.step import ALWAYS, NEVER, Sparsity
from dsa_edge.runtime.tokenizer import Tokenizer

SHARES = [0.01, 0.04]
SPARED, STEPS = 4, 200


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("model")
@click.option("--calibration", type=PATH, required=True)
@click.option("--text", type=PATH, required=True)
@click.option("--windows", default=4)
@click.option("--recipe")
@click.option("--inputs", is_flag=True, help="Also compare what a gate could be shown.")
@click.option("-o", "--output", type=PATH, required=True)
def curves(
    model: str, calibration: Path, text: Path, windows: int, recipe: str | None, inputs: bool, output: Path
) -> None:
    """Quantize MODEL, and score each rung with and without bypass, by export's own simulation."""
    import torch

    from dsa_edge.export.device import computing, generator
    from dsa_edge.export.model.simulation import Simulation
    from dsa_edge.export.pipeline import quantize
    from dsa_edge.export.quantized import Quantized
    from dsa_edge.export.recipe import BypassSettings, Recipe
    from dsa_edge.export.source.calibration import CalibrationSet, read_calibration
    from dsa_edge.export.source.checkpoint import open_checkpoint
    from dsa_edge.export.sparsity.block_gates import distil_gates
    from dsa_edge.export.sparsity.bypass import Trial, level_gates
    from dsa_edge.export.sparsity.ladder import Quantiles, measure_rungs

    progress = ConsoleProgress()
    with TemporaryDirectory() as folder:
        facts = quantize(model, Path(folder, "q"), recipe, calibration, progress=progress)
        packed = Quantized.load(Path(folder, "q"))
    with computing(progress):
        source = open_checkpoint(model).load()
        tokenizer = Tokenizer(packed.text, facts.template_tokens)
        settings = Recipe.model_validate(facts.recipe)
        context = facts.architecture.max_context
        calibration_text = read_calibration(calibration, tokenizer, settings.calibration, context)
        data = CalibrationSet(calibration_text, tokenizer, settings.calibration, context)
        fitted = data.fitting_windows(source, generator(settings.seed), progress)
        scored = torch.tensor(
            spread_windows(tokenizer.encode_plain(read_text(text)), fitted.shape[1], windows, tokenizer.opening)
        )
        gates, costs = distil_gates(packed.tensors, facts.architecture, fitted, SPARED, STEPS, generator(0), progress)
        simulation = Simulation(
            packed.tensors | gates, facts.architecture.model_copy(update={"bypass": True}), progress
        )
        plain = measure_rungs(simulation, {r.rate: r.threshold for r in facts.ladder}, scored, source, progress)
        trial = Trial(
            simulation, Quantiles(simulation, fitted), facts.ungated, plain, level_gates(simulation, fitted, costs)
        )
        settings, rates = BypassSettings(use="winning", shares=SHARES), [rung.rate for rung in plain[1:]]
        report, tried = trial.measure(settings, rates, scored, source, progress)
        result = {"model": Path(model).name, "parameters": report.parameters}
        result |= {"plain": list(map(dict, plain)), "bypass": list(map(dict, tried))}
        output.write_text(json.dumps(result))
        rows = [
            (f"{r.rate}", f"{r.counted_rate:.3f}", f"{r.share:.1%}", f"{r.kl:.4f}", f"{r.plain_kl:.4f}") for r in tried
        ]
        print_table(rows, ("Rung", "Counted", "Blocks skipped", "KL", "Without, at equal bytes"))
        if inputs:
            explained = compare_inputs(simulation, fitted, facts.ladder[2].threshold)
            rows = [(name, f"{share:.1%}") for name, share in explained.items()]
            print_table(rows, ("A gate's inputs", "Variance explained"))


def compare_inputs(simulation: Any, windows: Any, threshold: float) -> dict[str, float]:
    """Of the logarithm of a block's cost, on windows that the gate did not learn from, over every third block."""
    import torch

    from dsa_edge.description.tensors import prefixed
    from dsa_edge.export.device import generator
    from dsa_edge.export.model.gate import Gate
    from dsa_edge.export.sparsity.block_gates import block_costs, fit_gate, predicted_cost
    from dsa_edge.progress import SILENT

    class Activity(Gate):
        def observe(self, projection: str, scores: Any, keep: Any, outputs: int) -> None:
            reads.setdefault(projection, []).append(keep[0].sum(dim=-1).float() * outputs)

    reads: dict[str, list[Any]] = {}
    simulation.run(windows, [run := Activity(threshold)], "Counting activity")
    logs = (simulation.fine_logits(hidden[0, :-1]).log_softmax(dim=-1) for hidden in run.hidden)
    entropy = torch.cat([-(each.exp() * each).sum(dim=-1) for each in logs])  # of the choice of each token
    recent = torch.stack([entropy, torch.stack([entropy.roll(back) for back in range(8)]).mean(dim=0)], dim=1)
    spared, explained = SPARED * (windows.shape[1] - 1), {}
    for index, state, costs in block_costs(simulation.tensors, simulation.shape, windows, SILENT):
        if index % 3:
            continue
        earlier = [torch.cat(rows) for rows in list(reads.values())[: 4 * index + 2]]
        activity = torch.stack([sum(earlier), sum(earlier[-4:])], dim=1) / sum(earlier).mean()
        choices = {"entropy": [recent], "activity": [activity], "state": [state], "all": [state, recent, activity]}
        for name, parts in choices.items():
            inputs = torch.cat(parts, dim=1)
            gate = fit_gate(inputs[spared:], costs[spared:], gate_units(state.shape[1]), STEPS, generator(0))
            errors = predicted_cost(prefixed("layers.0.bypass", gate), 0, inputs[:spared]) - costs[:spared]
            explained.setdefault(name, []).append(1 - float(errors.var() / costs[:spared].var()))
    return {name: float(np.mean(shares)) for name, shares in explained.items()}


@main.command()
@click.argument("results", type=click.File(), nargs=-1, required=True)
@click.option("-o", "--output", type=PATH, required=True)
def plot(results: tuple[Any, ...], output: Path) -> None:
    """Draw a panel for each output of `curves`."""
    from matplotlib.figure import Figure

    figure = Figure((5.5 * len(results), 4), layout="constrained")
    for axes, result in zip(figure.subplots(1, len(results), squeeze=False)[0], map(json.load, results), strict=True):
        lines = {"the channel gate alone": result["plain"]}
        lines |= {f"bypassing {s:.1%} of the blocks": result["bypass"][i :: len(SHARES)] for i, s in enumerate(SHARES)}
        for label, rungs in lines.items():
            axes.plot(
                [r.get("equal_rate", r["counted_rate"]) for r in rungs], [r["kl"] for r in rungs], "o-", label=label
            )
        axes.set(
            title=result["model"],
            xlabel="Bytes, as the activation rate that reads as many",
            ylabel="KL from the source",
        )
        axes.grid(alpha=0.3, which="both")
        axes.legend()
    figure.savefig(output, dpi=110)


@main.command()
@click.option("--sms", default=16)
def timing(sms: int) -> None:
    """An FFN block of the llama-3.2-1b shape, in `adaptive` at a context of 512. Then the same against the lowering."""
    from dsa_edge.backends.ort import OrtBackend

    shape, rows = SHAPES["llama-3.2-1b"], []
    gated = random_graph(shape.model_copy(update={"bypass": True}))
    cases = {"without gates": (), "kept": (NEVER,) * shape.layers, "bypassed": (ALWAYS,) * shape.layers}
    for name, cutoffs in cases.items():
        with closing(open_backend("cuda", gated if cutoffs else random_graph(shape), shape, 576, sms=sms)) as cuda:
            benchmark = Benchmark(cuda, shape.vocabulary, 512)
            speed = benchmark.measure(Sparsity(benchmark.fit_threshold(0.74, 64), 2048, cutoffs), 64, 5)
            parts = cuda.step_breakdown()
            block = [1e6 * parts.get(part, 0) / shape.layers for part in ("bypass", "gate_up", "down")]
            rows.append([name, *(f"{us:.2f}" for us in (*block, sum(block))), f"{speed.tokens_per_s:.0f}"])
            tokens, learned = list(range(100, 116)), Sparsity(cutoffs=(0,) * shape.layers)
            hidden, rates = cuda.score(tokens, 1, learned)
    print_table(rows, ("Microseconds", "The gate", "gate_up", "down", "The block", "Tokens/s"))
    expected, expected_rates = OrtBackend(gated, shape, 16, exact=True).score(tokens, 1, learned)
    errors = np.linalg.norm(hidden - expected, axis=1) / np.linalg.norm(expected, axis=1)
    click.echo(
        f"With the gates deciding, the rates are {rates.round(3)}, at most {abs(rates - expected_rates).max():.1e}"
    )
    click.echo(f"from the lowering's, and the states at most {errors.max():.1e} from its.")


if __name__ == "__main__":
    main()
