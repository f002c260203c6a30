"""Gemma 4: larger heads in the full layers, caches that later layers share, per-layer embeddings and capped logits."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt

from dsa_edge.description.architecture import Architecture
from dsa_edge.description.block import Block
from dsa_edge.description.blocks.attention import Attention, RopeTable
from dsa_edge.description.blocks.experts import ROUTER_NORM, Experts
from dsa_edge.description.blocks.layer_embedding import LayerEmbedding
from dsa_edge.description.cache import MARGIN
from dsa_edge.description.vision import FilledFrame
from dsa_edge.description.weights import GROUP
from dsa_edge.export.families.gemma3 import Gemma3TextConfig
from dsa_edge.export.families.keys import text_section, unsupported
from dsa_edge.export.families.llama import FULL, SLIDING, LlamaConfig, Take
from dsa_edge.export.families.rope import Rotation
from dsa_edge.export.families.vision import Channels, EncoderSizes, ProcessorSettings, VisionLanguageConfig

if TYPE_CHECKING:
    from torch import Tensor

_ROPE = {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}, SLIDING: {}}
_PERIOD = 6  # of the full layers, where a config has no layer_types


class _FullHeads(BaseModel, extra="forbid"):
    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None


class Gemma4TextConfig(Gemma3TextConfig):
    model_types: ClassVar[tuple[str, ...]] = ("gemma4_text",)
    multimodal = True  # saved without its encoders, a model may keep the names that its tensors had
    modules = Gemma3TextConfig.modules | {
        "experts": "experts",
        "experts.router": "router.proj",
        "experts.mlp_norm": "post_feedforward_layernorm_1",
        "experts.own_norm": "post_feedforward_layernorm_2",
        "experts.sum_norm": "post_feedforward_layernorm",
        "experts.scales": "router.per_expert_scale",
        "expert_gate_up.norm": "pre_feedforward_layernorm_2",
        "embedding_gate": "per_layer_input_gate",
        "embedding_out": "per_layer_projection",
        "embedding_out.post_norm": "post_per_layer_input_norm",
    }
    norm_offset = 0.0
    tokens_without_rows = ()
    harmless_keys = r"vision_soft_tokens_per_image|eoa_token_index"

    num_hidden_layers: PositiveInt = 30
    vocab_size: PositiveInt = 262144
    sliding_window: PositiveInt | None = 512
    final_logit_softcapping: PositiveFloat | None = None
    use_bidirectional_attention: Literal["vision"] | None = None  # changes only how an image's rows attend
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None
    per_layer_config: dict[NonNegativeInt, _FullHeads] | None = None  # transformers 5 writes this for the two above
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: NonNegativeInt = 256
    vocab_size_per_layer_input: NonNegativeInt = 262144
    pad_token_id: NonNegativeInt | None = 0
    enable_moe_block: bool = False
    num_experts: NonNegativeInt | None = None
    top_k_experts: NonNegativeInt | None = None
    moe_intermediate_size: NonNegativeInt | None = None
    expert_intermediate_size: NonNegativeInt | None = None  # an earlier name of that

    @classmethod
    def normalized(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return super().normalized(settings | {"rope_parameters": settings.get("rope_parameters") or _ROPE})

    def sliding_layers(self) -> Iterable[int]:
        return (index for index in range(self.num_hidden_layers) if (index + 1) % _PERIOD)

    def rotation(self, table: RopeTable = "frequencies") -> Rotation:
        return super().rotation(table) if table == "sliding" else self._rotation(*self._rope(), self._full_heads()[1])

    def query_scale(self, head_size: int) -> float:
        return float(head_size**0.5)

    def layer_blocks(self, layer: int) -> list[Block]:
        """The last block of a layer scales the stream."""
        is_shared = layer >= self._own_caches
        mlp = self.mlp(layer)
        if is_shared and self.use_double_wide_mlp:
            mlp = mlp.model_copy(update={"neurons": 2 * self.ffn_size()})
        blocks = [self.mixer(layer), mlp]
        if self.enable_moe_block:
            neurons = self.moe_intermediate_size or self.expert_intermediate_size
            if not (neurons and self.num_experts and self.top_k_experts):
                raise unsupported("enable_moe_block without moe_intermediate_size, num_experts and top_k_experts")
            blocks[1] = mlp.model_copy(update={"beside_experts": True, "post_norm": False})
            blocks.append(self.experts(layer, neurons, self.num_experts, self.top_k_experts, beside_mlp=True))
        if width := self.hidden_size_per_layer_input:
            blocks.append(
                LayerEmbedding(layer=layer, hidden=self.hidden_size, post_norm=True, width=width, index=layer)
            )
        return [*blocks[:-1], blocks[-1].model_copy(update={"gain": True})]

    def mixer(self, layer: int) -> Block:
        """A layer without a cache reads that of the last layer of its type that has one."""
        table = self.rope_table(layer)
        changes: dict[str, Any] = {"value_norm": True}
        if table != "sliding":
            changes["kv_heads"], changes["head_size"] = self._full_heads()
        alike = [index for index in range(self.num_hidden_layers) if self.rope_table(index) == table]
        owner = max((index for index in alike if index < self._own_caches), default=None)
        if owner is None:
            raise unsupported(f"num_kv_shared_layers = {self.num_kv_shared_layers}, with no cache for layer {layer}")
        if owner <= layer and owner < alike[-1]:
            changes |= {"shared_cache": owner, "writes_cache": layer == owner}
        return super().mixer(layer).model_copy(update=changes)

    def modules_of(self, block: Block) -> dict[str, str | tuple[str, ...]]:
        if self.attention_k_eq_v and isinstance(block, Attention) and block.rope_table != "sliding":
            return self.modules | {"qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.k_proj")}
        return self.modules

    def unused_tensors(self) -> list[str]:
        layers = range(self._own_caches, self.num_hidden_layers)
        return [
            f"model.layers.{layer}.self_attn.{name}.weight"
            for layer in layers
            for name in ("k_proj", "v_proj", "k_norm")
        ]

    def architecture(self) -> Architecture:
        kv_heads, head_size = self._full_heads()
        width = self.hidden_size_per_layer_input
        table = self.vocab_size_per_layer_input
        for what, is_wrong in (
            (f"a global_head_dim of {head_size} (it must be a multiple of {GROUP})", head_size % GROUP),
            (f"{kv_heads} KV heads for {self.num_attention_heads} heads", self.num_attention_heads % kv_heads),
            (f"hidden_size_per_layer_input = {width} (it must be a multiple of {GROUP})", width % GROUP),
            (f"vocab_size_per_layer_input = {table} for {self.vocab_size} tokens", width and table != self.vocab_size),
        ):
            if is_wrong:
                raise unsupported(what)
        return super().architecture().with_options(soft_cap=self.final_logit_softcapping)

    def own_weights(self, block: Block, take: Take) -> dict[str, "Tensor"]:
        if not isinstance(block, Experts):
            return {}
        return {ROUTER_NORM: take("router.scale", (block.hidden,)) / block.hidden**0.5}

    @property
    def _own_caches(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    def _sliding(self) -> list[int]:
        """The last layer never slides, whatever the config says."""
        return [index for index in super()._sliding() if index < self.num_hidden_layers - 1]

    def _full_heads(self) -> tuple[int, int]:
        """Returns the KV heads of a full layer, and their size."""
        usual = self.num_key_value_heads or self.num_attention_heads
        if self.per_layer_config is None:
            return (self.attention_k_eq_v and self.num_global_key_value_heads) or usual, self.global_head_dim
        layers = (self.per_layer_config.get(layer, _FullHeads()) for layer in range(self.num_hidden_layers))
        sizes = [(own.num_key_value_heads or usual, own.head_dim or self.head_size) for own in layers]
        sliding = self._sliding()
        if sizes != [(usual, self.head_size) if layer in sliding else sizes[-1] for layer in range(len(sizes))]:
            raise unsupported("a per_layer_config in which layers of one type differ")
        return sizes[-1]


class _WithoutImages(Gemma4TextConfig):
    """A whole checkpoint that has no vision encoder."""

    vision_config: None = None
    audio_config: dict[str, Any] | None = None

    @classmethod
    def normalized(cls, settings: dict[str, Any]) -> dict[str, Any]:
        outer = {
            key: settings[key] for key in ("vision_config", "audio_config", "tie_word_embeddings") if key in settings
        }
        others = {key: value for key, value in settings.items() if key not in {*cls.model_fields, "text_config"}}
        return super().normalized(others | text_section(settings) | outer)

    def left_out(self) -> list[str]:
        return ["sound"] * (self.audio_config is not None)


class _Encoder(EncoderSizes):
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_attention_heads: PositiveInt = 12
    num_key_value_heads: PositiveInt = 12
    num_hidden_layers: PositiveInt = 16
    head_dim: PositiveInt = 64
    patch_size: PositiveInt = 16
    hidden_act: str = Field(default="gelu_pytorch_tanh", validation_alias="hidden_activation")
    layer_norm_eps: PositiveFloat = Field(default=1e-6, validation_alias=AliasChoices("rms_norm_eps"))
    pooling_kernel_size: PositiveInt = 3
    position_embedding_size: PositiveInt = 10240
    use_clipped_linears: bool = False
    standardize: bool = False
    rope_parameters: dict[str, Any] | None = None

    @property
    def head_size(self) -> int:
        return self.head_dim


class _Processor(ProcessorSettings):
    do_normalize: bool = False
    image_mean: Channels = (0.0, 0.0, 0.0)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (1.0, 1.0, 1.0)
    resample: int = Field(default=3, ge=0, le=5)
    max_soft_tokens: PositiveInt = 280


class Gemma4Config(VisionLanguageConfig, Gemma4TextConfig):
    model_types = ("gemma4",)
    text_types = ("gemma4_text",)
    own_keys = ("boi_token_id", "eoi_token_id", "audio_config")
    encoder_names: ClassVar[dict[str, str | tuple[str, ...]]] = {
        "connectors.0.out": "model.embed_vision.embedding_projection"
    }

    vision_config: _Encoder = _Encoder()
    audio_config: dict[str, Any] | None = None
    image_processor: _Processor | None = None
    image_token_id: NonNegativeInt = 258880
    boi_token_id: NonNegativeInt = 255999
    eoi_token_id: NonNegativeInt = 258882

    @classmethod
    def variant_for(cls, settings: dict[str, Any]) -> type[LlamaConfig]:
        return _WithoutImages if settings.get("vision_config") is None else cls

    @classmethod
    def normalized(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return Gemma4TextConfig.normalized(super().normalized(settings))

    def left_out(self) -> list[str]:
        return ["sound"] * (self.audio_config is not None)

    def mixer(self, layer: int) -> Block:
        """In the larger models, an image is bidirectional in the sliding layers. Their rings then hold all of it."""
        block = super().mixer(layer)
        if not self.use_bidirectional_attention or self.rope_table(layer) != "sliding":
            return block
        margin = max((self.image_processor or _Processor()).max_soft_tokens, MARGIN)
        return block.model_copy(update={"bidirectional_images": True, "window_margin": margin})

    def encoder_theta(self) -> float:
        return float((self.vision_config.rope_parameters or {}).get("rope_theta", 100))

    def _encoder_options(self) -> dict[str, Any]:
        sizes = self.vision_config
        if sizes.num_key_value_heads != sizes.num_attention_heads or sizes.head_dim % 4:
            raise unsupported(f"a vision_config with {sizes.num_key_value_heads} KV heads of {sizes.head_dim}")
        processor = self.image_processor or _Processor()
        merge = sizes.pooling_kernel_size
        pixels = processor.of_pixels()  # which the encoder then takes from 0 to 1 to between -1 and 1
        pixels["pixel_scale"] = [2 * scale for scale in pixels["pixel_scale"]]
        pixels["pixel_offset"] = [2 * offset - 1 for offset in pixels["pixel_offset"]]
        most = processor.max_soft_tokens * (sizes.patch_size * merge) ** 2
        width = self.hidden_size_per_layer_input
        return {
            "merge": merge,
            "table_side": processor.max_soft_tokens * merge,
            "rope": True,
            "gemma_layers": True,
            "layer_inputs": (self.num_hidden_layers, width) if width else None,
            "framing": FilledFrame(most_pixels=most, opening=self.boi_token_id, closing=self.eoi_token_id),
            **pixels,
        }
