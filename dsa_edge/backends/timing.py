"""Timing captured graphs on a GPU: the read ceiling, a whole step, and each kernel's part in it."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median

from dsa_edge.backends.gpu import Gpu
from dsa_edge.ops.launching import Buffer, Kernel, Launch

_TIMINGS = 7
_IN_A_ROW = 8
_PIECE = 16  # the bytes that one load reads
_MOST_PIECES = 1 << 28  # that the ceiling is taken over


def read_all_launch(sms: int, address: int, size: int, sink: int) -> Launch:
    return Launch(Kernel("read_all.cu", "read_all"), (2 * sms, 1), 512, (Buffer(address), size // _PIECE, Buffer(sink)))


def read_ceiling(gpu: Gpu, address: int, size: int, sink: int) -> float:
    """Returns bytes per second, over memory that the caller already holds. Four bytes at `sink` may be overwritten."""
    size = min(size // _PIECE, _MOST_PIECES) * _PIECE
    return size / busy_seconds(gpu, partial(gpu.launch, read_all_launch(gpu.sms, address, size, sink)))


def busy_seconds(gpu: Gpu, queue: Callable[[], None]) -> float:
    """Returns the GPU's own time for some work. It is queued many times over, so the GPU never waits for the host."""
    return _seconds(gpu, [queue] * _IN_A_ROW) / _IN_A_ROW


def seconds_by_label(gpu: Gpu, launches: Sequence[Launch], labels: Sequence[str]) -> dict[str, float]:
    """Times each launch as what it adds to the time of those before it, the gap between them included.

    So every kernel sees its real inputs, and no timer runs between two of them. A whole step goes
    ahead of each timing, to leave the caches as decode does.
    """

    def queue(count: int) -> None:
        for launch in launches[:count]:
            gpu.launch(launch)

    whole = gpu.capture(partial(queue, len(launches)))
    earlier = _seconds(gpu, [whole])
    seconds = defaultdict[str, float](float)
    for count, label in enumerate(labels, 1):
        through = _seconds(gpu, [whole, gpu.capture(partial(queue, count))])
        seconds[label] += through - earlier
        earlier = through
    return dict(seconds)


def _seconds(gpu: Gpu, queues: Sequence[Callable[[], None]]) -> float:
    def once() -> float:
        started = time.perf_counter()
        for queue in queues:
            queue()
        gpu.synchronize()
        return time.perf_counter() - started

    once()
    return median(once() for _ in range(_TIMINGS))
