"""What steps cost on each kind of back end. The costs are fixed, so that no answer depends on a clock."""

from typing import NamedTuple

from dsa_edge.description.tensors import ceil_div


class StepCosts(NamedTuple):
    """The costs of steps, in units of a lone dense row."""

    skippable: float  # the part of a lone row's cost that falls with its activation rate
    verify: tuple[float, ...]  # of a dense step of 2, 3 or more rows
    draft: float = 0.0  # of one run of the draft layer, were it as large as the model
    skippable_in_draft: float = 0.0  # as `skippable`, for rows that share a choice of planes

    def of_one_row(self, rate: float) -> float:
        return 1 - self.skippable * (1 - rate)

    def of_draft(self, tokens: int, rate: float) -> float:
        """Returns the cost of verifying so many draft tokens at an activation rate."""
        return self.verify[tokens - 1] - self.skippable_in_draft * (1 - rate)

    def in_context(self, cache: float, rows_per_read: int, draft: float) -> "StepCosts":
        """Returns the costs where the cache and the draft layer are these shares of a lone row's bytes."""
        reads = (ceil_div(rows, rows_per_read) for rows in range(2, 2 + len(self.verify)))
        verify = tuple((1 - cache) * cost + cache * count for cost, count in zip(self.verify, reads, strict=True))
        return StepCosts(
            (1 - cache) * self.skippable, verify, draft * self.draft, (1 - cache) * self.skippable_in_draft
        )


# `benchmarks/drafts.py costs` times the steps: on 8 SMs, and starved on 2. The gate saves bytes and not instructions.
ON_A_GPU = StepCosts(0.08, (1.34, 1.38, 1.41, 1.77, 1.81, 1.85, 1.89), 1.1)
BOUND_BY_MEMORY = StepCosts(0.76, (1.16, 1.17, 1.18, 1.19, 1.2, 1.21, 1.22), 1.3, 0.4)
ON_A_CPU = StepCosts(0.0, (1.28, 1.6, 1.9, 2.2, 2.45, 2.7, 2.85), 1.0)
