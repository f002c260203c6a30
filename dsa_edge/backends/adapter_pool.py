"""The adapters that a back end holds. They are loaded on demand, and the least recently used gives way."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from dsa_edge.backends.memory import megabytes
from dsa_edge.description.tensors import Array
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.adapter import Adapter

USUAL_PLACES = 2
MAX_PLACES = 64


class AdapterError(DsaEdgeError):
    """An adapter cannot be loaded. The back end is as sound as before."""

    def __init__(self, adapter: Adapter, cause: DsaEdgeError) -> None:
        super().__init__(f"The adapter {adapter.name} cannot be loaded. {cause}")
        self.adapter = adapter


@dataclass(frozen=True)
class PoolShape:
    """What a pool has room for."""

    names: frozenset[str] = frozenset()  # of as many adapters as it has places
    tiles: int = 0  # in each place
    ranks: dict[str, int] = field(default_factory=dict)  # the highest for each node that an adapter changes

    def with_room_for(self, adapters: Collection[Adapter], most_places: int) -> "PoolShape":
        names = set(self.names)
        ranks = dict(self.ranks)
        for adapter in adapters:
            if len(names) < most_places:
                names.add(adapter.name)
            ranks |= {name: max(part.rank, ranks.get(name, 0)) for name, part in adapter.parts.items()}
        return PoolShape(frozenset(names), max([self.tiles, *(adapter.tiles for adapter in adapters)]), ranks)


def choose_places(asked: int | None, parallel: int) -> int:
    if asked is not None and not 1 <= asked <= MAX_PLACES:
        raise DsaEdgeError(f"--adapter-pool {asked} is out of range. Choose from 1 to {MAX_PLACES}.")
    return asked or max(USUAL_PLACES, parallel)


class AdapterPool(ABC):
    """A pool takes no memory until it meets an adapter, and grows only for one that it has no room for."""

    def __init__(self, reserve: int) -> None:
        self.most_places = USUAL_PLACES
        self.shape = PoolShape()
        self.loads = 0
        self.reserve = reserve
        self._held: dict[str, int] = {}  # each adapter's place by its digest, from the least recently used

    def make_room(self, adapters: Collection[Adapter]) -> None:
        """Grows the pool, if it must, so that it can take any of these adapters."""
        shape = self.shape.with_room_for(adapters, self.most_places)
        if shape != self.shape:
            self._grow(shape)

    def hold(self, adapters: Collection[Adapter]) -> None:
        """Has all these adapters in the pool at once."""
        wanted = {adapter.digest: adapter for adapter in adapters}
        if len(wanted) > self.most_places:
            raise DsaEdgeError(f"A step has {len(wanted)} adapters, and the pool holds {self.most_places}.")
        for digest in wanted.keys() & self._held.keys():
            self._held[digest] = self._held.pop(digest)
        while absent := next((adapter for digest, adapter in wanted.items() if digest not in self._held), None):
            try:
                self.make_room([absent])
                if len(wanted) > len(self.shape.names):  # two versions of one name
                    self._grow(replace(self.shape, names=self.shape.names | {absent.digest}))
                self._load(absent)
            except DsaEdgeError as error:
                raise AdapterError(absent, error) from error

    def place_of(self, adapter: Adapter) -> int:
        return self._held[adapter.digest]

    def _grow(self, shape: PoolShape) -> None:
        self._resize(shape)
        self.shape = shape
        self._held.clear()

    def _load(self, adapter: Adapter) -> None:
        tiles = adapter.read()
        free = set(range(len(self.shape.names))) - set(self._held.values())
        place = min(free) if free else self._held.pop(next(iter(self._held)))
        self._fill(place, adapter, tiles)
        self._held[adapter.digest] = place
        self.loads += 1

    def _check_fit(self, needed: int, free: int) -> None:
        if needed > free - self.reserve:
            raise DsaEdgeError(
                f"The pool of adapters needs {megabytes(needed)}, but {megabytes(free)} is free, of which "
                f"{megabytes(self.reserve)} is reserved. Lower --adapter-pool or --context, or free some memory."
            )

    @abstractmethod
    def _resize(self, shape: PoolShape) -> None:
        """Replaces the pool by an empty one. If it raises, the old one stays."""

    @abstractmethod
    def _fill(self, place: int, adapter: Adapter, tiles: Array) -> None: ...
