"""A LoRA adapter as a back end takes it, and the layout of its values.

For each projection that it changes, an adapter has `down` [rank, inputs] and `up` [outputs, rank] in FP16. Both are cut
into tiles of 8 ranks by 32 inputs or outputs. A fused projection has a run of ranks for each of the checkpoint's
matrices, so most of its `up` is zeros, and a tile of outputs keeps only the ranks that it uses.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dsa_edge.description.tensors import Array, ceil_div, round_up

RANKS = 8  # this and the next are the sides of a tile
WIDTH = 32
TILE_BYTES = 2 * RANKS * WIDTH
MAX_RANK = 768  # of one projection, whose rows low_rank.cu holds in shared memory
COUNT, EVEN, ODD = range(3)  # the columns of `ranges`

# The axes of a tile of `up`: four for its outputs, of which the last is their parity, and two for its ranks. In
# low_rank.cuh, the axes 0, 2 and 4 choose the lane, and the others one of its eight values.
_UP_AXES = 4, 2, 2, 2, 4, 2
_BY_LANE = 0, 2, 4, 1, 3, 5


class Factors(NamedTuple):
    """What an adapter adds to a projection's outputs: x @ down.T @ up.T."""

    down: Array
    up: Array


class Packed(NamedTuple):
    """The tiles of one projection's factors: those of `down`, and then those of `up`."""

    rank: int
    ranges: Array  # for each tile of outputs: its tiles of ranks, and the first for its even and for its odd outputs
    tiles: Array  # [tiles, 256]


class Target(NamedTuple):
    """The sizes of a projection that an adapter can change."""

    inputs: int
    outputs: int

    @property
    def output_tiles(self) -> int:
        return ceil_div(self.outputs, WIDTH)

    def down_tiles(self, rank: int) -> int:
        return rank // RANKS * self.inputs // WIDTH


class Part(NamedTuple):
    """Where one projection's factors lie among an adapter's tiles."""

    target: Target
    rank: int
    ranges: Array
    start: int

    @property
    def up_starts(self) -> Array:
        """The first tile for each tile of outputs, and last the end of them all."""
        starts: Array = self.start + self.target.down_tiles(self.rank) + np.append(0, self.ranges[:, COUNT].cumsum())
        return starts

    def is_sound(self) -> bool:
        """Whether its ranges lie within its rank. The kernels trust them."""
        if self.rank % RANKS or not 0 < self.rank <= MAX_RANK or self.ranges.shape != (self.target.output_tiles, 3):
            return False
        ends = self.ranges[:, COUNT:EVEN].astype(np.int64) + self.ranges[:, EVEN:]
        return bool(self.ranges.min() >= 0 and ends.max() <= self.rank // RANKS)

    def unpack(self, tiles: Array) -> Factors:
        inputs, outputs = self.target
        starts = self.up_starts
        down = tiles[self.start : starts[0]].reshape(-1, inputs // WIDTH, RANKS, WIDTH).swapaxes(1, 2)
        by_lane = tiles[starts[0] : starts[-1]].reshape(-1, *(_UP_AXES[axis] for axis in _BY_LANE))
        kept = by_lane.transpose(0, *np.argsort(_BY_LANE) + 1).reshape(-1, WIDTH, RANKS)
        up = np.zeros((len(self.ranges), WIDTH, self.rank // RANKS, RANKS), tiles.dtype)
        for outputs_of_parity, output_tiles, rank_tiles in _kept(self.ranges):
            up[output_tiles, outputs_of_parity, rank_tiles] = kept[:, outputs_of_parity]
        return Factors(down.reshape(self.rank, inputs), up.reshape(-1, self.rank)[:outputs])


@dataclass(frozen=True, eq=False)
class Adapter:
    """An adapter whose values are read when they are wanted. Those with one digest are the same."""

    name: str
    digest: str
    parts: Mapping[str, Part]  # by the name of a projection's node
    read: Callable[[], Array]  # gives all its tiles

    @cached_property
    def tiles(self) -> int:
        return max(int(part.up_starts[-1]) for part in self.parts.values())

    @property
    def nbytes(self) -> int:
        return self.tiles * TILE_BYTES


def pack(factors: Factors) -> Packed:
    """Cuts FP16 factors, whose rank is a multiple of RANKS, into tiles."""
    rank, inputs = factors.down.shape
    down = factors.down.reshape(-1, RANKS, inputs // WIDTH, WIDTH).swapaxes(1, 2)
    spare = round_up(len(factors.up), WIDTH) - len(factors.up)
    up = np.pad(factors.up, [(0, spare), (0, 0)]).reshape(-1, WIDTH, rank // RANKS, RANKS)
    used = np.stack([up[:, parity::2].any(axis=(1, 3)) for parity in (0, 1)], axis=1)
    firsts = used.argmax(axis=2)
    ends = np.where(used.any(axis=2), rank // RANKS - used[..., ::-1].argmax(axis=2), 0)
    counts = (ends - firsts).max(axis=1, keepdims=True)
    ranges = np.hstack([counts, np.minimum(firsts, rank // RANKS - counts)]).astype(np.int32)
    kept = np.empty((counts.sum(), WIDTH, RANKS), np.float16)
    for outputs_of_parity, output_tiles, rank_tiles in _kept(ranges):
        kept[:, outputs_of_parity] = up[output_tiles, outputs_of_parity, rank_tiles]
    by_lane = kept.reshape(-1, *_UP_AXES).transpose(0, *np.add(_BY_LANE, 1))
    return Packed(rank, ranges, np.concatenate([some.reshape(-1, RANKS * WIDTH) for some in (down, by_lane)]))


def lay_out(targets: Mapping[str, Target], ranks: Mapping[str, int], ranges: Array) -> dict[str, Part]:
    """Returns an adapter's parts, whose ranges and tiles follow one another in the order of `ranks`."""
    parts = {}
    start = 0
    for name, rank in ranks.items():
        own, ranges = np.split(ranges, [targets[name].output_tiles])
        parts[name] = Part(targets[name], rank, own, start)
        start = int(parts[name].up_starts[-1])
    return parts


def _kept(ranges: Array) -> Iterator[tuple[slice, Array, Array]]:
    """Yields the even and then the odd outputs, with each kept tile's place among the outputs and among the ranks."""
    counts = ranges[:, COUNT]
    output_tiles = np.repeat(np.arange(len(ranges)), counts)
    steps = np.arange(counts.sum()) - (counts.cumsum() - counts)[output_tiles]
    for parity, column in enumerate((EVEN, ODD)):
        yield slice(parity, None, 2), output_tiles, ranges[output_tiles, column] + steps
