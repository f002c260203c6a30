"""Picks one of a user's intents for a sentence, or none, from a few examples of each.

A sentence is compared with the examples in two ways: by the bundle's own token embeddings, which know that
"hazard" is near "danger", and by its words and their pieces, which know the user's own terms. Ridge regression
on those similarities scores the intents.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dsa_edge.bundle.layout import Array, unpack_table
from dsa_edge.bundle.store import Bundle
from dsa_edge.runtime.tokenizer import Tokenizer

MAX_CHARACTERS = 400  # of a longer message, the start and the end are read
_RIDGE, _BY_MEANING = 0.5, 0.85
_COMMON_TOKENS = 400  # a tokenizer numbers its tokens by frequency, and those under about this say little
_AXES, _AXES_SAMPLE = 4, 4096  # directions that all embeddings share are removed


class Guess(NamedTuple):
    intent: str | None
    scores: dict[str, float]


class Intents:
    def __init__(self, examples: Mapping[str, Sequence[str]], bundle: Bundle, tokenizer: Tokenizer) -> None:
        self._names, self._tokenizer = list(examples), tokenizer
        self._table = bundle.graph.weights["embedding.rows"], bundle.graph.weights["embedding.row_scales"]
        sample = self._rows(np.linspace(0, len(self._table[1]) - 1, _AXES_SAMPLE).astype(int))
        self._centre = sample.mean(axis=0)
        self._axes = np.random.default_rng(0).standard_normal((sample.shape[1], _AXES), np.float32)
        for _ in range(8):
            self._axes = np.linalg.qr((sample - self._centre).T @ ((sample - self._centre) @ self._axes))[0]

        sentences = [_plain(sentence) for some in examples.values() for sentence in some]
        seen_in = Counter(piece for sentence in sentences for piece in _pieces(sentence))
        self._rarity = {piece: math.log((len(sentences) + 1) / count) for piece, count in seen_in.items()}
        self._unseen = math.log(len(sentences) + 1)
        self._holders: dict[str, tuple[list[int], list[float]]] = {piece: ([], []) for piece in seen_in}
        for index, sentence in enumerate(sentences):
            for piece, weight in self._spelling(sentence).items():
                self._holders[piece][0].append(index)
                self._holders[piece][1].append(weight)
        self._meanings = np.array(list(map(self._meaning, sentences)))
        labels = np.eye(len(examples)).repeat([len(some) for some in examples.values()], axis=0)
        kernel = np.array(list(map(self._similarities, sentences)))
        self._weights = np.linalg.solve(kernel + _RIDGE * np.eye(len(kernel)), labels)

    def guess(self, text: str, least_score: float) -> Guess:
        scores = self._similarities(_plain(text)) @ self._weights
        intent = self._names[scores.argmax()] if scores.max() >= least_score else None
        return Guess(intent, dict(zip(self._names, scores.tolist(), strict=True)))

    def _similarities(self, sentence: str) -> Array:
        found: Array = _BY_MEANING * (self._meanings @ self._meaning(sentence))
        for piece, weight in self._spelling(sentence).items():
            holders, weights = self._holders.get(piece, ((), ()))
            for holder, theirs in zip(holders, weights, strict=True):
                found[holder] += (1 - _BY_MEANING) * weight * theirs
        return found

    def _spelling(self, sentence: str) -> dict[str, float]:
        weights = {piece: self._rarity.get(piece, self._unseen) for piece in _pieces(sentence)}
        length = math.hypot(*weights.values())
        return {piece: weight / length for piece, weight in weights.items()}

    def _meaning(self, sentence: str) -> Array:
        tokens = np.array(self._tokenizer.encode_plain(f" {sentence}"), int)
        rows = self._rows(tokens) - self._centre
        rows -= rows @ self._axes @ self._axes.T
        return _unit((tokens / (tokens + _COMMON_TOKENS)) @ _unit(rows))

    def _rows(self, tokens: Array) -> Array:
        return unpack_table(self._table[0][tokens], self._table[1][tokens])


def _plain(text: str) -> str:
    """One number is as good as another."""
    half = MAX_CHARACTERS // 2
    text = text if len(text) <= MAX_CHARACTERS else f"{text[:half]} {text[-half:]}"
    return re.sub(r"\d+", "0", " ".join(text.casefold().split()))


def _pieces(sentence: str) -> list[str]:
    words = [f" {word} " for word in re.findall(r"\w+|[^\w\s]", sentence)]
    return list(dict.fromkeys([*words, *(word[at : at + 4] for word in words for at in range(len(word) - 3))]))


def _unit(vectors: Array) -> Array:
    unit: Array = vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-12)
    return unit
