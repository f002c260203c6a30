"""Files that a user adds to a bundle, each under a name: profiles and adapters."""

import re
import shutil
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dsa_edge.bundle.store import Bundle
from dsa_edge.errors import DsaEdgeError
from dsa_edge.files import PARTIAL, clear_partial, write_file

DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, TypeError, AttributeError, RuntimeError)
_SUFFIX = ".npz"


@dataclass(frozen=True)
class AddedFiles:
    """One kind of such files. The methods take the bundle's folder."""

    folder: str
    noun: str  # which is its command too
    article: str = "a"

    def path(self, bundle: Path, name: str) -> Path:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name):
            raise DsaEdgeError(
                f"{name[:80]!r} cannot name {self.article} {self.noun} in {bundle / self.folder}. "
                "Use up to 64 letters, digits, - and _."
            )
        return bundle / self.folder / f"{name}{_SUFFIX}"

    def names(self, bundle: Path) -> list[str]:
        return sorted(path.stem for path in (bundle / self.folder).glob(f"[!.]*{_SUFFIX}"))

    def existing(self, bundle: Path, name: str) -> Path:
        if not (path := self.path(bundle, name)).is_file():
            names = ", ".join(self.names(bundle))
            fix = f"Choose one of {names}" if names else f"Make one with `dsa-edge {self.noun} add`"
            raise DsaEdgeError(f"{bundle} has no {self.noun} {name!r}. {fix}.")
        return path

    def check_free(self, bundle: Path, name: str, replace: bool) -> None:
        if self.path(bundle, name).exists() and not replace:
            raise DsaEdgeError(
                f"{bundle} already has {self.article} {self.noun} {name}. Choose another name, or add --replace."
            )

    def write(self, bundle: Bundle, name: str, data: bytes) -> None:
        bundle.check_in_place()
        try:
            write_file(self.path(bundle.path, name), data)
        finally:
            self._tidy(bundle.path)

    def remove(self, bundle: Path, name: str) -> None:
        try:
            self.existing(bundle, name).unlink()
        finally:
            self._tidy(bundle)

    def copy_all(self, old: Path, new: Path) -> None:
        """Copies whatever the folder holds, usable or not."""
        if (old / self.folder).is_dir():
            unfinished = shutil.ignore_patterns(f"{PARTIAL}*")
            shutil.copytree(old / self.folder, new / self.folder, symlinks=True, ignore=unfinished)

    def are_all_from(self, bundle: Path, other: Path, origin: Callable[[Path], object]) -> bool:
        """Whether each of a bundle's files has a namesake in the other with the same `origin`."""
        for path in (bundle / self.folder).glob("*"):
            namesake = other / self.folder / path.name
            if not path.name.startswith(PARTIAL) and not (namesake.exists() and origin(path) == origin(namesake)):
                return False
        return True

    def faults(self, bundle: Bundle, read: Callable[[Bundle, str], object]) -> dict[str, str]:
        """Says why `read` refuses each one that it does."""
        faults = {}
        for name in self.names(bundle.path):
            try:
                read(bundle, name)
            except DsaEdgeError as error:
                faults[name] = str(error)
        return faults

    def _tidy(self, bundle: Path) -> None:
        """Clears what an interrupted write left, and the folder once it is empty."""
        clear_partial(bundle / self.folder)
        with suppress(OSError):  # while it holds others
            (bundle / self.folder).rmdir()


def content_of(path: Path) -> object:
    return path.read_bytes() if path.is_file() else path.resolve()
