"""The Llama family, and what the others override: the config's meaning, and where a checkpoint keeps each weight.

Reading a config needs no torch.
"""

import reprlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from dsa_edge.description.architecture import Architecture, LongRope
from dsa_edge.description.layers import GluType, RopeTable
from dsa_edge.description.weights import GROUP
from dsa_edge.errors import DsaEdgeError
from dsa_edge.export.families import keys
from dsa_edge.export.families.keys import unsupported
from dsa_edge.export.families.rope import Rope, RopeSection, Rotation

if TYPE_CHECKING:
    from torch import Tensor

    from dsa_edge.export.model.network import Network

Take: TypeAlias = Callable[[str, tuple[int, ...]], "Tensor"]  # a tensor of the checkpoint by name and shape
FULL, SLIDING = "full_attention", "sliding_attention"  # the values of layer_types


class LlamaConfig(BaseModel, extra="allow"):
    """config.json, with the defaults that transformers applies."""

    head_norms: ClassVar[bool] = False  # an RMSNorm on each query and each key
    multimodal: ClassVar[bool] = False  # the checkpoint has a vision encoder too
    activation: ClassVar[GluType] = "swiglu"
    fused: ClassVar[bool] = False  # the checkpoint has one matrix for queries, keys and values, and one for gate and up
    # The checkpoint's names for the RMSNorm before a projection, and for the one after it.
    norms: ClassVar[dict[str, str]] = {"qkv": "input_layernorm", "gate_up": "post_attention_layernorm"}
    post_norms: ClassVar[dict[str, str]] = {}
    norm_offset: ClassVar[float] = 0.0  # is added to every norm's stored weights
    tokens_without_rows: ClassVar[tuple[str, ...]] = ()  # the tokenizer may have these though the embedding does not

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

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def max_context(self) -> int:
        return self.rotation().context

    def biased(self) -> set[str]:
        """The projections that have a bias."""
        return {*(("qkv", "out") if self.attention_bias else ()), *(("gate_up", "down") if self.mlp_bias else ())}

    def window(self) -> int | None:
        """The keys that a row of a sliding layer attends to."""
        return None

    def sliding_layers(self) -> Iterable[int]:
        """Those that slide if the config has a window and no layer_types."""
        return range(self.num_hidden_layers)

    def rope_table(self, index: int) -> RopeTable:
        return "frequencies"

    def rotation(self, table: RopeTable = "frequencies") -> Rotation:
        return self._rotation(*self._rope(), self.head_size)

    def embedding_scale(self) -> float:
        return 1.0

    def query_scale(self) -> float:
        """What multiplies attention's scores, beside the usual 1 / sqrt(head size)."""
        return 1.0

    def architecture(self) -> Architecture:
        """The model's sizes, or an error that names what is not supported."""
        heads, kv_heads = self.num_attention_heads, self.num_key_value_heads or self.num_attention_heads
        for what, size, unit in (
            ("hidden_size", self.hidden_size, GROUP),
            ("intermediate_size", self.intermediate_size, GROUP),
            ("head_dim", self.head_size, 16),
            ("num_attention_heads x head_dim", heads * self.head_size, GROUP),
            ("num_attention_heads", heads, kv_heads),
        ):
            if size % unit or not size:
                raise unsupported(f"{what} = {size} (it must be a multiple of {unit})")
        context, window, sliding = self.max_context(), self.window(), self._sliding()
        tables = {index: self.rope_table(index) for index in range(self.num_hidden_layers)}
        shape = Architecture(
            hidden=self.hidden_size,
            heads=heads,
            kv_heads=kv_heads,
            head_size=self.head_size,
            ffn=[self.intermediate_size] * self.num_hidden_layers,
            vocabulary=self.vocab_size,
            max_context=context,
            norm_epsilon=self.rms_norm_eps,
            tied=self.tie_word_embeddings,
            head_norms=self.head_norms,
            post_norms=bool(self.post_norms),
            activation=self.activation,
            windows=dict.fromkeys(sliding, window) if window and window < context else {},
            rope_tables={index: table for index, table in tables.items() if table != "frequencies"},
            long_rope=self._long_rope(set(tables.values())),
        )
        if refused := [
            f"{prefix}{key} = {reprlib.repr(settings[key])}"
            for prefix, settings, neutral in self._unread(shape)
            for key in keys.changes_arithmetic(settings, neutral)
        ]:
            raise unsupported(" and ".join(refused))
        return shape

    def unknown_keys(self) -> list[str]:
        """Those that may or may not change the arithmetic."""
        sections = self._unread(self.architecture())
        return [prefix + key for prefix, settings, neutral in sections for key in keys.unknown(settings, neutral)]

    def network(self, take: Take) -> "Network":
        from dsa_edge.export.source.assembly import assemble

        return assemble(self, take)

    def _sliding(self) -> list[int]:
        if self.layer_types is None:
            return list(self.sliding_layers())
        if other := set(self.layer_types) - {FULL, *[SLIDING] * bool(self.window())}:
            raise unsupported(f"layer_types with {min(other)!r}{' and no window in use' * (min(other) == SLIDING)}")
        if len(self.layer_types) != self.num_hidden_layers:
            raise unsupported(f"{len(self.layer_types)} layer_types for {self.num_hidden_layers} layers")
        return [index for index, kind in enumerate(self.layer_types) if kind == SLIDING]

    def _long_rope(self, tables: set[RopeTable]) -> LongRope | None:
        long = {table: found for table in tables if (found := self.rotation(table).long)}
        if long.keys() - {"frequencies"}:
            raise unsupported("LongRoPE in the sliding layers")
        if not long:
            return None
        beyond, frequencies = long["frequencies"]
        unturned = [0.0] * (self.head_size // 2 - len(frequencies))
        return LongRope(beyond=beyond, frequencies=frequencies.astype("float32").tolist() + unturned)

    def _rope_sections(self) -> dict[str, Rope | None]:
        return {"rope_scaling": self.rope_scaling, "rope_parameters": self.rope_parameters}

    def _unread(self, shape: Architecture) -> list[tuple[str, dict[str, Any], dict[str, tuple[Any, ...]]]]:
        """For the config and each section of it: a prefix, the keys that no field reads, and their neutral values."""
        extra = self.model_extra or {}
        sections = [("", extra, keys.neutral_values(extra, shape, self._rope()[1], self.biased()))]
        ropes = ((name, rope) for name, rope in self._rope_sections().items() if rope)
        return sections + [(f"{name}.", rope.model_extra or {}, keys.NEUTRAL_IN_ROPE) for name, rope in ropes]

    def _rope(self) -> tuple[Rope, float]:
        """The section that holds, and RoPE's base."""
        rope = self.rope_scaling or self.rope_parameters or Rope()
        theta = rope.rope_theta or self.rope_theta
        if self.rope_parameters and (other := self.rope_parameters.rope_theta) not in (None, theta):
            raise DsaEdgeError(
                f"The checkpoint's config.json has rope_parameters.rope_theta = {other}, but its rope_scaling "
                f"replaces that with {theta}. Put all of RoPE's settings in one of the two."
            )
        return rope, theta

    def _rotation(self, rope: Rope, theta: float, channels: int) -> Rotation:
        longest = self.max_position_embeddings
        original = self.original_max_position_embeddings or rope.original_max_position_embeddings or longest
        return rope.rotation(theta, channels, original, longest)
