"""A model that is ready to run: its graphs and its weights. A bundle stores them as model.onnx and weights.bin."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import Array, Tensors, TensorSpecs
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.builder import CAPACITY, Subgraph, build_decoder, build_drafter, build_encoder
from dsa_edge.ops.mapping import WEIGHTS_FILE, MappedFile, declare_weights, in_memory, offset_of, onnx_type
from dsa_edge.ops.operator import DOMAIN, OPSET

GRAPH_FILE = "model.onnx"
_PIECE_BYTES = 2 << 20
_IR_VERSION = 8  # no stock operator is used, so this and the next suit the oldest parser
_ONNX_OPSET = 17


@dataclass(frozen=True)
class Graph:
    """A model's description with its weights. The nodes follow from the description alone, as a memory plan does.

    Of a loaded graph, the vectors are in memory and the larger tensors lie in the file. Code that must outlive a
    change to that file takes their values through `pieces`, or through `mapping.in_memory`.
    """

    architecture: Architecture
    weights: Tensors
    mapping: MappedFile | None = None  # where the weights lie, if they came from a file

    @cached_property
    def decoder(self) -> Subgraph:
        return build_decoder(self.architecture)

    @cached_property
    def drafter(self) -> Subgraph:
        return build_drafter(self.architecture, self.decoder)

    @cached_property
    def encoder(self) -> Subgraph:
        return build_encoder(self.architecture)

    def capacities(self, context: int) -> dict[str, int]:
        """Returns the states' symbolic sizes at a context."""
        states = (self.decoder.states | self.drafter.states).values()
        sizes = {state.capacity(CAPACITY): state.capacity(context) for state in states}
        return {name: size for name, size in sizes.items() if isinstance(name, str)}

    def for_context(self, context: int) -> "Graph":
        """Returns the same graph, with the RoPE tables that its description gives a context of this length."""
        tables = self.architecture.frequencies_for(context)
        return replace(self, weights=self.weights | {name: np.array(tables[name], np.float32) for name in tables})

    def pieces(self, evict: bool) -> Iterator[tuple[str, int, Array]]:
        """Yields each loaded weight's bytes a piece at a time, as (name, offset, bytes).

        A piece leaves this process's memory when the next is asked for, and with `evict` the page
        cache too. Where the GPU shares that memory, the weights would otherwise count twice.
        """
        for name in self.architecture.loaded_tensors():
            data = np.ascontiguousarray(self.weights[name]).reshape(-1).view(np.uint8)
            for start in range(0, len(data), _PIECE_BYTES):
                stored = data[start : start + _PIECE_BYTES]
                yield name, start, in_memory(stored)
                if self.mapping:
                    self.mapping.release(evict, stored)
        if self.mapping:
            self.mapping.release(evict)

    def save(self, folder: Path) -> None:
        """Writes the three graphs as one ONNX model, and the weights beside it."""
        parts = self.decoder, self.drafter, self.encoder
        model = onnx_model(*parts)
        model.graph.initializer.extend(declare_weights(self.architecture.tensors()))
        with (folder / WEIGHTS_FILE).open("wb") as file:
            for tensor in model.graph.initializer:
                file.seek(offset_of(tensor))
                file.write(np.ascontiguousarray(self.weights[tensor.name]).data)
        (folder / GRAPH_FILE).write_bytes(model.SerializeToString())


def make_graph(architecture: Architecture, tensors: Tensors, mapping: MappedFile | None = None) -> Graph:
    """Returns a graph, having checked that `tensors` holds every weight that the description lists."""
    specs = architecture.tensors()
    for name, spec in specs.items():
        if name not in tensors or (tensors[name].dtype.name, tensors[name].shape) != (spec.dtype, spec.shape):
            raise DsaEdgeError(
                f"The model needs a tensor {name} of {spec.dtype} {list(spec.shape)}, and has none such."
            )
    return Graph(architecture, {name: tensors[name] for name in specs}, mapping)


def load_weights(folder: Path) -> tuple[Tensors, MappedFile]:
    """Maps the weights that model.onnx lists. Only the vectors are read now, which profiles and drift use again."""
    mapping = MappedFile(folder / WEIGHTS_FILE)
    weights = {}
    for tensor in onnx.load(folder / GRAPH_FILE, load_external_data=False).graph.initializer:
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        array = np.frombuffer(mapping, dtype, math.prod(tensor.dims), offset_of(tensor)).reshape(tuple(tensor.dims))
        weights[tensor.name] = in_memory(array) if array.ndim < 2 else array
    return weights, mapping


def onnx_model(*parts: Subgraph) -> onnx.ModelProto:
    """Returns these graphs as one ONNX model, whose weights are not yet declared."""
    outputs = {name: spec for part in parts for name, spec in part.outputs.items()}
    inputs = {name: spec for part in parts for name, spec in part.inputs.items() if name not in outputs}
    activations = {name: spec for part in parts for name, spec in part.activations.items()}
    nodes = [call.node() for part in parts for call in part.calls]
    graph = helper.make_graph(nodes, DOMAIN, declared(inputs), declared(outputs), value_info=declared(activations))
    opsets = [helper.make_opsetid("", _ONNX_OPSET), helper.make_opsetid(DOMAIN, OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="dsa-edge")


def declared(specs: TensorSpecs) -> list[onnx.ValueInfoProto]:
    return [helper.make_tensor_value_info(name, onnx_type(spec.dtype), spec.shape) for name, spec in specs.items()]
