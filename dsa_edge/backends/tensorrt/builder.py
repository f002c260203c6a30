"""Parsing model.onnx and building an engine."""

import json
import os
import sys
import tempfile
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import onnx
from onnx import helper

from dsa_edge.backends.memory import MIN_CONTEXT, available_host_bytes, megabytes
from dsa_edge.backends.plan import MAX_LOGIT_ROWS, PREFILL_ROWS
from dsa_edge.backends.stepping import MAX_SLOTS
from dsa_edge.backends.tensorrt import library
from dsa_edge.backends.tensorrt.process import run_child
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.builder import LOGIT_ROWS, ROWS, SLOTS, capacities, decoder_alone
from dsa_edge.ops.operator import DOMAIN, OPSET
from dsa_edge.ops.registry import OPERATORS

PREFILL, DECODE = 0, 1  # the engine's optimization profiles
_ROWS = {  # least, usual, most
    PREFILL: {ROWS: (2, 2, PREFILL_ROWS), LOGIT_ROWS: (1, 1, MAX_LOGIT_ROWS)},
    DECODE: {ROWS: (1, 1, 1), LOGIT_ROWS: (1, 1, 1)},
}
_MAX_ELEMENTS = 2**31 - 1  # in one of TensorRT's tensors


# What JetPack 6's builder takes whatever the model, mostly for TensorRT's own library of kernels.
BUILDER_BYTES = 1400 * 10**6


def check_builder_memory(reserve: int = 0) -> None:
    """Refuse now, or Linux may make room for the builder by killing one of the robot's other programs."""
    if (free := available_host_bytes()) - reserve < BUILDER_BYTES:
        reserved = f", of which {megabytes(reserve)} is reserved" if reserve else ""
        raise DsaEdgeError(
            f"TensorRT's builder needs about {megabytes(BUILDER_BYTES)} whatever the model, but {megabytes(free)} is "
            f"free{reserved}. Stop other programs and run `dsa-edge build`. --backend cuda needs no engine."
        )


def build_engine(model: onnx.ModelProto, max_context: int) -> tuple[bytes, dict[str, int]]:
    """The engine, and how many layers of each plugin it was parsed into.

    A child process builds it: that returns all of the builder's memory, and a crash is only an error.
    """
    check_builder_memory()
    with tempfile.TemporaryDirectory() as name:
        scratch, environment = Path(name), dict(os.environ)
        if (rtx := find_spec("tensorrt_rtx_libs")) and rtx.origin:
            # Its parser opens the library by a name that its wheel lacks, and aborts without it.
            (scratch / "libtensorrt_rtx.so").symlink_to(Path(rtx.origin).with_name("libtensorrt_rtx.so.1"))
            environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [name, os.getenv("LD_LIBRARY_PATH")]))
        graph = _engine_graph(model).SerializeToString()
        run_child("The engine's builder", child, [name, str(max_context)], graph, environment)
        return (scratch / "engine").read_bytes(), json.loads((scratch / "layers").read_text())


def child() -> None:
    """Takes the graph on stdin, and a folder for its results and the longest context as arguments."""
    scratch = Path(sys.argv[1])
    try:
        engine, layers = _build(onnx.load_from_string(sys.stdin.buffer.read()), int(sys.argv[2]))
    except DsaEdgeError as error:
        sys.exit(str(error))
    (scratch / "engine").write_bytes(engine)
    (scratch / "layers").write_text(json.dumps(layers))


def _engine_graph(source: onnx.ModelProto) -> onnx.ModelProto:
    """The graph with its weights turned into inputs, so that neither builder nor engine holds them.

    An engine runs all its nodes at every call, so the draft layer and the vision encoder stay outside it.
    """
    model = decoder_alone(source)
    graph = model.graph
    graph.input.extend(helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in graph.initializer)
    del graph.initializer[:]
    for node in graph.node:
        optional = OPERATORS[node.op_type].optional if node.op_type in OPERATORS else ()  # the parser names any other
        absent = set(optional) - {attribute.name for attribute in node.attribute}
        node.attribute.extend(helper.make_attribute(name, 0) for name in sorted(absent))
        node.attribute.append(helper.make_attribute("plugin_namespace", DOMAIN))
        node.attribute.append(helper.make_attribute("plugin_version", str(OPSET)))
    return model


def _build(model: onnx.ModelProto, max_context: int) -> tuple[bytes, dict[str, int]]:
    from dsa_edge.backends.tensorrt.plugins import launching, trt

    builder = trt.Builder(library.log())
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, library.log())
    parsed = parser.parse(model.SerializeToString())
    library.log().errors += [" ".join(str(parser.get_error(i)).split()) for i in range(parser.num_errors)]
    library.checked(parsed, "parse the graph")
    operators = {node.name: node.op_type for node in model.graph.node}
    layers = Counter(
        operators.get(layer.name, layer.name) if layer.type == trt.LayerType.PLUGIN_V3 else layer.type.name
        for layer in map(network.get_layer, range(network.num_layers))
    )

    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    config.max_aux_streams = 0
    shapes = [value.type.tensor_type.shape.dim for value in model.graph.input]
    widest = max(dims[1].dim_value * dims[3].dim_value for dims in shapes if dims[0].dim_param == SLOTS)
    slots = min(max(_MAX_ELEMENTS // (widest * max_context), 1), MAX_SLOTS)
    caches = {name: (MIN_CONTEXT, MIN_CONTEXT, most) for name, most in capacities(model, max_context).items()}
    for rows in _ROWS.values():
        # There is nothing to tune, so the usual sizes are the least: the builder allocates by them.
        sizes = {**rows, SLOTS: (1, 1, slots), **caches}
        profile = builder.create_optimization_profile()
        for value in model.graph.input:
            dims = value.type.tensor_type.shape.dim
            if any(dim.dim_param for dim in dims):
                ranges = [sizes.get(dim.dim_param, (dim.dim_value,) * 3) for dim in dims]
                profile.set_shape(value.name, *zip(*ranges, strict=True))
        config.add_optimization_profile(profile)
    with launching(None):
        return bytes(library.checked(builder.build_serialized_network(network, config), "build the engine")), layers
