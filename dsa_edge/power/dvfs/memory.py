"""The step to which a policy caps the memory's clock. It is chosen once, so that no request sees it move."""

from collections.abc import Sequence

from dsa_edge.power.dvfs.plan import ControlPlan
from dsa_edge.power.dvfs.policy import Cap, Policy
from dsa_edge.power.estimation.model import BoardModel
from dsa_edge.power.estimation.steady import fastest_memory_step
from dsa_edge.power.hardware.boards import Board
from dsa_edge.power.hardware.devfreq import snap_down


def allowed_steps(steps: Sequence[float], ceiling_mhz: float) -> list[float]:
    """The ceiling is one of them, whether or not it is listed."""
    return [*(step for step in steps if step < ceiling_mhz), ceiling_mhz]


def choose_step(plan: ControlPlan, steps: Sequence[float], model: BoardModel | None = None) -> float:
    """At most the plan's own memory clock. `auto` judges by `model`, or else by the bundle's cost on the plan's."""
    policy, allowed = plan.policy, allowed_steps(steps, plan.model.memory_mhz)
    if not isinstance(policy.memory_mhz, str):
        return snap_down(policy.memory_mhz or allowed[-1], allowed)
    assert isinstance(policy, Cap)
    model = model or plan.bundle_model
    return fastest_memory_step(model, plan.steps, allowed, plan.rates.asked, policy.watts, plan.rates.modes.values())


def why_no_choice(policy: Policy, board: Board | None) -> str | None:
    """Why the board model cannot settle a `memory_mhz` of `auto` here."""
    if not isinstance(policy.memory_mhz, str):
        return None
    if not (board and board.draw):
        return "this board's power was never measured, so auto has no model to choose by"
    if policy.rails and set(policy.rails) != set(board.rails.total):
        return "auto knows only the board's total, and the policy holds other rails"
    return None
