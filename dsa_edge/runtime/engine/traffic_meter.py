"""The bytes that the GPU kernels read in a decode step, quickly enough to count at every token."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np

from dsa_edge.backends.step_costs import StepCosts
from dsa_edge.bundle.manifest import Provenance
from dsa_edge.description.cache import skipped_tiles
from dsa_edge.description.tensors import ceil_div, total_bytes
from dsa_edge.description.traffic import draft_bytes_read, weight_bytes_read
from dsa_edge.description.weights import table_tensors
from dsa_edge.ops.attention.kernels import rows_in_a_run
from dsa_edge.ops.step import Row, Sparsity

_COARSE = 32  # positions that share their costs and the draft layer's bytes


class TrafficMeter:
    def __init__(self, model: Provenance) -> None:
        shape, rungs = model.architecture, sorted(model.rungs, key=lambda rung: rung.head_threshold)
        self._dense = dense = weight_bytes_read(shape, 1.0)
        self._codes, self._scan = dense - weight_bytes_read(shape, 0.0), dense - weight_bytes_read(shape, 1.0, 0.0)
        self._table_rows = total_bytes(table_tensors(1 + shape.head.buckets, shape.hidden))
        self._caches = Counter(layer.attention.cache for layer in shape.layer_specs)
        self._run = rows_in_a_run(shape.layer(0).attention)
        self._draft_bytes = lru_cache(64)(partial(draft_bytes_read, shape))
        self._costs = lru_cache(64)(self._costs_at)
        known = [rung.head_threshold for rung in rungs], [rung.head_rate for rung in rungs]
        self._head_rate = lru_cache(64)(lambda threshold: float(np.interp(threshold, *known)) if threshold else 1.0)

    def step_bytes(self, rows: Sequence[Row], rate: float) -> float:
        """Several rows read every weight once. A lone row skips what its counted `rate` and its head's gate say."""
        if len(rows) > 1:
            shared = rows[0].slot == rows[-1].slot and not self._routed(rows[-1])
            readers = rows[:: -self._run] if shared else rows
            return self._dense + (len(rows) - 1) * self._table_rows + sum(map(self._cache_bytes, readers))
        skipped = (1 - rate) * self._codes + (1 - self._head_rate(rows[0].sparsity.head_threshold)) * self._scan
        return self._dense - skipped + self._cache_bytes(rows[0])

    def draft_bytes(self, guesses: int, position: int) -> float:
        return self._draft_bytes(guesses, position // _COARSE * _COARSE)

    def costs_at(self, costs: StepCosts, row: Row) -> StepCosts:
        """A long context makes a check dearer, and much dearer once each row is routed to its own keys."""
        return self._costs(costs, ceil_div(row.position, _COARSE) * _COARSE, row.sparsity.budget_at(row.position))

    def rate_of(self, bytes_per_token: float, row: Row) -> float:
        """The activation rate at which `row` alone would read as much."""
        return min(max(1 - (self._dense + self._cache_bytes(row) - bytes_per_token) / self._codes, 0.0), 1.0)

    def _costs_at(self, costs: StepCosts, position: int, budget: int | None) -> StepCosts:
        row = Row(0, position, Sparsity(attention_budget=budget))
        cache, run = self._cache_bytes(row), 1 if self._routed(row) else self._run
        whole = self._dense + cache
        return costs.in_context(cache / whole, run, self.draft_bytes(1, position) / whole)

    def _routed(self, row: Row) -> bool:
        return skipped_tiles(row.position, row.sparsity.budget_at(row.position)) > 0

    def _cache_bytes(self, row: Row) -> int:
        budget = row.sparsity.budget_at(row.position)
        return sum(layers * layout.bytes_read(row.position, budget) for layout, layers in self._caches.items())
