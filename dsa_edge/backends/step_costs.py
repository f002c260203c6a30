"""What steps cost on each kind of back end. The costs are fixed, so that no answer depends on a clock."""

from collections.abc import Callable
from typing import NamedTuple

from dsa_edge.description.tensors import ceil_div

_TIMED_ROW_BYTES = 300e6  # of the lone row beside which the host's work was timed: Granite 1B-A400M's, on 16 SMs


class StepCosts(NamedTuple):
    """The costs of steps, in units of a lone dense row."""

    skippable: float  # the part of a lone row's cost that falls with its activation rate
    verify: tuple[float, ...]  # of a dense step of 2, 3 or more rows
    draft: float = 0.0  # of one pass of the draft layer, were it as large as the model
    skippable_in_draft: float = 0.0  # as `skippable`, for rows that share a choice of planes
    host: float = 0.0  # of the host's further work for a draft, and as much again for the draft layer

    def of_one_row(self, rate: float) -> float:
        return 1 - self.skippable * (1 - rate)

    def of_draft(self, tokens: int, rate: float) -> float:
        """Returns the cost of verifying so many draft tokens at an activation rate."""
        return self.host + self.verify[tokens - 1] - self.skippable_in_draft * (1 - rate)

    def of_layer(self, passes: int, width: int) -> float:
        """Returns the cost of the draft layer's passes, of which all but the first have `width` rows."""
        return self.host + self.draft * (1 + (passes - 1) * (self.verify[width - 2] if width > 1 else 1))

    def with_experts(self, share: float, touched: Callable[[int], float]) -> "StepCosts":
        """Returns the costs where experts are this share of a lone row, and some rows touch so many times its own.

        An expert takes from a few of the rows to all of them, so it costs the mean of those two steps.
        """
        verify = []
        for rows, cost in enumerate(self.verify, 2):
            of_experts = max(cost, touched(rows) * (self.verify[0] + cost) / 2)
            verify.append((1 - share) * cost + share * of_experts)
        return self._replace(verify=tuple(verify))

    def in_context(self, cache: float, rows_at_once: int, draft: float) -> "StepCosts":
        """Returns the costs where the cache and the draft layer are these shares of a lone row's bytes.

        Attention takes a lone row's instructions for each `rows_at_once`, though a tree reads the cache only once.
        """
        reads = (ceil_div(rows, rows_at_once) for rows in range(2, 2 + len(self.verify)))
        verify = tuple((1 - cache) * cost + cache * count for cost, count in zip(self.verify, reads, strict=True))
        return self._replace(
            skippable=(1 - cache) * self.skippable,
            verify=verify,
            draft=draft * self.draft,
            skippable_in_draft=(1 - cache) * self.skippable_in_draft,
        )

    def for_size(self, row_bytes: float) -> "StepCosts":
        """Returns the costs where a lone row reads so many bytes. The host's work does not grow with them."""
        return self._replace(host=self.host * min(_TIMED_ROW_BYTES / row_bytes, 1))


# `benchmarks/drafts.py costs` times the steps: on 8 SMs, and starved on 2. The gate saves bytes and not instructions,
# so it saves little of 5 to 8 rows even there, and their cost lies between their dense and their gated one.
ON_A_GPU = StepCosts(0.01, (1.2, 1.22, 1.25, *(1.8 + 0.01 * more for more in range(12))), 1.9, host=0.15)
TIMED_STARVED = StepCosts(0.79, (1.08, 1.09, 1.1, *[1.15] * 4, *(1.22 + 0.007 * more for more in range(8))), 1.05, 0.8)
# Gated, 16 rows take only 6% longer than 8. So a board chooses its trees as if the rows past 5 were nearly free.
BOUND_BY_MEMORY = TIMED_STARVED._replace(
    verify=tuple(min(cost, 1.15) + 0.002 * more for more, cost in enumerate(TIMED_STARVED.verify))
)
ON_A_CPU = StepCosts(0.0, (1.28, 1.6, 1.9, 2.2, 2.45, 2.7, 2.85), 1.0)
