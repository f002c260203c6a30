"""Fitting one matrix: least squares for the inputs that it will really get, and then GPTQ.

GPTQ (Frantar et al., 2022) rounds one input at a time, and lets the inputs not yet rounded absorb the error.
Here inputs go in order of their variance, and scales are fixed beforehand so that groups stay contiguous.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_edge.description.tensors import ceil_div
from dsa_edge.description.weights import GROUP, INT8_LIMIT, ZERO_POINT, WeightFormat
from dsa_edge.export.device import to_numpy
from dsa_edge.export.model.linear import Linear

_DAMPING = 0.01  # of the mean variance, as in GPTQ
_MASSIVE = 4  # times the median row's size
_GPU_WEIGHTS = 1 << 24  # whose scales are searched at once
_CPU_WEIGHTS = 1 << 16  # the same, within a processor's cache
_BAND = 192  # rows of a Hessian that a CPU sums in one product
_BLOCK = 64  # inputs rounded between two updates of all the rest


class _Grid(NamedTuple):
    """The values that a weight can take: (code - zero) * spacing, in units of its scale."""

    zero: float
    spacing: float
    top: int  # the highest code
    landings: tuple[float, ...]  # where a group's largest weight may land. Past an end it is clipped, and the rest gain

    def nearest(self, weights: Tensor, steps: Tensor) -> Tensor:
        """Returns the nearest codes, as floats. `steps` are the scales times `spacing`."""
        return (weights / steps).add_(self.zero).round_().clamp_(0, self.top)


_COARSE = _Grid(ZERO_POINT, 1.0, 15, (-8.0, -8.4, -8.8, -9.3, -10.0, -7.5, -7.0, 7.0, 7.4))
_FINE = _Grid(4 * ZERO_POINT + 1.5, 0.25, 63, (-8.375, -8.5, -8.7, -9.0, -9.5, -8.125, 7.375))


@dataclass(frozen=True)
class Moments:
    """The moments of windows of [1, rows, channels]. The means leave out position 0; the products include it."""

    input_mean: Tensor
    hessian: Tensor  # float64 [inputs, inputs], undamped
    damping: Tensor  # float64 [inputs]
    texts: int | None  # the first so many windows give the means, since an image's rows are never gated
    row_weights: list[Tensor]  # [rows, 1] for each window: what a row's squared error counts for

    @classmethod
    def of(cls, inputs: list[Tensor], texts: int | None = None, row_weights: list[Tensor] | None = None) -> "Moments":
        row_weights = row_weights or [torch.ones(window.shape[1], 1) for window in inputs]
        mean = _mean(inputs[:texts], row_weights)
        later, first = _products(inputs, mean, inputs, mean, row_weights)
        variance = later.diagonal()
        rows = sum(window.shape[1] for window in inputs)
        # With few rows for each input, the sample's correlations are largely noise.
        damping = _DAMPING * variance.mean() + len(mean) / rows * variance + 1e-12
        return cls(mean, later.add_(first), damping, texts, row_weights)

    def damped(self, order: Tensor | None = None) -> Tensor:
        """Returns a damped copy of the Hessian, with its inputs in `order` if one is given."""
        damped = self.hessian.clone() if order is None else self.hessian[order[:, None], order]
        damped.diagonal().add_(self.damping if order is None else self.damping[order])
        return damped


def relative_weights(windows: list[Tensor]) -> list[Tensor]:
    """Returns row weights under which a massive row counts by its relative error, as the next norm will see it.

    An attention sink's row can be a thousand times the usual size. Its absolute error would then outweigh all other
    rows' together, and the fit would spoil them to mend it.
    """
    sizes = [window[0].norm(dim=-1, keepdim=True) for window in windows]
    limit = _MASSIVE * torch.cat(sizes).median()
    return [torch.where(size > limit, limit / size, 1).square() for size in sizes]


def refit(
    weight: Tensor, moments: Moments, inputs: list[Tensor], targets: list[Tensor], through: Linear | None = None
) -> Linear:
    """Fits `targets` by least squares, damped towards `weight` and not towards zero.

    With `through`, it fits that product's outputs for `targets`, which takes less work where they are wider.
    """
    bias = _mean(targets[: moments.texts], moments.row_weights)
    wanted, first = _products(inputs, moments.input_mean, targets, bias, moments.row_weights)
    wanted.add_(first)
    del first  # the factorization below needs the room
    if through:
        wanted = wanted @ through.weight.T.double()
        bias = through(bias)
    wanted.add_(moments.damping[:, None] * weight.T)
    return Linear(
        torch.cholesky_solve(wanted, torch.linalg.cholesky(moments.damped())).T.float(), moments.input_mean, bias
    )


def _mean(windows: list[Tensor], row_weights: list[Tensor]) -> Tensor:
    pairs = zip(windows, row_weights, strict=False)
    means = [(window[0, 1:] * weights[1:]).mean(dim=0) / weights[1:].mean() for window, weights in pairs]
    return torch.stack(means).mean(dim=0)


def _products(
    left: list[Tensor], left_mean: Tensor, right: list[Tensor], right_mean: Tensor, row_weights: list[Tensor]
) -> tuple[Tensor, Tensor]:
    """Returns weighted sums of centred outer products over later positions, and over position 0.

    Position 0 holds values thousands of times the usual, whose squares would drown the rest in FP32.
    """
    later = torch.zeros(len(left_mean), len(right_mean))
    band = _BAND if left is right and later.is_cpu else len(later)  # of a symmetric matrix, half is enough
    starts = range(0, len(later), band)
    for a, b, weights in zip(left, right, row_weights, strict=True):
        weighted = (a[0, 1:] - left_mean).mul_(weights[1:]).T
        centred = b[0, 1:] - right_mean
        for start in starts:
            later[start : start + band, start:].addmm_(weighted[start : start + band], centred[:, start:])
    for start in starts[1:]:
        later[start : start + band, :start] = later[:start, start : start + band].T
    first_left = torch.cat([a[:, 0] for a in left]).double() - left_mean
    first_left *= torch.stack([weights[0] for weights in row_weights])
    first_right = torch.cat([b[:, 0] for b in right]).double() - right_mean
    later = later.double()  # which frees the FP32 sums before the next matrix is made
    return later, first_left.T @ first_right


class Rounding(NamedTuple):
    """A matrix that is ready for GPTQ. But for the scales, its inputs are in the order in which they are rounded."""

    matrix: Tensor  # [inputs, outputs]
    scales: Tensor  # [inputs / GROUP, outputs]
    order: Tensor
    spread: Tensor  # row i is how the later inputs best make up for a unit of error at input i

    @classmethod
    def of(cls, weight: Tensor, hessian: Tensor, form: WeightFormat, fine: int = 0) -> "Rounding":
        """Takes [outputs, inputs], and the damped float64 [inputs, inputs] second moment of the inputs.

        The scales are values that `form` stores exactly: float16, or for INT8 scales float32 multiples of a unit.
        """
        matrix = weight.T.contiguous()
        scales = _choose_scales(matrix, hessian.diagonal().float(), form, fine)
        order = hessian.diagonal().argsort(descending=True, stable=True)
        order = order[(order < fine).argsort(stable=True)]  # fine inputs go last, and absorb the others' errors
        reverse = order.flip(0)
        hessian = hessian[reverse[:, None], reverse]  # these matrices are export's largest, so each replaces the last
        hessian = torch.linalg.cholesky(hessian)
        spread = torch.eye(len(hessian), dtype=hessian.dtype).mT
        torch.linalg.solve_triangular(hessian, spread, upper=False, out=spread)
        del hessian
        spread = spread.div_(spread.diagonal()[:, None].clone()).float().flip(0, 1)
        return cls(matrix[order], scales, order, spread)


def gptq(roundings: Sequence[Rounding], form: WeightFormat, fine: int = 0) -> list[list[Tensor]]:
    """Rounds matrices of one shape, and returns the uint8 [rows, outputs] codes of each one's planes.

    The first `fine` inputs get 6 bits. All take each step together, since on a GPU a step costs only its launches.
    """
    remaining, scales, orders, spreads = map(torch.stack, zip(*roundings, strict=True))
    count, inputs, _ = remaining.shape
    steps = scales.float().clone()
    steps[:, : fine // GROUP] *= _FINE.spacing
    codes = torch.empty_like(remaining, dtype=torch.uint8)
    for start in range(0, inputs, _BLOCK):
        end = min(start + _BLOCK, inputs)
        block = remaining[:, start:end]
        own_steps = steps[torch.arange(count)[:, None], orders[:, start:end] // GROUP].split(1, dim=1)
        own_spreads = spreads[:, start:end, start:end].mT.contiguous().split(1, dim=1)
        rounded = []
        # Each row is left holding its own error.
        for row, (error, step, spread) in enumerate(zip(block.split(1, dim=1), own_steps, own_spreads, strict=True)):
            grid = _FINE if start + row >= inputs - fine else _COARSE
            error -= spread[..., :row] @ block[:, :row]
            rounded.append(grid.nearest(error, step))
            error.addcmul_(rounded[-1] - grid.zero, step, value=-1)
        codes[:, start:end] = torch.cat(rounded, dim=1)
        remaining[:, end:].baddbmm_(spreads[:, start:end, end:].mT, block, alpha=-1)
    return [_as_planes(own[order.argsort()], form, fine) for own, order in zip(codes, orders, strict=True)]


def _as_planes(codes: Tensor, form: WeightFormat, fine: int) -> list[Tensor]:
    """Cuts codes into planes. Those of the first `fine` inputs have 6 bits."""
    if not form.graded:
        return [codes]
    nibbles = torch.cat([codes[:fine] >> 2, codes[fine:]])
    return [nibbles >> 2, nibbles & 3, codes[:fine] & 3][: 3 if fine else 2]


def _choose_scales(matrix: Tensor, importance: Tensor, form: WeightFormat, fine: int) -> Tensor:
    """Chooses scales. For INT8, the group with an output's largest weight sets a unit, and the rest take multiples."""
    if form.scale_type == "float16":
        return _search_scales(matrix, importance, _in_fp16, fine).half()
    widest = matrix.abs().unflatten(0, (-1, GROUP)).amax(dim=1).argmax(dim=0, keepdim=True)
    rows = GROUP * widest + torch.arange(GROUP)[:, None]
    group = matrix.gather(0, rows)[None]
    coarse, finer = (_best_scales(group, importance[rows][None], _in_fp16, on) for on in (_COARSE, _FINE))
    largest = torch.where(GROUP * widest < fine, finer, coarse)
    units = torch.as_tensor(form.pack_scales(to_numpy(largest))["scale_units"])

    def in_int8(scales: Tensor) -> Tensor:
        return (scales.abs() / units).round().clamp(1, INT8_LIMIT).copysign(scales) * units

    # Each output's largest scale stays where it is, so that the format finds the same unit again when it packs them.
    return _search_scales(matrix, importance, in_int8, fine).scatter_(0, widest, in_int8(largest))


def _in_fp16(scales: Tensor) -> Tensor:
    rounded = scales.half().float()
    return rounded.masked_fill(rounded == 0, 2**-24)  # FP16's smallest step


def _search_scales(matrix: Tensor, importance: Tensor, storable: Callable[[Tensor], Tensor], fine: int) -> Tensor:
    groups = matrix.unflatten(0, (-1, GROUP)).tensor_split([fine // GROUP])
    variances = importance.view(-1, GROUP, 1).tensor_split([fine // GROUP])
    count = ceil_div(_GPU_WEIGHTS if matrix.is_cuda else _CPU_WEIGHTS, GROUP * matrix.shape[1])
    scales = []
    for own, variance, grid in zip(groups, variances, (_FINE, _COARSE), strict=True):
        for start in range(0, len(own), count):
            scales.append(_best_scales(own[start : start + count], variance[start : start + count], storable, grid))
    return torch.cat(scales)


def _best_scales(groups: Tensor, importance: Tensor, storable: Callable[[Tensor], Tensor], grid: _Grid) -> Tensor:
    """Finds the [groups, outputs] scales with the least rounding error, weighted by the inputs' variance.

    `groups` are [groups, GROUP, outputs]. `importance` is that variance, for each output or with one for them all.
    """
    largest = groups.gather(1, groups.abs().argmax(dim=1, keepdim=True))
    candidates = storable(largest / torch.tensor(grid.landings)[:, None])
    errors = []
    for steps in (candidates * grid.spacing).split(1, dim=1):
        squares = torch.addcmul(groups, grid.nearest(groups, steps).sub_(grid.zero), steps, value=-1).square_()
        is_shared = importance.shape[2] == 1
        errors.append(importance.mT @ squares if is_shared else (importance * squares).sum(dim=1, keepdim=True))
    return candidates.gather(1, torch.cat(errors, dim=1).argmin(dim=1, keepdim=True))[:, 0]
