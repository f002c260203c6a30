"""The files that ship with the package, and the reading of users' text files."""

import os
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from dsa_edge.errors import DsaEdgeError, explain

Line = TypeVar("Line", bound=BaseModel)

DATA = Path(__file__).parent / "data"
KERNEL_SOURCES = DATA / "plugins"
RECIPES = DATA / "export"
DEFAULT_RECIPE = "balanced"
MAX_TEXT_BYTES = 32 << 20


def read_text(path: Path) -> str:
    """Read a UTF-8 file, with any line endings and with or without a byte order mark."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_TEXT_BYTES + 1)
    except UnicodeDecodeError as error:
        raise DsaEdgeError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except OSError as error:
        raise DsaEdgeError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(text.encode()) > MAX_TEXT_BYTES:
        raise DsaEdgeError(f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB. Pass a sample of it.")
    if "\0" in text:
        raise DsaEdgeError(f"{path} holds NUL bytes, so it is binary or UTF-16. Save it as UTF-8 text.")
    return text


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dsa-edge"
    return Path(os.environ.get("DSA_EDGE_CACHE") or default)


def read_jsonl(path: Path, kind: type[Line], example: str) -> list[tuple[int, Line]]:
    """Each line that is not blank, with its number."""
    lines = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            if line.strip():
                lines.append((number, kind.model_validate_json(line)))
        except ValidationError as error:
            raise DsaEdgeError(f"{path}, line {number}: {explain(error)}. A line looks like {example}") from error
    if not lines:
        raise DsaEdgeError(f"{path} is empty. A line looks like {example}")
    return lines
