import os
import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

from dsa_edge.backends.ort import OrtBackend
from dsa_edge.backends.running import prefill, score
from dsa_edge.bundle.store import open_bundle
from dsa_edge.ops.lowering import Lowering
from dsa_edge.ops.step import Sparsity
from tests.support.operators import assert_close
from tests.support.rows import decode

TOKENS = np.random.default_rng(0).integers(256, size=300).tolist()


def all_nodes(model):
    nodes = list(model.graph.node)
    for node in nodes:  # which grows by each branch's nodes
        nodes += [inner for attribute in node.attribute for inner in attribute.g.node]
    return nodes


def test_scoring_a_window_equals_decoding_it(bundle):
    """In an INT8 cache, rounding could move a key by a whole level."""
    backend = OrtBackend(open_bundle(bundle.path, "fp16").graph, 300, exact=True)
    sparsity = bundle.manifest.sparsity(attention_budget=32)
    hidden, rates = score(backend, TOKENS, 290, sparsity)
    prefill(backend, TOKENS[:290], 0)
    logits, counted = zip(*(decode(backend, TOKENS[i], i, sparsity) for i in range(290, 300)), strict=True)
    assert_close(np.array(logits), backend.logits(hidden[290:]), 1e-4)
    assert list(counted) == rates[290:].tolist()
    assert set(rates[:290]) == {1} and max(counted) < 0.85


def test_a_bias_is_added_after_the_product_and_the_cpu_fuses_it_again(bundle, monkeypatch, tmp_path):
    """The CUDA provider of ONNX Runtime 1.23 throws when MatMulNBits has a bias."""
    given, start = [], onnxruntime.InferenceSession

    def saving(model, options, providers):
        given.append(onnx.load_from_string(model))
        options.optimized_model_filepath = str(tmp_path / f"{len(given)}.onnx")
        return start(model, options, providers=providers)

    monkeypatch.setattr(onnxruntime, "InferenceSession", saving)
    OrtBackend(bundle.graph, 8)
    for models, inputs in (
        (given, 3),
        ([onnx.load(path, load_external_data=False) for path in tmp_path.glob("*.onnx")], 6),
    ):
        products = [node for model in models for node in all_nodes(model) if node.op_type == "MatMulNBits"]
        # Each projection has a second product, for the inputs that skip their second plane. That one has no bias.
        assert Counter(len(node.input) for node in products) == Counter([inputs] * 9 + [3] * 8)


def test_the_cache_is_read_in_place_and_no_operator_takes_it_whole_but_a_product(bundle, monkeypatch):
    backend = OrtBackend(bundle.graph, 300)
    prefill(backend, TOKENS[:290], 0)
    fed, run = {}, backend._layers.run
    monkeypatch.setattr(backend._layers, "run", lambda inputs: fed.update(inputs) or run(inputs))
    decode(backend, 3, 290, Sparsity(0.1, 32))
    for name, (cache, _) in backend._stores.items():
        assert len(fed[name]) == 291 and fed[name].flags.c_contiguous and np.shares_memory(fed[name], cache)

    lowering, call = Lowering(bundle.graph.weights, False), next(c for c in bundle.graph.decoder.calls if c.in_place)
    call.operator.lower(lowering, call.tensors, call.attributes)
    nodes = all_nodes(lowering.model([], []))
    assert {node.op_type for node in nodes if set(node.input) & set(backend._stores)} == {
        "FusedMatMul",
        "Shape",
        "Flatten",
        "Slice",
    }


def test_telemetry_is_off_before_onnx_runtime_is_imported():
    code = "import os, sys, dsa_edge; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment).split() == [b"1", b"False"]


def test_int8_inputs_stay_close_to_the_exact_lowering(bundle):
    fast, exact = (OrtBackend(bundle.graph, 300, exact) for exact in (False, True))
    assert_close(prefill(fast, TOKENS, 0), prefill(exact, TOKENS, 0), 0.03)


@pytest.mark.parametrize(("starts", "device"), [(True, "GPU (CUDA provider)"), (False, "CPU")])
def test_the_cuda_provider_is_asked_for_and_a_fall_to_the_cpu_is_reported(bundle, monkeypatch, caplog, starts, device):
    asked, both = [], ["CUDAExecutionProvider", "CPUExecutionProvider"]

    class StandIn(onnxruntime.InferenceSession):
        def __init__(self, model, options, providers):
            asked.append(providers)
            super().__init__(model, options, providers=both[1:])

        def get_providers(self):
            return both if starts else both[1:]

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["TensorrtExecutionProvider", *both])
    monkeypatch.setattr(onnxruntime, "InferenceSession", StandIn)
    assert OrtBackend(bundle.graph, 8).device == device
    assert asked == [both, both]
    assert ("did not start" in caplog.text) != starts
