"""Options that several commands share."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from dsa_edge.backends.memory import DEFAULT_RESERVE, parse_size
from dsa_edge.backends.select import BACKENDS
from dsa_edge.bundle.manifest import DEFAULT_MODE, MODES

Command = TypeVar("Command", bound=Callable[..., Any])

PATH = click.Path(path_type=Path)
POSITIVE = click.IntRange(min=1)


class FiniteRange(click.FloatRange):
    """click's own lets NaN through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        return number if math.isfinite(number) else self.fail(f"{value} is not a number.", param, ctx)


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

model_options = together(
    reserve_memory,
    click.option("--backend", type=click.Choice(BACKENDS), default="auto", help="What runs the graph."),
    click.option("--mode", type=click.Choice(MODES), default=DEFAULT_MODE, help="An activation rate and a budget."),
    click.option("--rate", type=float, help="The activation rate, in place of the mode's."),
    click.option("--attention-budget", type=int, help="Keys that attention reads, in place of the mode's."),
    click.option("--profile", metavar="NAME", help="One of the bundle's domain profiles."),
)

power_options = together(
    click.option("--power", metavar="POLICY", help="Govern the board: a policy's name or file, as in cap:watts=15."),
    click.option("--power-log", type=PATH, help="Append the board's power and each decision to this CSV file."),
    click.option("--allow-mode-switch", is_flag=True, help="Let the policy switch the nvpmodel mode."),
)
