"""Formats 1 to 3 in today's terms. This is the one place that knows them, and it changes no weight."""

from typing import Any, TypeVar

from dsa_edge.bundle.manifest import Manifest, Mode, Provenance
from dsa_edge.description.tensors import Tensors

Content = TypeVar("Content", bound=Provenance)

# Each mode's default budget and share in formats 1 to 3, of which only the last stored the share. No export checked
# their recall, so the coverage that they get is higher than a recipe's.
_DEFAULT_MODES = {
    "conservative": Mode(rate=1, attention_budget=4096, attention_share=0.5, attention_coverage=0.995),
    "adaptive": Mode(rate=1, attention_budget=2048, attention_share=0.25, attention_coverage=0.99),
    "aggressive": Mode(rate=1, attention_budget=1024, attention_share=0.125, attention_coverage=0.97),
}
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
    """Completes a manifest or a quantized folder's provenance of formats 1 to 3.

    Formats 1 and 2 stored the sizes alone, and left the options to be told from the tensors.
    """
    version = content.format_version
    if version > 3:
        return content
    modes = {name: _covering(name, mode, version) for name, mode in content.recipe["modes"].items()}
    changes: dict[str, Any] = {"recipe": content.recipe | {"modes": modes}}
    if isinstance(content, Manifest):
        stored = content.modes.items()
        changes["modes"] = {name: Mode(**_covering(name, mode.model_dump(), version)) for name, mode in stored}
    if version < 3:
        query = tensors.get("layers.0.router.query")  # a quantized folder has no router yet
        changes["architecture"] = content.architecture.with_options(
            head_norms="layers.0.attention.head_norms" in tensors,
            router="pooled" if query is not None and query.ndim == 2 else "projected",
            bypass="layers.0.bypass.first" in tensors,
        )
    return content.model_copy(update=changes)


def _covering(name: str, mode: dict[str, Any], version: int) -> dict[str, Any]:
    """Gives a default budget a coverage, since by itself it loses facts in a long context. A chosen one stays."""
    default = _DEFAULT_MODES.get(name)
    if not default or mode["attention_budget"] != default.attention_budget:
        return mode
    is_default = version < 3 or mode.get("attention_share") == default.attention_share
    return mode | default.model_dump(exclude={"rate"}) if is_default else mode
