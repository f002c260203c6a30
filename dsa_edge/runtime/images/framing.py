"""An image's frames and the tokens around them, exactly as the checkpoint's processor has them."""

import math
from collections.abc import Collection
from concurrent.futures import Future
from typing import NamedTuple, TypeAlias

from dsa_edge.description.tensors import Array, round_up
from dsa_edge.description.vision import FilledFrame, Tiles, Vision, WholeImage
from dsa_edge.runtime.options import Detail
from dsa_edge.runtime.tokenizer import Tokenizer

Size: TypeAlias = tuple[int, int]  # width and height

LOW_DETAIL_PIXELS = 512 * 512  # of a whole image
_LOW_DETAIL_TOKENS = 70  # of a filled frame: the fewest that Gemma was trained with
_LONGEST_SIDE = 4096  # SmolVLM's processor goes no higher


class Frame(NamedTuple):
    pixels: Array
    key: bytes  # of those pixels


class Picture(NamedTuple):
    """An image as the encoder takes it. The last frame shows all of it, and any others are its tiles, row by row.

    The tiles get ready column by column, and the last frame after them.
    """

    frames: list[Future[Frame]]
    frame_tokens: int
    columns: int  # of tiles
    nbytes: int

    @property
    def failed(self) -> bool:
        return self.frames[-1].done() and self.frames[-1].exception() is not None


class Framing(NamedTuple):
    steps: list[Size]  # the image is scaled to each in turn
    overview: Size | None = None  # with this, the last of those is cut into tiles of that size

    @property
    def columns(self) -> int:
        return self.steps[-1][0] // self.overview[0] if self.overview else 0

    def tokens(self, vision: Vision) -> tuple[int, int]:
        """Counts the frames, and the tokens in each."""
        if self.overview is None:
            return 1, math.prod(self.steps[-1]) // vision.token_side**2
        tile = math.prod(self.overview)
        return math.prod(self.steps[-1]) // tile + 1, tile // vision.token_side**2


def framing_of(vision: Vision, size: Size, detail: Detail) -> Framing:
    settings = vision.framing
    if isinstance(settings, FilledFrame):
        tokens = min(vision.most_tokens, _LOW_DETAIL_TOKENS) if detail == "low" else vision.most_tokens
        return Framing([_filling(size, vision.token_side, tokens)])
    if isinstance(settings, WholeImage):
        most = min(settings.most_pixels, LOW_DETAIL_PIXELS) if detail == "low" else settings.most_pixels
        return Framing([_in_whole_tokens(size, vision.token_side, min(settings.least_pixels, most), most)])
    return _tiled(size, Tiles(side=settings.side, longest=settings.side, split=False) if detail == "low" else settings)


def _tiled(size: Size, settings: Tiles) -> Framing:
    tile = settings.side, settings.side
    if settings.longest:
        size = _with_longer_side(size, settings.longest, 2)
        size = _with_longer_side(size, _LONGEST_SIDE, 1) if max(size) > _LONGEST_SIDE else size
    whole = _with_longer_side(size, round_up(max(size), settings.side), settings.side)
    return Framing([size, whole], tile) if settings.split and whole != tile else Framing([size, tile])


def _with_longer_side(size: Size, longer: int, multiple: int) -> Size:
    """Scales a size. Its shorter side is rounded down to a pixel, and then up to a multiple."""
    ratio = size[0] / size[1]
    shorter = round_up(max(int(longer / ratio if ratio >= 1 else longer * ratio), 1), multiple)
    return (longer, shorter) if ratio >= 1 else (shorter, longer)


def _filling(size: Size, side: int, tokens: int) -> Size:
    """Scales a size as Gemma's processor does. A thin image gets one line of tokens."""
    factor = math.sqrt(tokens * side**2 / math.prod(size))
    across, down = (math.floor(factor * length / side) for length in size)
    if not (across and down):
        longer = min(max(size) // min(size), tokens)
        across, down = (longer, 1) if size[0] >= size[1] else (1, longer)
    return across * side, down * side


def _in_whole_tokens(size: Size, side: int, least: int, most: int) -> Size:
    """Scales a size as Qwen's processor does. One so thin that it would be refused there is shortened."""
    counts = [round(length / side) for length in size]
    area = math.prod(size)
    if math.prod(counts) * side**2 > most:
        counts = [max(math.floor(length / math.sqrt(area / most) / side), 1) for length in size]
    elif math.prod(counts) * side**2 < least:
        counts = [math.ceil(length * math.sqrt(least / area) / side) for length in size]
    room = most // side**2
    shorter = min(*counts, math.isqrt(room))
    longer = min(max(counts), room // shorter)
    return (side * longer, side * shorter) if counts[0] >= counts[1] else (side * shorter, side * longer)


TILE_MARKS = 2  # the fewest tokens that come before a tile
_AROUND = "<fake_token_around_image>"


def layout(vision: Vision, tokenizer: Tokenizer, columns: int = 0, tiles: Collection[int] = ()) -> list[int]:
    """Lists the tokens that replace the template's one for an image. They have that token once for each frame."""
    if isinstance(vision.framing, FilledFrame):
        return [vision.framing.opening, vision.token, vision.framing.closing]
    if isinstance(vision.framing, WholeImage):
        return [vision.token]
    frame = tokenizer.spell([vision.token])
    rows: dict[int, str] = {}
    for tile in sorted(tiles):
        row, column = divmod(tile, columns)
        rows[row] = rows.get(row, "") + f"{_AROUND}<row_{row + 1}_col_{column + 1}>{frame}"
    before = "\n".join(rows.values()) + "\n\n" if rows else ""
    return tokenizer.encode_special(f"{before}{_AROUND}<global-img>{frame}{_AROUND}")
