"""What every kind of state has in common. A block's state is what it keeps of a sequence between steps."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from dsa_edge.description.tensors import Tensors, TensorSpecs

FEW_ROWS = 16  # up to this many, a step runs the kernels for decoding, and any state can forget all its rows
SNAPSHOTS = 8  # that each slot keeps of a recurrent state


class Entry(NamedTuple):
    """One entry of a state's tensor in the lowering, which keeps it as FP32 [entries, heads, width]."""

    heads: int
    width: int
    span: int = 1  # the positions that it stands for
    capacity: int | None = None  # of this tensor, if not the state's. With 1, it has only the latest entry


class StateLayout(ABC):
    """How a block's state is stored, how far it can go back, and how much of it a row reads.

    A state that has less capacity than the context is a ring, in which position p lies at p % capacity.
    """

    margin: int  # the positions by which a ring can go back

    @property
    def snapshots(self) -> int:
        """The copies that a slot keeps of a recurrent state, so that it can go back beyond the margin."""
        return 0

    @property
    def rows_per_read(self) -> int:
        """The rows of a tree that share one read of a slot's state."""
        return FEW_ROWS

    @property
    def rows_at_once(self) -> int:
        """The rows of a tree that take about as many instructions for the state as a lone row does."""
        return FEW_ROWS

    @property
    def takes_branches(self) -> bool:
        """Whether a tree may branch. For that a row must follow its own ancestors, and write only its own position."""
        return False

    @abstractmethod
    def capacity(self, context: Any) -> Any:
        """Returns the positions that a slot has room for. In a graph `context` is a name, and so may the result be."""

    @abstractmethod
    def tensors(self, slots: Any, context: Any) -> TensorSpecs:
        """Returns what the kernels keep. Each tensor is [slots, heads, capacity, width].

        A recurrent state has itself and then its snapshots in the place of the heads.
        """

    @abstractmethod
    def entries(self) -> dict[str, Entry]:
        """Returns what the lowering keeps, by the name of the tensor."""

    @abstractmethod
    def as_entries(self, stored: Tensors) -> Tensors:
        """Converts one slot of the kernels' tensors to the lowering's. What was never written may hold anything."""

    @abstractmethod
    def bytes_read(self, position: int, budget: int | None) -> int:
        """Returns the bytes that the kernels read for the row at `position`."""
