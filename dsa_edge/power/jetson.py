"""A running board: its GPU clock, its modes and its sensors."""

import time
from dataclasses import dataclass
from pathlib import Path

from dsa_edge.errors import DsaEdgeError
from dsa_edge.power.boards import Board, detect_board, device_tree, is_jetson
from dsa_edge.power.devfreq import GpuClock
from dsa_edge.power.nvpmodel import Nvpmodel
from dsa_edge.power.rails import total_rails
from dsa_edge.power.sensors import Sensors
from dsa_edge.power.sysfs import board_root

NODE_WAIT_S = 10.0


@dataclass(frozen=True)
class Jetson:
    root: Path
    profile: Board | None
    clock: GpuClock
    nvpmodel: Nvpmodel
    sensors: Sensors

    @property
    def title(self) -> str:
        return self.profile.title if self.profile else " ".join(device_tree(self.root, "model")) or "An unknown board"

    @property
    def total_rails(self) -> tuple[str, ...]:
        """By the profile first: on Thor, a missing input rail must not turn into some other sum."""
        if self.profile is None:
            return total_rails(self.sensors.rails)
        rails = tuple(self.profile.rails.total)
        return rails if all(name in self.sensors.rails for name in rails) else ()


def open_jetson(root: Path | None = None, wait_s: float | None = None) -> Jetson:
    """Early in boot the nodes are not there yet, so on a Jetson it waits for them."""
    root = root or board_root()
    deadline = time.monotonic() + (NODE_WAIT_S if wait_s is None else wait_s) * is_jetson(root)
    profile, nvpmodel = detect_board(root), Nvpmodel(root)
    while True:
        clock, late = GpuClock.find(root), time.monotonic() >= deadline
        if clock and ((found := Jetson(root, profile, clock, nvpmodel, Sensors.find(root))).total_rails or late):
            return found
        if late:
            fix = "In a container, mount /sys." if is_jetson(root) else "`power simulate` works on any machine."
            raise DsaEdgeError(f"There is no Jetson GPU under {root / 'sys/class/devfreq'}. {fix}")
        time.sleep(0.1)
