"""Picks one of a user's intents for a sentence, or none, from a few examples of each.

A sentence has two embeddings, which err on different sentences: the mean of the bundle's own for its tokens, and
one from a model of sentences. That is WordLlama's table, or an encoder that the policy names. Ridge regression on
both scores the intents.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.metadata import distribution
from typing import NamedTuple

import numpy as np
import tokenizers
from safetensors.numpy import load_file

from dsa_edge.bundle.store import Bundle
from dsa_edge.description.tensors import Array
from dsa_edge.description.weights import unpack_table
from dsa_edge.ops.mapping import WeightsChangedError, in_memory, read_rows
from dsa_edge.runtime.sentence_encoder import SentenceEncoder, unit
from dsa_edge.runtime.tokenizer import Tokenizer

MAX_CHARACTERS = 400  # of a longer message, the start and the end are read
_ENCODED_TOKENS = 48  # which bounds an encoder's time
_RIDGE = 0.5
_COMMON_TOKENS = 300  # a tokenizer numbers its tokens by frequency, and those under about this say little
_AXES = 4  # directions that all of a model's embeddings share, which are removed
_AXES_SAMPLE = 4096
_CLAUSE = re.compile(r"[^.,;:!?\n\u2013\u2014\u2026]+[.,;:!?]?")
_MAX_CLAUSES = 6
_MAX_HELD_BYTES = 64 * 10**6  # a larger table is read from its file, since the back end already has a copy

logger = logging.getLogger(__name__)


class IntentPrediction(NamedTuple):
    intent: str | None
    scores: dict[str, float]


class _BundleTable:
    """Embeds a sentence by the bundle's own table."""

    def __init__(self, bundle: Bundle, tokenizer: Tokenizer) -> None:
        table, self._scales = (bundle.graph.weights[f"embedding.{name}"] for name in ("rows", "row_scales"))
        self._tokenizer = tokenizer
        self._table = in_memory(table) if table.nbytes <= _MAX_HELD_BYTES else table
        sample = self._rows(np.linspace(0, bundle.manifest.architecture.vocabulary - 1, _AXES_SAMPLE).astype(int))
        self._centre = sample.mean(axis=0)
        sample -= self._centre
        self._axes = np.random.default_rng(0).standard_normal((sample.shape[1], _AXES), np.float32)
        for _ in range(8):
            self._axes = np.linalg.qr(sample.T @ (sample @ self._axes))[0]

    def __call__(self, sentence: str) -> Array:
        tokens = np.array(self._tokenizer.encode_plain(f" {sentence}"), int)
        rows = self._rows(tokens) - self._centre
        return unit(tokens / (tokens + _COMMON_TOKENS) @ unit(rows - rows @ self._axes @ self._axes.T))

    def _rows(self, tokens: Array) -> Array:
        return unpack_table(read_rows(self._table, tokens), self._scales[tokens])


class _SentenceTable:
    """WordLlama's embeddings, read from the package's files since its own loader may download."""

    def __init__(self) -> None:
        folder = distribution("wordllama").locate_file("wordllama")
        self._tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizers/l2_supercat_tokenizer_config.json")
        [self._rows] = load_file(f"{folder}/weights/l2_supercat_256.safetensors").values()

    def __call__(self, sentence: str) -> Array:
        tokens = self._tokenizer.encode(_plain(sentence), add_special_tokens=False).ids
        return unit(self._rows[tokens].sum(axis=0, dtype=float))


def _encoded(encoder: SentenceEncoder, sentence: str) -> Array:
    """Embeds a sentence by the mean of an encoder's states."""
    return unit(encoder.run(encoder.tokenizer.encode(sentence).ids).sum(axis=0))


class IntentClassifier:
    """Scores intents by their examples. An intent's name counts as one more of them."""

    def __init__(
        self,
        examples: Mapping[str, Sequence[str]],
        bundle: Bundle,
        tokenizer: Tokenizer,
        encoder: SentenceEncoder | None = None,
    ) -> None:
        self._names = list(examples)
        self._table = _BundleTable(bundle, tokenizer)
        if encoder:
            encoder.tokenizer.enable_truncation(_ENCODED_TOKENS)
        self._sentences = partial(_encoded, encoder) if encoder else _SentenceTable()
        groups = [[name.replace("_", " "), *sentences] for name, sentences in examples.items()]
        features = np.array([self._features(sentence) for group in groups for sentence in group])
        labels = np.eye(len(groups)).repeat(list(map(len, groups)), axis=0)
        self._weights = _ridge(features, labels)
        self._spare_weights = _ridge(unit(features[:, bundle.manifest.architecture.hidden :]), labels)
        self._degraded = False

    def predict(self, text: str, least_score: float) -> IntentPrediction:
        try:
            scores = self._features(text) @ self._weights
        except WeightsChangedError as error:
            if not self._degraded:
                logger.warning("Intents are judged without the bundle's embeddings from now on. %s", error)
            scores = self._sentences(_shortened(text)) @ self._spare_weights
            self._degraded = True
        intent = self._names[scores.argmax()] if scores.max() >= least_score and text.strip() else None
        return IntentPrediction(intent, dict(zip(self._names, scores.tolist(), strict=True)))

    def doubt(self, text: str, wanted: Sequence[str], least_score: float) -> str | None:
        """Says why it is not sure that all of a message has one of the `wanted` intents, or None if it is.

        An embedding is a mean, in which a greeting outweighs a short cry for help. So each clause is scored alone too.
        """
        clauses = [clause.strip() for clause in _CLAUSE.findall(text[:MAX_CHARACTERS]) if any(map(str.isalnum, clause))]
        if len(text) > MAX_CHARACTERS or len(clauses) > _MAX_CLAUSES:
            return "the message is too long to be sure of"
        if not clauses:
            return "the message has no words"
        for part in dict.fromkeys([text.strip(), *clauses]):
            intent, scores = self.predict(part, least_score)
            if intent not in wanted:
                return f"{part[:60]!r} scores only {max(scores[name] for name in wanted):.2f} for {' or '.join(wanted)}"
        return "the bundle's embeddings can no longer be read" if self._degraded else None

    def _features(self, text: str) -> Array:
        text = _shortened(text)
        return unit(np.concatenate([self._table(_plain(text)), self._sentences(text)]))


def _ridge(features: Array, labels: Array) -> Array:
    weights: Array = features.T @ np.linalg.solve(features @ features.T + _RIDGE * np.eye(len(labels)), labels)
    return weights


def _shortened(text: str) -> str:
    half = MAX_CHARACTERS // 2
    return text if len(text) <= MAX_CHARACTERS else f"{text[:half]} {text[-half:]}"


def _plain(text: str) -> str:
    """Folds case, spaces and numbers, which a table should not tell apart."""
    return re.sub(r"\d+", "0", " ".join(text.casefold().split()))
