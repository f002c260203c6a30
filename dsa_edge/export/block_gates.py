"""Distilling, for each FFN block, a small gate that predicts what replacing it by its mean would cost a token."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from dsa_edge.bundle.layout import Tensors, prefixed
from dsa_edge.export.device import to_numpy
from dsa_edge.export.network import Network
from dsa_edge.export.sensitivity import head_gradient
from dsa_edge.ops.bypass import gate_units
from dsa_edge.progress import Progress

_STEPS, _LEARNING_RATE = 300, 0.01
_RIDGE = 0.05  # a gate has about as many parameters as there are calibration tokens


def block_costs(
    network: Network, tensors: Tensors, windows: Tensor, random: torch.Generator, progress: Progress
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """From the last block to the first: its normed inputs, and the logarithm of each token's cost, less a constant.

    To second order the KL is (gradient . change)^2 / 2, for the log-probability of tokens that the model samples.
    One sample of that is mostly noise, so tokens are ranked by the sum of its terms' squares. Position 0 is left out.
    """
    states = [list(network.embedding[windows].split(1))]
    for layer in progress.track(network.layers, "Preparing the bypass gates"):
        states.append([layer(hidden) for hidden in states[-1]])
    gradients = [head_gradient(network, hidden, random) for hidden in states.pop()]
    for index in progress.track(range(network.shape.layers)[::-1], "Distilling the bypass gates"):
        layer, mean, inputs, terms = network.layers[index], torch.tensor(tensors[f"layers.{index}.down.bias"]), [], []
        for window, hidden in enumerate(states.pop()):
            seen: dict[str, Tensor] = {}
            with torch.enable_grad():
                [onward] = torch.autograd.grad(
                    layer(hidden.requires_grad_(), seen.setdefault), hidden, gradients[window]
                )
            terms.append(((layer.projections["down"](seen["down"]) - mean) * gradients[window])[0, 1:])
            inputs.append(seen["gate_up"][0, 1:].detach())
            gradients[window] = onward
        yield index, torch.cat(inputs), (torch.cat(terms).square().sum(dim=1) + 1e-30).log()


def fit_gate(inputs: Tensor, costs: Tensor, units: int, random: torch.Generator) -> Tensors:
    """Least squares on the logarithm."""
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
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)
        for _ in range(_STEPS):
            optimizer.zero_grad()
            loss = (predict() - wanted).square().mean() + _RIDGE * (first.square().sum() + 0.1 * second.square().sum())
            loss.backward()
            optimizer.step()
            schedule.step()
    last = last + costs.mean()
    folded = (first / spread).half()
    parts = {"first": folded, "first_bias": first_bias - folded.float() @ centre, "second": torch.cat([second, last])}
    return {name: to_numpy(tensor) for name, tensor in parts.items()}


def predicted_cost(tensors: Tensors, index: int, normed: Tensor) -> Tensor:
    """As the Bypass operator computes it."""
    first, bias, second = (
        torch.tensor(tensors[f"layers.{index}.bypass.{n}"]) for n in ("first", "first_bias", "second")
    )
    return functional.relu(functional.linear(normed, first.float(), bias)) @ second[:-1] + second[-1]


def distil_gates(
    network: Network, tensors: Tensors, windows: Tensor, spared: int, random: torch.Generator, progress: Progress
) -> tuple[Tensors, Tensor]:
    """Every block's gate, and [blocks, tokens] of what they predict for the first `spared` windows.

    They do not learn from those, unless there are too few others, so cutoffs fitted there hold on new text.
    """
    gates: Tensors = {}
    predictions, rows = [], spared * (windows.shape[1] - 1)
    taught = slice(rows if len(windows) >= 2 * spared else 0, None)
    for index, inputs, costs in block_costs(network, tensors, windows, random, progress):
        gate = fit_gate(inputs[taught], costs[taught], gate_units(inputs.shape[1]), random)
        gates |= prefixed(f"layers.{index}.bypass", gate)
        predictions.append(predicted_cost(gates, index, inputs[:rows]))
    return gates, torch.stack(predictions[::-1])
