"""Parsing model.onnx and building an engine."""

import json
import math
import os
import sys
import tempfile
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import TypeAlias

import onnx
from onnx import helper

from dsa_edge.backends.backend import MAX_SLOTS
from dsa_edge.backends.memory import MIN_CONTEXT, available_host_bytes, megabytes
from dsa_edge.backends.plan import MAX_LOGIT_ROWS, most_rows
from dsa_edge.backends.tensorrt import library
from dsa_edge.backends.tensorrt.process import run_child
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.builder import LOGIT_ROWS, SLOTS
from dsa_edge.ops.graph import Graph, declared, onnx_model
from dsa_edge.ops.operator import DOMAIN, OPSET
from dsa_edge.ops.step import ROWS

Ranges: TypeAlias = dict[str, tuple[int, int, int]]  # of symbolic sizes: the least, the usual and the most

PREFILL, DECODE = range(2)  # the engine's optimization profiles
_MAX_ELEMENTS = 2**31 - 1  # in one of TensorRT's tensors


# What JetPack 6's builder takes whatever the model, mostly for TensorRT's own library of kernels.
BUILDER_BYTES = 1400 * 10**6


def check_builder_memory(reserve: int = 0) -> None:
    """Refuses a build that does not fit, or Linux may make room for it by killing one of the robot's programs."""
    if (free := available_host_bytes()) - reserve < BUILDER_BYTES:
        reserved = f", of which {megabytes(reserve)} is reserved" if reserve else ""
        raise DsaEdgeError(
            f"TensorRT's builder needs about {megabytes(BUILDER_BYTES)} whatever the model, but {megabytes(free)} is "
            f"free{reserved}. Stop other programs and run `dsa-edge build`. --backend cuda needs no engine."
        )


def build_engine(graph: Graph) -> tuple[bytes, dict[str, int]]:
    """Returns the engine, and how many layers of each plugin it was parsed into.

    A child process builds it: that returns all of the builder's memory, and a crash is only an error.
    """
    check_builder_memory()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        environment = dict(os.environ)
        if (rtx := find_spec("tensorrt_rtx_libs")) and rtx.origin:
            # Its parser opens the library by a name that its wheel lacks, and aborts without it.
            (scratch / "libtensorrt_rtx.so").symlink_to(Path(rtx.origin).with_name("libtensorrt_rtx.so.1"))
            environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [name, os.getenv("LD_LIBRARY_PATH")]))
        model = engine_graph(graph).SerializeToString()
        run_child("The engine's builder", child, [name, json.dumps(_profiles(graph))], model, environment)
        return (scratch / "engine").read_bytes(), json.loads((scratch / "layers").read_text())


def child() -> None:
    """Builds the graph on stdin. Its arguments are a folder for the results, and each profile's ranges."""
    scratch = Path(sys.argv[1])
    try:
        engine, layers = _build(onnx.load_from_string(sys.stdin.buffer.read()), json.loads(sys.argv[2]))
    except DsaEdgeError as error:
        sys.exit(str(error))
    (scratch / "engine").write_bytes(engine)
    (scratch / "layers").write_text(json.dumps(layers))


def engine_graph(graph: Graph) -> onnx.ModelProto:
    """Returns the decoder with its weights as inputs, so that neither builder nor engine holds them.

    An engine runs all its nodes at every call, so the draft layer and the vision encoder stay outside it.
    """
    model = onnx_model(graph.decoder)
    model.graph.input.extend(declared(graph.decoder.weights))
    for node in model.graph.node:
        node.attribute.append(helper.make_attribute("plugin_namespace", DOMAIN))
        node.attribute.append(helper.make_attribute("plugin_version", str(OPSET)))
    return model


def _profiles(graph: Graph) -> list[Ranges]:
    """Returns the ranges of PREFILL and of DECODE."""
    prefill = {ROWS: (2, 2, most_rows(graph.architecture)), LOGIT_ROWS: (1, 1, MAX_LOGIT_ROWS)}
    decode = {ROWS: (1, 1, 1), LOGIT_ROWS: (1, 1, 1)}
    return [rows | _state_ranges(graph) for rows in (prefill, decode)]


def _state_ranges(graph: Graph) -> Ranges:
    """Returns the sizes that the states may have. There is nothing to tune, so the usual are the least."""
    context = graph.architecture.max_context
    specs = [spec for state in graph.decoder.states.values() for spec in state.tensors(1, context).values()]
    slots = min(max(_MAX_ELEMENTS // max(math.prod(spec.shape) for spec in specs), 1), MAX_SLOTS)
    capacities = {name: (MIN_CONTEXT, MIN_CONTEXT, most) for name, most in graph.capacities(context).items()}
    return {SLOTS: (1, 1, slots), **capacities}


def _build(model: onnx.ModelProto, profiles: list[Ranges]) -> tuple[bytes, dict[str, int]]:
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
    for sizes in profiles:
        profile = builder.create_optimization_profile()
        for value in model.graph.input:
            dims = value.type.tensor_type.shape.dim
            if any(dim.dim_param for dim in dims):
                ranges = [sizes.get(dim.dim_param, (dim.dim_value,) * 3) for dim in dims]
                profile.set_shape(value.name, *zip(*ranges, strict=True))
        config.add_optimization_profile(profile)
    with launching(None):
        return bytes(library.checked(builder.build_serialized_network(network, config), "build the engine")), layers
