"""LFM2 and LFM2.5: most layers mix their rows by a short convolution, and the rest by attention with head norms."""

from typing import TYPE_CHECKING, Any

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from dsa_edge.description.block import Block
from dsa_edge.description.blocks.short_conv import MAX_TAPS, ShortConv
from dsa_edge.description.tensors import round_up
from dsa_edge.export.families.keys import Neutral, each
from dsa_edge.export.families.llama import LlamaConfig, Take

if TYPE_CHECKING:
    from torch import Tensor

_CONV = "conv"  # in layer_types
_OLDER_KEYS = {"block_ff_dim": "intermediate_size", "tie_embedding": "tie_word_embeddings"}


class Lfm2Config(LlamaConfig):
    model_types = ("lfm2",)
    head_norms = True
    other_layer_types = (_CONV,)
    final_norm = "model.embedding_norm"
    modules = LlamaConfig.modules | {
        "conv_in.norm": "operator_norm",
        "conv_in": "conv.in_proj",
        "conv_out": "conv.out_proj",
        "qkv.norm": "operator_norm",
        "query_norm": "self_attn.q_layernorm",
        "key_norm": "self_attn.k_layernorm",
        "out": "self_attn.out_proj",
        "gate_up.norm": "ffn_norm",
        "gate_up": ("feed_forward.w1", "feed_forward.w3"),
        "down": "feed_forward.w2",
    }
    # Settings of initialization, and second names of sizes, which transformers does not read either.
    harmless_keys = r"(block|conv)_(use_xavier_init|dim|dim_out|\w+_init_scale|norm_eps)|num_heads|theta"

    intermediate_size: PositiveInt = 12288
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 128000
    rms_norm_eps: PositiveFloat = Field(default=1e-5, validation_alias="norm_eps")
    tie_word_embeddings: bool = True
    rope_theta: float = Field(default=1e6, gt=1)
    full_attn_idxs: list[NonNegativeInt] | None = None  # is read only where layer_types is absent
    conv_taps: int = Field(default=3, ge=1, le=MAX_TAPS, validation_alias="conv_L_cache")
    conv_bias: bool = False
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: PositiveFloat | None = 1.0
    block_multiple_of: PositiveInt = 256

    @classmethod
    def normalized(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Renames the older keys. As in transformers, they outrank the newer ones."""
        kept = {key: value for key, value in settings.items() if key not in _OLDER_KEYS}
        return kept | {newer: settings[older] for older, newer in _OLDER_KEYS.items() if older in settings}

    def biased(self) -> set[str]:
        return {"conv_in", "conv_out"} if self.conv_bias else set()

    def ffn_size(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        size = 2 * self.intermediate_size // 3
        if self.block_ffn_dim_multiplier is None:
            return size
        return round_up(int(self.block_ffn_dim_multiplier * size), self.block_multiple_of)

    def mixer(self, layer: int) -> Block:
        if self.layer_types is None:
            is_conv = self.full_attn_idxs is not None and layer not in self.full_attn_idxs
        else:
            is_conv = self.layer_types[layer] == _CONV
        return ShortConv(layer=layer, hidden=self.hidden_size, taps=self.conv_taps) if is_conv else super().mixer(layer)

    def own_weights(self, block: Block, take: Take) -> dict[str, "Tensor"]:
        if not isinstance(block, ShortConv):
            return {}
        weights = take("conv.conv.weight", (block.hidden, 1, block.taps))[:, 0].T.contiguous()
        bias = take("conv.conv.bias", (block.hidden,)) if self.conv_bias else weights.new_zeros(block.hidden)
        return {"short_conv.weights": weights, "short_conv.bias": bias}

    def neutral_values(self) -> Neutral:
        return super().neutral_values() | each("block_use_swiglu use_pos_enc", True)
