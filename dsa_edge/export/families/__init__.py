"""The supported model families, by config.json's model_type. A new one is a subclass of LlamaConfig."""

from dsa_edge.export.families.llama import LlamaConfig
from dsa_edge.export.families.mistral import MistralConfig
from dsa_edge.export.families.qwen import Qwen2Config, Qwen3Config

FAMILIES: dict[str, type[LlamaConfig]] = {
    "llama": LlamaConfig,
    "mistral": MistralConfig,
    "qwen2": Qwen2Config,
    "qwen3": Qwen3Config,
}
