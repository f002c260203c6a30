"""How `plan` and `inspect --device` take, and report, the conversations that stay cached."""

import click

from dsa_edge.backends.backend import MAX_SLOTS
from dsa_edge.backends.memory import megabytes
from dsa_edge.evaluate.fit import Fit
from dsa_edge.runtime.engine.slots import USUAL_CONVERSATIONS

conversations_option = click.option(
    "--conversations",
    type=int,
    help=f"Prompts that stay cached, as for `serve`.  [default: {USUAL_CONVERSATIONS} if they fit, or else 1]",
)


def context_asked(fit: Fit, conversations: int | None) -> str:
    return f"a context of {fit.context:,}" + f" for each of {conversations} conversations" * ((conversations or 1) > 1)


def conversations_that_fit(fit: Fit) -> str:
    most = fit.max_conversations
    count = f"{most or 'none'} would fit" + ", the most that `serve` takes" * (most == MAX_SLOTS)
    if not fit.fits:
        return count
    return f"{count}; `serve` would keep {fit.conversations}, and need {megabytes(fit.served.total)} in all"
