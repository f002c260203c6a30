import math

import numpy as np
import pytest
import torch
import transformers

from dsa_edge.backends.ort import OrtBackend
from dsa_edge.evaluate.divergence import Divergence
from dsa_edge.evaluate.quality import measure_quality, text_windows
from dsa_edge.evaluate.shapes import SHAPES, random_graph, transformer
from dsa_edge.evaluate.speed import Benchmark
from dsa_edge.evaluate.windows import spread_windows
from dsa_edge.ops.step import Sparsity
from tests.support.tiny import TEXT


def test_divergence_of_known_distributions():
    total = Divergence()
    total.add(np.log([[0.75, 0.25]] * 40), np.log([[0.6, 0.4], [0.2, 0.8]] * 20) + 9, np.zeros(40, int))
    pairs = [0.75 * math.log(0.75 / q) + 0.25 * math.log(0.25 / (1 - q)) for q in (0.6, 0.2)]
    assert (total.kl, total.top1) == pytest.approx((sum(pairs) / 2, 0.5))
    assert (total.perplexity, total.reference_perplexity) == pytest.approx((0.12**-0.5, 1 / 0.75))


def test_windows_reach_from_the_first_token_to_the_last():
    assert spread_windows(range(12), 3, 3, [99]).tolist() == [[99, 0, 1], [99, 5, 6], [99, 10, 11]]


def test_the_reference_perplexity_is_transformers_own(bundle, checkpoint):
    windows = text_windows(bundle, TEXT, 300, 2)
    quality = measure_quality(bundle, windows, Sparsity(), "onnxruntime")
    loss = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)(
        torch.tensor(windows), labels=torch.tensor(windows)
    ).loss
    assert quality.reference_perplexity == pytest.approx(loss.exp().item(), rel=1e-4)
    assert (quality.tokens, quality.activation_rate) == (598, 1)
    assert 0 < quality.kl < measure_quality(bundle, windows, Sparsity(0, 16), "onnxruntime").kl


def test_the_shapes_have_their_models_parameters():
    sizes = {name: model.stored_weights + model.vocabulary * model.hidden for name, model in SHAPES.items()}
    published = {"llama-3.2-1b": 1.236e9, "smollm2-1.7b": 1.711e9, "qwen3-1.7b": 1.721e9, "gemma-3-1b": 1.0e9}
    published["qwen3.5-2b"] = 1.880e9  # without its encoder, and the 1.7 million that are kept in FP32
    published["gemma-4-e2b"] = 2.266e9  # without its encoders, and its per-layer embeddings and their projection
    published["qwen3-30b-a3b"] = 30.532e9 - 0.311e9 - 0.013e9  # without its untied head and its experts' routers
    assert sizes == pytest.approx(published, rel=1e-3)


def test_random_weights_get_a_threshold_for_the_rate_asked():
    graph = random_graph(transformer(128, (8, 8, 64), [256] * 2, 500))
    benchmark = Benchmark(OrtBackend(graph, 60), 500, 40)
    speed = benchmark.measure(Sparsity(benchmark.fit_threshold(0.7, 20)), 20, 3)
    assert speed.activation_rate == pytest.approx(0.7, abs=0.015)
    assert (speed.context, speed.tokens_per_s) == (40, sorted(speed.runs)[1])
