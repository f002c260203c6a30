"""A model's sizes and options, as a manifest stores them, and the layers that they describe."""

from typing import Any, Literal

from pydantic import Field, PositiveInt

from dsa_edge.description.cache import MARGIN, CacheLayout, CacheType
from dsa_edge.description.draft import DRAFT, Draft, of_draft
from dsa_edge.description.layers import (
    BUCKETS,
    FREQUENCIES,
    ROPE_AXES,
    AttentionSpec,
    BypassSpec,
    GluType,
    HeadSpec,
    LayerSpec,
    ProjectionSpec,
    RopeTable,
    Stage,
)
from dsa_edge.description.tensors import TensorSpecs, floats, prefixed
from dsa_edge.description.vision import Vision, of_vision
from dsa_edge.description.weights import WeightFormat, table_tensors
from dsa_edge.records import Record


def _stored_if_not(usual: Any, **limits: Any) -> Any:
    """A manifest leaves out such a field's usual value, so that a release without the field still opens the bundle."""
    return Field(default=usual, exclude_if=lambda value: value == usual, **limits)


def of_decoder(name: str) -> bool:
    """Whether a tensor or a node takes part in every step. The draft layer and the vision encoder run on demand."""
    return not (of_draft(name) or of_vision(name))


class LongRope(Record):
    """LongRoPE has other frequencies for a long context. Every position of that context uses them."""

    beyond: PositiveInt  # the longest context that keeps the usual ones
    frequencies: list[float]


class Architecture(Record):
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    ffn: list[int]  # neurons in each layer; pruning leaves them unequal
    vocabulary: int
    max_context: int
    norm_epsilon: float
    tied: bool
    head_norms: bool = False  # an RMSNorm on each query and each key
    windows: dict[int, PositiveInt] = Field(default={})  # by layer, where attention slides. Such a layer has no router
    window_margin: int = _stored_if_not(MARGIN, ge=64)  # positions that such a layer's cache holds beyond its window
    post_norms: bool = _stored_if_not(False)  # an RMSNorm on the output of each attention block and each FFN block
    activation: GluType = _stored_if_not("swiglu")
    rope_tables: dict[int, RopeTable] = _stored_if_not({})  # by layer, where it does not turn by the usual table
    long_rope: LongRope | None = _stored_if_not(None)
    router: Literal["projected", "pooled"] = "projected"
    bypass: bool = False  # a gate before each FFN block, which can skip it
    gated_head: bool = False
    head_buckets: PositiveInt = BUCKETS
    weight_format: WeightFormat = WeightFormat()
    cache_type: CacheType = "float16"
    draft: Draft | None = _stored_if_not(None)
    vision: Vision | None = _stored_if_not(None)
    rope_axes: bool = _stored_if_not(False)  # some pairs of channels also turn by an image token's row or column

    def layer(self, index: int) -> LayerSpec:
        """The one statement of what a layer computes."""
        hidden, ffn, form, window = self.hidden, self.ffn[index], self.weight_format, self.windows.get(index)
        router, post_norm, bypass = "none" if window else self.router, self.post_norms, self.bypass
        cache = CacheLayout(self.kv_heads, self.head_size, self.cache_type, window, router, self.window_margin)
        table = f"rope.{self.rope_tables.get(index, 'frequencies')}"
        stages: tuple[Stage, ...] = (
            ProjectionSpec("qkv", hidden, (self.heads + 2 * self.kv_heads) * self.head_size, form, norm=True),
            AttentionSpec(self.heads, cache, self.head_norms, table, rope_axes=self.rope_axes),
            ProjectionSpec("out", self.heads * self.head_size, hidden, form, residual=True, post_norm=post_norm),
            *([BypassSpec(hidden, norm_of="gate_up")] if bypass else []),
            ProjectionSpec("gate_up", hidden, 2 * ffn, form, norm=True, activation=self.activation, bypassable=bypass),
            ProjectionSpec("down", ffn, hidden, form, residual=True, bypassable=bypass, post_norm=post_norm),
        )
        return LayerSpec(index, stages)

    @property
    def layers(self) -> int:
        return len(self.ffn)

    @property
    def layer_specs(self) -> list[LayerSpec]:
        return [self.layer(index) for index in range(self.layers)]

    @property
    def embedding_parts(self) -> int:
        """An image token has an embedding, and beside it one vector to add after each of the first layers."""
        return 1 + len(self.vision.taps) if self.vision else 1

    @property
    def embedding_width(self) -> int:
        return self.embedding_parts * self.hidden

    @property
    def head(self) -> HeadSpec:
        table, buckets = "embedding" if self.tied else "head", min(self.head_buckets, self.vocabulary)
        return HeadSpec(self.hidden, self.vocabulary, self.weight_format, table, buckets, self.gated_head)

    @property
    def draft_model(self) -> "Architecture":
        """The draft layer as a model of its own. Its cache never wraps, so it can resume wherever this model can."""
        assert self.draft
        shared = {"hidden", "heads", "kv_heads", "head_size", "max_context", "norm_epsilon", "weight_format"}
        return Architecture(
            **self.model_dump(include=shared | {"cache_type"}),
            ffn=[self.draft.ffn],
            vocabulary=self.draft.vocabulary,
            tied=False,
            windows={0: self.draft.window},
            window_margin=max(self.max_context, MARGIN),
        )

    def with_draft(self, tokens: int) -> "Architecture":
        """With the draft layer that suits it, which chooses among at most so many tokens. 0 is no such layer."""
        return self.model_copy(update={"draft": Draft.for_model(self.ffn, min(tokens, self.vocabulary))})

    def draft_tensors(self) -> TensorSpecs:
        if not self.draft:
            return {}
        layer = {FREQUENCIES: floats(self.head_size // 2), **self.draft_model.layer(0).tensors()}
        return prefixed(DRAFT, layer | self.draft.outer_tensors(self.hidden, self.weight_format))

    def frequencies_for(self, context: int) -> dict[str, list[float]]:
        """The RoPE tables that a context of this length replaces, by name."""
        long = self.long_rope
        return {FREQUENCIES: long.frequencies} if long and context > long.beyond else {}

    def projections(self, layer: int) -> dict[str, tuple[int, int]]:
        """The (inputs, outputs) of a layer's projections."""
        return {name: (spec.inputs, spec.outputs) for name, spec in self.layer(layer).projections.items()}

    @property
    def layer_weights(self) -> int:
        """The weights in all layers: what an activation rate of 1 reads."""
        return sum(k * n for layer in range(self.layers) for k, n in self.projections(layer).values())

    def tensors(self) -> TensorSpecs:
        """Every weight of a bundle, in the order of the weights file."""
        table = table_tensors(self.vocabulary, self.hidden)
        specs = prefixed("embedding", table)
        for layer in self.layer_specs:
            specs |= {layer.attention.frequencies: floats(self.head_size // 2), **layer.tensors()}
        specs |= {ROPE_AXES: floats(2, self.head_size // 2)} if self.rope_axes else {}
        specs |= self.head.tensors() | prefixed(self.head.table, table) | self.draft_tensors()
        return specs | (self.vision.tensors(self.hidden) if self.vision else {})
