"""Options that several commands share."""

import math
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

import click

from dsa_edge.backends.memory import DEFAULT_RESERVE, parse_size
from dsa_edge.backends.select import BACKENDS
from dsa_edge.bundle.manifest import MODES
from dsa_edge.description.cache import CACHE_TYPES
from dsa_edge.power.dvfs.policy import policy_names
from dsa_edge.runtime.engine.drafting import SPECULATE
from dsa_edge.runtime.options import Overflow

Command = TypeVar("Command", bound=Callable[..., Any])

PATH = click.Path(path_type=Path)
POSITIVE = click.IntRange(min=1)


class FiniteRange(click.FloatRange):
    """A range of floats without NaN, which click's own lets through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        return number if math.isfinite(number) else self.fail(f"{value} is not a number.", param, ctx)


def with_names(text: str, names: Sequence[str]) -> str:
    """Add an option's valid names to its help. Click keeps the lines of a paragraph that begins with \\b."""
    return f"{text}\n\n\b\n" + textwrap.fill(f"Names: {', '.join(names)}", 66, break_on_hyphens=False)


def together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object on stdout.")

reserve_memory = click.option(
    "--reserve-memory",
    "reserve",
    metavar="SIZE",
    default=f"{DEFAULT_RESERVE // 10**6}M",
    callback=lambda _, __, text: parse_size(text),
    help="Memory to leave free for other programs.",
)

sampling_options = together(
    click.option("--temperature", type=float, default=0.0, help="0 always takes the likeliest token."),
    click.option("--top-k", type=int, default=0, help="Sample among this many tokens; 0 is no limit."),
    click.option("--top-p", type=float, default=1.0, help="Sample among the tokens that hold this probability."),
    click.option("--seed", type=int, help="Makes sampling repeat."),
)

cache_option = click.option(
    "--cache", type=click.Choice(list(CACHE_TYPES)), help="The type of the KV cache.  [default: the bundle's]"
)

backend_option = click.option("--backend", type=click.Choice(BACKENDS), default="auto", help="What runs the graph.")

context_option = click.option(
    "--context", type=int, help="Tokens that the cache holds.  [default: 4096, or the model's limit]"
)

embedder_option = click.option(
    "--embedder",
    type=PATH,
    metavar="FOLDER",
    help="An ONNX sentence encoder, which answers the daemon's /v1/embeddings on the CPU.",
)

overflow_option = click.option(
    "--on-overflow",
    type=click.Choice(get_args(Overflow)),
    default="error",
    help="For a conversation that outgrows the context. drop-oldest keeps the system text and the latest messages.",
)

adapter_option = click.option("--adapter", metavar="NAME", help="One of the bundle's LoRA adapters.")

speculate_option = click.option(
    "--speculate",
    type=click.Choice(SPECULATE),
    help="Verify several draft tokens in one step. lookup drafts from the text so far, draft by a tuned bundle's "
    "draft layer, and auto by both.  [default: auto with a draft layer, or else off]",
)

_WHICH_MODE = (
    "How much a token may skip. dense skips nothing, for answers that must be right. conservative, adaptive and "
    "aggressive each skip more.  [default: the bundle's]"
)

model_options = together(
    reserve_memory,
    cache_option,
    backend_option,
    click.option("--mode", type=click.Choice(MODES), help=_WHICH_MODE),
    click.option("--rate", type=float, help="The share of the weights that a token reads, in place of the mode's."),
    click.option("--attention-budget", type=int, help="Keys that attention reads, in place of the mode's."),
    click.option("--profile", metavar="NAME", help="One of the bundle's domain profiles."),
)

power_options = together(
    click.option(
        "--power",
        metavar="POLICY",
        help=with_names(
            "Govern the board by a policy's file or name, with settings as in cap:watts=15.", policy_names()
        ),
    ),
    click.option("--power-log", type=PATH, help="Append the board's power and each decision to this CSV file."),
    click.option("--allow-mode-switch", is_flag=True, help="Let the policy switch the nvpmodel mode."),
)
image_rate_option = click.option(
    "--image-rate", type=float, metavar="SHARE", help="Of each image's tokens, to keep.  [default: 1]"
)
image_detail_option = click.option(
    "--image-detail",
    type=click.Choice(["auto", "low"]),
    default="auto",
    help="low sees an image in one piece, which is far faster.",
)
image_options = together(
    image_rate_option,
    image_detail_option,
    click.option("--image-bits", type=int, metavar="BITS", help="The depth of images stored in 16 bits, such as 12."),
)
