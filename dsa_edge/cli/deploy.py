"""`deploy`."""

import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from dsa_edge.cli.console import print_json, print_table
from dsa_edge.cli.options import PATH, FiniteRange, as_json, backend_option, together, with_names
from dsa_edge.deploy import report, staging, system
from dsa_edge.deploy.kit import is_kit
from dsa_edge.deploy.layout import HOME, Host
from dsa_edge.deploy.rollout import NotServingError, Outcome, Rollout
from dsa_edge.deploy.service import DEFAULT_QUESTION, DEFAULT_TIMEOUT_S, SmokeTest
from dsa_edge.deploy.task_gate import TaskGate
from dsa_edge.power.dvfs.policy import policy_names

NOT_SERVING = 3  # the exit status, as of `systemctl status`

_test_options = together(
    click.option("--ask", "question", default=DEFAULT_QUESTION, help="The question that the version must answer."),
    click.option("--expect", default="", help="Text that the answer must hold, in upper or lower case."),
    click.option(
        "--timeout",
        "timeout_s",
        type=FiniteRange(1, 86400),
        default=DEFAULT_TIMEOUT_S,
        help="Seconds for each of the check of outputs, the start and an answer.",
    ),
    click.option("--tasks", type=PATH, help="A JSONL file, as for `eval --tasks`, which a new version must pass."),
    click.option("--min-accuracy", type=FiniteRange(0, 1), help="The share of them to get right.  [default: 1]"),
    as_json,
)
_source_options = together(
    click.option("--dry-run", is_flag=True, help="Verify, list the steps, and change nothing."),
    click.option("--reinstall", is_flag=True, help="Install a kit's software even if the board has it."),
)


@click.group()
def deploy() -> None:
    """Run a model as a service on this board, update it, and go back.

    Exit status 1 means that the board kept the version it had, and 3 that no version is serving.
    """


@deploy.command()
@click.argument("kit", type=PATH, required=False)
@click.option(
    "--power",
    metavar="POLICY",
    help=with_names(
        "Let the service set the clocks by a policy's file or name, as in cap:watts=15. Updates keep it.",
        [*policy_names(), system.NO_POLICY],
    ),
)
@_source_options
@_test_options
def install(kit: Path | None, power: str | None, dry_run: bool, reinstall: bool, as_json: bool, **test: Any) -> None:
    """Make the user, the rules and the unit, and start KIT. By default that is the kit that this command is in.

    On a board that has the service, --power needs no kit.
    """
    checks = _smoke_test(**test)
    host = Host()
    folder = kit or Path(sys.prefix).parent
    installing = kit is not None or (is_kit(folder) and (folder / "bundle").is_dir())
    if power is not None:
        transient = [host.path(f"{HOME}/bundles"), host.path(f"{HOME}/software")]
        power = system.checked_policy(power, [*transient, folder] if installing else transient)
    if not installing:
        if power is None:
            raise click.UsageError("This dsa-edge is not in a kit. Name the kit's folder.")
        folder = host.path(f"{HOME}/bundle")
    if dry_run:
        _print_steps(report.dry_run(host, folder, installing, reinstall, power, checks), as_json)
    else:
        action = Rollout.install if installing else Rollout.update
        _roll_out(lambda rollout: action(rollout, folder, reinstall), checks, as_json, power)


@deploy.command()
@click.argument("source", metavar="KIT|BUNDLE", type=PATH)
@_source_options
@_test_options
def update(source: Path, dry_run: bool, reinstall: bool, as_json: bool, **test: Any) -> None:
    """Verify a kit or a bundle, check its outputs, start it and ask it a question. If that fails, go back."""
    checks = _smoke_test(**test)
    if dry_run:
        _print_steps(
            report.dry_run(Host(), source, installing=False, reinstall=reinstall, power=None, test=checks), as_json
        )
    else:
        _roll_out(lambda rollout: rollout.update(source, reinstall), checks, as_json)


@deploy.command()
@_test_options
def rollback(as_json: bool, **test: Any) -> None:
    """Go back to the previous software and bundle, if they still answer."""
    _roll_out(Rollout.rollback, _smoke_test(**test), as_json)


@deploy.command()
@as_json
def status(as_json: bool) -> None:
    """Show the current and the previous version, and whether the current one is serving."""
    found = report.status(Host())
    if as_json:
        print_json(asdict(found))
    else:
        boot = "starts at boot" if found.enabled else "does not start at boot"
        backend = found.serving["backend"] if found.serving else "only root can ask it"
        power = found.serving and (found.serving["power"] or "no policy, so the clocks are left alone")
        rows = [
            ("Current", _describe(found.current)),
            ("Previous", _describe(found.previous)),
            ("Service", f"{found.service}, {boot}, restarted {found.restarts} times"),
            ("Serving", f"no. {found.fault}" if found.fault else f"yes ({backend})"),
            ("Power", power or None),
        ]
        print_table(rows + [("Edited", name) for name in found.edited] + [("Kept", name) for name in found.kept])
    click.get_current_context().exit(NOT_SERVING if found.fault else 0)


@deploy.command()
@click.argument("bundle", type=PATH)
@backend_option
def check(bundle: Path, backend: str) -> None:
    """Compare BUNDLE's outputs with those stored at export, as an update's trial does."""
    click.echo(staging.check_bundle(bundle, backend))


def _smoke_test(tasks: Path | None, min_accuracy: float | None, **others: Any) -> SmokeTest:
    if tasks is None:
        if min_accuracy is not None:
            raise click.UsageError("--min-accuracy needs --tasks.")
        return SmokeTest(**others)
    return SmokeTest(**others, tasks=TaskGate.read(tasks, 1 if min_accuracy is None else min_accuracy))


def _roll_out(action: Callable[[Rollout], Outcome], test: SmokeTest, as_json: bool, power: str | None = None) -> None:
    try:
        outcome = action(Rollout(Host(), test, power))
    except NotServingError as error:
        click.ClickException(str(error)).show()
        sys.exit(NOT_SERVING)
    if as_json:
        current = asdict(report.VersionReport.of(outcome.version))
        said = {"answer": outcome.answer, "accuracy": outcome.accuracy}
        print_json({"changed": outcome.changed, "current": current, **said})
    else:
        click.echo(f"{'Now' if outcome.changed else 'Still'} serving {outcome.version}. It said {outcome.answer!r}")
        if outcome.accuracy is not None:
            click.echo(f"It got {outcome.accuracy:.1%} of the tasks right.")


def _print_steps(steps: list[str], as_json: bool) -> None:
    if as_json:
        print_json({"steps": steps})
    else:
        click.echo("\n".join(["It is whole. Without --dry-run, this would:", *(f"- {step}" for step in steps)]))


def _describe(version: report.VersionReport | None) -> str:
    if version is None:
        return "none"
    return (
        f"version {version.number}, of {version.deployed}\n"
        f"dsa-edge {version.version}, software {version.software_id}\n"
        f"{version.model}, bundle {version.bundle_id}, profiles: {', '.join(version.profiles) or 'none'}"
        + (f", adapters: {', '.join(version.adapters)}" if version.adapters else "")
    )
