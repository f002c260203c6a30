"""The training loop and its optimizers. Each step has windows at several rates, whose thresholds feedback holds."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import Array, Tensors, prefixed
from dsa_edge.description.weights import MIN_BITS
from dsa_edge.export.device import product_type, to_numpy
from dsa_edge.export.journal import Journal
from dsa_edge.export.model.linear import PackedLinear
from dsa_edge.export.model.packed import Trainable
from dsa_edge.export.tuning.student import Student
from dsa_edge.progress import Progress

# A step, as a share of a scale, a saliency or a norm's weight, or of the spread of a mean's input or a bias's output.
LEARNING_RATES: dict[Trainable, float] = {"scales": 2e-3, "saliency": 1e-2, "norm": 1e-3, "mean": 1e-2, "bias": 2e-3}
CHANGE_DENSE: tuple[Trainable, ...] = ("scales", "bias", "norm")  # means and saliencies matter only to the gate
_MOMENTUM = 0.9
_MEMORY = 0.99
_SPIKE = 2.0  # a gradient is cut to this many times the usual length
_MUON_MOMENTUM = 0.95
_MUON_DECAY = 0.05
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
FULL_BATCH = 16  # windows, for which the learning rates are set
TURNS = ("dense", "adaptive", "aggressive", "conservative", "dense", "adaptive", "aggressive", "adaptive")
KL_OFFSET = 0.1  # a rate's loss is its KL over (its usual KL + this), so that the lowest does not drown the rest
SAVE_INTERVAL_S = 120.0
_FEWEST_STEPS = 64
_WARM_UP = 0.04
_FEEDBACK = 0.2  # the share of an error that one step corrects
_FIT_ROUNDS = 3
_FIT_WINDOWS = 8
_CLOSE = 0.004  # an error in the rate that one correction all but removes
_LARGE = 500e6  # weights in the layers


class Adam:
    """Adam with a step size for each entry. The parameters become views of `values`."""

    def __init__(self, parameters: list[nn.Parameter], sizes: Tensor | float) -> None:
        self._parameters = parameters
        self._sizes = sizes
        self.values = nn.utils.parameters_to_vector(parameters).detach()
        nn.utils.vector_to_parameters(self.values, parameters)
        self._first = torch.zeros_like(self.values)
        self._second = torch.zeros_like(self.values)
        self._usual = self.values.new_zeros(1)

    def state(self) -> dict[str, Tensor]:
        return {"values": self.values, "first": self._first, "second": self._second, "usual": self._usual}

    def step(self, number: int, share: float) -> None:
        """Takes step `number`, from 1, at a share of the full size, and uses up the gradients."""
        gradient = torch.cat([cast(Tensor, one.grad).flatten() for one in self._parameters]).nan_to_num_(0, 0, 0)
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
        self._matrices = matrices
        self._momenta = [torch.zeros_like(matrix) for matrix in matrices]

    def step(self, rate: float) -> None:
        for matrix, momentum in zip(self._matrices, self._momenta, strict=True):
            gradient = cast(Tensor, matrix.grad).nan_to_num_(0, 0, 0)
            matrix.grad = None
            momentum.lerp_(gradient, 1 - _MUON_MOMENTUM)
            direction = _orthogonalized(gradient.lerp_(momentum, _MUON_MOMENTUM).to(product_type(matrix.device)))
            gain = max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5
            matrix.detach().mul_(1 - rate * _MUON_DECAY).sub_(direction, alpha=rate * gain)


def _orthogonalized(x: Tensor) -> Tensor:
    """Takes five steps of a Newton-Schulz iteration."""
    if x.shape[0] > x.shape[1]:
        return _orthogonalized(x.T).T
    x = x / (x.norm() + 1e-20)
    (linear, cubic, quintic) = _NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


def make_optimizers(student: Student, windows: Tensor) -> dict[Trainable, Adam]:
    """Sizes the steps by the spreads of inputs and outputs on a few windows, without position 0."""
    hidden = student.network.embed(windows)
    inputs = []
    outputs = []
    for layer in student.network.layers:
        centred: dict[str, Tensor] = {}
        hidden = layer(hidden, hook=centred.setdefault)
        for name, x in centred.items():
            spread = x[:, 1:].abs().flatten(0, -2).mean(dim=0)
            linear = cast(PackedLinear, layer.linears[name])
            inputs.append(spread.expand_as(linear.mean).flatten())
            outputs.append((linear.weight.square() @ spread.square()).sqrt().flatten())
    norms = nn.utils.parameters_to_vector(student.parameters["norm"]).detach().abs()
    sizes = {"mean": torch.cat(inputs), "bias": torch.cat(outputs), "norm": norms}
    # Each further bit leaves `dense` a quarter of the error, which steps that suit INT4 would outweigh.
    precision = 4.0 ** (MIN_BITS - student.network.architecture.bits)
    rates = {kind: rate * precision if kind in CHANGE_DENSE else rate for kind, rate in LEARNING_RATES.items()}
    return {kind: Adam(student.parameters[kind], rate * sizes.get(kind, 1.0)) for kind, rate in rates.items()}


class Schedule(NamedTuple):
    tokens: int  # unless the user or the recipe says how many
    batch: int  # windows in a step; a power of two
    dense_weight: float  # of the loss at the rate 1, beside 1 for each other rate
    draft_text: float = 1.0  # written for the draft layer alone, as a multiple of `tokens`
    draft_passes: int = 3  # of that layer over all the text

    @classmethod
    def of(cls, architecture: Architecture) -> "Schedule":
        """Chooses by size. Half a batch keeps a 3B model within 24 GB, and a large model's `dense` is harmed sooner."""
        large = architecture.stored_weights > _LARGE
        return cls(2_000_000, FULL_BATCH // 2, 2.5, 1.5, 4) if large else cls(4_000_000, FULL_BATCH, 2.0)

    def batch_for(self, windows: int) -> int:
        """Shrinks the batch of a short run, so that it still has steps enough."""
        return min(self.batch, 1 << (max(1, windows // _FEWEST_STEPS).bit_length() - 1))


def _slope(rates: Tensor) -> Tensor:
    """Returns about how much the rate falls when the threshold's logarithm rises by 1."""
    return (0.8 * (1 - rates)).clamp(0.01, 0.35)


class Trainer:
    """Tunes the student on windows that take `rates` in turn, starting from `thresholds`.

    Each rate also pays a price for the weights that it reads. Without one, the model would learn to pass the gate by
    growing its scores. Feedback sets the price at which moving the threshold gains nothing.
    """

    def __init__(self, student: Student, windows: Array, rates: Sequence[float], thresholds: Sequence[float]) -> None:
        schedule = Schedule.of(student.network.architecture)
        self._student = student
        self.batch = schedule.batch_for(len(windows))
        self._windows = torch.as_tensor(windows, device=student.device)
        self.optimizers = make_optimizers(student, self._windows[: min(4, self.batch)])
        distinct, first, turns = np.unique(rates, return_index=True, return_inverse=True)
        self._turns = torch.as_tensor(np.resize(turns, len(windows)), device=student.device)
        self._rates = self._floats(distinct)
        self._thresholds = self._floats(np.array(thresholds)[first])
        self._prices = torch.zeros_like(self._rates)
        self.kls = torch.full_like(self._rates, KL_OFFSET)
        self._emphasis = torch.where(self._rates < 1, 1, schedule.dense_weight)
        self.steps = len(windows) // self.batch
        self._done = 0

    def train(self, journal: Journal, progress: Progress) -> None:
        if saved := journal.recall("training"):
            self._done = int(saved["done"][0])
            for name, tensor in self._state().items():
                tensor.copy_(torch.from_numpy(saved[name]))
        saved_at = time.monotonic()
        for _ in progress.track(range(self._done, self.steps), "Tuning"):
            self.step()
            if time.monotonic() - saved_at >= SAVE_INTERVAL_S or self._done == self.steps:
                state: Tensors = {name: to_numpy(tensor) for name, tensor in self._state().items()}
                journal.keep("training", state | {"done": np.array([self._done])})
                saved_at = time.monotonic()

    def step(self) -> None:
        """Trains on one batch, without waiting for the GPU."""
        some = slice(self._done * self.batch, (self._done + 1) * self.batch)
        turns = self._turns[some]
        weights = self._emphasis / (self.kls + KL_OFFSET)
        scores, pull = self._student.learn(
            self._windows[some], self._thresholds[turns], weights[turns], (weights * self._prices)[turns]
        )
        members = (turns == torch.arange(len(self._rates), device=turns.device)[:, None]).float()

        def correction(errors: Tensor) -> Tensor:
            return _FEEDBACK * (members @ errors.nan_to_num(0, 0, 0)) / members.sum(dim=1).clamp_min(1)

        self._prices += correction(pull) * self._thresholds / weights / _slope(self._rates)
        self._thresholds *= (correction(scores.rate - self._rates[turns]) / _slope(self._rates)).exp()
        self.kls += correction(scores.kl - self.kls[turns]) / 4
        share = min(1, (self._done + 1) / (_WARM_UP * self.steps)) * (1 - self._done / self.steps)
        self._done += 1
        for optimizer in self.optimizers.values():
            optimizer.step(self._done, share * math.sqrt(self.batch / FULL_BATCH))

    def threshold_for(self, rate: float) -> float:
        """Returns the threshold that gives a rate on the first windows of the text, as the model is now."""
        if rate == 1:
            return 0.0
        threshold = float(np.interp(rate, to_numpy(self._rates), to_numpy(self._thresholds)))
        slope = float(_slope(torch.tensor(rate)))
        batches = self._windows[: max(2 * self.batch, _FIT_WINDOWS)].split(max(self.batch, _FIT_WINDOWS))
        for _ in range(_FIT_ROUNDS):
            counted = [self._student.rates(batch, self._floats([threshold] * len(batch))) for batch in batches]
            error = float(torch.cat(counted).mean()) - rate
            threshold *= math.exp(error / slope)
            if abs(error) < _CLOSE:
                break
        return threshold

    def kl(self, windows: Array, threshold: float) -> float:
        """Returns the mean KL. The last batch is filled up, since compiled code takes one size."""
        filled = np.resize(windows, (len(windows) + -len(windows) % self.batch, windows.shape[1]))
        batches = torch.as_tensor(filled, device=self._student.device).split(self.batch)
        kls = [self._student.score(batch, self._floats([threshold] * self.batch)).kl for batch in batches]
        return float(torch.cat(kls)[: len(windows)].mean())

    def _floats(self, values: Sequence[float] | Array) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self._student.device)

    def _state(self) -> dict[str, Tensor]:
        state = {"thresholds": self._thresholds, "prices": self._prices, "kls": self.kls}
        for kind, optimizer in self.optimizers.items():
            state |= prefixed(kind, optimizer.state())
        return state
