"""The cap on the memory's clock (EMC). Under its cap, the firmware still moves that clock with the load."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dsa_edge.power.hardware.devfreq import listed_steps
from dsa_edge.power.hardware.sysfs import in_root, read_number

_DEVFREQ = "/sys/class/devfreq/bwmgr"
_USUAL_FILES = ("/sys/kernel/nvpmodel_clk_cap/emc", f"{_DEVFREQ}/max_freq")
_NO_CAP_HZ = 10**11  # nvpmodel writes the largest integer for a mode without a cap


@dataclass(frozen=True)
class MemoryClock:
    name: str  # the cap's file, by the board's own path
    cap_file: Path
    steps: tuple[float, ...]  # rising, in MHz; none where neither the kernel nor the profile lists them

    @classmethod
    def find(cls, root: Path, names: Sequence[str], known_steps: Sequence[float] = ()) -> "MemoryClock | None":
        """Takes the first of `names` that answers, or else of the usual files.

        JetPack 7 has both of those, and only nvpmodel's file says which one a mode sets. JetPack 6 lists no steps, so
        there they are the `known_steps` of the board's profile.
        """
        for name in (*names, *_USUAL_FILES):
            if read_number(path := in_root(root, name)):
                return cls(name, path, listed_steps(in_root(root, _DEVFREQ)) or tuple(known_steps))
        return None

    @property
    def writable(self) -> bool:
        return os.access(self.cap_file, os.W_OK)

    def cap_mhz(self) -> float | None:
        """A file that shows no cap, by -1 or by a number past every step, gives the top step."""
        if not (hertz := read_number(self.cap_file)):
            return None
        top = max(self.steps, default=None)
        return top if hertz < 0 or hertz > _NO_CAP_HZ else hertz / 1e6

    def set_cap(self, mhz: float) -> None:
        """Give it one of the steps, since the driver rounds up."""
        self.cap_file.write_text(f"{round(mhz * 1e6)}\n")
