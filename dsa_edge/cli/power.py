"""`power`."""

from contextlib import closing, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from dsa_edge.backends.memory import DEFAULT_RESERVE, parse_size
from dsa_edge.backends.select import open_on_bundle
from dsa_edge.bundle.manifest import DEFAULT_MODE, MODES
from dsa_edge.bundle.store import open_bundle
from dsa_edge.cli.console import note, print_json, print_table
from dsa_edge.cli.options import PATH, FiniteRange, as_json, backend_option, reserve_memory
from dsa_edge.cli.plan import lengths, open_outline, outline_options
from dsa_edge.errors import DsaEdgeError
from dsa_edge.evaluate.planning import check_fit
from dsa_edge.evaluate.policies import CONTEXT, check_policies
from dsa_edge.power.dvfs.plan import Rates
from dsa_edge.power.dvfs.policy import Cap, load_policy, policy_names
from dsa_edge.power.hardware.boards import Board, find_board
from dsa_edge.power.hardware.jetson import open_jetson
from dsa_edge.power.hardware.journal import BoardTransaction, has_journal
from dsa_edge.power.hardware.status import board_status
from dsa_edge.power.logs.reader import read_log
from dsa_edge.power.logs.recorder import DEFAULT_INTERVAL_S, DEFAULT_MAX_BYTES, PowerRecorder
from dsa_edge.power.logs.series import LONGEST_STEP_S, CapSummary
from dsa_edge.power.model import DENSE_GB, BoardModel
from dsa_edge.power.plots import check_plot, plot_series, plot_traces
from dsa_edge.power.simulation import CAVEAT, INT4_RATES, WORKLOADS, compare, default_policy, modelled_boards, set_up

_plot = click.option(
    "--plot", type=PATH, callback=lambda _, __, path: path and check_plot(path), help="Draw it into this file."
)

_MOST_STEPS_SHOWN = 16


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
        ("Files", ", ".join(Path(name).name for name in found.files) if len(found.files) > 1 else None),
        ("Gaps", f"{found.gaps:,}, left out of every sum" if found.gaps else None),
        ("Mean", f"{found.mean_watts:.2f} W: {' + '.join(found.total_of) or 'the logged total'}"),
        *((f"  {name}", f"{watts:.2f} W") for name, watts in found.rail_watts.items()),
        ("Peak", f"{found.peak_watts:.2f} W"),
        *(("Cap", _cap_in_words(cap)) for cap in found.caps),
        ("Energy", f"{found.joules:,.1f} J"),
        ("Memory clock", f"up to {found.memory_mhz:g} MHz" if found.memory_mhz else None),
    ]
    if found.joules_per_token:
        rows.append(("For a token", f"{found.joules_per_token:.3f} J over {found.tokens:,} tokens, idle time included"))
    print_table(rows)


def _cap_in_words(cap: CapSummary) -> str:
    held = f"{cap.watts:g} W on {' + '.join(cap.rails) or 'the logged total'} for {cap.seconds:,.1f} s"
    verdict = "passed" if cap.passed else "held"
    return f"{held}, {verdict}: mean {cap.mean_watts:.2f} W, at worst {cap.worst_watts:.2f} W"


class _DeviceOption(click.Option):
    """An option whose help names the modelled boards. Their profiles are read only when the help is shown."""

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
@click.option(
    "--tokens-per-step", type=FiniteRange(1, 16), help="With --model: what drafts give.  [default: as `plan` counts]"
)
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
    tokens_per_step: float | None,
    **of_model: Any,
) -> None:
    if policy and Path(policy).is_dir() and policy not in policy_names():
        raise click.UsageError(f"{policy} is a folder, not a policy. Give a model or a bundle as --model {policy}.")
    if model and mb_per_token:
        raise click.UsageError("--model settles what a token reads. Drop --mb-per-token.")
    if (tokens_per_step or 1) > 1 and not model:
        raise click.UsageError("--tokens-per-step needs --model.")
    board = find_board(device)
    chosen = default_policy(board) if policy is None else load_policy(policy)
    mode, rates, usual_tokens_per_step = _rates(model, board, mode, **of_model)
    tokens_per_step = tokens_per_step or usual_tokens_per_step
    gb = mb_per_token / 1e3 if mb_per_token else DENSE_GB
    plan, world, power_mode = set_up(chosen, board, rates, gb, power_error)
    world = replace(world, workload=workload, seconds=seconds, ambient_c=ambient, tokens_per_step=tokens_per_step)
    note(plan.describe(board.rails.total, caps_memory=chosen.memory_mhz is not None))
    for remark in plan.notes():
        note(f"Policy {chosen.name}: {remark}.")
    where = f"{model} on {board.flashed_title}" if model else board.flashed_title
    where += f" in {power_mode.name}" if power_mode else ""
    results = compare(plan, world, BoardModel.of(board, mode=power_mode).memory_mhz)
    title = f"{where}, {workload} load, {mode}, {seconds:g} s"
    if plot:
        traces = {found.name: trace for found, trace in results}
        plot_traces(traces, chosen.watts if isinstance(chosen, Cap) else None, f"{title}\n{CAVEAT}", plot)
    if as_json:
        runs = [asdict(found) | {"bits_per_weight": found.activation_rate * rates.bits} for found, _ in results]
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
    rows = [[*row, f"{found.activation_rate * rates.bits:.2f}"] for row, (found, _) in zip(rows, results, strict=True)]
    print_table(rows, ("", "Tokens/s", "Mean W", "Worst W", "J a token", "MHz", "Rate", "Changes/s", "Peak C", "Bits"))


def _rates(
    model: str | None, board: Board, mode: str | None, context: int | None, prompt_tokens: int | None, **export: Any
) -> tuple[str, Rates, float]:
    """Return the mode that runs, what the governor would be told of the model, and its tokens a step."""
    if model is None:
        if context is not None or prompt_tokens or any(export.values()):
            raise click.UsageError(
                "--context, --prompt-tokens, --cache, --recipe, --keep, --bits and --tune need --model."
            )
        mode = mode or DEFAULT_MODE
        return mode, replace(INT4_RATES, asked=INT4_RATES.modes[mode]), 1.0
    outline = open_outline(model, **export)
    context, prompt = lengths(outline, context, prompt_tokens)
    check_fit(model, outline, board, context, DEFAULT_RESERVE)
    mode = mode or outline.default_mode
    return mode, outline.rates(mode, prompt), outline.tokens_per_step


@click.group(commands=[report, simulate])
def power() -> None:
    """Watch and set a Jetson's power, read power logs, and try policies."""


@power.command()
@as_json
def status(as_json: bool) -> None:
    """Show the modes, the clocks, the rails and the thermal zones. It needs no root."""
    jetson = open_jetson(wait_s=0)
    found = board_status(jetson)
    if as_json:
        print_json(found)
        return
    rows: list[tuple[str, str | None]] = [("Board", jetson.title)]
    rows.append(("Mode", found["mode"] or jetson.nvpmodel.conf_fault or "none is set"))
    for mode in found["modes"]:
        cap = f"GPU up to {mode['gpu_cap_mhz']:g} MHz" if mode["gpu_cap_mhz"] else "GPU not capped"
        cap += f", memory up to {mode['memory_cap_mhz']:g}" if mode["memory_cap_mhz"] else ""
        rows.append((f"  {mode['name']}", cap + (", needs a reboot" if mode["needs_reboot"] else "")))
    total = found["total_watts"]
    throttled = found["throttled_mhz"]
    zones = jetson.sensors.zones
    rows += [
        ("GPU clock", f"{_figure(found['gpu_mhz'], 'g')} MHz, held from {found['min_mhz']:g} to {found['max_mhz']:g}"),
        ("  Throttled", f"to {throttled:g} MHz by the kernel, for heat" if throttled else None),
        ("  Steps", _steps(jetson.clock.steps)),
        ("Memory clock", f"up to {_figure(found['memory_cap_mhz'], 'g')} MHz"),
        ("  Capped in", found["memory_file"]),
        ("  Steps", _steps(found["memory_steps_mhz"]) or None),
        ("Power", f"{total:.2f} W: {' + '.join(jetson.total_rails)}" if total else "no reading"),
        *((f"  {name}", f"{value:.2f} W") for name, value in found["rail_watts"].items()),
        *((name, f"{c:.1f} C, trips at {zones[name].trip_c:g}") for name, c in found["temperatures_c"].items()),
    ]
    rights = "may run the governor"
    if jetson.memory and not found["may_cap_memory"]:
        rights += ", but not cap the memory"
    rows.append(("This user", rights if found["may_govern"] else "may not change the clock"))
    if found["changed"]:
        rows.append(("Changed", "by a governor. If none is running, use `dsa-edge power restore`"))
    print_table(rows)


@power.command()
@click.argument("name")
@as_json
def mode(name: str, as_json: bool) -> None:
    """Switch to the nvpmodel mode NAME, if that needs no reboot. `power status` lists this board's modes."""
    jetson = open_jetson()
    wanted = jetson.nvpmodel.named(name)
    with closing(BoardTransaction(jetson)) as transaction:
        transaction.restore()
        try:
            jetson.nvpmodel.switch(wanted)
        finally:
            limits = jetson.clock.limits()
            note(f"The GPU is held from {limits.low:g} to {limits.high:g} MHz.")
    if as_json:
        print_json({"mode": wanted.name, "min_mhz": limits.low, "max_mhz": limits.high})
    else:
        click.echo(f"The mode is {wanted.name}.")


@power.command()
@as_json
def restore(as_json: bool) -> None:
    """Put back the mode and the clocks that a killed governor left changed."""
    jetson = open_jetson()
    restored = None
    if has_journal(jetson):
        with closing(BoardTransaction(jetson)) as transaction:
            restored = transaction.restore()
    if as_json:
        print_json({"restored": restored})
    else:
        click.echo(f"Restored {restored}." if restored else "There is nothing to restore.")


@power.command()
@click.option("-o", "--output", type=PATH, default="power.csv", help="The CSV file to append to.")
@click.option("--interval", type=FiniteRange(0.05, LONGEST_STEP_S / 2), default=DEFAULT_INTERVAL_S, help="Seconds.")
@click.option("--duration", type=FiniteRange(0, 1e9), help="Seconds to log for.  [default: until Ctrl-C]")
@click.option(
    "--max-size", metavar="SIZE", default=f"{DEFAULT_MAX_BYTES // 10**6}M", help="Of FILE and FILE.1 together."
)
def log(output: Path, interval: float, duration: float | None, max_size: str) -> None:
    """Log the board's power, from jtop's service or else from sysfs. It changes nothing."""
    max_bytes = parse_size(max_size)
    if max_bytes < 10_000:
        raise DsaEdgeError(f"--max-size {max_size} is too small. Give 0.01M or more.")
    with closing(PowerRecorder(open_jetson(), output, interval, max_bytes)) as recorder, suppress(KeyboardInterrupt):
        note(f"Logging to {output}.")
        if not recorder.wait(duration):
            click.get_current_context().exit(1)
    note(f"Took {recorder.samples:,} samples.")


@power.command()
@click.argument("bundle", type=PATH)
@click.option("--seconds", type=FiniteRange(1, 3600), default=20.0, help="For each of the six trials.")
@backend_option
@reserve_memory
@as_json
def check(bundle: Path, seconds: float, backend: str, reserve: int, as_json: bool) -> None:
    """Run BUNDLE under each kind of policy, and check what the board did. A miss exits 1."""
    jetson = open_jetson()
    opened = open_bundle(bundle)
    trials = []
    with closing(open_on_bundle(backend, opened, CONTEXT, reserve)) as running:
        for trial in check_policies(jetson, opened.manifest, running, seconds):
            trials.append(trial)
            note(f"Tried {trial.policy}, {trial.mode}.")
    ok = all(trial.ok for trial in trials)
    if as_json:
        print_json({"board": jetson.title, "ok": ok, "trials": list(map(asdict, trials))})
    else:
        rows = []
        for trial in trials:
            joules = _figure(trial.watts and trial.watts / trial.tokens_per_s, ".3f")
            figures = _figure(trial.mhz, "g"), _figure(trial.watts, ".1f"), f"{trial.tokens_per_s:.1f}", joules
            rows.append((trial.policy, trial.mode, *figures, trial.expected, "" if trial.ok else "MISSED"))
        print_table(rows, ("Policy", "Mode", "MHz", "Watts", "Tokens/s", "J a token", "Expected", ""))
    click.get_current_context().exit(0 if ok else 1)


def _steps(steps: tuple[float, ...]) -> str:
    if len(steps) > _MOST_STEPS_SHOWN:
        return f"{len(steps)}, from {steps[0]:g} to {steps[-1]:g}"
    return " ".join(f"{step:g}" for step in steps)


def _figure(value: float | None, form: str) -> str:
    return "?" if value is None else format(value, form)
