"""The supported model families. A new one is a module here, with a subclass of LlamaConfig that has `model_types`."""

from pathlib import Path

from dsa_edge.discovery import import_submodules
from dsa_edge.errors import DsaEdgeError
from dsa_edge.export.families.llama import LlamaConfig
from dsa_edge.export.families.vision import PROCESSOR, VisionLanguageConfig, read_processor
from dsa_edge.hub import read_json
from dsa_edge.lora.config import validated

FAMILIES: dict[str, type[LlamaConfig]] = {
    model_type: family
    for module in import_submodules(__name__)
    for family in vars(module).values()
    if isinstance(family, type)
    for model_type in vars(family).get("model_types", ())
}


def read_config(folder: Path, model: str, adapter: Path | None = None) -> LlamaConfig:
    """Reads the config.json in `folder` as its family does. `model` is the name to use in an error.

    An image processor's settings in the folder `adapter` replace the checkpoint's.
    """
    settings = read_json(folder / "config.json")
    family = FAMILIES.get(str(settings.get("model_type")))
    classes = settings.get("architectures") or []
    endings = ("ForCausalLM", "ForConditionalGeneration") if family and family.multimodal else "ForCausalLM"
    if family is None or not isinstance(classes, list) or not all(str(name).endswith(endings) for name in classes):
        raise DsaEdgeError(
            f"{model} has the architecture {settings.get('model_type')!r} {classes}, which is not supported. "
            f"Use a causal language model of type {', '.join(sorted(FAMILIES))}."
        )
    family = family.variant_for(settings)
    if issubclass(family, VisionLanguageConfig):
        settings[PROCESSOR] = (adapter and read_processor(adapter)) or read_processor(folder)
    return validated(family, settings, folder / "config.json")
