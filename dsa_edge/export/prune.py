"""Stage 1: which FFN neurons stay. `compress` refits the down projection to those that do."""

import torch
from torch import Tensor

from dsa_edge.bundle.layout import GROUP
from dsa_edge.bundle.manifest import Architecture
from dsa_edge.errors import DsaEdgeError
from dsa_edge.export.sensitivity import Sensitivity


def groups_to_keep(shape: Architecture, keep: float) -> int:
    """Neurons go in whole INT4 groups, and every layer keeps at least one."""
    total = sum(shape.ffn) // GROUP
    if (groups := round(keep * total)) < shape.layers:
        raise DsaEdgeError(
            f"--keep {keep} leaves less than {GROUP} neurons a layer. Keep at least {shape.layers / total:.3f}."
        )
    return groups


def choose_neurons(scores: list[Sensitivity], groups: int) -> list[Tensor]:
    """The indices that each layer keeps, in order. Layers compete for the groups by Fisher score."""
    ranked = [score.neurons.masked_fill(score.sinks, torch.inf).sort(descending=True, stable=True) for score in scores]
    worth = [layer.values.view(-1, GROUP).sum(dim=1)[1:] for layer in ranked]  # beyond each layer's first
    owners = torch.cat([torch.full_like(values, index, dtype=torch.long) for index, values in enumerate(worth)])
    winners = torch.cat(worth).argsort(descending=True, stable=True)[: groups - len(scores)]
    counts = 1 + owners[winners].bincount(minlength=len(scores))
    return [layer.indices[: GROUP * int(count)].sort().values for layer, count in zip(ranked, counts, strict=True)]
