"""The gate, which chooses the rows of codes that a projection reads for each token, and counts their bytes."""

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
    `head_threshold` is for whoever turns this run's final states into logits. With `chances`, each run of so many rows
    shares one choice, as the rows of a draft do. The projections `in_int8` round as a GPU does for a prompt.
    """

    observes_whole = False  # whether `observe` is wanted even where nothing can be skipped

    def __init__(
        self,
        threshold: float | Tensor,
        only: Collection[str] | None = None,
        cutoffs: Sequence[float] = (),
        head_threshold: float = 0.0,
        chances: Sequence[float] = (),
        in_int8: Collection[str] = (),
    ) -> None:
        self.threshold = threshold
        self.only = only
        self.cutoffs = cutoffs
        self.head_threshold = head_threshold
        self.chances = chances
        self.in_int8 = in_int8
        self.reset()

    def reset(self) -> None:
        self.read: Tensor | float = 0.0  # bytes
        self._offered = 0
        self._skipped: dict[int, tuple[Tensor | int, int]] = {}  # by block: rows skipped, and rows seen
        # `Simulation.run` leaves its results in these three.
        self.rate = 0.0
        self.bypassed: dict[int, float] = {}  # by block, the share of the tokens
        self.hidden: list[Tensor] = []  # for each window; in the end, the final states

    def observe(self, projection: str, scores: Tensor, keep: Tensor, row_bytes: int) -> None:
        """Lets a subclass gather statistics."""

    def see_inputs(self, projection: str, x: Tensor, saliency: Tensor, row_bytes: int) -> None:
        """Lets a subclass see a projection's centred inputs, before they are spread over the planes."""

    def activation_rate(self) -> Tensor:
        """Returns the share of the codes that the gated rows read since `reset`, with the surrogate's gradient."""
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

    def threshold_in(self, projection: str) -> float | Tensor:
        return self.threshold if self.only is None or projection in self.only else 0.0

    def passes_whole(self, projection: str, running: Tensor | None = None) -> bool:
        """Whether a projection reads every plane, with no gradient for the gate."""
        threshold = self.threshold_in(projection)
        return running is None and not isinstance(threshold, Tensor) and threshold == 0

    def count_whole(self, size: int) -> None:
        """Counts so many bytes of codes as read, in place of `apply`."""
        self.read = self.read + torch.tensor(size, dtype=torch.float64)
        self._offered += size

    def apply(
        self,
        projection: str,
        x: Tensor,
        saliency: Tensor,
        row_bytes: int,
        first: int,
        running: Tensor | None,
        shares: bool = True,
    ) -> Tensor:
        """Gates [batch, rows, rows of codes] from row `first` on. A row that is not `running` keeps nothing.

        Without `shares`, each row always has its own choice.
        """
        threshold = self.threshold_in(projection)
        scores = (
            shared_sizes(x[:, first:], self.chances) if self.chances and shares else x[:, first:].abs()
        ) * saliency
        keep = scores >= threshold if running is None else running & (scores >= threshold)
        self.observe(projection, scores, keep, row_bytes)
        mask = keep
        read = self.count(keep)
        if scores.requires_grad or (isinstance(threshold, Tensor) and threshold.requires_grad):
            soft = _surrogate(scores, threshold if isinstance(threshold, Tensor) else scores.new_full((), threshold))
            slope = soft - soft.detach()  # zero, but for its gradient
            if running is not None:
                slope = slope * running
            mask = keep + slope
            read = read + self.count(slope)
        self.read = self.read + read * row_bytes
        self._offered = self._offered + keep.numel() * row_bytes
        return x * functional.pad(mask, (0, 0, first, 0), value=1)


def shared_sizes(x: Tensor, chances: Sequence[float]) -> Tensor:
    """Replaces each input by its root mean square over a run of rows, each of which counts by its chance."""
    rows = x.shape[1]
    runs = functional.pad(x.square(), (0, 0, 0, -rows % len(chances))).unflatten(1, (-1, len(chances)))
    sizes: Tensor = (x.new_tensor(chances) / sum(chances) @ runs).sqrt()
    return sizes.repeat_interleave(len(chances), dim=1)[:, :rows]


def _surrogate(scores: Tensor, threshold: Tensor) -> Tensor:
    """Returns the soft gate. A threshold of 0 keeps everything."""
    soft = torch.sigmoid((scores.clamp_min(_TINY).log() - threshold.clamp_min(_TINY).log()) / _SOFTNESS)
    return torch.where(threshold > 0, soft, 1)
