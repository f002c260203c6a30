"""The files that ship with the package, the reading of users' text files, and a safe write."""

import os
import tempfile
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from dsa_edge.errors import DsaEdgeError, explain

Line = TypeVar("Line", bound=BaseModel)

DATA = Path(__file__).parent / "data"
KERNEL_SOURCES = DATA / "plugins"
RECIPES = DATA / "export"
DEFAULT_RECIPE = "balanced"
MAX_TEXT_BYTES = 32 << 20
PARTIAL = ".partial-"  # begins the name of what a power cut may leave of `write_file`


def read_text(path: Path, limit: int = MAX_TEXT_BYTES, allow_nul: bool = False) -> str:
    """Read a UTF-8 file, with any line endings and with or without a byte order mark."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(limit + 1)
    except UnicodeDecodeError as error:
        raise DsaEdgeError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except OSError as error:
        raise DsaEdgeError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(text.encode()) > limit:
        raise DsaEdgeError(f"{path} is over the limit of {limit >> 20} MiB. Pass a sample of it.")
    if "\0" in text and not allow_nul:
        raise DsaEdgeError(f"{path} holds NUL bytes, so it is binary or UTF-16. Save it as UTF-8 text.")
    return text


class _Loader(yaml.SafeLoader):
    """PyYAML keeps the last of two equal keys; here they are an error."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> Any:
    try:
        return yaml.load(read_text(path, limit=1 << 20), _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise DsaEdgeError(f"{path} is not valid YAML: {' '.join(str(error).split())}. Correct it.") from error


def write_file(path: Path, data: bytes) -> None:
    """It appears whole or not at all, even when the power fails."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=PARTIAL) as scratch:
        staged = Path(scratch) / path.name
        staged.write_bytes(data)
        sync(staged)
        staged.replace(path)
    sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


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
