"""Starting a back end with a cache slot for each conversation."""

from dsa_edge.backends.backend import MAX_SLOTS, Backend
from dsa_edge.backends.memory import DoesNotFitError, megabytes
from dsa_edge.backends.select import open_on_bundle
from dsa_edge.bundle.store import Bundle
from dsa_edge.errors import DsaEdgeError

MAX_PARALLEL = 8  # more rows with choices of their own would take a sweep over the weights for each plane
USUAL_CONVERSATIONS = 2


def check_slots(conversations: int | None, parallel: int) -> None:
    if not 1 <= parallel <= MAX_PARALLEL:
        raise DsaEdgeError(f"--parallel {parallel} is out of range. Choose from 1 to {MAX_PARALLEL}.")
    if conversations is not None and not parallel <= conversations <= MAX_SLOTS:
        raise DsaEdgeError(
            f"--conversations {conversations} is out of range. Each answer that is being written needs one, "
            f"so choose from {parallel} to {MAX_SLOTS}."
        )


def open_with_slots(
    name: str, bundle: Bundle, context: int, reserve: int, conversations: int | None, parallel: int
) -> Backend:
    """Starts a back end. With no number of conversations, it takes the usual one if that fits, or else the least."""
    check_slots(conversations, parallel)
    slots = conversations or max(USUAL_CONVERSATIONS, parallel)
    try:
        return open_on_bundle(name, bundle, context, reserve, slots)
    except DoesNotFitError as error:
        if conversations is None and slots > parallel:
            return open_with_slots(name, bundle, context, reserve, parallel, parallel)
        if slots == 1:
            raise
        each = error.needed.cache // slots
        fitting = (error.room - error.needed.total + error.needed.cache) // each
        fewer = f"--conversations {fitting}" + (f" --parallel {fitting}" if fitting < parallel else "")
        fix = f"{fewer} would fit" if fitting > 0 else "Not even one would fit"
        raise DsaEdgeError(f"{slots} conversations of {megabytes(each)} each do not fit. {fix}. {error}") from error
