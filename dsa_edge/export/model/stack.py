"""The experts' matrices of one projection, and the pairs of a row and an expert that they take."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dsa_edge.description.tensors import Tensors
from dsa_edge.description.weights import Projection
from dsa_edge.export.model.linear import Linear, PackedLinear, linear_product, rounded_rows, rounded_weight

_MOST_KEPT = 1 << 26  # weights of a stack whose float matrices stay in memory between its products
_UNPACKED = 1 << 24  # weights that any other stack unpacks at once


class Routing:
    """Each row's `experts` and their `weights`, both [batch, rows, chosen]. `scores` are those of all the experts."""

    def __init__(self, experts: Tensor, weights: Tensor, scores: Tensor) -> None:
        self.experts = experts
        self.weights = weights
        self.scores = scores
        self.counts: list[int] = experts.flatten().bincount(minlength=scores.shape[-1]).tolist()
        self._places = experts.flatten().argsort(stable=True)

    def rows_of(self, table: Tensor) -> Tensor:
        """Returns each pair's row of a table that has one for each expert."""
        return functional.embedding(self.experts, table)

    def each(self, x: Tensor, functions: Iterable[Callable[[Tensor], Tensor]], together: int = 1) -> Tensor:
        """Gives each function the pairs of its own `together` experts, in order. x is [batch, rows, chosen, values]."""
        counts = [sum(self.counts[first : first + together]) for first in range(0, len(self.counts), together)]
        parts = _for_products(x).flatten(0, 2).index_select(0, self._places).split(counts)
        results = [function(part) for function, part in zip(functions, parts, strict=True) if len(part)]
        return torch.unflatten(torch.cat(results).index_select(0, self._places.argsort()), 0, self.experts.shape)


class Stack(Linear):
    """A checkpoint's experts. It has no matrix of its own, and its `members` have no means."""

    def __init__(self, members: Iterable[Linear]) -> None:
        super().__init__(None)
        self._members = nn.ModuleList(members)

    @property
    def members(self) -> Sequence[Linear]:
        return cast(Sequence[Linear], self._members)

    def with_members(self, change: Callable[[Linear], Linear]) -> Linear:
        return Stack(map(change, self.members))

    def pairs_product(self, centred: Tensor, routing: Routing) -> Tensor:
        return routing.each(centred, (member.product for member in self.members))


class PackedStack(PackedLinear):
    """A bundle's experts. Each tensor has a first axis for them, so that an expert's only call of torch is its product.

    The methods for pairs do what `PackedLinear`'s do for rows.
    """

    def __init__(self, tensors: Tensors, name: str, projection: Projection) -> None:
        super().__init__(tensors, name, projection.format)
        self._together = max(_UNPACKED // (projection.inputs * projection.outputs), 1)
        if projection.stored_weights > _MOST_KEPT:
            self.drop_matrices()

    def centre_pairs(self, x: Tensor, routing: Routing) -> Tensor:
        ordered = x if self.order is None else x.gather(-1, self.order[routing.experts])
        return ordered - routing.rows_of(self.mean if self.shift is None else self.mean + self.shift)

    def pairs_product(self, centred: Tensor, routing: Routing) -> Tensor:
        centred = centred if self.shift is None else centred + routing.rows_of(self.shift)
        return self._products(centred, routing, self._weights_of)

    def pairs_int8_product(self, centred: Tensor, routing: Routing) -> Tensor:
        return self._products(
            rounded_rows(centred), routing, lambda some: rounded_weight(self._weights_of(some), self.scales(some))
        )

    def pairs_planes_product(self, spread: Tensor, routing: Routing) -> Tensor:
        spread = spread if self.shift is None else spread + routing.rows_of(self.spread(self.shift))
        return self._products(spread, routing, lambda some: self._planes_of(some).mT)

    def _planes_of(self, some: slice) -> Tensor:
        return self.planes[some] if self._keeps_matrix else self._unpacked(self.codes[some], self.scales(some))

    def _weights_of(self, some: slice) -> Tensor:
        return self.weight[some] if self._keeps_matrix else self._joined(self._planes_of(some))

    def _products(self, x: Tensor, routing: Routing, matrices_of: Callable[[slice], Tensor]) -> Tensor:
        def products(some: slice, pairs: Tensor) -> Tensor:
            matrices = _for_products(matrices_of(some))
            experts = zip(pairs.split(routing.counts[some]), matrices, _for_products(self.bias[some]), strict=True)
            return torch.cat([linear_product(own, matrix, bias) for own, matrix, bias in experts if len(own)])

        runs = (slice(first, first + self._together) for first in range(0, len(self.codes), self._together))
        return routing.each(x, (partial(self._unpacking, partial(products, some)) for some in runs), self._together)


def _for_products(x: Tensor) -> Tensor:
    """Casts at once what autocast would cast for each expert."""
    kind = x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


def stacked(matrices: Sequence[Tensors]) -> Tensors:
    """Joins the experts' tensors as a bundle stores them."""
    return {name: np.stack([own[name] for own in matrices]) for name in matrices[0]}
