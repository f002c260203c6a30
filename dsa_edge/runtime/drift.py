"""Noticing that the text has moved away from what the gate was calibrated on."""

import logging
from collections import deque
from typing import NamedTuple

import numpy as np
from pydantic import Field

from dsa_edge.bundle.store import Bundle
from dsa_edge.description.tensors import Array
from dsa_edge.ops.step import Profile
from dsa_edge.records import Record

_BLOCK = 64  # tokens that are summed up together
_WINDOW_BLOCKS = 8  # the latest of those, which are judged
_CLEAR = 0.9  # of the limits

logger = logging.getLogger(__name__)


class DriftLimits(Record):
    rate_gap: float = Field(default=0.06, gt=0)  # counted less calibrated rate, as a share of what should be skipped
    mean_distance: float = Field(default=0.75, gt=0)  # from the stored mean, in the states' own spread
    patience: int = Field(default=512, ge=0)  # tokens past a limit before it counts, and under both before it clears


class _Sums(NamedTuple):
    counted: float
    calibrated: float
    offset: Array  # the mean state, less the stored one
    squares: float


def head_inputs(bundle: Bundle, states: Array) -> Array:
    """Norms final hidden states. These are the activations that every back end, an engine too, gives out."""
    spread = np.sqrt(np.square(states).mean(axis=1, keepdims=True) + bundle.manifest.architecture.norm_epsilon)
    normed: Array = states / spread * bundle.graph.weights["head.norm"]
    return normed


class Drift:
    """Watches the decode steps that ran with one calibration: the bundle's own, or a profile."""

    def __init__(self, bundle: Bundle, profile: Profile | None, limits: DriftLimits) -> None:
        self.limits = limits
        self._bundle = bundle
        self._name = f"the profile {profile.name}" if profile else "the bundle"
        self._mean = profile.state_mean if profile else bundle.graph.weights["head.mean"]
        self._states = np.empty((_BLOCK, len(self._mean)), np.float32)
        self._rates = list[tuple[float, float]]()
        self._window = deque[_Sums](maxlen=_WINDOW_BLOCKS)
        self._contrary = 0  # the latest tokens that speak against `drifting`
        self.drifting = False
        self.figures: dict[str, float] = {}  # once there is a whole window

    def observe(self, state: Array, counted: float, calibrated: float) -> None:
        self._states[len(self._rates)] = state
        self._rates.append((counted, calibrated))
        if len(self._rates) < _BLOCK:
            return
        offsets = head_inputs(self._bundle, self._states) - self._mean
        counted, calibrated = np.mean(self._rates, axis=0)
        self._window.append(_Sums(counted, calibrated, offsets.mean(axis=0), float(np.square(offsets).sum()) / _BLOCK))
        self._rates.clear()
        if len(self._window) == _WINDOW_BLOCKS:
            self._judge(*(np.mean(column, axis=0) for column in zip(*self._window, strict=True)))

    def _judge(self, counted: float, calibrated: float, offset: Array, squares: float) -> None:
        gap = (counted - calibrated) / max(1 - calibrated, 0.05)
        moved = float(np.square(offset).sum())
        distance = (moved / max(squares - moved, 1e-6 * squares, 1e-30)) ** 0.5
        self.figures = {
            "counted_rate": counted,
            "calibrated_rate": calibrated,
            "rate_gap": gap,
            "mean_distance": distance,
        }
        worst = max(abs(gap) / self.limits.rate_gap, distance / self.limits.mean_distance)
        contrary = worst < _CLEAR if self.drifting else worst > 1
        self._contrary = self._contrary + _BLOCK if contrary else 0
        if self._contrary <= self.limits.patience:
            return
        self.drifting = not self.drifting
        self._contrary = 0
        if self.drifting:
            logger.warning(
                "The text has drifted from what %s was calibrated on: the rate is %.3f for %.3f, and the mean is %.2f "
                "away. `dsa-edge profile add` calibrates on your own text.",
                *(self._name, counted, calibrated, distance),
            )
        else:
            logger.info("The drift from %s has cleared.", self._name)
