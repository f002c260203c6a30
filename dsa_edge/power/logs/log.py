"""The power log's file: CSV that is appended to, bounded in size, and whole after a full disk."""

import csv
import fcntl
import io
import logging
import os
import stat
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from dsa_edge.errors import DsaEdgeError

DEFAULT_MAX_BYTES = 32_000_000
RAIL_SUFFIX = "_w"
START = "start"  # the decision that opens each run. Nothing is integrated across it
ROWS_LOST = "rows were lost"  # how the reason ends of a start within a run
CAP = "cap"  # the decision that states a run's cap, with a reason such as `15 W on VDD_IN`
WARNING = "warning"  # the decision of a row whose reason is a warning
MEMORY_CAP = "memory_cap_mhz"  # a column that the oldest logs lack

logger = logging.getLogger(__name__)


def columns(rails: Iterable[str]) -> list[str]:
    by_rail = [name + RAIL_SUFFIX for name in rails]
    work = ["gpu_mhz", MEMORY_CAP, "mode", "temperature_c", "activation_rate", "tokens"]
    return ["time_s", "utc", *by_rail, "total_w", *work, "source", "decision", "reason"]


def older_part(path: Path) -> Path:
    """Where the log at `path` goes when it is full."""
    return Path(f"{path.resolve()}.1")


def _line(cells: Iterable[str | float | None]) -> bytes:
    """A spreadsheet would run text that starts like a formula."""

    def cell(value: str | float | None) -> str | float | None:
        if not isinstance(value, str):
            return None if value is None else round(value, 3)
        text = " ".join(value.split())
        return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(map(cell, cells))
    return text.getvalue().encode()


class LogFile:
    """At half of `max_bytes`, the file becomes NAME.1 and a new one begins. A file keeps the columns that it has.

    A new file repeats the run's cap, since the row that stated it is lost at the next turn.
    """

    def __init__(self, path: Path, names: Sequence[str], max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self._path, self._max_bytes, self._dropped = path, max_bytes, 0
        self._cap: Mapping[str, str | float | None] | None = None
        self._layouts = names, [name for name in names if name != MEMORY_CAP]
        try:
            self._descriptor = self._open()
        except OSError as error:
            raise DsaEdgeError(f"Cannot write the power log {path}: {error.strerror}. Check the path.") from error

    def write(self, row: Mapping[str, str | float | None]) -> None:
        """A row that does not fit on the disk is dropped whole, and the next is tried again."""
        notice = {"time_s": row["time_s"], "decision": START, "reason": f"{self._dropped} {ROWS_LOST}"}
        try:
            self._append([notice, row] if self._dropped else [row])
            self._dropped = 0
        except OSError as error:
            if not self._dropped:
                logger.warning("The power log %s is losing rows: %s.", self._path, error.strerror)
            self._dropped += 1
        if row.get("decision") == CAP:
            self._cap = row

    def close(self) -> None:
        os.close(self._descriptor)

    def _open(self) -> int:
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o666)
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise DsaEdgeError(f"The power log {self._path} is not a regular file. Name one.")
            headers = {_line(names): names for names in self._layouts}
            if not (header := next((h for h in headers if h.startswith(os.pread(descriptor, len(h), 0))), None)):
                raise DsaEdgeError(f"{self._path} exists, and is not a power log of this board. Name another file.")
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BaseException as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                raise DsaEdgeError(f"Another process is logging to {self._path}. Name another file.") from error
            raise
        self._names, self._header = headers[header], header
        return descriptor

    def _append(self, rows: Sequence[Mapping[str, str | float | None]]) -> None:
        def lines() -> bytes:
            return b"".join(_line(map(row.get, self._names)) for row in rows)

        size, line = os.fstat(self._descriptor).st_size, lines()
        if size > len(self._header) and size + len(line) > self._max_bytes // 2:
            with suppress(FileNotFoundError):  # moved already, by a turn whose new file could not be made
                self._path.resolve().replace(older_part(self._path))
            full, self._descriptor, size = self._descriptor, self._open(), 0
            os.close(full)
            if self._cap:
                rows = [{**self._cap, "time_s": rows[0]["time_s"], "utc": rows[0].get("utc")}, *rows]
            line = lines()  # in the new file's columns
        if size < len(self._header):
            line = self._header[size:] + line
        elif os.pread(self._descriptor, 1, size - 1) != b"\n":  # the power failed in mid-line
            line = b"\n" + line
        try:
            while line:
                line = line[os.write(self._descriptor, line) :]
        except OSError:
            os.ftruncate(self._descriptor, size)
            raise
