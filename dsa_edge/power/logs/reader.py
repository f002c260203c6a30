"""Reading a power log of any kind, and the two in CSV: our own and jtop_logger's."""

import csv
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from itertools import zip_longest
from pathlib import Path

from dsa_edge.errors import DsaEdgeError
from dsa_edge.files import read_text
from dsa_edge.power.hardware.sensors import COLDEST_C, choose_total, is_soc_zone, rail_name, total_rails, total_watts
from dsa_edge.power.logs.recorder import CAP, MEMORY_CAP, RAIL_SUFFIX, ROWS_LOST, START, WARNING, older_part
from dsa_edge.power.logs.series import CapReading, LoggedCap, Point, Series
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

_JTOP_TOTALS = "power_tot", "power_cur"  # the second before its version 4
_JTOP_MEAN = "power_avg"  # of that older total
_WATTS = r"(\d{1,4}(?:\.\d+)?)"
_STATED_CAP = re.compile(rf"{_WATTS} W(?: on (.+))?")
_CAP_IN_REASON = re.compile(rf"\w+ at -?[\d.]+ W of {_WATTS}")  # all that version 0.1.0 logs of a cap


def read_log(path: Path, rails: Sequence[str] = (), interval_s: float | None = None) -> Series:
    """Read a log, and before one of our own the part that was rotated out of it.

    `rails` replaces the board's own rule for the total. `interval_s` is for tegrastats' lines, where times lack it.
    """
    series = _read_file(path, rails, interval_s)
    emptied = not path.stat().st_size  # by a power cut as it turned
    if (series.format == "dsa-edge" or emptied) and older_part(path).is_file():
        series = _with_older_part(series, path, rails)
    if not series.points:
        raise DsaEdgeError(" ".join([f"{path} has no power readings: {_LACKS[series.format]}.", *series.warnings]))
    return series


def _with_older_part(newer: Series, path: Path, rails: Sequence[str]) -> Series:
    older_path = older_part(path)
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


@dataclass(frozen=True)
class _Row:
    """A line's cells by their columns' keys. `header` has the name that the file gives each."""

    line: int
    header: dict[str, str]
    cells: dict[str, str]

    def number(self, column: str) -> float | None:
        text = self.cells.get(column, "")
        if text.upper() in ("", "OFF"):
            return None
        with suppress(ValueError):
            if math.isfinite(float(text)):
                return float(text)
        raise self.error(column, "a number such as 12.5")

    def numbers(self, columns: dict[str, str], scale: float = 1) -> dict[str, float]:
        found = {name: self.number(column) for name, column in columns.items()}
        return {name: value * scale for name, value in found.items() if value is not None}

    def error(self, column: str, wanted: str) -> DsaEdgeError:
        found = f"{self.cells[column][:40]!r} for {self.header[column]}"
        return DsaEdgeError(f"line {self.line} has {found}, not {wanted}. Use the log as it was written")


def read_table(lines: Sequence[str], rails: Sequence[str], earlier: Series | None = None) -> Series | None:
    """Read a CSV log, or give None if the lines have no header of either kind. A column's case does not matter.

    `earlier` is the part that was rotated out of our own log, whose last run these lines may continue.
    """
    for index, line in enumerate(lines[:20]):
        if "total_w" not in _key(line) and "uptime" not in _key(line):
            continue
        for delimiter in ",;\t":
            header = _cells(line, delimiter)
            keys = list(map(_key, header))
            if {"time_s", "total_w"} <= set(keys) or {"time", "uptime"} <= set(keys):
                series = Series("dsa-edge" if "total_w" in keys else "jtop")
                if earlier:
                    series.last_cap = earlier.last_cap
                    series.ends_in_gap = earlier.ends_in_gap
                read = _read_ours if "total_w" in keys else _read_jtop
                written = dict(zip(keys, header, strict=True))
                read(series, written, _rows(series, header, lines, index + 1, delimiter), rails)
                return series
    return None


def _key(name: str) -> str:
    """Normalize a column's name: `Total W` is `total_w`."""
    return name.lower().replace(" ", "_")


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        return [line]


def _rows(series: Series, header: list[str], lines: Sequence[str], start: int, delimiter: str) -> Iterator[_Row]:
    """Parse line by line, so that a cut quotation cannot swallow the rows after it."""
    keys = [_key(name) or f"{index}" for index, name in enumerate(header)]
    if twice := [name for name, key in zip(header, keys, strict=True) if keys.count(key) > 1]:
        raise DsaEdgeError(f"it has two columns named {twice[0]}. Remove one")
    skipped = []
    named = dict(zip(keys, header, strict=True))
    for number, line in enumerate(lines[start:], start + 1):
        cells = _cells(line, delimiter)
        if not any(cells) or all(_key(cell) == _key(name) for cell, name in zip_longest(cells, header, fillvalue="")):
            continue
        if len(cells) < len(header) or any(cells[len(header) :]):
            skipped.append(number)
        else:
            yield _Row(number, named, dict(zip(keys, cells, strict=False)))
    if skipped:
        series.warnings.append(f"Skipped {len(skipped):,} of its lines, which are cut; the first is line {skipped[0]}.")


def _read_ours(series: Series, header: dict[str, str], rows: Iterator[_Row], rails: Sequence[str]) -> None:
    by_rail = (key for key in header if key.endswith(RAIL_SUFFIX) and key != "total_w")
    columns = {rail_name(header[key][: -len(RAIL_SUFFIX)]): key for key in by_rail}
    series.total_of = choose_total(columns, rails) if rails else list(total_rails(columns))
    for row in rows:
        if decision := row.cells.get("decision"):
            _read_event(series, decision.lower(), row.cells.get("reason", ""))
            continue
        time = row.number("time_s")
        watts = row.numbers(columns)
        logged_total = row.number("total_w")
        total = total_watts(watts, series.total_of) if rails else logged_total
        if total is not None and time is not None:
            point = Point(
                time,
                total,
                watts,
                mhz=row.number("gpu_mhz"),
                temperature_c=row.number("temperature_c"),
                rate=row.number("activation_rate"),
                tokens=row.number("tokens") or 0,
                fresh=series.ends_in_gap,
                memory_mhz=row.number(MEMORY_CAP),
                capped=_cap_reading(series.last_cap, watts, logged_total),
            )
            series.points.append(point)
        series.ends_in_gap = total is None or time is None


def _read_event(series: Series, decision: str, reason: str) -> None:
    if decision == START:
        series.ends_in_gap = True
        if reason.endswith(ROWS_LOST):
            series.logged_warnings[f"{reason}, since they could not be written."] += 1
        else:
            series.last_cap = None
    elif decision == WARNING and reason:
        series.logged_warnings["".join(filter(str.isprintable, reason))] += 1
    elif decision == CAP and (stated := _STATED_CAP.fullmatch(reason)):
        rails = stated[2].split(" + ") if stated[2] else []
        series.last_cap = LoggedCap(float(stated[1]), tuple(map(rail_name, rails)))
    elif series.last_cap is None and (implied := _CAP_IN_REASON.match(reason)):
        series.last_cap = LoggedCap(float(implied[1]))


def _cap_reading(cap: LoggedCap | None, watts: dict[str, float], total: float | None) -> CapReading | None:
    if cap is None:
        return None
    drawn = total_watts(watts, cap.rails) if cap.rails else total
    return None if drawn is None else CapReading(cap, drawn)


def _read_jtop(series: Series, header: dict[str, str], rows: Iterator[_Row], rails: Sequence[str]) -> None:
    """Read jtop_logger's rows. Its total is the input rail, but on AGX Orin a sum that counts a rail twice."""
    by_rail = (key for key in header if key.startswith("power_") and key != _JTOP_MEAN)
    columns = {"TOT" if key in _JTOP_TOTALS else rail_name(header[key][len("power_") :]): key for key in by_rail}
    zones = {key: key for key in header if key.startswith("temp_") and is_soc_zone(key.removeprefix("temp_"))}
    only_sum = "TOT" in columns and not (rails or total_rails(columns))
    series.total_of = ["TOT"] if only_sum else choose_total(columns, rails)
    for row in rows:
        watts = row.numbers(columns, 1e-3)
        total = total_watts(watts, series.total_of)
        if total is not None:
            hottest = max((c for c in row.numbers(zones).values() if c > COLDEST_C), default=None)
            watts.pop("TOT", None)
            series.points.append(Point(_jtop_time(row), total, watts, temperature_c=hottest))


def _jtop_time(row: _Row) -> float:
    """Parse a row's time. It is local and has no zone, so a change of the clocks shows as a gap."""
    text = row.cells["time"]
    with suppress(ValueError):
        if text.count(":") >= 2:  # a spreadsheet drops the seconds
            return datetime.fromisoformat(text.removesuffix("Z")).replace(tzinfo=timezone.utc).timestamp()
    raise row.error("time", "a time such as 2026-01-31 14:05:09.250000")
