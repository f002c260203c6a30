"""Every operator by name. Importing this shows their schemas to onnx.checker."""

from collections.abc import Callable

import onnx

from dsa_edge.description.architecture import of_decoder
from dsa_edge.ops.add_features import ADD_FEATURES
from dsa_edge.ops.bypass import BYPASS
from dsa_edge.ops.draft_head import DRAFT_HEAD
from dsa_edge.ops.draft_input import DRAFT_INPUT
from dsa_edge.ops.embed import EMBED
from dsa_edge.ops.head import HEAD
from dsa_edge.ops.operator import Call
from dsa_edge.ops.post_norm import POST_NORM
from dsa_edge.ops.sparse_attention import SPARSE_ATTENTION
from dsa_edge.ops.sparse_linear import SPARSE_LINEAR
from dsa_edge.ops.vision.dense_linear import DENSE_LINEAR
from dsa_edge.ops.vision.full_attention import FULL_ATTENTION
from dsa_edge.ops.vision.positions import POSITIONS

OPERATORS = {
    operator.name: operator
    for operator in (
        *(EMBED, SPARSE_LINEAR, SPARSE_ATTENTION, POST_NORM, BYPASS, ADD_FEATURES, HEAD),
        *(DRAFT_INPUT, DRAFT_HEAD, POSITIONS, DENSE_LINEAR, FULL_ATTENTION),
    )
}

for _operator in OPERATORS.values():
    onnx.defs.register_schema(_operator.schema())


def calls(model: onnx.ModelProto, part: Callable[[str], bool] = of_decoder) -> list[Call]:
    """The nodes of one part of the model, which is told by their names, in the order in which they run."""
    result = []
    for node in (node for node in model.graph.node if part(node.name)):
        operator = OPERATORS[node.op_type]
        attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        keys = [*operator.inputs_with(attributes), *operator.outputs_with(attributes)]
        tensors = zip(keys, [*node.input, *node.output], strict=True)
        result.append(Call(operator, dict(tensors), attributes))
    return result
