"""Qwen3.5 and 3.6: most layers mix their rows by the gated delta rule, and the rest by attention with an output gate.

Their vision encoder is Qwen3-VL's, without DeepStack.
"""

from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field, NonNegativeInt, PositiveInt

from dsa_edge.description.block import Block
from dsa_edge.description.blocks.gated_delta import GatedDelta
from dsa_edge.description.blocks.short_conv import MAX_TAPS
from dsa_edge.description.weights import GROUP
from dsa_edge.export.families.keys import Neutral, each, unsupported
from dsa_edge.export.families.llama import LlamaConfig, PartialRopeConfig, Take
from dsa_edge.export.families.qwen3_vl import Qwen3Encoder, Qwen3VlConfig, with_mrope_section

if TYPE_CHECKING:
    from torch import Tensor

_LINEAR = "linear_attention"  # in layer_types


class Qwen35TextConfig(PartialRopeConfig):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5_text",)
    head_norms = True
    multimodal = True  # saved without its encoder, a model may keep the names that its tensors had
    norm_offset = 1.0
    other_layer_types = (_LINEAR,)
    modules = LlamaConfig.modules | {
        "delta_in.norm": "input_layernorm",
        "delta_in": ("linear_attn.in_proj_qkv", "linear_attn.in_proj_z"),
        "gated_delta": ("linear_attn.in_proj_a", "linear_attn.in_proj_b"),
        "delta_out": "linear_attn.out_proj",
    }
    # transformers reads none of these either. The first are for a module that predicts further tokens.
    harmless_keys = r"mtp_\w+|mamba_ssm_dtype|mlp_only_layers|mrope_section|language_model_only"

    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 12288
    num_hidden_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    vocab_size: PositiveInt = 248320
    max_position_embeddings: PositiveInt = 32768
    rope_theta: float = Field(default=10000.0, gt=1)
    partial_rotary_factor: float = Field(default=0.25, gt=0, le=1)
    full_attention_interval: PositiveInt = 4  # is read only where layer_types is absent
    linear_conv_kernel_dim: int = Field(default=4, ge=1, le=MAX_TAPS)
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32

    @classmethod
    def normalized(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return with_mrope_section(super().normalized(settings))

    def biased(self) -> set[str]:
        return {"qkv", "out"} if self.attention_bias else set()

    def mixer(self, layer: int) -> Block:
        by_interval = (layer + 1) % self.full_attention_interval != 0
        if not (by_interval if self.layer_types is None else self.layer_types[layer] == _LINEAR):
            return super().mixer(layer).model_copy(update={"output_gate": True})
        heads = self.linear_num_value_heads
        for what, size, unit in (
            ("linear_num_value_heads", heads, self.linear_num_key_heads),
            ("linear_num_value_heads x linear_value_head_dim", heads * self.linear_value_head_dim, GROUP),
            ("linear_num_key_heads x linear_key_head_dim", self.linear_num_key_heads * self.linear_key_head_dim, 16),
        ):
            if size % unit:
                raise unsupported(f"{what} = {size} (it must be a multiple of {unit})")
        return GatedDelta(
            layer=layer,
            hidden=self.hidden_size,
            key_heads=self.linear_num_key_heads,
            value_heads=heads,
            key_size=self.linear_key_head_dim,
            value_size=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
        )

    def own_weights(self, block: Block, take: Take) -> dict[str, "Tensor"]:
        """The delta rule's own norm has no offset."""
        import torch

        if not isinstance(block, GatedDelta):
            return {}
        heads = block.value_heads
        taps = take("linear_attn.conv1d.weight", (block.channels, 1, block.taps))
        gates = [take(f"{name}.weight", (heads, block.hidden)) for name in self.modules[block.kind]]
        decays = [take(f"linear_attn.{name}", (heads,)) for name in ("A_log", "dt_bias")]
        return {
            "gated_delta.taps": taps[:, 0].T.contiguous(),
            "gated_delta.gates": torch.cat(gates),
            "gated_delta.decays": torch.stack(decays),
            "gated_delta.head_norm": take("linear_attn.norm.weight", (block.value_size,)),
        }

    def neutral_values(self) -> Neutral:
        return super().neutral_values() | each("attn_output_gate", True) | each("output_gate_type", "swish", "silu")


class _Encoder(Qwen3Encoder):
    deepstack_visual_indexes: tuple[()] = ()


class Qwen35Config(Qwen35TextConfig, Qwen3VlConfig):
    model_types = ("qwen3_5",)
    text_types = ("qwen3_5_text",)

    vision_config: _Encoder = _Encoder()
    image_token_id: NonNegativeInt = 248056
    mrope_section: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] = (11, 11, 10)
