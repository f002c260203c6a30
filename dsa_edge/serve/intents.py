"""Picks one of a user's intents for a sentence, or none, from a few examples of each.

A sentence is the mean of its tokens' embeddings, in two tables: the bundle's own, and WordLlama's, which was
trained on the similarity of sentences. They err on different sentences. Ridge regression on both scores the intents.
"""

import re
from collections.abc import Mapping, Sequence
from importlib.metadata import distribution
from typing import NamedTuple

import numpy as np
import tokenizers
from safetensors.numpy import load_file

from dsa_edge.bundle.layout import Array, unpack_table
from dsa_edge.bundle.store import Bundle
from dsa_edge.runtime.tokenizer import Tokenizer

MAX_CHARACTERS = 400  # of a longer message, the start and the end are read
_RIDGE = 0.5
_COMMON_TOKENS = 300  # a tokenizer numbers its tokens by frequency, and those under about this say little
_AXES, _AXES_SAMPLE = 4, 4096  # directions that all of a model's embeddings share are removed


class Guess(NamedTuple):
    intent: str | None
    scores: dict[str, float]


class _BundleTable:
    def __init__(self, bundle: Bundle, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._weights = tokenizer, bundle.graph.weights
        sample = self._rows(np.linspace(0, bundle.manifest.architecture.vocabulary - 1, _AXES_SAMPLE).astype(int))
        self._centre = sample.mean(axis=0)
        sample -= self._centre
        self._axes = np.random.default_rng(0).standard_normal((sample.shape[1], _AXES), np.float32)
        for _ in range(8):
            self._axes = np.linalg.qr(sample.T @ (sample @ self._axes))[0]

    def __call__(self, sentence: str) -> Array:
        tokens = np.array(self._tokenizer.encode_plain(f" {sentence}"), int)
        rows = self._rows(tokens) - self._centre
        return _unit(tokens / (tokens + _COMMON_TOKENS) @ _unit(rows - rows @ self._axes @ self._axes.T))

    def _rows(self, tokens: Array) -> Array:
        return unpack_table(self._weights["embedding.rows"][tokens], self._weights["embedding.row_scales"][tokens])


class _SentenceTable:
    """Read from the package's files, since its own loader may download."""

    def __init__(self) -> None:
        folder = distribution("wordllama").locate_file("wordllama")
        self._tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizers/l2_supercat_tokenizer_config.json")
        [self._rows] = load_file(f"{folder}/weights/l2_supercat_256.safetensors").values()

    def __call__(self, sentence: str) -> Array:
        return _unit(
            self._rows[self._tokenizer.encode(sentence, add_special_tokens=False).ids].sum(axis=0, dtype=float)
        )


class Intents:
    """An intent's name counts as one more example of it."""

    def __init__(self, examples: Mapping[str, Sequence[str]], bundle: Bundle, tokenizer: Tokenizer) -> None:
        self._names, self._tables = list(examples), (_BundleTable(bundle, tokenizer), _SentenceTable())
        groups = [[name.replace("_", " "), *sentences] for name, sentences in examples.items()]
        features = np.array([self._features(sentence) for group in groups for sentence in group])
        labels = np.eye(len(groups)).repeat(list(map(len, groups)), axis=0)
        self._weights = features.T @ np.linalg.solve(features @ features.T + _RIDGE * np.eye(len(labels)), labels)

    def guess(self, text: str, least_score: float) -> Guess:
        scores = self._features(text) @ self._weights
        intent = self._names[scores.argmax()] if scores.max() >= least_score and text.strip() else None
        return Guess(intent, dict(zip(self._names, scores.tolist(), strict=True)))

    def _features(self, text: str) -> Array:
        half = MAX_CHARACTERS // 2
        text = text if len(text) <= MAX_CHARACTERS else f"{text[:half]} {text[-half:]}"
        plain = re.sub(r"\d+", "0", " ".join(text.casefold().split()))  # one number is as good as another
        return _unit(np.concatenate([table(plain) for table in self._tables]))


def _unit(vectors: Array) -> Array:
    unit: Array = vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-12)
    return unit
