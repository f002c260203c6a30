"""Qwen2 and 2.5: Llama with biases on queries, keys and values. Qwen3: with a norm on each head instead."""

from typing import ClassVar

from pydantic import PositiveInt

from dsa_edge.export.families.llama import LlamaConfig


class _QwenConfig(LlamaConfig):
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    sliding_window: int | None = None  # of no effect without use_sliding_window, which is refused


class Qwen2Config(_QwenConfig):
    def biased(self) -> set[str]:
        return {"qkv"}


class Qwen3Config(_QwenConfig):
    head_norms: ClassVar[bool] = True
    head_dim: PositiveInt | None = 128
