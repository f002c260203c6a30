"""The power modes of the installed nvpmodel.conf, and a switch between them that never reboots."""

import math
import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dsa_edge.errors import DsaEdgeError
from dsa_edge.files import read_text
from dsa_edge.power.sysfs import read_word

SWITCH_TIMEOUT_S = 15.0
_CONF, _STATUS, _PROGRAM = "etc/nvpmodel.conf", "var/lib/nvpmodel/status", "usr/sbin/nvpmodel"


@dataclass(frozen=True)
class PowerMode:
    """Ids say nothing of speed, and a name of more watts can mean a lower clock."""

    id: int
    name: str
    gpu_mhz: float  # the cap; infinite where there is none
    masks: dict[str, str]  # of the GPU's units, which cannot change once it has started

    def needs_reboot(self, current: "PowerMode | None") -> bool:
        return current is not None and any(current.masks.get(name, mask) != mask for name, mask in self.masks.items())


def parse_conf(text: str) -> list[PowerMode]:
    modes = []
    for header, body in re.findall(r"<\s*POWER_MODEL\s([^>]*)>([^<]*)", re.sub(r"#.*", "", text)):
        keys = dict(re.findall(r"(\w+)\s*=\s*(\S+)", header))
        settings = {(words[0], words[1]): words[2] for words in map(str.split, body.splitlines()) if len(words) == 3}
        hertz = int(settings.get(("GPU", "MAX_FREQ"), -1))
        masks = {argument: value for (_, argument), value in settings.items() if argument.endswith("_PG_MASK")}
        modes.append(PowerMode(int(keys["ID"]), keys["NAME"], hertz / 1e6 if hertz > 0 else math.inf, masks))
    return modes


class Nvpmodel:
    def __init__(self, root: Path) -> None:
        self._root, conf = root, root / _CONF
        try:
            self.modes = parse_conf(read_text(conf)) if conf.exists() else []
        except (KeyError, ValueError) as error:
            raise DsaEdgeError(f"{conf} has a mode with a bad ID, NAME or GPU clock ({error}). Correct it.") from error

    @property
    def writable(self) -> bool:
        status = self._root / _STATUS
        return os.access(status if status.exists() else status.parent, os.W_OK)

    def current(self) -> PowerMode | None:
        """The mode last asked for, which says nothing of the live clocks. A new board may have none."""
        match = re.search(r"pmode:(\d+)", read_word(self._root / _STATUS) or "")
        return next((mode for mode in self.modes if match and mode.id == int(match[1])), None)

    def named(self, name: str) -> PowerMode:
        for mode in self.modes:
            if name.upper().removeprefix("MODE_") == mode.name.upper().removeprefix("MODE_"):
                return mode
        choice = f"Choose one of {', '.join(mode.name for mode in self.modes)}"
        fix = choice if self.modes else f"{self._root / _CONF} lists none"
        raise DsaEdgeError(f"This board has no power mode {name!r}. {fix}.")

    def switch(self, mode: PowerMode, keep_open: Sequence[int] = ()) -> None:
        """nvpmodel inherits the `keep_open` descriptors, so a lock outlives a killed caller until nvpmodel ends."""
        current = self.current()
        if mode.needs_reboot(current):
            raise DsaEdgeError(
                f"{mode.name} turns GPU units on or off, which needs a reboot. Nothing was changed. "
                f"Run `sudo nvpmodel -m {mode.id}` and answer its question."
            )
        if not self.writable:
            raise DsaEdgeError(f"Switching to {mode.name} needs root. Run it with sudo.")
        try:  # with stdin closed, its offer of a reboot is declined
            result = subprocess.run(
                [self._root / _PROGRAM, "-m", str(mode.id)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                timeout=SWITCH_TIMEOUT_S,
                pass_fds=keep_open,
                start_new_session=True,  # Ctrl-C must not stop it halfway
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise DsaEdgeError(f"nvpmodel did not switch to {mode.name}: {error}. Check `power status`.") from error
        if result.returncode or self.current() != mode:
            said = " ".join(result.stdout.split()) or "it said nothing"
            raise DsaEdgeError(f"nvpmodel did not switch to {mode.name} (exit {result.returncode}): {said}")
