"""Causal self-attention with RoPE, over a KV cache that a router reads sparsely."""

from typing import ClassVar, Literal, TypeAlias

from pydantic import Field, NonNegativeInt, PositiveInt

from dsa_edge.description.block import Block, Builder
from dsa_edge.description.cache import MARGIN, CacheLayout, CacheType
from dsa_edge.description.tensors import TensorSpecs, floats, ints
from dsa_edge.description.weights import Projection

FREQUENCIES = "rope.frequencies"
ROPE_AXES = "rope.axes"  # 1 for each pair of channels that rotates by an image token's row, and then by its column

RopeTable: TypeAlias = Literal["frequencies", "sliding", "none"]  # the usual one, that of sliding layers, and zeros


class Attention(Block):
    part: ClassVar[str] = "attention"

    kind: Literal["attention"] = "attention"
    heads: PositiveInt
    kv_heads: PositiveInt
    head_size: PositiveInt
    head_norms: bool = False  # each query and each key passes through RMSNorm before RoPE
    value_norm: bool = False  # so does each value, without weights
    output_gate: bool = False  # `qkv` has a further output for each of the result's channels, whose sigmoid scales it
    rope_table: RopeTable = "frequencies"
    rope_axes: bool = False  # multimodal RoPE: some pairs of channels also rotate by an image token's row or column
    bidirectional_images: bool = False  # a row of an image also attends to that image's later rows
    window: PositiveInt | None = None  # of sliding attention, which has no router
    window_margin: int = Field(default=MARGIN, ge=64)  # positions that the cache holds beyond the window
    router: Literal["projected", "pooled"] = "projected"
    dense_heads: bool = False  # some KV heads, which `router.dense` marks, read every key under any coverage
    cache_type: CacheType = "float16"
    shared_cache: NonNegativeInt | None = None  # the layer that writes its cache, if several read that
    writes_cache: bool = True

    @property
    def qkv_sizes(self) -> list[int]:
        """The outputs of `qkv` for the queries, the keys, the values and the output gate. Some may be 0."""
        written = self.kv_heads if self.writes_cache else 0
        heads = self.heads, written, written, self.heads if self.output_gate else 0
        return [count * self.head_size for count in heads]

    def matrices(self) -> tuple[Projection, Projection]:
        qkv = Projection("qkv", self.hidden, sum(self.qkv_sizes), self.format, norm=True)
        return qkv, self._output("out", self.heads * self.head_size)

    @property
    def state(self) -> CacheLayout | None:
        return self.read_state if self.writes_cache else None

    @property
    def read_state(self) -> CacheLayout:
        sizes = self.heads, self.kv_heads, self.head_size
        router = "none" if self.window else self.router
        return CacheLayout(*sizes, self.cache_type, self.window, router, self.window_margin)

    @property
    def frequencies(self) -> str:
        """The name of its RoPE table."""
        return f"rope.{self.rope_table}"

    def add_nodes(self, builder: Builder) -> None:
        qkv, out = self.projections
        wiring = {name.replace(".", "_"): builder.local(name) for name in self.router_tensors()}
        wiring["qkv"] = builder.project(qkv, builder.stream)
        wiring["frequencies"] = builder.shared(self.frequencies)
        wiring["rope_axes"] = builder.shared(ROPE_AXES)
        flags = {"head_norms": self.head_norms + self.value_norm, "rope_axes": int(self.rope_axes)}
        flags |= {"output_gate": int(self.output_gate), "lookahead": int(self.bidirectional_images)}
        flags["dense_heads"] = int("router_dense" in wiring)
        attributes = self.read_state.attributes() | flags | {"epsilon": builder.epsilon}
        operator = "SparseAttention"
        if self.shared_cache is not None and not self.writes_cache:
            operator = "SharedAttention"
            wiring |= {
                name: builder.of_layer(self.shared_cache, f"{self.kind}.{name}_out")
                for name in self.read_state.tensors(1, 1)
            }
        builder.project(out, builder.add(operator, builder.local(self.kind), wiring, attributes)["y"])

    def router_tensors(self) -> TensorSpecs:
        """Returns the router's weights: a matrix for each head if it is projected, and a vector if it is pooled."""
        if self.window:
            return {}
        width = self.read_state.sketch_width
        each = (self.head_size, width) if self.router == "projected" else (self.head_size,)
        specs = {"router.query": floats(self.heads, *each, role="router")}
        if self.writes_cache:
            specs["router.key"] = floats(self.kv_heads, *each, role="router")
            specs["router.bias"] = floats(self.kv_heads, width, role="router")
        if self.dense_heads:
            specs["router.dense"] = ints(self.kv_heads, role="router")
        return specs

    def own_tensors(self) -> TensorSpecs:
        specs = self.router_tensors()
        if self.head_norms:
            specs["attention.head_norms"] = floats(2, self.head_size, role="norm")
        return specs

    def shared_tensors(self) -> TensorSpecs:
        specs = {self.frequencies: floats(self.head_size // 2)}
        if self.rope_axes:
            specs[ROPE_AXES] = floats(2, self.head_size // 2)
        return specs

    def prefill_products(self, prompt: int) -> float:
        """Counts attention's own too. Prefill is not routed, so only a window limits its keys."""
        most = min(prompt, self.window or prompt)
        mean_keys = most * (1 - most / (2 * prompt))
        return super().prefill_products(prompt) + 2 * self.heads * self.head_size * mean_keys

    def why_no_kernels(self) -> str | None:
        return self.read_state.why_no_kernels()
