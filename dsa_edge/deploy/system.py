"""What the service needs outside its own folder: a user, the rules that let it set clocks, and its unit."""

import logging
import os
import pwd
import re
from collections.abc import Mapping
from pathlib import Path

from dsa_edge.deploy import drop_ins
from dsa_edge.deploy.host import Host
from dsa_edge.deploy.layout import HOME, Layout
from dsa_edge.errors import DsaEdgeError
from dsa_edge.files import sync, write_file

USER = "dsa-edge"
UNIT = "/etc/systemd/system/dsa-edge.service"
UDEV_RULES = "/etc/udev/rules.d/99-dsa-edge.rules"
TMPFILES = "/etc/tmpfiles.d/dsa-edge.conf"
SETTINGS = "/etc/default/dsa-edge"
COMMAND = "/usr/local/bin/dsa-edge"
SHIPPED_AS = {UNIT: "dsa-edge.service", UDEV_RULES: "99-dsa-edge.rules", TMPFILES: "dsa-edge.tmpfiles"}
# The GPU's clock and, from JetPack 7.2, the memory's; and the memory's cap before that.
_CLOCK_DEVICES = ("--subsystem-match=devfreq", "--property-match=DRIVER=nvpmodel-clk-cap")

logger = logging.getLogger(__name__)


class SystemFiles:
    """Each follows the version that runs, until somebody edits it. From then on it is theirs, and stays."""

    def __init__(self, host: Host, layout: Layout) -> None:
        self._host, self._layout = host, layout

    def edited(self) -> list[str]:
        """Those that are not as any software on the board shipped them."""
        software = [folder for _, folder in self._layout.numbered("software")] + [self._layout.home]
        return [
            name
            for name in SHIPPED_AS
            if (installed := self._installed(name)) is not None
            and all(installed != _shipped(folder, name) for folder in software)
        ]

    def wanted(self, name: str, software: Path) -> bytes:
        """What the file is to hold while `software` runs."""
        shipped = None if name in self.edited() else _shipped(software, name)
        return shipped or self._installed(name) or b""

    def write(self, name: str, software: Path) -> bool:
        """Returns whether that changed it."""
        return self.write_all({name: self.wanted(name, software)})

    def unit_files(self, software: Path, power: str | None) -> dict[str, bytes]:
        """The unit and our drop-ins for `software`, where empty means absent. With no `power`, the policy stays."""
        unit = self.wanted(UNIT, software)
        return {
            UNIT: unit,
            drop_ins.OLD_UNIT: b"" if UNIT in self.edited() else drop_ins.for_old_unit(unit),
            drop_ins.POWER: drop_ins.for_power(power) if power else self._installed(drop_ins.POWER) or b"",
        }

    def settle_unit(self, software: Path) -> bool:
        """Write the unit of `software`, and delete a drop-in that was for another. Returns whether that changed any.

        A drop-in is added only after a trial.
        """
        files = self.unit_files(software, None)
        if files[drop_ins.OLD_UNIT]:
            del files[drop_ins.OLD_UNIT]
        return self.write_all(files)

    def differing(self, files: Mapping[str, bytes]) -> list[str]:
        return [name for name, text in files.items() if text != (self._installed(name) or b"")]

    def write_all(self, files: Mapping[str, bytes]) -> bool:
        """Write those that differ, and delete the empty ones. Returns whether any differed."""
        names = self.differing(files)
        for name in names:
            path = self._host.path(name)
            if files[name]:
                write_file(path, files[name])
            else:
                path.unlink()
                sync(path.parent)
        return bool(names)

    def write_rules(self, software: Path, always_apply: bool = False) -> None:
        """They take effect at once. They only grant access, so a version runs under another's rules too."""
        changed = [self.write(name, software) for name in (TMPFILES, UDEV_RULES)]
        if not (any(changed) or always_apply):
            return
        try:
            self._host.run("systemd-tmpfiles", "--create", TMPFILES)
            self._host.run("udevadm", "control", "--reload")
            for devices in _CLOCK_DEVICES:
                self._host.run("udevadm", "trigger", "--action=add", "--settle", devices)
        except DsaEdgeError as error:
            logger.warning("The service may not set the clocks until the next boot: %s", error)

    def _installed(self, name: str) -> bytes | None:
        path = self._host.path(name)
        return path.read_bytes() if path.exists() else None


def add_user(host: Host) -> None:
    """What exists already stays as it is. The unit names `video` and `render`, and would not start without them."""
    lines = [f'u {USER} - "dsa-edge language model server"', "g video -", "g render -"]
    if re.search(rb"^jtop:", host.path("/etc/group").read_bytes(), re.MULTILINE):
        lines.append(f"m {USER} jtop")
    host.run("systemd-sysusers", "--inline", *lines)


def user_id() -> int:
    """The id of the service's user, or this user's where there is none."""
    try:
        return pwd.getpwnam(USER).pw_uid
    except KeyError:
        return os.getuid()


def link_command(host: Host) -> None:
    """So that `sudo dsa-edge` is the version that runs."""
    if not os.path.lexists(link := host.path(COMMAND)):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(f"{HOME}/venv/bin/dsa-edge")


def check_host(host: Host, for_real: bool) -> None:
    if not host.path("/run/systemd/system").is_dir():
        raise DsaEdgeError("systemd does not run this machine. For containers, see docs/fleet.md.")
    if for_real and not os.access(host.path("/etc"), os.W_OK):
        raise DsaEdgeError(f"This user may not write to {host.path('/etc')}. Run it with sudo.")
    settings = host.path(SETTINGS)
    text = settings.read_text(errors="replace") if os.access(settings, os.R_OK) else ""
    values = re.findall(r"^[ \t]*BUNDLE[ \t]*=(.*)$", text, re.MULTILINE)
    if values and Path(bundle := values[-1].strip().strip("\"'")) != Path(HOME, "bundle"):
        raise DsaEdgeError(
            f"{SETTINGS} sets BUNDLE to {bundle!r}, so the service would not run what is deployed. Delete that line. "
            "To go on with that model and its profiles, give its folder to `dsa-edge deploy update` afterwards."
        )


def _shipped(software: Path, name: str) -> bytes | None:
    found = software.glob(f"venv/lib/python*/site-packages/dsa_edge/data/power/{SHIPPED_AS[name]}")
    return next((path.read_bytes() for path in found), None)
