"""SmolVLM and SmolVLM2: Llama behind a SigLIP encoder, which sees an image as tiles and an overview."""

from typing import Any, ClassVar

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from dsa_edge.description.vision import Tiles
from dsa_edge.export.families.keys import unsupported
from dsa_edge.export.families.vision import EncoderSizes, ProcessorSettings, VisionLanguageConfig

_LAYER = "model.vision_model.encoder.layers.{}."


class _Edge(BaseModel):
    longest_edge: PositiveInt


class _Siglip(EncoderSizes):
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    patch_size: PositiveInt = 32
    image_size: PositiveInt = 224


class _Processor(ProcessorSettings):
    do_image_splitting: bool = True
    size: _Edge = _Edge(longest_edge=4 * 364)
    max_image_size: _Edge = _Edge(longest_edge=364)


class SmolVlmConfig(VisionLanguageConfig):
    model_types = ("idefics3", "smolvlm")
    text_types = ("llama",)
    own_keys = ("scale_factor",)
    encoder_names: ClassVar = {
        "positions": "model.vision_model.embeddings.position_embedding",
        "patches": "model.vision_model.embeddings.patch_embedding",
        "layers.{}.qkv": tuple(f"{_LAYER}self_attn.{part}_proj" for part in "qkv"),
        "layers.{}.qkv.norm": f"{_LAYER}layer_norm1",
        "layers.{}.out": f"{_LAYER}self_attn.out_proj",
        "layers.{}.up": f"{_LAYER}mlp.fc1",
        "layers.{}.up.norm": f"{_LAYER}layer_norm2",
        "layers.{}.down": f"{_LAYER}mlp.fc2",
        "connectors.0.out": "model.connector.modality_projection.proj",
        "connectors.0.out.norm": "model.vision_model.post_layernorm",
    }

    vision_config: _Siglip = _Siglip()
    image_processor: _Processor | None = None
    image_token_id: NonNegativeInt = 128257
    scale_factor: PositiveInt = 2

    def _encoder_options(self) -> dict[str, Any]:
        side = self.vision_config.image_size
        patch = self.vision_config.patch_size
        processor = self.image_processor or _Processor(max_image_size=_Edge(longest_edge=side))
        tile = processor.max_image_size.longest_edge
        if tile != side or side // patch % self.scale_factor or side % patch:
            raise unsupported(
                f"tiles of {tile} pixels for an image_size of {side}, in tokens of {patch * self.scale_factor}"
            )
        longest = processor.size.longest_edge if processor.do_resize else None
        framing = Tiles(side=side, longest=longest, split=processor.do_image_splitting)
        return {"merge": self.scale_factor, "table_side": side // patch, "framing": framing, **processor.of_pixels()}
