"""A model's graph: the chain of operators over its tensors."""

from typing import Any

import onnx
from onnx import TensorProto, helper

from dsa_edge.bundle.graph import Graph, external_initializers
from dsa_edge.bundle.layout import RANK, Tensors
from dsa_edge.bundle.manifest import Architecture
from dsa_edge.ops.head import BUCKETS
from dsa_edge.ops.lowering import IR_VERSION, ONNX_OPSET
from dsa_edge.ops.operator import DOMAIN, OPSET
from dsa_edge.ops.registry import OPERATORS

ROWS, CAPACITY = "rows", "capacity"  # the graph's two symbolic sizes
HIDDEN, READS, LOGITS = "hidden", "reads", "logits"  # its outputs, beside the caches


class _Chain:
    def __init__(self, shape: Architecture, tensors: Tensors) -> None:
        self.shape, self.tensors = shape, tensors
        self.nodes: list[onnx.NodeProto] = []
        self.inputs = [
            helper.make_tensor_value_info("tokens", TensorProto.INT32, [ROWS]),
            helper.make_tensor_value_info("control", TensorProto.INT32, [3]),
            helper.make_tensor_value_info("threshold", TensorProto.FLOAT, [1]),
        ]
        self.caches: list[onnx.ValueInfoProto] = []  # as outputs
        self.values: dict[str, onnx.ValueInfoProto] = {}
        self.reads = ""

    def add(self, op: str, name: str, wiring: dict[str, str], **attributes: Any) -> str:
        """A node whose other tensors are the graph's inputs, or the weights under `name`."""
        operator = OPERATORS[op]
        shared = {value.name for value in self.inputs}
        names = {key: key if key in shared else f"{name}.{key}" for key in operator.inputs}
        self.nodes.append(operator.node(name, names | wiring, attributes))
        return wiring["y"]

    def value(self, name: str, *dims: int | str) -> str:
        self.values[name] = helper.make_tensor_value_info(name, TensorProto.FLOAT, dims)
        return name

    def count(self, name: str) -> str:
        self.reads = self.value(name, ROWS, 1)
        return name

    def embed(self) -> str:
        outputs = {"y": self.value("embedding.y", ROWS, self.shape.hidden), "reads_out": self.count("embedding.reads")}
        return self.add("Embed", "embedding", outputs)

    def linear(self, name: str, fusion: str, x: str, residual: str | None = None, last: bool = False) -> str:
        width = self.tensors[f"{name}.bias"].size // (2 if fusion == "norm_swiglu" else 1)
        wiring = {"x": x, "operand": residual or f"{name}.norm", "reads": self.reads}
        wiring["y"] = self.value(HIDDEN if last else f"{name}.y", ROWS, width)
        wiring["reads_out"] = self.count(READS if last else f"{name}.reads")
        return self.add("SparseLinear", name, wiring, fusion=fusion, epsilon=self.shape.norm_epsilon)

    def attention(self, layer: str, qkv: str) -> str:
        shape = self.shape
        wiring = {"qkv": qkv, "frequencies": "rope.frequencies"}
        wiring |= {f"router_{part}": f"{layer}.router.{part}" for part in ("query", "key", "bias")}
        wiring["y"] = self.value(f"{layer}.attention.y", ROWS, shape.heads * shape.head_size)
        for cache, kind, width in (
            ("keys", TensorProto.FLOAT16, shape.head_size),
            ("values", TensorProto.FLOAT16, shape.head_size),
            ("sketches", TensorProto.INT32, RANK // 4),
        ):
            for key, declared in ((cache, self.inputs), (f"{cache}_out", self.caches)):
                wiring[key] = f"{layer}.{key}"
                declared.append(helper.make_tensor_value_info(wiring[key], kind, [shape.kv_heads, CAPACITY, width]))
        return self.add("SparseAttention", f"{layer}.attention", wiring)

    def head(self, x: str) -> None:
        table = "embedding" if self.shape.tied else "head"
        wiring = {"x": x, "rows": f"{table}.rows", "row_scales": f"{table}.row_scales"}
        wiring["y"] = self.value(LOGITS, 1, self.shape.vocabulary)
        self.add("Head", "head", wiring, epsilon=self.shape.norm_epsilon, buckets=min(BUCKETS, self.shape.vocabulary))


def build_graph(shape: Architecture, tensors: Tensors) -> Graph:
    chain = _Chain(shape, tensors)
    hidden = chain.embed()
    for index in range(shape.layers):
        layer = f"layers.{index}"
        mixed = chain.attention(layer, chain.linear(f"{layer}.qkv", "norm", hidden))
        hidden = chain.linear(f"{layer}.out", "residual", mixed, hidden)
        neurons = chain.linear(f"{layer}.gate_up", "norm_swiglu", hidden)
        hidden = chain.linear(f"{layer}.down", "residual", neurons, hidden, last=index == shape.layers - 1)
    chain.head(hidden)

    weights = {name: tensors[name] for node in chain.nodes for name in node.input if name in tensors}
    outputs = [chain.values.pop(name) for name in (LOGITS, HIDDEN, READS)] + chain.caches
    graph = helper.make_graph(
        chain.nodes,
        DOMAIN,
        chain.inputs,
        outputs,
        external_initializers(weights),
        value_info=list(chain.values.values()),
    )
    opsets = [helper.make_opsetid("", ONNX_OPSET), helper.make_opsetid(DOMAIN, OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="dsa-edge")
    return Graph(model, weights)
