"""Mistral: Llama, with a sliding window in some releases. Ministral's slides only in the layers that it lists."""

from pydantic import PositiveInt

from dsa_edge.export.families.llama import LlamaConfig


class MistralConfig(LlamaConfig):
    model_types = ("mistral", "ministral")

    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    sliding_window: PositiveInt | None = 4096

    def window(self) -> int | None:
        return self.sliding_window
