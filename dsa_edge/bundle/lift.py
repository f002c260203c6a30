"""Formats 1 to 3 in today's terms. This is the one place that knows them, and it changes no weight."""

from typing import Any, TypeVar

from dsa_edge.bundle.manifest import Manifest, Mode, Provenance
from dsa_edge.description.tensors import Tensors

Content = TypeVar("Content", bound=Provenance)

# Each mode's default budget in formats 1 and 2, and the share of a long context to which that budget grows.
_SHARES = {("conservative", 4096): 0.5, ("adaptive", 2048): 0.25, ("aggressive", 1024): 0.125}
_OF_ATTENTION = "heads", "kv_heads", "head_size", "head_norms", "window_margin", "router", "cache_type", "rope_axes"
_OF_MLP = "activation", "bypass"


def lift_index(index: dict[str, Any]) -> dict[str, Any]:
    """Turns the architecture of formats 1 to 3, which is one Llama layer with options, into a list of blocks."""
    if index["format_version"] > 3:
        return index
    model = dict(index.get("architecture", {}))
    attention, mlp = ({key: model.pop(key) for key in keys if key in model} for keys in (_OF_ATTENTION, _OF_MLP))
    weight_format = model.pop("weight_format", {})
    common = {"hidden": model.get("hidden"), "format": weight_format, "post_norm": model.pop("post_norms", False)}
    windows = model.pop("windows", {})
    tables = model.pop("rope_tables", {})
    blocks = []
    for layer, neurons in enumerate(model.pop("ffn", ())):
        own = {"window": windows.get(str(layer)), "rope_table": tables.get(str(layer), "frequencies")}
        blocks.append({"kind": "attention", "layer": layer, **common, **attention, **own})
        blocks.append({"kind": "mlp", "layer": layer, **common, **mlp, "neurons": neurons})
    return index | {"architecture": model | {"blocks": blocks, "head_format": weight_format}}


def lift(content: Content, tensors: Tensors) -> Content:
    """Completes a manifest or a quantized folder's provenance of format 1 or 2.

    These stored the sizes alone, and left the options to be told from the tensors.
    """
    if content.format_version > 2:
        return content
    query = tensors.get("layers.0.router.query")  # a quantized folder has no router yet
    architecture = content.architecture.with_options(
        head_norms="layers.0.attention.head_norms" in tensors,
        router="pooled" if query is not None and query.ndim == 2 else "projected",
        bypass="layers.0.bypass.first" in tensors,
    )
    recipe = content.recipe | {"modes": {name: _growing(name, mode) for name, mode in content.recipe["modes"].items()}}
    changes: dict[str, Any] = {"architecture": architecture, "recipe": recipe}
    if isinstance(content, Manifest):
        changes["modes"] = {name: Mode(**_growing(name, mode.model_dump())) for name, mode in content.modes.items()}
    return content.model_copy(update=changes)


def _growing(name: str, mode: dict[str, Any]) -> dict[str, Any]:
    """Lets a default budget grow, since a fixed one loses facts past 8,192 tokens. A chosen one stays fixed."""
    share = _SHARES.get((name, mode["attention_budget"]))
    return mode | {"attention_share": share} if share else mode
