"""The board model: what a token costs a board in time and in watts, and where that settles under a cap.

benchmarks/fit_board_model.py fits the constants to other runtimes on Orin boards. Nothing was measured of how the
activation rate or prefill changes either cost, so those parts are assumed.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dsa_edge.power.hardware.boards import Board, PowerCoefficients, StockMode

SENSOR_LAG_S = 0.28  # the time constant of a 10 to 90% rise in 0.62 s, as measured on an Orin Nano

ORIN_MEMORY_MHZ = 3199  # the top step
DENSE_GB = 1.08  # what a token reads with the smollm2-1.7b shape
UNGATED_SHARE = 0.32  # of those bytes, what no rate skips
PREFILL_POWER = 1.3  # against decode, of the watts above idle
PREFILL_SPEED = 20  # prompt tokens in the time of one dense decode step

HOST_S = 0.0004  # for each token. Most of it is the time that a thread needs to wake from its wait for the GPU
# Below a knee, the GPU's clock limits even a kernel that only reads. It is what the matrix-vector points of
# benchmarks/board_points.csv give for each bit of the memory's bus.
BYTES_PER_GPU_CYCLE = 0.732


class ChipCoefficients(NamedTuple):
    """What all Orin boards share."""

    memory_efficiency: float = 0.889
    busy_watts: float = 1.07
    sm_watts: float = 1.317  # at 1 GHz
    clock_exponent: float = 1.47
    joules_per_gb: float = 0.0904


class RuntimeCoefficients(NamedTuple):
    """How a runtime uses a board. The defaults are llama.cpp's."""

    cycles_per_byte: float = 0.1557  # of one SM
    overhead_ms: float = 2.6
    knee: float = 1.88  # the higher, the better computing and reading overlap


def overlapped(computing_s: float, reading_s: float, knee: float) -> float:
    """Return the time of computing and reading together, which lies between the longer one and their sum."""
    return float((computing_s**knee + reading_s**knee) ** (1 / knee))


@dataclass(frozen=True)
class BoardModel:
    draw: PowerCoefficients
    sms: int
    memory_mhz: float
    gb: float = DENSE_GB
    program: RuntimeCoefficients = field(default_factory=RuntimeCoefficients)
    silicon: ChipCoefficients = field(default_factory=ChipCoefficients)

    @classmethod
    def of(cls, board: Board | None, gb: float = DENSE_GB, mode: StockMode | None = None) -> "BoardModel":
        """Model a board in a mode. For one that nobody measured it is a first guess, which a controller corrects."""
        if board is None:
            return cls(PowerCoefficients(idle_watts=8, gain=1, bus_bits=256), 16, ORIN_MEMORY_MHZ, gb)
        memory_mhz = max(board.fastest_clocks.memory_steps_mhz or [4266])
        bus_bits = 32 * round(4e3 * board.fastest_clocks.bandwidth_gb_s / memory_mhz / 32)
        draw = board.draw or PowerCoefficients(idle_watts=0.65 * board.sms, gain=1, bus_bits=bus_bits)
        if mode is None:
            return cls(draw, board.sms, memory_mhz, gb)
        draw = draw.model_copy(update={"idle_watts": mode.idle_watts or draw.idle_watts})
        return cls(draw, mode.sms or board.sms, mode.memory_mhz or memory_mhz, gb)

    def token_s(self, mhz: float, rate: float = 1) -> float:
        reading = self._gb_at(rate) / self._memory_gb_per_s
        return self.program.overhead_ms / 1e3 + overlapped(self._computing_s(mhz, rate), reading, self.program.knee)

    def prefill_pace(self, mhz: float, tokens: int) -> float:
        """Return the tokens/s at which a prompt of this length is read."""
        return PREFILL_SPEED / self.token_s(mhz)

    def watts(self, mhz: float, rate: float = 1) -> float:
        """Return the whole board's power while it decodes."""
        return self.draw.idle_watts + self.decode_watts(mhz, rate)

    def decode_watts(self, mhz: float, rate: float = 1) -> float:
        """Return the power that decoding adds to idle."""
        silicon = self.silicon
        computing = silicon.sm_watts * self.sms * float((mhz / 1e3) ** silicon.clock_exponent)
        joules = computing * self._computing_s(mhz, rate) + silicon.joules_per_gb * self._gb_at(rate)
        memory = self.draw.top_memory_watts if self.memory_mhz >= ORIN_MEMORY_MHZ else 0
        return self.draw.gain * (silicon.busy_watts + joules / self.token_s(mhz, rate)) + memory

    @property
    def _memory_gb_per_s(self) -> float:
        return self.silicon.memory_efficiency * self.memory_mhz * self.draw.bus_bits / 4e3  # two transfers a cycle

    def _gb_at(self, rate: float) -> float:
        return self.gb * (UNGATED_SHARE + (1 - UNGATED_SHARE) * rate)

    def _computing_s(self, mhz: float, rate: float) -> float:
        return 1e3 * self._gb_at(rate) * self.program.cycles_per_byte / (self.sms * mhz)


class ModelCost(NamedTuple):
    """What one model asks of a GPU for a token, at one context and one attention budget."""

    rates: tuple[float, ...]  # rising. The next two fields have a value for each
    gb: tuple[float, ...]
    megacycles: tuple[float, ...]  # that the SMs divide among themselves
    serial_megacycles: float  # in which kernels start and end, however many SMs there are
    prefill_megacycles: float  # for each token of a prompt, divided among the SMs
    stall_gb: float = 0.0  # the memory's lost time at the rate 1, as the bytes that it could have given
    check_rates: tuple[float, ...] = ()  # for each rate, that of the rows that verify a draft. Empty is dense
    round_of_memory: float = 1.0  # this and the next are the cost of a dense step with its draft, in lone dense rows
    round_of_cycles: float = 1.0

    def gb_at(self, rate: float) -> float:
        return float(np.interp(rate, self.rates, self.gb))

    def drafted(self, tokens_per_step: float) -> "ModelCost":
        """Return the cost of one token of a speculative step, which reads at its rate's entry of `check_rates`."""

        def of_round(lone: tuple[float, ...], dense_round: float) -> tuple[float, ...]:
            verified = np.interp(self.check_rates or [1.0] * len(lone), self.rates, lone)
            return tuple(float(cost + (dense_round - 1) * lone[-1]) / tokens_per_step for cost in verified)

        return self._replace(
            gb=of_round(self.gb, self.round_of_memory),
            megacycles=of_round(self.megacycles, self.round_of_cycles),
            serial_megacycles=self.round_of_cycles / tokens_per_step * self.serial_megacycles,
            stall_gb=self.round_of_memory / tokens_per_step * self.stall_gb,
        )

    def drafted_if_cheaper(self, rate: float, tokens_per_step: float) -> "ModelCost":
        """Return a token's cost with drafts, or a lone row's where that reads no more, as the runtime chooses."""
        drafted = self.drafted(tokens_per_step)
        return drafted if drafted.gb_at(rate) < self.gb_at(rate) else self

    def rate_reading(self, gb: float) -> float:
        """Find the rate at which a lone row would read `gb`, by a straight line through the ladder's ends."""
        per_rate = (self.gb[-1] - self.gb[0]) / (1 - self.rates[0])
        return min(max(1 - (self.gb[-1] - gb) / per_rate, 0.0), 1.0)

    def computing_s(self, rate: float, sms: int, mhz: float) -> float:
        return float(np.interp(rate, self.rates, self.megacycles)) / (sms * mhz)

    def gpu_s(self, rate: float, sms: int, mhz: float, ceiling_gb_per_s: float) -> float:
        """Return a token's GPU time. Computing and reading are assumed to overlap as llama.cpp's do on a board."""
        reading = (self.gb_at(rate) + rate * self.stall_gb) / ceiling_gb_per_s
        streaming = overlapped(self.computing_s(rate, sms, mhz), reading, RuntimeCoefficients().knee)
        return self.serial_megacycles / mhz + streaming

    def prefill_s(self, tokens: int, sms: int, mhz: float) -> float:
        return tokens * self.prefill_megacycles / (sms * mhz)


@dataclass(frozen=True)
class KernelModel(BoardModel):
    """The board model with dsa-edge's own kernels. benchmarks/fit_kernel_model.py fits the constants.

    The kernels were timed on an H100 only. An SM of a board is assumed to need as many cycles as one of that card.
    """

    cost: ModelCost = field(kw_only=True)

    @classmethod
    def on(cls, board: BoardModel, cost: ModelCost) -> "KernelModel":
        return cls(board.draw, board.sms, board.memory_mhz, cost.gb_at(1), silicon=board.silicon, cost=cost)

    def read_ceiling(self, mhz: float) -> float:
        """Return the GB/s of a kernel that only reads."""
        return min(self._memory_gb_per_s, BYTES_PER_GPU_CYCLE * self.draw.bus_bits * mhz / 1e3)

    def token_s(self, mhz: float, rate: float = 1) -> float:
        return HOST_S + self.cost.gpu_s(rate, self.sms, mhz, self.read_ceiling(mhz))

    def prefill_pace(self, mhz: float, tokens: int) -> float:
        # However short a prompt is, every weight is read once.
        return tokens / (self.token_s(mhz) + self.cost.prefill_s(tokens, self.sms, mhz))

    def _gb_at(self, rate: float) -> float:
        return self.cost.gb_at(rate)

    def _computing_s(self, mhz: float, rate: float) -> float:
        # Every SM draws power while a kernel starts, since each gates all the inputs for itself.
        return self.cost.computing_s(rate, self.sms, mhz) + self.cost.serial_megacycles / mhz


class SteadyState(NamedTuple):
    """Means over time, since a cap alternates between the two steps of the clock that lie around it."""

    mhz: float
    tokens_per_s: float
    watts: float

    @property
    def joules_per_token(self) -> float:
        return self.watts / self.tokens_per_s


def steady_decode(model: BoardModel, steps: Sequence[float], rate: float, cap: float | None = None) -> SteadyState:
    return _settle(steps, cap, lambda mhz: (1 / model.token_s(mhz, rate), model.watts(mhz, rate)))


def steady_prefill(model: BoardModel, steps: Sequence[float], tokens: int, cap: float | None = None) -> SteadyState:
    idle = model.draw.idle_watts
    return _settle(
        steps, cap, lambda mhz: (model.prefill_pace(mhz, tokens), idle + PREFILL_POWER * model.decode_watts(mhz))
    )


def fastest_memory_step(
    model: BoardModel,
    steps: Sequence[float],
    memory_steps: Sequence[float],
    rate: float,
    cap: float,
    other_rates: Iterable[float] = (),
) -> float:
    """Choose the step of the memory's clock that holds the cap, or comes nearest, and decodes fastest at `rate`.

    A slower memory leaves more of the cap to the GPU. Going down from the top, it stops before the first step at which
    a token costs more joules, at `rate` or any of `other_rates`.
    """
    rates = (rate, *other_rates)

    def settled(memory_mhz: float, rate: float) -> SteadyState:
        return steady_decode(replace(model, memory_mhz=memory_mhz), steps, rate, cap)

    def merit(memory_mhz: float) -> tuple[float, float, float]:
        state = settled(memory_mhz, rate)
        return -max(state.watts, cap), state.tokens_per_s, memory_mhz

    falling = sorted(memory_steps, reverse=True)
    candidates = falling[:1]
    for higher, lower in pairwise(falling):
        if any(settled(lower, each).joules_per_token > settled(higher, each).joules_per_token for each in rates):
            break
        candidates.append(lower)
    return max(candidates, key=merit)


def _settle(steps: Sequence[float], cap: float | None, at: Callable[[float], tuple[float, float]]) -> SteadyState:
    """Find where a cap settles between the lowest clock and the top one. `at` gives a clock's speed and watts."""
    states = [SteadyState(mhz, *at(mhz)) for mhz in steps]
    if cap is None or all(state.watts <= cap for state in states):
        return states[-1]
    over = next(index for index, state in enumerate(states) if state.watts > cap)
    if over == 0:
        return states[0]
    low, high = states[over - 1 : over + 1]
    mhz = np.interp(cap, [low.watts, high.watts], [low.mhz, high.mhz])
    speed = np.interp(cap, [low.watts, high.watts], [low.tokens_per_s, high.tokens_per_s])
    return SteadyState(float(mhz), float(speed), cap)
