"""What a token costs the kernels: the bytes of each step as it runs, and cycles for the board model."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple, TypeAlias

import numpy as np

from dsa_edge.backends.step_costs import ON_A_GPU, TIMED_STARVED, StepCosts
from dsa_edge.bundle.manifest import Provenance
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.cache import skipped_tiles
from dsa_edge.description.tensors import ceil_div, total_bytes
from dsa_edge.description.weights import table_tensors
from dsa_edge.ops.linear_kernels import WIDE
from dsa_edge.ops.step import MAX_DRAFT_PASSES, Span, usual_draft
from dsa_edge.power.model import ModelCost

USUAL_PROMPT = 512  # tokens, where no length is given
_USUALLY_NEAR_BEST = 150  # tokens that a draft's row rescores. They are not counted
_COARSE = 32  # positions that share their costs and the draft layer's bytes


class Shares(NamedTuple):
    """The shares of the codes that are read at one rung."""

    layers: float
    head: float
    check: float = 1.0  # of the layers', by the rows that verify a draft


Reads: TypeAlias = Mapping[float, Shares]  # by a rung's rate


class Cycles(NamedTuple):
    """The cycles of one SM of an H100. benchmarks/fit_kernel_model.py fits them."""

    read_byte: float = 0.007720  # of codes
    any_byte: float = 0.03057  # its part in the gate, the products and the scales, which no rate skips
    cached_value: float = 0.05352
    layer: float = 106_200  # for its kernels to start and end, which more SMs do not shorten
    prefill_product: float = 0.001987  # one multiply-add
    split_byte: float = 1.781  # bytes of memory's time lost to a byte of codes whose row is not whole cache lines


FITTED = Cycles()
ENCODER_CYCLES = 0.0025  # for a multiply-add, from SmolVLM-256M's time for 13 frames on 16 SMs, scaling included


def counted_reads(model: Provenance) -> Reads:
    """Returns the shares that export counted on held-out text."""
    return {rung.rate: Shares(rung.counted_rate, rung.head_rate, rung.check_rate) for rung in model.rungs}


def model_cost(
    architecture: Architecture, reads: Reads, budget: int | None, prompt: int = USUAL_PROMPT, cycles: Cycles = FITTED
) -> ModelCost:
    """Returns the cost of the token that follows a prompt of this length, and of the prompt's own."""
    prompt = min(prompt, architecture.max_context - 1)
    rates = sorted(reads)
    layers = architecture.code_bytes
    head = architecture.head.code_bytes
    state = architecture.state_bytes_read(prompt, budget)
    values = architecture.with_options(cache_type="int8").state_bytes_read(prompt, budget)  # a byte is a value
    ungated = cycles.any_byte * (layers + head) + cycles.cached_value * values
    shares = [reads[rate] for rate in rates]
    products = sum(
        block.prefill_products(prompt) for block in architecture.blocks if block.layer < architecture.prompt_layers
    )
    split = sum(one.code_bytes for one in architecture.projections.values() if one.outputs % WIDE)
    return ModelCost(
        rates=tuple(rates),
        gb=tuple((architecture.weight_bytes_read(read.layers, read.head) + state) / 1e9 for read in shares),
        megacycles=tuple(
            (ungated + cycles.read_byte * (read.layers * layers + read.head * head)) / 1e6 for read in shares
        ),
        serial_megacycles=cycles.layer * architecture.layers / 1e6,
        prefill_megacycles=cycles.prefill_product * products / 1e6,
        stall_gb=cycles.split_byte * split / 1e9,
        check_rates=tuple(read.check for read in shares),
        round_of_memory=_round_cost(architecture, TIMED_STARVED),
        round_of_cycles=_round_cost(architecture, ON_A_GPU),
    )


def _round_cost(architecture: Architecture, costs: StepCosts) -> float:
    """Returns the cost of making a usual draft and verifying it, in lone dense rows."""
    rows, step = usual_draft(architecture.takes_branches)
    dense = architecture.weight_bytes_read(1.0)
    touched = partial(architecture.experts_touched, successive=True)
    check = costs.with_experts(architecture.expert_bytes()[0] / dense, touched).verify[rows - 2]
    passes = costs._replace(host=0).of_layer(step.passes, step.width)
    return check + architecture.draft_bytes_read(1, 0) / dense * passes


class TrafficMeter:
    """Counts the bytes that the GPU kernels read in a decode step, quickly enough to do so at every token."""

    def __init__(self, model: Provenance) -> None:
        architecture = model.architecture
        self._dense = architecture.weight_bytes_read(1.0)
        self._architecture = architecture
        self._experts, self._expert_codes = architecture.expert_bytes()
        self._touched = lru_cache(64)(architecture.experts_touched)
        self._codes = self._dense - architecture.weight_bytes_read(0.0)
        self._scan = self._dense - architecture.weight_bytes_read(1.0, 0.0)
        buckets = architecture.head.buckets
        self._table_rows = total_bytes(table_tensors(1 + buckets, architecture.hidden))
        self._near_rows = total_bytes(table_tensors(1 + min(_USUALLY_NEAR_BEST, buckets), architecture.hidden))
        self._states = Counter(architecture.read_states).items()
        self._rows_per_read = min(state.rows_per_read for state, _ in self._states)
        self._rows_at_once = min(state.rows_at_once for state, _ in self._states)
        self._first_draft_bytes = [architecture.draft_bytes_read(passes, 0) for passes in range(MAX_DRAFT_PASSES + 1)]
        self._draft_states = architecture.draft_model.read_states if architecture.draft else ()
        self._costs = lru_cache(64)(self._costs_at)
        rungs = sorted(model.rungs, key=lambda rung: rung.head_threshold)
        known = [rung.head_threshold for rung in rungs], [rung.head_rate for rung in rungs]
        self._head_rate = lru_cache(64)(lambda threshold: float(np.interp(threshold, *known)) if threshold > 0 else 1.0)

    def step_bytes(self, batch: Sequence[Span], rates: Sequence[float]) -> float:
        """Returns a step's bytes, from each row's counted rate.

        Rows with choices of their own read their union, which is not counted. It is taken to be that of independent
        choices, and real ones overlap more. The experts that they touch are the expected number.
        """
        first = batch[0]
        choices = rates[:1] if first.sparsity.chances and len(batch) == 1 else rates
        skipped = (self._codes - self._expert_codes) * math.prod([1 - rate for rate in choices])
        if self._experts:
            skipped += self._experts - self._experts_read(rates, len(batch) == 1)
        skipped += self._scan * math.prod([1 - self._head_rate(span.sparsity.head_threshold) for span in batch])
        weights = self._dense - skipped
        weights += sum({span.adapter.digest: span.adapter.nbytes for span in batch if span.adapter}.values())
        if len(batch) == 1 and len(first.tokens) == 1:
            return weights + self._state_bytes(first.position, first.sparsity.budget_at(first.position))
        rows = [(position, span.budget_at(position)) for span in batch for position in span.positions]
        readers = rows[:: -self._rows_per_read] if first.parents else rows
        state = sum(self._state_bytes(*row) for row in readers)
        tables = (self._near_rows if span.sparsity.head_threshold < 0 else self._table_rows for span in batch)
        looked_up = sum(each * len(span.tokens) for each, span in zip(tables, batch, strict=True))
        return weights - self._table_rows + looked_up + state

    def draft_bytes(self, passes: int, position: int) -> float:
        if not passes:
            return 0.0
        grown = sum(state.bytes_read(position, None) - state.bytes_read(0, None) for state in self._draft_states)
        return self._first_draft_bytes[passes] + passes * grown

    def costs_at(self, costs: StepCosts, span: Span) -> StepCosts:
        """Returns the costs at a span's position. A long context makes verifying dearer, more so if it is routed."""
        return self._costs(costs, ceil_div(span.position, _COARSE) * _COARSE, span.sparsity.budget_at(span.position))

    def rate_of(self, bytes_per_token: float, span: Span) -> float:
        """Returns the activation rate at which a span's first row alone would read as much."""
        dense = self._dense + self._state_bytes(span.position, span.sparsity.budget_at(span.position))
        return min(max(1 - (dense - bytes_per_token) / self._codes, 0.0), 1.0)

    def _experts_read(self, rates: Sequence[float], successive: bool) -> float:
        touched = self._touched(len(rates), successive)
        skipped = max(1 - sum(rates) / len(rates), 0.0) ** (len(rates) / touched)
        return float(touched * (self._experts - self._expert_codes * skipped))

    def _costs_at(self, costs: StepCosts, position: int, budget: int | None) -> StepCosts:
        state = self._state_bytes(position, budget)
        whole = self._dense + state
        rows_at_once = max(self._rows_at_once // 2, 1) if skipped_tiles(position, budget) else self._rows_at_once
        costs = costs.with_experts(self._experts / self._dense, partial(self._touched, successive=True))
        return costs.for_size(whole).in_context(state / whole, rows_at_once, self.draft_bytes(1, position) / whole)

    def _state_bytes(self, position: int, budget: int | None) -> int:
        return sum([blocks * state.bytes_read(position, budget) for state, blocks in self._states])
