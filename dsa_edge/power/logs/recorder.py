"""Writing a power log: its CSV file, jtop's samples, and the thread that records them."""

import csv
import fcntl
import io
import json
import logging
import math
import os
import stat
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from datetime import datetime, timezone
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from dsa_edge.errors import DsaEdgeError
from dsa_edge.power.hardware.jetson import Jetson
from dsa_edge.power.hardware.sensors import soc_temperatures, total_watts
from dsa_edge.power.hardware.sysfs import in_root

DEFAULT_MAX_BYTES = 32_000_000
RAIL_SUFFIX = "_w"
START = "start"  # the decision that opens each run. Nothing is integrated across it
ROWS_LOST = "rows were lost"  # how the reason ends of a start within a run
CAP = "cap"  # the decision that states a run's cap, with a reason such as `15 W on VDD_IN`
WARNING = "warning"  # the decision of a row whose reason is a warning
MEMORY_CAP = "memory_cap_mhz"  # a column that the oldest logs lack
BITS = "bits_per_weight"  # and one that those of 0.2.0 lack too


MIN_INTERVAL_S = 0.5  # under this, jtop's client gives up on a real board
_RETRY_S = 1.0, 60.0  # the first wait and the longest


DEFAULT_INTERVAL_S = 0.5
_BACKLOG = 10_000  # notes kept while the disk does not answer
_CLOSE_S = 5.0


Row = Mapping[str, str | float | None]

logger = logging.getLogger(__name__)


def columns(rails: Iterable[str]) -> list[str]:
    by_rail = [name + RAIL_SUFFIX for name in rails]
    work = ["gpu_mhz", MEMORY_CAP, "mode", "temperature_c", "activation_rate", "tokens"]
    return ["time_s", "utc", *by_rail, "total_w", *work, "source", "decision", "reason", BITS]


def older_part(path: Path) -> Path:
    """Return where the log at `path` goes when it is full."""
    return Path(f"{path.resolve()}.1")


def _cell(value: str | float | None) -> str | float | None:
    if not isinstance(value, str):
        return None if value is None else round(value, 3)
    text = " ".join(value.split())
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text  # which a spreadsheet would run as a formula


def _line(cells: Iterable[str | float | None]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(map(_cell, cells))
    return text.getvalue().encode()


class LogFile:
    """A CSV file that is appended to, bounded in size, and whole after a full disk.

    At half of `max_bytes`, the file becomes NAME.1 and a new one begins. A file keeps the columns that it has.
    A new file repeats the run's cap, since the row that stated it is lost at the next turn.
    """

    def __init__(self, path: Path, names: Sequence[str], max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self._path = path
        self._max_bytes = max_bytes
        self._dropped = 0
        self._cap: Row | None = None
        self._layouts = [
            [name for name in names if name not in lacking] for lacking in ((), [BITS], [BITS, MEMORY_CAP])
        ]
        try:
            self._descriptor = self._open()
        except OSError as error:
            raise DsaEdgeError(f"Cannot write the power log {path}: {error.strerror}. Check the path.") from error

    def write(self, row: Row) -> None:
        """Append a row. One that does not fit on the disk is dropped whole, and the next is tried again."""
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
            header = next((line for line in headers if line.startswith(os.pread(descriptor, len(line), 0))), None)
            if header is None:
                raise DsaEdgeError(f"{self._path} exists, and is not a power log of this board. Name another file.")
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BaseException as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                raise DsaEdgeError(f"Another process is logging to {self._path}. Name another file.") from error
            raise
        self._names = headers[header]
        self._header = header
        return descriptor

    def _append(self, rows: Sequence[Row]) -> None:
        def lines() -> bytes:
            return b"".join(_line(map(row.get, self._names)) for row in rows)

        size = os.fstat(self._descriptor).st_size
        line = lines()
        if size > len(self._header) and size + len(line) > self._max_bytes // 2:
            with suppress(FileNotFoundError):  # moved already, by a turn whose new file could not be made
                self._path.resolve().replace(older_part(self._path))
            full = self._descriptor
            self._descriptor = self._open()
            os.close(full)
            size = 0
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


class SensorSample(NamedTuple):
    watts: dict[str, float]
    temperatures: dict[str, float]


class Jtop:
    """A client of jetson-stats' service, in a child process that is started again whenever it ends. Nothing blocks."""

    def __init__(self, root: Path, interval_s: float) -> None:
        self._socket = in_root(root, "run/jtop.sock")
        self._interval_s = max(interval_s, MIN_INTERVAL_S)
        self._installed = find_spec("jtop") is not None
        self._child: subprocess.Popen[bytes] | None = None
        self._pending = b""
        self._latest = SensorSample({}, {})
        self._latest_at = self._retry_at = -math.inf
        self._retry_s = _RETRY_S[0]
        self.trouble = "its service is not running" if self._installed else "it is not installed"
        self._refused = False

    def poll(self, now: float) -> SensorSample | None:
        """Return the latest sample, if it is fresh."""
        if self._child:
            self._drain(self._child, now)
        elif self._installed and now >= self._retry_at and self._socket.exists():
            if os.access(self._socket, os.R_OK | os.W_OK):
                self._start()
            elif not self._refused:
                self._refused = True
                logger.warning("The power log reads sysfs, since this user is not in the group jtop.")
        return self._latest if now - self._latest_at <= 1.5 * self._interval_s else None

    def close(self) -> None:
        if self._child:
            with self._child:
                self._child.kill()
        self._child = None

    def _start(self) -> None:
        self._child = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("jtop_feed.py"), self._socket, str(self._interval_s)],
            bufsize=0,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert self._child.stdout
        os.set_blocking(self._child.stdout.fileno(), False)
        self._pending = b""
        self.trouble = "it sends nothing"

    def _drain(self, child: "subprocess.Popen[bytes]", now: float) -> None:
        assert child.stdout
        ended = child.poll() is not None
        *lines, self._pending = (self._pending + (child.stdout.read(1 << 16) or b"")).split(b"\n")
        for message in (json.loads(line) for line in lines if line.startswith(b'{"')):
            if "error" in message:
                self.trouble = message["error"]
                self._latest_at = -math.inf
                continue
            self._latest = SensorSample(message["watts"], soc_temperatures(message["temperatures"].items()))
            self._latest_at = now
            self._retry_s = _RETRY_S[0]
        if ended:
            self.close()
            self._retry_at = now + self._retry_s
            self._retry_s = min(2 * self._retry_s, _RETRY_S[1])


class PowerRecorder:
    """The thread that writes a power log, so that a slow disk or a lost jtop holds up nothing else."""

    def __init__(
        self, jetson: Jetson, path: Path, interval_s: float = DEFAULT_INTERVAL_S, max_bytes: int = DEFAULT_MAX_BYTES
    ) -> None:
        self._jetson = jetson
        self._interval_s = interval_s
        self._file = LogFile(path, columns(jetson.sensors.rails), max_bytes)
        self._jtop = Jtop(jetson.root, interval_s)
        self._source = "sysfs"
        self._events: deque[Row] = deque(maxlen=_BACKLOG)
        self._counted: deque[tuple[int, float, float]] = deque(maxlen=_BACKLOG)
        self._stop = threading.Event()
        self.samples = 0
        self.event(START, f"{jetson.title}; the total is {' + '.join(jetson.total_rails) or 'not known'}")
        self._thread = threading.Thread(target=self._run, name="power log", daemon=True)
        self._thread.start()

    def event(self, decision: str, reason: str) -> None:
        self._events.append({**_now(), "decision": decision, "reason": reason})

    def cap(self, watts: float, rails: Sequence[str]) -> None:
        self.event(CAP, f"{watts:g} W on {' + '.join(rails)}" if rails else f"{watts:g} W")

    def count(self, tokens: int, rate: float, stored_bits: float) -> None:
        self._counted.append((tokens, rate, rate * stored_bits))

    def wait(self, seconds: float | None) -> bool:
        """Wait, and say whether it is still logging."""
        self._thread.join(seconds)
        return self._thread.is_alive()

    def close(self) -> None:
        self._stop.set()
        self._thread.join(_CLOSE_S)

    def _run(self) -> None:
        try:
            with closing(self._file), closing(self._jtop):
                self._record()
                while not self._stop.wait(self._interval_s):
                    self._record()
                self._record()
        except Exception as error:  # the work that it logs goes on
            logger.error("The power log stopped: %s", error)

    def _record(self) -> None:
        jetson = self._jetson
        sample = self._sample()
        counted = [self._counted.popleft() for _ in range(len(self._counted))]
        tokens = sum(count for count, _, _ in counted)
        row: Row = {
            **{name + RAIL_SUFFIX: watts for name, watts in sample.watts.items()},
            "total_w": total_watts(sample.watts, jetson.total_rails),
            "gpu_mhz": jetson.clock.mhz(),
            MEMORY_CAP: jetson.memory_cap_mhz(),
            "mode": jetson.nvpmodel.current_name(),
            "temperature_c": max(sample.temperatures.values(), default=None),
            "activation_rate": sum(count * rate for count, rate, _ in counted) / tokens if tokens else None,
            BITS: sum(count * bits for count, _, bits in counted) / tokens if tokens else None,
            "tokens": tokens,
            "source": self._source,
        }
        events = [self._events.popleft() for _ in range(len(self._events))]
        for each in (*events, {**_now(), **row}):
            self._file.write(each)
        self.samples += 1

    def _sample(self) -> SensorSample:
        sensors = self._jetson.sensors
        sample = self._jtop.poll(time.monotonic())
        trouble = self._jtop.trouble
        if sample and total_watts(sample.watts, self._jetson.total_rails) is None:
            sample = None
            trouble = "it lacks the rails of the total"
        source = "jtop" if sample else "sysfs"
        if source != self._source:
            self._source = source
            self.event(f"reading {source}", "jtop answers" if sample else f"jtop was lost: {trouble}")
        if sample is None:
            return SensorSample(sensors.watts(), sensors.temperatures())
        return sample if sample.temperatures else SensorSample(sample.watts, sensors.temperatures())


def _now() -> Row:
    """Stamp a row. Only `time_s` is computed with: a board without a battery jumps by years at a time server."""
    return {"time_s": time.monotonic(), "utc": datetime.now(timezone.utc).isoformat(timespec="milliseconds")}
