"""Every operator by name. Importing this shows their schemas to onnx.checker."""

import onnx

from dsa_edge.description.draft import of_draft
from dsa_edge.ops.bypass import BYPASS
from dsa_edge.ops.draft_head import DRAFT_HEAD
from dsa_edge.ops.draft_input import DRAFT_INPUT
from dsa_edge.ops.embed import EMBED
from dsa_edge.ops.head import HEAD
from dsa_edge.ops.operator import Call
from dsa_edge.ops.post_norm import POST_NORM
from dsa_edge.ops.sparse_attention import SPARSE_ATTENTION
from dsa_edge.ops.sparse_linear import SPARSE_LINEAR

OPERATORS = {
    operator.name: operator
    for operator in (EMBED, SPARSE_LINEAR, SPARSE_ATTENTION, POST_NORM, BYPASS, HEAD, DRAFT_INPUT, DRAFT_HEAD)
}

for _operator in OPERATORS.values():
    onnx.defs.register_schema(_operator.schema())


def calls(model: onnx.ModelProto, draft: bool = False) -> list[Call]:
    """The model's nodes, or those of its draft layer, in the order in which they run."""
    result = []
    for node in (node for node in model.graph.node if of_draft(node.name) == draft):
        operator = OPERATORS[node.op_type]
        attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        keys = [*operator.inputs_with(attributes), *operator.outputs_with(attributes)]
        tensors = zip(keys, [*node.input, *node.output], strict=True)
        result.append(Call(operator, dict(tensors), attributes))
    return result
