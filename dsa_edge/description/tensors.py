"""Named arrays, and their types and shapes without their values."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Tensors: TypeAlias = dict[str, Array]
Value = TypeVar("Value")

# Codes and their scales, an INT8 table and its scales, an INT8 matrix, RMSNorm's weights, or the router's.
# A host's tensor stays in the file, from which a step reads the few rows that it needs.
Role: TypeAlias = Literal["codes", "scales", "table", "table_scales", "levels", "norm", "router", "host", "other"]


class TensorSpec(NamedTuple):
    """A tensor's type, shape and role. Packed bytes are int32, which every TensorRT accepts as a plugin's input."""

    dtype: str  # NumPy's name for it
    shape: tuple[Any, ...]  # in a graph, a size that varies is a name
    role: Role = "other"

    @property
    def nbytes(self) -> int:
        return int(math.prod(self.shape) * np.dtype(self.dtype).itemsize)


TensorSpecs: TypeAlias = dict[str, TensorSpec]


def floats(*shape: Any, role: Role = "other") -> TensorSpec:
    return TensorSpec("float32", shape, role)


def ints(*shape: Any, role: Role = "other") -> TensorSpec:
    return TensorSpec("int32", shape, role)


def total_bytes(specs: TensorSpecs, *roles: Role) -> int:
    """Sums the sizes of the tensors with any of these roles, or of all if no role is given."""
    return sum(spec.nbytes for spec in specs.values() if not roles or spec.role in roles)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def prefixed(prefix: str, tensors: Mapping[str, Value]) -> dict[str, Value]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}
