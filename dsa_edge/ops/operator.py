"""What an operator is made of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import onnx
from onnx.defs import OpSchema

from dsa_edge.ops.launching import Buffer, Launcher, Workspace
from dsa_edge.ops.lowering import Lowering

DOMAIN = "dsa_edge"
OPSET = 1

Attributes: TypeAlias = Mapping[str, Any]
Names: TypeAlias = Mapping[str, str]  # from the schema's name for a tensor to the graph's
Shapes: TypeAlias = Mapping[str, tuple[Any, ...]]  # a size that varies is not an int, and is only passed on
Buffers: TypeAlias = Mapping[str, Buffer]  # by the schema's names


@dataclass(frozen=True)
class Operator:
    name: str
    doc: str
    inputs: dict[str, str]  # element types by name, in order
    outputs: dict[str, str]
    attributes: dict[str, OpSchema.AttrType]
    output_shapes: Callable[[Shapes, Attributes], Shapes]
    lower: Callable[[Lowering, Names, Attributes], None]
    launch: Callable[[Launcher, Buffers, Attributes, Workspace], None]
    in_place: dict[str, str] = field(default_factory=dict)  # outputs that share an input's memory

    def schema(self) -> OpSchema:
        def formal(tensors: dict[str, str]) -> list[OpSchema.FormalParameter]:
            return [OpSchema.FormalParameter(name, f"tensor({kind})") for name, kind in tensors.items()]

        return OpSchema(
            self.name,
            DOMAIN,
            OPSET,
            self.doc,
            inputs=formal(self.inputs),
            outputs=formal(self.outputs),
            attributes=[OpSchema.Attribute(name, kind) for name, kind in self.attributes.items()],
        )

    def node(self, name: str, tensors: Names, attributes: Attributes) -> onnx.NodeProto:
        inputs, outputs = [tensors[key] for key in self.inputs], [tensors[key] for key in self.outputs]
        return onnx.helper.make_node(self.name, inputs, outputs, name, domain=DOMAIN, **attributes)


@dataclass(frozen=True)
class Call:
    """A node of the graph, with its tensors under the schema's names."""

    operator: Operator
    tensors: Names
    attributes: Attributes
