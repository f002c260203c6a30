"""Whether a model fits a board, by the plan that the `cuda` back end allocates from, and if not, what would."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from dsa_edge.backends.backend import MAX_SLOTS
from dsa_edge.backends.memory import Footprint, longest_context
from dsa_edge.backends.plan import MemoryPlan
from dsa_edge.bundle.store import Bundle
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import total_bytes
from dsa_edge.description.weights import GROUP
from dsa_edge.ops.graph import Graph
from dsa_edge.power.hardware.boards import Board, load_boards
from dsa_edge.runtime.engine.slots import USUAL_CONVERSATIONS, check_slots

PROCESS_BYTES = 600 * 10**6  # an allowance for Python, the tokenizer and CUDA's own context
_KEEPS = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4)  # the shares of the FFN neurons that are worth suggesting


@dataclass(frozen=True)
class Fit:
    """`fits`, `needed` and `longest_context` are for the conversations that were asked for, or else for one."""

    board: str
    context: int
    fits: bool
    needed: Footprint
    room: int  # an estimate: what the board has free, less the process and the reserve
    longest_context: int | None
    conversations: int  # that `serve` would keep in its cache, each with a whole context
    served: Footprint  # with that many
    max_conversations: int  # that fit at this context


@dataclass(frozen=True)
class Alternative:
    """One change that would make a model fit."""

    options: str  # as `plan` takes them; none where only another model would do
    detail: str


def room_on(board: Board, reserve: int) -> int:
    return board.available_mb * 10**6 - PROCESS_BYTES - reserve


def fit_on(board: Board, bundle: Bundle, context: int, reserve: int, conversations: int | None = None) -> Fit:
    return _fit(board, bundle.graph, bundle.manifest.architecture.max_context, context, reserve, conversations)


def fit_shape(board: Board, shape: Architecture, context: int, reserve: int, conversations: int | None = None) -> Fit:
    """The same from a description alone."""
    return _fit(board, Graph(shape, {}), shape.max_context, context, reserve, conversations)


def with_groups(shape: Architecture, groups: int) -> Architecture:
    """Pruned to this many groups of FFN neurons. Which layers keep them does not change the weights' size."""
    ffn = [GROUP * len(range(index, groups, shape.layers)) for index in range(shape.layers)]
    return shape.with_neurons(ffn)


def alternatives(fit: Fit, shape: Architecture, keep: float, reserve: int) -> Iterator[Alternative]:
    """For a model that does not fit. Each changes one thing, and the cheapest come first.

    `keep` is the share of its source's neurons that `shape` has.
    """

    def fits(other: Architecture) -> bool:
        return MemoryPlan(Graph(other, {}), fit.context, slots=fit.conversations).footprint.total <= fit.room

    if fit.longest_context:
        yield Alternative(f"--context {fit.longest_context}", "a shorter context")
    if fit.max_conversations:
        yield Alternative(f"--conversations {fit.max_conversations}", "fewer conversations in the cache")
    if fits(shape.with_options(cache_type="int8")):
        yield Alternative("--cache int8", "a cache of half the size, which suits some models and harms others")
    if (spare := fit.room + reserve - fit.needed.total) >= 10**6:
        yield Alternative(f"--reserve-memory {spare // 10**6}M", "less memory left for other programs")
    groups = sum(shape.neurons) / GROUP / keep
    pruned = {share: with_groups(shape, max(round(share * groups), shape.layers)) for share in _KEEPS if share < keep}
    if share := next((share for share, smaller in pruned.items() if fits(smaller)), None):
        yield Alternative(f"--keep {share}", "an export that prunes FFN neurons, at a cost in quality")
    roomy = [board for board in load_boards().values() if fit.needed.total <= room_on(board, reserve)]
    if board := min(roomy, key=lambda board: board.memory_gb, default=None):
        yield Alternative(f"--device {board.name}", "the smallest board that holds it")
    if not fit.longest_context and (parameters := _parameters_that_fit(fit, shape)):
        yield Alternative("", f"a model with this vocabulary and about {parameters / 1e9:.2g} billion parameters")


def _parameters_that_fit(fit: Fit, shape: Architecture) -> float:
    """Depth and width shrink by one factor. The layers then shrink by its cube, and the tables and the cache by it."""
    layers = total_bytes(shape.block_tensors())
    linear, room = fit.needed.weights - layers + fit.needed.cache, fit.room - fit.needed.workspace
    factor = max(
        (f for f in (percent / 100 for percent in range(100)) if layers * f**3 + linear * f <= room), default=0
    )
    return shape.layer_weights * factor**3 + shape.hidden * shape.vocabulary * (1 if shape.tied else 2) * factor


def _fit(board: Board, graph: Graph, limit: int, context: int, reserve: int, conversations: int | None) -> Fit:
    check_slots(conversations, 1)
    room, least = room_on(board, reserve), conversations or 1

    @cache
    def footprint(length: int, slots: int = least) -> Footprint:
        return MemoryPlan(graph, length, slots=slots).footprint

    needed = footprint(context)
    longest = limit if footprint(limit).total <= room else longest_context(footprint, limit, room)
    most = bisect_right(range(1, MAX_SLOTS + 1), room, key=lambda slots: footprint(context, slots).total)
    kept = conversations or (USUAL_CONVERSATIONS if most >= USUAL_CONVERSATIONS else 1)
    return Fit(board.name, context, needed.total <= room, needed, room, longest, kept, footprint(context, kept), most)
