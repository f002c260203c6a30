"""A model's graph: one operator for each stage of its description, and one more for a norm after a projection."""

import copy
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from dsa_edge.description.architecture import Architecture, of_decoder
from dsa_edge.description.cache import UP_TO
from dsa_edge.description.draft import DRAFT, Draft
from dsa_edge.description.layers import ROPE_AXES, AttentionSpec, BypassSpec, LayerSpec, ProjectionSpec
from dsa_edge.description.tensors import Tensors, TensorSpec, TensorSpecs, floats, prefixed
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.draft_io import CHANCE, DRAFT_HIDDEN, GUESS, draft_tensors
from dsa_edge.ops.graph import Graph, declare_weights, onnx_type
from dsa_edge.ops.head import head_attributes
from dsa_edge.ops.int4 import format_attributes
from dsa_edge.ops.operator import DOMAIN, OPSET, Attributes, Names
from dsa_edge.ops.registry import OPERATORS
from dsa_edge.ops.sparse_attention import attention_attributes
from dsa_edge.ops.sparse_linear import projection_attributes
from dsa_edge.ops.step import CONTROL_WIDTH
from dsa_edge.ops.vision.encoder import add_encoder, encoder_inputs, largest_sizes
from dsa_edge.ops.vision.frame_io import feature_names

ROWS, LOGIT_ROWS, SLOTS, CAPACITY = "rows", "wanted", "slots", "capacity"  # the graph's symbolic sizes
HIDDEN, READS, LOGITS = "hidden", "reads", "logits"  # its outputs, beside the caches
CUTOFFS = "cutoffs"  # an input of a graph that can bypass blocks
ROPE_OFFSETS = "rope_offsets"  # an input of a graph whose RoPE has three axes
HEAD_THRESHOLD, HEAD_READS = "head_threshold", "head_reads"  # an input and an output of a graph with a gated head
_IR_VERSION, _ONNX_OPSET = 8, 17  # no stock operator is used, so these suit the oldest parser


def step_tensors(shape: Architecture) -> TensorSpecs:
    """The graph's inputs, but for the caches."""
    return {
        "logit_rows": TensorSpec("int32", (LOGIT_ROWS,)),
        **({HEAD_THRESHOLD: floats(LOGIT_ROWS, 1)} if shape.gated_head else {}),
        "tokens": TensorSpec("int32", (ROWS,)),
        "threshold": floats(ROWS, 1),
        "control": TensorSpec("int32", (ROWS, CONTROL_WIDTH)),
        **({CUTOFFS: floats(ROWS, shape.layers)} if shape.bypass else {}),
        **({ROPE_OFFSETS: floats(ROWS, 2)} if shape.rope_axes else {}),
        "embeddings": floats(ROWS, shape.embedding_width),
    }


def make_graph(shape: Architecture, tensors: Tensors) -> Graph:
    """`tensors` must hold every weight that the description lists, with its type and shape."""
    specs = shape.tensors()
    for name, spec in specs.items():
        if name not in tensors or (tensors[name].dtype.name, tensors[name].shape) != spec:
            raise DsaEdgeError(
                f"The model needs a tensor {name} of {spec.dtype} {list(spec.shape)}, and has none such."
            )
    return Graph(make_model(shape), {name: tensors[name] for name in specs})


def remake_graph(shape: Architecture, graph: Graph) -> Graph:
    """The graph of this description, over another graph's weights where they lie in their file."""
    remade = make_graph(shape, graph.weights)
    del remade.model.graph.initializer[:]
    remade.model.graph.initializer.extend(t for t in graph.model.graph.initializer if t.name in remade.weights)
    return Graph(remade.model, remade.weights, graph.mapping)


def for_context(graph: Graph, shape: Architecture, context: int) -> Graph:
    """The same graph, with the RoPE tables that the description gives a context of this length."""
    tables = {name: np.array(table, np.float32) for name, table in shape.frequencies_for(context).items()}
    return replace(graph, weights=graph.weights | tables)


def capacities(model: onnx.ModelProto, context: int) -> dict[str, int]:
    """The caches' symbolic sizes at a context. That of a sliding layer has its limit in its name."""
    names = {dim.dim_param for value in model.graph.input for dim in value.type.tensor_type.shape.dim}
    return {CAPACITY: context} | {name: min(context, int(name.partition(UP_TO)[2])) for name in names if UP_TO in name}


def make_model(shape: Architecture) -> onnx.ModelProto:
    """The graph alone, which needs no weight's value."""
    builder = _Builder(shape)
    for layer in shape.layer_specs:
        builder.layer(layer)
    builder.head()
    if shape.draft:
        builder.draft(shape.draft)
    if not shape.vision:
        return builder.finish()
    builder.inputs |= encoder_inputs(shape.vision)
    builder.outputs += feature_names(shape.vision)
    add_encoder(builder.add, shape.vision, shape.hidden)
    model = builder.finish()
    helper.set_model_props(model, {name: str(size) for name, size in largest_sizes(shape.vision).items()})
    return model


def decoder_alone(source: onnx.ModelProto) -> onnx.ModelProto:
    """A copy without the draft layer and the vision encoder. The draft layer's taps are still outputs."""
    model = copy.deepcopy(source)
    graph = model.graph
    for entries in (graph.node, graph.input, graph.output, graph.value_info, graph.initializer):
        for index in reversed([index for index, entry in enumerate(entries) if not of_decoder(entry.name)]):
            del entries[index]
    return model


class _Builder:
    def __init__(self, shape: Architecture) -> None:
        self.shape, self.weights, self.inputs = shape, shape.tensors(), step_tensors(shape)
        self.nodes: list[onnx.NodeProto] = []
        self.values: TensorSpecs = {}  # every node's outputs
        self.outputs = [LOGITS, HIDDEN, READS, *[HEAD_READS] * shape.gated_head]
        self.prefix = ""  # of the layer that is being built
        self.streams: list[str] = []  # the output of each layer
        first = self.add("Embed", "embedding", {}, {})
        self.x = self.stream = first["y"]  # the latest stage's output, and the residual stream
        self.reads, self.bypassed = first["reads_out"], ""  # the latter is the threshold of bypassable projections

    def add(self, op: str, name: str, wiring: Names, attributes: Attributes) -> Names:
        """A node. A tensor that `wiring` leaves out is the graph's input, or is named after the node."""
        operator, known = OPERATORS[op], (self.weights, self.inputs, self.values)
        inputs, outputs = operator.inputs_with(attributes), operator.outputs_with(attributes)
        given_names = {key: self.prefix + key for key in inputs if self.prefix + key in self.inputs}
        names = {key: wiring.get(key) or given_names.get(key, f"{name}.{key}") for key in inputs | outputs}
        given = {key: next(specs[names[key]] for specs in known if names[key] in specs).shape for key in inputs}
        shapes = operator.output_shapes(given, attributes)
        for key, kind in outputs.items():
            self.values[names[key]] = TensorSpec("float32" if kind == "float" else kind, shapes[key])
        self.nodes.append(operator.node(name, names, attributes))
        return names

    def layer(self, layer: LayerSpec) -> None:
        for stage in layer.stages:
            if isinstance(stage, ProjectionSpec):
                self._project(layer, stage)
            elif isinstance(stage, AttentionSpec):
                self._attend(layer, stage)
            else:
                self._gate_block(layer, stage)
        if (part := layer.index + 1) < self.shape.embedding_parts:
            wiring = {"x": self.stream, **({"y": HIDDEN} if part == self.shape.layers else {})}
            self.x = self.stream = self.add("AddFeatures", f"{layer.name}.features", wiring, {"part": part})["y"]
        self.streams.append(self.stream)

    def head(self) -> None:
        head = self.shape.head
        wiring = {"x": self.x, "rows": f"{head.table}.rows", "row_scales": f"{head.table}.row_scales", "y": LOGITS}
        wiring |= {"threshold": HEAD_THRESHOLD, "reads_out": HEAD_READS}
        self.add("Head", head.name, wiring, head_attributes(head, self.shape.norm_epsilon))

    def draft(self, draft: Draft) -> None:
        """Its nodes follow the head's, and run only when guesses are wanted."""
        shape, taps = self.shape, [self.streams[index] for index in draft.taps]
        epsilon, fusion = shape.norm_epsilon, draft.fusion(shape.hidden, shape.weight_format)
        self.prefix, self.inputs = f"{DRAFT}.", self.inputs | draft_tensors(shape.hidden)
        self.outputs += [*dict.fromkeys(taps), DRAFT_HIDDEN, GUESS, CHANCE]
        wiring = {"rows": "embedding.rows", "row_scales": "embedding.row_scales", "state": HIDDEN}
        wiring |= {"early": taps[0], "middle": taps[1]}
        names = self.add("DraftInput", f"{DRAFT}.input", wiring, {"epsilon": epsilon})
        wiring = {"x": names["y"], "reads": names["reads_out"]}
        names = self.add("SparseLinear", f"{DRAFT}.{fusion.name}", wiring, projection_attributes(fusion, epsilon))
        self.x, self.stream, self.reads = names["y"], names["y"], names["reads_out"]
        self.shape = shape.draft_model
        self.layer(self.shape.layer(0))
        attributes = {"epsilon": epsilon, **format_attributes(shape.weight_format)}
        self.add("DraftHead", f"{DRAFT}.head", {"x": self.x, "guess": GUESS, "chance": CHANCE}, attributes)

    def finish(self) -> onnx.ModelProto:
        outputs = {name: self.values.pop(name) for name in self.outputs}
        inputs, results, between = map(_declared, (self.inputs, outputs, self.values))
        graph = helper.make_graph(
            self.nodes, DOMAIN, inputs, results, declare_weights(self.weights), value_info=between
        )
        opsets = [helper.make_opsetid("", _ONNX_OPSET), helper.make_opsetid(DOMAIN, OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="dsa-edge")

    def _project(self, layer: LayerSpec, spec: ProjectionSpec) -> None:
        name, epsilon = f"{self.prefix}{layer.name}.{spec.name}", self.shape.norm_epsilon
        is_last = layer.index == self.shape.layers - 1 and spec is layer.stages[-1]
        ends_stream = is_last and self.shape.embedding_parts <= self.shape.layers  # or else features are still to come
        joining = {"residual": self.stream, **({"y": self.prefix + HIDDEN} if ends_stream else {})}
        wiring = {"x": self.x, "reads": self.reads, **({"reads_out": self.prefix + READS} if is_last else {})}
        if spec.bypassable:
            wiring["threshold"] = self.bypassed
        attributes = projection_attributes(spec, epsilon)
        names = self.add("SparseLinear", name, wiring if spec.post_norm else wiring | joining, attributes)
        self.x, self.reads = names["y"], names["reads_out"]
        if spec.post_norm:
            wiring = {"x": self.x, "norm": f"{name}.post_norm", **joining}
            self.x = self.add("PostNorm", f"{name}.joined", wiring, {"epsilon": epsilon})["y"]
        if spec.residual:
            self.stream = self.x

    def _attend(self, layer: LayerSpec, spec: AttentionSpec) -> None:
        name = f"{self.prefix}{layer.name}.{spec.name}"
        caches = prefixed(name, spec.cache.tensors(SLOTS, CAPACITY))
        self.inputs |= caches
        self.outputs += [f"{cache}_out" for cache in caches]
        router = {f"router_{part}": f"{layer.name}.router.{part}" for part in spec.router_tensors()}
        wiring = {"qkv": self.x, "frequencies": self.prefix + spec.frequencies, "rope_axes": ROPE_AXES, **router}
        self.x = self.add("SparseAttention", name, wiring, attention_attributes(spec, self.shape.norm_epsilon))["y"]

    def _gate_block(self, layer: LayerSpec, spec: BypassSpec) -> None:
        wiring = {"x": self.x, "norm": f"{layer.name}.{spec.norm_of}.norm"}
        attributes = {"layer": layer.index, "epsilon": self.shape.norm_epsilon}
        self.bypassed = self.add("Bypass", f"{layer.name}.{spec.name}", wiring, attributes)["threshold_out"]


def _declared(specs: TensorSpecs) -> list[onnx.ValueInfoProto]:
    return [helper.make_tensor_value_info(name, onnx_type(spec.dtype), spec.shape) for name, spec in specs.items()]
