"""Checking a running back end against the outputs that export stored."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from dsa_edge.backends.backend import Backend
from dsa_edge.backends.running import advance, prefill, score
from dsa_edge.bundle.manifest import EncodedFrame, Expected
from dsa_edge.description.cache import TILE
from dsa_edge.description.state import FEW_ROWS
from dsa_edge.description.tensors import Array
from dsa_edge.ops.step import Span, Sparsity
from dsa_edge.ops.tree import NO_PARENT

MAX_KL = 0.02  # FP16 operands cost a hundredth of this, and the CPU's INT8 ones a tenth
MAX_RATE_ERROR = 0.01
MAX_ENCODER_ERROR = 0.15  # SmolVLM's encoder is off by 0.002 with FP16 operands, and by 0.04 with the CPU's INT8 ones
_STORED_CHANNELS = 8
_WRONG_ROWS = 3


@dataclass(frozen=True)
class Agreement:
    kl: float  # dense, through prefill and then decode, by lone rows, by a few at a time, or in a tree
    rate_error: float  # of the gate's counted rate
    encoder_error: float | None = None  # as a share of its outputs' size

    @property
    def ok(self) -> bool:
        encodes = self.encoder_error is None or self.encoder_error <= MAX_ENCODER_ERROR
        return self.kl <= MAX_KL and self.rate_error <= MAX_RATE_ERROR and encodes

    def __str__(self) -> str:
        encoder = self.encoder_error
        return (
            f"KL {self.kl:.5f} from the stored outputs (limit {MAX_KL}), "
            f"activation rate off by {self.rate_error:.4f} (limit {MAX_RATE_ERROR})"
        ) + ("" if encoder is None else f", vision encoder off by {encoder:.4f} (limit {MAX_ENCODER_ERROR})")


def check_outputs(backend: Backend, expected: Expected) -> Agreement:
    """Compares a back end with the stored outputs: by value when dense, and by count when gated.

    Rounding flips gates, so gated values would differ.
    """
    tokens = expected.tokens
    first = len(tokens) - len(expected.likeliest) + 1
    later = [Span([token], at, logits=[0]) for at, token in enumerate(tokens[first:], first)]
    kls = []
    for steps in ([], [later[:2], later[2:]]):
        steps += [[row] for row in later[sum(map(len, steps)) :]]
        logits = [prefill(backend, tokens[:first])]
        logits += [row for batch in steps if batch for row in advance(backend, *batch).logits]
        kls.append(_kl(logits, expected))
    if backend.architecture.takes_branches:
        kls.append(_kl(_through_a_tree(backend, tokens)[-len(expected.likeliest) :], expected))
    gated = Sparsity(expected.threshold)
    together = score(backend, tokens, 1, gated)[1][1:]
    singly = [advance(backend, Span([token], at, gated)).rates[0] for at, token in enumerate(tokens)][1:]
    rate_error = max(abs(float(np.mean(rates)) - expected.activation_rate) for rates in (together, singly))
    return Agreement(
        float(np.max(kls)), rate_error, _encoder_error(backend, expected.frame) if expected.frame else None
    )


def _through_a_tree(backend: Backend, tokens: list[int]) -> list[Array]:
    """Returns the logits after each of the last FEW_ROWS tokens. All but the last few are a path through one tree.

    Its other rows are wrong children of the root, which come first. The last tokens then read the state that it left.
    """
    start = max(len(tokens) - FEW_ROWS, 1)
    wrong = min(_WRONG_ROWS, (len(tokens) - start) // 2)
    root, *accepted = tokens[start : len(tokens) - wrong]
    rows = [root, *[root] * wrong, *accepted]
    path = [0, *range(1 + wrong, len(rows))]
    parents = NO_PARENT, *[0] * wrong, *path[:-1]
    logits = [prefill(backend, tokens[:start])]
    logits += list(backend.step([Span(rows, start, logits=path, parents=parents)]).logits)
    backend.commit(0, path)
    later = range(start + len(path), len(tokens))
    return logits + [advance(backend, Span([tokens[at]], at, logits=[0])).logits[0] for at in later]


def pattern_features(encode: Callable[[Array], Array], side: int) -> Array:
    """Returns [tokens, channels] for a square of coloured bars over a grey ramp."""
    rows, columns, colours = np.indices((side, side, 3))
    bars = (8 * columns // side >> colours) % 2
    features = encode((128 * bars + 127 * rows // side).astype(np.uint8))
    return features[:, np.linspace(0, features.shape[1] - 1, _STORED_CHANNELS).astype(int)]


def routed_states(backend: Backend, expected: Expected) -> Array:
    """Returns hidden states with gate and router at work, from a step of many rows, one of a few, and a single row.

    Back ends that share kernels give the same bits.
    """
    span = Span(expected.tokens, 0, Sparsity(expected.threshold, TILE))
    ends = 0, len(span.tokens) - 3, len(span.tokens) - 1, len(span.tokens)
    return np.concatenate([advance(backend, span.part(*part), hidden=True).hidden for part in pairwise(ends)])


def _encoder_error(backend: Backend, stored: EncodedFrame) -> float:
    difference = pattern_features(backend.encode, stored.side) - stored.features
    return float(np.linalg.norm(difference) / np.linalg.norm(stored.features))


def _kl(logits: list[Array], expected: Expected) -> float:
    weights = np.exp(np.array(logits, np.float64) - np.max(logits, axis=1, keepdims=True))
    got = _with_rest(np.take_along_axis(weights, np.array(expected.likeliest), 1) / weights.sum(axis=1, keepdims=True))
    wanted = _with_rest(np.exp(expected.log_probabilities))
    return float((wanted * np.log(wanted / got)).sum(axis=1).mean())


def _with_rest(probabilities: Array) -> Array:
    """Adds all the other tokens as one more outcome."""
    return np.concatenate([probabilities, 1 - probabilities.sum(axis=1, keepdims=True)], axis=1).clip(1e-12)
