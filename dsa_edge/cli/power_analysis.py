"""`power report` and `power simulate`, which need no board."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from dsa_edge.backends.memory import DEFAULT_RESERVE
from dsa_edge.bundle.manifest import DEFAULT_MODE, MODES
from dsa_edge.cli.console import note, print_json, print_table
from dsa_edge.cli.options import PATH, FiniteRange, as_json
from dsa_edge.cli.outline import lengths, open_outline, outline_options
from dsa_edge.errors import DsaEdgeError
from dsa_edge.evaluate.fit import alternatives, fit_shape
from dsa_edge.evaluate.shapes import default_ladder, default_modes
from dsa_edge.power.dvfs.plan import Rates
from dsa_edge.power.dvfs.policy import Cap, load_policy, policy_names
from dsa_edge.power.hardware.boards import Board, find_board
from dsa_edge.power.logs.reader import read_log
from dsa_edge.power.logs.series import LONGEST_STEP_S, CapSummary
from dsa_edge.power.model import DENSE_GB, BoardModel
from dsa_edge.power.plots import check_plot, plot_series, plot_traces
from dsa_edge.power.simulation import CAVEAT, WORKLOADS, compare, default_policy, modelled_boards, set_up

_plot = click.option(
    "--plot", type=PATH, callback=lambda _, __, path: path and check_plot(path), help="Draw it into this file."
)


@click.command()
@click.argument("log", type=PATH)
@click.option("--rails", metavar="A,B", default="", help="The rails to add up.  [default: the board's total]")
@click.option("--interval", type=FiniteRange(0.001, LONGEST_STEP_S), help="Seconds between tegrastats' lines.")
@_plot
@as_json
def report(log: Path, rails: str, interval: float | None, plot: Path | None, as_json: bool) -> None:
    """Sum up LOG: one of ours with its LOG.1, jtop_logger's CSV, or tegrastats' text."""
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
        *([("Files", ", ".join(Path(name).name for name in found.files))] if len(found.files) > 1 else []),
        *([("Gaps", f"{found.gaps:,}, left out of every sum")] if found.gaps else []),
        ("Mean", f"{found.mean_watts:.2f} W: {' + '.join(found.total_of) or 'the logged total'}"),
        *((f"  {name}", f"{watts:.2f} W") for name, watts in found.rail_watts.items()),
        ("Peak", f"{found.peak_watts:.2f} W"),
        *(("Cap", _cap_in_words(cap)) for cap in found.caps),
        ("Energy", f"{found.joules:,.1f} J"),
        *([("Memory clock", f"up to {found.memory_mhz:g} MHz")] if found.memory_mhz else []),
    ]
    if found.joules_per_token:
        rows.append(("For a token", f"{found.joules_per_token:.3f} J over {found.tokens:,} tokens, idle time included"))
    print_table(rows)


def _cap_in_words(cap: CapSummary) -> str:
    held = f"{cap.watts:g} W on {' + '.join(cap.rails) or 'the logged total'} for {cap.seconds:,.1f} s"
    return (
        f"{held}, {'passed' if cap.passed else 'held'}: mean {cap.mean_watts:.2f} W, at worst {cap.worst_watts:.2f} W"
    )


class _DeviceOption(click.Option):
    """Its help names the boards that have a model. The profiles are read only when the help is shown."""

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        self.help = f"\b\n{', '.join(modelled_boards())}"  # \b keeps click from breaking a name at its hyphen
        return super().get_help_record(ctx)


@click.command(
    help=f"""Run POLICY on a model of a board, beside the top clock and the best fixed one.

    \b
    POLICY is a YAML file or one of these, with any changes behind a colon:
      {", ".join(policy_names())}
    The default is agx-orin-25w on an AGX Orin, and otherwise cap:watts=15.

    The board is in its fastest nvpmodel mode, unless POLICY names another, as in cap:watts=15,nvpmodel=25W.
    Without --model it decodes a 1.7B model as llama.cpp would. With it, the speeds are those of `plan`.
    """,
)
@click.argument("policy", required=False)
@click.option("--device", cls=_DeviceOption, metavar="NAME", default="agx-orin-64")
@click.option("--model", "--bundle", metavar="MODEL|BUNDLE", help="The model to run, as `plan` takes it.")
@outline_options
@click.option("--workload", type=click.Choice(list(WORKLOADS)), default="steady", help="How requests arrive.")
@click.option("--mode", type=click.Choice(MODES), help="The model's mode.  [default: the model's own]")
@click.option("--seconds", type=FiniteRange(15, 3600), default=60.0, help="Of simulated time.")
@click.option(
    "--mb-per-token", type=FiniteRange(10, 20_000), help=f"That a dense token reads.  [default: {1e3 * DENSE_GB:g}]"
)
@click.option("--tokens-per-step", type=FiniteRange(1, 8), default=1.0, help="With --model: what drafts give.")
@click.option("--power-error", type=FiniteRange(-0.5, 0.5), default=0.0, help="How far the truth is off the model.")
@click.option("--ambient", type=FiniteRange(-40, 90), default=25.0, help="Degrees Celsius.")
@_plot
@as_json
def simulate(
    policy: str | None,
    device: str,
    workload: str,
    mode: str | None,
    seconds: float,
    mb_per_token: float | None,
    power_error: float,
    ambient: float,
    plot: Path | None,
    as_json: bool,
    model: str | None,
    tokens_per_step: float,
    **of_model: Any,
) -> None:
    if policy and Path(policy).is_dir() and policy not in policy_names():
        raise click.UsageError(f"{policy} is a folder, not a policy. Give a model or a bundle as --model {policy}.")
    if model and mb_per_token:
        raise click.UsageError("--model settles what a token reads. Drop --mb-per-token.")
    if tokens_per_step > 1 and not model:
        raise click.UsageError("--tokens-per-step needs --model.")
    board = find_board(device)
    chosen = default_policy(board) if policy is None else load_policy(policy)
    mode, rates = _rates(model, board, mode, **of_model)
    plan, world, power_mode = set_up(
        chosen, board, rates, mb_per_token / 1e3 if mb_per_token else DENSE_GB, power_error
    )
    world = replace(world, workload=workload, seconds=seconds, ambient_c=ambient, tokens_per_step=tokens_per_step)
    note(plan.describe(board.rails.total, caps_memory=chosen.memory_mhz is not None))
    for remark in plan.notes():
        note(f"Policy {chosen.name}: {remark}.")
    where = f"{model} on " * bool(model) + board.flashed_title + (f" in {power_mode.name}" if power_mode else "")
    results = compare(plan, world, BoardModel.of(board, mode=power_mode).memory_mhz)
    title = f"{where}, {workload} load, {mode}, {seconds:g} s"
    if plot:
        traces = {found.name: trace for found, trace in results}
        plot_traces(traces, chosen.watts if isinstance(chosen, Cap) else None, f"{title}\n{CAVEAT}", plot)
    if as_json:
        runs = [asdict(found) for found, _ in results]
        setting = {"board": board.name, "nvpmodel": power_mode and power_mode.name, "workload": workload, "mode": mode}
        hardware = {"model": model, "memory_mhz": world.model.memory_mhz, "sms": world.model.sms}
        print_json({"simulated": True, "caveat": CAVEAT, **setting, **hardware, "runs": runs})
        return
    click.echo(f"{title}\n{CAVEAT}")
    forms = (".1f", ".1f", ".1f", ".3f", ".0f", ".3f", ".2f", ".0f")
    rows = [
        [name, *("" if value is None else format(value, form) for value, form in zip(values, forms, strict=True))]
        for name, *values in (asdict(found).values() for found, _ in results)
    ]
    print_table(rows, ("", "Tokens/s", "Mean W", "Worst W", "J a token", "MHz", "Rate", "Changes/s", "Peak C"))


def _rates(
    model: str | None,
    board: Board,
    mode: str | None,
    context: int | None,
    prompt_tokens: int | None,
    **export: Any,
) -> tuple[str, Rates]:
    """The mode that runs, and what the governor would be told of the model."""
    if model is None:
        if context is not None or prompt_tokens or any(export.values()):
            raise click.UsageError("--context, --prompt-tokens, --cache, --recipe, --keep and --tune need --model.")
        modes = {name: settings.rate for name, settings in default_modes().items()}
        mode = mode or DEFAULT_MODE
        return mode, Rates(default_ladder(), modes, modes[mode])
    outline = open_outline(model, **export)
    context, prompt = lengths(outline, context, prompt_tokens)
    if not (fit := fit_shape(board, outline.shape, context, DEFAULT_RESERVE)).fits:
        found = alternatives(fit, outline.shape, outline.keep, DEFAULT_RESERVE)
        changes = [change.options or change.detail for change in found if "--reserve-memory" not in change.options]
        raise DsaEdgeError(
            f"{model} does not fit a {board.flashed_title} at a context of {context:,}, since it needs {fit.needed}. "
            f"Try {', or '.join(changes) or 'a smaller model'}."
        )
    mode = mode or outline.default_mode
    return mode, outline.rates(mode, prompt)
