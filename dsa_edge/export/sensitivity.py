"""How much the model's predictions depend on each projection's inputs and on each FFN neuron."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from dsa_edge.bundle.layout import PROJECTIONS
from dsa_edge.export.calibration import sample
from dsa_edge.export.network import Network
from dsa_edge.progress import Progress

_SINK_SHARE = 0.1


@dataclass
class Sensitivity:
    """One layer's scores. Position 0 is left out of them, since it is never gated."""

    inputs: dict[str, Tensor]  # by projection: the mean squared gradient at each input
    neurons: Tensor  # the Fisher score: what replacing a neuron by its mean would cost
    sinks: Tensor  # True for the few neurons that build position 0's attention sink


def measure_sensitivity(
    network: Network, windows: Tensor, random: torch.Generator, progress: Progress
) -> list[Sensitivity]:
    scores = [
        Sensitivity(
            {name: torch.zeros(inputs) for name, (inputs, _) in network.shape.projections(index).items()},
            torch.zeros(width),
            torch.zeros(width, dtype=torch.bool),
        )
        for index, width in enumerate(network.shape.ffn)
    ]
    for window in progress.track(windows.split(1), "Calibrating"):
        seen = iter(_inputs_and_gradients(network, window, random))
        for layer, score in zip(network.layers, scores, strict=True):
            for name in PROJECTIONS:
                x, gradient = next(seen)
                score.inputs[name] += gradient[1:].square().mean(dim=0) / len(windows)
                if name == "down":
                    score.neurons += ((x[1:] - x[1:].mean(dim=0)) * gradient[1:]).square().mean(dim=0)
                    # The sink's huge values saturate every later norm, so gradients do not see them.
                    down = layer.projections[name]
                    score.sinks |= x[0].abs() * down.weight.norm(dim=0) > _SINK_SHARE * _sink_size(x, down.weight)
    return scores


def _sink_size(x: Tensor, weight: Tensor) -> float:
    """The norm of the block's output at position 0, or infinity unless that dwarfs the usual one."""
    sizes = functional.linear(x[:32], weight).norm(dim=-1)
    return float(sizes[0]) if sizes[0] > 5 * sizes[1:].median() else float("inf")


def _inputs_and_gradients(network: Network, window: Tensor, random: torch.Generator) -> list[tuple[Tensor, Tensor]]:
    """Every projection's inputs in order, with the gradient of the log-probability of sampled tokens."""
    inputs = []

    def record(_: str, x: Tensor) -> Tensor:
        inputs.append(x)
        return x

    with torch.enable_grad():
        hidden = network.embedding[window].requires_grad_()
        for layer in network.layers:
            hidden = layer(hidden, record)
        logits = network.logits(hidden[0])
        loss = functional.cross_entropy(logits, sample(logits.detach(), random)[:, 0], reduction="sum")
        gradients = torch.autograd.grad(loss, inputs)
    return [(x.detach()[0], gradient[0]) for x, gradient in zip(inputs, gradients, strict=True)]


def saliency(weight: Tensor, squared_gradients: Tensor) -> Tensor:
    """What skipping an input costs per unit of its value and per weight saved, comparable across layers."""
    columns = weight.square().sum(dim=0)
    return (columns / columns.sum().clamp_min(1e-30) * squared_gradients.sum() / len(weight)).sqrt()
