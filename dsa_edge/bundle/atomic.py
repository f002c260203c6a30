"""Folders that appear whole or not at all, even when the power fails."""

import ctypes
import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dsa_edge.errors import DsaEdgeError
from dsa_edge.files import sync

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


@contextmanager
def staged_folder(target: Path) -> Iterator[Path]:
    """Yields an empty folder, which takes `target`'s place if the block ends without an error.

    It lies in a hidden, locked sibling of `target`. The next writer clears one that a killed
    process left behind.
    """
    target = target.resolve()
    scratch = target.with_name(f".{target.name}.partial")
    staged = scratch / "new"
    previous = scratch / "previous"
    scratch.mkdir(parents=True, exist_ok=True)
    with _locked(scratch, target):
        try:
            _restore(previous, target)
            for leftover in (staged, previous):
                shutil.rmtree(leftover, ignore_errors=True)
            staged.mkdir()
            yield staged
            for path in (*staged.iterdir(), staged):
                sync(path)
            if not target.exists():
                staged.rename(target)
            elif not _exchange(staged, target):
                target.rename(previous)
                staged.rename(target)
            sync(target.parent)
        finally:
            _restore(previous, target)
            shutil.rmtree(scratch, ignore_errors=True)


def replace_with_link(path: Path, target: str) -> None:
    """Makes `path` a symbolic link in one step. A folder that was there is deleted afterwards."""
    scratch = path.with_name(f".{path.name}.partial")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    (link := scratch / "link").symlink_to(target)
    sync(scratch)
    if path.is_symlink() or not path.is_dir():
        link.replace(path)
    elif not _exchange(link, path):
        raise DsaEdgeError(f"The folder {path} cannot be swapped for a link in one step. Is it a mount point?")
    sync(path.parent)
    shutil.rmtree(scratch)


@contextmanager
def _locked(scratch: Path, target: Path) -> Iterator[None]:
    with (scratch / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise DsaEdgeError(
                f"Another process is writing {target}. Wait for it, or give -o another folder."
            ) from error
        yield


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step. Returns False where the system cannot, as on macOS and NFS."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    return swap is not None and swap(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0


def _restore(previous: Path, target: Path) -> None:
    """Undoes a swap by two renames that stopped between them."""
    if previous.exists() and not target.exists():
        previous.rename(target)
