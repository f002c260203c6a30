"""A kit, as devices/make-kit.sh writes it: verifying its software, and installing that."""

import hashlib
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from dsa_edge.bundle.store import BUNDLE
from dsa_edge.deploy.layout import Host
from dsa_edge.errors import DsaEdgeError
from dsa_edge.files import read_text

_INSTALLER_FILES = ("install.sh", "requirements.txt", "target")
_INSTALL_TIMEOUT_S = 1800
_BYTECODE_FACTOR = 1.5  # pip compiles what it unpacks
_SAY_TARGET = "import platform, sys; print('%d.%d' % sys.version_info[:2], platform.machine())"


def is_kit(folder: Path) -> bool:
    """Whether a folder is a kit, whole or not. A bundle is none, whatever files its user has put in it."""
    has_parts = (folder / "wheels").is_dir() or (folder / "install.sh").is_file()
    return has_parts and ((folder / "bundle").is_dir() or not (folder / BUNDLE.index).exists())


@dataclass(frozen=True)
class Kit:
    folder: Path
    wheels: list[Path]
    software_id: str  # of the wheels' contents, so a kit that is made again from the same source has the same
    installed_bytes: int

    @classmethod
    def open(cls, folder: Path) -> "Kit":
        if not is_kit(folder):
            raise DsaEdgeError(f"{folder} is not a kit. Make one with devices/make-kit.sh, and name its folder.")
        wheels = sorted(folder.glob("wheels/[!.]*.whl"))
        missing = [name for name in _INSTALLER_FILES if not (folder / name).is_file()]
        if missing or not any(wheel.name.startswith("dsa_edge-") for wheel in wheels):
            raise DsaEdgeError(f"{folder} lacks {missing[0] if missing else 'its dsa_edge wheel'}. Copy the kit again.")
        if absent := _absent_wheels(folder, wheels):
            raise DsaEdgeError(f"{folder} lacks the wheel of {', '.join(absent)}. Copy the kit again.")
        digest = hashlib.sha256((folder / "requirements.txt").read_bytes())
        unpacked = 0
        for wheel in wheels:
            with _opened(wheel) as archive:
                digest.update(repr(sorted((entry.filename, entry.CRC) for entry in archive.infolist())).encode())
                unpacked += sum(entry.file_size for entry in archive.infolist())
        return cls(folder, wheels, digest.hexdigest()[:12], round(unpacked * _BYTECODE_FACTOR))

    @property
    def bundle(self) -> Path:
        return self.folder / "bundle"

    def verify(self, host: Host) -> None:
        """Check that the kit is for the board's Python, and every file of every wheel against its CRC."""
        python = os.environ.get("PYTHON") or host.path("/usr/bin/python3")  # as install.sh chooses it
        if Path(python).exists():
            wanted = read_text(self.folder / "target").strip()
            found = host.run(python, "-c", _SAY_TARGET).strip()
            if found != wanted:
                raise DsaEdgeError(
                    f"{self.folder} is for Python {wanted}, and {python} is {found}. Make the kit for this JetPack."
                )
        for wheel in self.wheels:
            with _opened(wheel) as archive:
                if name := archive.testzip():
                    raise zipfile.BadZipFile(f"{name} fails its checksum")

    def install(self, host: Host, folder: Path, lock: int) -> None:
        """Make `venv` in `folder`, with the kit's own installer. That holds the lock too, since it may outlive us."""
        for name in _INSTALLER_FILES:
            shutil.copyfile(self.folder / name, folder / name)
        (folder / "wheels").symlink_to(self.folder.resolve() / "wheels")
        try:
            host.run("bash", folder / "install.sh", timeout_s=_INSTALL_TIMEOUT_S, keep_open=[lock])
        except DsaEdgeError as error:
            raise DsaEdgeError(f"The software in {self.folder} did not install: {error}") from error
        (folder / "wheels").unlink()


def _absent_wheels(folder: Path, wheels: list[Path]) -> list[str]:
    """List what the installer will ask for and not find. Each requirement is a name, or a name and its version."""
    lines = (line.partition("#")[0].strip() for line in read_text(folder / "requirements.txt").splitlines())
    required = [line for line in lines if line]
    if "dsa-edge" not in required:
        raise DsaEdgeError(f"{folder / 'requirements.txt'} does not name dsa-edge. Copy the kit again.")
    if "wheels/pip-" in read_text(folder / "install.sh"):
        required.append("pip")
    present = set()
    for wheel in wheels:
        name, _, rest = wheel.name.partition("-")
        present |= {_normalized(name), _normalized(f"{name}=={rest.partition('-')[0]}")}
    return [requirement for requirement in required if _normalized(requirement) not in present]


def _normalized(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", requirement).lower()


@contextmanager
def _opened(wheel: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(wheel) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OSError) as error:
        raise DsaEdgeError(f"{wheel} is damaged ({error}). Copy the kit again.") from error
