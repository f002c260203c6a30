"""`power`, and those of its commands that need a board."""

from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path

import click

from dsa_edge.backends.memory import parse_size
from dsa_edge.backends.select import BACKENDS, open_on_bundle
from dsa_edge.bundle.store import open_bundle
from dsa_edge.cli.console import note, print_json, print_table
from dsa_edge.cli.options import PATH, FiniteRange, as_json, reserve_memory
from dsa_edge.cli.power_analysis import report, simulate
from dsa_edge.errors import DsaEdgeError
from dsa_edge.evaluate.policies import CONTEXT, check_policies
from dsa_edge.power.hardware.jetson import open_jetson
from dsa_edge.power.hardware.journal import BoardTransaction, has_journal
from dsa_edge.power.hardware.status import board_status
from dsa_edge.power.logs.recorder import DEFAULT_INTERVAL_S, DEFAULT_MAX_BYTES, PowerRecorder
from dsa_edge.power.logs.series import LONGEST_STEP_S

_MOST_STEPS_SHOWN = 16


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
    rows = [("Board", jetson.title), ("Mode", found["mode"] or jetson.nvpmodel.conf_fault or "none is set")]
    for mode in found["modes"]:
        cap = f"GPU up to {mode['gpu_cap_mhz']:g} MHz" if mode["gpu_cap_mhz"] else "GPU not capped"
        cap += f", memory up to {mode['memory_cap_mhz']:g}" if mode["memory_cap_mhz"] else ""
        rows.append((f"  {mode['name']}", cap + (", needs a reboot" if mode["needs_reboot"] else "")))
    total, throttled, zones = found["total_watts"], found["throttled_mhz"], jetson.sensors.zones
    rows += [
        ("GPU clock", f"{_figure(found['gpu_mhz'], 'g')} MHz, held from {found['min_mhz']:g} to {found['max_mhz']:g}"),
        *([("  Throttled", f"to {throttled:g} MHz by the kernel, for heat")] if throttled else []),
        ("  Steps", _steps(jetson.clock.steps)),
        ("Memory clock", f"up to {_figure(found['memory_cap_mhz'], 'g')} MHz"),
        *([("  Capped in", found["memory_file"])] if found["memory_file"] else []),
        *([("  Steps", _steps(found["memory_steps_mhz"]))] if found["memory_steps_mhz"] else []),
        ("Power", f"{total:.2f} W: {' + '.join(jetson.total_rails)}" if total else "no reading"),
        *((f"  {name}", f"{value:.2f} W") for name, value in found["rail_watts"].items()),
        *((name, f"{c:.1f} C, trips at {zones[name].trip_c:g}") for name, c in found["temperatures_c"].items()),
    ]
    rights = "may run the governor" + ", but not cap the memory" * bool(jetson.memory and not found["may_cap_memory"])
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
    jetson, restored = open_jetson(), None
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
    if (max_bytes := parse_size(max_size)) < 10_000:
        raise DsaEdgeError(f"--max-size {max_size} is too small. Give 0.01M or more.")
    with closing(PowerRecorder(open_jetson(), output, interval, max_bytes)) as recorder, suppress(KeyboardInterrupt):
        note(f"Logging to {output}.")
        if not recorder.wait(duration):
            click.get_current_context().exit(1)
    note(f"Took {recorder.samples:,} samples.")


@power.command()
@click.argument("bundle", type=PATH)
@click.option("--seconds", type=FiniteRange(1, 3600), default=20.0, help="For each of the six trials.")
@click.option("--backend", type=click.Choice(BACKENDS), default="auto", help="What runs the graph.")
@reserve_memory
@as_json
def check(bundle: Path, seconds: float, backend: str, reserve: int, as_json: bool) -> None:
    """Run BUNDLE under each kind of policy, and check what the board did. A miss exits 1."""
    jetson, opened, trials = open_jetson(), open_bundle(bundle), []
    with closing(open_on_bundle(backend, opened, CONTEXT, reserve)) as running:
        for trial in check_policies(jetson, opened.manifest, running, seconds):
            trials.append(trial)
            note(f"Tried {trial.policy}, {trial.mode}.")
    if as_json:
        print_json({"board": jetson.title, "ok": all(t.ok for t in trials), "trials": list(map(asdict, trials))})
    else:
        rows = [
            (
                *(t.policy, t.mode, _figure(t.mhz, "g"), _figure(t.watts, ".1f"), f"{t.tokens_per_s:.1f}"),
                *(_figure(t.watts and t.watts / t.tokens_per_s, ".3f"), t.expected, "" if t.ok else "MISSED"),
            )
            for t in trials
        ]
        print_table(rows, ("Policy", "Mode", "MHz", "Watts", "Tokens/s", "J a token", "Expected", ""))
    click.get_current_context().exit(0 if all(trial.ok for trial in trials) else 1)


def _steps(steps: tuple[float, ...]) -> str:
    if len(steps) > _MOST_STEPS_SHOWN:
        return f"{len(steps)}, from {steps[0]:g} to {steps[-1]:g}"
    return " ".join(f"{step:g}" for step in steps)


def _figure(value: float | None, form: str) -> str:
    return "?" if value is None else format(value, form)
