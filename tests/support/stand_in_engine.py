"""Stands in for TensorRT's runtime, which needs a GPU that it supports.

It drives the real plugins through TensorRT's own descriptor types, in its argument order, and
asserts the rules that NvInferRuntime.h (10.3) states for each call.
"""

import ctypes
import math

import numpy as np

from dsa_edge.backends.tensorrt.backend import TensorrtBackend
from dsa_edge.backends.tensorrt.builder import engine_graph
from dsa_edge.backends.tensorrt.plugins import CREATORS, Plugin, trt
from dsa_edge.ops.launching import Workspace

PROFILES = [{"rows": range(2, 513), "wanted": range(1, 17)}, {"rows": range(1, 2), "wanted": range(1, 2)}]


def owned(plugin):
    """TensorRT takes a reference to each plugin for good. 10.3 crashes if Python frees one."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(plugin))
    return plugin


def described(shape, kind=trt.PluginTensorDesc, field="dims"):
    description = kind()
    setattr(description, field, trt.Dims(list(shape)))
    return description


class Engine:
    def __init__(self, graph, gpu):
        declared = engine_graph(graph).graph
        self.gpu, self.calls = gpu, graph.decoder.calls
        self.dims = {}
        for value in (*declared.input, *declared.output, *declared.value_info):
            self.dims[value.name] = [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
        self.inputs = {value.name for value in declared.input}
        self.bound = self.inputs | {value.name for value in declared.output}
        self.plugins, self.workspaces = [], []
        caches = {name: range(2, most + 1) for name, most in graph.capacities(graph.architecture.max_context).items()}
        self.profiles = [{**rows, "slots": range(1, 65), **caches} for rows in PROFILES]
        largest = [{name: sizes[-1] for name, sizes in profile.items()} for profile in self.profiles]
        for call in self.calls:  # by way of the serialized fields, as when an engine is loaded
            built = owned(Plugin(call.operator, call.attributes))
            fields = built.get_fields_to_serialize()
            self.plugins.append(owned(CREATORS[built.plugin_name].create_plugin("", fields, trt.TensorRTPhase.RUNTIME)))
            self.workspaces.append([self.largest(call, built, sizes) for sizes in largest])
        memory = Workspace()
        self.offsets = {
            value.name: memory.take(4 * math.prod(self.shape(value.name, largest[0]))).address
            for value in declared.value_info
        }
        self.workspace = memory.used
        self.device_memory_size_v2 = memory.used + int(np.max(self.workspaces))
        self.dirt = gpu.pinned(int(np.max(self.workspaces)))
        self.dirt[:] = 0xFF

    def shape(self, name, sizes):
        return tuple(sizes.get(size, size) for size in self.dims[name])

    def largest(self, call, plugin, sizes):
        return plugin.get_workspace_size(
            *(
                [described(self.shape(name, sizes), trt.DynamicPluginTensorDesc, "max") for name in side]
                for side in (call.inputs, call.outputs)
            )
        )

    def create_execution_context(self, strategy):
        assert strategy == trt.ExecutionContextAllocationStrategy.USER_MANAGED
        return Execution(self)


class Execution:
    def __init__(self, engine):
        self.engine, self.profile, self.shapes, self.addresses, self.memory = engine, 0, {}, {}, None
        self.plugins = [owned(plugin.attach_to_context(None)) for plugin in engine.plugins]

    def set_optimization_profile_async(self, profile, stream):
        assert not self.shapes and stream == self.engine.gpu.stream
        self.profile = profile
        return True

    def set_device_memory(self, address, size):
        assert address % 256 == 0 and size >= self.engine.device_memory_size_v2
        self.memory = address

    def set_input_shape(self, name, shape):
        self.shapes[name] = shape
        allowed = [self.engine.profiles[self.profile].get(size, [size]) for size in self.engine.dims[name]]
        return name in self.engine.inputs and all(size in sizes for size, sizes in zip(shape, allowed, strict=True))

    def set_tensor_address(self, name, address):
        assert address % 256 == 0
        self.addresses[name] = address
        return name in self.engine.bound

    def execute_async_v3(self, stream):
        engine = self.engine
        given = (pair for name, shape in self.shapes.items() for pair in zip(engine.dims[name], shape, strict=True))
        named = {name: size for name, size in given if isinstance(name, str)}
        assert set(self.addresses) == engine.bound
        for name in engine.inputs:  # only an input with a size that varies must be given its shape
            assert tuple(self.shapes.get(name, engine.dims[name])) == engine.shape(name, named)
        addresses = self.addresses | {name: self.memory + offset for name, offset in engine.offsets.items()}
        for call, plugin, sizes in zip(engine.calls, self.plugins, engine.workspaces, strict=True):
            sides, workspace = (call.inputs, call.outputs), self.memory + engine.workspace
            descriptions = [[described(engine.shape(name, named)) for name in side] for side in sides]
            pointers = [[addresses[name] for name in side] for side in sides]
            if sizes[self.profile]:
                engine.gpu.upload(workspace, engine.dirt[: sizes[self.profile]])
            plugin.on_shape_change(*descriptions)
            try:
                plugin.enqueue(*descriptions, *pointers, workspace, stream)
            except Exception:  # TensorRT prints it, and returns False
                return False
        return True


def stand_in(monkeypatch, graph, current_gpu):
    """From here on, any engine loads as `graph` on the GPU that `current_gpu` returns."""

    class Runtime:
        def __init__(self, logger):
            assert isinstance(logger, trt.ILogger)

        def deserialize_cuda_engine(self, data):
            return Engine(graph, current_gpu())

    monkeypatch.setattr(trt, "Runtime", Runtime)


def engine_backend(monkeypatch, graph, context, gpu, slots=1):
    stand_in(monkeypatch, graph, lambda: gpu)
    return TensorrtBackend(b"", graph, context, gpu, slots=slots)
