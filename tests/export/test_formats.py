"""The default recipe's gated head and scales, and the INT8 cache."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from dsa_edge.backends.ort import OrtBackend
from dsa_edge.evaluate.quality import measure_quality, text_windows
from dsa_edge.evaluate.shapes import as_exported, default_head_rate, default_ladder, default_modes
from dsa_edge.export import pipeline
from dsa_edge.export.model.packed import PackedNetwork
from dsa_edge.ops.graph import make_graph
from dsa_edge.runtime.tokenizer import Tokenizer
from tests.support.tiny import TEXT, Listening, save_checkpoint


def test_a_new_bundle_has_the_small_formats_and_each_rung_its_head_rate(bundle):
    architecture, ladder = bundle.manifest.architecture, bundle.manifest.ladder
    formats = (
        architecture.head_format.scale_type,
        architecture.cache_type,
        architecture.gated_head,
        architecture.head_buckets,
    )
    assert formats == ("int8", "int8", True, 4096)
    assert (ladder[0].head_threshold, ladder[0].head_rate) == (0, 1)
    assert [rung.head_rate for rung in ladder[1:]] == pytest.approx([0.84, 0.69, 0.59, 0.45, 0.4], abs=0.09)
    quality = measure_quality(bundle, text_windows(bundle, TEXT, 64, 8), bundle.manifest.sparsity(), "onnxruntime")
    assert quality.head_rate == pytest.approx(0.6, abs=0.05)


def test_the_torch_head_is_the_gated_lowering(bundle):
    architecture = bundle.manifest.architecture.with_options(head_buckets=16)
    hidden, threshold = (
        np.random.default_rng(0).normal(size=(9, 96)).astype(np.float32),
        bundle.manifest.ladder[3].head_threshold,
    )
    backend = OrtBackend(make_graph(architecture, bundle.graph.weights), 8, exact=True)
    got = PackedNetwork(bundle.graph.weights, architecture).two_stage_logits(torch.tensor(hidden), threshold)
    np.testing.assert_allclose(got, backend.logits(hidden, threshold), atol=1e-4)
    assert np.abs(got.numpy() - backend.logits(hidden)).max() > 0.1


def test_a_model_with_a_huge_channel_in_its_keys_keeps_an_fp16_cache(quick_recipe, tmp_path):
    def skew(layers):
        for layer in layers:  # channels 0 and 16 of a head turn together
            layer.self_attn.k_proj.weight[::16] *= 200
            layer.self_attn.q_proj.weight[::16] /= 200

    save_checkpoint(tmp_path / "model", edit=skew)
    (recipe := tmp_path / "r.yaml").write_text(Path(quick_recipe).read_text() + "cache: int8\n")
    manifest = pipeline.export(str(tmp_path / "model"), tmp_path / "out", str(recipe), progress=(heard := Listening()))
    assert manifest.architecture.cache_type == "float16" and "The cache stays FP16" in "".join(heard.notes)


def test_a_released_quantized_folder_still_takes_a_recipe_and_keeps_its_formats(tmp_path):
    folder = Path(__file__).parent.parent / "bundle/released/quantized-1"
    then = pipeline.Quantized.load(folder).provenance.recipe
    (tmp_path / "r.yaml").write_text(json.dumps(then | {"router": then["router"] | {"steps": 1}}))
    architecture = pipeline.export(str(folder), tmp_path / "out", str(tmp_path / "r.yaml")).architecture
    assert (architecture.head_format.scale_type, architecture.cache_type, architecture.gated_head) == (
        "float16",
        "float16",
        False,
    )


def test_random_shapes_take_the_default_recipe_s_formats_and_rates():
    assert as_exported("llama-3.2-1b").cache_type == "int8"
    assert (default_modes()["adaptive"].rate, default_modes(tuned=True)["adaptive"].rate) == (0.62, 0.62)
    assert default_ladder(tuned=True) == [1, 0.85, 0.72, 0.62, 0.486, 0.4]
    assert (default_head_rate(0.45), default_head_rate(1)) == (0.4, 1)


def test_the_1b_shape_reads_520_mb_in_adaptive_with_an_int8_cache():
    architecture = as_exported("llama-3.2-1b", "int8")
    assert architecture.bits == pytest.approx(5, abs=0.001)
    assert 515e6 < architecture.weight_bytes_read(0.62, 0.585) + architecture.state_bytes_read(512, 2048) < 525e6


def test_eval_takes_chats_through_the_template(bundle, tmp_path):
    (tmp_path / "chats.jsonl").write_text('{"messages": [{"role": "user", "content": "Hi"}]}\n' * 2)
    chat = [256, *Tokenizer(bundle.text, {}).encode_plain("user\nHi"), 257]
    assert text_windows(bundle, tmp_path / "chats.jsonl", 9).tolist() == [chat, chat]
