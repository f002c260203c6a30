"""A board in a folder, with a model of its systemd. benchmarks/deploy.py runs the real one."""

import re
import shlex
import shutil
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

from dsa_edge.bundle.profiles import profile_faults
from dsa_edge.bundle.store import BUNDLE, open_bundle
from dsa_edge.deploy import bundles, staging, system
from dsa_edge.deploy.layout import HOME, Host, Layout
from dsa_edge.deploy.service import TRIAL_FILES, UNSETTLED, Client
from dsa_edge.deploy.staging import check_bundle
from dsa_edge.errors import DsaEdgeError
from dsa_edge.power.dvfs.policy import POLICIES
from tests.support.jetson import write

TRIAL_UNIT = TRIAL_FILES[system.UNIT]
SITE = "venv/lib/python3.10/site-packages"
_CHECKED = set()  # the ids of bundles whose outputs were right, which saves running them again


def make_kit(folder, bundle, version="1.0", **shipped):
    """Its one wheel holds the service's files, of which `shipped` replaces some by their suffix."""
    write(folder, {"install.sh": "", "requirements.txt": "dsa-edge\n", "target": "3.10 aarch64\n"})
    (folder / "wheels").mkdir()
    with zipfile.ZipFile(folder / f"wheels/dsa_edge-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"dsa_edge-{version}.dist-info/METADATA", f"Version: {version}\n")
        for name in system.SHIPPED_AS.values():
            text = shipped.get(name.rpartition(".")[2]) or (POLICIES / name).read_text()
            wheel.writestr(f"dsa_edge/data/power/{name}", text)
    shutil.copytree(bundle, folder / "bundle")
    return folder


def unpack_wheels(kit):
    """What install.sh does, as far as `deploy` can tell."""
    for wheel in kit.glob("wheels/*.whl"):
        zipfile.ZipFile(wheel).extractall(kit / SITE)


def _check_once(folder, backend):
    if (identifier := bundles.identify(folder)) not in _CHECKED:
        check_bundle(folder, "onnxruntime")
        _CHECKED.add(identifier)


def command_line(unit, settings=""):
    """The words that systemd starts, for a unit that is followed by its drop-ins, and its file of settings."""
    lines = re.findall(r"^Environment=(.*)$", unit.replace("%%", "%"), re.MULTILINE)
    values = dict(word.split("=", 1) for line in (*lines, settings) for word in shlex.split(line))
    words = []
    for word in re.findall(r"^ExecStart=(.*)$", unit, re.MULTILINE)[-1].split():
        value = values.get(word.strip("${}"), "")
        words += [value] if word.startswith("${") else shlex.split(value) if word.startswith("$") else [word]
    return words


@dataclass
class Board:
    root: Path
    calls: list = field(default_factory=list)
    running: tuple | None = None  # the software's version and the bundle's id
    unit: str = ""  # as of the latest daemon-reload, and followed by its drop-ins
    words: list = field(default_factory=list)  # the running daemon's command line
    enabled: bool = False
    faults: dict = field(default_factory=dict)  # by the software's version or the bundle's id

    @classmethod
    def new(cls, root):
        return cls(write(root, {"etc/group": "root:x:0:\n", "run/systemd/system/.keep": ""}))

    @property
    def layout(self):
        return Layout(Host(self.root))

    def path(self, name):
        return Host(self.root).path(name)

    def connect(self, monkeypatch):
        monkeypatch.setenv("DSA_EDGE_ROOT", str(self.root))
        monkeypatch.setattr(Host, "run", lambda _, *words, **__: self._run(*map(str, words)) or "")
        monkeypatch.setattr(staging, "check_bundle", _check_once)
        monkeypatch.setattr(Client, "of_process", lambda pid: self._client(pid))
        monkeypatch.setattr(Client, "request", lambda _, path, *__: self._reply(path))
        return self

    def boot(self):
        for name in (*TRIAL_FILES.values(), UNSETTLED):
            self.path(name).unlink(missing_ok=True)
        self.running = None
        self._systemctl("daemon-reload")
        self._systemctl("start")
        return self.running

    def _run(self, program, *words):
        self.calls.append((Path(program).name, *words))
        if program == "systemctl":
            return self._systemctl(words[0])
        if program == "bash":
            unpack_wheels(Path(words[0]).parent)
        if "inspect" in words and (faults := profile_faults(open_bundle(words[-1]))):
            raise DsaEdgeError(" ".join(faults.values()))
        if "check" in words:
            assert not self.running, "a board may have no room for two models"
            _check_once(Path(words[words.index("check") + 1]), words[-1])
        return "The daemon's last words." if program == "journalctl" else ""

    def _systemctl(self, verb):
        if verb == "daemon-reload":
            units = [self.path(name) for name in (TRIAL_UNIT, system.UNIT) if self.path(name).exists()]
            drop_ins = {
                path.name: path for name in (system.UNIT, TRIAL_UNIT) for path in self.path(f"{name}.d").glob("*.conf")
            }
            files = [*units[:1], *(drop_ins[name] for name in sorted(drop_ins))]
            self.unit = "".join(path.read_text() for path in files) if units else ""
        elif verb == "start" and not self.running:
            self._start()
        elif verb == "stop":
            self.running = None
        self.enabled |= verb == "enable"
        state, boot = "active" if self.running else "inactive", "enabled" if self.enabled else "disabled"
        return f"ActiveState={state}\nSubState=x\nMainPID={int(bool(self.running))}\nNRestarts=0\nUnitFileState={boot}"

    def _start(self):
        if "ExecStart" not in self.unit:
            raise DsaEdgeError("Unit dsa-edge.service not found.")
        bound = re.search(rf"^BindPaths=(.*):{HOME}/current$", self.unit, re.MULTILINE)
        folder = self.path(bound[1] if bound else HOME)
        [metadata] = folder.glob(f"{SITE}/dsa_edge-*.dist-info/METADATA")
        BUNDLE.verify(folder / "bundle")
        running = metadata.read_text().split()[1], bundles.identify(folder / "bundle")
        if "crashes" in map(self.faults.get, running):
            raise DsaEdgeError("Job for dsa-edge.service failed.")
        self.running = running
        settings = self.path(system.SETTINGS)
        self.words = command_line(self.unit, settings.read_text() if settings.exists() else "")

    def _client(self, pid):
        if not pid:
            raise DsaEdgeError("It is not running.")
        return Client("127.0.0.1", 0, None, self.words)

    def _reply(self, path):
        faults = set(map(self.faults.get, self.running))
        if path == "/status":
            backend = "onnxruntime on CPU" if "has no GPU" in faults else "cuda on Orin"
            bundle_id = "0" * 12 if "runs another bundle" in faults else self.running[1]
            return {"version": self.running[0], "bundle_id": bundle_id, "backend": backend, "ready": True}
        if "hangs" in faults:
            raise DsaEdgeError("It did not answer within 600 s.")
        if "is interrupted" in faults:
            raise KeyboardInterrupt
        return {"choices": [{"message": {"content": " " if "says nothing" in faults else "Rome."}}]}
