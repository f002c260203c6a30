"""The service under systemd, and the trial of a version that is not yet the current one.

A trial changes nothing on the disk. It is a copy of the unit and its drop-ins under /run, which shows the service the
new version in the current one's place. A power cut therefore ends it. If the update alone is killed, a guard ends it.
"""

import os
import time
from collections.abc import Mapping
from contextlib import suppress

from dsa_edge.backends import select
from dsa_edge.deploy import drop_ins
from dsa_edge.deploy.host import Host
from dsa_edge.deploy.layout import HOME, LOCK
from dsa_edge.deploy.system import SETTINGS, UNIT
from dsa_edge.errors import DsaEdgeError
from dsa_edge.files import write_file
from dsa_edge.power.hardware.boards import is_jetson
from dsa_edge.power.hardware.sysfs import board_root

NAME = "dsa-edge.service"
# systemd prefers a file in this folder to the one of the same name in /etc/systemd/system.
TRIAL_FILES = {
    name: name.replace("/etc/systemd/system/", "/run/systemd/system.control/")
    for name in (UNIT, drop_ins.OLD_UNIT, drop_ins.POWER)
}
TRIAL_UNIT = TRIAL_FILES[UNIT]
UNSETTLED = "/run/dsa-edge-deploy"  # exists while the service may be stopped, or may not be the current version
_LOG_LINES = 12

# It waits for the update's lock, which the kernel releases however the update ends.
_GUARD = (
    f"test -e {UNSETTLED} || exit 0; systemctl stop {NAME}; rm -f {' '.join(TRIAL_FILES.values())}; "
    f"systemctl daemon-reload; systemctl start --no-block {NAME}; rm {UNSETTLED}"
)


def check_gpu(backend: str) -> None:
    """Refuse to let the service on a Jetson fall back to the CPU, where it would look healthy. systemd tries again."""
    required = os.environ.get("DSA_EDGE_JETSON_NEEDS_GPU") == "1" and backend == "auto" and is_jetson(board_root())
    if required and (obstacle := select.why_no_cuda()):
        raise DsaEdgeError(
            f"The service needs this Jetson's GPU, but {obstacle}. Run `dsa-edge doctor`. "
            f"To serve from the CPU, add --backend onnxruntime to OPTIONS in {SETTINGS}."
        )


class Service:
    def __init__(self, host: Host) -> None:
        self._host = host

    @property
    def unsettled(self) -> bool:
        return self._host.path(UNSETTLED).exists()

    def show(self) -> dict[str, str]:
        words = "show", "--property=ActiveState,SubState,MainPID,NRestarts,UnitFileState", NAME
        return dict(line.split("=", 1) for line in self._host.run("systemctl", *words).splitlines())

    def start(self, timeout_s: float) -> None:
        """Returns once the model is loaded."""
        began = time.monotonic()
        try:
            self._host.run("systemctl", "start", NAME, timeout_s=timeout_s)
        except DsaEdgeError as error:
            late = time.monotonic() - began >= timeout_s
            cause = f"It was not ready within {timeout_s:g} s." if late else f"It did not start: {error}"
            raise DsaEdgeError(cause.splitlines()[0]) from error

    def stop(self) -> None:
        if self.show()["ActiveState"] != "inactive":  # systemctl refuses to stop a unit that it does not know
            self._host.run("systemctl", "stop", NAME)

    def enable(self) -> None:
        self._host.run("systemctl", "enable", NAME)

    def reload_unit(self) -> None:
        self._host.run("systemctl", "daemon-reload")

    def log_since(self, when: float) -> str:
        with suppress(DsaEdgeError):
            words = f"--unit={NAME}", f"--since=@{when:.6f}", "--output=cat", "--quiet"
            return "\n".join(self._host.run("journalctl", *words).strip().splitlines()[-_LOG_LINES:])
        return ""

    def begin_trial(self, files: Mapping[str, bytes], number: int) -> None:
        """Stop the service, so that its next start is version `number` under `files`. The caller holds the lock."""
        options = "--quiet", "--collect", "--description=Go back if dsa-edge's update is killed"
        self._host.run("systemd-run", *options, "flock", LOCK, "sh", "-c", _GUARD)
        self._host.path(UNSETTLED).touch()
        self.stop()
        view = f"\n[Service]\nBindPaths={HOME}/versions/{number}:{HOME}/current\n"
        for name, text in files.items():
            write_file(self._host.path(TRIAL_FILES[name]), text + view.encode() if name == UNIT else text)
        self.reload_unit()

    def accept_trial(self) -> None:
        """The version on trial has become the current one, so it runs on."""
        self._remove_trial_unit()
        self._host.path(UNSETTLED).unlink()

    def abandon_trial(self, restart: bool) -> None:
        """Do as the guard does."""
        self.stop()
        self._remove_trial_unit()
        if restart:
            self._host.run("systemctl", "start", "--no-block", NAME)
        self._host.path(UNSETTLED).unlink()

    def _remove_trial_unit(self) -> None:
        for name in TRIAL_FILES.values():
            self._host.path(name).unlink(missing_ok=True)
        self.reload_unit()
