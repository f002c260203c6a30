"""The layout of one layer's KV cache, and how much of it a row reads."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias, cast, get_args

from dsa_edge.description.tensors import TensorSpec, TensorSpecs, total_bytes
from dsa_edge.errors import DsaEdgeError

TILE = 8  # keys that the router takes or leaves together
FORCED_TILES = 3  # the first tile and the last two are read on top of the budget
POOL = 4  # keys that the pooled router averages into one sketch
RANK = 16  # INT8 values in a sketch of the projected router
MARGIN = 1024  # positions that a sliding layer's cache holds beyond its window
UP_TO = "_up_to_"  # in the name of a size of the graph, it comes before that size's limit

CacheType: TypeAlias = Literal["float16", "int8"]
RouterType: TypeAlias = Literal["none", "projected", "pooled"]
CACHE_TYPES: dict[str, CacheType] = {"fp16": "float16", "int8": "int8"}  # by the names that users give


def cache_type(name: str) -> CacheType:
    if (dtype := CACHE_TYPES.get(name, name)) not in get_args(CacheType):
        raise DsaEdgeError(f"There is no cache type {name!r}. Choose one of {', '.join(CACHE_TYPES)}.")
    return cast(CacheType, dtype)


def skipped_tiles(position: int, budget: int | None) -> int:
    """Of a layer that has a router, for the row at `position`."""
    return max(position // TILE + 1 - budget // TILE - FORCED_TILES, 0) if budget else 0


@dataclass(frozen=True)
class CacheLayout:
    """Each tensor is [slots, KV heads, capacity, width]. A slot holds one sequence.

    In an INT8 cache, each key and each value has an FP16 scale of its own. With a window the cache is a ring, in which
    position p lies at p % capacity.
    """

    kv_heads: int
    head_size: int
    dtype: CacheType = "float16"
    window: int | None = None  # a row attends to this many keys, its own included; None is all of them
    router: RouterType = "projected"
    margin: int = MARGIN

    def capacity(self, context: Any) -> Any:
        """The positions that a slot has room for. In a graph, `context` is a name, and the result is one too."""
        if self.window is None:
            return context
        most = self.window + self.margin
        return f"{context}{UP_TO}{most}" if isinstance(context, str) else min(context, most)

    @property
    def sketch_span(self) -> int:
        """The keys that one sketch stands for."""
        return POOL if self.router == "pooled" else 1

    @property
    def sketch_width(self) -> int:
        """The INT8 values in one sketch."""
        return {"none": 0, "projected": RANK, "pooled": self.head_size}[self.router]

    def tensors(self, slots: Any, capacity: Any) -> TensorSpecs:
        """`capacity` is that of a layer without a window."""

        def spec(dtype: str, width: int) -> TensorSpec:
            return TensorSpec(dtype, (slots, self.kv_heads, self.capacity(capacity), width))

        vectors = spec("int32", self.head_size // 4) if self.dtype == "int8" else spec("float16", self.head_size)
        specs = {"keys": vectors, "values": vectors}
        if self.dtype == "int8":
            specs["cache_scales"] = spec("float16", 2)
        if self.router != "none":
            specs["sketches"] = spec("int32", self.sketch_width // self.sketch_span // 4)
        return specs

    def bytes_read(self, position: int, budget: int | None) -> int:
        """The keys and values that the row at `position` attends to and, once the router works, every sketch."""
        (entry, sketch), keys = self._position_bytes, min(position + 1, self.window or position + 1)
        skipped = skipped_tiles(position, budget)
        if not (sketch and skipped):
            return keys * entry
        return (keys - skipped * TILE) * entry + keys * sketch

    @cached_property
    def _position_bytes(self) -> tuple[int, int]:
        """Of one position's keys and values, and of its sketches."""
        specs = self.tensors(1, 1)
        sketch = specs.pop("sketches", None)
        return total_bytes(specs), sketch.nbytes if sketch else 0
