"""A policy as it applies to one board and one bundle, and the reasons why it could not act there."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from dsa_edge.errors import DsaEdgeError
from dsa_edge.power.devfreq import snap_down
from dsa_edge.power.model import BoardModel
from dsa_edge.power.policy import Activation, Cap, Efficient, Policy, Targeted


@dataclass(frozen=True)
class Rates:
    """All that the governor knows of a bundle."""

    rungs: Sequence[float]
    modes: Mapping[str, float]
    asked: float  # by default; a request may ask for another


@dataclass(frozen=True)
class Plan:
    policy: Policy
    rates: Rates
    model: BoardModel
    board_steps: Sequence[float]
    ceiling_mhz: float  # the cap of the mode, or of the highest that the policy may switch to

    @cached_property
    def steps(self) -> tuple[float, ...]:
        """The clocks that the controller may choose, rising."""
        top = snap_down(self.ceiling_mhz, self.board_steps)
        return tuple(s for s in self.board_steps if min(self.policy.floor_mhz or 0, top) <= s <= top)

    @cached_property
    def thresholds(self) -> tuple[float, float]:
        """The low and the high activation rate."""
        assert isinstance(self.policy, Activation)
        modes, low, high = self.rates.modes, self.policy.low_rate, self.policy.high_rate
        usual_low, usual_high = ((modes["adaptive"] + modes[name]) / 2 for name in ("aggressive", "conservative"))
        return low or min(usual_low, high or 1), high or max(usual_high, low or 0)

    @cached_property
    def rate_floor(self) -> float:
        floor = self.policy.rate_floor if isinstance(self.policy, Targeted) else 1
        return self.rates.modes[floor] if isinstance(floor, str) else floor

    def rates_under(self, asked: float, floor: float = 0) -> list[float]:
        """The rate asked for, and then the rungs that may replace it, falling."""
        return [asked, *sorted((r for r in self.rates.rungs if max(floor, self.rate_floor) <= r < asked), reverse=True)]

    def notes(self) -> Iterator[str]:
        """What keeps the policy from doing as it says."""
        policy, top = self.policy, self.steps[-1]
        if (policy.floor_mhz or 0) > top:
            yield f"its floor of {policy.floor_mhz:g} MHz is above the {top:g} that the board allows"
        if isinstance(policy, Activation):
            yield from self._activation_notes(policy)
        elif not isinstance(policy, Efficient) and len(self.rates_under(self.rates.asked)) == 1:
            yield f"no rung lies between {self.rates.asked:g} and the floor {self.rate_floor:g}, so the rate stays"
        if isinstance(policy, Cap) and not policy.rails:
            least, most = (self.model.draw.idle_watts + self.model.decode_watts(s) for s in (self.steps[0], top))
            if least > policy.watts:
                yield f"even {self.steps[0]:g} MHz may draw {least:.0f} W, which is over the cap"
            if most < policy.watts:
                yield f"this mode's top clock, {top:g} MHz, is expected to draw {most:.0f} W, so the cap may never bind"

    def _activation_notes(self, policy: Activation) -> Iterator[str]:
        (low, high), lowest, top = self.thresholds, min(self.rates.rungs), self.steps[-1]
        if lowest >= low:
            yield f"no rung lies under its low rate of {low:g} (the lowest is {lowest:g}), so the clock stays high"
        elif low <= self.rates.asked <= high:
            yield f"the rate {self.rates.asked:g} lies between {low:g} and {high:g}, where the clock stays high"
        if top < snap_down(policy.high_mhz, self.board_steps):
            yield f"the board's mode caps the GPU at {top:g} MHz, under the {policy.high_mhz:g} asked for"


def check_rails(policy: Policy | None, present: Sequence[str], total: tuple[str, ...]) -> tuple[str, ...]:
    """The rails whose sum the policy holds."""
    if not (policy and policy.rails):
        return total
    if missing := [name for name in policy.rails if name not in present]:
        raise DsaEdgeError(
            f"The policy {policy.name} names {', '.join(missing)}, which this board lacks. "
            f"Its rails are {', '.join(present) or 'not readable'}."
        )
    return tuple(dict.fromkeys(policy.rails))
