"""Pruning: which neurons of the feed-forward blocks stay, and how a pruned block recovers."""

import torch
from torch import Tensor
from torch.nn import functional

from dsa_edge.description.tensors import Array
from dsa_edge.description.weights import GROUP
from dsa_edge.export.model.block import BlockModule
from dsa_edge.export.model.linear import Linear

_SINK_SHARE = 0.1
_LEARNING_RATE = 0.004  # of the weights' spread


def neuron_scores(neurons: Tensor, gradients: Tensor, down: Tensor) -> Tensor:
    """Returns Fisher scores from [rows, neurons] values and gradients: what replacing each by its mean would cost.

    The few neurons behind a huge output at position 0 score infinity. It saturates later norms, so gradients miss them.
    """
    fisher = ((neurons[1:] - neurons[1:].mean(dim=0)) * gradients[1:]).square().mean(dim=0)
    sizes = functional.linear(neurons[:32], down).norm(dim=-1)
    sinks = (neurons[0].abs() * down.norm(dim=0) > _SINK_SHARE * sizes[0]) & (sizes[0] > 5 * sizes[1:].median())
    return fisher.masked_fill(sinks, torch.inf)


def choose_neurons(scores: list[Array], groups: int) -> list[Tensor]:
    """Returns the indices that each block keeps, in order. Blocks compete for the groups by Fisher score."""
    ranked = [torch.tensor(block).sort(descending=True, stable=True) for block in scores]
    worth = [block.values.view(-1, GROUP).sum(dim=1)[1:] for block in ranked]  # beyond each block's first group
    owners = torch.cat([torch.full_like(values, index, dtype=torch.long) for index, values in enumerate(worth)])
    winners = torch.cat(worth).argsort(descending=True, stable=True)[: groups - len(scores)]
    counts = 1 + owners[winners].bincount(minlength=len(scores))
    return [block.indices[: GROUP * int(count)].sort().values for block, count in zip(ranked, counts, strict=True)]


def recover(
    module: BlockModule,
    linears: list[Linear],
    inputs: list[Tensor],
    held: list[Tensor],
    wanted: list[Tensor],
    steps: int,
) -> list[Linear]:
    """Trains a pruned block's two `linears` to add to the residual stream what the source's block did.

    By window, `inputs` are the first one's, `held` is the stream before the block, and `wanted` the source's after it.
    """
    trained = [Linear(old.weight.clone().requires_grad_(), old.mean, old.bias) for old in linears]
    gate_up, down = trained
    groups = [{"params": [new.weight], "lr": _LEARNING_RATE * float(new.weight.detach().std())} for new in trained]
    optimizer = torch.optim.Adam(groups)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for step in range(steps):
        at = step % len(inputs)
        optimizer.zero_grad()
        with torch.enable_grad():
            y = down(module.mix(gate_up(inputs[at]), None))
            error = module.join(module.projections[-1], held[at], y) - wanted[at]
            # Relative to each row's size, as the next norm will see it. Position 0 would drown the rest.
            (error.square().sum(dim=-1) / wanted[at].square().sum(dim=-1)).mean().backward()
        optimizer.step()
        schedule.step()
    return [Linear(new.weight.detach(), new.mean, new.bias) for new in trained]
