import numpy as np
import onnxruntime
import pytest

from dsa_edge.backends.ort import OrtBackend
from tests.support.operators import assert_close

TOKENS = np.random.default_rng(0).integers(256, size=300).tolist()


def test_scoring_a_window_equals_decoding_it(bundle):
    backend = OrtBackend(bundle.graph, bundle.manifest.architecture, 300, exact=True)
    sparsity = bundle.manifest.sparsity(attention_budget=32)
    hidden, rates = backend.score(TOKENS, 290, sparsity)
    backend.prefill(TOKENS[:290], 0)
    logits, counted = zip(*(backend.decode(TOKENS[i], i, sparsity) for i in range(290, 300)), strict=True)
    assert_close(np.array(logits), backend.logits(hidden[290:]), 1e-4)
    assert list(counted) == rates[290:].tolist()
    assert set(rates[:290]) == {1} and max(counted) < 0.85


def test_int8_inputs_stay_close_to_the_exact_lowering(bundle):
    fast, exact = (OrtBackend(bundle.graph, bundle.manifest.architecture, 300, exact) for exact in (False, True))
    assert_close(fast.prefill(TOKENS, 0), exact.prefill(TOKENS, 0), 0.03)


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
    assert OrtBackend(bundle.graph, bundle.manifest.architecture, 8).device == device
    assert asked == [both, both]
    assert ("did not start" in caplog.text) != starts
