"""Learning what each clock draws, from a sensor that lags.

A Kalman filter scales the board model: watts = features(clock, phase) . weights. The features go
through the sensor's own lag before they are compared with it, so a burst that is over before the
sensor has settled still teaches its true height. The controller then acts on predictions alone.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from dsa_edge.power.estimation.model import PREFILL_POWER, SENSOR_LAG_S, BoardModel
from dsa_edge.power.estimation.signals import Phase

Vector = NDArray[np.float64]

# Four weights scale idle power, power above idle, its tilt with the clock, and what prefill adds.
# The fifth is what other programs add between requests, as a share of idle power. It keeps their watts out
# of the first four. The last is the logarithm of the sensor's lag, which was measured on one board only.
_OTHERS = 4
_GUESS = np.array([1.0, 1.0, 0.0, 1.0, 0.0, math.log(SENSOR_LAG_S)])
_DOUBT = np.array([0.3, 0.2, 0.3, 0.5, 0.0, 0.4]) ** 2
_DRIFT = np.array([0.003, 0.003, 0.001, 0.002, 0.0, 0.005]) ** 2  # in a second
_LAG_BOUNDS = math.log(0.01), math.log(2)
_NOISE = 0.005  # of a reading
_LAG_ERROR = 0.15  # of the way that the sensor has still to go
_SURPRISE = 4.0  # standard deviations, past which the board has changed: another program started, say

_MOVED = 0.03  # of the power: a change that a working sensor shows
_STUCK_S, _STUCK_BUSY_S, _DEAD_S = 2.0, 30.0, 1.0


@lru_cache(maxsize=1024)
def features(model: BoardModel, mhz: float, phase: Phase) -> Vector:
    work = 0 if phase == "idle" else model.decode_watts(mhz)
    extra = (PREFILL_POWER - 1) * work * (phase == "prefill")
    others = model.draw.idle_watts if phase == "idle" else 0
    return np.array([model.draw.idle_watts, work, work * (mhz / 1e3 - 0.7), extra, others, 0])


@dataclass(frozen=True, eq=False)
class PowerEstimate:
    weights: Vector
    covariance: Vector
    sensed: Vector  # the features, as the sensor has caught up with them
    twice_sensed: Vector  # and through the lag again, which tells how the lag bears on a reading
    last_watts: float | None = None
    last_expected: float = 0.0  # by the first guess, when the reading last changed
    silent_s: float = 0.0
    frozen_s: float = 0.0  # that the reading has not changed, under load or when it should have
    should_have_moved_s: float = 0.0

    @classmethod
    def first(cls, idle: Vector) -> "PowerEstimate":
        return cls(_GUESS, np.diag(_DOUBT), idle, idle)

    @property
    def fault(self) -> str | None:
        if self.silent_s > _DEAD_S:
            return "the power sensor does not answer"
        stuck = self.should_have_moved_s > _STUCK_S or self.frozen_s > _STUCK_BUSY_S
        return "the power sensor is stuck" if stuck else None

    def watts(self, these: Vector) -> float:
        return float(these @ self.weights)

    def at_most(self, these: Vector) -> float:
        """With one standard deviation added, so the first request is run with care."""
        return self.watts(these) + math.sqrt(these @ self.covariance @ these)

    def after(self, seconds: float, running: Vector, watts: float | None) -> "PowerEstimate":
        """`running` held for `seconds`, and then the sensor said `watts`."""
        lags = seconds / math.exp(self.weights[-1])
        sensed = running + (self.sensed - running) * math.exp(-lags)
        twice = running + (self.twice_sensed - running + (self.sensed - running) * lags) * math.exp(-lags)
        aged = replace(self, sensed=sensed, twice_sensed=twice, silent_s=(self.silent_s + seconds) * (watts is None))
        if watts is None:
            return aged
        expected, busy = float(sensed @ _GUESS), bool(running[1])
        if watts != self.last_watts:
            aged = replace(aged, last_watts=watts, last_expected=expected, frozen_s=0, should_have_moved_s=0)
        elif self.fault or abs(expected - self.last_expected) > _MOVED * expected:
            return replace(aged, should_have_moved_s=self.should_have_moved_s + seconds)  # and learns nothing from it
        else:
            aged = replace(aged, frozen_s=self.frozen_s + seconds * busy)
        return aged._corrected(seconds, running, watts)

    def _corrected(self, seconds: float, running: Vector, watts: float) -> "PowerEstimate":
        slopes = np.append(self.sensed[:-1], self.watts(self.twice_sensed - self.sensed))
        covariance = self.covariance + np.diag(np.clip(_DOUBT - np.diag(self.covariance), 0, _DRIFT * seconds))
        noise = (_NOISE * watts) ** 2 + (_LAG_ERROR * self.watts(running - self.sensed)) ** 2
        error = watts - self.watts(self.sensed)
        if error**2 > _SURPRISE**2 * (slopes @ covariance @ slopes + noise):
            if running[_OTHERS]:
                covariance[_OTHERS, _OTHERS] += (error / running[_OTHERS]) ** 2
            else:
                covariance = covariance + np.diag(_DOUBT) * min(1, (error / watts) ** 2 / _DOUBT[1])
        spread = covariance @ slopes
        gain = spread / (slopes @ spread + noise)
        weights = self.weights + gain * error
        weights[-1] = np.clip(weights[-1], *_LAG_BOUNDS)
        return replace(self, weights=weights, covariance=covariance - np.outer(gain, spread))
