"""The unit's drop-ins that `deploy` writes, by which the service sets clocks only under a policy that was asked for."""

import os
from pathlib import Path

from dsa_edge.errors import DsaEdgeError
from dsa_edge.power.dvfs.policy import load_policy, policy_names

NO_POLICY = "none"
# They sort before a user's own drop-ins, which therefore win.
OLD_UNIT = "/etc/systemd/system/dsa-edge.service.d/00-deploy-0.1.0.conf"
POWER = "/etc/systemd/system/dsa-edge.service.d/00-deploy-power.conf"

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


def for_old_unit(shipped: bytes) -> bytes:
    """The drop-in that a shipped unit needs if it has a policy of its own, or else nothing."""
    return _FOR_OLD_UNIT if b"OPTIONS=--power " in shipped else b""


def for_power(policy: str) -> bytes:
    """The drop-in that gives the service a policy. systemd unquotes the line, and then the variable's value."""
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
