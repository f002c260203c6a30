"""Mistral: Llama, with a sliding window in some releases. Ministral's slides only in the layers that it lists."""

from typing import Any, ClassVar

from pydantic import PositiveFloat, PositiveInt

from dsa_edge.export.families.keys import text_section, unsupported
from dsa_edge.export.families.llama import LlamaConfig

_SCALING = "llama_4_scaling_beta"
_OF_THE_WRAPPER = {"text_config", "vision_config", "image_token_index", "vision_feature_layer", "spatial_merge_size"}
_OF_THE_WRAPPER |= {"projector_hidden_act", "multimodal_projector_bias"}


class MistralConfig(LlamaConfig):
    model_types: ClassVar[tuple[str, ...]] = ("mistral", "ministral")

    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    sliding_window: PositiveInt | None = 4096

    def window(self) -> int | None:
        return self.sliding_window


class Ministral3Config(MistralConfig):
    """Ministral 3's text model. Past its original context it scales each query by its position, so it stops there."""

    model_types = ("ministral3",)

    head_dim: PositiveInt | None = 128
    max_position_embeddings: PositiveInt = 262144
    rms_norm_eps: PositiveFloat = 1e-5
    sliding_window: PositiveInt | None = None
    scaled_beyond: PositiveInt | None = None

    @classmethod
    def normalized(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Takes the queries' scaling out of RoPE's section."""
        given = settings.get("rope_parameters")
        if not isinstance(given, dict) or "original_max_position_embeddings" not in given:
            raise ValueError("rope_parameters must hold original_max_position_embeddings")
        rope = {key: value for key, value in given.items() if key not in (_SCALING, "max_position_embeddings")}
        beyond = rope["original_max_position_embeddings"] if given.get(_SCALING) else None
        return settings | {"rope_parameters": rope, "scaled_beyond": beyond}

    def max_context(self) -> int:
        return self.scaled_beyond or super().max_context()


class Mistral3Config(Ministral3Config):
    """Ministral 3 as it is published, with a vision encoder that is left out."""

    model_types = ("mistral3",)
    multimodal = True

    @classmethod
    def normalized(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Flattens text_config. Of the text model's settings, only the tying is read from outside it."""
        text = text_section(settings)
        if text.get("model_type") != "ministral3":
            raise unsupported(f"a text_config of the type {text.get('model_type')!r}")
        outer = {key: value for key, value in settings.items() if key not in {*cls.model_fields, *_OF_THE_WRAPPER}}
        tied = settings.get("tie_word_embeddings", text.get("tie_word_embeddings", True))
        return super().normalized(outer | text | {"tie_word_embeddings": bool(tied)})
