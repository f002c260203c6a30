"""The books of a slot: how far it is filled, and to which positions every block's state can go back."""

import sys
from collections.abc import Collection, Iterable
from typing import NamedTuple

from dsa_edge.description.state import StateLayout
from dsa_edge.ops.step import image_across


class Rings(NamedTuple):
    """The tightest limits among some states that are rings, in which a new position overwrites an old one."""

    capacity: int
    margin: int

    @classmethod
    def of(cls, states: Collection[StateLayout], context: int) -> "Rings":
        wrapping = [state for state in states if state.capacity(context) < context]
        capacity = min((state.capacity(context) for state in wrapping), default=context)
        return cls(capacity, min((state.margin for state in wrapping), default=sys.maxsize))

    def hold(self, position: int, reached: int) -> bool:
        """Whether they have all that a row at `position` needs, once every position under `reached` was written."""
        return reached <= self.capacity or reached - 1 - position <= self.margin


class Snapshot(NamedTuple):
    """A copy of the recurrent states. It can go back by their margin, as they could."""

    length: int  # the positions in it that still belong to the slot's sequence
    reached: int


class Ledger:
    """Keeps one slot's books. It touches no tensor.

    A KV cache can go back to any position, and a ring by its margin. A recurrent state has a margin of a few rows,
    and beyond that only its snapshots. None can go back into a bidirectional image, whose rows depend on later ones.
    """

    def __init__(self, states: Collection[StateLayout], context: int) -> None:
        recurrent = [state for state in states if state.snapshots]
        self.rings = Rings.of([state for state in states if not state.snapshots], context)
        self._recurrent = Rings.of(recurrent, context)
        self._room = min((state.snapshots for state in recurrent), default=0)
        self.clear()

    def clear(self) -> None:
        self.length = 0  # the positions that are committed
        self.tentative = 0  # the rows after them that the latest step wrote
        self.images = list[range]()  # the bidirectional ones among all those
        self._reached = 0  # one past the highest position that the rings have held since the slot was empty
        self._recurrent_reached = 0
        self._snapshots: dict[int, Snapshot] = {}  # by their place, counted from 1

    def resume_point(self, length: int) -> int:
        """Returns the longest start, up to `length`, that every state can give back."""
        length = min(length, self.length)
        if image := image_across(self.images, length):
            length = image.start
        if not self._recurrent.hold(length, self._recurrent_reached):
            length = max((min(length, self._snapshots[place].length) for place in self._usable(length)), default=0)
        return length if self.rings.hold(length, self._reached) else 0

    def go_back(self, length: int) -> int | None:
        """Cuts the slot to a resume point. Returns the place of the snapshot to restore, if one is needed."""
        if length == 0:
            self.clear()
            return None
        self._cut(length)
        if self._recurrent.hold(length, self._recurrent_reached):
            return None
        place = next(place for place, snapshot in self._snapshots.items() if snapshot.length == length)
        self._recurrent_reached = self._snapshots[place].reached
        return place

    def write(self, rows: int, images: Iterable[range] = ()) -> None:
        """Notes further rows that are about to be written, and any bidirectional images among them.

        Going back restores nothing that they overwrite.
        """
        self.images += images
        self.tentative += rows
        end = self.length + self.tentative
        if end > self._reached:
            self._reached = end
        if end > self._recurrent_reached:
            self._recurrent_reached = end

    def commit(self, rows: int) -> bool:
        """Keeps the first of the tentative rows, and forgets the others. Returns whether the states allow that."""
        length = self.length + rows
        if rows == self.tentative:
            self.length = length
            self.tentative = 0
            return True
        held = self.rings.hold(length, self._reached) and self._recurrent.hold(length, self._recurrent_reached)
        if not (held and 0 <= rows < self.tentative):
            return False
        self._cut(length)
        return True

    def take_snapshot(self) -> int | None:
        """Notes a snapshot after the rows written so far, and returns its place. None if no state needs one."""
        if not self._room:
            return None
        end = self.length + self.tentative
        free = (place for place in range(1, self._room + 1) if place not in self._snapshots)
        place = next(free, None) or self._least_missed(end)
        self._snapshots[place] = Snapshot(end, self._recurrent_reached)
        return place

    def copy_from(self, source: "Ledger", length: int) -> None:
        """Takes over another slot's first positions. A copy lacks what its source does."""
        self._reached = source._reached
        self._recurrent_reached = source._recurrent_reached
        self._snapshots = source._snapshots
        self.images = source.images
        self._cut(length)

    def _usable(self, length: int) -> list[int]:
        """Returns the places of the snapshots that can give a start of at most this length."""
        hold = self._recurrent.hold
        return [place for place, (own, reached) in self._snapshots.items() if hold(min(length, own), reached)]

    def _cut(self, length: int) -> None:
        self.length = length
        self.tentative = 0
        self.images = [image for image in self.images if image.start < length]
        kept = ((place, self._snapshots[place]) for place in self._usable(length))
        self._snapshots = {place: Snapshot(min(length, own), reached) for place, (own, reached) in kept}

    def _least_missed(self, end: int) -> int:
        """Returns the snapshot whose loss leaves the smallest gap for its age, so they thin out towards the start."""
        places = sorted(self._snapshots, key=self._snapshots.__getitem__)
        lengths = [0, *(self._snapshots[place].length for place in places), end]
        gaps = [(lengths[at + 2] - lengths[at]) / (end + 1 - lengths[at + 1]) for at in range(len(places))]
        return places[gaps.index(min(gaps))]
