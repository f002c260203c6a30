"""The power modes of the installed nvpmodel.conf, and a switch between them that never reboots."""

import math
import os
import re
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from dsa_edge.errors import DsaEdgeError
from dsa_edge.power.hardware.sysfs import in_root, read_word

SWITCH_TIMEOUT_S = 15.0
_DEFAULT_CONF = "/etc/nvpmodel.conf"


@dataclass(frozen=True)
class PowerMode:
    """One of nvpmodel's modes. Ids say nothing of speed, and a name of more watts can mean a lower clock."""

    id: int
    name: str
    gpu_mhz: float  # the cap; infinite where there is none
    masks: dict[str, str]  # of the GPU's units, which cannot change once it has started
    gpu_floor_mhz: float  # Thor's modes set one, far above its lowest step
    memory_mhz: float  # the cap on the memory's clock

    def needs_reboot(self, current: "PowerMode | None") -> bool:
        return current is not None and any(current.masks.get(name, mask) != mask for name, mask in self.masks.items())


def same_mode(one: str, other: str) -> bool:
    """Compare two modes' names. An AGX Orin's `MODE_15W` may be given as `15w`."""
    return one.upper().removeprefix("MODE_") == other.upper().removeprefix("MODE_")


def _sections(text: str, kind: str) -> Iterator[tuple[dict[str, str], list[list[str]]]]:
    """Yield the keys in each header of this kind, and the words of the lines under it."""
    for header, body in re.findall(rf"<\s*{kind}\s([^>]*)>([^<]*)", re.sub(r"#.*", "", text)):
        yield dict(re.findall(r"(\w+)\s*=\s*(\S+)", header)), [line.split() for line in body.splitlines()]


def parse_memory_files(text: str) -> list[str]:
    """List the files in which nvpmodel may cap the memory's clock. The one for newer kernels comes first."""
    paths = {
        words[0]: words[1]
        for keys, lines in _sections(text, "PARAM")
        for words in lines
        if keys.get("NAME") == "EMC" and len(words) == 2
    }
    return [paths[argument] for argument in ("MAX_FREQ_KNEXT", "MAX_FREQ") if argument in paths]


def parse_conf(text: str) -> list[PowerMode]:
    modes = []
    for keys, lines in _sections(text, "POWER_MODEL"):
        settings = {(words[0], words[1]): words[2] for words in lines if len(words) == 3}
        masks = {argument: value for (_, argument), value in settings.items() if argument.endswith("_PG_MASK")}
        low = int(settings.get(("GPU", "MIN_FREQ"), 0)) / 1e6
        floor = math.inf if low < 0 else low  # -1 stands for the highest clock, as a minimum too
        caps = (int(settings.get((unit, "MAX_FREQ"), 0)) / 1e6 for unit in ("GPU", "EMC"))
        gpu, memory = (cap if cap > 0 else math.inf for cap in caps)
        modes.append(PowerMode(int(keys["ID"]), keys["NAME"], gpu, masks, floor, memory))
    return modes


class Nvpmodel:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._status = in_root(root, "/var/lib/nvpmodel/status")
        self._record = in_root(root, "/var/lib/nvpmodel/conf_file_path")
        self._seen: tuple[str, str | None] | None = None
        self.conf = _DEFAULT_CONF  # the file in use, by the board's own path
        self.modes: list[PowerMode] = []
        self.memory_files: list[str] = []
        self.conf_fault: str | None = None  # why that file gives no modes
        self.current()

    @property
    def writable(self) -> bool:
        return os.access(self._status if self._status.exists() else self._status.parent, os.W_OK)

    def current(self) -> PowerMode | None:
        """Read the mode last asked for, which says nothing of the live clocks. A new board may have none."""
        conf = (read_word(self._record) or "").rstrip("\0\n") or _DEFAULT_CONF
        status = read_word(self._status)
        if (conf, status) != self._seen:  # nvpmodel has run, perhaps with `-f` and another file
            self._load(conf)
            self._seen = conf, status
        match = re.search(r"pmode:(\d+)", status or "")
        return next((mode for mode in self.modes if match and mode.id == int(match[1])), None)

    def current_name(self) -> str | None:
        mode = self.current()
        return mode.name if mode else None

    def named(self, name: str) -> PowerMode:
        for mode in self.modes:
            if same_mode(name, mode.name):
                return mode
        choice = f"Choose one of {', '.join(mode.name for mode in self.modes)}"
        fix = choice if self.modes else self.conf_fault or f"{self.conf} lists none"
        raise DsaEdgeError(f"This board has no power mode {name!r}. {fix}.")

    def switch(self, mode: PowerMode, keep_open: Sequence[int] = ()) -> None:
        """Run nvpmodel. It inherits the `keep_open` descriptors, so a killed caller's lock lasts until it ends."""
        current = self.current()
        words = ["-m", str(mode.id)]
        if self.conf != _DEFAULT_CONF:
            words += ["-f", self.conf]
        if mode.needs_reboot(current):
            raise DsaEdgeError(
                f"{mode.name} turns GPU units on or off, which needs a reboot. Nothing was changed. "
                f"Run `sudo nvpmodel {shlex.join(words)}` and answer its question."
            )
        if not self.writable:
            raise DsaEdgeError(f"Switching to {mode.name} needs root. Run it with sudo.")
        try:  # with stdin closed, its offer of a reboot is declined
            result = subprocess.run(
                [in_root(self._root, "/usr/sbin/nvpmodel"), *words],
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

    def _load(self, conf: str) -> None:
        """Read a file's modes. One that cannot be read gives none, since the default file's would be wrong."""
        path = in_root(self._root, conf)
        text = ""
        fault = None
        try:
            text = path.read_text(errors="replace")
        except OSError as error:
            fault = f"nvpmodel's file {path} cannot be read ({error.strerror})"
        try:
            self.modes = parse_conf(text)
        except (KeyError, ValueError) as error:
            raise DsaEdgeError(f"{path} has a mode with a bad ID, NAME or clock ({error}). Correct it.") from error
        self.conf = conf
        self.conf_fault = fault
        self.memory_files = parse_memory_files(text)
