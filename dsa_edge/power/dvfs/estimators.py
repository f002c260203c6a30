"""The estimators of power, speed, heat and energy that readings feed. They touch no file."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsa_edge.power.model import PREFILL_POWER, SENSOR_LAG_S, BoardModel
from dsa_edge.power.signals import Phase, Reading

Vector = NDArray[np.float64]

# Four weights scale idle power, power above idle, its tilt with the clock, and what prefill adds.
# The fifth is what other programs add between requests, as a share of idle power. It keeps their watts out
# of the first four. The last is the logarithm of the sensor's lag, which was measured on one board only.
_OTHERS = 4
_PRIOR = np.array([1.0, 1.0, 0.0, 1.0, 0.0, math.log(SENSOR_LAG_S)])
_PRIOR_VARIANCE = np.array([0.3, 0.2, 0.3, 0.5, 0.0, 0.4]) ** 2
_DRIFT = np.array([0.003, 0.003, 0.001, 0.002, 0.0, 0.005]) ** 2  # in a second
_LAG_BOUNDS = math.log(0.01), math.log(2)
_NOISE = 0.005  # of a reading
_LAG_ERROR = 0.15  # of the way that the sensor has still to go
_SURPRISE = 4.0  # standard deviations, past which the board has changed: another program started, say

_MOVED = 0.03  # of the power: a change that a working sensor shows
_STUCK_S = 2.0  # without such a change, when one was due
_STUCK_BUSY_S = 30.0  # without any change, under load
_DEAD_S = 1.0

_SAMPLE_S = 0.35  # of token time, in one measurement
_FORGET_S = 600.0
_SMOOTHING = 0.5

_PERIOD_S = 3.0  # between looks at the heat, which moves slowly
_URGENT_S = 1.0
_UP_S = 9.0
_HYSTERESIS_C = 3.0
_CLIMB_C = 0.3  # since the last look, which brings the next one forward
_ZONES_DEAD_S = 3.0
_ZONES_STUCK_S = 120.0


@lru_cache(maxsize=1024)
def features(model: BoardModel, mhz: float, phase: Phase) -> Vector:
    work = 0 if phase == "idle" else model.decode_watts(mhz)
    extra = (PREFILL_POWER - 1) * work if phase == "prefill" else 0
    others = model.draw.idle_watts if phase == "idle" else 0
    return np.array([model.draw.idle_watts, work, work * (mhz / 1e3 - 0.7), extra, others, 0])


@dataclass(frozen=True, eq=False)
class PowerEstimate:
    """A Kalman filter that scales the board model: watts = features(clock, phase) . weights.

    The features go through the sensor's own lag before they are compared with it, so a burst that is over before the
    sensor has settled still teaches its true height. The controller then acts on predictions alone.
    """

    weights: Vector
    covariance: Vector
    sensed: Vector  # the features, as the sensor has caught up with them
    twice_sensed: Vector  # and through the lag again, which tells how the lag bears on a reading
    last_watts: float | None = None
    last_expected: float = 0.0  # by the prior, when the reading last changed
    silent_s: float = 0.0
    frozen_s: float = 0.0  # that the reading has not changed, under load or when it should have
    should_have_moved_s: float = 0.0

    @classmethod
    def first(cls, idle: Vector) -> "PowerEstimate":
        return cls(_PRIOR, np.diag(_PRIOR_VARIANCE), idle, idle)

    @property
    def fault(self) -> str | None:
        if self.silent_s > _DEAD_S:
            return "the power sensor does not answer"
        stuck = self.should_have_moved_s > _STUCK_S or self.frozen_s > _STUCK_BUSY_S
        return "the power sensor is stuck" if stuck else None

    def watts(self, features: Vector) -> float:
        return float(features @ self.weights)

    def at_most(self, features: Vector) -> float:
        """Predict watts with one standard deviation added, so that the first request is run with care."""
        return self.watts(features) + math.sqrt(features @ self.covariance @ features)

    def after(self, seconds: float, running: Vector, watts: float | None) -> "PowerEstimate":
        """Learn that `running` held for `seconds`, and that the sensor then said `watts`."""
        lags = seconds / math.exp(self.weights[-1])
        sensed = running + (self.sensed - running) * math.exp(-lags)
        twice = running + (self.twice_sensed - running + (self.sensed - running) * lags) * math.exp(-lags)
        if watts is None:
            return replace(self, sensed=sensed, twice_sensed=twice, silent_s=self.silent_s + seconds)
        aged = replace(self, sensed=sensed, twice_sensed=twice, silent_s=0)
        expected = float(sensed @ _PRIOR)
        if watts != self.last_watts:
            aged = replace(aged, last_watts=watts, last_expected=expected, frozen_s=0, should_have_moved_s=0)
        elif self.fault or abs(expected - self.last_expected) > _MOVED * expected:
            return replace(aged, should_have_moved_s=self.should_have_moved_s + seconds)  # and learns nothing from it
        elif running[1]:  # under load
            aged = replace(aged, frozen_s=self.frozen_s + seconds)
        return aged._corrected(seconds, running, watts)

    def _corrected(self, seconds: float, running: Vector, watts: float) -> "PowerEstimate":
        slopes = np.append(self.sensed[:-1], self.watts(self.twice_sensed - self.sensed))
        covariance = self.covariance + np.diag(np.clip(_PRIOR_VARIANCE - np.diag(self.covariance), 0, _DRIFT * seconds))
        noise = (_NOISE * watts) ** 2 + (_LAG_ERROR * self.watts(running - self.sensed)) ** 2
        error = watts - self.watts(self.sensed)
        if error**2 > _SURPRISE**2 * (slopes @ covariance @ slopes + noise):
            if running[_OTHERS]:
                covariance[_OTHERS, _OTHERS] += (error / running[_OTHERS]) ** 2
            else:
                covariance += np.diag(_PRIOR_VARIANCE) * min(1, (error / watts) ** 2 / _PRIOR_VARIANCE[1])
        spread = covariance @ slopes
        gain = spread / (slopes @ spread + noise)
        weights = self.weights + gain * error
        weights[-1] = np.clip(weights[-1], *_LAG_BOUNDS)
        return replace(self, weights=weights, covariance=covariance - np.outer(gain, spread))


class OperatingPoint(NamedTuple):
    mhz: float
    rate: float


@dataclass(frozen=True)
class SpeedEstimate:
    """A token's time: the board model's, by one scale and by a correction for each operating point tried.

    A change that comes with a new point goes into its correction. Any other, such as a growing context or a busy
    neighbour, goes into the scale, and so into every prediction.
    """

    scale: float = 0.0  # 0 until there is a measurement
    best_scale: float = math.inf
    corrections: Mapping[OperatingPoint, tuple[float, float]] = field(default_factory=dict)  # each with its time
    measured: OperatingPoint | None = None  # the latest
    running: OperatingPoint | None = None
    tokens: float = 0.0
    seconds: float = 0.0

    def tokens_per_s(self, model: BoardModel, setting: OperatingPoint) -> float:
        return 1 / (self.scale * self._correction(setting) * model.token_s(*setting))

    def after(self, model: BoardModel, setting: OperatingPoint, reading: Reading) -> "SpeedEstimate":
        """Learn that `setting` held while the reading's tokens were made."""
        if not reading.tokens:
            return self
        if setting != self.running:  # the first of these may have begun under the setting before
            return replace(self, running=setting, tokens=0, seconds=0)
        tokens = self.tokens + reading.tokens
        seconds = self.seconds + reading.token_s
        if seconds < _SAMPLE_S:
            return replace(self, tokens=tokens, seconds=seconds)
        ratio = seconds / tokens / model.token_s(*setting)
        correction = self._correction(setting)
        scale = self.scale or ratio
        if setting == self.measured:
            scale += _SMOOTHING * (ratio / correction - scale)
        else:
            correction = ratio / scale
        fresh = {key: value for key, value in self.corrections.items() if reading.time - value[1] < _FORGET_S}
        corrections = {**fresh, setting: (correction, reading.time)}
        return SpeedEstimate(scale, min(self.best_scale, scale), corrections, setting, setting)

    def _correction(self, setting: OperatingPoint) -> float:
        """Return the correction of the nearest setting tried."""

        def distance(other: OperatingPoint) -> float:
            return abs(math.log(other.mhz / setting.mhz)) + abs(other.rate - setting.rate)

        return self.corrections[min(self.corrections, key=distance)][0] if self.corrections else 1.0


@dataclass(frozen=True)
class ThermalBackoff:
    """Lowers a ceiling before the thermal trip, at which the kernel would cut the clock without asking."""

    ceiling: int | None = None  # the highest step allowed, by its index
    waited_s: float = _PERIOD_S  # since the last look
    looked_c: float | None = None  # the headroom then
    cool_s: float = 0.0  # for which there has been room to step up
    headroom_c: float | None = None  # the latest
    silent_s: float = 0.0
    frozen_s: float = 0.0

    @property
    def fault(self) -> str | None:
        if self.silent_s > _ZONES_DEAD_S:
            return "no thermal zone answers"
        return "the thermal zones are stuck" if self.frozen_s > _ZONES_STUCK_S else None

    def after(
        self, seconds: float, headroom_c: float | None, margin_c: float, step: int | None, top: int
    ) -> "ThermalBackoff":
        """Take in a reading. `step` is the one that the GPU works at, or None while it rests."""
        if headroom_c is None:
            return replace(self, silent_s=self.silent_s + seconds)
        busy_s = 0 if step is None else seconds
        frozen_s = self.frozen_s + busy_s if headroom_c == self.headroom_c else 0
        cool_s = self.cool_s + seconds if headroom_c > margin_c + _HYSTERESIS_C else 0
        waited_s = self.waited_s + seconds
        ceiling = self.ceiling
        looked_c = self.looked_c
        climb_c = 0 if looked_c is None else looked_c - headroom_c
        urgent = headroom_c < margin_c / 2 or climb_c > _CLIMB_C
        if waited_s >= (_URGENT_S if urgent else _PERIOD_S):
            if headroom_c < margin_c and climb_c >= 0:  # hot, and not cooling
                ceiling = max(0, min(top if step is None else step, top if ceiling is None else ceiling) - 1)
            waited_s = 0
            looked_c = headroom_c
        if ceiling is not None and cool_s >= _UP_S:
            ceiling = ceiling + 1 if ceiling + 1 < top else None
            cool_s = 0
        return ThermalBackoff(ceiling, waited_s, looked_c, cool_s, headroom_c, 0, frozen_s)


class Energy(NamedTuple):
    """A running count of the board's joules."""

    time: float
    watts: float | None = None
    joules: float = 0.0
    gaps: int = 0  # stretches that the sensor missed

    def after(self, time: float, watts: float | None) -> "Energy":
        """Add a reading. A lagging sensor still owes its lag times its rise, which is much of a short answer."""
        if watts is None or self.watts is None:
            return Energy(time, watts, self.joules, self.gaps + 1)
        added = (time - self.time) * (watts + self.watts) / 2 + SENSOR_LAG_S * (watts - self.watts)
        return Energy(time, watts, self.joules + added, self.gaps)

    def since(self, earlier: "Energy") -> float | None:
        return max(0, self.joules - earlier.joules) if self.gaps == earlier.gaps else None
