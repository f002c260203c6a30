"""The files that ship with the package, the reading of users' text files, and a safe write."""

import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from dsa_edge import strict_yaml
from dsa_edge.errors import DsaEdgeError, explain

Line = TypeVar("Line", bound=BaseModel)

DATA = Path(__file__).parent / "data"
KERNEL_SOURCES = DATA / "plugins"
RECIPES = DATA / "export"
REQUEST_POLICIES = Path(__file__).parent / "serve" / "policies"
DEFAULT_RECIPE = "balanced"
MAX_TEXT_BYTES = 32 << 20
MAX_LINE = 2_000_000  # characters, in a file that is read a line at a time
PARTIAL = ".partial-"  # begins the name of what a power cut may leave of `write_file`


def read_text(path: Path, limit: int = MAX_TEXT_BYTES, allow_nul: bool = False) -> str:
    """Read a UTF-8 file, with any line endings and with or without a byte order mark."""
    return "".join(_read(path, lambda file: file.read(limit + 1), limit, allow_nul))


def read_pieces(path: Path, size: int) -> Iterator[str]:
    """Read a file as `read_text` does, `size` characters at a time."""
    return _read(path, lambda file: file.read(size))


def read_lines(path: Path) -> Iterator[str]:
    """Read a file as `read_text` does, a line at a time. Each line keeps its end."""
    for number, line in enumerate(_read(path, lambda file: file.readline(MAX_LINE + 1)), 1):
        if len(line) > MAX_LINE:
            raise DsaEdgeError(f"{path}, line {number}: it is over the limit of {MAX_LINE:,} characters. Split it.")
        yield line


def _read(
    path: Path, take: Callable[[TextIO], str], limit: int = MAX_TEXT_BYTES, allow_nul: bool = False
) -> Iterator[str]:
    too_long = DsaEdgeError(f"{path} is over the limit of {limit >> 20} MiB. Pass a sample of it.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            if path.stat().st_size > limit:
                raise too_long
            size = 0  # a pipe has none until it is read
            while text := take(file):
                size += len(text.encode())
                if size > limit:
                    raise too_long
                if "\0" in text and not allow_nul:
                    raise DsaEdgeError(f"{path} holds NUL bytes, so it is binary or UTF-16. Save it as UTF-8 text.")
                yield text
    except UnicodeDecodeError as error:
        raise DsaEdgeError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except OSError as error:
        raise DsaEdgeError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_json_value(path: Path) -> Any:
    try:
        return json.loads(read_text(path, limit=1 << 20))
    except (ValueError, RecursionError) as error:
        raise DsaEdgeError(f"{path} is not valid JSON ({error}). Correct it.") from error


def read_yaml(path: Path) -> Any:
    return read_yaml_tree(path)[0]


def read_yaml_tree(path: Path) -> tuple[Any, yaml.Node | None]:
    """Read a file's value, and the tree that knows each part's line."""
    try:
        return strict_yaml.parse(read_text(path, limit=1 << 20))
    except strict_yaml.YamlError as error:
        raise DsaEdgeError(f"{path} is not valid YAML: {error}") from error


def shipped_names(folder: Path) -> list[str]:
    """List the names that stand for a folder's YAML files on the command line."""
    return sorted(path.stem for path in folder.glob("*.yaml"))


def write_file(path: Path, data: bytes) -> None:
    """Write a file so that it appears whole or not at all, even when the power fails."""
    path.parent.mkdir(parents=True, exist_ok=True)
    clear_partial(path.parent)
    with _scratch(path.parent) as scratch:
        staged = scratch / path.name
        staged.write_bytes(data)
        sync(staged)
        staged.replace(path)
    sync(path.parent)


def clear_partial(folder: Path) -> None:
    """Delete what killed writers left in `folder`. A living writer holds a lock on its part, which stays."""
    for leftover in folder.glob(f"{PARTIAL}*"):
        with suppress(OSError), _descriptor(leftover) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if leftover.is_dir():
                shutil.rmtree(leftover)
            else:
                leftover.unlink()


@contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    while True:  # another writer may clear the new folder in the moment before it is locked
        with ExitStack() as stack:
            scratch = Path(tempfile.mkdtemp(dir=folder, prefix=PARTIAL))
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            with suppress(OSError):  # where nothing can be locked, nothing is cleared either
                fcntl.flock(stack.enter_context(_descriptor(scratch)), fcntl.LOCK_SH)
            if scratch.exists():
                yield scratch
                return


@contextmanager
def _descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync(path: Path) -> None:
    with _descriptor(path) as descriptor:
        os.fsync(descriptor)


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dsa-edge"
    return Path(os.environ.get("DSA_EDGE_CACHE") or default)


def read_jsonl(path: Path, kind: type[Line], example: str) -> list[tuple[int, Line]]:
    """Parse a JSONL file, which may not be empty."""
    lines = list(parse_jsonl(path, read_text(path).split("\n"), kind, example))
    if not lines:
        raise DsaEdgeError(f"{path} is empty. A line looks like {example}")
    return lines


def parse_jsonl(path: Path, lines: Iterable[str], kind: type[Line], example: str) -> Iterator[tuple[int, Line]]:
    """Parse the lines of `path` that are not blank, and give each with its number."""
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield number, kind.model_validate_json(line.removesuffix("\n"))
        except ValidationError as error:
            raise DsaEdgeError(f"{path}, line {number}: {explain(error)}. A line looks like {example}") from error
