"""How far one model's next-token distributions lie from another's."""

from dataclasses import dataclass

import numpy as np

from dsa_edge.description.tensors import Array

_ROWS = 16  # scored at once; few enough to stay in the processor's cache


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return result


@dataclass
class Divergence:
    """Running sums over scored tokens."""

    tokens: int = 0
    _kl: float = 0.0
    _agreed: int = 0
    _loss: float = 0.0
    _reference_loss: float = 0.0

    def add(self, reference: Array, logits: Array, targets: Array) -> None:
        """Scores [rows, vocabulary] logits against the reference's; `targets` are the true next tokens."""
        for start in range(0, len(targets), _ROWS):
            rows = slice(start, start + _ROWS)
            expected = log_softmax(reference[rows])
            got = log_softmax(logits[rows])
            truth = np.arange(len(got)), targets[rows]
            self._kl += float((np.exp(expected) * (expected - got)).sum())
            self._agreed += int((expected.argmax(axis=-1) == got.argmax(axis=-1)).sum())
            self._loss -= float(got[truth].sum())
            self._reference_loss -= float(expected[truth].sum())
        self.tokens += len(targets)

    @property
    def kl(self) -> float:
        """Mean KL(reference || model) in nats."""
        return self._kl / self.tokens

    @property
    def top1(self) -> float:
        return self._agreed / self.tokens

    @property
    def perplexity(self) -> float:
        return float(np.exp(self._loss / self.tokens))

    @property
    def reference_perplexity(self) -> float:
        return float(np.exp(self._reference_loss / self.tokens))
