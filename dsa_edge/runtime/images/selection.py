"""Cross-modal gating: which of an image's tokens or tiles a question gets. Nothing here is trained."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dsa_edge.description.tensors import Array


class Weights(NamedTuple):
    """Of the logarithms that add up to a token's worth."""

    relevance: float  # how like a word of the question it is
    novelty: float  # how unlike every token that was chosen before it
    contrast: float  # how much its pixels vary, which is what a closer look could resolve


WEIGHTS = Weights(0.25, 1, 1)


class View(NamedTuple):
    """An encoded frame."""

    pixels: Array
    embeddings: Array  # [rows, columns, hidden]


def kept_counts(frames: int, each: int, rate: float) -> tuple[int, int]:
    """The tiles, and the tokens of the frame that shows the whole image. Tiles go first, and go whole."""
    return max(int(rate * frames + 0.49) - 1, 0), min(max(round(rate * frames * each), 1), each)


def choose_tokens(view: View, question: Array, count: int) -> list[int]:
    """`question` is the embeddings of its tokens."""
    return _best(_worth(view, question), count)


def group_tokens(view: View, kept: Sequence[int]) -> list[tuple[int, ...]]:
    """Each token that is kept, followed by the dropped ones that are most like it."""
    vectors, groups = _directions(view), [[index] for index in kept]
    dropped = np.setdiff1d(np.arange(len(vectors)), kept)
    for index, likeness in zip(dropped.tolist(), vectors[dropped] @ vectors[list(kept)].T, strict=True):
        groups[likeness.argmax()].append(index)
    return list(map(tuple, groups))


def merged(embeddings: Array) -> Array:
    """Their mean, at their mean length. One alone stays as it is."""
    if len(embeddings) == 1:
        return np.asarray(embeddings[0])
    return np.asarray(_unit(embeddings.mean(axis=0, keepdims=True))[0] * np.linalg.norm(embeddings, axis=1).mean())


def choose_tiles(overview: View, question: Array, rows: int, columns: int, count: int) -> list[int]:
    """A tile is worth what the overview's tokens on it are, so one that is dropped is never encoded."""
    worth = _worth(overview, question)
    return _best(_overlaps(rows, len(worth)) @ worth @ _overlaps(columns, worth.shape[1]).T, count)


def _worth(view: View, question: Array) -> Array:
    """Tokens are taken greedily, and each is worth what it had when it was taken."""
    grid, vectors = view.embeddings.shape[:2], _directions(view)
    relevance = (
        (vectors @ _unit(question - question.mean(axis=0)).T).max(axis=1) if len(question) else 0 * vectors[:, 0]
    )
    prior = np.exp(WEIGHTS.relevance * (relevance - relevance.mean()) / (relevance.std() + 1e-9))
    prior *= _contrast(view.pixels, grid) ** WEIGHTS.contrast
    distances = np.maximum(1 - vectors @ vectors.T, 1e-6) ** WEIGHTS.novelty
    nearest, worth = distances.mean(axis=1), np.zeros(len(vectors))
    for _ in vectors:
        gains = np.where(worth > 0, 0, prior * nearest)
        best = gains.argmax()
        worth[best], nearest = gains[best], np.minimum(nearest, distances[best])
    return worth.reshape(grid)


def _directions(view: View) -> Array:
    """[tokens, hidden]: how each differs from the frame's mean."""
    vectors = view.embeddings.reshape(-1, view.embeddings.shape[2])
    return _unit(vectors - vectors.mean(axis=0))


def _contrast(pixels: Array, grid: tuple[int, ...]) -> Array:
    """For each token, the mean step between neighbouring pixels of green, plus one level."""
    green = pixels[..., 1].astype(np.int16).reshape(grid[0], -1, grid[1], pixels.shape[1] // grid[1])
    steps: Array = sum((np.abs(np.diff(green, axis=axis)).mean(axis=(1, 3)) for axis in (1, 3)), np.ones(grid))
    return steps.ravel()


def _overlaps(tiles: int, tokens: int) -> Array:
    """[tiles, tokens] along one axis: the share of each tile that each token covers."""
    starts = np.arange(tokens) * tiles / tokens - np.arange(tiles)[:, None]
    shares: Array = (starts + tiles / tokens).clip(0, 1) - starts.clip(0, 1)
    return shares


def _unit(vectors: Array) -> Array:
    units: Array = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return units


def _best(worth: Array, count: int) -> list[int]:
    return sorted(np.argsort(-worth.ravel(), kind="stable")[:count].tolist())
