"""Checking a running back end against the outputs that export stored."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dsa_edge.backends.protocol import Backend
from dsa_edge.bundle.manifest import EncodedFrame, Expected
from dsa_edge.description.cache import TILE
from dsa_edge.description.tensors import Array
from dsa_edge.ops.launching import FEW_ROWS
from dsa_edge.ops.step import Row, Sparsity

MAX_KL = 0.02  # FP16 operands cost a hundredth of this, and the CPU's INT8 ones a tenth
MAX_RATE_ERROR = 0.01
MAX_ENCODER_ERROR = 0.15  # SmolVLM's encoder is off by 0.002 with FP16 operands, and by 0.04 with the CPU's INT8 ones
_STORED_CHANNELS = 8


@dataclass(frozen=True)
class Agreement:
    kl: float  # dense, through prefill and then decode, by lone rows or by a few at a time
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
    """Rounding flips gates, so values are compared dense, and the gate by what it counts."""
    tokens, first = expected.tokens, len(expected.tokens) - len(expected.likeliest) + 1
    rows = [backend.prefill(tokens[:first], 0)]
    rows += [backend.decode(tokens[at], at, Sparsity())[0] for at in range(first, len(tokens))]
    later = [Row(tokens[at], at, logits=True) for at in range(first, len(tokens))]
    steps = [later[:2], later[2:FEW_ROWS]]
    few = [row for some in steps if some for row in backend.step(some).logits]
    kl = float(np.max([_kl(logits, expected) for logits in (rows, [rows[0], *few, *rows[1 + len(few) :]])]))
    gated = Sparsity(expected.threshold)
    together = backend.score(tokens, 1, gated)[1][1:]
    singly = [backend.decode(tokens[at], at, gated)[1] for at in range(1, len(tokens))]
    rate_error = max(abs(float(np.mean(rates)) - expected.activation_rate) for rates in (together, singly))
    return Agreement(kl, rate_error, _encoder_error(backend, expected.frame) if expected.frame else None)


def pattern_features(encode: Callable[[Array], Array], side: int) -> Array:
    """[tokens, channels], for a square of coloured bars over a grey ramp."""
    rows, columns, colours = np.indices((side, side, 3))
    bars = (8 * columns // side >> colours) % 2
    features = encode((128 * bars + 127 * rows // side).astype(np.uint8))
    return features[:, np.linspace(0, features.shape[1] - 1, _STORED_CHANNELS).astype(int)]


def routed_states(backend: Backend, expected: Expected) -> Array:
    """Hidden states with gate and router both at work, from a step of many rows, one of a few, and one of a single row.

    Back ends that share kernels give the same bits.
    """
    rows = [Row(token, at, Sparsity(expected.threshold, TILE), state=True) for at, token in enumerate(expected.tokens)]
    return np.concatenate([backend.step(some).states for some in (rows[:-3], rows[-3:-1], rows[-1:])])


def _encoder_error(backend: Backend, stored: EncodedFrame) -> float:
    difference = pattern_features(backend.encode, stored.side) - stored.features
    return float(np.linalg.norm(difference) / np.linalg.norm(stored.features))


def _kl(logits: list[Array], expected: Expected) -> float:
    weights = np.exp(np.array(logits, np.float64) - np.max(logits, axis=1, keepdims=True))
    got = _with_rest(np.take_along_axis(weights, np.array(expected.likeliest), 1) / weights.sum(axis=1, keepdims=True))
    wanted = _with_rest(np.exp(expected.log_probabilities))
    return float((wanted * np.log(wanted / got)).sum(axis=1).mean())


def _with_rest(chances: Array) -> Array:
    """All the other tokens count as one more outcome."""
    return np.concatenate([chances, 1 - chances.sum(axis=1, keepdims=True)], axis=1).clip(1e-12)
