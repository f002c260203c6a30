"""The board profiles in devices/, and which of them this machine is."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from pydantic import ValidationError, model_validator

from dsa_edge.errors import DsaEdgeError, explain
from dsa_edge.files import DATA, read_yaml, shipped_names
from dsa_edge.power.hardware.nvpmodel import same_mode
from dsa_edge.power.hardware.sysfs import board_root, in_root
from dsa_edge.records import Record

PROFILES = DATA / "devices"


class StockMode(Record):
    """An nvpmodel mode as NVIDIA ships it, for the board model. A running board's limits come from its own conf."""

    name: str
    gpu_mhz: float | None = None  # each is None where the mode leaves the board's own value
    memory_mhz: float | None = None
    sms: int | None = None
    idle_watts: float | None = None


class Clocks(Record):
    bandwidth_gb_s: float
    gpu_top_mhz: float
    gpu_steps_mhz: list[float] | None  # None where no list is known
    memory_steps_mhz: list[float] | None
    modes: Sequence[StockMode] = ()


class Rails(Record):
    total: list[str]  # their sum is the board's power
    included: list[str]  # already counted in the total


class PowerCoefficients(Record):
    """A board's own constants in the board model."""

    idle_watts: float
    gain: float  # on the watts that work adds
    bus_bits: int  # of the memory
    top_memory_watts: float = 0  # that the memory's top step adds while the GPU works, by its higher voltage


class Board(Record):
    name: str
    title: str
    modules: list[str]  # as the device tree names them
    arch: str
    sms: int
    memory_gb: int
    available_mb: int  # to a model, on a board that runs nothing else
    clocks: Clocks
    super_clocks: Clocks | None = None  # when flashed with a Super configuration
    rails: Rails
    draw: PowerCoefficients | None = None  # None where no power was measured
    unverified: list[str]  # keys whose values are recalled, inferred or thinly sourced

    @property
    def fastest_clocks(self) -> Clocks:
        return self.super_clocks or self.clocks

    @property
    def flashed_title(self) -> str:
        return f"{self.title} Super" if self.super_clocks else self.title

    def without_super(self) -> "Board":
        return self.model_copy(update={"super_clocks": None})

    def stock_mode(self, name: str) -> StockMode | None:
        return next((mode for mode in self.fastest_clocks.modes if same_mode(mode.name, name)), None)

    def named_mode(self, name: str) -> StockMode:
        if mode := self.stock_mode(name):
            return mode
        names = ", ".join(mode.name for mode in self.fastest_clocks.modes)
        fix = f"Choose one of {names}" if names else "Its profile lists none"
        raise DsaEdgeError(f"{self.name} has no power mode {name!r}. {fix}.")

    @model_validator(mode="after")
    def _unverified_keys_exist(self) -> "Board":
        for key in self.unverified:
            owner, _, field = key.rpartition(".")
            if not hasattr(getattr(self, owner, None) if owner else self, field):
                raise ValueError(f"unverified lists {key}, which the profile lacks")
        return self


def board_names() -> list[str]:
    return shipped_names(PROFILES)


def load_boards() -> dict[str, Board]:
    return {path.stem: _load_board(path, path.stat().st_mtime_ns) for path in sorted(PROFILES.glob("*.yaml"))}


@cache
def _load_board(path: Path, _modified_ns: int) -> Board:
    """Parse each version of a file once, since every look at the board needs all the profiles."""
    try:
        return Board.model_validate({"name": path.stem, **read_yaml(path)})
    except (ValidationError, TypeError) as error:
        reason = explain(error) if isinstance(error, ValidationError) else "it holds no keys"
        raise DsaEdgeError(f"The board profile {path} is invalid: {reason}. Correct it.") from error


def device_tree(root: Path, name: str) -> list[str]:
    """Read the strings of one property, or none on a machine without a device tree."""
    path = in_root(root, f"proc/device-tree/{name}")
    return path.read_bytes().decode(errors="replace").strip("\0").split("\0") if path.is_file() else []


def is_jetson(root: Path) -> bool:
    return any("nvidia,tegra" in entry for entry in device_tree(root, "compatible"))


def is_super(root: Path) -> bool:
    return any(entry.endswith("-super") for entry in device_tree(root, "compatible"))


def detect_board(root: Path | None = None) -> Board | None:
    """Find this machine's profile by its module's number, since the model's name does not give the memory's size."""
    compatible = " ".join(device_tree(root or board_root(), "compatible"))
    return next((board for board in load_boards().values() if any(m in compatible for m in board.modules)), None)


def find_board(name: str) -> Board:
    """Find a profile by name, or this machine's for `auto`."""
    boards = load_boards()
    board = detect_board() if name == "auto" else boards.get(name)
    if board is None:
        cause = "This machine is not a known Jetson" if name == "auto" else f"There is no board {name!r}"
        raise DsaEdgeError(f"{cause}. Choose one of {', '.join(boards)}.")
    return board
