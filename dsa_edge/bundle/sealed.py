"""Folders whose index file carries a format version and a checksum of everything in them."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

from pydantic import ValidationError

from dsa_edge.bundle.lift import Content, lift_index
from dsa_edge.errors import DsaEdgeError, explain
from dsa_edge.files import PARTIAL


@dataclass(frozen=True)
class FolderFormat(Generic[Content]):
    noun: str
    command: str  # the command that writes such a folder
    index: str
    version: int  # the newest
    content: type[Content]
    members: frozenset[str]  # every name that may appear in the index
    derived: frozenset[str] = frozenset()  # files added later, which can be made again
    folders: frozenset[str] = frozenset()  # added later, for files that only their user can make again

    def seal(self, folder: Path, content: Content) -> None:
        """Writes the index for the files now in `folder`."""
        files = {
            path.name: {"bytes": path.stat().st_size, "sha256": file_digest(path)} for path in sorted(folder.iterdir())
        }
        index = {"format_version": self.version, **content.model_dump(mode="json"), "files": files}
        text = json.dumps({**index, "checksum": _index_digest(index)}, indent=2)
        (folder / self.index).write_text(text + "\n", encoding="utf-8")

    def open(self, folder: Path) -> tuple[Content, dict[str, int]]:
        """Verifies every byte. Returns the index's content, and the size of each file that it lists."""
        index = self._read_index(folder)
        files = index.pop("files")
        self._check_files(folder, files, self.members.__contains__)
        try:
            content = self.content.model_validate(lift_index(index))
        except ValidationError as error:
            raise self._damaged(folder / self.index, f"is invalid ({explain(error)})") from error
        return content, {name: file["bytes"] for name, file in files.items()}

    def read_index(self, folder: Path) -> dict[str, Any]:
        """Reads the index alone, with its own checksum verified. Its format may be newer than this release."""
        return self._read_index(folder, any_version=True)

    def verify(self, folder: Path) -> None:
        """Verifies every byte, also of a newer format, without interpreting any."""
        self._check_files(folder, self.read_index(folder)["files"], lambda name: "/" not in name)

    @contextmanager
    def unchanged(self, folder: Path) -> Iterator[None]:
        """Fails if a file is written or replaced during the block, so that what it reads is what it verified."""
        before = self._stamps(folder)
        try:
            yield
        finally:  # also in place of whatever a parser made of half a file
            if changed := [name for name, stamp in self._stamps(folder).items() if stamp != before[name]]:
                raise DsaEdgeError(f"{folder / changed[0]} changed while it was read. Start again once it is whole.")

    def check_replaceable(self, folder: Path, kept: Collection[str] = ()) -> None:
        """Refuses to replace anything but an empty folder or one of this format. The caller carries over `kept`."""
        if not folder.exists():
            return
        if not folder.is_dir():
            raise DsaEdgeError(f"{folder} is a file. Give -o the name of a folder.")
        names = {path.name for path in folder.iterdir() if not path.name.startswith(PARTIAL)}
        hollow = {name for name in names & self.folders if _holds_nothing(folder / name)}
        foreign = names - self.members - self.derived - hollow - {self.index, *kept} if self.index in names else names
        if foreign:
            raise DsaEdgeError(
                f"{folder} holds {min(foreign)}, which replacing the folder would lose. "
                "Move it away, or give -o another folder."
            )

    def _stamps(self, folder: Path) -> dict[str, tuple[int, ...] | None]:
        return {name: _stamp(folder / name) for name in (self.index, *sorted(self.members))}

    def _check_files(self, folder: Path, files: dict[str, Any], belongs: Callable[[str], bool]) -> None:
        for name, expected in files.items():
            path = folder / name
            if not belongs(name):
                raise self._damaged(folder / self.index, f"lists the foreign file {name!r}")
            if not path.is_file():
                raise self._damaged(path, "is missing")
            if (size := path.stat().st_size) != expected["bytes"]:
                raise self._damaged(path, f"has {size:,} bytes, not {expected['bytes']:,}: cut or altered")
            if file_digest(path) != expected["sha256"]:
                raise self._damaged(path, "was altered: its checksum differs")

    def _read_index(self, folder: Path, any_version: bool = False) -> dict[str, Any]:
        path = folder / self.index
        if not path.is_file():
            cause = f"it has no {self.index}" if folder.is_dir() else "there is no such folder"
            raise DsaEdgeError(f"{folder} is not a {self.noun}: {cause}. Make one with `dsa-edge {self.command}`.")
        try:
            index = json.loads(path.read_bytes())
        except ValueError as error:
            raise self._damaged(path, f"is cut or is not JSON ({error})") from error
        if not isinstance(index, dict) or not isinstance(index.get("format_version"), int):
            raise self._damaged(path, "has no format version")
        if index["format_version"] > self.version and not any_version:
            raise DsaEdgeError(
                f"{folder} has format version {index['format_version']}, and this release reads up to "
                f"version {self.version}. Upgrade dsa-edge."
            )
        if index.pop("checksum", None) != _index_digest(index):
            raise self._damaged(path, "was altered: its checksum differs")
        return index

    def _damaged(self, path: Path, fault: str) -> DsaEdgeError:
        return DsaEdgeError(f"{path} {fault}. Copy the {self.noun} again, or rerun `dsa-edge {self.command}`.")


def short_id(index: dict[str, Any]) -> str:
    """Returns the start of an index's checksum. That covers every sealed file, and none that was added later."""
    return _index_digest({key: value for key, value in index.items() if key != "checksum"})[:12]


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _holds_nothing(folder: Path) -> bool:
    return folder.is_dir() and all(path.name.startswith(PARTIAL) for path in folder.iterdir())


def _index_digest(index: dict[str, Any]) -> str:
    """Hashes the values alone, so that indentation and line endings are free to change."""
    return hashlib.sha256(json.dumps(index, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    block = memoryview(bytearray(1 << 18))
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(block):
            digest.update(block[:size])
    return digest.hexdigest()
