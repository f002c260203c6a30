"""Settings for `save_checkpoint` that give a tiny model of each family and each kind of RoPE."""

import math

import torch

from dsa_edge.export.families.llama import FULL, SLIDING

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 10.0, "original_max_position_embeddings": 64}
LONG = {"short_factor": [1 + pair / 20 for pair in range(12)], "long_factor": [1.5 + pair for pair in range(12)]}
PHI = {"family": "phi3", "hidden_size": 192, "pad_token_id": 258, "original_max_position_embeddings": 64}
GEMMA = {"sliding_window": 24, "layer_types": [SLIDING, FULL], "query_pre_attn_scalar": 20}
GEMMA_ROPE = {FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5}, SLIDING: {"rope_theta": 300.0}}
MULTIPLIERS = {
    "embedding_multiplier": 12,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.263,
    "logits_scaling": 4,
}
GRANITE = {
    **MULTIPLIERS,
    "family": "granitemoehybrid",
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "shared_intermediate_size": 224,
    "position_embedding_type": "rope",
    "mamba_n_heads": 4,
}
LFM2 = {
    "family": "lfm2",
    "pad_token_id": None,
    "num_hidden_layers": 3,
    "layer_types": ["conv", FULL, "conv"],
    "intermediate_size": 300,  # of which two thirds, rounded up, are 224
    "block_multiple_of": 32,
}
QWEN35 = {
    "family": "qwen3_5_text",
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", FULL, "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.5},
}
GEMMA4 = {
    "family": "gemma4_text",
    "pad_token_id": 255,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "layer_types": [SLIDING, FULL] * 2,
    "sliding_window": 24,
    "intermediate_size": 64,
    "global_head_dim": 64,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 259,
    "final_logit_softcapping": 3.0,
}


def as_gemma_4_is_trained(layers):
    """Its attention has no scale, so the weights of its heads' norms are small."""
    for layer in layers:
        layer.self_attn.q_norm.weight /= layer.self_attn.head_dim**0.5


def gemma_4s_range(layers):
    """The neurons reach 100,000."""
    as_gemma_4_is_trained(layers)
    layers[1].pre_feedforward_layernorm.weight *= 2**8


def as_qwen35_is_trained(layers):
    """Its norms' weights are stored less 1. Some heads of the delta rule remember hundreds of positions, and some few.

    Their queries lean towards their keys. Where the two are orthogonal, the head's norm would magnify mere rounding.
    """
    for name, weight in layers.named_parameters():
        if name.endswith("norm.weight") and "linear_attn" not in name:
            weight -= 1
        elif name.endswith("A_log"):
            weight.copy_(torch.linspace(-6, 0, len(weight)))
        elif name.endswith("conv1d.weight"):
            weight.normal_(0, 0.3)[:, :, -1] += 1
        elif name.endswith("in_proj_qkv.weight"):
            weight[:32:2] = weight[32:64:2]


def queries_over(gain, channels=32):
    """Export multiplies the queries' rotated channels by RoPE's gain twice. These then land on INT4's grid again."""

    def edit(layers):
        for attention in (layer.self_attn for layer in layers):
            matrix = getattr(attention, "q_proj", None) or attention.qkv_proj
            matrix.weight[: 6 * 32].view(6, 32, -1)[:, :channels] /= gain**2

    return edit


def gemmas_range(layers):
    """As in the real model, the residual stream goes far beyond FP16."""
    for layer in layers:
        layer.post_attention_layernorm.weight *= 3e4
        layer.post_feedforward_layernorm.weight *= 1e5


def over_granites_multipliers(layers):
    """The matrices into which export folds a multiplier then land on INT4's grid again."""
    for layer in layers:
        layer.self_attn.q_proj.weight /= MULTIPLIERS["attention_multiplier"] * 32**0.5
        layer.self_attn.o_proj.weight /= MULTIPLIERS["residual_multiplier"]
        layer.shared_mlp.output_linear.weight /= MULTIPLIERS["residual_multiplier"]


def tied_and_unused(router, experts):
    """Returns an edit after which experts 0 and 1 always tie, and are the same, and no row chooses the last routed one.

    That one's scores are zero, and each of the others has an opposite.
    """

    def edit(layers):
        for layer in layers:
            scores = layer.get_submodule(router).weight
            scores[1] = scores[0]
            scores[3:6] = -scores[:3]
            scores[6] = 0
            for stack in layer.get_submodule(experts).parameters():
                stack[1] = stack[0]

    return edit


def granite_moe(layers):
    tied_and_unused("block_sparse_moe.router", "block_sparse_moe.experts")(layers)
    for layer in layers:
        layer.self_attn.q_proj.weight /= MULTIPLIERS["attention_multiplier"] * 32**0.5
        layer.self_attn.o_proj.weight /= MULTIPLIERS["residual_multiplier"]
        layer.block_sparse_moe.experts.down_proj /= MULTIPLIERS["residual_multiplier"]


def qwen35_moe(layers):
    as_qwen35_is_trained(layers)
    tied_and_unused("mlp.gate", "mlp.experts")(layers)


def gemma_4_moe(layers):
    as_gemma_4_is_trained(layers)
    tied_and_unused("router.proj", "experts")(layers)
    for layer in layers:
        layer.experts.down_proj /= layer.router.per_expert_scale[:, None, None] / layer.router.per_expert_scale[0]
        layer.experts.down_proj /= layer.router.per_expert_scale[0]


QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
MIXTURES = {
    "granite moe": {
        **{"family": "granitemoe", "intermediate_size": 64, "num_local_experts": 7, "num_experts_per_tok": 3},
        **MULTIPLIERS,
        "edit": granite_moe,
    },
    "qwen3 moe": {
        **{"family": "qwen3_moe", "mlp_only_layers": [0], "num_hidden_layers": 3, "on_grid": 6},
        **QWEN_EXPERTS,
        "edit": lambda layers: tied_and_unused("mlp.gate", "mlp.experts")(layers[1:]),
    },
    "qwen3.5 moe": {
        **QWEN35,
        **QWEN_EXPERTS,
        **{"family": "qwen3_5_moe_text", "shared_expert_intermediate_size": 64, "edit": qwen35_moe},
    },
    "gemma4 moe": {
        **GEMMA4,
        **{"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 32},
        **{"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
        **{"num_kv_shared_layers": 0, "num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "edit": gemma_4_moe},
    },
}
FAMILIES = {
    "granite 4": {**GRANITE, "edit": over_granites_multipliers},
    "qwen3.5": {**QWEN35, "edit": as_qwen35_is_trained},
    "lfm2": {**LFM2, "conv_bias": True},
    "gemma4, head size 512": {**GEMMA4, "global_head_dim": 512, "edit": gemma_4s_range},
    "smollm3, YaRN": {
        "family": "smollm3",
        "pad_token_id": 258,
        "no_rope_layer_interval": 2,
        "rope_parameters": YARN,
        "edit": lambda layers: queries_over(1 + 0.1 * math.log(10))(layers[:1]),
    },
    "phi-4-mini, partial LongRoPE": {
        **PHI,
        "rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75, **LONG},
        "edit": queries_over(math.sqrt(1 + math.log(10) / math.log(64)), 24),
    },
    "gemma3, head size 256": {
        **GEMMA,
        "family": "gemma3_text",
        "pad_token_id": None,  # its row would be all zeros, and the heads' norms would then magnify mere rounding
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "query_pre_attn_scalar": 200,
        "rope_parameters": GEMMA_ROPE,
        "edit": gemmas_range,
    },
}
