"""The board profiles in devices/, and which of them this machine is."""

from pathlib import Path

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from dsa_edge.errors import DsaEdgeError, explain
from dsa_edge.files import DATA, read_text

PROFILES = DATA / "devices"


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Clocks(_Strict):
    bandwidth_gb_s: float
    gpu_top_mhz: float
    gpu_steps_mhz: list[float] | None  # None where no list is known
    memory_steps_mhz: list[float] | None


class Rails(_Strict):
    total: list[str]  # their sum is the board's power
    included: list[str]  # already counted in the total


class Draw(_Strict):
    """A board's own part of the model in model.py."""

    idle_watts: float
    gain: float  # on the watts that work adds
    bus_bits: int  # of the memory


class Board(_Strict):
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
    draw: Draw | None = None  # None where no power was measured
    unverified: list[str]  # keys whose values are recalled, inferred or thinly sourced

    @model_validator(mode="after")
    def _unverified_keys_exist(self) -> "Board":
        for key in self.unverified:
            owner, _, field = key.rpartition(".")
            if not hasattr(getattr(self, owner, None) if owner else self, field):
                raise ValueError(f"unverified lists {key}, which the profile lacks")
        return self


def load_boards() -> dict[str, Board]:
    boards = {}
    for path in sorted(PROFILES.glob("*.yaml")):
        try:
            boards[path.stem] = Board.model_validate({"name": path.stem, **yaml.safe_load(read_text(path))})
        except (ValidationError, yaml.YAMLError, TypeError) as error:
            reason = explain(error) if isinstance(error, ValidationError) else " ".join(str(error).split())
            raise DsaEdgeError(f"The board profile {path} is invalid: {reason}. Correct it.") from error
    return boards


def device_tree(root: Path, name: str) -> list[str]:
    """The strings of one property, or none on a machine without a device tree."""
    path = root / "proc/device-tree" / name
    return path.read_bytes().decode(errors="replace").strip("\0").split("\0") if path.is_file() else []


def is_jetson(root: Path) -> bool:
    return any("nvidia,tegra" in entry for entry in device_tree(root, "compatible"))


def is_super(root: Path) -> bool:
    return any(entry.endswith("-super") for entry in device_tree(root, "compatible"))


def detect_board(root: Path = Path("/")) -> Board | None:
    """By the module's number. The model's name does not tell one memory size from another."""
    compatible = " ".join(device_tree(root, "compatible"))
    return next((board for board in load_boards().values() if any(m in compatible for m in board.modules)), None)


def find_board(name: str) -> Board:
    """A profile by name, or this machine's for `auto`."""
    boards = load_boards()
    board = detect_board() if name == "auto" else boards.get(name)
    if board is None:
        cause = "This machine is not a known Jetson" if name == "auto" else f"There is no board {name!r}"
        raise DsaEdgeError(f"{cause}. Choose one of {', '.join(boards)}.")
    return board
