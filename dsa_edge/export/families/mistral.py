"""Mistral: Llama, with a sliding window in some releases."""

from pydantic import PositiveInt

from dsa_edge.export.families.llama import LlamaConfig


class MistralConfig(LlamaConfig):
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    sliding_window: PositiveInt | None = 4096

    def max_context(self) -> int:
        """Within the window, attention is plain. So the window becomes the limit."""
        return min(self.max_position_embeddings, self.sliding_window or self.max_position_embeddings)
