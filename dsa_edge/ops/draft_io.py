"""The draft layer's inputs and outputs in the graph."""

from collections.abc import Sequence

import numpy as np

from dsa_edge.description.draft import DRAFT
from dsa_edge.description.tensors import Tensors, TensorSpec, TensorSpecs, floats, prefixed
from dsa_edge.ops.step import CONTROL_WIDTH, MAX_BUDGET

DRAFT_ROWS = "draft_rows"  # a symbolic size of the graph
DRAFT_HIDDEN, GUESS, CHANCE = (f"{DRAFT}.{name}" for name in ("hidden", "guess", "chance"))  # its outputs
TOKENS, SOURCES, CONTROL, LAST, PREVIOUS = (
    f"{DRAFT}.{name}" for name in ("tokens", "sources", "control", "logit_rows", "previous")
)
_ZEROS_ONLY = 1e-30  # a threshold that drops nothing else


def draft_tensors(hidden: int) -> TensorSpecs:
    """The layer's inputs, but for its cache and the model's states."""
    rows = TensorSpec("int32", (DRAFT_ROWS,))
    control = TensorSpec("int32", (DRAFT_ROWS, CONTROL_WIDTH))
    own = {"logit_rows": TensorSpec("int32", (1,)), "tokens": rows, "sources": rows, "threshold": floats(DRAFT_ROWS, 1)}
    return prefixed(DRAFT, own | {"control": control}) | {PREVIOUS: floats(1, hidden)}


def draft_inputs(
    tokens: Sequence[int], sources: Sequence[int], entries: Sequence[int], slot: int, last: int
) -> Tensors:
    """Their values, but for `previous`. The guess follows the row `last`."""
    control = [number for entry in entries for number in (slot, entry, entry, MAX_BUDGET)]
    whole = {"logit_rows": [last], "tokens": tokens, "sources": sources}
    inputs: Tensors = {name: np.array(values, np.int32) for name, values in whole.items()}
    inputs["threshold"] = np.full((len(tokens), 1), _ZEROS_ONLY, np.float32)
    return prefixed(DRAFT, inputs | {"control": np.array(control, np.int32).reshape(-1, CONTROL_WIDTH)})
