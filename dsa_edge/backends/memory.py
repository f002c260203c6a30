"""Checking, before anything is allocated, that a model fits the memory that is really free."""

import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from dsa_edge.errors import DsaEdgeError

DEFAULT_RESERVE = 500 * 10**6  # left for the system and for other programs
MIN_CONTEXT = 2

_UNITS = {"": 10**6, "m": 10**6, "mb": 10**6, "mib": 1 << 20, "g": 10**9, "gb": 10**9, "gib": 1 << 30}
NVMAP_ADVICE = (
    "On a Jetson that shows as 'NvMapMemAllocInternalTagged: ... error 12', and usually means that the page cache "
    "holds the free memory: NvMap, the GPU's allocator, does not wait for Linux to give it up. "
    "Run `sync; echo 3 | sudo tee /proc/sys/vm/drop_caches` and start again. If it fails again, reboot."
)


class OutOfGpuMemoryError(DsaEdgeError):
    """The driver refused an allocation."""


@dataclass(frozen=True)
class Footprint:
    """Bytes that a back end holds at some context."""

    weights: int
    cache: int
    workspace: int

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.workspace

    def __str__(self) -> str:
        parts = (
            f"weights {megabytes(self.weights)}, cache {megabytes(self.cache)}, workspace {megabytes(self.workspace)}"
        )
        return f"{megabytes(self.total)} ({parts})"


class DoesNotFitError(DsaEdgeError):
    """A model needs more than `room`, the memory that is free, less the reserve."""

    def __init__(self, message: str, needed: Footprint, room: int) -> None:
        super().__init__(message)
        self.needed = needed
        self.room = room

    def __reduce__(self) -> tuple[type, tuple[str, Footprint, int]]:
        return type(self), (str(self), self.needed, self.room)


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB" if abs(size) >= 1e7 else f"{size / 1e6:.2f} MB"


def parse_size(text: str) -> int:
    """Reads bytes from 500, 500M or 1.5GB and the like. A bare number is in megabytes."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([a-z]*)", text.strip().lower())
    if not match or match[2] not in _UNITS:
        raise DsaEdgeError(f"{text!r} is not a size. Write one such as 500M or 1.5G.")
    return int(float(match[1]) * _UNITS[match[2]])


def available_host_bytes() -> int:
    """Returns the free memory, with the page cache that can be given up, and without swap."""
    return psutil.virtual_memory().available


def longest_context(footprint: Callable[[int], Footprint], limit: int, room: int) -> int | None:
    """Returns the longest context up to `limit` that takes no more than `room` bytes, if there is one."""
    contexts = range(MIN_CONTEXT, limit + 1)
    fitting = bisect_right(contexts, room, key=lambda context: footprint(context).total)
    return contexts[fitting - 1] if fitting else None


def check_fit(footprint: Callable[[int], Footprint], context: int, free: int, reserve: int) -> None:
    if reserve < 0:
        raise DsaEdgeError(f"The memory to reserve, {reserve}, is out of range. It must be 0 or more.")
    needed = footprint(context)
    if needed.total <= free - reserve:
        return
    fitting = longest_context(footprint, context, free - reserve)
    fix = f"--context {fitting} would fit; or free" if fitting else "No context would fit. Use a smaller model, free"
    raise DoesNotFitError(
        f"At a context of {context:,} this model needs {needed}, but {megabytes(free)} is free, of which "
        f"{megabytes(reserve)} is reserved. {fix} some memory, or lower --reserve-memory.",
        needed,
        free - reserve,
    )
