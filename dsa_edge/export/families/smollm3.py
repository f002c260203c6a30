"""SmolLM3: Llama, with no RoPE in every fourth layer."""

from collections.abc import Iterable

from pydantic import Field, PositiveInt

from dsa_edge.description.blocks.attention import RopeTable
from dsa_edge.export.families.keys import unsupported
from dsa_edge.export.families.llama import LlamaConfig


class SmolLM3Config(LlamaConfig):
    model_types = ("smollm3",)

    num_key_value_heads: PositiveInt | None = 4
    max_position_embeddings: PositiveInt = 32768
    tie_word_embeddings: bool = True
    rope_theta: float = Field(default=2e6, gt=1)
    no_rope_layers: list[bool] | None = None  # despite its name, it is true of a layer that has RoPE
    no_rope_layer_interval: PositiveInt = 4
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = None

    def rope_table(self, index: int) -> RopeTable:
        if self.no_rope_layers is None:
            return "frequencies" if (index + 1) % self.no_rope_layer_interval else "none"
        if len(self.no_rope_layers) < self.num_hidden_layers:
            raise unsupported(f"{len(self.no_rope_layers)} no_rope_layers for {self.num_hidden_layers} layers")
        return "frequencies" if self.no_rope_layers[index] else "none"

    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def sliding_layers(self) -> Iterable[int]:
        return (index for index in range(self.num_hidden_layers) if self.rope_table(index) == "none")
