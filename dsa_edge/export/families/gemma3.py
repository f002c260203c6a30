"""Gemma 3's text model: norms after each block, GeGLU, scaled embeddings, and sliding layers with their own RoPE."""

from collections.abc import Iterable
from typing import Any, ClassVar

from pydantic import Field, PositiveFloat, PositiveInt

from dsa_edge.description.blocks.attention import RopeTable
from dsa_edge.export.families.keys import text_section
from dsa_edge.export.families.llama import FULL, SLIDING, LlamaConfig
from dsa_edge.export.families.rope import Rope, RopeSection, Rotation


class Gemma3TextConfig(LlamaConfig):
    model_types: ClassVar[tuple[str, ...]] = ("gemma3_text",)
    head_norms = True
    activation = "geglu"
    modules = LlamaConfig.modules | {
        "out.post_norm": "post_attention_layernorm",
        "gate_up.norm": "pre_feedforward_layernorm",
        "down.post_norm": "post_feedforward_layernorm",
    }
    norm_offset = 1.0
    tokens_without_rows: ClassVar[tuple[str, ...]] = ("<image_soft_token>",)

    # The published multimodal configs leave out every size that equals these.
    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: PositiveInt = 26
    num_attention_heads: PositiveInt = 8
    vocab_size: PositiveInt = 262208
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    max_position_embeddings: PositiveInt = 131072
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window: PositiveInt | None = 4096
    sliding_window_pattern: PositiveInt = 6  # the last of each so many layers does not slide
    rope_theta: float = Field(default=1e6, gt=1)
    rope_local_base_freq: float = Field(default=1e4, gt=1)
    sliding_rope: RopeSection = None

    @classmethod
    def normalized(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Splits rope_parameters, which transformers 5 nests by type of layer. rope_scaling is for full layers."""
        nested = settings.get("rope_parameters")
        scaling = settings.get("rope_scaling") or {}
        if not isinstance(nested, dict) or not nested or not isinstance(scaling, dict):
            return settings
        if not nested.keys() <= {FULL, SLIDING} or not all(isinstance(part, dict | None) for part in nested.values()):
            raise ValueError(f"rope_parameters must hold a section for {FULL} and one for {SLIDING}")
        full = (nested.get(FULL) or {}) | scaling
        return settings | {"rope_scaling": None, "rope_parameters": full, "sliding_rope": nested.get(SLIDING)}

    def biased(self) -> set[str]:
        return super().biased() & {"qkv", "out"}

    def window(self) -> int | None:
        return self.sliding_window

    def sliding_layers(self) -> Iterable[int]:
        return (index for index in range(self.num_hidden_layers) if (index + 1) % self.sliding_window_pattern)

    def rope_table(self, index: int) -> RopeTable:
        return "sliding" if index in self._sliding() else "frequencies"

    def rotation(self, table: RopeTable = "frequencies") -> Rotation:
        if table != "sliding":
            return super().rotation()
        rope = self.sliding_rope or Rope()
        return self._rotation(rope, rope.rope_theta or self.rope_local_base_freq, self.head_size)

    def embedding_scale(self) -> float:
        return float(self.hidden_size**0.5)

    def query_scale(self, head_size: int) -> float:
        return float((head_size / self.query_pre_attn_scalar) ** 0.5)

    def _rope_sections(self) -> dict[str, Rope | None]:
        return super()._rope_sections() | {f"rope_parameters.{SLIDING}": self.sliding_rope}


class Gemma3Config(Gemma3TextConfig):
    model_types = ("gemma3",)
    multimodal = True

    @classmethod
    def normalized(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Flattens text_config. Of the text model's settings, only the tying is read from outside it."""
        text = text_section(settings)
        read = {*cls.model_fields, "text_config", "vision_config", "mm_tokens_per_image"}
        outer = {key: value for key, value in settings.items() if key not in read and not key.endswith("_token_index")}
        tied = bool(settings.get("tie_word_embeddings", True))
        return super().normalized(outer | text | {"tie_word_embeddings": tied})
