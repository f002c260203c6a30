"""The files of a bundle that `export` sealed: naming them, copying them, and dropping them from the page cache."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from dsa_edge.bundle.sealed import short_id
from dsa_edge.bundle.store import BUNDLE
from dsa_edge.errors import DsaEdgeError

UNKNOWN = "unknown"


def identify(folder: Path) -> str:
    """The bundle's id, from its manifest alone. A damaged bundle must not keep a board from being updated."""
    with suppress(DsaEdgeError):
        return short_id(BUNDLE.read_index(folder))
    return UNKNOWN


def sealed(folder: Path) -> set[Path]:
    """The manifest and the files that it lists. For a damaged manifest, all that it might list."""
    names = set(BUNDLE.members)
    with suppress(DsaEdgeError):
        names = {name for name in BUNDLE.read_index(folder)["files"] if "/" not in name}
    return set(map(Path, {BUNDLE.index, *names}))


def copy(source: Path, target: Path, link: bool = False) -> None:
    """Copy the sealed files, so that the service's user can read them. With `link` they take no more room."""
    for name in sealed(source):
        if (source / name).is_file():
            (os.link if link else shutil.copyfile)(source / name, target / name)


def evict(*paths: Path) -> None:
    """Drop files, and those in folders, from the page cache, since a Jetson's GPU cannot take memory from there.

    Linux drops only what has been flushed to the disk.
    """
    for path in paths:
        inside = [Path(parent, name) for parent, _, names in os.walk(path) for name in names]
        for file in (path, *inside):
            with suppress(OSError):
                if file.is_file():
                    with file.open("rb") as opened:
                        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
