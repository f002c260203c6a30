"""What steps cost on each kind of back end. The costs are fixed, so that no answer depends on a clock."""

from typing import NamedTuple

from dsa_edge.description.tensors import ceil_div


class StepCosts(NamedTuple):
    """The costs of steps, in units of a lone dense row."""

    skippable: float  # the part of a lone row's cost that falls with its activation rate
    verify: tuple[float, ...]  # of a dense step of 2, 3 or more rows
    draft: float = 0.0  # of one run of the draft layer, were it as large as the model

    def of_one_row(self, rate: float) -> float:
        return 1 - self.skippable * (1 - rate)

    def in_context(self, cache: float, rows_per_read: int, draft: float) -> "StepCosts":
        """Returns the costs where the cache and the draft layer are these shares of a lone row's bytes."""
        reads = (ceil_div(rows, rows_per_read) for rows in range(2, 2 + len(self.verify)))
        verify = tuple((1 - cache) * cost + cache * count for cost, count in zip(self.verify, reads, strict=True))
        return StepCosts((1 - cache) * self.skippable, verify, draft * self.draft)


# `benchmarks/drafts.py costs` times the steps. Where memory is the wall, verifying is taken to cost a little more than
# on a starved card, since a board's SMs are slower.
ON_A_GPU = StepCosts(0.6, (1.25, 1.29, 1.33, 1.5, 1.54, 1.57, 1.6), 1.2)
BOUND_BY_MEMORY = StepCosts(0.9, (1.04, 1.05, 1.06, 1.09, 1.1, 1.11, 1.12), 1.0)
ON_A_CPU = StepCosts(0.0, (1.28, 1.6, 1.9, 2.2, 2.45, 2.7, 2.85), 1.0)
