"""Where the board model settles under a watt cap, and the memory clock at which that is fastest."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dsa_edge.power.estimation.model import PREFILL_POWER, BoardModel


class SteadyState(NamedTuple):
    """Means over time, since a cap alternates between the two steps of the clock that lie around it."""

    mhz: float
    tokens_per_s: float
    watts: float

    @property
    def joules_per_token(self) -> float:
        return self.watts / self.tokens_per_s


def decoding(model: BoardModel, steps: Sequence[float], rate: float, cap: float | None = None) -> SteadyState:
    return _settle(steps, cap, lambda mhz: (1 / model.token_s(mhz, rate), model.watts(mhz, rate)))


def prefilling(model: BoardModel, steps: Sequence[float], tokens: int, cap: float | None = None) -> SteadyState:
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
    """The step of the memory's clock that holds the cap, or comes nearest, and decodes fastest at `rate`.

    A slower memory leaves more of the cap to the GPU. Going down from the top, it stops before the first step at which
    a token costs more joules, at `rate` or any of `other_rates`.
    """
    rates = (rate, *other_rates)

    def settled(memory_mhz: float, rate: float) -> SteadyState:
        return decoding(replace(model, memory_mhz=memory_mhz), steps, rate, cap)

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
    """`at` gives a clock's speed and watts. Without a cap it is the top clock, and under too low a cap the lowest."""
    states = [SteadyState(mhz, *at(mhz)) for mhz in steps]
    over = next((index for index, state in enumerate(states) if cap is not None and state.watts > cap), None)
    if cap is None or over is None:
        return states[-1]
    if over == 0:
        return states[0]
    low, high = states[over - 1 : over + 1]
    mhz, speed = (float(np.interp(cap, [low.watts, high.watts], pair)) for pair in zip(low[:2], high[:2], strict=True))
    return SteadyState(mhz, speed, cap)
