"""What an operator is made of. Its attributes alone say what it does, and which tensors it has."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple, TypeAlias

import onnx
from onnx.defs import OpSchema

from dsa_edge.ops.launching import Buffer, Launcher, Workspace
from dsa_edge.ops.lowering import Lowering

DOMAIN = "dsa_edge"
OPSET = 2
INT = OpSchema.AttrType.INT  # a plugin's field is one number, so a choice is its index
FLOAT = OpSchema.AttrType.FLOAT

Attributes: TypeAlias = Mapping[str, Any]
Names: TypeAlias = Mapping[str, str]  # from the schema's name for a tensor to the graph's
Shapes: TypeAlias = Mapping[str, tuple[Any, ...]]  # a size that varies is not an int, and is only passed on
Buffers: TypeAlias = Mapping[str, Buffer]  # by the schema's names


class ByAttribute(NamedTuple):
    """A tensor's element type for each value of an attribute. With None, a node does not have that tensor."""

    attribute: str
    types: tuple[str | None, ...]


ElementTypes: TypeAlias = dict[str, str | ByAttribute]


@dataclass(frozen=True)
class Operator:
    name: str
    doc: str
    inputs: ElementTypes  # by name, in order
    outputs: ElementTypes
    attributes: dict[str, OpSchema.AttrType]
    output_shapes: Callable[[Shapes, Attributes], Shapes]
    lower: Callable[[Lowering, Names, Attributes], None]
    launch: Callable[[Launcher, Buffers, Attributes, Workspace], None]
    in_place: dict[str, str] = field(default_factory=dict)  # outputs that share an input's memory

    def inputs_with(self, attributes: Attributes) -> dict[str, str]:
        return _present(self.inputs, attributes)

    def outputs_with(self, attributes: Attributes) -> dict[str, str]:
        return _present(self.outputs, attributes)

    def schema(self) -> OpSchema:
        kinds = ["tensor(float)", "tensor(float16)", "tensor(int32)"]
        return OpSchema(
            self.name,
            DOMAIN,
            OPSET,
            self.doc,
            inputs=_formal(self.inputs),
            outputs=_formal(self.outputs),
            type_constraints=[("T", kinds, "The attributes say which tensors follow, and their types.")],
            attributes=[OpSchema.Attribute(name, kind) for name, kind in self.attributes.items()],
        )


@dataclass(frozen=True)
class Call:
    """A node of the graph, with its tensors under the schema's names."""

    operator: Operator
    tensors: Names
    attributes: Attributes
    name: str = ""

    @property
    def inputs(self) -> list[str]:
        return [self.tensors[key] for key in self.operator.inputs_with(self.attributes)]

    @property
    def outputs(self) -> list[str]:
        return [self.tensors[key] for key in self.operator.outputs_with(self.attributes)]

    def node(self) -> onnx.NodeProto:
        op = self.operator.name
        return onnx.helper.make_node(op, self.inputs, self.outputs, self.name, domain=DOMAIN, **self.attributes)

    @property
    def in_place(self) -> dict[str, str]:
        """The graph's names of the outputs that share an input's memory, each with that input's."""
        pairs = self.operator.in_place.items()
        return {self.tensors[output]: self.tensors[name] for output, name in pairs if output in self.tensors}


def _present(tensors: ElementTypes, attributes: Attributes) -> dict[str, str]:
    types = {name: t if isinstance(t, str) else t.types[attributes[t.attribute]] for name, t in tensors.items()}
    return {name: kind for name, kind in types.items() if kind}


def _formal(tensors: ElementTypes) -> list[OpSchema.FormalParameter]:
    """Declares the tensors to ONNX. From the first that depends on an attribute, they are one variadic parameter."""
    fixed = dict(takewhile(lambda item: isinstance(item[1], str), tensors.items()))
    formal = [OpSchema.FormalParameter(name, f"tensor({kind})") for name, kind in fixed.items()]
    if rest := [name for name in tensors if name not in fixed]:
        variadic = OpSchema.FormalParameterOption.Variadic
        formal.append(
            OpSchema.FormalParameter(
                "rest", "T", ", ".join(rest), param_option=variadic, is_homogeneous=False, min_arity=0
            )
        )
    return formal
