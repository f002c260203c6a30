"""What steps cost on each kind of back end. The costs are fixed, so that no answer depends on a clock."""

from typing import NamedTuple

from dsa_edge.description.tensors import ceil_div


class StepCosts(NamedTuple):
    """In units of a lone dense row."""

    skippable: float  # the part of a lone row's cost that falls with its activation rate
    checks: tuple[float, ...]  # of a dense step of 2, 3 or more rows
    guess: float = 0.0  # of one run of the draft layer, were it as large as the model

    def of_one_row(self, rate: float) -> float:
        return 1 - self.skippable * (1 - rate)

    def in_context(self, cache: float, run: int, draft: float) -> "StepCosts":
        """For one model at one position, where the cache and the draft layer are these shares of a lone row's bytes.

        Each `run` rows share one read of the cache.
        """
        checks = ((1 - cache) * cost + cache * ceil_div(rows, run) for rows, cost in enumerate(self.checks, 2))
        return StepCosts((1 - cache) * self.skippable, tuple(checks), draft * self.guess)


# `benchmarks/drafts.py costs` times the steps, on an H100 or a CPU. Where memory is the wall, checks are
# taken to cost a little more than on a starved card, since a board's SMs are slower.
ON_A_GPU = StepCosts(0.6, (1.25, 1.29, 1.33, 1.5, 1.54, 1.57, 1.6), 1.2)
BOUND_BY_MEMORY = StepCosts(0.9, (1.04, 1.05, 1.06, 1.09, 1.1, 1.11, 1.12), 1.0)
ON_A_CPU = StepCosts(0.0, (1.28, 1.6, 1.9, 2.2, 2.45, 2.7, 2.85), 1.0)
