"""The weights file, which someone may cut or overwrite while it is open, as `cp` does.

Touching a memory map past a file's new end kills the process with SIGBUS, and an overwritten one changes under its
reader. So the map only gives each large tensor its shape and its place. `in_memory` and `read_rows` get the values,
by reads that fail cleanly.
"""

import mmap
import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from dsa_edge.description.tensors import Array, TensorSpecs, round_up
from dsa_edge.errors import DsaEdgeError

WEIGHTS_FILE = "weights.bin"
ALIGNMENT = 256  # of each tensor in the weights file and on the GPU


class WeightsChangedError(DsaEdgeError):
    """The file no longer holds the bytes that were verified."""


class MappedFile(mmap.mmap):
    """A read-only map that keeps its file open, so that an array which lies in it can be read from there instead."""

    def __new__(cls, path: Path) -> "MappedFile":
        with path.open("rb") as file:
            return super().__new__(cls, file.fileno(), 0, access=mmap.ACCESS_READ)

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self._stamp = self._current_stamp()
        self._address = np.frombuffer(self, np.uint8).ctypes.data
        self.copies = weakref.WeakValueDictionary[tuple[int, int], Array]()  # that are still in use, by their spans

    def span(self, array: Array) -> tuple[int, int]:
        """Returns where a contiguous array lies in the file, and its size."""
        return array.ctypes.data - self._address, array.nbytes

    def release(self, evict: bool, last: Array | None = None) -> None:
        """Unmaps the pages. With `evict`, the file up to the array `last`, or all of it, leaves the page cache too."""
        self.madvise(mmap.MADV_DONTNEED)
        if evict and (last is None or _file_of(last) is self):
            end = len(self) if last is None else sum(self.span(last))
            os.posix_fadvise(self.descriptor, 0, end, os.POSIX_FADV_DONTNEED)

    def read_span(self, offset: int, size: int) -> Array:
        data = np.empty(size, np.uint8)
        done = 0
        while done < size and (count := os.preadv(self.descriptor, [data[done:].data], offset + done)):
            done += count
        if done < size or self._current_stamp() != self._stamp:  # a write sets the time before it changes a byte
            raise WeightsChangedError(f"{self.path} was cut or overwritten after it was verified. Start again.")
        data.flags.writeable = False
        return data

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns


def in_memory(array: Array) -> Array:
    """Returns a contiguous array's values, where no change to a file can reach them.

    Callers that keep the same tensor share one copy, as the embedding and a tied head do.
    """
    if (file := _file_of(array)) is None:
        return array
    span = file.span(array)
    if (data := file.copies.get(span)) is None:
        data = file.copies[span] = file.read_span(*span)
    return data.view(array.dtype).reshape(array.shape)


def read_rows(table: Array, indices: Array) -> Array:
    """Returns `table[indices]`, without a second copy of a table that the back end already has."""
    if (file := _file_of(table)) is None or file.span(table) in file.copies:
        rows: Array = in_memory(table)[indices]
        return rows
    rows = np.empty((len(indices), *table.shape[1:]), table.dtype)
    start, _ = file.span(table)
    size = table[0].nbytes
    for row, index in zip(rows, map(range(len(table)).__getitem__, indices.tolist()), strict=True):
        row.reshape(-1)[:] = file.read_span(start + index * size, size).view(table.dtype)
    return rows


def declare_weights(specs: TensorSpecs) -> list[TensorProto]:
    """Declares each tensor to ONNX, at its place in the weights file."""
    declared = []
    offset = 0
    for name, spec in specs.items():
        tensor = TensorProto(
            name=name, data_type=onnx_type(spec.dtype), dims=spec.shape, data_location=TensorProto.EXTERNAL
        )
        for key, value in {"location": WEIGHTS_FILE, "offset": offset, "length": spec.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
        declared.append(tensor)
        offset += round_up(spec.nbytes, ALIGNMENT)
    return declared


def offset_of(tensor: TensorProto) -> int:
    return next(int(entry.value) for entry in tensor.external_data if entry.key == "offset")


def onnx_type(dtype: str) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _file_of(array: Array) -> MappedFile | None:
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if not isinstance(owner, MappedFile):
        return None
    if not array.flags.c_contiguous:
        raise ValueError("Read a stored tensor before transposing or striding it.")
    return owner
