"""What a CUDA launcher works with: kernels by name, device addresses, and scratch memory."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

from dsa_edge.description.tensors import ceil_div, round_up
from dsa_edge.ops.mapping import ALIGNMENT

WARP = 32
_COPY_THREADS = 256
_MOST_COPY_BLOCKS = 16


class Kernel(NamedTuple):
    source: str  # a file in plugins/
    name: str
    defines: tuple[tuple[str, int], ...] = ()


class Buffer(NamedTuple):
    """Device memory. As a kernel's argument it is the pointer."""

    address: int
    shape: tuple[int, ...] = ()


NULL = Buffer(0)
Argument: TypeAlias = Buffer | int | float  # a pointer, an int32 or a float32
Arguments: TypeAlias = tuple[Argument, ...]


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int]
    threads: int
    arguments: Arguments
    shared_bytes: int = 0


class Launcher(Protocol):
    """Queues kernels on one stream."""

    @property
    def saturating_sms(self) -> int | None:
        """The SMs that keep its memory busy: all of a board's, or 2 of a starved card's. None if memory is no wall."""

    @property
    def sms(self) -> int: ...

    @property
    def max_shared_bytes(self) -> int:
        """The most shared memory that one block can have."""

    def launch(self, launch: Launch) -> None: ...


def copy_launch(source: int, target: int, heads: int, head_bytes: int, size: int) -> Launch:
    """Returns a launch that copies the first `size` bytes of each of some heads, from one address to another."""
    grid = min(ceil_div(size // 4, _COPY_THREADS), _MOST_COPY_BLOCKS), heads
    arguments = Buffer(source), Buffer(target), head_bytes // 4, size // 4
    return Launch(Kernel("copy_state.cu", "copy_state"), grid, _COPY_THREADS, arguments)


@dataclass
class Workspace:
    """Scratch memory for one operator. It arrives dirty, and nothing in it outlives the call.

    A launcher run against a workspace at address 0, with its launches dropped, measures its need.
    """

    address: int = 0
    used: int = 0

    def take(self, size: int) -> Buffer:
        buffer = Buffer(self.address + self.used)
        self.used += round_up(size, ALIGNMENT)
        return buffer
