"""`run` and `chat`."""

import io
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import click
from click.core import ParameterSource

from dsa_edge.bundle.adapters import open_adapter
from dsa_edge.bundle.profiles import choose_sparsity
from dsa_edge.bundle.store import open_bundle
from dsa_edge.cli.console import note, print_json
from dsa_edge.cli.options import (
    PATH,
    POSITIVE,
    adapter_option,
    as_json,
    context_option,
    image_options,
    model_options,
    overflow_option,
    power_options,
    sampling_options,
    speculate_option,
    together,
)
from dsa_edge.errors import DsaEdgeError
from dsa_edge.files import read_json_value
from dsa_edge.power.dvfs.governor import PowerSettings
from dsa_edge.runtime.answer import Stream
from dsa_edge.runtime.images.parts import FORMAT_NAMES, ImageFile, with_images
from dsa_edge.runtime.model import Model, start
from dsa_edge.runtime.options import DEFAULT_MAX_TOKENS, REASONING_BUDGETS, Json, Options
from dsa_edge.runtime.prompts import Prompt, Prompts

_options = together(
    click.option("--system", help="A system message, in place of the chat template's own."),
    click.option(
        "--max-tokens", type=POSITIVE, default=DEFAULT_MAX_TOKENS, help="The longest answer, with its thought."
    ),
    click.option("--stop", multiple=True, metavar="TEXT", help="End the answer before this text. It may be repeated."),
    click.option(
        "--reasoning-effort",
        type=click.Choice(list(REASONING_BUDGETS)),
        help="Switch a thought off, or bound its length.",
    ),
    sampling_options,
    click.option("--min-p", type=float, help="Leave out tokens below this share of the likeliest one's probability."),
    click.option(
        "--image", "images", type=PATH, multiple=True, help=f"A {FORMAT_NAMES} file to ask about. It may be repeated."
    ),
    image_options,
    click.option(
        "--image-tolerance",
        type=float,
        metavar="LEVELS",
        help="A tile that differs by no more from the last image's is not encoded again.  [default: 0]",
    ),
    model_options,
    adapter_option,
    speculate_option,
    power_options,
    context_option,
)
_CUT_SHORT = {
    "length": "The answer was cut at --max-tokens; raise it for more.",
    "context": "The answer was cut because the context is full; raise --context for more.",
}


class Setup:
    """Checks every option. The back end starts later, so that a bad prompt is refused at once."""

    def __init__(
        self,
        bundle: Path,
        system: str | None,
        reserve: int,
        backend: str,
        mode: str | None,
        rate: float | None,
        attention_budget: int | None,
        profile: str | None,
        context: int | None,
        power: str | None,
        power_log: Path | None,
        allow_mode_switch: bool,
        cache: str | None,
        speculate: str | None,
        **asked: Any,
    ) -> None:
        source = click.get_current_context().get_parameter_source  # what is left unsaid is the bundle's to choose
        asked = {name: value for name, value in asked.items() if source(name) != ParameterSource.DEFAULT}
        Options.of_keywords(**asked)
        power_settings = PowerSettings.of(power, power_log, allow_mode_switch)
        opened = open_bundle(bundle, cache)
        sparsity = choose_sparsity(opened, mode, rate, attention_budget, profile)
        floor = 0 if mode is None and rate is None else sparsity.rate
        self.prompts = Prompts(opened, context)
        self.start = partial(
            start,
            opened,
            self.prompts,
            sparsity,
            backend,
            reserve,
            power_settings,
            speculate=speculate,
            rate_floor=floor,
            adapters=[open_adapter(opened, asked["adapter"])[1]] if asked.get("adapter") else [],
        )
        self.opening = [] if system is None else [{"role": "system", "content": system}]
        self.generation = asked

    def check(self, prompt: Prompt, **options: Any) -> None:
        self.prompts.prepare(prompt, Options.of_keywords(**self.generation | options))


def json_option(_: click.Context, option: click.Parameter, given: str | None) -> Any:
    """Parse an option that is a JSON file, or the JSON itself."""
    if given is None:
        return None
    try:
        value = json.loads(given) if given.lstrip().startswith(("{", "[")) else read_json_value(Path(given))
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"it is not valid JSON ({error}).") from error
    kind = dict if option.name == "schema" else list
    if not isinstance(value, kind):
        raise click.BadParameter(f"it must be a JSON {'object' if kind is dict else 'list'}.")
    return value


@click.command()
@click.argument("bundle", type=PATH)
@click.argument("prompt")
@click.option("--raw", is_flag=True, help="Continue PROMPT as it is, without the chat template.")
@click.option("--schema", metavar="FILE", callback=json_option, help="A JSON schema that the answer must follow.")
@click.option(
    "--tools", metavar="FILE", callback=json_option, help="A JSON list of tools. Each call is printed as a line."
)
@_options
@as_json
def run(prompt: str, raw: bool, as_json: bool, images: Sequence[Path] = (), **options: Any) -> None:
    """Answer PROMPT with BUNDLE. A PROMPT of - is read from stdin."""
    if raw and options["system"] is not None:
        raise click.UsageError("--system goes through the chat template, which --raw skips. Drop one of them.")
    setup = Setup(**options)
    if prompt == "-":
        prompt = _stdin().read(setup.prompts.max_characters + 1)
    request = prompt if raw else [*setup.opening, {"role": "user", "content": prompt}]
    request = _showing(request, images) if images else request
    setup.check(request, raw=raw)
    with setup.start() as model:
        if not as_json:
            _show(model.stream(request, raw=raw, **setup.generation))
            return
        answer = model.generate(request, raw=raw, **setup.generation)
        usage = model.usage
        print_json(
            {
                "text": answer,
                "reasoning_content": answer.reasoning or None,
                "tool_calls": answer.tool_calls,
                "tokens_per_s": usage.tokens_per_s,
                "rate": usage.rate or model.sparsity.rate,
                "activation_rate": usage.activation_rate,
                "bits_per_weight": usage.bits_per_weight,
                "tokens_per_step": usage.tokens_per_step,
                "bytes_per_token": usage.bytes_per_token,
                "backend": model.backend.name,
                "device": model.backend.device,
                "prompt_tokens": usage.prompt_tokens,
                **({"image_tokens": usage.image_tokens, "encoded_frames": usage.encoded_frames} if images else {}),
                "completion_tokens": len(usage.tokens),
                "first_token_s": usage.first_token_s,
                "finish_reason": usage.finish_reason,
                "joules": usage.joules,
                "joules_per_token": usage.joules_per_token,
            }
        )


@click.command()
@click.argument("bundle", type=PATH)
@_options
@overflow_option
def chat(images: Sequence[Path] = (), **options: Any) -> None:
    """Talk with BUNDLE, a line a message.

    /image FILE adds an image to the next one, /reset forgets the conversation, and /exit or Ctrl-D ends it.
    """
    setup = Setup(**options)
    history: list[Json] = list(setup.opening)
    waiting = list(images)
    setup.check(_showing([*history, {"role": "user", "content": "?"}], waiting))
    interactive = sys.stdin.isatty()
    with setup.start() as model:
        for line in _typed_lines() if interactive else _stdin():
            message = line.rstrip("\n")
            if message.strip() == "/exit":
                return
            if message.strip() == "/reset":
                history = list(setup.opening)
                waiting = []
            elif message.startswith("/image ") and model.manifest.architecture.vision:
                waiting.append(Path(message.removeprefix("/image ").strip().strip("'\"")))
            elif message.strip():
                history = _turn(model, setup, history, message, interactive, waiting)
                waiting = []


def _turn(
    model: Model, setup: Setup, history: list[Json], message: str, interactive: bool, images: Sequence[Path]
) -> list[Json]:
    """Answer a message, and return the new history. At a terminal, neither a refusal nor Ctrl-C loses it."""
    try:
        asked = [*history, *_showing(message, images)]
        stream = model.stream(asked, reuse_cache=True, **setup.generation)
    except DsaEdgeError as error:
        if not interactive:
            raise
        note(f"Error: {error} /reset starts a new conversation.")
        return history
    if dropped := stream.usage.dropped_messages:
        note(f"The oldest {dropped} messages were dropped, to fit the context.")
        asked = [*setup.opening, *asked[len(setup.opening) + dropped :]]
    with suppress(KeyboardInterrupt) if interactive else nullcontext():
        _show(stream)
    return [*asked, stream.answer.message]


def _showing(prompt: Prompt, images: Sequence[Path]) -> list[Json]:
    """Add images to a prompt. Each file is read once, so a camera may write over it while the conversation goes on."""
    return [dict(message) for message in with_images(prompt, list(map(ImageFile.read, images)))]


def _stdin() -> TextIO:
    """Open stdin so that bytes that are not UTF-8 get through, for the tokenizer to refuse by position."""
    return io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig", errors="surrogateescape")


def _typed_lines() -> Iterator[str]:
    import readline  # noqa: F401  (importing it gives input() line editing and history)

    note("/reset forgets the conversation, Ctrl-C stops an answer, and /exit or Ctrl-D leaves.")
    with suppress(EOFError):
        while True:
            yield input("> ")


def _show(stream: Stream) -> None:
    """Print an answer as it comes. Its reasoning goes to stderr, dimmed, so that stdout holds the answer alone."""
    usage = stream.usage
    thinking = False
    try:
        for piece in stream.outputs():
            if piece.reasoning:
                click.secho("" if thinking else "Thinking: ", nl=False, err=True, dim=True)
                click.secho(piece.reasoning, nl=False, err=True, dim=True)
                thinking = True
            if piece.text and thinking:
                note("\n")
                thinking = False
            print(piece.text, end="", flush=True)
    finally:
        stream.close()
        if thinking:
            note("")
        if stream.answer or not stream.answer.tool_calls:
            click.echo()
    for function in (call["function"] for call in stream.answer.tool_calls):
        click.echo(json.dumps(function | {"arguments": json.loads(function["arguments"])}, ensure_ascii=False))
    speed = f", {usage.tokens_per_s:.1f} tokens/s, {usage.bits_per_weight:.2f} bits a weight" if usage.rates else ""
    speed += f", {usage.tokens_per_step:.2f} tokens a step" if len(usage.rates) > usage.steps else ""
    speed += f", {usage.joules_per_token:.2f} J a token" if usage.joules_per_token is not None else ""
    note(f"[{usage.prompt_tokens} tokens in ({usage.cached_tokens} cached), {len(usage.tokens)} out{speed}]")
    if usage.finish_reason in _CUT_SHORT:
        note(_CUT_SHORT[usage.finish_reason])
