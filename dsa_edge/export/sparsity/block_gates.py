"""Distilling, for each FFN block, a small gate that predicts what replacing it by its mean would cost a token."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from dsa_edge.description.architecture import Architecture
from dsa_edge.description.blocks import mlp
from dsa_edge.description.tensors import Tensors, prefixed
from dsa_edge.export.device import to_numpy
from dsa_edge.export.model.blocks.mlp import Mlp, bypass_cost
from dsa_edge.export.model.packed import unpack_block, unpack_table
from dsa_edge.progress import Progress

_LEARNING_RATE = 0.01
_RIDGE = 0.05  # a gate has about as many parameters as there are calibration tokens


def block_costs(
    tensors: Tensors, architecture: Architecture, windows: Tensor, progress: Progress
) -> Iterator[tuple[mlp.Mlp, Tensor, Tensor]]:
    """For each block: its normed inputs, and the logarithm of how far its output is from its mean, beside the state.

    Gradients would not do. They vanish for a token that the model is sure of, in every block at once, and
    skipping them all ruins it. Position 0 is left out.
    """
    states = list(unpack_table(tensors, "embedding", windows).split(1))
    for block in progress.track(architecture.blocks, "Distilling the bypass gates"):
        module = unpack_block(tensors, architecture, block)
        if not isinstance(module, Mlp):
            states = [module(hidden) for hidden in states]
            continue
        states, inputs, costs = map(list, zip(*(_measure(module, hidden) for hidden in states), strict=True))
        yield module.block, torch.cat(inputs), torch.cat(costs)


def _measure(module: Mlp, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the residual stream after the block, and the normed inputs and the costs of a window's later rows."""
    gate_up, down = module.projections
    centred: dict[str, Tensor] = {}
    after = module(hidden, hook=centred.setdefault)
    change = functional.linear(centred[down.name], module.linears[down.name].weight)
    if down.post_norm:
        mean = module.linears[down.name].get_buffer("bias")
        nothing = torch.zeros_like(hidden)
        change = module.join(down, nothing, mean + change) - module.join(down, nothing, mean)
    costs = (change.square().sum(dim=-1) / after.square().sum(dim=-1) + 1e-30).log()
    return after, centred[gate_up.name][0, 1:] + module.linears[gate_up.name].get_buffer("mean"), costs[0, 1:]


def fit_gate(inputs: Tensor, costs: Tensor, units: int, steps: int, random: torch.Generator) -> dict[str, Tensor]:
    """Fits a gate's weights by least squares on the logarithm of the cost."""
    centre, spread = inputs.mean(dim=0), inputs.std(dim=0) + 1e-3
    x, wanted = (inputs - centre) / spread, costs - costs.mean()
    first = 0.3 * torch.randn(units, x.shape[1], generator=random) / x.shape[1] ** 0.5
    first_bias, second, last = torch.full((units,), 0.5), 0.3 * (-1.0) ** torch.arange(units), torch.zeros(1)

    def predict() -> Tensor:
        return functional.relu(functional.linear(x, first, first_bias)) @ second + last

    with torch.enable_grad():
        groups = [{"params": [first.requires_grad_()], "lr": 3 * _LEARNING_RATE / x.shape[1] ** 0.5}]
        groups += [{"params": [tensor.requires_grad_() for tensor in (first_bias, second, last)], "lr": _LEARNING_RATE}]
        optimizer = torch.optim.Adam(groups)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        for _ in range(steps):
            optimizer.zero_grad()
            loss = (predict() - wanted).square().mean() + _RIDGE * (first.square().sum() + 0.1 * second.square().sum())
            loss.backward()
            optimizer.step()
            schedule.step()
    last = last + costs.mean()
    folded = (first / spread).half()
    parts = {"first": folded, "first_bias": first_bias - folded.float() @ centre, "second": torch.cat([second, last])}
    return prefixed("bypass", parts)


def distil_gates(
    tensors: Tensors,
    architecture: Architecture,
    windows: Tensor,
    spared: int,
    steps: int,
    random: torch.Generator,
    progress: Progress,
) -> tuple[Tensors, Tensor]:
    """Every block's gate, and [blocks, tokens] of what they predict for the first `spared` windows.

    They do not learn from those, unless there are too few others, so cutoffs fitted there hold on new text.
    """
    gates: Tensors = {}
    predictions, rows = [], spared * (windows.shape[1] - 1)
    taught = slice(rows if len(windows) >= 2 * spared else 0, None)
    for block, inputs, costs in block_costs(tensors, architecture, windows, progress):
        gate = fit_gate(inputs[taught], costs[taught], block.gate_units, steps, random)
        gates |= prefixed(block.prefix, {name: to_numpy(weight) for name, weight in gate.items()})
        predictions.append(bypass_cost(gate, inputs[:rows]))
    return gates, torch.stack(predictions)
