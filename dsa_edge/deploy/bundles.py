"""A bundle's folder: the files that `export` sealed, and the user's beside them, such as profiles and policies.

Names are relative to that folder. A symbolic link is never followed.
"""

import os
import shutil
import stat
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from dsa_edge.bundle.sealed import file_digest, short_id
from dsa_edge.bundle.store import ADAPTERS_FOLDER, BUNDLE, PROFILES_FOLDER
from dsa_edge.errors import DsaEdgeError
from dsa_edge.files import PARTIAL, sync

UNKNOWN = "unknown"

Stamps = dict[Path, tuple[int, int]]  # each name's inode and time of modification

_IGNORED = (PARTIAL, "._")  # unfinished writes, and what macOS puts on a USB stick
_WIDEST_MODE = 0o755  # of what comes from outside. A FAT stick shows every file as 0777


def identify(folder: Path) -> str:
    """Read a bundle's id from its manifest alone. A damaged bundle must not keep a board from being updated."""
    with suppress(DsaEdgeError):
        return short_id(BUNDLE.read_index(folder))
    return UNKNOWN


def source_of(folder: Path) -> str:
    """Read the digest of a bundle's source from its manifest alone. Without one, the bundle's id stands for it."""
    with suppress(DsaEdgeError, KeyError):
        return str(BUNDLE.read_index(folder)["source"]["sha256"])
    return identify(folder)


def sealed(folder: Path) -> set[Path]:
    """List the manifest and the files that it lists. For a damaged manifest, all that it might list."""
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


def user_files(folder: Path) -> list[Path]:
    """List the files, links and folders that are not sealed, each folder before its contents."""
    found = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(_IGNORED)]
        paths = [Path(parent, name) for name in folders + files if not name.startswith(_IGNORED)]
        found += [path.relative_to(folder) for path in paths if path.is_symlink() or path.is_dir() or path.is_file()]
    return sorted(set(found) - sealed(folder))


def is_engine(name: Path) -> bool:
    return str(name) in BUNDLE.derived


def fits_one_model(name: Path) -> bool:
    return name.parts[0] == PROFILES_FOLDER or is_adapter(name) or is_engine(name)


def is_adapter(name: Path) -> bool:
    """Whether it is an adapter, which fits every bundle of one source."""
    return name.parent == Path(ADAPTERS_FOLDER) and name.suffix == ".npz"


def is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def is_private(path: Path) -> bool:
    return not path.lstat().st_mode & stat.S_IROTH


def fingerprint(folder: Path, name: Path) -> str | None:
    """Digest a file's bytes, or say where a link leads. None for a folder, or if there is nothing of that name."""
    path = folder / name
    if path.is_symlink():
        return f"link to {_destination(folder, name)}"
    return file_digest(path) if path.is_file() else None


def carry(source: Path, target: Path, name: Path) -> None:
    """Give `target` one of the board's files as it is. A hard link keeps its mode and owner, and shares later edits."""
    old = source / name
    new = target / name
    if is_folder(old):
        new.mkdir(exist_ok=True)
        copy_access(old, new)
        return
    new.unlink(missing_ok=True)
    if old.is_symlink():
        _copy_link(source, target, name)
        return
    try:
        os.link(old, new)
    except OSError:  # another file system
        _copy_bytes(old, new)
        copy_access(old, new)


def bring(source: Path, target: Path, name: Path, reader: int) -> None:
    """Copy a file from outside the board's versions. What is private stays so, and belongs to the user `reader`."""
    old = source / name
    new = target / name
    if old.is_symlink():
        new.unlink(missing_ok=True)
        _copy_link(source, target, name)
        return
    replaced = new.lstat() if os.path.lexists(new) and is_private(new) else None
    if old.is_dir():
        new.mkdir()
    else:
        new.unlink(missing_ok=True)
        _copy_bytes(old, new)
    status = old.stat()
    os.utime(new, ns=(status.st_atime_ns, status.st_mtime_ns))
    mode = status.st_mode & _WIDEST_MODE
    if any(is_private(source / folder) and not is_private(target / folder) for folder in name.parents[:-1]):
        mode &= stat.S_IRWXU  # its folder hid it, and the board's folder of that name would not
    if replaced:
        os.chown(new, replaced.st_uid, replaced.st_gid)
    elif not mode & stat.S_IROTH:
        os.chown(new, reader, -1)
    new.chmod(stat.S_IMODE(replaced.st_mode) if replaced else mode)


def copy_access(old: Path, new: Path) -> None:
    """Copy an owner, a mode, an access list and times."""
    status = old.stat()
    os.chown(new, status.st_uid, status.st_gid)
    shutil.copystat(old, new)


def stamps(folder: Path) -> Stamps:
    statuses = {name: (folder / name).lstat() for name in user_files(folder)}
    return {name: (status.st_ino, status.st_mtime_ns) for name, status in statuses.items()}


def catch_up(source: Path, target: Path, before: Stamps) -> None:
    """Repeat in `target` what was written, replaced or deleted in `source` since its stamps were `before`."""
    after = stamps(source)
    same_model = identify(source) == identify(target)
    changed = {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)}
    same_source = source_of(source) == source_of(target)
    unfit = {name for name in changed if fits_one_model(name) and not (same_source if is_adapter(name) else same_model)}
    changed -= unfit | sealed(target)
    for name in sorted(changed, reverse=True):
        if not is_folder(target / name):
            (target / name).unlink(missing_ok=True)
        elif not is_folder(source / name):
            shutil.rmtree(target / name)
    for name in sorted(changed & after.keys()):
        carry(source, target, name)


def retire(folder: Path, kept: Path, live: Collection[Path]) -> None:
    """Delete a bundle. The user's files go to `kept`, except those that one of the `live` bundles has too."""
    same_model = [other for other in live if identify(other) == identify(folder)]
    precious = set[Path]()
    for name in user_files(folder):
        mine = None if is_engine(name) else fingerprint(folder, name)
        if mine and all(fingerprint(other, name) != mine for other in (same_model if fits_one_model(name) else live)):
            precious.update([name, *name.parents])
    if precious or not same_model:  # An empty folder records that the model ended with no profile.
        kept.mkdir(parents=True, exist_ok=True)
        for name in sorted(precious):
            carry(folder, kept, name)
        for path in (*(kept / name for name in precious), kept.parent, kept.parent.parent):
            if not path.is_symlink():
                sync(path)
    for name in sealed(folder) - {Path(BUNDLE.index)}:  # first, while the manifest tells them from the others
        (folder / name).unlink(missing_ok=True)
    shutil.rmtree(folder)


def _copy_bytes(old: Path, new: Path) -> None:
    new.touch(0o600)  # so that nobody else can open it before it has its mode
    shutil.copyfile(old, new)


def _copy_link(source: Path, target: Path, name: Path) -> None:
    """Copy a link. Its text changes only if it would lead elsewhere from the new folder."""
    text = (source / name).readlink()
    destination = _destination(source, name)
    if _lead(target, name, text) != destination:
        text = destination if destination.is_absolute() else Path(os.path.relpath(destination, name.parent))
    (target / name).symlink_to(text)


def _destination(folder: Path, name: Path) -> Path:
    return _lead(folder, name, (folder / name).readlink())


def _lead(folder: Path, name: Path, text: Path) -> Path:
    """Find where a link with that text leads: relative to the folder if it stays inside, and else absolute."""
    folder = folder.resolve()
    path = Path(os.path.normpath(folder / name.parent / text))
    return path.relative_to(folder) if path.is_relative_to(folder) else path
