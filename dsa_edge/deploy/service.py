"""The service under systemd, and the trial of a version that is not yet the current one.

A trial changes nothing on the disk. It is a copy of the unit and its drop-ins under /run, which shows the service the
new version in the current one's place. A power cut therefore ends it. If the update alone is killed, a guard ends it.
"""

import ipaddress
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import psutil

from dsa_edge.backends import select
from dsa_edge.deploy import system
from dsa_edge.deploy.layout import HOME, LOCK, Host
from dsa_edge.deploy.system import SETTINGS, UNIT
from dsa_edge.deploy.task_gate import TaskGate
from dsa_edge.errors import DsaEdgeError
from dsa_edge.files import write_file
from dsa_edge.power.hardware.boards import is_jetson
from dsa_edge.power.hardware.sysfs import board_root
from dsa_edge.runtime.client import CHAT, DaemonClient

NAME = "dsa-edge.service"
# systemd prefers a file in this folder to the one of the same name in /etc/systemd/system.
TRIAL_FILES = {
    name: name.replace("/etc/systemd/system/", "/run/systemd/system.control/")
    for name in (UNIT, system.OLD_UNIT_DROP_IN, system.POWER_DROP_IN)
}
UNSETTLED = "/run/dsa-edge-deploy"  # exists while the service may be stopped, or may not be the current version
_LOG_LINES = 12

# It waits for the update's lock, which the kernel releases however the update ends.
_GUARD = (
    f"test -e {UNSETTLED} || exit 0; systemctl stop {NAME}; rm -f {' '.join(TRIAL_FILES.values())}; "
    f"systemctl daemon-reload; systemctl start --no-block {NAME}; rm {UNSETTLED}"
)

DEFAULT_QUESTION = "What is the capital of Italy?"
DEFAULT_TIMEOUT_S = 600.0
_ANSWER_TOKENS = 32
_STATUS_TIMEOUT_S = 10.0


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
        """Start the service, and wait until the model is loaded."""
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
        """Let the version on trial run on, now that it is the current one."""
        self._remove_trial_unit()
        self._host.path(UNSETTLED).unlink()

    def abandon_trial(self, restart: bool) -> None:
        """End a trial as the guard does."""
        self.stop()
        self._remove_trial_unit()
        if restart:
            self._host.run("systemctl", "start", "--no-block", NAME)
        self._host.path(UNSETTLED).unlink()

    def _remove_trial_unit(self) -> None:
        for name in TRIAL_FILES.values():
            self._host.path(name).unlink(missing_ok=True)
        self.reload_unit()


@dataclass(frozen=True)
class SmokeTest:
    """What a version must do to be accepted."""

    question: str = DEFAULT_QUESTION
    expect: str = ""  # text that the answer must hold, in any case
    timeout_s: float = DEFAULT_TIMEOUT_S  # for each of the check of outputs, the start and an answer
    tasks: TaskGate | None = None


@dataclass(frozen=True)
class Client(DaemonClient):
    """Talks to the running daemon, wherever its options have put it."""

    words: Sequence[str] = field(default=(), repr=False)  # the daemon's command line

    @classmethod
    def of_process(cls, pid: int) -> "Client":
        """Read the address and the key from the process, so that no file of settings has to be understood here."""
        if pid == 0:
            raise DsaEdgeError("It is not running.")
        try:
            process = psutil.Process(pid)
            # psutil 6 renamed this method, and both names may be met.
            connections = getattr(process, "net_connections", None) or process.connections
            addresses = [one.laddr for one in connections("tcp") if one.status == psutil.CONN_LISTEN]
            words = process.cmdline()
            key = process.environ().get("DSA_EDGE_API_KEY")
        except psutil.AccessDenied as error:
            raise PermissionError("Only root can ask the service. Run it with sudo.") from error
        except psutil.Error as error:
            raise DsaEdgeError("It has exited.") from error
        if not addresses:
            raise DsaEdgeError("It listens on no port.")
        key = _last_value(words, "--api-key") or key
        address = ipaddress.ip_address(addresses[0].ip)
        loopback = "127.0.0.1" if address.version == 4 else "::1"
        return cls(loopback if address.is_unspecified else str(address), addresses[0].port, key, words)

    def option(self, name: str) -> str | None:
        """Return the value that the daemon's command line gives an option."""
        return _last_value(self.words, name)

    def status(self) -> dict[str, Any]:
        return self.request("/status", None, _STATUS_TIMEOUT_S)

    def ask(self, test: SmokeTest, chat: bool) -> str:
        """Return the answer, if it passes. A model with no chat template continues the question instead."""
        body: dict[str, Any] = {"model": "any", "temperature": 0, "max_tokens": _ANSWER_TOKENS}
        if chat:  # Reasoning would use up the tokens. Every release takes this way of turning it off.
            body["messages"] = [{"role": "user", "content": test.question}]
            body["chat_template_kwargs"] = {"enable_thinking": False}
        else:
            body["prompt"] = test.question
        [choice] = self.request(CHAT if chat else "/v1/completions", body, test.timeout_s)["choices"]
        parts = [choice["message"].get(key) for key in ("reasoning_content", "content")] if chat else [choice["text"]]
        answer = " ".join(filter(None, parts)).strip()
        if not answer:
            raise DsaEdgeError("Its answer was empty.")
        if test.expect.casefold() not in answer.casefold():
            raise DsaEdgeError(f"Its answer, {answer!r}, does not hold {test.expect!r}.")
        return answer


def _last_value(words: Sequence[str], option: str) -> str | None:
    found = None
    for word, following in pairwise([*words, ""]):
        name, equals, value = word.partition("=")
        if name == option:
            found = value if equals else following
    return found
