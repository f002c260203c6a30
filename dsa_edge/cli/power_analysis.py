"""`power report` and `power simulate`, which need no board."""

import math
from dataclasses import asdict
from pathlib import Path

import click

from dsa_edge.bundle.manifest import DEFAULT_MODE, MODES
from dsa_edge.cli.console import note, print_json, print_table
from dsa_edge.cli.options import PATH, FiniteRange, as_json
from dsa_edge.errors import DsaEdgeError
from dsa_edge.evaluate.shapes import default_ladder, default_modes
from dsa_edge.power.boards import find_board, load_boards
from dsa_edge.power.comparison import CAVEAT, compare
from dsa_edge.power.model import DENSE_GB, BoardModel
from dsa_edge.power.plan import Plan, Rates
from dsa_edge.power.plots import check_plot, plot_series, plot_traces
from dsa_edge.power.policy import Cap, load_policy
from dsa_edge.power.report import read_log
from dsa_edge.power.series import LONGEST_STEP_S
from dsa_edge.power.simulation import WORKLOADS, World

_plot = click.option(
    "--plot", type=PATH, callback=lambda _, __, path: path and check_plot(path), help="Draw it into this file."
)


@click.command()
@click.argument("log", type=PATH)
@click.option("--rails", metavar="A,B", default="", help="The rails to add up.  [default: the board's total]")
@click.option("--interval", type=FiniteRange(0.001, LONGEST_STEP_S), help="Seconds between tegrastats' untimed lines.")
@_plot
@as_json
def report(log: Path, rails: str, interval: float | None, plot: Path | None, as_json: bool) -> None:
    """Sum up LOG: one of ours, jtop_logger's CSV, or tegrastats' text."""
    series = read_log(log, [name.strip() for name in rails.split(",") if name.strip()], interval)
    found = series.summary()
    for warning in found.warnings:
        note(f"Warning: {log}: {warning}")
    if plot:
        plot_series(series, log.name, plot)
    if as_json:
        print_json(asdict(found))
        return
    rows = [
        ("Samples", f"{found.samples:,} of {found.format}, over {found.seconds:,.1f} s"),
        *([("Gaps", f"{found.gaps:,}, left out of every sum")] if found.gaps else []),
        ("Mean", f"{found.mean_watts:.2f} W: {' + '.join(found.total_of) or 'the logged total'}"),
        *((f"  {name}", f"{watts:.2f} W") for name, watts in found.rail_watts.items()),
        ("Peak", f"{found.peak_watts:.2f} W"),
        ("Energy", f"{found.joules:,.1f} J"),
    ]
    if found.joules_per_token:
        rows.append(("For a token", f"{found.joules_per_token:.3f} J over {found.tokens:,} tokens, idle time included"))
    print_table(rows)


@click.command()
@click.argument("policy", default="agx-orin-25w")
@click.option("--device", default="agx-orin-64", help="A board profile, in its fastest mode.")
@click.option("--workload", type=click.Choice(list(WORKLOADS)), default="steady")
@click.option("--mode", type=click.Choice(MODES), default=DEFAULT_MODE, help="Of the default recipe.")
@click.option("--seconds", type=FiniteRange(15, 3600), default=60.0)
@click.option("--mb-per-token", type=FiniteRange(10, 20_000), default=1e3 * DENSE_GB, help="That a dense token reads.")
@click.option("--power-error", type=FiniteRange(-0.5, 0.5), default=0.0, help="How far the truth is off the model.")
@click.option("--ambient", type=FiniteRange(-40, 90), default=25.0, help="Degrees Celsius.")
@_plot
@as_json
def simulate(
    policy: str,
    device: str,
    workload: str,
    mode: str,
    seconds: float,
    mb_per_token: float,
    power_error: float,
    ambient: float,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Run POLICY on a model of a board, beside the top clock and the best fixed one."""
    chosen, board = load_policy(policy), find_board(device)
    steps = (board.super_clocks or board.clocks).gpu_steps_mhz
    if not (board.draw and steps):
        known = [name for name, other in load_boards().items() if other.draw and other.clocks.gpu_steps_mhz]
        raise DsaEdgeError(f"No model was fitted for {board.name}. Choose one of {', '.join(known)}.")
    if chosen.rails and set(chosen.rails) != set(board.rails.total):
        raise DsaEdgeError(f"The model has only the total of {board.name}, {' + '.join(board.rails.total)}. Use that.")
    modes = {name: settings.rate for name, settings in default_modes().items()}
    plan = Plan(chosen, Rates(default_ladder(), modes, modes[mode]), BoardModel.of(board), steps, math.inf)
    world = World(BoardModel.of(board, mb_per_token / 1e3), steps[-1], workload, seconds, power_error, ambient)
    for remark in plan.notes():
        note(f"Policy {chosen.name}: {remark}.")
    results, title = compare(plan, world), f"{board.title}, {workload} load, {mode}, {seconds:g} s"
    if plot:
        traces = {found.name: trace for found, trace in results}
        plot_traces(traces, chosen.watts if isinstance(chosen, Cap) else None, f"{title}\n{CAVEAT}", plot)
    if as_json:
        runs = [asdict(found) for found, _ in results]
        print_json({"simulated": True, "caveat": CAVEAT, "board": board.name, "workload": workload, "runs": runs})
        return
    click.echo(f"{title}\n{CAVEAT}")
    forms = (".1f", ".1f", ".1f", ".3f", ".0f", ".3f", ".2f", ".0f")
    rows = [
        [name, *("" if value is None else format(value, form) for value, form in zip(values, forms, strict=True))]
        for name, *values in (asdict(found).values() for found, _ in results)
    ]
    print_table(rows, ("", "Tokens/s", "Mean W", "Worst W", "J a token", "MHz", "Rate", "Changes/s", "Peak C"))
