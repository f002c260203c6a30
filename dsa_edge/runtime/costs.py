"""What a model's token costs the kernels, in bytes and in cycles, for the board model to turn into time and watts."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from dsa_edge.bundle.manifest import Provenance
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.traffic import cache_bytes_read, weight_bytes_read
from dsa_edge.power.model import ModelCost

USUAL_PROMPT = 512  # tokens, where no length is given

Reads: TypeAlias = Mapping[float, tuple[float, float]]  # by a rung's rate: the shares read of the layers and the head


class Cycles(NamedTuple):
    """Of one SM of an H100. benchmarks/fit_kernel_model.py fits them."""

    read_weight: float = 0.01426
    any_weight: float = 0.007858  # its part in the gate's list and the scales, which no rate skips
    cached_value: float = 0.05155
    layer: float = 60_300  # for its kernels to start and end, which more SMs do not shorten
    prefill_product: float = 0.001781  # one multiply-add
    layer_stall_bytes: float = 4_584_000  # that memory could have given while a layer's kernels were starting


FITTED = Cycles()


def counted_reads(model: Provenance) -> Reads:
    """As export counted them on held-out text."""
    return {rung.rate: (rung.counted_rate, rung.head_rate) for rung in model.rungs}


def model_cost(
    shape: Architecture, reads: Reads, budget: int | None, prompt: int = USUAL_PROMPT, cycles: Cycles = FITTED
) -> ModelCost:
    """Of the token that follows a prompt of this length, and of the prompt's own."""
    prompt, rates = min(prompt, shape.max_context - 1), sorted(reads)
    layers, head = shape.layer_weights, shape.head.hidden * shape.head.outputs
    cache = cache_bytes_read(shape, prompt, budget)
    values = cache_bytes_read(shape.model_copy(update={"cache_type": "int8"}), prompt, budget)  # a byte is a value
    ungated = cycles.any_weight * (layers + head) + cycles.cached_value * values
    return ModelCost(
        rates=tuple(rates),
        gb=tuple((weight_bytes_read(shape, *reads[rate]) + cache) / 1e9 for rate in rates),
        megacycles=tuple(
            (ungated + cycles.read_weight * (reads[rate][0] * layers + reads[rate][1] * head)) / 1e6 for rate in rates
        ),
        serial_megacycles=cycles.layer * shape.layers / 1e6,
        prefill_megacycles=cycles.prefill_product * (layers + _attention_products(shape, prompt)) / 1e6,
        stall_gb=cycles.layer_stall_bytes * shape.layers / 1e9,
    )


def _attention_products(shape: Architecture, prompt: int) -> float:
    """The multiply-adds of a prompt's mean token. Prefill is not routed, so only a window limits its keys."""
    products = 0.0
    for attention in (layer.attention for layer in shape.layer_specs):
        most = min(prompt, attention.cache.window or prompt)
        products += 2 * attention.heads * attention.cache.head_size * most * (1 - most / (2 * prompt))
    return products
