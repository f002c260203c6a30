"""`watch`."""

import json
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click
import numpy as np
from click.core import ParameterSource

from dsa_edge.cli.generate import Setup, json_option
from dsa_edge.cli.options import (
    POSITIVE,
    FiniteRange,
    adapter_option,
    context_option,
    image_detail_option,
    image_rate_option,
    model_options,
    power_options,
    speculate_option,
)
from dsa_edge.errors import DsaEdgeError, require
from dsa_edge.runtime.client import DaemonClient
from dsa_edge.runtime.images.parts import with_images
from dsa_edge.runtime.options import DEFAULT_MAX_TOKENS, Json, without_nulls

_OF_A_REQUEST = ("max_tokens", "image_detail", "image_rate", "mode", "rate", "attention_budget", "profile", "adapter")
_MAX_CHOICES = 20
_STATUS_TIMEOUT_S = 5.0


def _choices(_: click.Context, __: click.Parameter, given: str | None) -> list[str]:
    choices = [] if given is None else [choice.strip() for choice in given.split(",")]
    if given is not None and not (
        2 <= len({choice.lower() for choice in choices}) == len(choices) <= _MAX_CHOICES and all(choices)
    ):
        raise click.BadParameter(f"give 2 to {_MAX_CHOICES} different answers, as in yes,no.")
    return choices


@click.command()
@click.argument("places", metavar="[BUNDLE] SOURCE", nargs=-1)
@click.option("--ask", "text", required=True, metavar="QUESTION", help="What to ask of each frame.")
@click.option("--choices", metavar="A,B", callback=_choices, help="The possible answers. Each gets its probability.")
@click.option("--schema", metavar="FILE", callback=json_option, help="A JSON schema that the answer must follow.")
@click.option("--fps", type=FiniteRange(1e-4, 1000), default=1.0, help="The most frames to judge in a second.")
@click.option(
    "--min-change",
    type=FiniteRange(0, 255),
    default=8.0,
    metavar="LEVELS",
    help="A live frame is skipped unless some square of 8 pixels has changed by this much. 0 skips none.",
)
@click.option("--url", help="A running daemon, such as http://127.0.0.1:8000, in place of BUNDLE.")
@click.option("--api-key", envvar="DSA_EDGE_API_KEY", show_envvar=True, help="That daemon's.")
@click.option("--max-tokens", type=POSITIVE, default=DEFAULT_MAX_TOKENS, help="The longest answer.")
@image_rate_option
@image_detail_option
@model_options
@adapter_option
@speculate_option
@power_options
@context_option
def watch(
    places: tuple[str, ...],
    text: str,
    choices: list[str],
    schema: Json | None,
    fps: float,
    min_change: float,
    url: str | None,
    api_key: str | None,
    **options: Any,
) -> None:
    """Ask one question of a video file, a camera such as /dev/video0, or a stream such as rtsp://HOST/PATH.

    It prints a JSON line for each frame that it judges.
    """
    require("watch", "watch", "av", "PIL")
    from dsa_edge.watch import judging
    from dsa_edge.watch.sources import open_source

    # Click's own errors would quote an argument, and with it a stream's password.
    if len(places) != (1 if url else 2) or any("://" in place for place in places[:-1]):
        raise click.UsageError("Give BUNDLE and then SOURCE, or SOURCE alone with --url.")
    if choices and schema is not None:
        raise click.UsageError("Give --choices or --schema, not both.")
    if not text.strip():
        raise click.UsageError("The question is empty. Give --ask some text.")
    question = judging.Question(text, choices, schema)
    with ExitStack() as stack:
        if url:
            ask = judging.ask_daemon(_client(url, api_key), _request_options(options))
            source = stack.enter_context(closing(open_source(places[-1])))
        else:
            setup = Setup(Path(places[0]), None, **options)
            asked = setup.generation | {"reasoning_effort": "none"}
            setup.check(with_images(text, np.zeros((64, 64, 3), np.uint8)), schema=schema, image_detail="low")
            source = stack.enter_context(closing(open_source(places[-1])))
            ask = judging.ask_model(stack.enter_context(setup.start()), asked)
        for line in judging.watch(source.frames(fps), question, ask, min_change):
            click.echo(json.dumps(line, ensure_ascii=False))


def _client(url: str, api_key: str | None) -> DaemonClient:
    """Makes a client, once the daemon has said that it reads images."""
    try:
        address = urlsplit(url)
        if address.scheme != "http" or not address.hostname or address.path.strip("/") not in ("", "v1"):
            raise ValueError
        client = DaemonClient(address.hostname, address.port or 80, api_key)
    except ValueError:
        raise click.UsageError("--url must be a daemon's address, as in http://127.0.0.1:8000.") from None
    try:
        status = client.request("/status", None, _STATUS_TIMEOUT_S)
    except DsaEdgeError as error:
        raise DsaEdgeError(f"The daemon at --url cannot be used. {error}") from error
    if not status.get("reads_images"):
        raise DsaEdgeError("The daemon's model reads text only. Serve a vision-language model, such as SmolVLM.")
    return client


def _request_options(options: Json) -> Json:
    """Returns the options that a request can carry, and refuses those that only the daemon's own command could set."""
    context = click.get_current_context()
    for option in context.command.params:
        of_the_daemon = option.name in options and option.name not in _OF_A_REQUEST
        if of_the_daemon and context.get_parameter_source(option.name or "") != ParameterSource.DEFAULT:
            raise click.UsageError(f"{option.opts[0]} does not go with --url. Give it to `serve`.")
    return without_nulls({name: options[name] for name in _OF_A_REQUEST}) | {"reasoning_effort": "none"}
