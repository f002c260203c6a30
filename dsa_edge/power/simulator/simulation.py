"""The controller against a modelled board: its power, its lagging sensor, its heat and its tokens."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsa_edge.power.dvfs.control import step
from dsa_edge.power.dvfs.plan import ControlPlan
from dsa_edge.power.dvfs.state import TICK_S, ControllerState
from dsa_edge.power.estimation.kernels import KernelModel
from dsa_edge.power.estimation.model import PREFILL_POWER, SENSOR_LAG_S, BoardModel
from dsa_edge.power.estimation.signals import WINDOW_S, Decision, Phase, Reading, Work
from dsa_edge.power.hardware.sensors import DEFAULT_TRIP_C

SETTLE_S, FIRST_BURSTS = 3.0, 3  # that the figures of a cap leave out
_RESOLUTION_W, _NOISE = 0.04, 0.004
_HEAT_S, _RISE_C = 40.0, 45.0  # assumed: the heat sink's time constant, and how much decode at the top clock warms it


class SimulatedRequest(NamedTuple):
    wait_s: float
    prompt_tokens: int
    decode_s: float


def _bursts(draw: random.Random) -> Iterator[SimulatedRequest]:
    return (SimulatedRequest(draw.uniform(1, 4), draw.randint(30, 150), draw.uniform(0.9, 1.7)) for _ in count())


WORKLOADS: dict[str, Callable[[random.Random], Iterator[SimulatedRequest]]] = {
    "steady": lambda _: iter([SimulatedRequest(0, 32, math.inf)]),
    "back-to-back": lambda draw: (request._replace(wait_s=0) for request in _bursts(draw)),
    "bursts": _bursts,
    "long-prompts": lambda draw: (
        request._replace(prompt_tokens=draw.randint(1000, 4000)) for request in _bursts(draw)
    ),
}


@dataclass(frozen=True)
class Plant:
    """The truth, which the controller does not know."""

    model: BoardModel
    top_mhz: float
    workload: str = "steady"
    seconds: float = 60.0
    power_error: float = 0.0  # the share by which the board draws more than the model says
    ambient_c: float = 25.0
    lag_s: float = SENSOR_LAG_S
    seed: int = 0
    rated_watts: float | None = None  # that the heat sink is sized for; by default, decode at the top clock
    tokens_per_step: float = 1.0  # that drafts give. They need a `KernelModel`
    others: Callable[[float, float], float] | None = None  # the watts that other programs add, by time and clock

    def decoding(self, rate: float) -> tuple[BoardModel, float]:
        """What a token costs, and the rate that the governor is told. Drafts are used where they read less."""
        if self.tokens_per_step > 1 and isinstance(self.model, KernelModel):
            lone, drafted = self.model.cost, self.model.cost.drafted(self.tokens_per_step)
            if drafted.gb_at(1) < lone.gb_at(rate):
                return replace(self.model, cost=drafted), lone.rate_reading(drafted.gb_at(1))
        return self.model, rate

    def watts(self, mhz: float, rate: float, phase: Phase) -> float:
        decode = (
            self.decoding(rate)[0].decode_watts(mhz, rate) if phase == "decode" else self.model.decode_watts(mhz, 1)
        )
        above_idle = {"idle": 0, "prefill": PREFILL_POWER * decode, "decode": decode}[phase]
        return (1 + self.power_error) * (self.model.draw.idle_watts + above_idle)


class Slice(NamedTuple):
    """A time for which nothing changed."""

    start: float
    seconds: float
    request: int  # its number, or -1 while idle
    phase: Phase
    mhz: float
    rate: float
    watts: float
    sensed_watts: float  # at its end
    temperature_c: float
    tokens: float
    ceiling_mhz: float | None  # that other programs are held to


@dataclass(frozen=True)
class Trace:
    slices: list[Slice]

    def column(self, name: str) -> NDArray[np.float64]:
        return np.array([getattr(piece, name) for piece in self.slices], np.float64)

    @property
    def joules(self) -> float:
        return float(self.column("watts") @ self.column("seconds"))

    @property
    def tokens_per_s(self) -> float:
        decode_s = sum(piece.seconds for piece in self.slices if piece.phase == "decode")
        return float(self.column("tokens").sum()) / decode_s if decode_s else 0.0

    @property
    def clock_changes(self) -> NDArray[np.float64]:
        """Their times. Outside work the clock's upper limit counts, though the kernel runs an idle GPU lower."""
        return self.column("start")[np.flatnonzero(np.diff(self.column("mhz"))) + 1]

    def window_means(self) -> NDArray[np.float64]:
        """The true watts over every ten seconds after the first three."""
        edges = np.append(0, self.column("start") + self.column("seconds"))
        joules = np.append(0, np.cumsum(self.column("watts") * self.column("seconds")))
        starts = np.arange(SETTLE_S, edges[-1] - WINDOW_S, 0.05)
        before, after = (np.interp(times, edges, joules) for times in (starts, starts + WINDOW_S))
        return np.asarray((after - before) / WINDOW_S)

    def burst_means(self) -> NDArray[np.float64]:
        """The true watts over each whole request after the first few."""
        requests, seconds = self.column("request").astype(int) + 1, self.column("seconds")
        means = np.bincount(requests, self.column("watts") * seconds)[1:] / np.bincount(requests, seconds)[1:]
        return means[FIRST_BURSTS:-1]


Controller = Callable[[Reading], Decision]


def governed(plan: ControlPlan) -> Controller:
    state = ControllerState.first(plan, 0)

    def decide(reading: Reading) -> Decision:
        nonlocal state
        state = step(plan, state, reading)
        return state.decision

    return decide


def fixed(mhz: float) -> Controller:
    return lambda _: Decision(mhz)


def run(world: Plant, controller: Controller, rate: float) -> Trace:
    """It steps from one reading to the next, as the governor's thread does."""
    noise, requests = random.Random(world.seed), WORKLOADS[world.workload](random.Random(world.seed))
    number, request = 0, next(requests)
    work, left = Work(rate=rate), request.wait_s  # in seconds, or for a prefill in tokens
    ohms = _RISE_C / (world.rated_watts or world.watts(world.top_mhz, 1, "decode"))
    now, sensed = 0.0, world.watts(world.top_mhz, rate, "idle")
    temperature, made, slices = world.ambient_c + ohms * sensed, (0.0, 0.0, 0.0), []
    while now < world.seconds:
        while left <= 1e-9:
            if work.phase == "decode":
                number, request = number + 1, next(requests)
                work, left = Work("idle", now, rate), request.wait_s
            elif work.phase == "idle":
                work, left = Work("prefill", now, rate, 0, request.prompt_tokens), request.prompt_tokens
            else:
                work, left = work._replace(phase="decode", since=now, prefill_s=now - work.since), request.decode_s
        shown = round(noise.gauss(sensed, _NOISE * sensed) / _RESOLUTION_W) * _RESOLUTION_W
        decision = controller(Reading(now, work, shown, noise.gauss(DEFAULT_TRIP_C - temperature, 0.05), *made))

        mhz = decision.mhz or decision.ceiling_mhz or world.top_mhz
        used = min(rate, decision.rate or 1)
        pace = world.model.prefill_pace(mhz, work.prompt_tokens) if work.phase == "prefill" else 1
        seconds, watts = min(TICK_S, left / pace), world.watts(mhz, used, work.phase)
        if world.others and work.phase == "idle":  # a request saturates the GPU, so theirs is then within its power
            watts += world.others(now, mhz)
        model, used = world.decoding(used)
        tokens = seconds / model.token_s(mhz, used) if work.phase == "decode" else 0
        sensed += (watts - sensed) * (1 - math.exp(-seconds / world.lag_s))
        temperature += (world.ambient_c + ohms * watts - temperature) * (1 - math.exp(-seconds / _HEAT_S))
        whose = -1 if work.phase == "idle" else number
        slices.append(
            Slice(now, seconds, whose, work.phase, mhz, used, watts, sensed, temperature, tokens, decision.ceiling_mhz)
        )
        now, left, made = now + seconds, left - seconds * pace, (tokens, seconds, used)
    return Trace(slices)
