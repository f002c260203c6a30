"""`power simulate`: the controller against a modelled board's power, lagging sensor, heat and tokens."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsa_edge.errors import DsaEdgeError
from dsa_edge.power.dvfs.control import step
from dsa_edge.power.dvfs.plan import ControlPlan, Rates, choose_memory_step
from dsa_edge.power.dvfs.policy import AUTO, Activation, Cap, Efficient, Policy, load_policy
from dsa_edge.power.dvfs.state import TICK_S, ControllerState
from dsa_edge.power.hardware.boards import Board, StockMode, load_boards
from dsa_edge.power.hardware.sensors import DEFAULT_TRIP_C
from dsa_edge.power.model import DENSE_GB, PREFILL_POWER, SENSOR_LAG_S, BoardModel, KernelModel
from dsa_edge.power.signals import WINDOW_S, Decision, Phase, Reading, Work

# What the figures of a cap leave out.
SETTLE_S = 3.0
FIRST_BURSTS = 3
_RESOLUTION_W = 0.04
_NOISE = 0.004
_HEAT_S = 40.0  # assumed: the heat sink's time constant
_RISE_C = 45.0  # assumed: how much decode at the top clock warms it

# Of the model that runs where none is named. It is in INT4, as were those that the board model was fitted to.
INT4_RATES = Rates(
    [1.0, 0.85, 0.74, 0.62, 0.5], {"dense": 1.0, "conservative": 0.85, "adaptive": 0.74, "aggressive": 0.62}, 0.74
)
CAVEAT = "Simulated, not measured. The effect of the activation rate on speed and power is assumed, as is prefill's."


class SimulatedRequest(NamedTuple):
    wait_s: float
    prompt_tokens: int
    decode_s: float


def _bursts(rng: random.Random) -> Iterator[SimulatedRequest]:
    return (SimulatedRequest(rng.uniform(1, 4), rng.randint(30, 150), rng.uniform(0.9, 1.7)) for _ in count())


WORKLOADS: dict[str, Callable[[random.Random], Iterator[SimulatedRequest]]] = {
    "steady": lambda _: iter([SimulatedRequest(0, 32, math.inf)]),
    "back-to-back": lambda rng: (request._replace(wait_s=0) for request in _bursts(rng)),
    "bursts": _bursts,
    "long-prompts": lambda rng: (request._replace(prompt_tokens=rng.randint(1000, 4000)) for request in _bursts(rng)),
}


@dataclass(frozen=True)
class Plant:
    """The simulated board as it truly is, which the controller does not know."""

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
        """Return a token's model, and the rate that the governor is told. Drafts are used where they read less."""
        if self.tokens_per_step > 1 and isinstance(self.model, KernelModel):
            lone = self.model.cost
            drafted = lone.drafted_if_cheaper(rate, self.tokens_per_step)
            if drafted is not lone:
                return replace(self.model, cost=drafted), lone.rate_reading(drafted.gb_at(rate))
        return self.model, rate

    def watts(self, mhz: float, rate: float, phase: Phase) -> float:
        above_idle = 0.0
        if phase == "prefill":
            above_idle = PREFILL_POWER * self.model.decode_watts(mhz)
        elif phase == "decode":
            above_idle = self.decoding(rate)[0].decode_watts(mhz, rate)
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
        """The times at which the clock changed. Outside work its upper limit counts, though an idle GPU runs lower."""
        return self.column("start")[np.flatnonzero(np.diff(self.column("mhz"))) + 1]

    def window_means(self) -> NDArray[np.float64]:
        """Average the true watts over every ten seconds after the first three."""
        edges = np.append(0, self.column("start") + self.column("seconds"))
        joules = np.append(0, np.cumsum(self.column("watts") * self.column("seconds")))
        starts = np.arange(SETTLE_S, edges[-1] - WINDOW_S, 0.05)
        before, after = (np.interp(times, edges, joules) for times in (starts, starts + WINDOW_S))
        return np.asarray((after - before) / WINDOW_S)

    def burst_means(self) -> NDArray[np.float64]:
        """Average the true watts over each whole request after the first few."""
        requests = self.column("request").astype(int) + 1
        seconds = self.column("seconds")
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
    """Simulate a workload, stepping from one reading to the next as the governor's thread does."""
    noise = random.Random(world.seed)
    requests = enumerate(WORKLOADS[world.workload](random.Random(world.seed)))
    number, request = next(requests)
    work = Work(rate=rate)
    left = request.wait_s  # in seconds, or for a prefill in tokens
    ohms = _RISE_C / (world.rated_watts or world.watts(world.top_mhz, 1, "decode"))
    sensed = world.watts(world.top_mhz, rate, "idle")
    temperature = world.ambient_c + ohms * sensed
    now = tokens = seconds = used = 0.0
    slices = []
    while now < world.seconds:
        while left <= 1e-9:
            if work.phase == "decode":
                number, request = next(requests)
                work = Work("idle", now, rate)
                left = request.wait_s
            elif work.phase == "idle":
                work = Work("prefill", now, rate, 0, request.prompt_tokens)
                left = request.prompt_tokens
            else:
                work = work._replace(phase="decode", since=now, prefill_s=now - work.since)
                left = request.decode_s
        shown = round(noise.gauss(sensed, _NOISE * sensed) / _RESOLUTION_W) * _RESOLUTION_W
        headroom_c = noise.gauss(DEFAULT_TRIP_C - temperature, 0.05)
        decision = controller(Reading(now, work, shown, headroom_c, tokens, seconds, used))

        mhz = decision.mhz or decision.ceiling_mhz or world.top_mhz
        used = min(rate, decision.rate or 1)
        pace = world.model.prefill_pace(mhz, work.prompt_tokens) if work.phase == "prefill" else 1
        seconds = min(TICK_S, left / pace)
        watts = world.watts(mhz, used, work.phase)
        if world.others and work.phase == "idle":  # a request saturates the GPU, so theirs is then within its power
            watts += world.others(now, mhz)
        model, used = world.decoding(used)
        tokens = seconds / model.token_s(mhz, used) if work.phase == "decode" else 0
        sensed += (watts - sensed) * (1 - math.exp(-seconds / world.lag_s))
        temperature += (world.ambient_c + ohms * watts - temperature) * (1 - math.exp(-seconds / _HEAT_S))
        whose = -1 if work.phase == "idle" else number
        slices.append(
            Slice(now, seconds, whose, work.phase, mhz, used, watts, temperature, tokens, decision.ceiling_mhz)
        )
        now += seconds
        left -= seconds * pace
    return Trace(slices)


class Scenario(NamedTuple):
    plan: ControlPlan
    world: Plant
    mode: StockMode | None  # None is the board's fastest


def modelled_boards() -> list[str]:
    """Name the boards whose power was measured, which alone can be simulated."""
    return [name for name, board in load_boards().items() if board.draw and board.fastest_clocks.gpu_steps_mhz]


def default_policy(board: Board) -> Policy:
    """Return a cap that binds on this board."""
    agx = load_policy("agx-orin-25w")
    return agx if agx.rails == board.rails.total else load_policy("cap:watts=15")


def set_up(policy: Policy, board: Board, rates: Rates, gb: float = DENSE_GB, power_error: float = 0) -> Scenario:
    """Put a policy on a modelled board, in the nvpmodel mode that the policy names.

    A dense token truly reads `gb`, or runs on our kernels where `rates` has a model's cost. The board draws
    `power_error` more than its model says. The controller must learn both.
    """
    steps = board.fastest_clocks.gpu_steps_mhz
    if not (board.draw and steps):
        raise DsaEdgeError(f"No model was fitted for {board.name}. Choose one of {', '.join(modelled_boards())}.")
    if policy.rails and set(policy.rails) != set(board.rails.total):
        raise DsaEdgeError(f"The model has only the total of {board.name}, {' + '.join(board.rails.total)}. Use that.")
    plan = ControlPlan(policy, rates, BoardModel.of(board), steps, math.inf)

    def truth(mode: StockMode | None) -> BoardModel:
        model = BoardModel.of(board, gb, mode)
        return KernelModel.on(model, rates.cost) if rates.cost else model

    world = Plant(truth(None), steps[-1], power_error=power_error)
    world = replace(world, rated_watts=world.watts(world.top_mhz, 1, "decode"))  # no setting changes the heat sink
    if mode := _mode_of(plan, board):
        plan = replace(plan, model=BoardModel.of(board, mode=mode), ceiling_mhz=mode.gpu_mhz or math.inf)
        world = replace(world, model=truth(mode), top_mhz=plan.steps[-1])
    mhz = choose_memory_step(plan, board.fastest_clocks.memory_steps_mhz or (), world.model)
    return Scenario(plan.with_memory(mhz), replace(world, model=replace(world.model, memory_mhz=mhz)), mode)


def _mode_of(plan: ControlPlan, board: Board) -> StockMode | None:
    """Find the policy's mode. The rate asked for never changes here, so an activation policy stays in one."""
    policy = plan.policy
    if isinstance(policy, Activation) and not policy.nvpmodel:
        low = _named(policy.low_nvpmodel, board)
        high = _named(policy.high_nvpmodel, board)
        return low if plan.rates.asked < plan.thresholds[0] else high
    return _named(policy.nvpmodel, board)


def _named(name: str | None, board: Board) -> StockMode | None:
    return None if name is None or name == AUTO else board.named_mode(name)


@dataclass(frozen=True)
class Outcome:
    name: str
    tokens_per_s: float
    mean_watts: float
    worst_watts: float | None  # the highest mean of ten seconds, or with rests between requests, of a request
    joules_per_token: float | None
    mean_mhz: float  # while working
    activation_rate: float
    clock_changes_per_s: float
    peak_c: float


def outcome(name: str, trace: Trace, world: Plant) -> Outcome:
    seconds = trace.column("seconds")
    tokens = trace.column("tokens")
    working = np.where(trace.column("request") >= 0, seconds, 0)
    means = trace.window_means() if working.sum() == seconds.sum() else trace.burst_means()
    return Outcome(
        name=name,
        tokens_per_s=trace.tokens_per_s,
        mean_watts=trace.joules / float(seconds.sum()),
        worst_watts=float(means.max()) if len(means) else None,
        joules_per_token=trace.joules / float(tokens.sum()) if tokens.any() else None,
        mean_mhz=float(np.average(trace.column("mhz"), weights=working + 1e-12)),
        activation_rate=float(np.average(trace.column("rate"), weights=tokens + 1e-12)),
        clock_changes_per_s=len(trace.clock_changes) / world.seconds,
        peak_c=float(trace.column("temperature_c").max()),
    )


def compare(plan: ControlPlan, world: Plant, free_memory_mhz: float | None = None) -> list[tuple[Outcome, Trace]]:
    """Run the policy, and then the top clock and the best fixed clock, on the same board and workload.

    If the policy has lowered the memory's clock from `free_memory_mhz`, those two run without that cap, and the policy
    runs once more without it.
    """
    policy = plan.policy
    rate = plan.rates.asked
    traces = {policy.name: run(world, governed(plan), rate)}
    if isinstance(policy, Cap) and len(plan.rates_under(rate)) > 1:
        held = replace(plan, policy=policy.model_copy(update={"rate_floor": 1}))
        traces[f"{policy.name}, rate held"] = run(world, governed(held), rate)
    if free_memory_mhz and free_memory_mhz != world.model.memory_mhz:
        world = replace(world, model=replace(world.model, memory_mhz=free_memory_mhz))
        free = governed(plan.with_memory(free_memory_mhz))
        traces[f"{policy.name}, memory left at {free_memory_mhz:g} MHz"] = run(world, free, rate)
    by_clock = {mhz: run(world, fixed(mhz), rate) for mhz in plan.steps}
    best, why = _best_clock(plan, {mhz: outcome("", trace, world) for mhz, trace in by_clock.items()})
    traces[f"top clock, {plan.steps[-1]:g} MHz"] = by_clock[plan.steps[-1]]
    traces[f"best fixed, {best:g} MHz: {why}"] = by_clock[best]
    return [(outcome(name, trace, world), trace) for name, trace in traces.items()]


def _best_clock(plan: ControlPlan, outcomes: dict[float, Outcome]) -> tuple[float, str]:
    """Choose the best fixed clock with hindsight, by the policy's own aim."""
    policy = plan.policy
    top = plan.steps[-1]
    if isinstance(policy, Cap):
        holding = [mhz for mhz, found in outcomes.items() if (found.worst_watts or found.mean_watts) <= policy.watts]
        return (max(holding), "the highest under the cap") if holding else (plan.steps[0], "none holds the cap")
    if isinstance(policy, Efficient):
        target = policy.target_tokens_per_s or (policy.target_share or 1) * outcomes[top].tokens_per_s
        holding = [mhz for mhz, found in outcomes.items() if found.tokens_per_s >= target * (1 - 1e-9)]
        return (min(holding), "the lowest on target") if holding else (top, "none holds the target")
    return min(outcomes, key=lambda mhz: outcomes[mhz].joules_per_token or 0), "the fewest joules a token"
