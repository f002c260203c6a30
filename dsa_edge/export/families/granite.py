"""Granite: Llama with four multipliers. Granite 4 has a hybrid's config, which is read if the model is dense."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from dsa_edge.description.architecture import Architecture
from dsa_edge.description.blocks.attention import RopeTable
from dsa_edge.export.families.keys import Neutral, each, unsupported
from dsa_edge.export.families.llama import FULL, LlamaConfig


class GraniteConfig(LlamaConfig):
    model_types = ("granite",)
    harmless_keys = r"init_method|mamba_.*|time_step_.*|num_experts_per_tok|router_aux_loss_coef"

    embedding_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0  # in the place of 1 / sqrt(head size)
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0  # divides the logits

    def embedding_scale(self) -> float:
        return self.embedding_multiplier

    def query_scale(self, head_size: int) -> float:
        return float(self.attention_multiplier * head_size**0.5)

    def residual_scale(self) -> float:
        return self.residual_multiplier

    def logit_scale(self) -> float:
        return 1 / self.logits_scaling

    def neutral_values(self) -> Neutral:
        return super().neutral_values() | each("normalization_function", "rmsnorm")


class GraniteHybridConfig(GraniteConfig):
    model_types = ("granitemoehybrid",)
    modules = LlamaConfig.modules | {"gate_up": "shared_mlp.input_linear", "down": "shared_mlp.output_linear"}

    shared_intermediate_size: PositiveInt = 1024
    num_local_experts: NonNegativeInt = 8
    position_embedding_type: Literal["rope", "nope"] | None = None

    @field_validator("layer_types")
    @classmethod
    def _in_todays_terms(cls, kinds: list[str] | None) -> list[str] | None:
        return kinds and [FULL if kind == "attention" else kind for kind in kinds]

    def architecture(self) -> Architecture:
        if not self.layer_types or {"mamba", "linear_attention"} & set(self.layer_types):  # the default is all Mamba
            raise unsupported("Mamba layers in its layer_types")
        if self.num_local_experts:
            raise unsupported(f"a mixture of experts (num_local_experts = {self.num_local_experts})")
        return super().architecture()

    def biased(self) -> set[str]:
        return super().biased() & {"qkv", "out"}

    def ffn_size(self) -> int:
        return self.shared_intermediate_size

    def rope_table(self, index: int) -> RopeTable:
        return "frequencies" if self.position_embedding_type == "rope" else "none"
