"""model.onnx and the file of weights beside it."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from dsa_edge.bundle.layout import Array, Tensors, round_up

GRAPH_FILE = "model.onnx"
WEIGHTS_FILE = "weights.bin"
ALIGNMENT = 256  # of each tensor in the weights file and on the GPU


@dataclass(frozen=True)
class Graph:
    """An ONNX model whose initializers are all external, and their values."""

    model: onnx.ModelProto
    weights: Tensors

    def save(self, folder: Path) -> None:
        with (folder / WEIGHTS_FILE).open("wb") as file:
            for tensor in self.model.graph.initializer:
                file.seek(_offset(tensor))
                file.write(np.ascontiguousarray(self.weights[tensor.name]).data)
        (folder / GRAPH_FILE).write_bytes(self.model.SerializeToString())

    @classmethod
    def load(cls, folder: Path) -> "Graph":
        """Map the weights into memory; nothing is read until it is used."""
        model = onnx.load(folder / GRAPH_FILE, load_external_data=False)
        data = np.memmap(folder / WEIGHTS_FILE, mode="r")
        weights = {
            tensor.name: np.frombuffer(
                data, helper.tensor_dtype_to_np_dtype(tensor.data_type), math.prod(tensor.dims), _offset(tensor)
            ).reshape(tuple(tensor.dims))
            for tensor in model.graph.initializer
        }
        return cls(model, weights)


def external_initializers(weights: Tensors) -> list[TensorProto]:
    """Declare each array at its place in the weights file."""
    declared, offset = [], 0
    for name, array in weights.items():
        tensor = TensorProto(
            name=name, data_type=element_type(array), dims=array.shape, data_location=TensorProto.EXTERNAL
        )
        for key, value in {"location": WEIGHTS_FILE, "offset": offset, "length": array.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
        declared.append(tensor)
        offset += round_up(array.nbytes, ALIGNMENT)
    return declared


def element_type(array: Array) -> int:
    return int(helper.np_dtype_to_tensor_dtype(array.dtype))


def _offset(tensor: TensorProto) -> int:
    return next(int(entry.value) for entry in tensor.external_data if entry.key == "offset")
