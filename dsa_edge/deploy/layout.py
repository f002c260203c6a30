"""The versions on a board. One link, `current`, says which of them starts, so a switch is a single rename.

    venv, bundle     links through `current`, which the unit and the manual name
    current          a link to versions/N
    versions/N/      a link to its software, a link to its bundle, and a record
    software/N-ID/   a venv. Versions share it until a kit brings another
    bundles/N-ID/    a bundle, with the profiles and other files that were added to it
    kept/N-ID/       those added files, once their version is gone
    brought.json     which of those files came with a bundle, and were not made on the board

Numbers only rise. So whatever has a number above the current one is left from an attempt that was never accepted.
"""

import fcntl
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from dsa_edge.bundle.atomic import replace_with_link
from dsa_edge.deploy import bundles
from dsa_edge.errors import DsaEdgeError, explain
from dsa_edge.power.hardware.sysfs import board_root

_PROGRAM_FOLDERS = ("usr/sbin", "usr/bin", "sbin", "bin")
_LAST_LINES = 5

HOME = "/opt/dsa-edge"
LOCK = f"{HOME}/.lock"
ENTRIES = ("venv", "bundle")
ADOPTED = "adopted"  # the id of software that was installed by hand
LOCK_WAIT_S = 45.0  # longer than the service takes to stop, which a killed update's guard waits for
_RECORD = "version.json"


@dataclass(frozen=True)
class Host:
    """The machine deployed to. Its programs lie under `root` too, so a simulated one never reaches the real systemd."""

    root: Path = field(default_factory=board_root)

    def path(self, name: str) -> Path:
        return self.root / name.lstrip("/")

    def run(
        self, program: str | Path, *words: str | Path, timeout_s: float = 600, keep_open: Sequence[int] = ()
    ) -> str:
        """Run a program, and return what it printed. A failure raises, with the last lines of its errors."""
        name = Path(program).name
        found = shutil.which(program, path=os.pathsep.join(str(self.path(folder)) for folder in _PROGRAM_FOLDERS))
        if found is None:
            raise DsaEdgeError(f"{program} is not installed.")
        try:
            result = subprocess.run(
                [found, *words],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=timeout_s,
                pass_fds=keep_open,
            )
        except subprocess.TimeoutExpired as error:
            raise DsaEdgeError(f"{name} did not finish within {timeout_s:g} s.") from error
        if result.returncode:
            said = "\n".join(result.stderr.strip().splitlines()[-_LAST_LINES:])
            said = re.sub(r"^Error: ", "", said, flags=re.MULTILINE)
            raise DsaEdgeError(said or f"{name} failed with status {result.returncode}.")
        return result.stdout

    def run_software(self, software: Path, *words: str | Path, **options: Any) -> str:
        """Run `dsa-edge` as it is installed in a folder of software."""
        return self.run(software / "venv/bin/python", "-I", "-m", "dsa_edge", *words, **options)

    def flush(self, folder: Path) -> None:
        """Write the folder's whole file system to the disk. A venv has too many files to sync singly on an SD card."""
        self.run("sync", "--file-system", folder)


class VersionRecord(BaseModel):
    """A version's `version.json`. Unknown keys are ignored, since a rollback has an older release read it."""

    previous: int
    deployed: str


@dataclass(frozen=True)
class Version:
    number: int
    software: Path
    bundle: Path
    record: VersionRecord

    @property
    def software_id(self) -> str:
        return self.software.name.partition("-")[2]

    @property
    def software_version(self) -> str:
        found = self.software.glob("venv/lib/python*/site-packages/dsa_edge-*.dist-info")
        return next((path.stem.partition("-")[2] for path in found), "unknown")

    def __str__(self) -> str:
        return f"version {self.number} (dsa-edge {self.software_version}, bundle {bundles.identify(self.bundle)})"


class Layout:
    def __init__(self, host: Host) -> None:
        self._host = host
        self.home = host.path(HOME)

    @property
    def current_number(self) -> int:
        """The number of the version that starts, or 0 before one is accepted."""
        link = self.home / "current"
        if not os.path.lexists(link):
            return 0
        match = link.is_symlink() and re.fullmatch(r"versions/(\d+)", str(link.readlink()))
        if not match:
            raise DsaEdgeError(f"{link} is not a link that `dsa-edge deploy` made. Move it away.")
        return int(match[1])

    def current(self) -> Version | None:
        return self._read(self.current_number)

    def previous(self) -> Version | None:
        current = self.current()
        return current and self._read(current.record.previous)

    def foreign_entries(self) -> list[str]:
        """List those of `venv` and `bundle` that were put there by hand."""
        return [name for name in ENTRIES if os.path.lexists(self.home / name) and not self._is_linked(name)]

    def numbered(self, kind: str) -> list[tuple[int, Path]]:
        """List our folders of one kind, oldest first. Anything else there is somebody's own, and is never touched."""
        found = (path for path in (self.home / kind).glob("*") if _is_ours(path))
        return sorted((int(path.name.partition("-")[0]), path) for path in found)

    def latest_folder_of(self, bundle_id: str) -> Path | None:
        """Find the folder, live or kept, in which a model last was on this board."""
        folders = sorted(self.numbered("kept") + self.numbered("bundles"))
        accepted = [path for number, path in folders if number <= self.current_number]
        return next((path for path in reversed(accepted) if path.name.endswith(bundle_id)), None)

    def new_folder(self, kind: str, identifier: str) -> Path:
        """Make an empty folder for the next version."""
        folder = self.home / kind / f"{self.current_number + 1}-{identifier}"
        folder.mkdir(parents=True)
        return folder

    def add(self, software: Path, bundle: Path) -> Version:
        """Write the next version whole to the disk. It is not yet the one that starts."""
        previous = self.current_number
        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        version = Version(previous + 1, software, bundle, VersionRecord(previous=previous, deployed=now))
        folder = self.home / "versions" / str(version.number)
        folder.mkdir(parents=True)
        (folder / "venv").symlink_to(f"../../software/{software.name}/venv")
        (folder / "bundle").symlink_to(f"../../bundles/{bundle.name}")
        (folder / _RECORD).write_text(version.record.model_dump_json())
        self._host.flush(self.home)
        return version

    def switch(self, number: int) -> None:
        replace_with_link(self.home / "current", f"versions/{number}")

    def link_entries(self) -> None:
        """Lead `venv` and `bundle` through `current`. On a new board that is an empty version 0."""
        if not self.current_number:
            (self.home / "versions/0").mkdir(parents=True, exist_ok=True)
            self.switch(0)
        for name in ENTRIES:
            if not self._is_linked(name):
                replace_with_link(self.home / name, f"current/{name}")

    def prune(self) -> None:
        """Delete all but the current version and the previous one. It may be cut short, and run again."""
        number = self.current_number
        live = [version for version in (self.current(), self.previous()) if version]
        for made_for, folder in self.numbered("bundles"):
            if made_for > number:  # it holds only copies
                shutil.rmtree(folder)
            elif folder not in (version.bundle for version in live):
                bundles.retire(folder, self.home / "kept" / folder.name, [version.bundle for version in live])
        for _, folder in self.numbered("software"):
            if folder not in (version.software for version in live):
                shutil.rmtree(folder)
        for made_for, folder in self.numbered("versions"):
            if made_for not in (number, *(version.number for version in live)):
                shutil.rmtree(folder)
        for name in ("current", *ENTRIES):
            shutil.rmtree(self.home / f".{name}.partial", ignore_errors=True)

    @contextmanager
    def locked(self) -> Iterator[int]:
        """Hold the lock, and yield its descriptor. Only root can open it, so no other user can hold an update up."""
        self.home.mkdir(parents=True, exist_ok=True)
        deadline = time.monotonic() + LOCK_WAIT_S
        lock = os.open(self._host.path(LOCK), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            while True:
                with suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                if time.monotonic() > deadline:
                    raise DsaEdgeError("Another `dsa-edge deploy` is running. Wait for it to end.")
                time.sleep(0.05)
            yield lock
        finally:
            os.close(lock)

    def _is_linked(self, name: str) -> bool:
        return (self.home / name).is_symlink() and (self.home / name).readlink() == Path("current", name)

    def _read(self, number: int) -> Version | None:
        if number == 0:
            return None
        folder = self.home / "versions" / str(number)
        try:
            record = VersionRecord.model_validate_json((folder / _RECORD).read_bytes())
            software = self.home / "software" / (folder / "venv").readlink().parent.name
            bundle = self.home / "bundles" / (folder / "bundle").readlink().name
        except (OSError, ValidationError) as error:
            cause = explain(error) if isinstance(error, ValidationError) else error
            raise DsaEdgeError(f"{folder} is damaged ({cause}). Move {self.home} away, and install again.") from error
        return Version(number, software, bundle, record)


def _is_ours(folder: Path) -> bool:
    if folder.is_symlink() or not folder.is_dir():
        return False
    if folder.parent.name == "versions":
        return folder.name.isdecimal() and all(path.is_symlink() or path.name == _RECORD for path in folder.iterdir())
    return bool(re.fullmatch(rf"\d+-([0-9a-f]{{12}}|{ADOPTED}|{bundles.UNKNOWN})", folder.name))
