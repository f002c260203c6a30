"""The board that benchmarks/deploy.py deploys to: a container, a simulated Jetson's files, and a stick with kits."""

import json
import shutil
import zipfile
from base64 import urlsafe_b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

from container import Container, wait_until

from dsa_edge.bundle.store import BUNDLE
from dsa_edge.deploy.bundles import identify
from dsa_edge.deploy.layout import HOME, Host, Layout
from dsa_edge.deploy.service import UNSETTLED
from dsa_edge.deploy.system import SETTINGS
from dsa_edge.files import REQUEST_POLICIES
from tests.support.bundles import resealed
from tests.support.jetson import SimulatedBoard
from tests.support.released import BUNDLE_1

PROFILE = "profiles/site.npz"
RULES = "rules.yaml"
_KEY = "a key with $pecial %signs"
_NEXT = "99.0"  # the version of the second kit's software
_OPTIONS = "OPTIONS=--backend onnxruntime\n"
_WITH_PROFILE = BUNDLE_1.with_name("bundle-2")

# The command, which stops before its Nth write or subprocess. Of a tree that is deleted, only the start counts.
PAUSING = """
import os, sys, time
pause_at = int(sys.argv.pop(1))
steps = in_tree = 0
out = os.dup(1)
for stream in (1, 2):
    os.dup2(os.open("/run/deploy.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
from dsa_edge.cli.main import main
EVENTS = {"os.rename", "os.symlink", "os.link", "os.remove", "os.mkdir", "os.rmdir", "subprocess.Popen"}
def hook(event, values):
    global steps, in_tree
    if event in EVENTS or (event == "open" and values[2] & (os.O_WRONLY | os.O_RDWR)):
        in_tree = in_tree + 1 if event in ("os.remove", "os.rmdir") and values[1] != -1 else 0
        if in_tree < 3:
            steps += 1
        if steps == pause_at:
            os.write(out, b"paused\\n")
            time.sleep(900)
sys.addaudithook(hook)
try:
    main()
except SystemExit as end:
    os.write(out, f"{steps} {end.code}\\n".encode())
"""
_ASK = """
import json, sys, urllib.request as web
body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2, "temperature": 0}
headers = {"Content-Type": "application/json", "Authorization": "Bearer " + sys.argv[2]}
data = json.dumps(body | json.loads(sys.argv[1])).encode()
reply = json.load(web.urlopen(web.Request("http://127.0.0.1:8000/v1/chat/completions", data, headers)))
assert reply["usage"]["completion_tokens"] == 2
print(reply.get("system_fingerprint", "none"))
"""


@dataclass
class Board:
    machine: Container
    shared: Path
    kits: dict[str, str]  # the software's version in each
    clock: str
    verified: str | None = None  # the software that was checked last

    def unit(self, name: str) -> str:
        return self.machine.must("systemctl", "show", "--value", f"--property={name}", "dsa-edge")

    def log(self) -> str:
        return self.machine.must("journalctl", "--unit=dsa-edge", "--output=cat")

    def clock_limit(self) -> int:
        return int(self.machine.path(self.clock).read_text() or 1 << 62)

    def policy(self) -> str | None:
        """Returns the power policy on the daemon's command line."""
        words = self.machine.path(f"/proc/{self.unit('MainPID')}/cmdline").read_text().split("\0")
        return words[words.index("--power") + 1] if "--power" in words else None

    def drop_options(self) -> None:
        """Leave OPTIONS to the unit. The simulated Jetson has no GPU, so the service is let off needing one."""
        settings = self.machine.path(SETTINGS)
        settings.write_text(settings.read_text().replace(_OPTIONS, "DSA_EDGE_JETSON_NEEDS_GPU=0\n"))

    def answering(self, wait: bool = True, **changes: str) -> str:
        """Asks the service a question, and returns the answer's fingerprint. It never starts the service."""
        if wait:
            wait_until(lambda: not self.machine.path(UNSETTLED).exists() and self.unit("ActiveState") == "active", "it")
        return self.machine.must("python3", "-I", "-S", "-c", _ASK, json.dumps(changes), _KEY)

    def deployed(self, previous: bool = False) -> str:
        """Verifies the bundle of the version on the disk, and returns the fingerprint that it should give."""
        layout = Layout(Host(self.machine.path("/")))
        version = layout.previous() if previous else layout.current()
        assert version
        BUNDLE.verify(version.bundle)
        return f"dsa-edge-{version.software_version}-{identify(version.bundle)}"

    def software_is_whole(self) -> bool:
        """Whether each file of a newly current venv has its recorded hash. NumPy ships a .pyc, which pip rewrites."""
        version = Layout(Host(self.machine.path("/"))).current()
        assert version
        if version.software.name == self.verified:
            return True
        self.verified = version.software.name
        records = list(version.software.glob("venv/lib/python*/site-packages/*.dist-info/RECORD"))
        for record in records:
            for name, digest, _ in (line.rsplit(",", 2) for line in record.read_text().splitlines()):
                path = record.parent.parent / name.strip('"')
                if digest and path.suffix != ".pyc" and digest != _digest(path.read_bytes()):
                    return False
        return bool(records) and all(record.stat().st_size for record in records)

    def add_own_files(self) -> None:
        """Adds a profile and a policy, as if they had been made on the board."""
        folder = self.machine.path(f"{HOME}/bundle")
        shutil.copyfile(_WITH_PROFILE / "profiles/prose.npz", folder / PROFILE)
        shutil.copyfile(REQUEST_POLICIES / "careful.yaml", folder / RULES)
        self.machine.must("sync", "--file-system", HOME)

    def has_own_files(self) -> bool:
        """Whether the policy is beside the current bundle, and the profile beside its own model or else kept."""
        home = self.machine.path(HOME)
        own_model = identify(home / "bundle") == identify(_WITH_PROFILE)
        copies = home.glob(f"bundle/{PROFILE}" if own_model else f"*/*-{identify(_WITH_PROFILE)}/{PROFILE}")
        kept = (_WITH_PROFILE / "profiles/prose.npz").read_bytes() in [path.read_bytes() for path in copies]
        return kept and (home / "bundle" / RULES).read_bytes() == (REQUEST_POLICIES / "careful.yaml").read_bytes()


@contextmanager
def board_with(rootfs: Path, kit: Path) -> Iterator[Board]:
    """Boots a board with nothing installed. The service will see a simulated Jetson, and run on the CPU."""
    with TemporaryDirectory() as name:
        work = Path(name)
        kits = _fill_stick(kit, work / "stick")
        machine = Container(rootfs, work, work / "stick")
        try:
            machine.boot()
            jetson = SimulatedBoard(work / "jetson")
            shutil.copytree(jetson.root, machine.path("/srv/jetson"), symlinks=True)
            machine.must("chmod", "--recursive", "a+rwX", "/srv/jetson")
            settings = f"DSA_EDGE_ROOT=/srv/jetson\nDSA_EDGE_API_KEY='{_KEY}'\nOMP_NUM_THREADS=1\n"
            machine.path(SETTINGS).write_text(settings + _OPTIONS)
            yield Board(machine, work / "stick", kits, f"/srv/jetson/{jetson.node.relative_to(jetson.root)}/max_freq")
        finally:
            machine.cut_power()


def _fill_stick(kit: Path, stick: Path) -> dict[str, str]:
    """Writes two kits whose software differs in its version, another model, and three bad models."""
    for name in ("kit", "next-kit"):
        shutil.copytree(kit, stick / name, ignore=shutil.ignore_patterns("bundle", "venv"))
        shutil.copytree(_WITH_PROFILE, stick / name / "bundle")
    [wheel] = (stick / "next-kit/wheels").glob("dsa_edge-*.whl")
    version = wheel.name.split("-")[1]
    with (
        zipfile.ZipFile(wheel) as old,
        zipfile.ZipFile(wheel.with_name(wheel.name.replace(version, _NEXT)), "w") as new,
    ):
        files = {name.replace(f"-{version}.", f"-{_NEXT}."): old.read(name) for name in old.namelist()}
        info = f"dsa_edge-{_NEXT}.dist-info"
        files[f"{info}/METADATA"] = files[f"{info}/METADATA"].replace(version.encode(), _NEXT.encode(), 1)
        lines = [f"{name},{_digest(data)},{len(data)}\n" for name, data in files.items() if name != f"{info}/RECORD"]
        for name, data in (files | {f"{info}/RECORD": "".join([*lines, f"{info}/RECORD,,\n"]).encode()}).items():
            new.writestr(name, data)
    wheel.unlink()
    weights = (BUNDLE_1 / "weights.bin").read_bytes()
    shutil.copytree(BUNDLE_1, stick / "other")
    (shutil.copytree(BUNDLE_1, stick / "damaged") / "weights.bin").write_bytes(weights[:-1] + bytes([weights[-1] ^ 1]))
    resealed(BUNDLE_1, stick / "not-finite", {"weights.bin": b"\xff" * len(weights)})
    resealed(BUNDLE_1, stick / "bad-template", {"chat_template.jinja": b"{{ raise_exception('No.') }}"})
    return {"kit": version, "next-kit": _NEXT}


def _digest(data: bytes) -> str:
    return "sha256=" + urlsafe_b64encode(sha256(data).digest()).decode().rstrip("=")
