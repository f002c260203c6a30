"""Reading a power log of any of the three kinds."""

import re
from collections.abc import Sequence
from pathlib import Path

from dsa_edge.errors import DsaEdgeError
from dsa_edge.files import read_text
from dsa_edge.power.logs.log import older_part
from dsa_edge.power.logs.series import Series
from dsa_edge.power.logs.tables import read_table
from dsa_edge.power.logs.tegrastats import read_tegrastats

MAX_LOG_BYTES = 64 << 20
_SAME_START = 3  # samples
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")  # as in a log that was taken from a terminal
_LACKS = {
    "dsa-edge": "no row has both time_s and total_w",
    "jtop": "no row has a value in the Power columns of the total",
    "tegrastats": (
        "it has no header with time_s and total_w, as `dsa-edge power log` writes, none with time and uptime, "
        "as jtop_logger writes, and no line with rails such as VDD_IN 5000mW, as tegrastats writes"
    ),
}


def read_log(path: Path, rails: Sequence[str] = (), interval_s: float | None = None) -> Series:
    """Reads a log, and before one of our own the part that was rotated out of it.

    `rails` replaces the board's own rule for the total. `interval_s` is for tegrastats' lines, where times lack it.
    """
    series = _read_file(path, rails, interval_s)
    emptied = not path.stat().st_size  # by a power cut as it turned
    if (series.format == "dsa-edge" or emptied) and (older := older_part(path)).is_file():
        series = _with_older_part(series, path, older, rails)
    if not series.points:
        raise DsaEdgeError(" ".join([f"{path} has no power readings: {_LACKS[series.format]}.", *series.warnings]))
    return series


def _with_older_part(newer: Series, path: Path, older_path: Path, rails: Sequence[str]) -> Series:
    try:
        older = _read_file(older_path, rails)
        _check_precedes(older, newer)
    except DsaEdgeError as error:
        newer.warnings.append(f"{older_path.name} was left out. {error}")
        return newer
    if older.last_cap or older.ends_in_gap:
        newer = _read_file(path, rails, earlier=older)
    return Series(
        older.format,
        older.points + newer.points,
        older.total_of,
        [*(f"{older_path.name}: {warning}" for warning in older.warnings), *newer.warnings],
        older.logged_warnings + newer.logged_warnings,
        older.files + newer.files,
    )


def _check_precedes(older: Series, newer: Series) -> None:
    if older.format != "dsa-edge" or (newer.points and older.total_of != newer.total_of):
        raise DsaEdgeError("It is not a power log of the same board.")
    # The first sample alone could be the same by chance, after a boot.
    start = [point[:3] for point in newer.points[:_SAME_START]]
    if start and start == [point[:3] for point in older.points[:_SAME_START]]:
        raise DsaEdgeError("It starts with the same rows, so it is a copy.")


def _read_file(
    path: Path, rails: Sequence[str], interval_s: float | None = None, earlier: Series | None = None
) -> Series:
    text = read_text(path, MAX_LOG_BYTES, allow_nul=True)  # a power cut leaves NUL bytes where it lost data
    lines = [line.rpartition("\0")[2] for line in _COLOUR.sub("", text).split("\n")]
    # The readers skip a line that lacks fields, but they cannot tell a number that was cut from a smaller one.
    cut = lines.pop() if lines[-1].endswith(tuple("0123456789.-")) else None
    try:
        series = read_table(lines, rails, earlier) or read_tegrastats(lines, rails, interval_s)
    except DsaEdgeError as error:
        raise DsaEdgeError(f"{path}: {error}.") from error
    if "\0" in text:
        series.warnings.insert(0, "It holds NUL bytes, as a power cut leaves them. Lines that they end were skipped.")
    if cut:
        series.warnings.insert(
            0, "Its last line stops at a number with no line end, so it counts as cut and was skipped."
        )
    series.files = [str(path)]
    return series
