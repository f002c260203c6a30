"""The keys of config.json that no family reads: those that would change the arithmetic, and those that cannot.

They come from the configs and models of transformers' Llama-like families, and from converters such as MLX's.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from dsa_edge.errors import DsaEdgeError

TANH_GELU = "gelu_pytorch_tanh", "gelu_new"
Neutral = dict[str, tuple[Any, ...]]  # by key, the values at which it changes nothing


def each(names: str, *values: Any) -> Neutral:
    return dict.fromkeys(names.split(), values)


# Each key has the values, beside null, at which a model computes what Llama does.
NEUTRAL = {
    **each("swiglu_limit swiglu_alpha activation_sparsity_pattern"),
    # Factors and limits on the embeddings, the blocks and the logits.
    **each("embedding_multiplier scale_emb residual_multiplier logit_scale logits_scaling lm_head_multiplier", 1),
    **each("attention_in_multiplier attention_out_multiplier key_multiplier output_multiplier", 1),
    **each("mlp_multipliers", [1, 1]),
    **each("attn_logit_softcapping final_logit_softcapping logits_soft_cap clip_qkv", 0),
    **each("scale_embedding mup_enabled attn_temperature_tuning scale_attn_by_inverse_layer_idx", False),
    # The order of a layer's parts, and further parts.
    **each("use_parallel_residual parallel_attn use_post_norm apply_residual_connection_post_layernorm", False),
    **each("attn_output_gate add_cross_attention is_encoder_decoder lm_head_bias use_resampler", False),
    **each("num_experts num_local_experts n_routed_experts n_shared_experts num_kv_shared_layers", 0),
    **each("kv_lora_rank q_lora_rank qk_nope_head_dim", 0),
    **each("per_layer_config text_config vision_config audio_config", {}),
    **each("cross_attention_layers", []),
    # Which keys a row attends to, and how positions are told apart.
    **each("use_sliding_window use_bidirectional_attention alibi use_alibi", False),
    **each("is_causal scale_attn_weights use_rope", True),
    **each("sliding_window_pattern interleaved_sliding_window layer_rope_theta"),
    **each("partial_rotary_factor rotary_pct rope_pct rope_ratio interpolate_factor full_attn_mod", 1),
    **each("rope_interleaved rope_interleave rope_traditional use_mrope use_dynamic_ntk use_logn_attn", False),
    **each("position_embedding_type", "rope", "rotary"),
    # Other code, or other weights than the plain ones.
    **each("auto_map quantization_config quantization compression_config"),
    **each("transformers_weights", "model.safetensors", "model.safetensors.index.json"),
}

# The same for the keys inside rope_scaling and rope_parameters.
NEUTRAL_IN_ROPE = {
    **each("partial_rotary_factor attention_factor attn_factor mscale short_mscale long_mscale alpha", 1),
    **each("mscale_all_dim llama_4_scaling_beta mrope_interleaved interleaved", 0),
    **each("mrope_section xdrope_section short_factor long_factor full_attention sliding_attention"),
}

# Labels, and the settings of training, of generation and of other libraries.
_HARMLESS = re.compile(
    r"_.*|.*(_token_ids?|_version|dropout|_pdrop)|(output|unsloth|transformers\.js)_.*|architectures|model_type"
    r"|(torch_)?dtype|initializer_range|pretraining_tp|use_cache|is_llama_config|max_window_layers|is_decoder"
    r"|return_dict|torchscript|use_bfloat16|gradient_checkpointing|chunk_size_feed_forward|attn_implementation"
    r"|id2label|label2id|problem_type|finetuning_task|task_specific_params|tokenizer_class|model_name"
    r"|max_sequence_length|max_length|min_length|do_sample|temperature|top_k|top_p|repetition_penalty|num_beams"
    r"|cache_implementation"
    # Older releases of transformers wrote every setting of generation into a text_config.
    r"|.*_penalty|.*_ngram_size|num_beam_groups|num_return_sequences|early_stopping|typical_p|remove_invalid_values"
    r"|return_dict_in_generate|pruned_heads|tf_legacy_loss|tie_encoder_decoder"
    # SmolVLM's training code left these.
    r"|neftune_noise_alpha|perceiver_config|pixel_shuffle_factor|use_reentrant_checkpointing"
)


def changes_arithmetic(settings: Mapping[str, Any], neutral: Neutral) -> list[str]:
    """Returns the keys whose values are not neutral."""
    given = {key: value for key, value in settings.items() if key in neutral and value is not None}
    return [key for key, value in given.items() if not any(_same(value, other) for other in neutral[key])]


def unknown(settings: Mapping[str, Any], neutral: Neutral) -> list[str]:
    """Returns the keys that are set, and of which nothing is known."""
    return [k for k, value in settings.items() if value is not None and k not in neutral and not _HARMLESS.fullmatch(k)]


def text_section(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the text model's settings in a multimodal checkpoint's config."""
    text = settings.get("text_config") or {}
    if not isinstance(text, dict):
        raise ValueError("text_config must be an object")
    return text


def unsupported(feature: str) -> DsaEdgeError:
    return DsaEdgeError(
        f"The checkpoint's config.json has {feature}, which dsa-edge does not support. "
        "Use a plain, unquantized checkpoint; docs/export.md lists what is supported."
    )


def _same(value: Any, other: Any) -> bool:
    if isinstance(value, float) and isinstance(other, float):
        return math.isclose(value, other, rel_tol=1e-6)
    return bool(value == other)
