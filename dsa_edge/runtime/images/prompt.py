"""A prompt that has images. Which tokens it has is settled as its frames are encoded, one in each turn."""

from collections.abc import Generator, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from dsa_edge.backends.backend import Backend
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import Array
from dsa_edge.description.vision import Vision
from dsa_edge.ops.step import PromptRows
from dsa_edge.runtime.images import selection
from dsa_edge.runtime.images.framing import TILE_MARKS, Picture, layout
from dsa_edge.runtime.recent import Recent
from dsa_edge.runtime.tokenizer import Tokenizer

ENCODED_BYTES = 48 << 20
LATEST_BYTES = 32 << 20
SQUARE = 8  # pixels along the side of the squares in which a change is measured


class _Encoded(NamedTuple):
    frame: Array
    key: bytes
    tolerance: float  # that its own request gave


class Encodings:
    """Caches the encoder's results. It belongs to the engine's thread."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._by_key = Recent[Array](ENCODED_BYTES, lambda held: held.nbytes)
        self._latest = Recent[_Encoded](LATEST_BYTES, lambda held: held.frame.nbytes)

    def encode(self, frame: Array, key: bytes, place: tuple[int, int], tolerance: float) -> tuple[Array, bytes, bool]:
        """Returns a frame's embeddings, the key of the pixels that they are of, and whether the encoder ran.

        `place` is that of the image in its prompt and of the frame in its image. A frame is compared with the last one
        that was encoded for that place, not the last one that was given, so a slow change cannot creep past. The
        lower of the two requests' tolerances holds, or a client could give 255 and be told of another's picture.
        """
        if tolerance:
            given = _Encoded(frame, key, tolerance)
            latest = self._latest.get(place) if self._by_key.get(key) is None else None
            frame, key, _ = self._latest.put(place, latest if latest and _alike(latest, given) else given)
        if (known := self._by_key.get(key)) is not None:
            return known, key, False
        return self._by_key.put(key, self._backend.encode(frame)), key, True


def _alike(before: _Encoded, after: _Encoded) -> bool:
    if before.frame.shape != after.frame.shape:
        return False
    return largest_change(before.frame, after.frame) <= min(before.tolerance, after.tolerance)


def largest_change(before: Array, after: Array) -> float:
    """Measures the mean absolute difference in the small square where that is largest, in levels of 255."""
    differences = np.maximum(before, after) - np.minimum(before, after)
    by_rows = np.add.reduceat(differences.reshape(len(before), -1), np.arange(0, len(before), SQUARE), dtype=np.uint16)
    sums = np.add.reduceat(by_rows, np.arange(0, by_rows.shape[1], 3 * SQUARE), axis=1, dtype=np.uint16)
    return float(sums.max()) / (3 * SQUARE**2)


def most_tokens(vision: Vision, tokenizer: Tokenizer, frames: int, each: int, columns: int, rate: float) -> int:
    """Counts the most tokens that an image can take, with the marks around its frames."""
    tiles, of_last = selection.kept_counts(frames, each, rate)
    every = range(frames - 1)
    around = len(layout(vision, tokenizer, columns, every)) - frames
    return around - TILE_MARKS * (len(every) - tiles) + tiles * each + of_last


_Frame: TypeAlias = tuple[selection.View, bytes]  # with the key of its pixels


@dataclass
class SettledPrompt:
    tokens: list[int] = field(default_factory=list)
    keys: list[Hashable] = field(default_factory=list)  # for the cache: a token, or the pixels behind an image's
    embeddings: dict[int, Array] = field(default_factory=dict)
    rope: list[tuple[int, int, int]] = field(default_factory=list)
    next_rope: int = 0
    bidirectional: list[range] = field(default_factory=list)

    @property
    def rows(self) -> PromptRows:
        return PromptRows(self.embeddings, self.rope, self.bidirectional)

    def add_token(self, token: int) -> None:
        self._add(token, token, (self.next_rope, 0, 0))
        self.next_rope += 1

    def add_frame(self, token: int, frame: _Frame, groups: Sequence[tuple[int, ...]], has_axes: bool) -> None:
        """Adds one token for each group, at the RoPE position that the group's first would have if all were kept."""
        (_, embeddings), key = frame
        rows, columns, width = embeddings.shape
        in_order = embeddings.reshape(-1, width)
        for group in groups:
            self.embeddings[len(self.tokens)] = selection.merged(in_order, group)
            row, column = divmod(group[0], columns)
            rope = (self.next_rope, row, column) if has_axes else (self.next_rope + group[0], 0, 0)
            self._add(token, (key, group), rope)
        self.next_rope += max(rows, columns) if has_axes else rows * columns

    def make_bidirectional(self, count: int) -> None:
        """Lets the last rows see each other. The first then depends on them all, so its key holds them all."""
        rows = range(len(self.tokens) - count, len(self.tokens))
        self.bidirectional.append(rows)
        self.keys[rows.start] = tuple(self.keys[rows.start :])

    def _add(self, token: int, key: Hashable, rope: tuple[int, int, int]) -> None:
        self.tokens.append(token)
        self.keys.append(key)
        self.rope.append(rope)


class ImagePrompt:
    def __init__(
        self,
        architecture: Architecture,
        tokenizer: Tokenizer,
        tokens: Sequence[int],
        pictures: Sequence[Picture],
        question: Array,
        rate: float,
        tolerance: float,
    ) -> None:
        """`tokens` have one for each picture. `question` is the embeddings of the text that is asked of them."""
        assert architecture.vision
        self._vision = architecture.vision
        self._has_axes = architecture.rope_axes
        self._is_bidirectional = bool(architecture.bidirectional_rows)
        self._tokenizer = tokenizer
        self._template = tokens
        self._pictures = pictures
        self._question = question
        self._tolerance = tolerance
        self.rate = rate
        self._work: Iterator[None] | None = None
        self.settled: SettledPrompt | None = None
        self.encoded_frames = 0

    @cached_property
    def longest(self) -> list[int]:
        """Stands in for the tokens until they are settled. Those are as many, or have a few line breaks less."""
        lengths = map(self._most_tokens, self._pictures)
        tokens = []
        for token in self._template:
            tokens += [token] * (next(lengths) if token == self._vision.token else 1)
        return tokens

    def advance(self, encodings: Encodings) -> None:
        """Encodes one frame that is new, or finishes."""
        self._work = self._work or self._settle(encodings)
        next(self._work, None)

    def _counts(self, picture: Picture) -> tuple[int, int, int]:
        """Counts the tokens in a frame, the tiles that are kept, and the tokens that are kept of the last frame."""
        each = picture.frame_tokens
        return each, *selection.kept_counts(len(picture.frames), each, self.rate)

    def _most_tokens(self, picture: Picture) -> int:
        each, _, _ = self._counts(picture)
        return most_tokens(self._vision, self._tokenizer, len(picture.frames), each, picture.columns, self.rate)

    def _settle(self, encodings: Encodings) -> Iterator[None]:
        prompt = SettledPrompt()
        pictures = enumerate(self._pictures)
        for token in self._template:
            if token == self._vision.token:
                yield from self._add_picture(prompt, encodings, *next(pictures))
            else:
                prompt.add_token(token)
        self.settled = prompt
        self._pictures = ()

    def _add_picture(
        self, prompt: SettledPrompt, encodings: Encodings, number: int, picture: Picture
    ) -> Iterator[None]:
        def encoded(index: int) -> Generator[None, None, _Frame]:
            pixels, key = picture.frames[index].result()
            side = self._vision.token_side
            embeddings, key, ran = encodings.encode(pixels, key, (number, index), self._tolerance)
            if ran:
                self.encoded_frames += 1
                yield
            return selection.View(pixels, embeddings.reshape(len(pixels) // side, pixels.shape[1] // side, -1)), key

        each, count, of_last = self._counts(picture)
        every = len(picture.frames) - 1
        frames = dict[int, _Frame]()
        tiles = list(range(count))
        whole: list[tuple[int, ...]] = [(token,) for token in range(each)]
        groups = whole
        if count < every or of_last < each:
            frames[every] = overview, _ = yield from encoded(every)
            view = overview._replace(embeddings=overview.embeddings[..., : self._question.shape[1]])
            if 0 < count < every:
                tiles = selection.choose_tiles(view, self._question, every // picture.columns, picture.columns, count)
            if of_last < each:
                groups = selection.group_tokens(view, selection.choose_tokens(view, self._question, of_last))
        for index in (*sorted(tiles, key=lambda tile: tile % picture.columns), every):
            frames[index] = frames.get(index) or (yield from encoded(index))
        waiting = tiles[::-1]
        for token in layout(self._vision, self._tokenizer, picture.columns, tiles):
            if token != self._vision.token:
                prompt.add_token(token)
            elif waiting:
                prompt.add_frame(token, frames[waiting.pop()], whole, self._has_axes)
            else:
                prompt.add_frame(token, frames[every], groups, self._has_axes)
                if self._is_bidirectional:
                    prompt.make_bidirectional(len(groups))
