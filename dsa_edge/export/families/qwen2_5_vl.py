"""Qwen2.5-VL: Qwen2 whose RoPE has three axes, behind an encoder of which most layers attend within windows."""

from typing import Any, ClassVar

from pydantic import Field, NonNegativeInt, PositiveInt

from dsa_edge.description.vision import MAX_WINDOW
from dsa_edge.export.families.keys import unsupported
from dsa_edge.export.families.qwen import Qwen2Config
from dsa_edge.export.families.qwen3_vl import QwenEncoder, QwenProcessor, with_mrope_section
from dsa_edge.export.families.vision import VisionLanguageConfig

_BLOCK = "model.visual.blocks.{}."


class _Encoder(QwenEncoder):
    activations = ("silu",)
    hidden_size: PositiveInt = 3584
    intermediate_size: PositiveInt = 3420
    num_hidden_layers: PositiveInt = Field(default=32, validation_alias="depth")
    patch_size: PositiveInt = 14
    hidden_act: str = "silu"
    window_size: PositiveInt = 112  # pixels
    fullatt_block_indexes: tuple[NonNegativeInt, ...] = (7, 15, 23, 31)


class Qwen25VlConfig(VisionLanguageConfig, Qwen2Config):
    model_types = ("qwen2_5_vl",)
    text_types = ("qwen2_5_vl_text", "qwen2_5_vl")
    encoder_names: ClassVar = {
        "patches": "model.visual.patch_embed.proj",
        "layers.{}.qkv": f"{_BLOCK}attn.qkv",
        "layers.{}.qkv.norm": f"{_BLOCK}norm1",
        "layers.{}.out": f"{_BLOCK}attn.proj",
        "layers.{}.gate": f"{_BLOCK}mlp.gate_proj",
        "layers.{}.gate.norm": f"{_BLOCK}norm2",
        "layers.{}.up": f"{_BLOCK}mlp.up_proj",
        "layers.{}.up.norm": f"{_BLOCK}norm2",
        "layers.{}.down": f"{_BLOCK}mlp.down_proj",
        "connectors.0.up.norm": "model.visual.merger.ln_q",
        "connectors.0.up": "model.visual.merger.mlp.0",
        "connectors.0.out": "model.visual.merger.mlp.2",
    }

    vision_config: _Encoder = _Encoder()
    image_processor: QwenProcessor | None = None
    image_token_id: NonNegativeInt = 151655
    num_key_value_heads: PositiveInt | None = 8
    rms_norm_eps: float = Field(default=1e-5, gt=0)
    rope_theta: float = Field(default=1e6, gt=1)
    mrope_section: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] = (16, 24, 24)

    @classmethod
    def normalized(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """The published configs have no text_config, and call plain RoPE `mrope`."""
        text = settings.get("text_config") or {key: settings[key] for key in cls.model_fields if key in settings}
        settings = with_mrope_section(super().normalized(settings | {"text_config": text}))
        for name in ("rope_parameters", "rope_scaling"):
            if isinstance(section := settings.get(name), dict):
                settings[name] = {key: value for key, value in section.items() if value != "mrope"}
        return settings

    def rope_axes(self) -> list[list[bool]]:
        """The first pairs are time's, the next the row's, and the rest the column's."""
        if sum(self.mrope_section) != self.head_size // 2:
            raise unsupported(f"mrope_section = {list(self.mrope_section)}, for heads of {self.head_size}")
        axes = [axis for axis, pairs in enumerate(self.mrope_section) for _ in range(pairs)]
        return [[own == axis for own in axes] for axis in (1, 2)]

    def encoder_theta(self) -> float:
        return self.vision_config.theta

    def _encoder_options(self) -> dict[str, Any]:
        sizes = self.vision_config
        processor = self.image_processor or QwenProcessor()
        merge = sizes.spatial_merge_size
        window = sizes.window_size // (sizes.patch_size * merge) * merge
        if not 0 < window <= MAX_WINDOW:
            raise unsupported(f"window_size = {sizes.window_size} (it may be from a token to {MAX_WINDOW} patches)")
        return {
            "merge": merge,
            "table_side": 1,
            "rope": True,
            "two_stage_connector": True,
            "swiglu_layers": True,
            "window": window,
            "full_layers": sizes.fullatt_block_indexes,
            "framing": processor.framing(sizes),
            **processor.of_pixels(),
        }
