"""The GPU's clock, through devfreq, and the cap on the memory's clock (EMC).

Only a Jetson's own GPU has these nodes, so no other card is ever written to.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dsa_edge.power.hardware.sysfs import in_root, read_number, read_word

_NODES = ("*.gpu", "*.ga10b", "gpu-gpc-*")  # Orin, Orin on JetPack 5, Thor. The folder also holds video engines

_DEVFREQ = "/sys/class/devfreq/bwmgr"
_USUAL_FILES = ("/sys/kernel/nvpmodel_clk_cap/emc", f"{_DEVFREQ}/max_freq")
_NO_CAP_HZ = 10**11  # nvpmodel writes the largest integer for a mode without a cap


class Limits(NamedTuple):
    """A clock's minimum and maximum, in MHz."""

    low: float
    high: float


def snap_down(mhz: float, steps: Sequence[float]) -> float:
    """Round a clock down to a step. The driver would round up, past what was asked."""
    return max((step for step in steps if step <= mhz), default=min(steps))


def snap_up(mhz: float, steps: Sequence[float]) -> float:
    return min((step for step in steps if step >= mhz), default=max(steps))


def listed_steps(folder: Path) -> tuple[float, ...]:
    """Read a devfreq node's clocks, rising, in MHz."""
    words = (read_word(folder / "available_frequencies") or "").split()
    return tuple(sorted({int(word) / 1e6 for word in words if word.isdecimal()}))


@dataclass(frozen=True)
class GpuClock:
    folder: Path
    steps: tuple[float, ...]  # rising, in MHz; those above the mode's cap are listed too
    cooling: Path | None  # the cooling device through which the kernel throttles this clock

    @classmethod
    def find(cls, root: Path) -> "GpuClock | None":
        for pattern in _NODES:
            for folder in sorted(in_root(root, "sys/class/devfreq").glob(pattern)):
                if steps := listed_steps(folder):
                    return cls(folder, steps, _find_cooling(root, folder.name))
        return None

    @property
    def writable(self) -> bool:
        return all(os.access(self.folder / name, os.W_OK) for name in ("min_freq", "max_freq"))

    def mhz(self) -> float | None:
        return self._read("cur_freq")

    def limits(self) -> Limits:
        """Read the limits in force. The kernel reports the lower of what was written and its own thermal limit."""
        return Limits(self._read("min_freq") or self.steps[0], self._read("max_freq") or self.steps[-1])

    def throttled_mhz(self) -> float | None:
        """Read the kernel's thermal limit, if any. Each state of the cooling device takes one step off the top."""
        state = read_number(self.cooling / "cur_state") if self.cooling else None
        if not (self.cooling and state):
            return None
        if read_number(self.cooling / "max_state") != len(self.steps) - 1:  # its states are not our steps
            return self.limits().high
        return self.steps[-1 - state]

    def set_limits(self, limits: Limits) -> None:
        """Write the limits so that they never cross, and the clock never dips under both minima."""
        lower = min(self.limits().low, limits.low)
        for name, mhz in (("min_freq", lower), ("max_freq", limits.high), ("min_freq", limits.low)):
            (self.folder / name).write_text(f"{round(mhz * 1e6)}\n")

    def _read(self, name: str) -> float | None:
        hertz = read_number(self.folder / name)
        return hertz / 1e6 if hertz else None


def _find_cooling(root: Path, node: str) -> Path | None:
    """Find the GPU's cooling device. The kernel names it after the GPU's node, but JetPack 5's numbers it."""
    devices = sorted(in_root(root, "sys/class/thermal").glob("cooling_device*"))
    types = f"devfreq-{node}", "thermal-devfreq-0"
    return next((path for path in devices if read_word(path / "type") in types), None)


@dataclass(frozen=True)
class MemoryClock:
    """The cap on the memory's clock. Under it, the firmware still moves that clock with the load."""

    name: str  # the cap's file, by the board's own path
    cap_file: Path
    steps: tuple[float, ...]  # rising, in MHz; none where neither the kernel nor the profile lists them

    @classmethod
    def find(cls, root: Path, names: Sequence[str], known_steps: Sequence[float] = ()) -> "MemoryClock | None":
        """Take the first of `names` that answers, or else of the usual files.

        JetPack 7 has both of those, and only nvpmodel's file says which one a mode sets. JetPack 6 lists no steps, so
        there they are the `known_steps` of the board's profile.
        """
        for name in (*names, *_USUAL_FILES):
            path = in_root(root, name)
            if read_number(path):
                return cls(name, path, listed_steps(in_root(root, _DEVFREQ)) or tuple(known_steps))
        return None

    @property
    def writable(self) -> bool:
        return os.access(self.cap_file, os.W_OK)

    def cap_mhz(self) -> float | None:
        """Read the cap. A file that shows none, by -1 or by a number past every step, gives the top step."""
        if not (hertz := read_number(self.cap_file)):
            return None
        top = max(self.steps, default=None)
        return top if hertz < 0 or hertz > _NO_CAP_HZ else hertz / 1e6

    def set_cap(self, mhz: float) -> None:
        """Write the cap, which must be a step, since the driver rounds up."""
        self.cap_file.write_text(f"{round(mhz * 1e6)}\n")
