"""`build` and `doctor`."""

import time
from dataclasses import asdict
from pathlib import Path

import click

from dsa_edge.backends import select
from dsa_edge.backends.tensorrt.build import build as build_engine
from dsa_edge.bundle.store import open_bundle
from dsa_edge.cli.console import ConsoleProgress, note, print_json, print_table
from dsa_edge.cli.options import PATH, FiniteRange, as_json, cache_option, reserve_memory
from dsa_edge.doctor.finding import Finding
from dsa_edge.doctor.full import REPORT_FILE, examine_fully
from dsa_edge.doctor.report import Redactor, examine

_TRIAL_S = 20


@click.command()
@click.argument("bundle", type=PATH)
@cache_option
@reserve_memory
@as_json
def build(bundle: Path, reserve: int, as_json: bool, cache: str | None) -> None:
    """Build BUNDLE's TensorRT engine for this machine, and check it on the GPU."""
    opened = open_bundle(bundle, cache)
    started = time.monotonic()
    note("Building the engine.")
    engine = build_engine(opened, select.open_gpu, reserve)
    seconds = time.monotonic() - started
    record = engine.record
    if as_json:
        print_json({"engine": str(engine.path), "bytes": len(engine.data), "seconds": seconds, **record.model_dump()})
        return
    print_table(
        [
            ("Engine", f"{engine.path}, {len(engine.data) / 1e6:.1f} MB, in {seconds:.0f} s"),
            ("Built for", f"{record.built_for.tensorrt}, {record.built_for.gpu or 'no GPU'}"),
            ("Plugins", ", ".join(f"{count} {name}" for name, count in record.layers.items())),
            ("Status", f"{record.status}. {record.detail}"),
        ]
    )


@click.command()
@click.argument("bundle", type=PATH, required=False)
@click.option("--full", is_flag=True, help="For a board's first run: check and measure everything, and write a report.")
@click.option("-o", "--output", type=PATH, help=f"The report of --full.  [default: {REPORT_FILE}]")
@click.option("--seconds", type=FiniteRange(1, 3600), help=f"For each power trial of --full.  [default: {_TRIAL_S}]")
@reserve_memory
@as_json
def doctor(
    bundle: Path | None, reserve: int, as_json: bool, full: bool, output: Path | None, seconds: float | None
) -> None:
    """Check this machine and, given BUNDLE, every back end's outputs and speed. A fault exits 1.

    With --full it takes some minutes, changes the board's clocks, and puts them back.
    """
    if full and bundle is None:
        raise click.UsageError("--full runs a model. Give a BUNDLE too.")
    if not full and (output or seconds):
        raise click.UsageError("--output and --seconds are for --full. Add that, or drop them.")
    findings: list[Finding] = []
    output = output or Path(REPORT_FILE)
    if bundle and full:
        examination = examine_fully(bundle, output, reserve, seconds or _TRIAL_S, ConsoleProgress())
    else:
        examination = examine(bundle, reserve)
    for finding in examination:
        if not as_json:
            click.echo(f"{finding.status:<8} {finding.check}: {finding.detail}")
            if finding.fix and finding.fix not in [earlier.fix for earlier in findings[-1:]]:
                click.echo(f"{'':<8} Fix: {finding.fix}")
        findings.append(finding)
    healthy = all(finding.status != "fault" for finding in findings)
    if full:
        note(f"Wrote {output}. It holds no prompts, host names or home paths, so it can go into a bug report.")
    if as_json:
        redact = Redactor.for_bundle(bundle)  # since it goes into bug reports
        print_json(redact({"ok": healthy, "findings": [asdict(finding) for finding in findings]}))
    click.get_current_context().exit(0 if healthy else 1)
