"""Which inputs get a third plane, and what reading each plane is worth."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import Array
from dsa_edge.description.weights import GROUP, Projection


def share_out_fine(architecture: Architecture, noise_costs: Mapping[str, Array]) -> Architecture:
    """Moves the third planes of a model to the inputs that gain most from them, and keeps their bytes.

    `noise_costs` has, for each input of each projection, what rounding its weights costs, up to one common factor.
    """
    projections = architecture.projections
    groups = []
    room = Counter[int]()  # by the number of experts, since what a stack stores is not what a token reads
    for name, projection in projections.items():
        ranked = np.sort(noise_costs[name])[::-1][: projection.inputs]
        gains = ranked.reshape(-1, GROUP).sum(axis=1) / projection.row_bytes
        groups += [(gain, name) for gain in gains.tolist()]
        room[projection.experts] += projection.fine * projection.row_bytes
    fine = dict.fromkeys(projections, 0)
    for _, name in sorted(groups, key=lambda group: -group[0]):
        projection = projections[name]
        if GROUP * projection.row_bytes <= room[projection.experts]:
            room[projection.experts] -= GROUP * projection.row_bytes
            fine[name] += GROUP
    return architecture.with_fine(fine)


def fine_first(variances: Tensor, fine: int) -> Tensor:
    """Returns the inputs with the `fine` largest variances, and then the others.

    Each part keeps its own order, so that neighbouring threads gather from the same few cache lines.
    """
    largest, others = variances.argsort(descending=True, stable=True).tensor_split([fine])
    return torch.cat([largest.sort().values, others.sort().values])


def plane_saliency(projection: Projection, weight: Tensor, planes: Tensor, squared_gradients: Tensor) -> Tensor:
    """Returns a saliency for each row of `planes`. Its square is the KL that reading the row saves at an input of 1.

    That is by the byte, so one threshold serves every plane of every projection. What is skipped counts at each output
    by that output's mean squared gradient.
    """
    whole = squared_gradients @ weight.square()
    _, second, *third = (planes.square() @ squared_gradients).split(projection.plane_sizes)
    # Weights far under their group's scale are worse with one plane than with none, so they get two or none.
    second = torch.minimum(second, whole / 2)
    gains = [whole - second, second, *(torch.minimum(gain, second[: len(gain)]) for gain in third)]
    return (torch.cat(gains) / (2 * projection.row_bytes)).sqrt()
