"""A running board: its clocks, its modes and its sensors."""

import math
import time
from dataclasses import dataclass
from pathlib import Path

from dsa_edge.errors import DsaEdgeError
from dsa_edge.power.hardware.boards import Board, StockMode, detect_board, device_tree, is_jetson
from dsa_edge.power.hardware.clocks import GpuClock, Limits, MemoryClock, snap_down
from dsa_edge.power.hardware.nvpmodel import Nvpmodel, PowerMode
from dsa_edge.power.hardware.sensors import Sensors, total_rails
from dsa_edge.power.hardware.sysfs import board_root

NODE_WAIT_S = 10.0


@dataclass(frozen=True)
class Jetson:
    root: Path
    profile: Board | None
    clock: GpuClock
    nvpmodel: Nvpmodel
    sensors: Sensors
    memory: MemoryClock | None

    @property
    def title(self) -> str:
        return self.profile.title if self.profile else " ".join(device_tree(self.root, "model")) or "An unknown board"

    @property
    def total_rails(self) -> tuple[str, ...]:
        """The rails that add up to the board's power. On Thor, a missing input rail must not give some other sum."""
        if self.profile is None:
            return total_rails(self.sensors.rails)
        rails = tuple(self.profile.rails.total)
        return rails if all(name in self.sensors.rails for name in rails) else ()

    def memory_cap_mhz(self) -> float | None:
        return self.memory.cap_mhz() if self.memory else None

    def present_mode(self) -> StockMode:
        """Describe the present mode for the board model: the profile's, with the caps that the board has now."""
        mode = self.nvpmodel.current()
        stock = self.profile.stock_mode(mode.name) if self.profile and mode else None
        stock = stock or StockMode(name=mode.name if mode else "no mode")
        caps = {"gpu_mhz": self.requested_limits().high}
        memory_mhz = self.memory_cap_mhz() or (mode.memory_mhz if mode else math.inf)
        if memory_mhz < math.inf:
            caps["memory_mhz"] = memory_mhz
        return stock.model_copy(update=caps)

    def mode_limits(self, mode: PowerMode | None) -> Limits:
        """Return the limits that nvpmodel leaves when it sets a mode."""
        steps = self.clock.steps
        if mode is None:
            return Limits(steps[0], steps[-1])
        high = snap_down(mode.gpu_mhz, steps)
        return Limits(min(max(mode.gpu_floor_mhz, steps[0]), high), high)

    def requested_limits(self) -> Limits:
        """Return the limits as they were last written, which are the ones to keep to and to put back.

        A thermal limit hides them, and the mode's then stand in. A minimum that it has pushed down is taken for
        that of jetson_clocks, which is the mode's cap.
        """
        before = self.clock.throttled_mhz()
        found = self.clock.limits()
        if all(limit is None or found.high < limit for limit in (before, self.clock.throttled_mhz())):
            return found
        floor, cap = self.mode_limits(self.nvpmodel.current())
        if found.low < found.high:
            return Limits(min(found.low, cap), cap)
        return Limits(cap if found.low > floor else floor, cap)


def open_jetson(root: Path | None = None, wait_s: float | None = None) -> Jetson:
    """Find the board's clocks and sensors. Early in boot they are not there yet, so on a Jetson it waits."""
    root = root or board_root()
    deadline = time.monotonic()
    if is_jetson(root):
        deadline += NODE_WAIT_S if wait_s is None else wait_s
    profile = detect_board(root)
    nvpmodel = Nvpmodel(root)
    memory_steps = profile.fastest_clocks.memory_steps_mhz if profile else None
    while True:
        late = time.monotonic() >= deadline
        if clock := GpuClock.find(root):
            memory = MemoryClock.find(root, nvpmodel.memory_files, memory_steps or ())
            jetson = Jetson(root, profile, clock, nvpmodel, Sensors.find(root), memory)
            if late or (jetson.total_rails and jetson.sensors.zones):
                return jetson
        elif late:
            fix = "In a container, mount /sys." if is_jetson(root) else "`power simulate` works on any machine."
            raise DsaEdgeError(f"There is no Jetson GPU under {root / 'sys/class/devfreq'}. {fix}")
        time.sleep(0.1)
