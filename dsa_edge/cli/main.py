"""The `dsa-edge` command."""

import logging
import os
import signal
import sys
from typing import Any

import click

from dsa_edge.cli.adapter import adapter
from dsa_edge.cli.bench import bench
from dsa_edge.cli.console import NoteHandler
from dsa_edge.cli.deploy import deploy
from dsa_edge.cli.device import build, doctor
from dsa_edge.cli.evaluate import evaluate
from dsa_edge.cli.export import export, quantize, tune
from dsa_edge.cli.generate import chat, run
from dsa_edge.cli.inspect import inspect, profile
from dsa_edge.cli.plan import plan
from dsa_edge.cli.power import power
from dsa_edge.cli.serve import policy, serve
from dsa_edge.cli.watch import watch
from dsa_edge.errors import DsaEdgeError


class _Commands(click.Group):
    """Ends a user's mistake in one line, not in a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly when the reader leaves
        except (DsaEdgeError, OSError) as error:
            raise click.ClickException(str(error)) from error
        except MemoryError as error:
            raise click.ClickException("Out of memory. Lower --context, or use a smaller model.") from error


@click.group(
    cls=_Commands,
    commands=[
        plan,
        quantize,
        export,
        tune,
        build,
        run,
        chat,
        watch,
        serve,
        deploy,
        inspect,
        evaluate,
        bench,
        doctor,
        power,
        profile,
        adapter,
        policy,
    ],
    context_settings={"show_default": True, "help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="dsa-edge")
def cli() -> None:
    """Turn a Hugging Face checkpoint into a sparse, quantized bundle, and run it."""


def main() -> None:
    logger = logging.getLogger("dsa_edge")
    logger.addHandler(NoteHandler())
    logger.setLevel(logging.INFO)
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # a service may have no locale
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    for kind in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(kind) != signal.SIG_IGN:  # as under nohup
            signal.signal(kind, lambda number, _: sys.exit(128 + number))  # so that clean-up runs
    cli(prog_name="dsa-edge")
