"""How much the model's predictions depend on each input and each neuron, and the pruning that follows from it."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.nn import functional

from dsa_edge.description.tensors import Array, Tensors
from dsa_edge.description.weights import GROUP
from dsa_edge.export.device import to_numpy
from dsa_edge.export.model.block import BlockModule
from dsa_edge.export.model.blocks.mlp import Mlp
from dsa_edge.export.model.linear import Linear
from dsa_edge.export.model.network import Layer, Network
from dsa_edge.export.model.stack import Routing, Stack
from dsa_edge.export.source.calibration import sample
from dsa_edge.progress import Progress

_PRIOR = 0.2  # of an average expert's rows
_SINK_SHARE = 0.1
_LEARNING_RATE = 0.004  # of the weights' spread


def measure_sensitivity(network: Network, windows: Tensor, random: torch.Generator, progress: Progress) -> Tensors:
    """Takes gradients of the log-probability of tokens that the model itself samples, one layer at a time.

    A projection has its outputs' mean squared `.gradients`, and as `.noise` what rounding each input's weights
    would cost. `layers.N.neurons` has the scores for pruning. Position 0 is left out, being never gated.
    """
    states = [list(network.embed(windows).split(1))]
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


class _Watched(Linear):
    """A source's projection that keeps its latest inputs and outputs."""

    def product(self, centred: Tensor) -> Tensor:
        self.x = centred
        self.y = super().product(centred)
        return self.y


class _WatchedStack(Stack):
    def pairs_product(self, centred: Tensor, routing: Routing) -> Tensor:
        self.routing = routing
        self.x = centred
        self.y = super().pairs_product(centred, routing)
        return self.y

    def scores(self, gradients: Tensor) -> dict[str, Tensor]:
        """Returns each expert's sums of squared gradients and of squared weights, and the noise of the whole stack."""
        owners = functional.one_hot(self.routing.experts[0, 1:].flatten(), len(self.members)).float().T
        squared = owners @ gradients[0, 1:].flatten(0, 1).square()
        x = self.x[0, 1:].flatten(0, 1)
        counts = owners.sum(dim=1, keepdim=True).clamp_min(1)
        variances = owners @ x.square() / counts - (owners @ x / counts).square()
        sizes = torch.stack([member.weight.square().mean(dim=1) for member in self.members])
        noise = ((squared * sizes).sum(dim=1, keepdim=True) * variances).sort(dim=1, descending=True).values.sum(dim=0)
        weights = owners @ self.routing.weights[0, 1:].flatten().detach().square()
        return {"gradients": squared, "weights": weights, "noise": noise}


def _watched(linear: Linear) -> _Watched | _WatchedStack:
    return (
        _WatchedStack(linear.members)
        if isinstance(linear, Stack)
        else _Watched(linear.weight, linear.mean, linear.bias)
    )


def expert_gradients(scores: Tensors, name: str) -> Tensor:
    """Returns the mean squared gradient at each output of each expert, for a weight of 1.

    An expert that met few rows leans on the mean of them all.
    """
    sums = torch.tensor(scores[f"{name}.gradients"])
    weights = torch.tensor(scores[f"{name}.weights"])[:, None]
    return (sums + _PRIOR * sums.mean(dim=0)) / (weights + _PRIOR * weights.mean())


def _backward(layer: Layer, hidden: Tensor, upstream: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the gradient at the layer's input, and its scores on this window."""
    watched = {name: _watched(linear) for name, linear in layer.linears.items()}
    with torch.enable_grad():
        output = Layer(module.replace(linears=watched) for module in layer.blocks)(hidden.requires_grad_())
        ends = [end for linear in watched.values() for end in (linear.x, linear.y)]
        onward, *found = torch.autograd.grad(output, [hidden, *ends], upstream)
    at_inputs = dict(zip(watched, found[0::2], strict=True))
    at_outputs = dict(zip(watched, found[1::2], strict=True))
    scores: dict[str, Tensor] = {}
    for module in layer.blocks:
        prefix = module.block.prefix
        for name in module.linears:
            if isinstance(stack := watched[name], _WatchedStack):
                scores |= {f"{prefix}.{name}.{key}": one for key, one in stack.scores(at_outputs[name]).items()}
                continue
            squared = at_outputs[name][0, 1:].square().mean(dim=0)
            noise = squared @ watched[name].weight.square().mean(dim=1)
            scores[f"{prefix}.{name}.gradients"] = squared
            scores[f"{prefix}.{name}.noise"] = noise * watched[name].x[0, 1:].var(dim=0)
        if isinstance(module, Mlp):
            down = watched["down"]
            scores[f"{prefix}.neurons"] = neuron_scores(down.x[0], at_inputs["down"][0], down.weight)
    return onward, scores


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
    if not scores:
        return []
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
            target = module.stream(wanted[at])
            error = module.stream(module.join(module.projections[-1], held[at], y)) - target
            # Relative to each row's size, as the next norm will see it. Position 0 would drown the rest.
            (error.square().sum(dim=-1) / target.square().sum(dim=-1)).mean().backward()
        optimizer.step()
        schedule.step()
    return [Linear(new.weight.detach(), new.mean, new.bias) for new in trained]
