"""Formats 1 and 2 in today's terms. This is the one place that knows them, and it changes no weight."""

from typing import Any

from dsa_edge.bundle.manifest import FORMAT_VERSION, Manifest, Mode
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import Tensors
from dsa_edge.ops.builder import remake_graph
from dsa_edge.ops.graph import Graph

# Each mode's default budget in these formats, and the share of a long context to which that budget grows.
_SHARES = {("conservative", 4096): 0.5, ("adaptive", 2048): 0.25, ("aggressive", 1024): 0.125}


def lift_architecture(shape: Architecture, tensors: Tensors) -> Architecture:
    """These formats stored the sizes alone, and left the options to be told from the tensors."""
    query = tensors.get("layers.0.router.query")  # a quantized folder has no router yet
    options = {
        "head_norms": "layers.0.attention.head_norms" in tensors,
        "router": "pooled" if query is not None and query.ndim == 2 else "projected",
        "bypass": "layers.0.bypass.first" in tensors,
    }
    return shape.model_copy(update=options)


def lift_recipe(recipe: dict[str, Any]) -> dict[str, Any]:
    """Returns a stored recipe whose default budgets grow with the context."""
    return recipe | {"modes": {name: _growing(name, mode) for name, mode in recipe["modes"].items()}}


def lift_bundle(manifest: Manifest, graph: Graph) -> tuple[Manifest, Graph]:
    """An old graph has the operators of opset 1. It is built again from the description, over the same weights file."""
    if manifest.format_version == FORMAT_VERSION:
        return manifest, graph
    shape = lift_architecture(manifest.architecture, graph.weights)
    modes = {name: Mode(**_growing(name, mode.model_dump())) for name, mode in manifest.modes.items()}
    lifted = manifest.model_copy(update={"architecture": shape, "modes": modes, "recipe": lift_recipe(manifest.recipe)})
    return lifted, remake_graph(shape, graph)


def _growing(name: str, mode: dict[str, Any]) -> dict[str, Any]:
    """These formats had only fixed budgets, which lose facts past 8,192 tokens. One that a user chose stays fixed."""
    share = _SHARES.get((name, mode["attention_budget"]))
    return mode | {"attention_share": share} if share else mode
