"""Least squares: the weights that best give a projection's true outputs from the inputs it will really get."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dsa_edge.export.model.linear import Linear

_DAMPING = 0.01  # of the mean variance, as in GPTQ


@dataclass(frozen=True)
class Moments:
    """Of windows of [1, rows, channels]. The means leave out position 0; the products include it."""

    input_mean: Tensor
    hessian: Tensor  # float64 [inputs, inputs], undamped
    damping: Tensor  # float64 [inputs]
    texts: int | None = None  # the first so many windows give the means, since an image's rows are never gated

    @classmethod
    def of(cls, inputs: list[Tensor], texts: int | None = None) -> "Moments":
        mean = _mean(inputs[:texts])
        later, first = _products(inputs, mean, inputs, mean)
        variance = later.diagonal()
        rows = sum(window.shape[1] for window in inputs)
        # With few rows for each input, the sample's correlations are largely noise.
        damping = _DAMPING * variance.mean() + len(mean) / rows * variance + 1e-12
        return cls(mean, later.add_(first), damping, texts)

    @property
    def damped(self) -> Tensor:
        damped = self.hessian.clone()
        damped.diagonal().add_(self.damping)
        return damped


def refit(weight: Tensor, moments: Moments, inputs: list[Tensor], targets: list[Tensor]) -> Linear:
    """The damping pulls towards `weight`, not towards zero."""
    bias = _mean(targets[: moments.texts])
    wanted, first = _products(inputs, moments.input_mean, targets, bias)
    wanted.add_(first).add_(moments.damping[:, None] * weight.T)
    del first  # the factorization below needs the room
    return Linear(
        torch.cholesky_solve(wanted, torch.linalg.cholesky(moments.damped)).T.float(), moments.input_mean, bias
    )


def _mean(windows: list[Tensor]) -> Tensor:
    return torch.stack([window[0, 1:].mean(dim=0) for window in windows]).mean(dim=0)


def _products(left: list[Tensor], left_mean: Tensor, right: list[Tensor], right_mean: Tensor) -> tuple[Tensor, Tensor]:
    """Sums of centred outer products over later positions, and over position 0.

    Position 0 holds values thousands of times the usual, whose squares would drown the rest in FP32.
    """
    later = torch.zeros(len(left_mean), len(right_mean))
    for a, b in zip(left, right, strict=True):
        later.addmm_((a[0, 1:] - left_mean).T, b[0, 1:] - right_mean)
    first_left = torch.cat([a[:, 0] for a in left]).double() - left_mean
    first_right = torch.cat([b[:, 0] for b in right]).double() - right_mean
    later = later.double()  # which frees the FP32 sums before the next matrix is made
    return later, first_left.T @ first_right
