"""Drops the oldest messages of a conversation that has outgrown the context.

A drop costs a prefill of all that stays, so it must be large and rare. Nothing is remembered between requests. Of the
cuts that keep neither too much nor too little, the one whose rank has the most factors of two is taken, and that stays
the same cut while the conversation grows.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import accumulate

from dsa_edge.runtime.errors import RequestError
from dsa_edge.runtime.images.parts import count_images
from dsa_edge.runtime.options import Json, Options

_FIX = " To leave out the oldest messages, use --on-overflow drop-oldest, or on_overflow in Python or a request."
_SYSTEM = ("system", "developer")
_CHARACTERS_A_TOKEN = 6  # more than most text has
_LEAST_KEPT = 0.3  # of the room that the system text and the tools leave


def context_exceeded(message: str, param: str, can_drop: bool) -> RequestError:
    return RequestError(message + _FIX if can_drop else message, param, "context_length_exceeded")


def prompt_room(options: Options, context: int) -> int:
    """Returns the tokens that a prompt may keep. An answer gets its limit up to half the context, or else a quarter."""
    has_limit = options.max_tokens < context
    return context - (min(options.max_tokens, context // 2) if has_limit else context // 4)


def find_cuts(messages: Sequence[Json]) -> list[int]:
    """Lists where the kept messages may start: at a user's message, or at a further round of calls.

    No call is parted from its result.
    """
    cuts: list[int] = []
    callers: dict[str, int] = {}  # by a call's id
    latest_caller = len(messages)
    previous = None  # the role before, apart from the system's
    for index, message in enumerate(messages):
        role = message["role"]
        calls = [call for call in message.get("tool_calls") or () if isinstance(call, Mapping)]
        if (role == "user" and previous) or (calls and previous == "tool"):
            cuts.append(index)
        if calls:
            latest_caller = index
            callers |= {str(call.get("id")): index for call in calls}
        if role == "tool":
            caller = callers.get(str(message.get("tool_call_id")), latest_caller)
            while cuts and cuts[-1] > caller:
                cuts.pop()
        if role not in _SYSTEM:
            previous = role
    return cuts


def drop_oldest(
    messages: Sequence[Json],
    encode: Callable[[Sequence[Json]], list[int] | None],
    room: int,
    image_tokens: Mapping[int, int] | None,
) -> tuple[frozenset[int], list[int] | None]:
    """Returns the indices of the messages to drop, and the others' tokens. If nothing fits, it drops all that it may.

    `encode` gives None for far too many tokens. `image_tokens` has what images add to a message, by its index. If it is
    given, a message whose images it lacks is dropped.
    """
    cuts = [0, *find_cuts(messages)]
    added = [0.0] * len(messages)
    if image_tokens is not None:
        added = [image_tokens.get(index, math.inf) if count_images(one) else 0 for index, one in enumerate(messages)]

    @cache
    def cut_at(rank: int) -> tuple[frozenset[int], list[int] | None]:
        dropped = _before(messages, cuts[rank])
        return dropped, encode([message for index, message in enumerate(messages) if index not in dropped])

    def counted(rank: int) -> float:
        dropped, tokens = cut_at(rank)
        of_images = sum(count for index, count in enumerate(added) if index not in dropped)
        return math.inf if tokens is None else len(tokens) + of_images

    last = len(cuts) - 1
    suspect = _likely_too_long(messages, cuts, room)
    hopeless = suspect if counted(suspect) > room else -1  # so that a long history is never rendered whole

    def length(rank: int) -> float:
        return math.inf if rank <= hopeless else counted(rank)

    if last == 0 or length(0) <= room:
        return cut_at(0)
    system = [message for message in messages if message["role"] in _SYSTEM]
    fixed = encode([*system, {"role": "user", "content": "?"}])
    if fixed is None:
        return cut_at(last)
    enough = len(fixed) + _LEAST_KEPT * (room - len(fixed))
    return cut_at(_roundest(last, length, enough, room))


def _likely_too_long(messages: Sequence[Json], cuts: Sequence[int], room: int) -> int:
    """Returns the last rank that keeps more characters than `room` usually holds, or else the first."""
    from_the_end = list(accumulate(len(str(message)) for message in reversed(messages)))
    ranks = [rank for rank, cut in enumerate(cuts) if from_the_end[-1 - cut] > _CHARACTERS_A_TOKEN * room]
    return max(ranks, default=0)


def _before(messages: Sequence[Json], cut: int) -> frozenset[int]:
    """Returns the indices that a cut drops. One between calls keeps the user's message that they serve."""
    roles = [message["role"] for message in messages[: cut + 1]]
    asked = max((index for index, role in enumerate(roles) if role == "user"), default=None)
    return frozenset(index for index in range(cut) if roles[index] not in _SYSTEM and index != asked)


def _roundest(last: int, length: Callable[[int], float], enough: float, room: int) -> int:
    """Bisects ranks up to `last` until one's length is from `enough` to `room`. If none is, takes the first to fit."""
    chosen = last
    too_long = 0
    for bit in reversed(range(last.bit_length())):
        rank = too_long + (1 << bit)
        if rank > last:
            continue
        kept = length(rank)
        if kept > room:
            too_long = rank
            continue
        chosen = rank
        if kept >= enough:
            break
    return chosen
