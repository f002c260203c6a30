"""What the service needs outside its own folder: a user, the rules that let it set clocks, its unit and drop-ins."""

import logging
import os
import pwd
import re
from collections.abc import Mapping
from pathlib import Path

from dsa_edge.deploy.layout import HOME, Host, Layout
from dsa_edge.errors import DsaEdgeError
from dsa_edge.files import sync, write_file
from dsa_edge.power.dvfs.policy import load_policy, policy_names

USER = "dsa-edge"
UNIT = "/etc/systemd/system/dsa-edge.service"
UDEV_RULES = "/etc/udev/rules.d/99-dsa-edge.rules"
TMPFILES = "/etc/tmpfiles.d/dsa-edge.conf"
SETTINGS = "/etc/default/dsa-edge"
COMMAND = "/usr/local/bin/dsa-edge"
SHIPPED_AS = {UNIT: "dsa-edge.service", UDEV_RULES: "99-dsa-edge.rules", TMPFILES: "dsa-edge.tmpfiles"}
# The GPU's clock and, from JetPack 7.2, the memory's; and the memory's cap before that.
_CLOCK_DEVICES = ("--subsystem-match=devfreq", "--property-match=DRIVER=nvpmodel-clk-cap")


NO_POLICY = "none"
# Our drop-ins sort before a user's own, which therefore win.
OLD_UNIT_DROP_IN = "/etc/systemd/system/dsa-edge.service.d/00-deploy-0.1.0.conf"
POWER_DROP_IN = "/etc/systemd/system/dsa-edge.service.d/00-deploy-power.conf"

_FOR_OLD_UNIT = b"""\
# The unit of dsa-edge 0.1.0 governs the clocks unasked, and this undoes that. `dsa-edge deploy` writes and deletes it.
[Unit]
After=nv-load-display-modules.service

[Service]
Environment=POWER=
Environment="OPTIONS=--power-log /var/log/dsa-edge/power.csv"
ExecStart=
ExecStart=/opt/dsa-edge/venv/bin/dsa-edge serve ${BUNDLE} $POWER $OPTIONS
"""

logger = logging.getLogger(__name__)


class SystemFiles:
    """The unit and the rules. Each follows the version that runs, until somebody edits it, and then it stays."""

    def __init__(self, host: Host, layout: Layout) -> None:
        self._host = host
        self._layout = layout

    def edited(self) -> list[str]:
        return list(filter(self._is_edited, SHIPPED_AS))

    def wanted(self, name: str, software: Path) -> bytes:
        """Return what the file is to hold while `software` runs."""
        shipped = None if self._is_edited(name) else _shipped(software, name)
        return shipped or self._installed(name) or b""

    def unit_files(self, software: Path, power: str | None) -> dict[str, bytes]:
        """Return the unit and our drop-ins, where empty means absent. With no `power`, the policy stays."""
        unit = self.wanted(UNIT, software)
        governs_unasked = b"OPTIONS=--power " in unit and not self._is_edited(UNIT)
        return {
            UNIT: unit,
            OLD_UNIT_DROP_IN: _FOR_OLD_UNIT if governs_unasked else b"",
            POWER_DROP_IN: _power_drop_in(power) if power else self._installed(POWER_DROP_IN) or b"",
        }

    def settle_unit(self, software: Path) -> bool:
        """Write the unit of `software`, and delete a drop-in that was for another. Returns whether that changed any.

        A drop-in is added only after a trial.
        """
        files = self.unit_files(software, None)
        if files[OLD_UNIT_DROP_IN]:
            del files[OLD_UNIT_DROP_IN]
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
        """Write the rules, and apply them. They only grant access, so a version runs under another's rules too."""
        changed = self.write_all({name: self.wanted(name, software) for name in (TMPFILES, UDEV_RULES)})
        if not (changed or always_apply):
            return
        try:
            self._host.run("systemd-tmpfiles", "--create", TMPFILES)
            self._host.run("udevadm", "control", "--reload")
            for devices in _CLOCK_DEVICES:
                self._host.run("udevadm", "trigger", "--action=add", "--settle", devices)
        except DsaEdgeError as error:
            logger.warning("The service may not set the clocks until the next boot: %s", error)

    def _is_edited(self, name: str) -> bool:
        """Whether a file is not as any software on the board shipped it."""
        installed = self._installed(name)
        software = [folder for _, folder in self._layout.numbered("software")] + [self._layout.home]
        return installed is not None and all(installed != _shipped(folder, name) for folder in software)

    def _installed(self, name: str) -> bytes | None:
        path = self._host.path(name)
        return path.read_bytes() if path.exists() else None


def add_user(host: Host) -> None:
    """Make the service's user and groups, where they are absent. The unit needs `video` and `render` to start."""
    lines = [f'u {USER} - "dsa-edge language model server"', "g video -", "g render -"]
    if re.search(rb"^jtop:", host.path("/etc/group").read_bytes(), re.MULTILINE):
        lines.append(f"m {USER} jtop")
    host.run("systemd-sysusers", "--inline", *lines)


def user_id() -> int:
    """Return the id of the service's user, or this user's where there is none."""
    try:
        return pwd.getpwnam(USER).pw_uid
    except KeyError:
        return os.getuid()


def link_command(host: Host) -> None:
    """Make `sudo dsa-edge` the version that runs."""
    link = host.path(COMMAND)
    if not os.path.lexists(link):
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
    bundle = values[-1].strip().strip("\"'") if values else f"{HOME}/bundle"
    if Path(bundle) != Path(HOME, "bundle"):
        raise DsaEdgeError(
            f"{SETTINGS} sets BUNDLE to {bundle!r}, so the service would not run what is deployed. Delete that line. "
            "To go on with that model and its profiles, give its folder to `dsa-edge deploy update` afterwards."
        )


def _shipped(software: Path, name: str) -> bytes | None:
    found = software.glob(f"venv/lib/python*/site-packages/dsa_edge/data/power/{SHIPPED_AS[name]}")
    return next((path.read_bytes() for path in found), None)


def _power_drop_in(policy: str) -> bytes:
    """Word the drop-in that gives the service a policy. systemd unquotes the line, and then the variable's value."""
    if policy == NO_POLICY:
        return b""
    value = _quoted(f"POWER=--power {_quoted(policy)}").replace("%", "%%")
    return f"# Written by `dsa-edge deploy install --power`.\n[Service]\nEnvironment={value}\n".encode()


def checked_policy(policy: str, transient: list[Path]) -> str:
    """Validate a policy, and make its file's path absolute. The file may not lie in one of the `transient` folders."""
    if policy == NO_POLICY:
        return policy
    load_policy(policy)
    name = policy if Path(policy).is_file() else policy.partition(":")[0]
    if name not in policy_names():
        path = Path(os.path.abspath(name))  # noqa: PTH100 (links stay, so that /opt/dsa-edge/bundle follows updates)
        if any(path.is_relative_to(folder.resolve()) or path.is_relative_to(folder.absolute()) for folder in transient):
            raise DsaEdgeError(f"The service reads {path} at each start, and it may be gone. Copy it to /etc/dsa-edge.")
        policy = f"{path}{policy.removeprefix(name)}"
    if not policy.isprintable():
        raise DsaEdgeError(f"The policy {policy!r} has a character that a unit cannot hold. Rename it.")
    return policy


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
