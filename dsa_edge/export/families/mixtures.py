"""The mixtures of experts of Granite, Qwen3, Qwen3-VL and Qwen3.5. Each is its dense family with other FFNs."""

from typing import Any, ClassVar

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from dsa_edge.description.block import Block
from dsa_edge.export.families.granite import GraniteConfig
from dsa_edge.export.families.keys import unsupported
from dsa_edge.export.families.llama import LlamaConfig
from dsa_edge.export.families.qwen import Qwen3Config
from dsa_edge.export.families.qwen3_5 import Qwen35Config, Qwen35TextConfig
from dsa_edge.export.families.qwen3_vl import Qwen3VlConfig

_QWEN_MODULES: dict[str, str | tuple[str, ...]] = {
    "experts": "mlp.experts",
    "experts.router": "mlp.gate",
    "experts.router_norm": "post_attention_layernorm",
    "expert_gate_up.norm": "post_attention_layernorm",
}
_ROUTER_KEYS = r"router_aux_loss_coef|router_jitter_noise"


def _count(default: int) -> Any:
    return Field(default=default, validation_alias=AliasChoices("num_experts", "num_local_experts"))


class GraniteMoeConfig(GraniteConfig):
    model_types = ("granitemoe",)
    modules = LlamaConfig.modules | _QWEN_MODULES
    modules |= {"experts": "block_sparse_moe.experts", "experts.router": "block_sparse_moe.router"}

    num_local_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2

    def biased(self) -> set[str]:
        return super().biased() & {"qkv", "out"}

    def mlp(self, layer: int) -> Block:
        return self.experts(layer, self.intermediate_size, self.num_local_experts, self.num_experts_per_tok)


class Qwen3MoeConfig(Qwen3Config):
    model_types = ("qwen3_moe",)
    modules = LlamaConfig.modules | _QWEN_MODULES
    harmless_keys = _ROUTER_KEYS

    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = 4
    moe_intermediate_size: PositiveInt = 768
    num_experts: NonNegativeInt = _count(128)
    num_experts_per_tok: PositiveInt = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    def sliding_layers(self) -> range:
        return range(self.num_hidden_layers)

    def mlp(self, layer: int) -> Block:
        return _qwen_mlp(self, layer, self.norm_topk_prob) or super().mlp(layer)


class Qwen3VlMoeConfig(Qwen3VlConfig):
    model_types = ("qwen3_vl_moe",)
    text_types = ("qwen3_vl_moe_text",)
    modules = LlamaConfig.modules | _QWEN_MODULES
    harmless_keys = rf"{Qwen3VlConfig.harmless_keys}|{_ROUTER_KEYS}|norm_topk_prob"  # transformers always does so

    num_key_value_heads: PositiveInt | None = 16
    head_dim: PositiveInt | None = None
    moe_intermediate_size: PositiveInt = 1408
    num_experts: NonNegativeInt = _count(60)
    num_experts_per_tok: PositiveInt = 4
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    def mlp(self, layer: int) -> Block:
        return _qwen_mlp(self, layer, True) or super().mlp(layer)


class Qwen35MoeTextConfig(Qwen35TextConfig):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5_moe_text",)
    modules = Qwen35TextConfig.modules | _QWEN_MODULES
    modules |= {"experts.shared": "mlp.shared_expert", "experts.shared_gate": "mlp.shared_expert_gate"}
    harmless_keys = rf"{Qwen35TextConfig.harmless_keys}|{_ROUTER_KEYS}|norm_topk_prob"

    hidden_size: PositiveInt = 2048
    num_hidden_layers: PositiveInt = 40
    num_key_value_heads: PositiveInt | None = 2
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512
    num_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 8

    def mlp(self, layer: int) -> Block:
        """A wider shared expert is cut into several of the usual width."""
        shared, rest = divmod(self.shared_expert_intermediate_size, self.moe_intermediate_size)
        if rest:
            raise unsupported("a shared_expert_intermediate_size that is no multiple of moe_intermediate_size")
        return self.experts(
            layer, self.moe_intermediate_size, self.num_experts, self.num_experts_per_tok, shared=shared
        )


class Qwen35MoeConfig(Qwen35MoeTextConfig, Qwen35Config):
    model_types = ("qwen3_5_moe",)
    text_types = ("qwen3_5_moe_text",)


def _qwen_mlp(config: Qwen3MoeConfig | Qwen3VlMoeConfig, layer: int, renormalized: bool) -> Block | None:
    """Returns a layer's experts, unless it has a plain MLP."""
    if layer in (config.mlp_only_layers or ()) or (layer + 1) % config.decoder_sparse_step or not config.num_experts:
        return None
    sizes = config.moe_intermediate_size, config.num_experts, config.num_experts_per_tok
    return config.experts(layer, *sizes, renormalized=renormalized)
