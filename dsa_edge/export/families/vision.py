"""What the families that read images share: their text model's section, and their processor's settings."""

from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import round_up
from dsa_edge.description.vision import Vision
from dsa_edge.description.weights import GROUP
from dsa_edge.export.families.keys import TANH_GELU, text_section, unsupported
from dsa_edge.export.families.llama import LlamaConfig
from dsa_edge.hub import read_json
from dsa_edge.runtime.options import without_nulls

PROCESSOR = "image_processor"  # the key under which `read_config` adds the processor's settings
Channels = tuple[float, float, float]


def read_processor(folder: Path) -> dict[str, Any] | None:
    """Reads the image processor's settings, if any. transformers 5 nests them in processor_config.json."""
    nested = read_json(folder / "processor_config.json").get(PROCESSOR)
    return nested or read_json(folder / "preprocessor_config.json") or None


class EncoderSizes(BaseModel, extra="allow"):
    """The vision_config. A family's subclass has its names and its defaults."""

    activations: ClassVar[tuple[str, ...]] = TANH_GELU  # the values of hidden_act that its layers have
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt
    num_attention_heads: PositiveInt = 16
    num_hidden_layers: PositiveInt
    patch_size: PositiveInt
    num_channels: PositiveInt = 3
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: PositiveFloat = 1e-6

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads


class ProcessorSettings(BaseModel):
    do_resize: bool = True
    do_rescale: bool = True
    do_normalize: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    image_mean: Channels = (0.5, 0.5, 0.5)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.5, 0.5, 0.5)
    resample: int = Field(default=1, ge=0, le=5)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, settings: Any) -> Any:
        return without_nulls(settings) if isinstance(settings, dict) else settings

    def of_pixels(self) -> dict[str, Any]:
        """Returns the fields of `Vision` that say how pixels are scaled."""
        factor = self.rescale_factor if self.do_rescale else 1
        means, spreads = (self.image_mean, self.image_std) if self.do_normalize else ((0, 0, 0), (1, 1, 1))
        offsets = [-mean / spread for mean, spread in zip(means, spreads, strict=True)]
        return {
            "resample": self.resample,
            "pixel_scale": [factor / spread for spread in spreads],
            "pixel_offset": offsets,
        }


class VisionLanguageConfig(LlamaConfig):
    multimodal: ClassVar[bool] = True
    text_types: ClassVar[tuple[str, ...]]  # the values of text_config's model_type that this family has
    own_keys: ClassVar[tuple[str, ...]] = ()  # that are read from outside text_config, beside the usual ones
    # The checkpoint's name for each of the encoder's modules, by ours. {} is the number of a layer or of a connector.
    encoder_names: ClassVar[dict[str, str | tuple[str, ...]]]

    vision_config: EncoderSizes
    image_processor: ProcessorSettings | None = None
    image_token_id: NonNegativeInt

    @classmethod
    def normalized(cls, settings: dict[str, Any]) -> dict[str, Any]:
        text = text_section(settings)
        if text.get("model_type", cls.text_types[0]) not in cls.text_types:
            raise unsupported(f"a text_config of the type {text['model_type']!r}")
        outer = {"vision_config", PROCESSOR, "image_token_id", "tie_word_embeddings", *cls.own_keys}
        others = {key: value for key, value in settings.items() if key not in {*cls.model_fields, "text_config"}}
        return others | text | {key: value for key, value in settings.items() if key in outer}

    def encoder_theta(self) -> float | None:
        """Returns the base of the encoder's own RoPE, if it has one."""
        return None

    @abstractmethod
    def _encoder_options(self) -> dict[str, Any]:
        """Returns the fields of `Vision` in which families differ."""

    def architecture(self) -> Architecture:
        sizes = self.vision_config
        head_size = round_up(sizes.head_size, 16)
        for what, wrong in (
            (f"hidden_act = {sizes.hidden_act!r}", sizes.hidden_act not in sizes.activations),
            (f"{sizes.num_channels} channels", sizes.num_channels != 3),
            (f"hidden_size = {sizes.hidden_size} (it must be a multiple of {GROUP})", sizes.hidden_size % GROUP),
            (
                f"{sizes.num_attention_heads} heads",
                sizes.hidden_size % (4 * sizes.num_attention_heads) or head_size * sizes.num_attention_heads % GROUP,
            ),
        ):
            if wrong:
                raise unsupported(f"a vision_config with {what}")
        vision = Vision(
            hidden=sizes.hidden_size,
            heads=sizes.num_attention_heads,
            head_size=head_size,
            ffn=round_up(sizes.intermediate_size, GROUP),
            layers=sizes.num_hidden_layers,
            norm_epsilon=sizes.layer_norm_eps,
            patch=sizes.patch_size,
            token=self.image_token_id,
            **self._encoder_options(),
        )
        return super().architecture().with_options(vision=vision)
