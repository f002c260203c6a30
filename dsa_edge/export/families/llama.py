"""The Llama family, and what the others override: the config's meaning, and where a checkpoint keeps each weight.

Reading a config needs no torch.
"""

import re
import reprlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from dsa_edge.description.architecture import Architecture, LongRope
from dsa_edge.description.block import Block
from dsa_edge.description.blocks.attention import Attention, RopeTable
from dsa_edge.description.blocks.experts import Experts
from dsa_edge.description.blocks.mlp import Mlp
from dsa_edge.description.weights import GROUP, GluType
from dsa_edge.errors import DsaEdgeError
from dsa_edge.export.families import keys
from dsa_edge.export.families.keys import each, unsupported
from dsa_edge.export.families.rope import Rope, RopeSection, Rotation

if TYPE_CHECKING:
    from torch import Tensor

FULL = "full_attention"  # this and the next are values of layer_types
SLIDING = "sliding_attention"


class Take(Protocol):
    """Reads a tensor of the checkpoint, in FP32. One that is `mapped` stays in its file, and keeps its type."""

    def __call__(self, name: str, shape: tuple[int, ...], /, mapped: bool = False) -> "Tensor": ...


class LlamaConfig(BaseModel, extra="allow"):
    """A model's config.json, with the defaults that transformers applies."""

    model_types: ClassVar[tuple[str, ...]] = ("llama",)  # the values of model_type that it reads
    head_norms: ClassVar[bool] = False  # an RMSNorm on each query and each key
    multimodal: ClassVar[bool] = False  # the checkpoint has a vision encoder too
    activation: ClassVar[GluType] = "swiglu"
    # The checkpoint's module within a layer for each projection and norm. Several are the parts of one projection.
    modules: ClassVar[dict[str, str | tuple[str, ...]]] = {
        "qkv.norm": "input_layernorm",
        "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "query_norm": "self_attn.q_norm",
        "key_norm": "self_attn.k_norm",
        "out": "self_attn.o_proj",
        "gate_up.norm": "post_attention_layernorm",
        "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
        "down": "mlp.down_proj",
    }
    final_norm: ClassVar[str] = "model.norm"
    norm_offset: ClassVar[float] = 0.0  # is added to every norm's stored weights
    tokens_without_rows: ClassVar[tuple[str, ...]] = ()  # the tokenizer may have these though the embedding does not
    harmless_keys: ClassVar[str] = ""  # a pattern for the family's own keys that change no logit
    other_layer_types: ClassVar[tuple[str, ...]] = ()  # that `mixer` knows, beside the two of attention

    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    vocab_size: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    layer_types: list[str] | None = None
    rope_theta: float = Field(default=10000.0, gt=1)
    rope_scaling: RopeSection = None
    rope_parameters: RopeSection = None  # transformers 5 writes this in place of the two above
    original_max_position_embeddings: PositiveInt | None = None  # transformers prefers it to the one inside those

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return cls.normalized(dict(settings))

    @classmethod
    def variant_for(cls, settings: dict[str, Any]) -> type["LlamaConfig"]:
        """Returns the class that reads this config, where one model_type stands for several kinds of model."""
        return cls

    @classmethod
    def normalized(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Rewrites a config's nested or older keys as the fields that read them."""
        return settings

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def max_context(self) -> int:
        return self.rotation().context

    def biased(self) -> set[str]:
        """Returns the projections that have a bias."""
        names = {"qkv", "out"} if self.attention_bias else set()
        return names | {"gate_up", "down"} if self.mlp_bias else names

    def window(self) -> int | None:
        return None

    def sliding_layers(self) -> Iterable[int]:
        """Returns the layers that slide if the config has a window and no layer_types."""
        return range(self.num_hidden_layers)

    def rope_table(self, index: int) -> RopeTable:
        return "frequencies"

    def rotation(self, table: RopeTable = "frequencies") -> Rotation:
        if table == "none":
            return Rotation(self.rope_theta, 0, self.max_context())
        return self._rotation(*self._rope(), self.head_size)

    def embedding_scale(self) -> float:
        return 1.0

    def query_scale(self, head_size: int) -> float:
        """Returns what multiplies attention's scores, beside the usual 1 / sqrt(head size)."""
        return 1.0

    def residual_scale(self) -> float:
        """Returns what multiplies each block's output before it joins the residual stream."""
        return 1.0

    def logit_scale(self) -> float:
        return 1.0

    def rope_axes(self) -> list[list[bool]]:
        """Marks the pairs of channels that multimodal RoPE rotates by an image token's row, and by its column."""
        return []

    def ffn_size(self) -> int:
        return self.intermediate_size

    def layer_blocks(self, layer: int) -> list[Block]:
        return [self.mixer(layer), self.mlp(layer)]

    def mixer(self, layer: int) -> Block:
        """Returns the block that comes before a layer's feed-forward block."""
        window = self.window() if layer in self._sliding() else None
        return Attention(
            layer=layer,
            hidden=self.hidden_size,
            post_norm="out.post_norm" in self.modules,
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_size=self.head_size,
            head_norms=self.head_norms,
            rope_table=self.rope_table(layer),
            rope_axes=bool(self.rope_axes()),
            window=window if window and window < self.max_context() else None,
        )

    def mlp(self, layer: int) -> Block:
        return Mlp(
            layer=layer,
            hidden=self.hidden_size,
            post_norm="down.post_norm" in self.modules,
            neurons=self.ffn_size(),
            activation=self.activation,
        )

    def experts(self, layer: int, neurons: int, routed: int, chosen: int, **options: Any) -> Block:
        if neurons % GROUP or chosen > routed:
            raise unsupported(
                f"{chosen} of {routed} experts with {neurons} neurons (those must be a multiple of {GROUP})"
            )
        sizes: dict[str, Any] = {"neurons": neurons, "routed": routed, "chosen": chosen}
        return Experts(layer=layer, hidden=self.hidden_size, activation=self.activation, **sizes | options)

    def modules_of(self, block: Block) -> dict[str, str | tuple[str, ...]]:
        return self.modules

    def unused_tensors(self) -> list[str]:
        """Returns the tensors that a checkpoint may have, though transformers does not use them."""
        return []

    def left_out(self) -> list[str]:
        """Returns what the checkpoint can take that the export cannot, where a user might not expect that."""
        return []

    def own_weights(self, block: Block, take: Take) -> dict[str, "Tensor"]:
        """Reads the `own_tensors` of a kind of block that Llama lacks. `take` goes by names within the layer."""
        return {}

    def architecture(self) -> Architecture:
        """Returns the model's description, or raises an error that names what is not supported."""
        heads = self.num_attention_heads
        for what, size, unit in (
            ("hidden_size", self.hidden_size, GROUP),
            ("intermediate_size", self.ffn_size(), GROUP),
            ("head_dim", self.head_size, 16),
            ("num_attention_heads x head_dim", heads * self.head_size, GROUP),
            ("num_attention_heads", heads, self.num_key_value_heads or heads),
        ):
            if size % unit or not size:
                raise unsupported(f"{what} = {size} (it must be a multiple of {unit})")
        self._check_layer_types()
        layers = range(self.num_hidden_layers)
        architecture = Architecture(
            hidden=self.hidden_size,
            vocabulary=self.vocab_size,
            max_context=self.max_context(),
            norm_epsilon=self.rms_norm_eps,
            tied=self.tie_word_embeddings,
            blocks=tuple(block for layer in layers for block in self.layer_blocks(layer)),
            long_rope=self._long_rope(),
        )
        refused = [
            f"{prefix}{key} = {reprlib.repr(settings[key])}"
            for prefix, settings, neutral in self._unread()
            for key in keys.changes_arithmetic(settings, neutral)
        ]
        if refused:
            raise unsupported(" and ".join(refused))
        return architecture

    def unknown_keys(self) -> list[str]:
        """Returns the keys that may or may not change the arithmetic."""
        found = [
            prefix + key for prefix, settings, neutral in self._unread() for key in keys.unknown(settings, neutral)
        ]
        return [key for key in found if not re.fullmatch(self.harmless_keys, key)]

    def neutral_values(self) -> keys.Neutral:
        """Returns the harmless values of each key that no field reads but that can change the arithmetic."""
        layers = self.num_hidden_layers
        biased = self.biased()
        activations = keys.TANH_GELU if self.activation == "geglu" else ("silu", "swish")
        neutral = {
            **keys.NEUTRAL,
            **each("hidden_act hidden_activation activation_function mlp_hidden_act", *activations),
            **each("query_pre_attn_scalar v_head_dim qk_head_dim qk_rope_head_dim rotary_dim", self.head_size),
            **each("attention_multiplier", self.head_size**-0.5),
            **each("scale_depth", layers**0.5),
            **each("dim_model_base", self.hidden_size),
            **each("layer_norm_eps layer_norm_epsilon norm_eps norm_epsilon", self.rms_norm_eps),
            **each("rope_local_base_freq rotary_emb_base", self._rope()[1]),
            **each("use_qk_norm qk_norm qk_layernorm qk_layer_norms", self.head_norms),
            **each("qkv_bias use_qkv_bias", "qkv" in biased),
            **each("attention_out_bias", "out" in biased),
            **each("use_bias", bool(biased)),
            **each("no_rope_layers", [1] * layers),  # a 1 marks a layer that has RoPE
        }
        # A window that holds the whole context, or an interval longer than the model, has no effect.
        extra = self.model_extra or {}
        least = dict.fromkeys(("sliding_window", "attention_chunk_size"), self.max_context())
        least["no_rope_layer_interval"] = 0 if extra.get("no_rope_layers") else layers + 1
        for key, limit in least.items():
            value = extra.get(key)
            neutral[key] = (value,) if isinstance(value, int) and value >= limit else ()
        return neutral

    def _sliding(self) -> list[int]:
        if self.layer_types is None:
            return list(self.sliding_layers())
        return [index for index, kind in enumerate(self.layer_types) if kind == SLIDING]

    def _check_layer_types(self) -> None:
        if self.layer_types is None:
            return
        if other := set(self.layer_types) - {FULL, SLIDING, *self.other_layer_types}:
            raise unsupported(f"layer_types with {min(other)!r}")
        if SLIDING in self.layer_types and not self.window():
            raise unsupported(f"layer_types with {SLIDING!r} and no window in use")
        if len(self.layer_types) != self.num_hidden_layers:
            raise unsupported(f"{len(self.layer_types)} layer_types for {self.num_hidden_layers} layers")

    def _long_rope(self) -> LongRope | None:
        tables = set(map(self.rope_table, range(self.num_hidden_layers)))
        if "sliding" in tables and self.rotation("sliding").long:
            raise unsupported("LongRoPE in the sliding layers")
        long = self.rotation().long
        if not (long and "frequencies" in tables):
            return None
        beyond, frequencies = long
        zeros = [0.0] * (self.head_size // 2 - len(frequencies))
        return LongRope(beyond=beyond, frequencies=frequencies.astype("float32").tolist() + zeros)

    def _rope_sections(self) -> dict[str, Rope | None]:
        return {"rope_scaling": self.rope_scaling, "rope_parameters": self.rope_parameters}

    def _unread(self) -> list[tuple[str, dict[str, Any], keys.Neutral]]:
        """Returns each section's prefix, the keys that no field reads, and their neutral values."""
        sections = [("", self.model_extra or {}, self.neutral_values())]
        ropes = ((name, rope) for name, rope in self._rope_sections().items() if rope)
        return sections + [(f"{name}.", rope.model_extra or {}, keys.NEUTRAL_IN_ROPE) for name, rope in ropes]

    def _rope(self) -> tuple[Rope, float]:
        """Returns the section that holds, and RoPE's base."""
        rope = self.rope_scaling or self.rope_parameters or Rope()
        theta = rope.rope_theta or self.rope_theta
        other = self.rope_parameters.rope_theta if self.rope_parameters else None
        if other not in (None, theta):
            raise DsaEdgeError(
                f"The checkpoint's config.json has rope_parameters.rope_theta = {other}, but its rope_scaling "
                f"replaces that with {theta}. Put all of RoPE's settings in one of the two."
            )
        return rope, theta

    def _rotation(self, rope: Rope, theta: float, channels: int) -> Rotation:
        longest = self.max_position_embeddings
        original = self.original_max_position_embeddings or rope.original_max_position_embeddings or longest
        return rope.rotation(theta, channels, original, longest)


class PartialRopeConfig(LlamaConfig):
    """The config of a family whose RoPE may rotate only the first channels of a head."""

    partial_rotary_factor: float = Field(default=1.0, gt=0, le=1)

    @classmethod
    def normalized(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Takes the factor out of RoPE's section, where it outranks one beside that."""
        settings = super().normalized(settings)
        for name in ("rope_parameters", "rope_scaling"):
            if isinstance(settings.get(name), dict) and "partial_rotary_factor" in settings[name]:
                section = settings[name] = dict(settings[name])
                settings["partial_rotary_factor"] = section.pop("partial_rotary_factor")
        return settings

    def rotation(self, table: RopeTable = "frequencies") -> Rotation:
        channels = int(self.head_size * self.partial_rotary_factor)
        if channels % 2 or not channels:
            raise unsupported(f"partial_rotary_factor = {self.partial_rotary_factor}, for {channels} channels")
        return self._rotation(*self._rope(), channels)
