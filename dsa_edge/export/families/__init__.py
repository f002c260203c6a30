"""The supported model families, by config.json's model_type. A new one is a subclass of LlamaConfig."""

from pathlib import Path

from pydantic import ValidationError

from dsa_edge.errors import DsaEdgeError, explain
from dsa_edge.export.families.gemma3 import Gemma3Config, Gemma3TextConfig
from dsa_edge.export.families.llama import LlamaConfig
from dsa_edge.export.families.mistral import MistralConfig
from dsa_edge.export.families.phi3 import Phi3Config
from dsa_edge.export.families.qwen import Qwen2Config, Qwen3Config
from dsa_edge.export.families.qwen3_vl import Qwen3VlConfig
from dsa_edge.export.families.smollm3 import SmolLM3Config
from dsa_edge.export.families.smolvlm import SmolVlmConfig
from dsa_edge.export.families.vision import PROCESSOR, VisionLanguageConfig, read_processor
from dsa_edge.hub import read_json

FAMILIES: dict[str, type[LlamaConfig]] = {
    "llama": LlamaConfig,
    "mistral": MistralConfig,
    "ministral": MistralConfig,
    "qwen2": Qwen2Config,
    "qwen3": Qwen3Config,
    "smollm3": SmolLM3Config,
    "phi3": Phi3Config,
    "gemma3_text": Gemma3TextConfig,
    "gemma3": Gemma3Config,
    "idefics3": SmolVlmConfig,
    "smolvlm": SmolVlmConfig,
    "qwen3_vl": Qwen3VlConfig,
}


def read_config(folder: Path, model: str, adapter: Path | None = None) -> LlamaConfig:
    """The config.json in `folder`, as its family reads it. `model` is the name to use in an error.

    An image processor's settings in the folder `adapter` replace the checkpoint's.
    """
    settings = read_json(folder / "config.json")
    family = FAMILIES.get(str(settings.get("model_type")))
    classes = settings.get("architectures") or []
    endings = ("ForCausalLM", *["ForConditionalGeneration"] * bool(family and family.multimodal))
    if family is None or not isinstance(classes, list) or not all(str(name).endswith(endings) for name in classes):
        raise DsaEdgeError(
            f"{model} has the architecture {settings.get('model_type')!r} {classes}, which is not supported. "
            f"Use a causal language model of type {', '.join(FAMILIES)}."
        )
    if issubclass(family, VisionLanguageConfig):
        settings[PROCESSOR] = (adapter and read_processor(adapter)) or read_processor(folder)
    try:
        return family.model_validate(settings)
    except ValidationError as error:
        raise DsaEdgeError(f"{folder / 'config.json'} is invalid: {explain(error)}. Correct it.") from error
