"""A prompt's products in INT8: which projections export gives them to, and what a whole model then computes."""

import numpy as np
import pytest
import torch

from dsa_edge.backends.ort import OrtBackend
from dsa_edge.backends.running import advance, prefill
from dsa_edge.description.weights import WeightFormat
from dsa_edge.evaluate.shapes import random_graph, random_tensors
from dsa_edge.export.compression.int8_prefill import choose_int8_prefill, with_int8_encoder
from dsa_edge.export.model.gate import Gate
from dsa_edge.export.model.packed import Simulation
from dsa_edge.export.sparsity.ladder import divergences
from dsa_edge.export.vision.encoder import Encoder, frame_side
from dsa_edge.ops.graph import make_graph
from dsa_edge.ops.step import Span
from dsa_edge.progress import SILENT
from tests.support.states import CONTEXT, MODELS

WINDOWS = torch.from_numpy(np.random.default_rng(0).integers(45, size=(2, 70)))
TOKENS = WINDOWS[0].tolist()


def with_int8_scales(kind):
    return MODELS[kind].with_options(format=WeightFormat(scale_type="int8"), fine=()).with_bits(5)


def kl_in_int8(model, names):
    exact, rounded = Gate(0.0), Gate(0.0, in_int8=names)
    model.run(WINDOWS, [exact, rounded], "")
    return divergences(model, exact, [rounded])[0]


def test_a_projection_whose_outlier_drowns_its_other_inputs_keeps_fp16():
    architecture = with_int8_scales("cache")
    tensors = random_tensors(architecture)
    everything = list(architecture.projections)
    limit = 2 * kl_in_int8(Simulation(tensors, architecture, SILENT), everything)
    assert sorted(choose_int8_prefill(Simulation(tensors, architecture, SILENT), WINDOWS, limit)) == sorted(everything)

    form = architecture.blocks[0].format
    first = tensors["layers.1.qkv.order"][0]
    tensors["layers.1.qkv.mean"][0] = -300  # which the bias takes back, so the exact model is the same
    tensors["layers.1.qkv.bias"] -= 300 * form.matrix(tensors, "layers.1.qkv")[first]
    model = Simulation(tensors, architecture, SILENT)
    chosen = choose_int8_prefill(model, WINDOWS, limit)
    assert "layers.1.qkv" not in chosen and architecture.with_int8_prefill(chosen).int8_share > 0.7
    assert kl_in_int8(model, chosen) <= limit < kl_in_int8(model, everything)


def test_none_takes_int8_at_a_limit_of_zero_or_with_fp16_scales():
    for architecture, limit in (with_int8_scales("cache"), 0), (MODELS["cache"], 1):
        model = Simulation(random_tensors(architecture), architecture, SILENT)
        assert choose_int8_prefill(model, WINDOWS, limit) == []


@pytest.mark.parametrize("kind", ["cache", "experts"])
def test_a_prompt_in_int8_is_close_and_has_the_same_bits_at_any_cut(kind, start_backend):
    plain = with_int8_scales(kind)
    backend = start_backend(random_graph(plain.with_int8_prefill(plain.projections)), CONTEXT, slots=2)
    exact = start_backend(random_graph(plain), CONTEXT)
    prompt = Span(TOKENS, 0, logits=range(len(TOKENS)))
    rounded, expected = (advance(one, prompt, prefill=True).logits for one in (backend, exact))
    errors = np.linalg.norm(rounded - expected, axis=1) / np.linalg.norm(expected, axis=1)
    usual = np.quantile(errors, 0.8)  # in a few rows, rounding changes the choice of an expert
    assert errors.max() == 0 if isinstance(backend, OrtBackend) else 1e-3 < usual < 0.05, errors
    whole = prefill(backend, TOKENS)
    for cached, length in (0, 3), (3, 45), (45, len(TOKENS)):
        last = prefill(backend, TOKENS[:length], cached, 1)
    np.testing.assert_array_equal(last, whole)

    scored = Span(TOKENS[:20], 0, logits=[19])  # as `eval` runs its rows
    np.testing.assert_array_equal(advance(backend, scored).logits, advance(exact, scored).logits)


@pytest.fixture(scope="module")
def encoder(seeing):
    """A vision-language model's tensors and description, and a frame for it."""
    architecture = seeing.manifest.architecture
    side = frame_side(architecture.vision)
    frame = np.random.default_rng(0).integers(256, size=(side, side, 3), dtype=np.uint8)
    return {name: array.copy() for name, array in seeing.graph.weights.items()}, architecture, frame


def test_an_encoder_in_int8_is_close_on_a_gpu_and_exact_in_the_lowering(encoder, start_backend):
    tensors, architecture, frame = encoder
    rounding = with_int8_encoder(tensors, architecture, frame, SILENT)
    assert len(rounding.vision.int8_rows) == 4 * architecture.vision.layers
    backend = start_backend(make_graph(rounding, tensors), 64)
    expected = Encoder.of_bundle(tensors, architecture)(frame).flatten(1).numpy()
    error = np.linalg.norm(backend.encode(frame) - expected) / np.linalg.norm(expected)
    assert error < 1e-4 if isinstance(backend, OrtBackend) else 2e-3 < error < 0.06


def test_an_encoders_product_whose_outlier_drowns_its_other_inputs_keeps_fp16(encoder):
    tensors, architecture, frame = encoder
    name = "vision.layers.0.up"
    tensors = tensors | {f"{name}.{key}": tensors[f"{name}.{key}"].copy() for key in ("norm_bias", "levels")}
    tensors[f"{name}.norm_bias"][0] = 1000
    tensors[f"{name}.levels"].view(np.uint8)[:, 0] = 128  # so that the exact product ignores it
    chosen = with_int8_encoder(tensors, architecture, frame, SILENT).vision.int8_rows
    assert "layers.0.up" not in chosen and len(chosen) >= 4 * architecture.vision.layers - 2
