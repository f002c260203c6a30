"""Fitting and rounding a mixture's experts, a few at a time, each on the rows that chose it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor

from dsa_edge.description.block import Block
from dsa_edge.description.tensors import Tensors, prefixed
from dsa_edge.description.weights import Projection
from dsa_edge.export.compression.gptq import Moments, refit, relative_weights
from dsa_edge.export.model.blocks.experts import Experts
from dsa_edge.export.model.linear import Linear
from dsa_edge.export.model.stack import Stack, stacked

FEW_TOKENS = 32
RARE = "rare"  # the name under which a block counts its experts that met fewer
_LEAST_ROWS = 256  # that an expert is fitted to. It borrows those that came nearest to choosing it
_HESSIAN_ENTRIES = 1 << 25  # of the experts that are rounded together
_BORROWED = 0.5  # the weight of such a row, beside that of the average choice

# Rounds fitted matrices, given their outputs' squared gradients. It gives each one's tensors and their product.
Rounder = Callable[[Projection, Sequence[tuple[Linear, Moments]], Tensor], Iterable[tuple[Tensors, Linear]]]


class _Rows(NamedTuple):
    """The rows of an expert, as `Moments` takes them: windows, of which the first has all but those of position 0."""

    places: list[Tensor]
    weights: list[Tensor]  # [rows, 1] for each

    def of(self, values: Tensor) -> list[Tensor]:
        return [values[places][None] for places in self.places]


@dataclass
class _Work:
    """One expert's rows on their way through its projections, in the source and in the compressed model."""

    rows: _Rows
    exact: list[Tensor]
    inputs: list[Tensor]
    row_weights: list[Tensor]

    def fit(self, original: Linear) -> tuple[Linear, Moments]:
        self.exact = [original(x) for x in self.exact]
        moments = Moments.of(self.inputs, 1, self.row_weights)
        return refit(original.weight, moments, self.inputs, self.exact), moments

    def pass_neurons(self, module: Experts, rounded: Linear, relative: Tensor) -> None:
        self.exact = [module.mix(y, None) for y in self.exact]
        self.inputs = [module.mix(rounded(x), None) for x in self.inputs]
        self.row_weights = [one * relative[at] for at, one in zip(self.rows.places, self.rows.weights, strict=True)]


def compress_experts(
    module: Experts,
    block: Block,
    source: list[Tensor],
    compressed: list[Tensor],
    gradients: dict[str, Tensor],
    rounder: Rounder,
) -> Tensors:
    """Returns the stacks' tensors by their names within the layer. The two streams are those before the block."""
    gate_up, down = block.projections
    wanted, given = (
        torch.cat([module.inputs(gate_up, one, one)[0] for one in stream]) for stream in (source, compressed)
    )
    routings = [module.route(hidden) for hidden in compressed]
    experts = torch.cat([routing.experts[0] for routing in routings])
    weights = torch.cat([routing.weights[0] for routing in routings])
    nearness = torch.cat([routing.scores[0].log_softmax(dim=-1) for routing in routings])
    is_first = torch.cat([torch.arange(hidden.shape[1]) == 0 for hidden in compressed])
    relative = torch.cat(relative_weights([module(hidden) for hidden in source]))
    packed: dict[str, list[Tensors]] = {gate_up.name: [], down.name: []}
    counts = torch.bincount(experts[weights > 0], minlength=gate_up.experts)
    together = max(_HESSIAN_ENTRIES // max(gate_up.inputs, down.inputs) ** 2, 1)
    for start in range(0, gate_up.experts, together):
        some = range(start, min(start + together, gate_up.experts))
        works = []
        for expert in some:
            own = (weights * (experts == expert)).sum(dim=-1)
            rows = _rows_of(own, nearness[:, expert], is_first, _BORROWED * float(weights.mean()))
            works.append(_Work(rows, rows.of(wanted), rows.of(given), rows.weights))
        for projection in (gate_up, down):
            originals = cast(Stack, module.linears[projection.name]).members
            fits = [work.fit(originals[expert]) for work, expert in zip(works, some, strict=True)]
            results = rounder(projection, fits, gradients[projection.name][start : some.stop])
            for work, (tensors, rounded) in zip(works, results, strict=True):
                packed[projection.name].append(tensors)
                if projection is gate_up:
                    work.pass_neurons(module, rounded, relative)
    tensors = prefixed(gate_up.name, stacked(packed[gate_up.name])) | prefixed(down.name, stacked(packed[down.name]))
    return tensors | {RARE: (counts < FEW_TOKENS).sum()[None].numpy(force=True)}


def _rows_of(own: Tensor, nearness: Tensor, is_first: Tensor, borrowed: float) -> _Rows:
    """Chooses an expert's rows, from its weight in each. A row's squared error counts by that weight's square."""
    ranked = (
        torch.where(own > 0, torch.inf, nearness)
        .masked_fill(is_first, -torch.inf)
        .argsort(descending=True, stable=True)
    )
    count = min(max(int(((own > 0) & ~is_first).sum()), _LEAST_ROWS), int((~is_first).sum()))
    later = ranked[:count].sort().values
    firsts = ((own > 0) & is_first).nonzero()
    squares = torch.where(own > 0, own, borrowed).square()[:, None]
    squares = squares / squares[later].mean()
    # A window's first row stands for position 0, so the later rows follow one that counts for nothing.
    weights = torch.cat([torch.zeros(1, 1), squares[later]])
    return _Rows([torch.cat([later[:1], later]), *firsts], [weights, *(squares[at] for at in firsts)])
