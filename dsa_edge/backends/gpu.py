"""A GPU as the `cuda` back end sees it: memory, one stream, and captured graphs."""

import struct
from array import array
from collections.abc import Callable
from typing import Protocol

from dsa_edge.description.tensors import Array
from dsa_edge.ops.launching import Buffer, Kernel, Launch, Launcher

_FORMATS = {Buffer: "Q", int: "i4x", float: "f4x"}


class Gpu(Launcher, Protocol):
    name: str
    arch: str  # such as sm_87
    integrated: bool  # it shares the system's memory, as on a Jetson
    saturating_sms: int | None

    @property
    def stream(self) -> int: ...

    def free_bytes(self) -> int: ...

    def on_stream(self, stream: int) -> Launcher:
        """Returns the same GPU, launching on a stream that someone else owns."""

    def allocate(self, size: int) -> int:
        """Allocates device memory, not cleared, that lasts until `free` or `close`."""

    def free(self, address: int) -> None: ...

    def pinned(self, size: int) -> Array:
        """Allocates host bytes that a captured graph can copy and that kernels can address, until `close`."""

    def upload(self, address: int, array: Array) -> None:
        """Queues a copy of a contiguous array. A pinned one is read when the copy runs."""

    def download(self, array: Array, address: int) -> None:
        """Queues a copy into a contiguous array, which is complete after `synchronize`."""

    def load(self, kernel: Kernel) -> None:
        """Compiles and loads a kernel now, and not at its first launch."""

    def capture(self, queue: Callable[[], None]) -> Callable[[], None]:
        """Records what `queue` queues. Calling the result queues all of it again, as one launch."""

    def synchronize(self) -> None: ...

    def close(self) -> None: ...


class PackedArguments:
    """A launch's arguments as the array of pointers that cuLaunchKernel takes."""

    def __init__(self, launch: Launch) -> None:
        """Gives each argument 8 bytes. A prompt packs hundreds of launches, so this is on its critical path."""
        layout = "".join([_FORMATS[type(value)] for value in launch.arguments])
        values = [value.address if isinstance(value, Buffer) else value for value in launch.arguments]
        self._values = array("Q", struct.pack(layout, *values))
        first = self._values.buffer_info()[0]
        self._pointers = array("Q", range(first, first + 8 * len(values), 8))
        self.address = self._pointers.buffer_info()[0]
