"""Steps written row by row, each committed at once."""

from typing import NamedTuple

import numpy as np

from dsa_edge.backends.running import advance
from dsa_edge.ops.step import NO_SPARSITY, PromptRows, Span, Sparsity


class Row(NamedTuple):
    token: object  # or an embedding in its place
    position: int
    sparsity: Sparsity = NO_SPARSITY
    slot: int = 0
    rope_position: int | None = None
    logits: bool = False

    def span(self):
        rope_position = self.position if self.rope_position is None else self.rope_position
        span = Span([self.token], self.position, self.sparsity, self.slot, [0] if self.logits else [])
        if not isinstance(self.token, np.ndarray):
            return span._replace(rope_shift=rope_position - self.position)
        images = PromptRows({self.position: self.token}, {self.position: (rope_position, 0, 0)})
        return span._replace(tokens=[0], images=images)


class Results(NamedTuple):
    logits: np.ndarray
    hidden: np.ndarray
    rates: np.ndarray
    head_rates: np.ndarray


def run(backend, rows):
    return Results(*map(np.array, advance(backend, *(row.span() for row in rows), hidden=True)[:4]))


def decode(backend, token, position, sparsity=NO_SPARSITY, slot=0):
    """Returns one row's logits and its counted rate."""
    result = advance(backend, Span([token], position, sparsity, slot, [0]))
    return result.logits[0], result.rates[0]
