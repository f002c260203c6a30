"""An IPluginV3 for each operator, which calls the launcher that the `cuda` back end calls.

Importing this module registers them. An engine loads only in a process that has done so.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from onnx.defs import OpSchema

from dsa_edge.backends.gpu import Gpu
from dsa_edge.backends.plan import roomiest_gpu
from dsa_edge.backends.tensorrt import library
from dsa_edge.description.state import FEW_ROWS
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.builder import OPERATORS
from dsa_edge.ops.launching import Buffer, Launcher, Workspace
from dsa_edge.ops.operator import DOMAIN, OPSET, Attributes, Operator

trt = library.load()

_ELEMENTS = {"float": trt.DataType.FLOAT, "float16": trt.DataType.HALF, "int32": trt.DataType.INT32}
# Each attribute is one number. Under NumPy 2, TensorRT 10.3 garbles a field of several elements.
_FIELDS = {
    OpSchema.AttrType.FLOAT: (trt.PluginFieldType.FLOAT32, np.float32),
    OpSchema.AttrType.INT: (trt.PluginFieldType.INT32, np.int32),
}

LauncherFor: TypeAlias = Callable[[int], Launcher]  # by CUDA stream


@cache
def _default_gpu() -> Gpu:
    from dsa_edge.backends.driver import DriverGpu

    return DriverGpu()


@dataclass
class _Host:
    """Who is running an engine. TensorRT clones plugins freely, so they keep no state of their own."""

    launcher_for: LauncherFor | None = lambda stream: _default_gpu().on_stream(stream)
    errors: list[Exception] = field(default_factory=list)


_hosts = [_Host()]  # the first serves a program that runs the engine by itself
_lock = threading.RLock()


@contextmanager
def launching(launcher_for: LauncherFor | None) -> Iterator[None]:
    """Directs the plugins' launches, and raises what a plugin raised, which TensorRT swallows.

    With None they launch nothing. That is for the builder, which may time a layer on made-up
    inputs: a made-up token or position would reach outside the tables.
    """
    with _lock:
        _hosts.append(_Host(launcher_for))
        try:
            yield
        finally:
            if errors := _hosts.pop().errors:
                raise errors[0]


class _Fields:
    """Attributes as plugin fields. TensorRT keeps bare pointers into all that this holds."""

    def __init__(self, operator: Operator, attributes: Attributes) -> None:
        kinds = {name: _FIELDS[kind] for name, kind in operator.attributes.items()}
        self._values = {name: np.array([attributes.get(name, 0)], dtype) for name, (_, dtype) in kinds.items()}
        self._fields = [trt.PluginField(name, self._values[name], kind) for name, (kind, _) in kinds.items()]
        self.collection = trt.PluginFieldCollection(self._fields)


class Plugin(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):  # type: ignore[name-defined,misc]
    def __init__(self, operator: Operator, attributes: Attributes) -> None:
        for base in Plugin.__bases__:
            base.__init__(self)
        self.operator = operator
        self.attributes = attributes
        self.plugin_name = operator.name
        self.plugin_version = str(OPSET)
        self.plugin_namespace = DOMAIN
        self._inputs = operator.inputs_with(attributes)
        self._outputs = operator.outputs_with(attributes)
        self.num_outputs = len(self._outputs)
        self._fields = _Fields(operator, attributes)

    def get_capability_interface(self, kind: Any) -> "Plugin":
        return self

    def clone(self) -> "Plugin":
        return Plugin(self.operator, self.attributes)

    def attach_to_context(self, resources: Any) -> "Plugin":
        return self.clone()

    def get_fields_to_serialize(self) -> Any:
        return self._fields.collection

    def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
        return [_ELEMENTS[kind] for kind in self._outputs.values()]

    def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: Sequence[Any], builder: Any) -> list[Any]:
        known = [tuple(d.get_constant_value() if d.is_constant() else d for d in _items(dims)) for dims in inputs]
        shapes = self.operator.output_shapes(dict(zip(self._inputs, known, strict=True)), self.attributes)
        results = [trt.DimsExprs(len(shapes[name])) for name in self._outputs]
        for result, name in zip(results, self._outputs, strict=True):
            for axis, size in enumerate(shapes[name]):
                result[axis] = builder.constant(size) if isinstance(size, int) else size
        return results

    def supports_format_combination(self, position: int, tensors: Sequence[Any], inputs: int) -> bool:
        kind = [*self._inputs.values(), *self._outputs.values()][position]
        described = tensors[position].desc
        return bool(described.format == trt.TensorFormat.LINEAR and described.type == _ELEMENTS[kind])

    def get_workspace_size(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
        """Returns enough for the profile's largest shapes on any GPU, and for the kernels of few rows too."""
        largest = self._buffers([tensor.max for tensor in (*inputs, *outputs)], [0] * (len(inputs) + len(outputs)))
        first, (_, (rows, *rest)) = next(iter(largest.items()))  # a launcher counts the rows of its first input
        needed = 0
        for count in {rows, min(rows, FEW_ROWS)}:
            workspace = Workspace()
            buffers = {**largest, first: Buffer(0, (count, *rest))}
            self.operator.launch(roomiest_gpu(), buffers, self.attributes, workspace)
            needed = max(needed, workspace.used)
        return needed

    def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Required, like the next two. `enqueue` reads all that it needs from its own arguments."""

    def on_shape_change(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        pass

    def set_tactic(self, tactic: int) -> None:
        pass

    def enqueue(
        self,
        input_desc: Sequence[Any],
        output_desc: Sequence[Any],
        inputs: Sequence[int],
        outputs: Sequence[int],
        workspace: int,
        stream: int,
    ) -> None:
        host = _hosts[-1]
        if host.launcher_for is None:
            return
        try:
            buffers = self._buffers([tensor.dims for tensor in (*input_desc, *output_desc)], [*inputs, *outputs])
            for output, name in self.operator.in_place.items():
                if output in buffers and buffers[output].address != buffers[name].address:
                    raise DsaEdgeError(f"The cache changes in place: bind {output} to the address of {name}.")
            self.operator.launch(host.launcher_for(stream), buffers, self.attributes, Workspace(workspace))
        except Exception as error:
            host.errors[:] = host.errors or [error]
            raise

    def _buffers(self, shapes: Sequence[Any], addresses: Sequence[int]) -> Mapping[str, Buffer]:
        names = [*self._inputs, *self._outputs]
        return {n: Buffer(at, tuple(_items(dims))) for n, at, dims in zip(names, addresses, shapes, strict=True)}


class Creator(trt.IPluginCreatorV3One):  # type: ignore[name-defined,misc]
    def __init__(self, operator: Operator) -> None:
        trt.IPluginCreatorV3One.__init__(self)
        self.operator = operator
        self.name = operator.name
        self.plugin_version = str(OPSET)
        self.plugin_namespace = DOMAIN
        self._fields = _Fields(operator, {})
        self.field_names = self._fields.collection

    def create_plugin(self, name: str, fields: Any, phase: Any) -> Plugin:
        return Plugin(self.operator, {str(entry.name): entry.data[0].item() for entry in _items(fields)})


def _items(sequence: Any) -> list[Any]:
    return [sequence[index] for index in range(len(sequence))]


CREATORS = {name: Creator(operator) for name, operator in OPERATORS.items()}
for _creator in CREATORS.values():
    trt.get_plugin_registry().register_creator(_creator, DOMAIN)
