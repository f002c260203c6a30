"""Finding the projections that break when gated.

Saliency predicts the KL that a gate will cost, from gradients, which cannot see a cliff. So groups
of projections are gated for real, and any group that costs far more than predicted is halved.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dsa_edge.description.tensors import ceil_div
from dsa_edge.export.model.gate import Gate
from dsa_edge.export.model.simulation import Simulation

NEVER_SKIPPED = 1e20  # a saliency that passes any threshold
_FIRST_GROUPS = 4  # in the whole model's cost, a cliff could hide among the rest
_WINDOWS, _TOKENS = 4, 192  # the harm varies much between windows, so take several short ones
_TOLERATED_RATIO, _TOLERATED_KL = 2.5, 0.01
_MOST = 8  # with more than this many, the prediction is what is wrong


class _Probe(Gate):
    def __init__(self, threshold: float, only: list[str]) -> None:
        super().__init__(threshold, only)
        self.group, self.predicted = only, 0.0

    def observe(self, projection: str, scores: Tensor, keep: Tensor, outputs: int) -> None:
        """A score's square, times the outputs, is twice the KL that skipping its input should cost."""
        if projection in self.group:
            self.predicted += float(scores.masked_fill(keep, 0).square().sum(dim=-1).mean()) * outputs / 2


def find_cliffs(model: Simulation, windows: Tensor, threshold: float) -> list[str]:
    windows, dense = windows[:_WINDOWS, :_TOKENS], Gate(0.0)
    names = list(model.architecture.projections)
    groups, found = _split(names, _FIRST_GROUPS), dict[str, float]()
    while groups:
        probes = [_Probe(threshold, group) for group in groups]
        model.run(windows, probes if dense.hidden else [dense, *probes], f"Probing {len(probes)} groups for cliffs")
        costs = divergences(model, dense, probes)
        excess = costs - [_TOLERATED_RATIO * probe.predicted / len(windows) + _TOLERATED_KL for probe in probes]
        suspects = [(groups[i], excess[i]) for i in np.argsort(-excess)[:_MOST] if excess[i] > 0]
        found |= {group[0]: harm for group, harm in suspects if len(group) == 1}
        groups = [half for group, _ in suspects if len(group) > 1 for half in _split(group, 2)]
    worst = sorted(found, key=lambda name: -found[name])[: min(_MOST, len(names) // 4)]
    return [name for name in names if name in worst]


def _split(names: list[str], parts: int) -> list[list[str]]:
    size = ceil_div(len(names), parts)
    return [names[start : start + size] for start in range(0, len(names), size)]


def divergences(model: Simulation, dense: Gate, probes: Sequence[Gate]) -> np.typing.NDArray[np.float64]:
    costs = np.zeros(len(probes))
    for index, hidden in enumerate(dense.hidden):
        truth = torch.log_softmax(model.fine_logits(hidden[0]), dim=-1)
        chances = truth.exp()
        for number, probe in enumerate(probes):
            got = torch.log_softmax(model.fine_logits(probe.hidden[index][0]), dim=-1)
            costs[number] += float((chances * (truth - got)).sum(dim=-1).mean()) / len(dense.hidden)
    return costs
