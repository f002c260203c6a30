"""Each family's config and tensors are read as transformers reads them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from dsa_edge import DsaEdgeError
from dsa_edge.backends.check import check_outputs
from dsa_edge.backends.ort import OrtBackend
from dsa_edge.bundle.profiles import read_profiles
from dsa_edge.bundle.store import open_bundle
from dsa_edge.description.blocks.attention import Attention
from dsa_edge.description.tensors import total_bytes
from dsa_edge.evaluate import reference
from dsa_edge.evaluate.profiling import add_profile
from dsa_edge.evaluate.shapes import SHAPES
from dsa_edge.export import pipeline
from dsa_edge.export.compression.importance import recover
from dsa_edge.export.device import generator
from dsa_edge.export.families import FAMILIES
from dsa_edge.export.families.llama import FULL, SLIDING
from dsa_edge.export.model.linear import Linear
from dsa_edge.export.preview import preview, source_architecture
from dsa_edge.export.recipe import load_recipe
from dsa_edge.export.source.checkpoint import open_checkpoint
from dsa_edge.export.source.parity import check_parity
from dsa_edge.runtime.tokenizer import Tokenizer
from tests.support import adapters
from tests.support.families import (
    GEMMA,
    GEMMA4,
    GEMMA_ROPE,
    GRANITE,
    LFM2,
    LONG,
    MULTIPLIERS,
    PHI,
    QWEN35,
    YARN,
    as_gemma_4_is_trained,
)
from tests.support.tiny import TEXT, Listening, byte_tokenizer, edit_json, save_checkpoint

pytestmark = pytest.mark.usefixtures("one_draft_pass")

TOKENS = torch.randint(256, (1, 100), generator=torch.Generator().manual_seed(0))
PARTIAL = {"rope_theta": 1e4, "partial_rotary_factor": 0.75}
SMOL = {"family": "smollm3", "pad_token_id": 258}
MODELS = {
    "smollm3, listed": {**SMOL, "no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 9},
    "mistral, sliding": {"family": "mistral", "sliding_window": 17},
    "ministral": {"family": "ministral", "sliding_window": 17, "layer_types": [FULL, SLIDING]},
    "qwen2, sliding": {"family": "qwen2", "use_sliding_window": True, "sliding_window": 30, "max_window_layers": 1},
    "qwen2, YaRN": {"family": "qwen2", "rope_parameters": YARN | {"beta_fast": 8.0, "truncate": False}},
    "qwen3, YaRN": {"family": "qwen3", "rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
    "llama, YaRN": {"rope_parameters": YARN | {"attention_factor": 0.8, "beta_slow": 2.0}},
    "phi3, sliding": {**PHI, "sliding_window": 31, "num_key_value_heads": 6, "tie_word_embeddings": False},
    "phi3, partial": {**PHI, "rope_parameters": {"rope_type": "default", **PARTIAL}},
    "phi3, LongRoPE": {**PHI, "rope_parameters": {"rope_type": "longrope", **PARTIAL, **LONG}},
    "gemma3": {"family": "gemma3_text", **GEMMA, "rope_parameters": GEMMA_ROPE},
    "gemma3, untied": {"family": "gemma3_text", **GEMMA, "tie_word_embeddings": False, "attention_bias": True},
    "gemma4": {**GEMMA4, "edit": as_gemma_4_is_trained},
    "gemma4, large": {
        **GEMMA4,
        **{"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
        **{"num_key_value_heads": 2, "num_global_key_value_heads": 1, "attention_k_eq_v": True},
        "edit": as_gemma_4_is_trained,
    },
    "granite 3": {
        "family": "granite",
        **MULTIPLIERS,
        "tie_word_embeddings": False,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "granite 4": GRANITE,
    "granite 4, no RoPE": {**GRANITE, "position_embedding_type": "nope"},
    "qwen3.5": QWEN35,
    "qwen3.5, biases": {**QWEN35, "attention_bias": True, "linear_conv_kernel_dim": 2, "tie_word_embeddings": False},
    "lfm2": LFM2,
    "lfm2, four taps": {
        **LFM2,
        "conv_L_cache": 4,
        "conv_bias": True,
        "block_auto_adjust_ff_dim": False,
        "intermediate_size": 64,
        "norm_eps": 0.01,
    },
}
# Configs as they were published, before transformers 5. None removes a key.
OLDER = {
    "granite 4": {"layer_types": ["attention"] * 2, "init_method": "mup", "normalization_function": "rmsnorm"},
    "lfm2": {
        **{"layer_types": None, "full_attn_idxs": [1], "block_ff_dim": 300, "intermediate_size": 64},
        **{"rope_parameters": None, "rope_theta": 500.0, "tie_word_embeddings": False, "tie_embedding": True},
        **{"block_dim": 96, "block_mlp_init_scale": 1.0, "block_norm_eps": 1e-5, "block_use_swiglu": True},
        **{"conv_dim_out": 96, "conv_use_xavier_init": True, "num_heads": 6, "use_pos_enc": True, "theta": 500.0},
    },
    "qwen3.5": {
        **{"layer_types": None, "full_attention_interval": 2, "attn_output_gate": True, "mlp_only_layers": []},
        **{"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False, "mamba_ssm_dtype": "float32"},
        "partial_rotary_factor": None,
        "rope_parameters": {"rope_theta": 1e7, "mrope_interleaved": True, "mrope_section": [2, 1, 1]},
    },
    "smollm3, listed": {"layer_types": None, "no_rope_layers": None, "no_rope_layer_interval": 2},
    "qwen2, sliding": {"layer_types": None},
    "qwen2, YaRN": {"rope_parameters": None, "rope_scaling": {"type": "yarn", "factor": 4.0}, "rope_theta": 500.0},
    "ministral": {"model_type": "mistral"},
    "phi3, LongRoPE": {
        "rope_parameters": None,
        "rope_scaling": {"type": "su", **LONG},
        "partial_rotary_factor": 0.75,
        "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM", "AutoTokenizer": "Xenova/gpt-4o"},
        **{"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False, "sliding_window": 262144},
    },
    "gemma4": {"per_layer_config": None, "global_head_dim": 64, "expert_intermediate_size": None},
    "gemma4, large": {"per_layer_config": None, "global_head_dim": 64, "num_global_key_value_heads": 1},
    "gemma3": {
        **{"rope_parameters": None, "layer_types": None, "_sliding_window_pattern": None, "sliding_window_pattern": 2},
        **{"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 70, "rope_theta": 900},
        "cache_implementation": "hybrid",
    },
}


def assert_read_as(folder, model):
    """A text within the original context, and one beyond it."""
    opened = open_checkpoint(str(folder), progress := Listening())
    network = opened.load(progress)
    check_parity(opened, network)
    assert progress.notes == [] and opened.config.unknown_keys() == []
    for tokens in (TOKENS[:, :64], TOKENS):
        with torch.no_grad():
            torch.testing.assert_close(network.logits(network(tokens)), model(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", MODELS)
def test_the_source_gives_transformers_logits(tmp_path, name):
    assert_read_as(tmp_path, save_checkpoint(tmp_path, **MODELS[name]))
    if name in OLDER:
        settings = json.loads((tmp_path / "config.json").read_text()) | OLDER[name]
        (tmp_path / "config.json").write_text(json.dumps({k: v for k, v in settings.items() if v is not None}))
        assert_read_as(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=False))


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "phi3, LongRoPE", "granite 4", "lfm2", "qwen3.5"])
def test_the_reference_takes_a_long_text_in_pieces_with_the_same_result(tmp_path, monkeypatch, name):
    model, opened = save_checkpoint(tmp_path, **MODELS[name]), open_checkpoint(str(tmp_path))
    monkeypatch.setattr(reference, "ROWS", 16)
    hidden = reference.Reference(opened.source, opened.architecture).hidden(TOKENS[0].tolist())
    torch.testing.assert_close(torch.tensor(hidden), model.model(TOKENS).last_hidden_state[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["lfm2, four taps", "qwen3.5", "gemma4"])
@torch.no_grad()
def test_a_recurrent_state_gives_a_text_in_pieces_what_it_gives_whole(tmp_path, name):
    save_checkpoint(tmp_path, **MODELS[name])
    network = open_checkpoint(str(tmp_path)).load()
    texts = TOKENS.view(2, 50)
    states = network.new_states(2, 50)
    pieces = [network(piece, states=states) for piece in texts.split([1, 1, 2, 30, 1, 15], dim=1)]
    torch.testing.assert_close(torch.cat(pieces, dim=1), network(texts), atol=1e-4, rtol=0)


@pytest.mark.parametrize("prefix", ["model.", "model.language_model."])
def test_qwen35s_module_for_further_tokens_is_passed_over_under_either_naming(tmp_path, prefix):
    model = save_checkpoint(tmp_path, **MODELS["qwen3.5"])
    tensors = {
        re.sub(r"^model\.(language_model\.)?", prefix, name): x
        for name, x in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(
        {name: x.clone() for name, x in tensors.items()} | {"mtp.fc.weight": torch.ones(2, 2)},
        tmp_path / "model.safetensors",
    )
    assert_read_as(tmp_path, model)


@pytest.fixture
def multimodal(tmp_path):
    text = save_checkpoint(tmp_path / "text", **MODELS["gemma3"])
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = {**sizes, "image_size": 8, "patch_size": 4, "vision_use_head": False}
    config = transformers.Gemma3Config(text_config=text.config.to_dict(), vision_config=vision, mm_tokens_per_image=4)
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(folder := tmp_path / "both")
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder, model


@pytest.mark.parametrize("tied", [True, False])
def test_ministral_3_gives_its_text_model_up_to_the_position_where_queries_are_scaled(tmp_path, quick_recipe, tied):
    rope = YARN | {"original_max_position_embeddings": 100, "factor": 6.4, "llama_4_scaling_beta": 0.1, "mscale": 1.0}
    settings = {"family": "ministral3", "rope_parameters": rope | {"mscale_all_dim": 1.0}, "tie_word_embeddings": tied}
    text = save_checkpoint(tmp_path / "text", **settings)
    assert_read_as(tmp_path / "text", text)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Mistral3Config(
        text_config=text.config.to_dict(), vision_config=vision, tie_word_embeddings=tied, image_token_index=258
    )
    model = transformers.Mistral3ForConditionalGeneration(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(folder := tmp_path / "both")
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    assert_read_as(folder, model)
    manifest = pipeline.export(str(folder), tmp_path / "out", quick_recipe, TEXT, max_kl=0.5)
    assert manifest.architecture.max_context == 100
    hidden = reference.Reference(manifest.source, manifest.architecture).hidden(TOKENS[0].tolist())
    torch.testing.assert_close(torch.tensor(hidden), text.model(TOKENS).last_hidden_state[0], atol=1e-4, rtol=0)
    expected = adapters.save_adapter(folder, tmp_path / "adapter", target_modules="all-linear")
    adapters.assert_merged(open_checkpoint(str(tmp_path / "adapter")), expected)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_a_multimodal_gemma_gives_its_text_model(multimodal, prefix):
    folder, model = multimodal
    tensors = load_file(folder / "model.safetensors")
    assert "language_model.model.norm.weight" in tensors
    renamed = {name.replace("language_model.model.", prefix): tensor.clone() for name, tensor in tensors.items()}
    save_file(renamed, folder / "model.safetensors")
    assert_read_as(folder, model)


def test_an_adapter_of_a_multimodal_gemma_or_of_fused_matrices_is_merged(multimodal, tmp_path):
    save_checkpoint(tmp_path / "phi", **MODELS["phi3, partial"])
    for base in (multimodal[0], tmp_path / "phi"):
        settings = {"target_modules": "all-linear", "use_dora": True, "modules_to_save": ["embed_tokens"]}
        expected = adapters.save_adapter(base, tmp_path / "adapter", **settings)
        adapters.assert_merged(open_checkpoint(str(tmp_path / "adapter")), expected)


@pytest.mark.parametrize("name", ["granite 4", "lfm2", "qwen3.5", "gemma4"])
def test_an_adapter_of_any_block_is_merged(tmp_path, name):
    save_checkpoint(tmp_path / "base", **MODELS[name])
    expected = adapters.save_adapter(tmp_path / "base", tmp_path / "adapter", target_modules="all-linear")
    adapters.assert_merged(open_checkpoint(str(tmp_path / "adapter")), expected)


def test_an_adapter_of_a_convolutions_taps_is_refused(tmp_path):
    save_checkpoint(tmp_path / "base", **LFM2)
    adapters.save_adapter(tmp_path / "base", tmp_path / "adapter", target_modules=["in_proj"])
    path = tmp_path / "adapter/adapter_model.safetensors"
    save_file({name.replace("in_proj", "conv"): tensor.clone() for name, tensor in load_file(path).items()}, path)
    with pytest.raises(DsaEdgeError, match=r"changes model\.layers\.0\.conv\.conv, which is not a matrix"):
        open_checkpoint(str(tmp_path / "adapter")).load()


def test_gemmas_image_token_is_plain_text_where_the_model_has_no_row_for_it(tmp_path):
    save_checkpoint(tmp_path, **MODELS["gemma3"], vocab_size=258)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<image_soft_token>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    encoded = Tokenizer(open_checkpoint(str(tmp_path)).text, {}).encode_raw("<image_soft_token><|e|>")
    assert len(encoded) == 19 and max(encoded) == encoded[-1] == 257


TUNING_TOKENS = 16384  # with fewer, a tiny model's gain is lost in the noise of its held-out text


@pytest.mark.slow
def test_a_gemma_is_pruned_and_tuned(tmp_path, recipe):
    save_checkpoint(tmp_path / "model", **MODELS["gemma3"])
    pipeline.export(str(tmp_path / "model"), tmp_path / "out", recipe, TEXT, keep=0.9, max_kl=0.5)
    tuned = pipeline.tune(tmp_path / "out", tmp_path / "tuned", TEXT, TUNING_TOKENS, max_kl=0.5)
    before, after = (open_bundle(tmp_path / name).graph.weights for name in ("out", "tuned"))
    assert tuned.tuning.tokens == TUNING_TOKENS and (before["layers.0.down.bias"] != after["layers.0.down.bias"]).any()
    assert "layers.1.router.key" in after and "layers.0.router.key" not in after


@pytest.mark.parametrize("name", ["granite 4", "lfm2", "qwen3.5", "gemma4"])
@pytest.mark.slow
def test_a_family_is_planned_gated_profiled_and_tuned_with_a_draft_layer(tmp_path, quick_recipe, command, name):
    save_checkpoint(tmp_path / "model", **MODELS[name])
    (tmp_path / "text").write_text(TEXT.read_text()[:1100])
    (tmp_path / "r.yaml").write_text(Path(quick_recipe).read_text().replace("windows: 3", "windows: 18"))
    recipe = str(tmp_path / "r.yaml")
    manifest = pipeline.export(str(tmp_path / "model"), tmp_path / "out", recipe, tmp_path / "text", max_kl=0.5)
    assert manifest.calibration.sampled_tokens and manifest.ladder[1].counted_rate == pytest.approx(0.62, abs=0.03)
    planned = preview(source_architecture(str(tmp_path / "model/config.json")), load_recipe(recipe)).architecture
    assert planned.with_bits(4).tensors() == manifest.architecture.with_bits(4).tensors()
    assert planned.bits == pytest.approx(manifest.architecture.bits, abs=0.05)
    assert command("plan", tmp_path / "model", "--device", "orin-nano-8").exit_code == 0
    add_profile(open_bundle(tmp_path / "out"), "mine", tmp_path / "text")

    pipeline.tune(tmp_path / "out", tmp_path / "tuned", tokens=3 * TUNING_TOKENS, max_kl=0.5)
    before, tuned = (open_bundle(tmp_path / folder) for folder in ("out", "tuned"))
    for projection in manifest.architecture.projections:
        assert (before.graph.weights[f"{projection}.saliency"] != tuned.graph.weights[f"{projection}.saliency"]).any()
    assert tuned.manifest.tuning.draft_acceptance > 0 and list(read_profiles(tuned)) == ["mine"]
    assert check_outputs(OrtBackend(tuned.graph, 64, exact=True), tuned.expected()).ok


def test_a_model_with_no_attention_is_pruned_and_gets_bypass_gates(tmp_path, quick_recipe):
    save_checkpoint(tmp_path / "model", **LFM2 | {"layer_types": ["conv"] * 3})
    (tmp_path / "r.yaml").write_text(Path(quick_recipe).read_text() + "bypass: {use: always, steps: 1, skip: [2]}")
    manifest = pipeline.export(str(tmp_path / "model"), tmp_path / "out", str(tmp_path / "r.yaml"), keep=0.8, max_kl=9)
    assert (manifest.router.parameters, sum(manifest.architecture.neurons)) == (0, 17 * 32)
    assert manifest.bypass.ladder[0].share >= 1 / 3
    bundle = open_bundle(tmp_path / "out")
    assert check_outputs(OrtBackend(bundle.graph, 64, exact=True), bundle.expected()).ok


def test_recovery_fits_what_a_block_adds_after_its_norm(tmp_path):
    save_checkpoint(tmp_path, **MODELS["gemma3"])
    mlp = open_checkpoint(str(tmp_path)).load().layers[0].blocks[1]
    x = torch.randn(1, 50, 96, generator=generator(0))
    up, down = mlp.linears.values()

    def after(first, second):
        return mlp.join(mlp.projections[1], x, second(mlp.mix(first(x), None)))

    wanted = after(up, down)
    harmed = [up, Linear(down.weight * (torch.arange(256) >= 32))]
    errors = [(after(*pair) - wanted).norm() for pair in (harmed, recover(mlp, harmed, [x], [x], [wanted], 60))]
    assert errors[1] < errors[0] / 2


def test_a_model_whose_layers_all_slide_has_no_router(tmp_path, quick_recipe, command):
    save_checkpoint(tmp_path / "model", **MODELS["mistral, sliding"])
    assert pipeline.export(str(tmp_path / "model"), tmp_path / "out", quick_recipe).router.parameters == 0
    assert command("inspect", tmp_path / "out").exit_code == 0
    words = ("--text", TEXT, "--recall", "--windows", 1, "--mode", "dense", "--backend", "onnxruntime", "--json")
    found = json.loads(command("eval", tmp_path / "out", *words).stdout)
    assert found["attention_mass"] == 1 and found["kl"] < 0.1


def test_published_configs_give_the_shapes_of_bench():
    gemma = {"hidden_size": 1152, "intermediate_size": 6912, "num_attention_heads": 4, "num_key_value_heads": 1}
    gemma |= {"vocab_size": 262144, "sliding_window": 512, "max_position_embeddings": 32768}
    assert FAMILIES["gemma3_text"].model_validate(gemma).architecture() == SHAPES["gemma-3-1b"]
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    larger = FAMILIES["gemma3"].model_validate({"text_config": text, "hidden_size": 5, "head_dim": 16}).architecture()
    assert larger.layer_weights + larger.vocabulary * larger.hidden == pytest.approx(3.88e9, rel=1e-3)
    assert [block.layer for block in larger.blocks_of(Attention) if not block.window] == [5, 11, 17, 23, 29]


def test_gemma_4_e2bs_sizes_give_the_shape_of_bench():
    text = {"hidden_size": 1536, "intermediate_size": 6144, "num_hidden_layers": 35, "num_key_value_heads": 1}
    text |= {"layer_types": ([SLIDING] * 4 + [FULL]) * 7, "num_kv_shared_layers": 20, "use_double_wide_mlp": True}
    architecture = FAMILIES["gemma4_text"].model_validate(text | {"final_logit_softcapping": 30}).architecture()
    assert architecture == SHAPES["gemma-4-e2b"] and architecture.prompt_layers == 15
    assert total_bytes(architecture.tensors()) - total_bytes(architecture.loaded_tensors()) == 262144 * 35 * (256 + 4)


@pytest.mark.parametrize("shape", ["gemma-3-1b", "gemma-4-e2b"])
def test_a_gemmas_description_is_stored_whole(shape):
    gemma = SHAPES[shape]
    assert type(gemma).model_validate_json(gemma.model_dump_json()) == gemma


def test_yarn_lengthens_the_context_that_the_config_gives(checkpoint_copy):
    edit_json(checkpoint_copy / "config.json", rope_parameters=YARN | {"original_max_position_embeddings": 640})
    assert open_checkpoint(str(checkpoint_copy)).architecture.max_context == 6400


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping = 30"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"hidden_activation": "gelu"}, "hidden_activation = 'gelu'"),
        ("gemma3_text", {"rope_parameters": {SLIDING: {"mscale": 2}}}, "sliding_attention.mscale = 2"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5}}, "must hold a section for"),
        ("gemma3", {"text_config": {"attn_logit_softcapping": 50.0}}, "attn_logit_softcapping = 50"),
        ("gemma4_text", {"hidden_size_per_layer_input": 0, "enable_moe_block": True}, "enable_moe_block without"),
        ("gemma4_text", {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 1}, "no cache for layer 1"),
        ("gemma4_text", {"per_layer_config": {"0": {"head_dim": 64}}}, "layers of one type differ"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {}, "vocab_size_per_layer_input = 262144 for 259 tokens"),
        ("phi3", {"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "auto_map"),
        ("phi3", {"rope_scaling": {"type": "longrope", **LONG}}, "short_factor of 12 values for 16 pairs"),
        ("phi3", {"rope_scaling": {"type": "longrope"}}, "rope_scaling.short_factor: Field required"),
        ("phi3", {"partial_rotary_factor": 0.1}, "partial_rotary_factor = 0.1"),
        ("smollm3", {"no_rope_layers": [1]}, "1 no_rope_layers for 2 layers"),
        ("mistral", {"layer_types": [SLIDING]}, "1 layer_types for 2 layers"),
        ("mistral", {"layer_types": ["chunked_attention", FULL]}, "chunked_attention"),
        ("granitemoehybrid", {"layer_types": ["attention", "mamba"], "num_local_experts": 0}, "has Mamba layers"),
        ("granitemoehybrid", {"num_local_experts": 0}, "has Mamba layers"),
        ("granitemoehybrid", {"layer_types": ["attention"] * 2}, r"mixture of experts \(num_local_experts = 8"),
        ("granite", {"position_embedding_type": "nope"}, "position_embedding_type = 'nope'"),
        ("lfm2", {"layer_types": ["conv"]}, "1 layer_types for 2 layers"),
        ("lfm2", {"block_use_swiglu": False}, "block_use_swiglu = False"),
        ("lfm2", {"conv_L_cache": 99}, "conv_L_cache: Input should be less than"),
    ],
)
def test_what_a_family_does_not_handle_is_named(checkpoint_copy, family, changes, message):
    usual = {"model_type": family, "rope_parameters": None, "hidden_act": None}
    edit_json(checkpoint_copy / "config.json", **usual | changes)
    with pytest.raises(DsaEdgeError, match=message):
        open_checkpoint(str(checkpoint_copy))


def test_reading_a_config_needs_no_torch(checkpoint):
    program = (
        "import sys, pathlib; sys.modules['torch'] = None; from dsa_edge.export.families import read_config;"
        "print(read_config(pathlib.Path(sys.argv[1]), 'tiny').architecture().layers)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, checkpoint], cwd=Path(__file__).parents[2]) == b"2\n"
