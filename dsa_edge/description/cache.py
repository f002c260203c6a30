"""The KV cache of an attention block, with its router's sketches."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias, cast, get_args

import numpy as np

from dsa_edge.description.state import FEW_ROWS, Entry, StateLayout
from dsa_edge.description.tensors import Tensors, TensorSpec, TensorSpecs, total_bytes
from dsa_edge.errors import DsaEdgeError

TILE = 8  # keys that the router takes or leaves together
FORCED_TILES = 3  # the first tile and the last two are read on top of the budget
PROMPT_TILE = 128  # rows of a long prompt that share one choice of tiles. Each such run begins at a multiple of it
VOTER_GAP = 8  # the last of every so many of those rows has a say in that choice
DENSE_PROMPT = 8192  # positions of a prompt that read every key in every mode
POOL = 4  # keys that the pooled router averages into one sketch
RANK = 16  # INT8 values in a sketch of the projected router
MARGIN = 1024  # positions that a sliding layer's cache holds beyond its window
WARP_HEADS = 8  # query heads that one warp of the attention kernels serves
SMALL_HEAD = 64  # up to this size, a warp has room for twice as many heads of a large tree
LARGE_HEAD = 128  # past this size, or past WARP_HEADS, a block of those kernels has room for fewer warps
WHOLE_HEAD = 256  # past this size, those kernels deal out the channels of a head's values
_MAX_GROUP = 16  # this and the next are the limits of attention.cuh
_LARGEST_HEAD = 512

CacheType: TypeAlias = Literal["float16", "int8"]
RouterType: TypeAlias = Literal["none", "projected", "pooled"]
CACHE_TYPES: dict[str, CacheType] = {"fp16": "float16", "int8": "int8"}  # by the names that users give


def cache_type(name: str) -> CacheType:
    dtype = CACHE_TYPES.get(name, name)
    if dtype not in get_args(CacheType):
        raise DsaEdgeError(f"There is no cache type {name!r}. Choose one of {', '.join(CACHE_TYPES)}.")
    return cast(CacheType, dtype)


def skipped_tiles(position: int, budget: int | None) -> int:
    """Returns the tiles that a router leaves unread for the row at `position`."""
    return max(position // TILE + 1 - budget // TILE - FORCED_TILES, 0) if budget else 0


@dataclass(frozen=True)
class CacheLayout(StateLayout):
    """A KV cache. With a window it is a ring. In INT8, each key and each value has an FP16 scale of its own."""

    heads: int  # of the queries that read it
    kv_heads: int
    head_size: int
    dtype: CacheType = "float16"
    window: int | None = None  # a row attends to this many keys, its own included; None is all of them
    router: RouterType = "projected"
    margin: int = MARGIN

    @classmethod
    def of(cls, attributes: Any) -> "CacheLayout":
        """Reads the layout from the attributes of a node."""
        sizes = attributes["heads"], attributes["kv_heads"], attributes["head_size"]
        dtype = get_args(CacheType)[attributes["cache_type"]]
        return cls(*sizes, dtype, attributes["window"] or None, get_args(RouterType)[attributes["router"]])

    def attributes(self) -> dict[str, int]:
        """Returns the layout as the attributes of a node."""
        return {
            "heads": self.heads,
            "kv_heads": self.kv_heads,
            "head_size": self.head_size,
            "cache_type": get_args(CacheType).index(self.dtype),
            "window": self.window or 0,
            "router": get_args(RouterType).index(self.router),
        }

    @property
    def group(self) -> int:
        """The query heads that share a KV head."""
        return self.heads // self.kv_heads

    @property
    def value_parts(self) -> int:
        """The warps that share the values of one KV head, in a step of few rows."""
        return 1 if self.head_size <= WHOLE_HEAD else 2

    @property
    def rows_per_read(self) -> int:
        """The rows of a tree that share one read of a slot's cache. They are as many as a block has warps for."""
        warps = 8 if self.head_size <= LARGE_HEAD else 4 // self.value_parts
        return min(warps * WARP_HEADS // self.group, FEW_ROWS)

    @property
    def own_heads(self) -> int:
        """The heads that one lane serves in a step of over 8 rows."""
        return 2 if self.head_size <= SMALL_HEAD else 1

    @property
    def rows_at_once(self) -> int:
        return max(self.own_heads * WARP_HEADS // self.group, 1)

    @property
    def takes_branches(self) -> bool:
        return True

    @property
    def sketch_span(self) -> int:
        """The keys that one sketch stands for."""
        return POOL if self.router == "pooled" else 1

    @property
    def sketch_width(self) -> int:
        """The INT8 values in one sketch."""
        return {"none": 0, "projected": RANK, "pooled": self.head_size}[self.router]

    def why_no_kernels(self) -> str | None:
        if self.group <= _MAX_GROUP and (self.head_size <= WHOLE_HEAD or self.head_size == _LARGEST_HEAD):
            return None
        return (
            f"The GPU kernels take up to {_MAX_GROUP} query heads per KV head, of size up to {WHOLE_HEAD} or of "
            f"{_LARGEST_HEAD}; this model has {self.group} of size {self.head_size}."
        )

    def capacity(self, context: Any) -> Any:
        if self.window is None:
            return context
        most = self.window + self.margin
        return f"{context}_up_to_{most}" if isinstance(context, str) else min(context, most)

    def tensors(self, slots: Any, context: Any) -> TensorSpecs:
        def spec(dtype: str, width: int) -> TensorSpec:
            return TensorSpec(dtype, (slots, self.kv_heads, self.capacity(context), width))

        vectors = spec("int32", self.head_size // 4) if self.dtype == "int8" else spec("float16", self.head_size)
        specs = {"keys": vectors, "values": vectors}
        if self.dtype == "int8":
            specs["cache_scales"] = spec("float16", 2)
        if self.router != "none":
            specs["sketches"] = spec("int32", self.sketch_width // self.sketch_span // 4)
        return specs

    def entries(self) -> dict[str, Entry]:
        entries = dict.fromkeys(("keys", "values"), Entry(self.kv_heads, self.head_size))
        if self.router != "none":
            entries["sketches"] = Entry(self.kv_heads, self.sketch_width, self.sketch_span)
        return entries

    def as_entries(self, stored: Tensors) -> Tensors:
        entries = {name: stored[name] for name in ("keys", "values")}
        if self.dtype == "int8":
            with np.errstate(invalid="ignore"):
                for index, name in enumerate(entries):
                    levels = stored[name].view(np.uint8).astype(np.float32) - 128
                    entries[name] = levels * stored["cache_scales"][..., index, None]
        if self.router != "none":
            count = stored["keys"].shape[1] // self.sketch_span
            whole = stored["sketches"].view(np.int8).reshape(self.kv_heads, -1)[:, : count * self.sketch_width]
            entries["sketches"] = whole.reshape(self.kv_heads, count, self.sketch_width)
        return {name: array.swapaxes(0, 1) for name, array in entries.items()}

    def bytes_read(self, position: int, budget: int | None) -> int:
        """Counts the keys and values that the row attends to and, once the router works, every sketch."""
        entry, sketch = self._position_bytes
        keys = min(position + 1, self.window or position + 1)
        skipped = skipped_tiles(position, budget)
        if not (sketch and skipped):
            return keys * entry
        return (keys - skipped * TILE) * entry + keys * sketch

    @cached_property
    def _position_bytes(self) -> tuple[int, int]:
        """The bytes of one position's keys and values, and those of its sketches."""
        specs = self.tensors(1, 1)
        sketch = specs.pop("sketches", None)
        return total_bytes(specs), sketch.nbytes if sketch else 0
