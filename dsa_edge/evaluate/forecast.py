"""`plan`'s estimates of speed and energy: a model's costs on the board model, in a power mode or under a cap."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from dsa_edge.errors import DsaEdgeError
from dsa_edge.evaluate.outline import ModelOutline
from dsa_edge.power.dvfs.plan import allowed_memory_steps
from dsa_edge.power.hardware.boards import Board, StockMode, find_board, is_super
from dsa_edge.power.hardware.clocks import snap_down
from dsa_edge.power.hardware.jetson import Jetson, open_jetson
from dsa_edge.power.hardware.journal import is_changed
from dsa_edge.power.model import BoardModel, KernelModel, fastest_memory_step, steady_decode, steady_prefill
from dsa_edge.power.simulation import modelled_boards

_AS_FAST = 0.95  # of a speed. The board model cannot tell smaller differences


@dataclass(frozen=True)
class BoardSetup:
    board: Board
    mode: StockMode | None = None  # None leaves every clock free
    watts: float | None = None  # the cap of a `cap` policy that holds the rate
    memory_mhz: float | Literal["auto"] | None = None  # as in a policy

    def __post_init__(self) -> None:
        if self.watts and not self.board.draw:
            raise DsaEdgeError(
                f"The power of {self.board.name} was never measured, so a cap cannot be modelled. "
                f"Drop --watts, or choose one of {', '.join(modelled_boards())}."
            )
        if self.memory_mhz == "auto" and not self.watts:
            raise DsaEdgeError("A memory clock of auto is chosen by a cap. Add --watts, or give a clock such as 2133.")
        if self.memory_mhz and not self.board.fastest_clocks.memory_steps_mhz:
            raise DsaEdgeError(f"The memory steps of {self.board.name} are not known. Drop --memory-mhz.")

    @classmethod
    def named(cls, device: str, mode: str | None = None, plain: bool = False) -> "BoardSetup":
        """`auto` is the board at hand, as it is flashed and, unless `mode` names another, as it is set."""
        board = find_board(device)
        setup = cls.of_jetson(open_jetson(wait_s=0)) if device == "auto" else None
        setup = setup or cls(board.without_super() if plain else board)
        return replace(setup, mode=setup.board.named_mode(mode)) if mode else setup

    @classmethod
    def of_jetson(cls, jetson: Jetson) -> "BoardSetup | None":
        """A governor moves the GPU's limit all the time, so while one holds it, the mode's cap stands in."""
        if jetson.profile is None:
            return None
        board = jetson.profile if is_super(jetson.root) else jetson.profile.without_super()
        mode = replace(jetson, profile=board).present_mode()
        if is_changed(jetson):
            mode = mode.model_copy(update={"gpu_mhz": jetson.mode_limits(jetson.nvpmodel.current()).high})
        return cls(board, mode)

    @property
    def steps(self) -> list[float]:
        """The GPU's clocks, up to the mode's cap."""
        clocks, cap = self.board.fastest_clocks, (self.mode and self.mode.gpu_mhz) or math.inf
        steps = clocks.gpu_steps_mhz or [clocks.gpu_top_mhz]
        return [step for step in steps if step <= snap_down(cap, steps)]


@dataclass(frozen=True)
class ModeForecast:
    rate: float
    attention_budget: int | None
    mb_per_token: float
    tokens_per_s: float
    gpu_mhz: float  # the mean
    watts: float | None  # the whole board's. None where its power was never measured
    joules_per_token: float | None


@dataclass(frozen=True)
class Forecast:
    sms: int
    memory_mhz: float
    read_ceiling_gb_per_s: float  # at the top clock
    first_token_s: float  # in every mode alike, since a prompt is read dense
    holds_cap: bool  # False if even the lowest clock draws more
    modes: dict[str, ModeForecast]


@dataclass(frozen=True)
class Nearest:
    """Another setup of the board, under the same cap, with the figures of the model's usual mode."""

    nvpmodel: str | None  # None is the fastest
    memory_auto: bool
    holds_cap: bool
    tokens_per_s: float
    watts: float
    joules_per_token: float
    uncapped_watts: float  # at its top clock, as without a governor


def forecast(outline: ModelOutline, setup: BoardSetup, prompt: int, usual_mode: str | None = None) -> Forecast:
    """Estimates one request at a time. The memory's cap is chosen for `usual_mode`, and holds in the others."""
    usual_mode = usual_mode or outline.default_mode
    board, steps = BoardModel.of(setup.board, mode=setup.mode), setup.steps
    costs = {name: outline.cost(name, prompt) for name in outline.modes}
    memory_mhz = _memory_step(KernelModel.on(board, costs[usual_mode]), setup, outline, usual_mode)
    models = {name: KernelModel.on(replace(board, memory_mhz=memory_mhz), cost) for name, cost in costs.items()}
    modes = {}
    for name, mode in outline.modes.items():
        state = steady_decode(models[name], steps, mode.rate, setup.watts)
        watts, mb = state.watts if setup.board.draw else None, 1e3 * costs[name].gb_at(mode.rate)
        joules = watts and watts / state.tokens_per_s
        budget = mode.budget_at(prompt)
        modes[name] = ModeForecast(mode.rate, budget, mb, state.tokens_per_s, state.mhz, watts, joules)
    first_token_s = prompt / steady_prefill(models["dense"], steps, prompt, setup.watts).tokens_per_s
    holds = not setup.watts or all((mode.watts or 0) <= setup.watts for mode in modes.values())
    return Forecast(board.sms, memory_mhz, models["dense"].read_ceiling(steps[-1]), first_token_s, holds, modes)


def nearest_setup(outline: ModelOutline, setup: BoardSetup, prompt: int, mode: str) -> Nearest | None:
    """Finds the nvpmodel mode, or `auto` for the memory's clock, for a cap that `setup` cannot hold.

    It is the fastest of those that hold the cap. Of several about as fast, it is the one that draws least uncapped,
    which also bounds the peak. If none holds the cap it is the one that comes nearest, and None if that is `setup`.
    """

    def tried(other: BoardSetup) -> Nearest:
        speeds = forecast(outline, other, prompt, mode)
        usual = speeds.modes[mode]
        uncapped = forecast(outline, replace(other, watts=None, memory_mhz=speeds.memory_mhz), prompt, mode)
        return Nearest(
            nvpmodel=other.mode.name if other.mode else None,
            memory_auto=other.memory_mhz == "auto",
            holds_cap=speeds.holds_cap,
            tokens_per_s=usual.tokens_per_s,
            watts=usual.watts or 0,
            joules_per_token=usual.joules_per_token or 0,
            uncapped_watts=uncapped.modes[mode].watts or 0,
        )

    modes = [setup.mode, *setup.board.fastest_clocks.modes]
    found = [tried(replace(setup, mode=each, memory_mhz=memory)) for memory in (None, "auto") for each in modes]
    if holding := [each for each in found if each.holds_cap]:
        fastest = max(each.tokens_per_s for each in holding)
        as_fast = [each for each in holding if each.tokens_per_s >= _AS_FAST * fastest]
        return min(as_fast, key=lambda each: each.uncapped_watts)
    least = min(found, key=lambda each: each.watts)
    return least if least.watts < tried(setup).watts else None


def _memory_step(model: BoardModel, setup: BoardSetup, outline: ModelOutline, usual_mode: str) -> float:
    allowed = allowed_memory_steps(setup.board.fastest_clocks.memory_steps_mhz or (), model.memory_mhz)
    if isinstance(setup.memory_mhz, str):
        assert setup.watts
        rates = {name: mode.rate for name, mode in outline.modes.items()}
        return fastest_memory_step(model, setup.steps, allowed, rates[usual_mode], setup.watts, rates.values())
    return snap_down(setup.memory_mhz or math.inf, allowed)
