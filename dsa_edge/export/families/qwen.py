"""Qwen2 and 2.5: Llama with biases on queries, keys and values. Qwen3: with a norm on each head instead."""

from collections.abc import Iterable
from typing import ClassVar

from pydantic import NonNegativeInt, PositiveInt

from dsa_edge.export.families.llama import LlamaConfig


class _QwenConfig(LlamaConfig):
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    use_sliding_window: bool = False
    sliding_window: NonNegativeInt | None = 4096
    max_window_layers: NonNegativeInt = 28  # despite its name, the first layer that slides

    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def sliding_layers(self) -> Iterable[int]:
        return range(self.max_window_layers, self.num_hidden_layers)


class Qwen2Config(_QwenConfig):
    model_types: ClassVar[tuple[str, ...]] = ("qwen2",)

    def biased(self) -> set[str]:
        return {"qkv"}


class Qwen3Config(_QwenConfig):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3",)
    head_norms = True
    head_dim: PositiveInt | None = 128
