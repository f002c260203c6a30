"""The training loop. Each step has windows at several rates, and feedback holds each rate's threshold."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import Array, Tensors, prefixed
from dsa_edge.export.device import to_numpy
from dsa_edge.export.journal import Journal
from dsa_edge.export.tuning.optimizer import make_optimizers
from dsa_edge.export.tuning.student import Student
from dsa_edge.progress import Progress

FULL_BATCH = 16  # windows, for which the learning rates are set
TURNS = ("dense", "adaptive", "aggressive", "conservative", "dense", "adaptive", "aggressive", "adaptive")
KL_OFFSET = 0.1  # a rate's loss is its KL over (its usual KL + this), so that the lowest does not drown the rest
SAVE_INTERVAL_S = 120.0
_FEWEST_STEPS, _WARM_UP = 64, 0.04
_FEEDBACK = 0.2  # the share of an error that one step corrects
_FIT_ROUNDS, _FIT_WINDOWS = 3, 8
_CLOSE = 0.004  # an error in the rate that one correction all but removes
_LARGE = 500e6  # weights in the layers


class Schedule(NamedTuple):
    tokens: int  # unless the user or the recipe says how many
    batch: int  # windows in a step; a power of two
    dense_weight: float  # of the loss at the rate 1, beside 1 for each other rate
    draft_text: float = 1.0  # written for the draft layer alone, as a multiple of `tokens`
    draft_passes: int = 3  # of that layer over all the text

    @classmethod
    def of(cls, architecture: Architecture) -> "Schedule":
        """Half a batch keeps a 3B model within 24 GB. A large model's `dense` starts closer, and is harmed sooner."""
        large = architecture.layer_weights > _LARGE
        return cls(2_000_000, FULL_BATCH // 2, 2.5, 1.5, 4) if large else cls(4_000_000, FULL_BATCH, 2.0)

    def batch_for(self, windows: int) -> int:
        """A short run takes smaller batches, so that it still has steps enough."""
        return min(self.batch, 1 << (max(1, windows // _FEWEST_STEPS).bit_length() - 1))


def _slope(rates: Tensor) -> Tensor:
    """About how much the rate falls when the threshold's logarithm rises by 1."""
    return (0.8 * (1 - rates)).clamp(0.01, 0.35)


class Trainer:
    """The windows take `rates` in turn. `thresholds` has a first guess for each.

    Each rate also pays a price for the weights that it reads. Without one, the model would learn to pass the gate by
    growing its scores. Feedback sets the price at which moving the threshold gains nothing.
    """

    def __init__(self, student: Student, windows: Array, rates: Sequence[float], thresholds: Sequence[float]) -> None:
        schedule = Schedule.of(student.network.architecture)
        self._student, self.batch = student, schedule.batch_for(len(windows))
        self._windows = torch.as_tensor(windows, device=student.device)
        self.optimizers = make_optimizers(student, self._windows[: min(4, self.batch)])
        distinct, first, turns = np.unique(rates, return_index=True, return_inverse=True)
        self._turns = torch.as_tensor(np.resize(turns, len(windows)), device=student.device)
        self._rates, self._thresholds = self._floats(distinct), self._floats(np.array(thresholds)[first])
        self._prices, self.kls = torch.zeros_like(self._rates), torch.full_like(self._rates, KL_OFFSET)
        self._emphasis = torch.where(self._rates < 1, 1, schedule.dense_weight)
        self.steps, self._done = len(windows) // self.batch, 0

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
        """Nothing here waits for the GPU."""
        some = slice(self._done * self.batch, (self._done + 1) * self.batch)
        turns, weights = self._turns[some], self._emphasis / (self.kls + KL_OFFSET)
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
        """The threshold that gives a rate on the first windows of the text, as the model is now."""
        if rate == 1:
            return 0.0
        guess = float(np.interp(rate, to_numpy(self._rates), to_numpy(self._thresholds)))
        slope = float(_slope(torch.tensor(rate)))
        batches = self._windows[: max(2 * self.batch, _FIT_WINDOWS)].split(max(self.batch, _FIT_WINDOWS))
        for _ in range(_FIT_ROUNDS):
            counted = [self._student.rates(batch, self._floats([guess] * len(batch))) for batch in batches]
            error = float(torch.cat(counted).mean()) - rate
            guess *= math.exp(error / slope)
            if abs(error) < _CLOSE:
                break
        return guess

    def kl(self, windows: Array, threshold: float) -> float:
        """The last batch is filled up, since compiled code takes one size."""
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
