"""The model that an export would make, from a config and a recipe alone. It imports no torch."""

from importlib.util import find_spec
from pathlib import Path

from dsa_edge.bundle.manifest import DENSE, default_mode_of
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.cache import cache_type
from dsa_edge.description.weights import GROUP
from dsa_edge.errors import DsaEdgeError
from dsa_edge.evaluate.planning import ModelOutline, with_groups
from dsa_edge.export.families import read_config
from dsa_edge.export.recipe import Recipe
from dsa_edge.hub import fetch
from dsa_edge.progress import SILENT, Progress
from dsa_edge.runtime.costs import Shares

CONFIG_FILE = "config.json"
_CHECK_FACTOR = 1.25  # what the rows that verify a draft usually read, beside a lone row of the same quality


def groups_to_keep(architecture: Architecture, keep: float) -> int:
    """Neurons go in whole scale groups, and every layer keeps at least one."""
    if architecture.has_experts and keep < 1:
        raise DsaEdgeError("A mixture of experts cannot be pruned. Drop --keep, and use --bits for a smaller one.")
    total = sum(architecture.neurons) // GROUP
    least = len(architecture.neurons)
    groups = round(keep * total)
    if groups < least:
        raise DsaEdgeError(
            f"--keep {keep} leaves less than {GROUP} neurons a layer. Keep at least {least / total:.3f}."
        )
    return groups


def source_architecture(model: str, progress: Progress = SILENT) -> Architecture:
    """Describes a model from its Hugging Face name, a folder with as little as its config.json, or that file."""
    path = Path(model).expanduser()
    if not path.exists() and (model.startswith(("/", ".", "~")) or path.suffix == ".json"):
        raise DsaEdgeError(f"There is no {model}. Give a bundle, a model's folder or its Hugging Face name.")
    if not path.exists() and find_spec("huggingface_hub") is None:
        raise DsaEdgeError(
            f"{model} is not a folder, and a Hugging Face name needs huggingface-hub, which is not installed. "
            f"Install it, or give a copy of the model's {CONFIG_FILE}."
        )
    if path.is_file() and path.name != CONFIG_FILE:
        raise DsaEdgeError(f"{model} is a file. Give a bundle's or a model's folder, or a file named {CONFIG_FILE}.")
    folder = path.parent if path.is_file() else fetch(model, [CONFIG_FILE, "*processor_config.json"])[0]
    if not (folder / CONFIG_FILE).is_file():
        raise DsaEdgeError(
            f"{model} has no {CONFIG_FILE}, and is not a bundle. For an adapter, a GGUF file or the output of "
            "`quantize`, give the model that it was made from."
        )
    config = read_config(folder, model)
    architecture = config.architecture()
    if unknown := config.unknown_keys():
        progress.note(f"Warning: the plan ignores keys of {CONFIG_FILE} that are not known: {', '.join(unknown)}.")
    return architecture


def preview(source: Architecture, recipe: Recipe, tuned: bool = False, cache: str | None = None) -> ModelOutline:
    """Outlines an export at the recipe's own rates. A real one raises a rate that costs the model too much."""
    architecture = recipe.in_format(with_groups(source, groups_to_keep(source, recipe.keep))).with_options(
        cache_type=cache_type(cache or recipe.cache),
        gated_head=recipe.head.gated,
        head_buckets=recipe.head.buckets,
        router=recipe.router.kind,
        bypass=recipe.bypass.use != "never",
    )
    basis = f"the model's config and the rates of the recipe {recipe.name}"
    if tuned:
        architecture = architecture.with_draft(recipe.tuning.draft_vocabulary)
        recipe = recipe.once_tuned()
        basis += ", once tuned"
    modes = {name: mode.at_rate(mode.rate) for name, mode in recipe.modes.items()}
    rates = 1.0, *recipe.ladder
    reads = {rate: Shares(rate, recipe.head.rate_at(rate), min(_CHECK_FACTOR * rate, 1.0)) for rate in rates}
    default_mode = default_mode_of(architecture, tuned)
    return ModelOutline(architecture, {"dense": DENSE, **modes}, reads, recipe.keep, basis, default_mode)
