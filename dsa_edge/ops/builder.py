"""Building a model's three graphs from its description: the decoder, the draft layer and the vision encoder."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import onnx

from dsa_edge.description.architecture import DRAFT, Architecture
from dsa_edge.description.state import StateLayout
from dsa_edge.description.tensors import TensorSpec, TensorSpecs, floats, ints, prefixed
from dsa_edge.description.vision import AXIS_FREQUENCIES, VISION, DenseSpec
from dsa_edge.description.weights import Projection
from dsa_edge.discovery import import_submodules
from dsa_edge.ops import operators
from dsa_edge.ops.frames import PATCHES, PIXELS, PLACES
from dsa_edge.ops.operator import Attributes, Call, Names, Operator
from dsa_edge.ops.operators.draft import DRAFT_BEST, DRAFT_HIDDEN, DRAFT_PROBABILITIES, draft_input_specs
from dsa_edge.ops.operators.head import head_attributes
from dsa_edge.ops.operators.sparse_linear import projection_attributes
from dsa_edge.ops.operators.vision import dense_attributes
from dsa_edge.ops.step import ROW_INPUTS

LOGIT_ROWS = "wanted"  # this and the next two are symbolic sizes, as ROWS is
SLOTS = "slots"
CAPACITY = "capacity"
HIDDEN = "hidden"  # this and the next two are the decoder's outputs, beside the states
READS = "reads"
LOGITS = "logits"
HEAD_THRESHOLD = "head_threshold"  # an input of a graph with a gated head
HEAD_READS = "head_reads"  # and an output

OPERATORS = {
    value.name: value
    for module in import_submodules(operators.__name__)
    for value in vars(module).values()
    if isinstance(value, Operator)
}
for _operator in OPERATORS.values():
    onnx.defs.register_schema(_operator.schema())  # for onnx.checker


@dataclass(frozen=True)
class Subgraph:
    """Nodes that run together, and their tensors. A part that a model lacks has none."""

    calls: list[Call] = field(default_factory=list)
    weights: TensorSpecs = field(default_factory=dict)
    inputs: TensorSpecs = field(default_factory=dict)
    outputs: TensorSpecs = field(default_factory=dict)
    activations: TensorSpecs = field(default_factory=dict)
    states: dict[str, StateLayout] = field(default_factory=dict)  # by the prefix of their tensors
    layer_ends: list[int] = field(default_factory=list)  # the calls up to the end of each layer

    @property
    def in_place(self) -> dict[str, str]:
        """The outputs that hold a new state, each with the input that held it before."""
        return {output: name for call in self.calls for output, name in call.in_place.items()}


def build_decoder(architecture: Architecture) -> Subgraph:
    """Builds the graph that every step runs. Its last node is the head."""
    inputs = {HEAD_THRESHOLD: floats(LOGIT_ROWS, 1), "logit_rows": ints(LOGIT_ROWS)}
    inputs |= {name: row_input.spec(architecture) for name, row_input in ROW_INPUTS.items()}
    builder = _Builder(architecture.decoder_tensors(), inputs, architecture.norm_epsilon)
    builder.begin_with(builder.add("Embed", "embedding", {}, {}))
    taps = architecture.draft.taps if architecture.draft else ()
    outputs = {}
    for index in range(architecture.layers):
        builder.add_layer(architecture, index)
        if index + 1 < architecture.embedding_parts:
            name = builder.of_layer(index, "features")
            builder.stream = builder.add("AddFeatures", name, {"x": builder.stream}, {"part": index + 1})["y"]
        if index in taps:
            outputs[builder.stream] = _tap(index)
    head = architecture.head
    wiring = {"x": builder.stream, "threshold": HEAD_THRESHOLD}
    wiring |= {"rows": f"{head.table}.rows", "row_scales": f"{head.table}.row_scales"}
    names = builder.add("Head", head.name, wiring, head_attributes(head, builder.epsilon))
    outputs |= {names["y"]: LOGITS, builder.stream: HIDDEN, builder.reads: READS}
    if head.gated:
        outputs[names["reads_out"]] = HEAD_READS
    return builder.finish(outputs)


def build_drafter(architecture: Architecture, decoder: Subgraph) -> Subgraph:
    """Builds the draft layer's graph, which takes three of the decoder's outputs and shares its embedding."""
    if not architecture.draft:
        return Subgraph()
    inputs = draft_input_specs(architecture.draft_width) | decoder.outputs
    builder = _Builder(decoder.weights | architecture.draft_tensors(), inputs, architecture.norm_epsilon, f"{DRAFT}.")
    early, middle = map(_tap, architecture.draft.taps)
    wiring = {"early": early, "middle": middle, "state": HIDDEN}
    wiring |= {"rows": "embedding.rows", "row_scales": "embedding.row_scales"}
    builder.begin_with(builder.add("DraftInput", builder.local("input"), wiring, {"epsilon": builder.epsilon}))
    builder.stream = builder.project(architecture.draft_fusion, builder.stream)
    builder.add_layer(architecture.draft_model, 0)
    attributes = {"epsilon": builder.epsilon, **architecture.head_format.attributes()}
    bottleneck = architecture.draft_bottleneck
    x = builder.project(bottleneck, builder.stream) if bottleneck else builder.stream
    names = builder.add("DraftHead", builder.shared("head"), {"x": x}, attributes)
    outputs = {builder.stream: DRAFT_HIDDEN, names["best"]: DRAFT_BEST, names["probabilities"]: DRAFT_PROBABILITIES}
    return builder.finish(outputs)


def build_encoder(architecture: Architecture) -> Subgraph:
    """Builds the vision encoder's graph. Its outputs, side by side, are what the decoder takes for an image's rows."""
    vision = architecture.vision
    if not vision:
        return Subgraph()
    inputs = {PIXELS: floats(PATCHES, vision.patch_values), PLACES: floats(PATCHES, 4)}
    builder = _Builder(architecture.vision_tensors(), inputs, vision.norm_epsilon, f"{VISION}.")

    def product(spec: DenseSpec, x: str, **wiring: str) -> str:
        attributes = dense_attributes(spec, builder.epsilon)
        return builder.add("DenseLinear", builder.shared(spec.name), {"x": x, **wiring}, attributes)["y"]

    def post_norm(spec: DenseSpec, x: str, residual: str, epsilon: float = builder.epsilon) -> str:
        wiring = {"x": product(spec, x), "norm": builder.shared(f"{spec.name}.post_norm"), "residual": residual}
        attributes = {"epsilon": epsilon, "residual": 1, "gain": 0}
        return builder.add("PostNorm", builder.shared(f"{spec.name}.joined"), wiring, attributes)["y"]

    def joined(spec: DenseSpec, x: str, stream: str) -> str:
        return post_norm(spec, x, stream) if spec.post_norm else product(spec, x, residual=stream)

    is_gemma = int(vision.gemma_layers)
    positions = builder.add("Positions", builder.shared("positions"), {}, {"by_axis": is_gemma})["y"]
    stream = product(vision.patch_projection, PIXELS, residual=positions)
    heads = {"heads": vision.heads, "head_size": vision.head_size, "rope": int(vision.rope), "apart": is_gemma}
    connectors = vision.connectors(architecture.hidden)
    features = [""] * len(connectors)
    for index in range(vision.layers):
        to_heads, out, to_neurons, down = vision.layer_parts(index)
        wiring = {name: product(spec, stream) for name, spec in zip(("qkv", "keys", "values"), to_heads, strict=False)}
        wiring["frequencies"] = builder.shared(AXIS_FREQUENCIES)
        name = builder.shared(f"layers.{index}.attention")
        attributes = heads | {"window": vision.window_of(index), "merge": vision.merge, "epsilon": builder.epsilon}
        stream = joined(out, builder.add("FullAttention", name, wiring, attributes)["y"], stream)
        neurons = ""
        for spec in to_neurons:
            neurons = product(spec, stream, residual=neurons)
        stream = joined(down, neurons, stream)
        for part, (layer, stages) in enumerate(connectors):
            if layer == index:
                features[part] = stream
                for stage in stages:
                    features[part] = product(stage, features[part])
    if to_layers := vision.layer_projection(architecture.hidden):
        padding = builder.shared(f"{to_layers.name}.padding")
        features.append(post_norm(to_layers, features[0], padding, architecture.norm_epsilon))
    return builder.finish({name: f"{VISION}.features.{part}" for part, name in enumerate(features)})


def _tap(layer: int) -> str:
    return f"layers.{layer}.output"


class _Builder:
    """Collects one graph's nodes. `inputs` are those on offer, and the graph keeps the ones that a node takes."""

    def __init__(self, weights: TensorSpecs, inputs: TensorSpecs, epsilon: float, prefix: str = "") -> None:
        self.epsilon = epsilon
        self.stream = ""
        self.reads = ""  # the running count of the bytes of codes that each row has chosen
        self._prefix = prefix
        self._scope = prefix
        self._graph = Subgraph(weights=weights, inputs=inputs)

    def local(self, name: str) -> str:
        return self._scope + name

    def of_layer(self, layer: int, name: str) -> str:
        return f"{self._prefix}layers.{layer}.{name}"

    def shared(self, name: str) -> str:
        return self._prefix + name

    def add(self, op: str, name: str, wiring: Names, attributes: Attributes) -> Names:
        graph = self._graph
        operator = OPERATORS[op]
        names = {}
        given = {}
        for key in operator.inputs_with(attributes):
            names[key] = wiring.get(key) or (self.shared(key) if self.shared(key) in graph.inputs else f"{name}.{key}")
            holder = next(specs for specs in (graph.weights, graph.inputs, graph.activations) if names[key] in specs)
            given[key] = holder[names[key]].shape
        shapes = operator.output_shapes(given, attributes)
        for key, kind in operator.outputs_with(attributes).items():
            names[key] = f"{name}.{key}"
            assert names[key] not in graph.activations, f"Two nodes are named {name}."
            graph.activations[names[key]] = TensorSpec("float32" if kind == "float" else kind, shapes[key])
        graph.calls.append(Call(operator, names, attributes, name))
        return names

    def begin_with(self, names: Names) -> None:
        """Takes the stream and the count of reads from the first node."""
        self.stream = names["y"]
        self.reads = names["reads_out"]

    def add_layer(self, architecture: Architecture, index: int) -> None:
        for block in architecture.layer(index):
            self._scope = f"{self._prefix}{block.prefix}."
            if state := block.state:
                self._graph.states[self.local(block.kind)] = state
                self._graph.inputs.update(prefixed(self.local(block.kind), state.tensors(SLOTS, CAPACITY)))
            block.add_nodes(self)
        self._scope = self._prefix
        self._graph.layer_ends.append(len(self._graph.calls))

    def project(self, projection: Projection, x: str, threshold: str | None = None) -> str:
        name = self.local(projection.name)
        wiring = {"x": x, "reads": self.reads, "residual": self.stream, "threshold": threshold or ""}
        names = self.add("SparseLinear", name, wiring, projection_attributes(projection, self.epsilon))
        self.reads = names["reads_out"]
        if projection.post_norm:
            wiring = {"x": names["y"], "norm": f"{name}.post_norm", "residual": self.stream, "gain": f"{name}.gain"}
            attributes = {"epsilon": self.epsilon, "residual": 1, "gain": int(projection.gain)}
            names = self.add("PostNorm", f"{name}.joined", wiring, attributes)
        if projection.residual:
            self.stream = names["y"]
        return names["y"]

    def finish(self, outputs: Mapping[str, str]) -> Subgraph:
        """Returns the graph. `outputs` gives a public name to each activation that leaves it, beside the states."""
        graph = self._graph
        outputs = {**outputs, **{name: name for name in graph.in_place}}
        calls = [
            replace(call, tensors={key: outputs.get(name, name) for key, name in call.tensors.items()})
            for call in graph.calls
        ]
        used = {name for call in calls for name in call.tensors.values()}
        return Subgraph(
            calls,
            weights={name: spec for name, spec in graph.weights.items() if name in used},
            inputs={name: spec for name, spec in graph.inputs.items() if name in used},
            outputs={public: graph.activations[name] for name, public in outputs.items()},
            activations={name: spec for name, spec in graph.activations.items() if name not in outputs},
            states=graph.states,
            layer_ends=graph.layer_ends,
        )
