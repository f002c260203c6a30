"""Where the board's files are, and the reading of one value from them."""

import os
from pathlib import Path


def board_root() -> Path:
    """`/`, unless DSA_EDGE_ROOT names a host's files as a container mounts them, or a simulated board."""
    return Path(os.environ.get("DSA_EDGE_ROOT") or "/")


def read_word(path: Path) -> str | None:
    """None where there is no answer. A powered-down zone fails its read, and buffered readers retry or hang on that."""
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
