"""The clock under a watt cap.

One step of the clock is a tenth of the power or more, so the highest step that fits can leave much
unused. The step above it therefore runs whenever the watts saved in this stretch of work, over the
last ten seconds at most, already pay for it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from dsa_edge.power.dvfs.state import DWELL_S, TICK_S, ControllerState
from dsa_edge.power.estimation.draw import features
from dsa_edge.power.estimation.model import BoardModel
from dsa_edge.power.estimation.signals import WINDOW_S

_AIM = 0.998  # of the cap
_MIXED_AIM = 0.992  # while requests come and go, since prefill is harder to predict
_BURST_S = 2.0
_BURST_AIM = 1.02  # for that long after a rest, which has paid for it
_TOLERATED = 1.035  # the most for any one second of a burst


class CapChoice(NamedTuple):
    mhz: float
    base: float  # the highest step that fits by itself
    above: float
    duty: float  # the share of the time for which `above` is affordable
    watts: float  # predicted at `mhz`
    urgent: bool


def choose(model: BoardModel, steps: Sequence[float], cap: float, state: ControllerState) -> CapChoice:
    def next_second(mhz: float) -> float:
        prefill = min(1, state.prefill_left_s(mhz) / DWELL_S)
        return state.draw.at_most(
            prefill * features(model, mhz, "prefill") + (1 - prefill) * features(model, mhz, "decode")
        )

    fresh = not state.spans or state.time - state.spans[0].start < _BURST_S
    mixed = any(span.phase == "prefill" for span in state.spans[1:])
    aim, current = (_BURST_AIM if fresh else _MIXED_AIM if mixed else _AIM) * cap, state.decision.mhz or steps[0]
    index = min(len(steps) - 1, sum(step < current for step in steps))
    while index > 0 and next_second(steps[index]) > aim:
        index -= 1
    while index < len(steps) - 1 and next_second(steps[index + 1]) <= aim:
        index += 1
    base, above = steps[index], steps[min(index + 1, len(steps) - 1)]
    low, high = next_second(base), next_second(above)
    in_burst = state.work.phase == "prefill" or state.time - state.work.since < _BURST_S
    allowed = high <= _TOLERATED * cap or not in_burst
    duty = max(0, (aim - low) / (high - low)) if high > max(low, aim) else 0

    ahead = (0 if current == above else DWELL_S) + 1.25 * TICK_S  # until the next chance to step down
    if allowed and duty and _saved(model, state, aim, low, WINDOW_S - ahead) >= (high - aim) * ahead:
        return CapChoice(above, base, above, duty, high, current > above)
    too_high = next_second(current) > _TOLERATED * cap and (in_burst or current > above)
    return CapChoice(base, base, above, duty, low, current > base and too_high)


def _saved(model: BoardModel, state: ControllerState, aim: float, low: float, seconds: float) -> float:
    """Joules under the aim. Time under `low` earns no more, or the sum would jump as that time left the window."""
    saved, end = 0.0, state.time
    for span in reversed(state.spans):
        start = max(span.start, state.time - seconds)
        watts = max(low, state.draw.at_most(features(model, span.mhz, span.phase)))
        saved += max(0, end - start) * (aim - watts)
        end = start
    return saved


def shortfall(model: BoardModel, lowest_mhz: float, cap: float, state: ControllerState) -> str | None:
    over = state.draw.watts(features(model, lowest_mhz, state.work.phase)) > cap
    settled = state.time - state.spans[0].start > DWELL_S
    return "the lowest clock allowed draws more than the cap" if over and settled else None
