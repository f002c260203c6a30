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
        """By the profile first: on Thor, a missing input rail must not turn into some other sum."""
        if self.profile is None:
            return total_rails(self.sensors.rails)
        rails = tuple(self.profile.rails.total)
        return rails if all(name in self.sensors.rails for name in rails) else ()

    def memory_cap_mhz(self) -> float | None:
        return self.memory.cap_mhz() if self.memory else None

    def present_mode(self) -> StockMode:
        """For the board model: the profile's mode of this name, with the caps that the board has now."""
        mode = self.nvpmodel.current()
        stock = self.profile.stock_mode(mode.name) if self.profile and mode else None
        stock = stock or StockMode(name=mode.name if mode else "no mode")
        memory = self.memory_cap_mhz() or (mode.memory_mhz if mode else math.inf)
        caps = {"gpu_mhz": self.requested_limits().high, **({"memory_mhz": memory} if memory < math.inf else {})}
        return stock.model_copy(update=caps)

    def mode_limits(self, mode: PowerMode | None) -> Limits:
        """The limits that nvpmodel leaves when it sets a mode."""
        steps = self.clock.steps
        if mode is None:
            return Limits(steps[0], steps[-1])
        high = snap_down(mode.gpu_mhz, steps)
        return Limits(min(max(mode.gpu_floor_mhz, steps[0]), high), high)

    def requested_limits(self) -> Limits:
        """The limits as they were last written, which are the ones to keep to and to put back.

        A thermal limit hides them, and the mode's then stand in. A minimum that it has pushed down is taken for
        that of jetson_clocks, which is the mode's cap.
        """
        before, found, after = self.clock.throttled_mhz(), self.clock.limits(), self.clock.throttled_mhz()
        if all(limit is None or found.high < limit for limit in (before, after)):
            return found
        floor, cap = self.mode_limits(self.nvpmodel.current())
        if found.low < found.high:
            return Limits(min(found.low, cap), cap)
        return Limits(cap if found.low > floor else floor, cap)


def open_jetson(root: Path | None = None, wait_s: float | None = None) -> Jetson:
    """Early in boot the nodes are not there yet, so on a Jetson it waits for them."""
    root = root or board_root()
    deadline = time.monotonic() + (NODE_WAIT_S if wait_s is None else wait_s) * is_jetson(root)
    profile, nvpmodel = detect_board(root), Nvpmodel(root)
    memory_steps = (profile.fastest_clocks.memory_steps_mhz if profile else None) or ()
    while True:
        clock, late = GpuClock.find(root), time.monotonic() >= deadline
        found = clock and Jetson(
            root,
            profile,
            clock,
            nvpmodel,
            Sensors.find(root),
            MemoryClock.find(root, nvpmodel.memory_files, memory_steps),
        )
        if found and (late or (found.total_rails and found.sensors.zones)):
            return found
        if late:
            fix = "In a container, mount /sys." if is_jetson(root) else "`power simulate` works on any machine."
            raise DsaEdgeError(f"There is no Jetson GPU under {root / 'sys/class/devfreq'}. {fix}")
        time.sleep(0.1)
