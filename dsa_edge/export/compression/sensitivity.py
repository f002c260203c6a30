"""How much the model's predictions depend on each projection's inputs and on each feed-forward neuron."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.nn import functional

from dsa_edge.description.tensors import Tensors
from dsa_edge.export.compression.prune import neuron_scores
from dsa_edge.export.device import to_numpy
from dsa_edge.export.model.blocks.mlp import Mlp
from dsa_edge.export.model.network import Layer, Network
from dsa_edge.export.source.calibration import sample
from dsa_edge.progress import Progress


def measure_sensitivity(network: Network, windows: Tensor, random: torch.Generator, progress: Progress) -> Tensors:
    """Takes gradients of the log-probability of tokens that the model itself samples, one layer at a time.

    A projection's name has the mean squared gradient at each of its inputs, and `layers.N.neurons` the scores for
    pruning. Position 0 is left out, being never gated.
    """
    states = [list(network.embedding[windows].split(1))]
    for layer in progress.track(network.layers, "Calibrating"):
        states.append([layer(hidden) for hidden in states[-1]])
    gradients = [_head_gradient(network, hidden, random) for hidden in states.pop()]
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))
    for index in progress.track(range(len(network.layers))[::-1], "Ranking weights by gradient"):
        layer = network.layers[index]
        for window, hidden in enumerate(states.pop()):
            gradients[window], scores = _backward(layer, hidden, gradients[window])
            for name, score in scores.items():
                sums[name] = sums[name] + score / len(windows)
    return {name: to_numpy(total) for name, total in sums.items()}


def _head_gradient(network: Network, hidden: Tensor, random: torch.Generator) -> Tensor:
    with torch.enable_grad():
        logits = network.logits(hidden.requires_grad_()[0])
        loss = functional.cross_entropy(logits, sample(logits.detach(), random)[:, 0], reduction="sum")
        return torch.autograd.grad(loss, hidden)[0]


def _backward(layer: Layer, hidden: Tensor, upstream: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the gradient at the layer's input, and its scores on this window."""
    inputs: dict[str, Tensor] = {}
    with torch.enable_grad():
        output = layer(hidden.requires_grad_(), hook=inputs.setdefault)
        onward, *found = torch.autograd.grad(output, [hidden, *inputs.values()], upstream)
    gradients = dict(zip(inputs, found, strict=True))
    scores: dict[str, Tensor] = {}
    for module in layer.blocks:
        prefix = module.block.prefix
        scores |= {f"{prefix}.{name}": gradients[name][0, 1:].square().mean(dim=0) for name in module.linears}
        if isinstance(module, Mlp):
            down = module.linears["down"].weight
            scores[f"{prefix}.neurons"] = neuron_scores(inputs["down"][0], gradients["down"][0], down)
    return onward, scores


def saliency(weight: Tensor, squared_gradients: Tensor) -> Tensor:
    """Returns what skipping an input costs per unit of its value and per weight saved, comparable across layers."""
    columns = weight.square().sum(dim=0)
    return (columns / columns.sum().clamp_min(1e-30) * squared_gradients.sum() / len(weight)).sqrt()
