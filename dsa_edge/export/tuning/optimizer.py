"""The optimizers of tuning: Adam with a step size for each entry, and Muon for the draft layer's matrices."""

from typing import cast

import torch
from torch import Tensor, nn

from dsa_edge.export.device import product_type
from dsa_edge.export.model.packed import Trainable
from dsa_edge.export.tuning.student import Student

# A step, as a share of a scale, a saliency or a norm's weight, or of the spread of a mean's input or a bias's output.
LEARNING_RATES: dict[Trainable, float] = {"scales": 2e-3, "saliency": 1e-2, "norm": 1e-3, "mean": 1e-2, "bias": 2e-3}
_MOMENTUM, _MEMORY = 0.9, 0.99
_SPIKE = 2.0  # a gradient is cut to this many times the usual length
_MUON_MOMENTUM, _MUON_DECAY, _NEWTON_SCHULZ = 0.95, 0.05, (3.4445, -4.775, 2.0315)


class Adam:
    """The parameters become views of `values`."""

    def __init__(self, parameters: list[nn.Parameter], sizes: Tensor | float) -> None:
        self._parameters, self._sizes = parameters, sizes
        self.values = nn.utils.parameters_to_vector(parameters).detach()
        nn.utils.vector_to_parameters(self.values, parameters)
        self._first, self._second = torch.zeros_like(self.values), torch.zeros_like(self.values)
        self._usual = self.values.new_zeros(1)

    def state(self) -> dict[str, Tensor]:
        return {"values": self.values, "first": self._first, "second": self._second, "usual": self._usual}

    def step(self, number: int, share: float) -> None:
        """Step `number`, from 1, at a share of the full size. It uses up the gradients."""
        gradient = torch.cat([cast(Tensor, p.grad).flatten() for p in self._parameters]).nan_to_num_(0, 0, 0)
        for parameter in self._parameters:
            parameter.grad = None
        length = gradient.norm()
        allowed = torch.where(self._usual > 0, length.minimum(_SPIKE * self._usual), length)
        gradient *= allowed / (length + 1e-30)
        self._usual.lerp_(allowed, max(0.1, 1 / number))
        self._first.lerp_(gradient, 1 - _MOMENTUM)
        self._second.lerp_(gradient.square_(), 1 - _MEMORY)
        spread = torch.sqrt(self._second, out=gradient).add_(1e-14).div_(self._sizes)
        self.values.addcdiv_(self._first, spread, value=-share * (1 - _MEMORY**number) ** 0.5 / (1 - _MOMENTUM**number))


class Muon:
    """Momentum, with the singular values of each step brought near 1. The method is that of Jordan and others, 2024."""

    def __init__(self, matrices: list[Tensor]) -> None:
        self._matrices, self._momenta = matrices, [torch.zeros_like(matrix) for matrix in matrices]

    def step(self, rate: float) -> None:
        """It uses up the gradients."""
        for matrix, momentum in zip(self._matrices, self._momenta, strict=True):
            gradient, matrix.grad = cast(Tensor, matrix.grad).nan_to_num_(0, 0, 0), None
            momentum.lerp_(gradient, 1 - _MUON_MOMENTUM)
            direction = _orthogonalized(gradient.lerp_(momentum, _MUON_MOMENTUM).to(product_type(matrix.device)))
            gain = max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5
            matrix.detach().mul_(1 - rate * _MUON_DECAY).sub_(direction, alpha=rate * gain)


def _orthogonalized(x: Tensor) -> Tensor:
    """Five steps of a Newton-Schulz iteration."""
    if x.shape[0] > x.shape[1]:
        return _orthogonalized(x.T).T
    x, (linear, cubic, quintic) = x / (x.norm() + 1e-20), _NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


def make_optimizers(student: Student, windows: Tensor) -> dict[Trainable, Adam]:
    """The spreads of inputs and outputs are measured on a few windows, without position 0."""
    hidden, inputs, outputs = student.network.embedding[windows], [], []
    for layer in student.network.layers:
        centred: dict[str, Tensor] = {}
        hidden = layer(hidden, hook=centred.setdefault)
        for name, x in centred.items():
            inputs.append(x[:, 1:].abs().mean(dim=(0, 1)))
            outputs.append((layer.linears[name].weight.square() @ inputs[-1].square()).sqrt())
    norms = nn.utils.parameters_to_vector(student.parameters["norm"]).detach().abs()
    sizes = {"mean": torch.cat(inputs), "bias": torch.cat(outputs), "norm": norms}
    return {kind: Adam(student.parameters[kind], rate * sizes.get(kind, 1.0)) for kind, rate in LEARNING_RATES.items()}
