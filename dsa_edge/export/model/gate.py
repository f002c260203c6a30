"""The gate, which drops a projection's small inputs, and counts the weights that are read."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from torch.nn import functional

_SOFTNESS = 0.25  # the width of the surrogate's step, in the logarithm of a score
_TINY = 1e-30  # keeps that logarithm finite


class Gate:
    """Gates at a threshold, everywhere or `only` in some projections, and counts what it lets through.

    The gate is always hard. Its gradient is that of sigmoid((log score - log threshold) / 0.25), and reaches the
    inputs, the saliencies and a threshold that is a tensor. `cutoffs` holds one for each layer that can be bypassed.
    `head_threshold` is for whoever turns this run's final states into logits.
    """

    def __init__(
        self,
        threshold: float | Tensor,
        only: Collection[str] | None = None,
        cutoffs: Sequence[float] = (),
        head_threshold: float = 0.0,
    ) -> None:
        self.threshold = threshold
        self.only = only
        self.cutoffs = cutoffs
        self.head_threshold = head_threshold
        self.reset()

    def reset(self) -> None:
        self.read: Tensor | float = 0.0  # weights
        self._offered = 0
        self._skipped: dict[int, tuple[Tensor | int, int]] = {}  # by block: rows skipped, and rows seen
        # `Simulation.run` leaves its results in these three.
        self.rate = 0.0
        self.bypassed: dict[int, float] = {}  # by block, the share of the tokens
        self.hidden: list[Tensor] = []  # for each window; in the end, the final states

    def observe(self, projection: str, scores: Tensor, keep: Tensor, outputs: int) -> None:
        """Lets a subclass gather statistics."""

    def activation_rate(self) -> Tensor:
        """Returns the share of weights that the gated rows read since `reset`, with the surrogate's gradient."""
        return torch.as_tensor(self.read) / max(self._offered, 1)

    def count(self, kept: Tensor) -> Tensor:
        """Sums [batch, rows, inputs]. A subclass may keep the rows apart."""
        return (kept.count_nonzero() if kept.dtype == torch.bool else kept.sum()).double()

    def bypassed_shares(self) -> dict[int, float]:
        return {index: float(skipped) / max(seen, 1) for index, (skipped, seen) in self._skipped.items()}

    def running_rows(self, index: int, costs: Tensor) -> Tensor:
        """Marks the [batch, rows, 1] that run the block of layer `index`, given their predicted costs."""
        running = costs[..., None] >= self.cutoffs[index]
        skipped, seen = self._skipped.get(index, (0, 0))
        self._skipped[index] = skipped + (~running).count_nonzero(), seen + running.numel()
        return running

    def apply(
        self, projection: str, x: Tensor, saliency: Tensor, outputs: int, first: int, running: Tensor | None
    ) -> Tensor:
        """Gates the centred [batch, rows, inputs] from row `first` on. A row that is not `running` keeps nothing."""
        threshold = self.threshold if self.only is None or projection in self.only else 0
        scores = x[:, first:].abs() * saliency
        keep = scores >= threshold if running is None else running & (scores >= threshold)
        self.observe(projection, scores, keep, outputs)
        mask = keep
        read = self.count(keep)
        if scores.requires_grad or (isinstance(threshold, Tensor) and threshold.requires_grad):
            soft = _surrogate(scores, threshold if isinstance(threshold, Tensor) else scores.new_full((), threshold))
            slope = soft - soft.detach()  # zero, but for its gradient
            if running is not None:
                slope = slope * running
            mask = keep + slope
            read = read + self.count(slope)
        self.read = self.read + read * outputs
        self._offered = self._offered + keep.numel() * outputs
        return x * functional.pad(mask, (0, 0, first, 0), value=1)


def _surrogate(scores: Tensor, threshold: Tensor) -> Tensor:
    """Returns the soft gate. A threshold of 0 keeps everything."""
    soft = torch.sigmoid((scores.clamp_min(_TINY).log() - threshold.clamp_min(_TINY).log()) / _SOFTNESS)
    return torch.where(threshold > 0, soft, 1)
