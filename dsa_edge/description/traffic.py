"""The bytes that the GPU kernels read for one token. On a Jetson, these set the speed."""

from dsa_edge.description.architecture import Architecture, of_decoder
from dsa_edge.description.draft import DRAFT
from dsa_edge.description.tensors import total_bytes
from dsa_edge.description.weights import table_tensors


def weight_bytes_read(shape: Architecture, rate: float, head_rate: float = 1.0) -> float:
    """The layers' and the head's codes at their counted rates, the table rows looked up, and all other weights whole.

    A bypassed block's scales are counted too, though they are not read.
    """
    unread = ".rows", ".row_scales"
    specs = {name: spec for name, spec in shape.tensors().items() if of_decoder(name) and not name.endswith(unread)}
    codes = sum(spec.nbytes for name, spec in specs.items() if name.startswith("layers.") and name.endswith(".codes"))
    skipped = (1 - rate) * codes + (1 - head_rate) * specs["head.codes"].nbytes
    return total_bytes(table_tensors(1 + shape.head.buckets, shape.hidden)) + total_bytes(specs) - skipped


def draft_bytes_read(shape: Architecture, guesses: int, position: int) -> float:
    """Every guess but the first has zeros for the taps, and so skips half the codes of the fusion."""
    specs = shape.draft_tensors()
    if not (specs and guesses):
        return 0.0
    each = total_bytes(specs) + cache_bytes_read(shape.draft_model, position, None)
    return guesses * each - (guesses - 1) * specs[f"{DRAFT}.fusion.codes"].nbytes / 2


def cache_bytes_read(shape: Architecture, position: int, budget: int | None) -> int:
    return sum(layer.attention.cache.bytes_read(position, budget) for layer in shape.layer_specs)
