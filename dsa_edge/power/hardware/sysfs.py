"""Where the board's files are, and the reading of one value from them."""

import os
from pathlib import Path

from dsa_edge.errors import DsaEdgeError

_MOST_LINKS = 40  # in one path, as in the kernel


def board_root() -> Path:
    """Return `/`, or what DSA_EDGE_ROOT names: a host's files as a container mounts them, or a simulated board."""
    return Path(os.environ.get("DSA_EDGE_ROOT") or "/")


def in_root(root: Path, name: str | Path) -> Path:
    """Find the file that the board knows as `name`. Links resolve as they would if `root` were `/`.

    On a Jetson /etc/nvpmodel.conf and /proc/device-tree are absolute links, which would lead out of a mounted root.
    """
    found = root
    left = list(Path(name).parts)
    links = 0
    while left:
        part = left.pop(0)
        if part.startswith("/"):
            found = root
        elif part == "..":
            found = root if found == root else found.parent
        elif not os.path.islink(found / part):  # noqa: PTH114 (Path's own raises in a folder that is closed to us)
            found /= part
        elif links == _MOST_LINKS:
            raise DsaEdgeError(f"The links of {name} under {root} form a loop. Correct them.")
        else:
            links += 1
            left[:0] = (found / part).readlink().parts
    return found


def read_word(path: Path) -> str | None:
    """Read a value, or None. A powered-down zone fails its read, and buffered readers retry or hang on that."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.read(descriptor, 4096).decode(errors="replace").strip() or None
        finally:
            os.close(descriptor)
    except OSError:
        return None


def read_number(path: Path) -> int | None:
    word = read_word(path) or ""
    return int(word) if word.removeprefix("-").isdecimal() else None
