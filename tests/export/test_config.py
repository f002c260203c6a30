"""What export makes of the keys in config.json."""

import pytest
import torch
import transformers

from dsa_edge import DsaEdgeError
from dsa_edge.description.cache import CacheLayout
from dsa_edge.export import pipeline
from dsa_edge.export.source.checkpoint import open_checkpoint
from tests.support.tiny import Listening, edit_json, save_checkpoint

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}

# A key, a value that changes the arithmetic, and one that does not.
KEYS = [
    ("no_rope_layers", [1, 0], [1, 1]),
    ("no_rope_layer_interval", 2, 4),
    ("final_logit_softcapping", 30.0, None),
    ("attn_logit_softcapping", 50.0, 0),
    ("embedding_multiplier", 12.0, 1.0),
    ("residual_multiplier", 0.22, 1),
    ("attention_multiplier", 1.0, 0.1767767),
    ("logits_scaling", 8, 1),
    ("logit_scale", 0.0625, 1.0),
    ("scale_emb", 12, 1),
    ("query_pre_attn_scalar", 256, 32),
    ("clip_qkv", 8.0, None),
    ("hidden_activation", "gelu_pytorch_tanh", "silu"),
    ("use_qk_norm", True, False),
    ("use_parallel_residual", True, False),
    ("is_causal", False, True),
    ("sliding_window", 639, 640),
    ("attention_chunk_size", 64, 8192),
    ("rope_local_base_freq", 500.0, 10000),
    ("rope_traditional", True, False),
    ("partial_rotary_factor", 0.5, 1.0),
    ("layer_norm_eps", 1e-3, 1e-6),
    ("num_local_experts", 8, 0),
    ("per_layer_config", {"1": {"rms_norm_eps": 1}}, {}),
    ("transformers_weights", "tuned.safetensors", "model.safetensors"),
    ("rope_parameters.llama_4_scaling_beta", 0.1, 0),
    ("rope_parameters.full_attention", {"rope_theta": 1e6}, None),
    ("rope_scaling.attention_factor", 1.2, 1.0),
    ("rope_scaling.mrope_section", [4, 6, 6], None),
    ("rope_scaling.alpha", 1000.0, 1),
]

# What published checkpoints carry beside their sizes.
REAL = {
    "Llama 3.2": {"pretraining_tp": 1, "attention_dropout": 0.0, "_name_or_path": "a/b", "eos_token_id": [1, 2]},
    "Unsloth's copy": {"unsloth_fixed": True, "unsloth_version": "2025.3", "pad_token_id": 4, "torch_dtype": "float16"},
    "SmolLM2": {"is_llama_config": True, "rope_interleaved": False, "transformers.js_config": {"kv_cache_dtype": {}}},
    "Mistral": {"model_type": "mistral", "sliding_window": None, "use_cache": True},
    "Qwen2.5": {
        "model_type": "qwen2",
        "max_window_layers": 21,
        "sliding_window": 128,
        "use_sliding_window": False,
        "use_mrope": False,
    },
    "Qwen3": {"model_type": "qwen3", "layer_types": ["full_attention"] * 2, "rope_scaling": None, "use_qk_norm": True},
}


def unknown_keys(folder, **changes):
    edit_json(folder / "config.json", **changes)
    return open_checkpoint(str(folder)).config.unknown_keys()


@pytest.mark.parametrize(("key", "harmful", "harmless"), KEYS)
def test_a_key_is_refused_by_name_only_where_it_changes_the_arithmetic(checkpoint_copy, key, harmful, harmless):
    def setting(value):
        section, _, inner = key.partition(".")
        return {section: {inner: value} if inner else value}

    with pytest.raises(DsaEdgeError, match=f"has {key} = "):
        unknown_keys(checkpoint_copy, **setting(harmful))
    assert unknown_keys(checkpoint_copy, **setting(harmless)) == []


@pytest.mark.parametrize("model", REAL)
def test_the_keys_of_real_checkpoints_are_all_known(checkpoint_copy, model):
    assert unknown_keys(checkpoint_copy, **REAL[model]) == []


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": {}, "rope_parameters": {"rope_type": "default", "rope_theta": 777.0}},
        {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}, "original_max_position_embeddings": 256},
    ],
)
def test_rope_settings_in_two_places_are_read_as_transformers_reads_them(checkpoint_copy, changes):
    edit_json(checkpoint_copy / "config.json", **changes)
    expected = transformers.AutoModelForCausalLM.from_pretrained(checkpoint_copy).model.rotary_emb.inv_freq
    torch.testing.assert_close(
        open_checkpoint(str(checkpoint_copy)).load().layers[0].blocks[0].weights["rope.frequencies"], expected
    )


def test_a_rope_base_that_would_be_lost_is_refused(checkpoint_copy):
    with pytest.raises(DsaEdgeError, match=r"rope_parameters\.rope_theta = 777"):
        unknown_keys(checkpoint_copy, rope_scaling=LLAMA3, rope_parameters={"rope_theta": 777.0})


def test_the_kernels_limits():
    def why_no_kernels(*sizes):
        return CacheLayout(*sizes).why_no_kernels()

    assert why_no_kernels(32, 2, 256) is None
    assert "has 17 of size 128" in why_no_kernels(34, 2, 128) and "has 1 of size 272" in why_no_kernels(2, 2, 272)


@pytest.mark.parametrize(("heads", "size"), [(1, 288), (32, 16)])
def test_sizes_that_the_kernels_refuse_are_said_first_and_still_export(tmp_path, quick_recipe, heads, size):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": 1, "head_dim": size, "num_hidden_layers": 1}
    save_checkpoint(tmp_path / "model", hidden_size=32, intermediate_size=32, **sizes)
    for step, source, output in ((pipeline.quantize, "model", "packed"), (pipeline.export, "packed", "bundle")):
        done = step(str(tmp_path / source), tmp_path / output, quick_recipe, progress=(progress := Listening()))
        first = next(event for event in progress.events if not event.startswith("Computing on"))
        assert "--backend onnxruntime" in first and f"has {heads} of size {size}" in first
        assert done.architecture.blocks[0].head_size == size
