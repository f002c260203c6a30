"""`plan`'s estimates of speed and energy: a model's costs on the board model, in a power mode or under a cap."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from dsa_edge.bundle.manifest import DEFAULT_MODE
from dsa_edge.errors import DsaEdgeError
from dsa_edge.evaluate.outline import ModelOutline
from dsa_edge.power.dvfs.memory import allowed_steps
from dsa_edge.power.estimation import steady
from dsa_edge.power.estimation.kernels import KernelModel
from dsa_edge.power.estimation.model import BoardModel
from dsa_edge.power.hardware.boards import Board, StockMode, find_board, is_super
from dsa_edge.power.hardware.devfreq import snap_down
from dsa_edge.power.hardware.jetson import Jetson, open_jetson
from dsa_edge.power.hardware.journal import has_journal
from dsa_edge.power.simulator.scenario import modelled_boards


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
        if has_journal(jetson):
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


def forecast(outline: ModelOutline, setup: BoardSetup, prompt: int, usual_mode: str = DEFAULT_MODE) -> Forecast:
    """For one request at a time. The memory's clock is set once, for `usual_mode`, and holds in the others."""
    board, steps = BoardModel.of(setup.board, mode=setup.mode), setup.steps
    costs = {name: outline.cost(name, prompt) for name in outline.modes}
    memory_mhz = _memory_step(KernelModel.on(board, costs[usual_mode]), setup, outline.modes[usual_mode].rate)
    models = {name: KernelModel.on(replace(board, memory_mhz=memory_mhz), cost) for name, cost in costs.items()}
    modes = {}
    for name, mode in outline.modes.items():
        state = steady.decoding(models[name], steps, mode.rate, setup.watts)
        watts, mb = state.watts if setup.board.draw else None, 1e3 * costs[name].gb_at(mode.rate)
        joules = watts and watts / state.tokens_per_s
        budget = mode.budget_at(prompt)
        modes[name] = ModeForecast(mode.rate, budget, mb, state.tokens_per_s, state.mhz, watts, joules)
    first_token_s = prompt / steady.prefilling(models["dense"], steps, prompt, setup.watts).tokens_per_s
    holds = not setup.watts or all((mode.watts or 0) <= setup.watts for mode in modes.values())
    return Forecast(board.sms, memory_mhz, models["dense"].read_ceiling(steps[-1]), first_token_s, holds, modes)


def _memory_step(model: BoardModel, setup: BoardSetup, rate: float) -> float:
    allowed = allowed_steps(setup.board.fastest_clocks.memory_steps_mhz or (), model.memory_mhz)
    if isinstance(setup.memory_mhz, str):
        assert setup.watts
        return steady.fastest_memory_step(model, setup.steps, allowed, rate, setup.watts)
    return snap_down(setup.memory_mhz or math.inf, allowed)
