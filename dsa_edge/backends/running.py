"""Steps that measurements need, each committed at once."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from dsa_edge.backends.backend import Backend
from dsa_edge.description.tensors import Array
from dsa_edge.ops.step import PromptRows, Span, Sparsity, StepResult, routed_rows


def advance(backend: Backend, *batch: Span, hidden: bool = False, prefill: bool = False) -> StepResult:
    """Runs a step, and commits all its rows."""
    result = backend.step(batch, hidden=hidden, prefill=prefill)
    for slot, rows in Counter(span.slot for span in batch for _ in span.tokens).items():
        backend.commit(slot, range(rows))
    return result


def prefill(
    backend: Backend,
    tokens: Sequence[int],
    cached: int = 0,
    slot: int = 0,
    next_token: int | None = None,
    images: PromptRows | None = None,
    coverage: float = 0.0,
) -> Array:
    """Runs a prompt, of which the slot holds the first `cached` tokens, and returns the last one's logits.

    With a `coverage`, the prefill is sparse.
    """
    start = backend.resume_point(slot, cached)
    last = [len(tokens) - start - 1]
    span = Span(tokens[start:], start, slot=slot, logits=last, images=images, next_token=next_token)
    routed = routed_rows(len(tokens), images.bidirectional if images else ())
    if coverage and routed and start < routed.stop:
        first = max(routed.start - start, 0)
        if first:
            advance(backend, span.part(0, first), prefill=True)
        advance(backend, span.part(first, routed.stop - start)._replace(prefill_coverage=coverage), prefill=True)
        span = span.part(routed.stop - start, len(span.tokens))
    logits: Array = advance(backend, span, prefill=True).logits[0]
    return logits


def score(backend: Backend, tokens: Sequence[int], sparse_from: int, sparsity: Sparsity) -> tuple[Array, Array]:
    """Returns each token's final hidden state and activation rate, dense before `sparse_from` and sparse from there."""
    spans = Span(tokens[:sparse_from], 0), Span(tokens[sparse_from:], sparse_from, sparsity)
    result = advance(backend, *(span for span in spans if span.tokens), hidden=True)
    return result.hidden.copy(), np.array(result.rates)
