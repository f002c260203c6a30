"""A policy as it applies to one board and one bundle, and the reasons why it could not act there."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from dsa_edge.errors import DsaEdgeError
from dsa_edge.power.dvfs.policy import AUTO, Activation, Cap, Efficient, Policy, Shared, Targeted
from dsa_edge.power.hardware.boards import Board
from dsa_edge.power.hardware.clocks import snap_down, snap_up
from dsa_edge.power.model import BoardModel, KernelModel, ModelCost, fastest_memory_step

_STRIDE = 0.9  # the share of a clock that the controller's next step down keeps, where the board's steps are finer


@dataclass(frozen=True)
class Rates:
    """All that the governor knows of a bundle."""

    rungs: Sequence[float]
    modes: Mapping[str, float]
    asked: float  # by default; a request may ask for another
    cost: ModelCost | None = None  # of a token, by which the memory's clock is chosen
    bits: float = 4.0  # that a token reads for a weight at the rate 1


@dataclass(frozen=True)
class ControlPlan:
    policy: Policy
    rates: Rates
    model: BoardModel
    board_steps: Sequence[float]
    ceiling_mhz: float  # the cap of the mode, or of the highest that the policy may switch to
    floor_mhz: float = 0  # the mode's

    @cached_property
    def allowed(self) -> tuple[float, ...]:
        """The board's clocks between the floors and the mode's cap, rising."""
        top = snap_down(self.ceiling_mhz, self.board_steps)
        floor = max(self.policy.floor_mhz or 0, self.floor_mhz)
        return tuple(step for step in self.board_steps if min(floor, top) <= step <= top)

    @cached_property
    def steps(self) -> tuple[float, ...]:
        """The clocks that the controller steps through, rising, about a tenth apart.

        They are all of an Orin's. Thor lists one every 9 MHz, which would take minutes to walk.
        """
        falling = [self.allowed[-1]]
        while lower := [step for step in self.allowed if step < falling[-1]]:
            falling.append(snap_up(_STRIDE * falling[-1], lower))
        return tuple(reversed(falling))

    @cached_property
    def thresholds(self) -> tuple[float, float]:
        """The low and the high activation rate."""
        assert isinstance(self.policy, Activation)
        modes = self.rates.modes
        usual_low = min((modes["adaptive"] + modes["aggressive"]) / 2, self.policy.high_rate or 1)
        usual_high = max((modes["adaptive"] + modes["conservative"]) / 2, self.policy.low_rate or 0)
        return self.policy.low_rate or usual_low, self.policy.high_rate or usual_high

    @cached_property
    def rate_floor(self) -> float:
        floor = self.policy.rate_floor if isinstance(self.policy, Targeted) else 1
        return self.rates.modes[floor] if isinstance(floor, str) else floor

    @property
    def bundle_model(self) -> BoardModel:
        """The board model with this bundle on our kernels, where its cost is known. `plan` estimates by the same."""
        return KernelModel.on(self.model, self.rates.cost) if self.rates.cost else self.model

    def with_memory(self, mhz: float) -> "ControlPlan":
        return replace(self, model=replace(self.model, memory_mhz=mhz))

    def rates_under(self, asked: float, floor: float = 0) -> list[float]:
        """List the rate asked for, and then the rungs that may replace it, falling. No rung replaces `dense`."""
        if asked >= 1:
            return [asked]
        return [asked, *sorted((r for r in self.rates.rungs if max(floor, self.rate_floor) <= r < asked), reverse=True)]

    def describe(self, rails: Sequence[str], sets_clock: bool = True, caps_memory: bool = False) -> str:
        """Say what the policy will do here, with this board's clocks and this bundle's rates. It holds `rails`."""
        policy = self.policy
        lowest = self.steps[0]
        top = self.steps[-1]
        if isinstance(policy, Shared) or not sets_clock:
            clock = "leaves the clock alone"
            if sets_clock and policy.floor_mhz:
                clock = f"keeps the clock at {lowest:g} MHz or more"
        elif isinstance(policy, Activation):
            low, high = (snap_down(mhz, self.allowed) for mhz in (policy.low_mhz, policy.high_mhz))
            under, over = self.thresholds
            clock = f"sets {low:g} MHz under an activation rate of {under:g}, and {high:g} MHz over {over:g}"
        elif isinstance(policy, Efficient):
            clock = f"takes the lowest clock from {lowest:g} to {top:g} MHz that keeps {_target(policy)}"
        elif rails:
            clock = (
                f"holds {' + '.join(rails)} to {policy.watts:g} W. The supply draws more than that. "
                f"The clock moves from {lowest:g} to {top:g} MHz"
            )
        else:
            clock = f"keeps the clock at {lowest:g} MHz"
        sentences = [f"Policy {policy.name} {clock}"]
        rates = self.rates_under(self.rates.asked)
        target = _target(policy) if isinstance(policy, Cap | Shared) else None
        if target and len(rates) > 1:
            sentences.append(f"The activation rate may fall from {rates[0]:g} to {rates[-1]:g}, to keep {target}")
        if caps_memory:
            why = ", the step that the board model chooses" if policy.memory_mhz == AUTO else ""
            sentences.append(f"The memory's clock is capped at {self.model.memory_mhz:g} MHz{why}")
        if sets_clock and (caps_memory or policy.floor_mhz or not isinstance(policy, Shared)):
            unless = ", unless other programs pass the cap" if isinstance(policy, Cap) and rails else ""
            sentences.append(f"At rest the board is as it was found{unless}")
        return ". ".join(sentences) + "."

    def notes(self) -> Iterator[str]:
        """Yield what keeps the policy from doing as it says."""
        policy = self.policy
        top = self.steps[-1]
        if (policy.floor_mhz or 0) > top:
            yield f"its floor of {policy.floor_mhz:g} MHz is above the {top:g} that the board allows"
        if isinstance(policy, Activation):
            yield from self._activation_notes(policy)
        elif isinstance(policy, Efficient):
            yield from self._efficient_notes(policy)
        elif self.rates.asked >= 1 or min(self.rates.rungs) >= self.rates.asked:
            if isinstance(policy, Shared):
                yield f"it acts by the rate alone, and the rate {self.rates.asked:g} is a floor"
        elif self.rate_floor < 1 and len(self.rates_under(self.rates.asked)) == 1:
            yield f"no rung lies between {self.rates.asked:g} and the floor {self.rate_floor:g}, so the rate stays"
        if isinstance(policy, Cap) and not policy.rails:
            least, most = (self.bundle_model.watts(mhz, self.rates.asked) for mhz in (self.steps[0], top))
            if least > policy.watts:
                yield (
                    f"even {self.steps[0]:g} MHz may draw {least:.1f} W, which is over the cap. "
                    "`dsa-edge plan` with --watts names the nearest nvpmodel mode"
                )
            if most < policy.watts:
                yield f"this mode's top clock, {top:g} MHz, is expected to draw {most:.1f} W, so the cap may never bind"

    def _efficient_notes(self, policy: Efficient) -> Iterator[str]:
        if len(self.steps) > 1 and policy.target_share and not policy.target_tokens_per_s:
            below, top = self.steps[-2:]
            share = self.model.token_s(top, self.rates.asked) / self.model.token_s(below, self.rates.asked)
            if share < policy.target_share:
                yield f"{below:g} MHz should keep only {share:.0%} of the speed, so the clock may stay at {top:g}"

    def _activation_notes(self, policy: Activation) -> Iterator[str]:
        low, high = self.thresholds
        lowest = min(self.rates.asked, *self.rates.rungs)
        top = self.steps[-1]
        if lowest >= low:
            yield f"no rung lies under its low rate of {low:g} (the lowest is {lowest:g}), so the clock stays high"
        elif low <= self.rates.asked <= high:
            yield f"the rate {self.rates.asked:g} lies between {low:g} and {high:g}, where the clock stays high"
        if top < snap_down(policy.high_mhz, self.board_steps):
            yield f"the board's mode caps the GPU at {top:g} MHz, under the {policy.high_mhz:g} asked for"


def _target(policy: Targeted) -> str | None:
    if policy.target_tokens_per_s:
        return f"{policy.target_tokens_per_s:g} tokens/s"
    whole = "the best speed seen" if isinstance(policy, Shared) else "the top clock's speed"
    return f"{policy.target_share:.0%} of {whole}" if policy.target_share else None


def check_rails(policy: Policy | None, present: Sequence[str], total: tuple[str, ...]) -> tuple[str, ...]:
    """Return the rails whose sum the policy holds, which must be present."""
    if not (policy and policy.rails):
        return total
    if missing := [name for name in policy.rails if name not in present]:
        raise DsaEdgeError(
            f"The policy {policy.name} names {', '.join(missing)}, which this board lacks. "
            f"Its rails are {', '.join(present) or 'not readable'}."
        )
    return tuple(dict.fromkeys(policy.rails))


def allowed_memory_steps(steps: Sequence[float], ceiling_mhz: float) -> list[float]:
    """List the steps under a ceiling, and then the ceiling, whether or not it is a step."""
    return [*(step for step in steps if step < ceiling_mhz), ceiling_mhz]


def choose_memory_step(plan: ControlPlan, steps: Sequence[float], model: BoardModel | None = None) -> float:
    """Choose the memory's cap, once, so that no request sees it move. `auto` judges by `model`, or else the plan's."""
    policy = plan.policy
    allowed = allowed_memory_steps(steps, plan.model.memory_mhz)
    if not isinstance(policy.memory_mhz, str):
        return snap_down(policy.memory_mhz or allowed[-1], allowed)
    assert isinstance(policy, Cap)
    model = model or plan.bundle_model
    return fastest_memory_step(model, plan.steps, allowed, plan.rates.asked, policy.watts, plan.rates.modes.values())


def why_no_auto_memory(policy: Policy, board: Board | None) -> str | None:
    """Say why the board model cannot settle a `memory_mhz` of `auto` here."""
    if not isinstance(policy.memory_mhz, str):
        return None
    if not (board and board.draw):
        return "this board's power was never measured, so auto has no model to choose by"
    if policy.rails and set(policy.rails) != set(board.rails.total):
        return "auto knows only the board's total, and the policy holds other rails"
    return None
