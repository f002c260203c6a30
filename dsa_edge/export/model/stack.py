"""The experts' matrices of one projection, and the pairs of a row and an expert that they take."""

from collections.abc import Callable, Iterable, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from dsa_edge.description.tensors import Tensors
from dsa_edge.description.weights import Projection
from dsa_edge.export.model.linear import Linear, PackedLinear

_MOST_KEPT = 1 << 26  # weights of a stack whose float matrices stay in memory between its products


class Routing:
    """Each row's `experts` and their `weights`, both [batch, rows, chosen]. `scores` are those of all the experts."""

    def __init__(self, experts: Tensor, weights: Tensor, scores: Tensor) -> None:
        self.experts = experts
        self.weights = weights
        self.scores = scores
        self._places = experts.flatten().argsort(stable=True)
        self._counts = experts.flatten().bincount(minlength=scores.shape[-1]).tolist()

    def each(self, x: Tensor, functions: Iterable[Callable[[Tensor], Tensor]]) -> Tensor:
        """Gives each expert's function its own pairs of x, which is [batch, rows, chosen, values]."""
        parts = x.flatten(0, 2)[self._places].split(self._counts)
        results = [function(part) for function, part in zip(functions, parts, strict=True) if len(part)]
        return torch.unflatten(torch.cat(results)[self._places.argsort()], 0, self.experts.shape)


class Stack(Linear):
    """It has no matrix of its own. Its `members` are the experts'."""

    def __init__(self, members: Iterable[Linear]) -> None:
        super().__init__(None)
        self._members = nn.ModuleList(members)

    @classmethod
    def unpacked(cls, tensors: Tensors, name: str, projection: Projection) -> "Stack":
        members = []
        for expert in range(projection.experts):
            own = {f"expert.{key}": tensors[f"{name}.{key}"][expert] for key in projection.matrix_tensors()}
            members.append(PackedLinear(own, "expert", projection.format))
            if projection.stored_weights > _MOST_KEPT:
                members[-1].drop_matrices()
        return cls(members)

    @property
    def members(self) -> Sequence[Linear]:
        return cast(Sequence[Linear], self._members)

    def with_members(self, change: Callable[[Linear], Linear]) -> Linear:
        return Stack(map(change, self.members))

    def centre_pairs(self, x: Tensor, routing: Routing) -> Tensor:
        return routing.each(x, (member.centre for member in self.members))

    def pairs_product(self, centred: Tensor, routing: Routing) -> Tensor:
        return routing.each(centred, (member.product for member in self.members))


def stacked(matrices: Sequence[Tensors]) -> Tensors:
    """Joins the experts' tensors as a bundle stores them."""
    return {name: np.stack([own[name] for own in matrices]) for name in matrices[0]}
