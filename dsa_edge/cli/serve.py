"""`serve`."""

from pathlib import Path
from typing import Any

import click

from dsa_edge.bundle.store import open_bundle
from dsa_edge.cli.console import notes_in_background
from dsa_edge.cli.options import PATH, FiniteRange, model_options, power_options, speculate_option, together, with_names
from dsa_edge.deploy.service import check_gpu
from dsa_edge.errors import require
from dsa_edge.files import REQUEST_POLICIES, shipped_names
from dsa_edge.power.dvfs.governor import PowerSettings
from dsa_edge.runtime.options import without_nulls

_SAMPLING = {
    "temperature": FiniteRange(min=0),
    "top_k": click.IntRange(min=-1),
    "top_p": FiniteRange(0, 1),
    "min_p": FiniteRange(0, 1),
    "seed": click.INT,
    "repetition_penalty": FiniteRange(0.1, 10),
    "presence_penalty": FiniteRange(-2, 2),
    "frequency_penalty": FiniteRange(-2, 2),
}
_sampling_defaults = together(
    *(
        click.option(f"--{name.replace('_', '-')}", type=kind, help="For a request that gives none.")
        for name, kind in _SAMPLING.items()
    )
)


@click.command()
@click.argument("bundle", type=PATH)
@click.option("--host", default="127.0.0.1", help="Any but loopback needs --api-key or --no-api-key.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 takes a free one.")
@click.option("--api-key", envvar="DSA_EDGE_API_KEY", show_envvar=True, help="That clients must send.")
@click.option("--no-api-key", is_flag=True, help="Serve the network without a key.")
@click.option("--allow-host", multiple=True, metavar="NAME", help="Another name that clients without a key may use.")
@click.option("--name", help="The model's name in the API.  [default: the checkpoint's]")
@click.option("--queue", type=click.IntRange(0, 1024), default=16, help="Requests that may wait.")
@click.option(
    "--conversations", type=int, help="Prompts that stay cached.  [default: 2 if they fit; at least --parallel]"
)
@click.option("--parallel", type=int, default=1, help="Answers that are written at once, up to 8. It changes rounding.")
@click.option("--drain", "drain_s", type=FiniteRange(0, 3600), default=20.0, help="Seconds to finish in, on SIGTERM.")
@click.option(
    "--prepare-timeout",
    "prepare_s",
    type=FiniteRange(0.1, 20),
    help="Seconds for a request's template, tokens and schema.  [default: 2; more for a context past 32,768]",
)
@click.option("--context", type=int, help="Tokens that the cache holds.  [default: 4096, or the model's limit]")
@click.option(
    "--policy",
    metavar="NAME|FILE",
    help=with_names("Rules that set each request's sparsity. SIGHUP reloads them.", shipped_names(REQUEST_POLICIES)),
)
@click.option(
    "--image-detail",
    type=click.Choice(["auto", "low"]),
    default="auto",
    help="For images whose client gives no detail, or auto. low sees an image in one piece, which is far faster.",
)
@click.option(
    "--on-drift",
    type=click.Choice(["warn", "step"]),
    default="warn",
    help="step runs later requests a rung higher, so one client's text can change another's answer.",
)
@_sampling_defaults
@model_options
@speculate_option
@power_options
def serve(
    bundle: Path, power: str | None, power_log: Path | None, allow_mode_switch: bool, cache: str | None, **options: Any
) -> None:
    """Serve BUNDLE with OpenAI's API, until SIGTERM or Ctrl-C.

    A request's sampling settings come before those given here, and these before the bundle's. With none, it is greedy.
    """
    require("serve", "serve", "fastapi", "uvicorn", "prometheus_client", "re2", "wordllama", "wsproto")
    from dsa_edge.serve.daemon import Daemon, ServerSettings

    check_gpu(options["backend"])
    sampling = without_nulls({name: options.pop(name) for name in _SAMPLING})
    settings = ServerSettings(**options, sampling=sampling, power=PowerSettings.of(power, power_log, allow_mode_switch))
    daemon = Daemon(open_bundle(bundle, cache), settings)
    daemon.take_signals()
    with notes_in_background():
        daemon.run()
