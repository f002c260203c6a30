"""Cross-modal gating: which of an image's tokens or tiles a question gets. Nothing here is trained."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dsa_edge.description.tensors import Array

_RELEVANCE = 0.25  # its weight in a token's worth, beside 1 for novelty and for contrast


class View(NamedTuple):
    """An encoded frame."""

    pixels: Array
    embeddings: Array  # [rows, columns, hidden]


def kept_counts(frames: int, each: int, rate: float) -> tuple[int, int]:
    """Counts the tiles that are kept, and the kept tokens of the last frame. Tiles go first, and go whole."""
    return max(int(rate * frames + 0.49) - 1, 0), min(max(round(rate * frames * each), 1), each)


def choose_tokens(view: View, question: Array, count: int) -> list[int]:
    """Chooses the tokens of most worth. `question` is the embeddings of its text."""
    return _best(_worth(view, question), count)


def group_tokens(view: View, kept: Sequence[int]) -> list[tuple[int, ...]]:
    """Groups each kept token with the dropped ones that are most like it."""
    vectors = _directions(view)
    groups = [[index] for index in kept]
    dropped = np.setdiff1d(np.arange(len(vectors)), kept)
    for index, likeness in zip(dropped.tolist(), vectors[dropped] @ vectors[list(kept)].T, strict=True):
        groups[likeness.argmax()].append(index)
    return list(map(tuple, groups))


def merged(of_frame: Array, group: Sequence[int]) -> Array:
    """Averages the embeddings of a group of a frame's tokens, and gives the result their mean length."""
    if len(group) == 1:
        return np.asarray(of_frame[group[0]])
    embeddings = of_frame[list(group)]
    return np.asarray(_unit(embeddings.mean(axis=0, keepdims=True))[0] * np.linalg.norm(embeddings, axis=1).mean())


def choose_tiles(overview: View, question: Array, rows: int, columns: int, count: int) -> list[int]:
    """Chooses tiles by the worth of the overview's tokens on them, so one that is dropped is never encoded."""
    worth = _worth(overview, question)
    return _best(_overlaps(rows, len(worth)) @ worth @ _overlaps(columns, worth.shape[1]).T, count)


def _worth(view: View, question: Array) -> Array:
    """Scores tokens by likeness to a word of the question, contrast, and novelty.

    They are taken greedily, and a token's novelty is its distance from those taken before it.
    """
    grid = view.embeddings.shape[:2]
    vectors = _directions(view)
    prior = _contrast(view.pixels, grid)
    if len(question):
        relevance = (vectors @ _unit(question - question.mean(axis=0)).T).max(axis=1)
        prior *= np.exp(_RELEVANCE * (relevance - relevance.mean()) / (relevance.std() + 1e-9))
    distances = np.maximum(1 - vectors @ vectors.T, 1e-6)
    novelty = distances.mean(axis=1)
    worth = np.zeros(len(vectors))
    for _ in vectors:
        gains = np.where(worth > 0, 0, prior * novelty)
        best = gains.argmax()
        worth[best] = gains[best]
        novelty = np.minimum(novelty, distances[best])
    return worth.reshape(grid)


def _directions(view: View) -> Array:
    """Gives the direction of each token from the frame's mean, as [tokens, hidden]."""
    vectors = view.embeddings.reshape(-1, view.embeddings.shape[2])
    return _unit(vectors - vectors.mean(axis=0))


def _contrast(pixels: Array, grid: tuple[int, ...]) -> Array:
    """Measures each token's mean step between neighbouring pixels of green, plus one level."""
    green = pixels[..., 1].astype(np.int16).reshape(grid[0], -1, grid[1], pixels.shape[1] // grid[1])
    steps: Array = sum((np.abs(np.diff(green, axis=axis)).mean(axis=(1, 3)) for axis in (1, 3)), np.ones(grid))
    return steps.ravel()


def _overlaps(tiles: int, tokens: int) -> Array:
    """Gives the share of each tile that each token covers along one axis, as [tiles, tokens]."""
    starts = np.arange(tokens) * tiles / tokens - np.arange(tiles)[:, None]
    shares: Array = (starts + tiles / tokens).clip(0, 1) - starts.clip(0, 1)
    return shares


def _unit(vectors: Array) -> Array:
    units: Array = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return units


def _best(worth: Array, count: int) -> list[int]:
    return sorted(np.argsort(-worth.ravel(), kind="stable")[:count].tolist())
