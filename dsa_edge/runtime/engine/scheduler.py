"""Whose turn it is. A turn is one chunk of one request's prefill, or one decode step of a batch.

`schedule` is a pure function, and knows nothing of a model.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from dsa_edge.backends.adapter_pool import USUAL_PLACES
from dsa_edge.runtime.engine.request_state import Request, Status

STARVED_S = 30.0  # behind more urgent requests, after which the oldest such request gets a share of the turns
STARVED_SHARE = 5  # it then gets one turn in this many. It is odd, so prefill and decode lose alike
QUANTUM_S = 0.25  # of turns, after which an urgent request may lose its slot to an equal that has never had one


@dataclass
class Turn:
    requests: list[Request]  # the one to prefill, or else those to decode
    active: list[Request]  # these, and the others that take turns with them
    evicted: Request | None = None  # it gives its slot to the one that prefills, and must compute its rows again


def schedule(requests: Sequence[Request], slots: int, parallel: int, turn: int, adapters: int = USUAL_PLACES) -> Turn:
    """Chooses the next turn. Equals go in order of arrival, but urgent equals take turns.

    `requests` are in order of arrival, and `turn` counts the turns. There is at least one request. A batch has at
    most so many `adapters`, so that no step loads one.
    """
    if len(requests) == 1:  # the usual case, and this runs for every token
        return Turn([*requests], [*requests])
    ranked = sorted(requests, key=lambda request: (request.priority, request.latest_turn if _urgent(request) else 0))
    holders = [request for request in ranked if request.slot is not None]
    starved = next((request for request in requests if request.overtaken_s >= STARVED_S), None)
    # The starved request keeps its slot, or it might never finish.
    evictable = [request for request in reversed(holders) if request is not starved]
    victim = max(evictable, key=_eviction_order, default=None)

    def can_run(request: Request) -> bool:
        has_room = request.slot is not None or len(holders) < slots
        return has_room or bool(victim and _may_evict(request, victim))

    runnable = [request for request in ranked if can_run(request)]
    served = _within_pool(runnable[:parallel], adapters)
    decoding = [request for request in requests if request in served and request.status is Status.DECODING]
    chosen = next((request for request in served if request.status is not Status.DECODING), None)
    # A prefill and the decodes beside it alternate, unless one side is more urgent.
    if chosen and decoding and (min(request.priority for request in decoding), turn % 2) < (chosen.priority, 1):
        chosen = None
    if starved and can_run(starved):
        served.append(starved)
        # It takes a slot as soon as one is free, or urgent requests could always fill it before its turn came.
        chosen = starved if turn % STARVED_SHARE == 0 or starved.slot is None else chosen
    served += [request for request in holders if _urgent(request) and request.priority == runnable[0].priority]
    active = sorted((request for request in requests if request in served), key=lambda request: request.priority)
    if chosen is None:
        return Turn(decoding, active)
    return Turn([chosen], active, victim if chosen.slot is None and len(holders) == slots else None)


def account(requests: Sequence[Request], turn: Turn, number: int, seconds: float) -> None:
    """Records who had a turn, and who waited behind it. `number` counts the turns from 1."""
    for request in requests:
        if request in turn.requests:
            request.latest_turn = number
            request.slot_s += seconds
        elif request.status is Status.PREEMPTED or any(request.priority > served.priority for served in turn.requests):
            request.overtaken_s += seconds


def _within_pool(requests: Sequence[Request], places: int) -> list[Request]:
    """Returns the requests before the first whose adapter has no place. Those behind that one never overtake it."""
    digests = set[str]()
    for index, request in enumerate(requests):
        digests |= {request.adapter.digest} if request.adapter else set()
        if len(digests) > places:
            return list(requests[:index])
    return list(requests)


def _urgent(request: Request) -> bool:
    return request.priority < 0


def _eviction_order(request: Request) -> tuple[int, float]:
    """Ranks holders for eviction: the least urgent first, and of urgent equals the one that has run longest."""
    return request.priority, request.slot_s if _urgent(request) else 0


def _may_evict(request: Request, holder: Request) -> bool:
    """Whether it may take the holder's slot. An equal does so only once, so that two never take turns at it."""
    if holder.priority != request.priority:
        return holder.priority > request.priority
    return _urgent(request) and request.status is not Status.PREEMPTED and holder.slot_s >= QUANTUM_S
