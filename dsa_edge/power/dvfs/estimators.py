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
_GUESS = np.array([1.0, 1.0, 0.0, 1.0, 0.0, math.log(SENSOR_LAG_S)])
_DOUBT = np.array([0.3, 0.2, 0.3, 0.5, 0.0, 0.4]) ** 2
_DRIFT = np.array([0.003, 0.003, 0.001, 0.002, 0.0, 0.005]) ** 2  # in a second
_LAG_BOUNDS = math.log(0.01), math.log(2)
_NOISE = 0.005  # of a reading
_LAG_ERROR = 0.15  # of the way that the sensor has still to go
_SURPRISE = 4.0  # standard deviations, past which the board has changed: another program started, say

_MOVED = 0.03  # of the power: a change that a working sensor shows
_STUCK_S, _STUCK_BUSY_S, _DEAD_S = 2.0, 30.0, 1.0

_SAMPLE_S = 0.35  # of token time, in one measurement
_FORGET_S = 600.0
_SMOOTHING = 0.5

_PERIOD_S, _URGENT_S, _UP_S = 3.0, 1.0, 9.0  # heat moves slowly
_HYSTERESIS_C = 3.0
_CLIMB_C = 0.3  # since the last look, which brings the next one forward
_ZONES_DEAD_S, _ZONES_STUCK_S = 3.0, 120.0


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


class OperatingPoint(NamedTuple):
    mhz: float
    rate: float


@dataclass(frozen=True)
class SpeedEstimate:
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
        """`setting` held while the reading's tokens were made."""
        if not reading.tokens:
            return self
        if setting != self.running:  # the first of these may have begun under the setting before
            return replace(self, running=setting, tokens=0, seconds=0)
        tokens, seconds = self.tokens + reading.tokens, self.seconds + reading.token_s
        if seconds < _SAMPLE_S:
            return replace(self, tokens=tokens, seconds=seconds)
        ratio, correction = seconds / tokens / model.token_s(*setting), self._correction(setting)
        scale = self.scale or ratio
        if setting == self.measured:
            scale += _SMOOTHING * (ratio / correction - scale)
        else:
            correction = ratio / scale
        fresh = {key: value for key, value in self.corrections.items() if reading.time - value[1] < _FORGET_S}
        corrections = {**fresh, setting: (correction, reading.time)}
        return SpeedEstimate(scale, min(self.best_scale, scale), corrections, setting, setting)

    def _correction(self, setting: OperatingPoint) -> float:
        """That of the nearest setting tried."""

        def distance(other: OperatingPoint) -> float:
            return abs(math.log(other.mhz / setting.mhz)) + abs(other.rate - setting.rate)

        return self.corrections[min(self.corrections, key=distance)][0] if self.corrections else 1.0


@dataclass(frozen=True)
class ThermalBackoff:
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
        """`step` is the one that the GPU works at, or None while it rests."""
        if headroom_c is None:
            return replace(self, silent_s=self.silent_s + seconds)
        frozen_s = (self.frozen_s + seconds * (step is not None)) * (headroom_c == self.headroom_c)
        cool_s = (self.cool_s + seconds) * (headroom_c > margin_c + _HYSTERESIS_C)
        ceiling, waited_s, looked_c = self.ceiling, self.waited_s + seconds, self.looked_c
        urgent = headroom_c < margin_c / 2 or (looked_c is not None and looked_c - headroom_c > _CLIMB_C)
        if waited_s >= (_URGENT_S if urgent else _PERIOD_S):
            if headroom_c < margin_c and (looked_c is None or headroom_c <= looked_c):  # hot, and not cooling
                ceiling = max(0, min(top if step is None else step, top if ceiling is None else ceiling) - 1)
            waited_s, looked_c = 0, headroom_c
        if ceiling is not None and cool_s >= _UP_S:
            ceiling, cool_s = ceiling + 1 if ceiling + 1 < top else None, 0
        return ThermalBackoff(ceiling, waited_s, looked_c, cool_s, headroom_c, 0, frozen_s)


class Energy(NamedTuple):
    time: float
    watts: float | None = None
    joules: float = 0.0
    gaps: int = 0  # stretches that the sensor missed

    def after(self, time: float, watts: float | None) -> "Energy":
        """A lagging sensor still owes its lag times its rise, which is much of a short answer."""
        if watts is None or self.watts is None:
            return Energy(time, watts, self.joules, self.gaps + 1)
        added = (time - self.time) * (watts + self.watts) / 2 + SENSOR_LAG_S * (watts - self.watts)
        return Energy(time, watts, self.joules + added, self.gaps)

    def since(self, earlier: "Energy") -> float | None:
        return max(0, self.joules - earlier.joules) if self.gaps == earlier.gaps else None
