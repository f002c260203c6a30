"""Qwen3-VL: Qwen3 whose RoPE has three axes, and which gains an image's features again after its first layers."""

import math
from typing import Any, ClassVar

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, PositiveInt

from dsa_edge.description.vision import WholeImage
from dsa_edge.export.families.keys import unsupported
from dsa_edge.export.families.vision import Channels, EncoderSizes, ProcessorSettings, VisionLanguageConfig

MOST_TOKENS = 1024  # of an image. The published processors allow 16,384, whose activations would not fit a board
_BLOCK = "model.visual.blocks.{}."
_MERGER = "model.visual.merger."
_TAP = "model.visual.deepstack_merger_list.{}."


class QwenEncoder(EncoderSizes):
    num_attention_heads: PositiveInt = Field(default=16, validation_alias="num_heads")
    num_channels: PositiveInt = Field(default=3, validation_alias="in_channels")
    spatial_merge_size: PositiveInt = 2
    temporal_patch_size: PositiveInt = 2
    rope_parameters: dict[str, Any] | None = None

    @property
    def theta(self) -> float:
        return float((self.rope_parameters or {}).get("rope_theta", 1e4))


class Qwen3Encoder(QwenEncoder):
    intermediate_size: PositiveInt = 4304
    num_hidden_layers: PositiveInt = Field(default=27, validation_alias="depth")
    patch_size: PositiveInt = 16
    num_position_embeddings: PositiveInt = 2304
    deepstack_visual_indexes: tuple[NonNegativeInt, ...] = (8, 16, 24)


class _Areas(BaseModel):
    shortest_edge: PositiveInt = Field(default=56**2, validation_alias=AliasChoices("shortest_edge", "min_pixels"))
    longest_edge: PositiveInt = Field(default=1280 * 28**2, validation_alias=AliasChoices("longest_edge", "max_pixels"))


class QwenProcessor(ProcessorSettings):
    resample: int = Field(default=3, ge=0, le=5)
    image_mean: Channels = (0.48145466, 0.4578275, 0.40821073)
    image_std: Channels = (0.26862954, 0.26130258, 0.27577711)
    size: _Areas = _Areas()
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None

    def framing(self, sizes: QwenEncoder) -> WholeImage:
        token = (sizes.patch_size * sizes.spatial_merge_size) ** 2
        most = max(min(self.max_pixels or self.size.longest_edge, MOST_TOKENS * token), token)
        return WholeImage(least_pixels=min(self.min_pixels or self.size.shortest_edge, most), most_pixels=most)


def with_mrope_section(settings: dict[str, Any]) -> dict[str, Any]:
    """Takes mrope_section out of RoPE's section. transformers interleaves the axes whatever mrope_interleaved says."""
    for name in ("rope_parameters", "rope_scaling"):
        section = settings.get(name)
        if isinstance(section, dict):
            if "mrope_section" in section:
                settings["mrope_section"] = section["mrope_section"]
            settings[name] = {key: value for key, value in section.items() if not key.startswith("mrope_")}
    return settings


class Qwen3VlConfig(VisionLanguageConfig):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_vl",)
    head_norms = True
    text_types = ("qwen3_vl_text",)
    encoder_names: ClassVar = {
        "positions": "model.visual.pos_embed",
        "patches": "model.visual.patch_embed.proj",
        "layers.{}.qkv": f"{_BLOCK}attn.qkv",
        "layers.{}.qkv.norm": f"{_BLOCK}norm1",
        "layers.{}.out": f"{_BLOCK}attn.proj",
        "layers.{}.up": f"{_BLOCK}mlp.linear_fc1",
        "layers.{}.up.norm": f"{_BLOCK}norm2",
        "layers.{}.down": f"{_BLOCK}mlp.linear_fc2",
        **{
            f"connectors.{number}.{ours}": merger + theirs
            for number, merger in (("0", _MERGER), ("{}", _TAP))
            for ours, theirs in {"up.norm": "norm", "up": "linear_fc1", "out": "linear_fc2"}.items()
        },
    }

    vision_config: Qwen3Encoder = Qwen3Encoder()
    image_processor: QwenProcessor | None = None
    image_token_id: NonNegativeInt = 151655
    num_key_value_heads: PositiveInt | None = 32
    head_dim: PositiveInt | None = 128
    max_position_embeddings: PositiveInt = 128000
    rope_theta: float = Field(default=500000.0, gt=1)
    mrope_section: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] = (24, 20, 20)

    @classmethod
    def normalized(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return with_mrope_section(super().normalized(settings))

    def rope_axes(self) -> list[list[bool]]:
        """Deals the pairs to time, row and column in turn, until the last two have had their shares."""
        pairs = range(self.head_size // 2)
        return [[pair % 3 == axis and pair < 3 * self.mrope_section[axis] for pair in pairs] for axis in (1, 2)]

    def encoder_theta(self) -> float | None:
        return self.vision_config.theta

    def _encoder_options(self) -> dict[str, Any]:
        sizes = self.vision_config
        processor = self.image_processor or QwenProcessor()
        taps = sizes.deepstack_visual_indexes
        if (
            list(taps) != sorted(set(taps))
            or len(taps) > self.num_hidden_layers
            or max(taps, default=0) >= sizes.num_hidden_layers
        ):
            raise unsupported(f"deepstack_visual_indexes = {list(taps)}")
        options = {"rope": True, "two_stage_connector": True, "taps": taps, "framing": processor.framing(sizes)}
        table_side = math.isqrt(sizes.num_position_embeddings)
        return {"merge": sizes.spatial_merge_size, "table_side": table_side, **options, **processor.of_pixels()}
