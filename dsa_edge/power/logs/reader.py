"""Reading a power log of any kind: our own CSV, jtop_logger's, or tegrastats' text."""

import csv
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from itertools import groupby, pairwise, zip_longest
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from dsa_edge.errors import DsaEdgeError
from dsa_edge.files import read_text
from dsa_edge.power.hardware.sensors import COLDEST_C, choose_total, is_soc_zone, rail_name, total_rails, total_watts
from dsa_edge.power.logs.recorder import CAP, MEMORY_CAP, RAIL_SUFFIX, ROWS_LOST, START, WARNING, older_part
from dsa_edge.power.logs.series import LONGEST_STEP_S, CapReading, LoggedCap, Point, Series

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

_TEGRASTATS_INTERVAL_S = 1.0  # its default
_DOUBTFUL = 0.05  # of a log's length: a doubt that is worth a warning

_STAMP = re.compile(r"(?<!\d)(\d\d)-(\d\d)-(\d{4})\s+(\d\d):(\d\d):(\d\d)\s")
_RAIL = re.compile(r"(?<!\S)([A-Z]\w*)\s+(\d{1,9})(mW)?((?:/\d+(?:mW)?){0,2})(?!\S)")
_CLOCK = re.compile(r"GR3D_FREQ\s+(?:\d+%)?@\[?([\d,]+)")
_MEMORY_CLOCK = re.compile(r"EMC_FREQ\s+(?:\d+%)?@(\d{1,9})")
_ZONE = re.compile(r"(?<!\S)(\w+)@(-?\d+(?:\.\d+)?)C")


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
        series = _read_table(lines, rails, earlier) or _read_tegrastats(lines, rails, interval_s)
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


def _read_table(lines: Sequence[str], rails: Sequence[str], earlier: Series | None = None) -> Series | None:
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
    stated = _STATED_CAP.fullmatch(reason)
    implied = _CAP_IN_REASON.match(reason)
    if decision == START:
        series.ends_in_gap = True
        if reason.endswith(ROWS_LOST):
            series.logged_warnings[f"{reason}, since they could not be written."] += 1
        else:
            series.last_cap = None
    elif decision == WARNING and reason:
        series.logged_warnings["".join(filter(str.isprintable, reason))] += 1
    elif decision == CAP and stated:
        rails = stated[2].split(" + ") if stated[2] else []
        series.last_cap = LoggedCap(float(stated[1]), tuple(map(rail_name, rails)))
    elif series.last_cap is None and implied:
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


def _read_tegrastats(lines: Sequence[str], rails: Sequence[str], interval_s: float | None) -> Series:
    """Read tegrastats' text, from JetPack 4 to 7. Every field is optional."""
    series = Series("tegrastats")
    stamps: list[float | None] = []
    parsed = [(number, line, _line_rails(line)) for number, line in enumerate(lines, 1) if line.strip()]
    series.total_of = choose_total({name for *_, watts in parsed for name in watts}, rails)
    for number, line, watts in parsed:
        total = total_watts(watts, series.total_of)
        ran_together = line.count("RAM ") - line.count("IRAM ") > 1
        if total is None or ran_together:
            continue
        clocks = [int(mhz) for field in _CLOCK.findall(line) for mhz in field.split(",") if mhz]
        zones = [float(c) for name, c in _ZONE.findall(line) if float(c) > COLDEST_C and is_soc_zone(name)]
        point = Point(0, total, watts, max(clocks, default=0) or None, max(zones, default=None))
        series.points.append(point._replace(memory_mhz=max(map(int, _MEMORY_CLOCK.findall(line)), default=None)))
        stamps.append(_stamp(line, number))
    skipped = len(parsed) - len(series.points)
    if series.points and skipped:
        series.warnings.append(f"Skipped {skipped:,} of its lines, which hold no whole power reading.")
    if None not in stamps:
        times, doubt_s = _times([stamp for stamp in stamps if stamp is not None], interval_s)
        if doubt_s:
            series.warnings.append(
                "Its times are whole seconds, and too few to tell how far apart its lines are. Its length may be off "
                f"by up to {doubt_s:.1f} s, and its joules with it. Give --interval in seconds, or log for longer."
            )
    elif any(stamps):
        raise DsaEdgeError("only some of its lines start with a time. Keep each run in a file of its own")
    else:
        times = [index * (interval_s or _TEGRASTATS_INTERVAL_S) for index in range(len(stamps))]
        if interval_s is None:
            series.warnings.append(
                "Its lines have no times, so they are taken to be 1 s apart. If not, give --interval."
            )
    series.points = [point._replace(time=time) for point, time in zip(series.points, times, strict=True)]
    return series


def _line_rails(line: str) -> dict[str, float]:
    """Read a line's rails, each by its first value. A bare number is a clock, unless its name is a rail's."""
    return {
        name: int(now) / 1e3
        for name, now, unit, others in _RAIL.findall(line)
        if name != "NC" and (unit or others or name.startswith(("VDD", "VIN", "POM")))
    }


def _stamp(line: str, number: int) -> float | None:
    if not (match := _STAMP.search(line)):
        return None
    month, day, year, hour, minute, second = map(int, match.groups())
    try:
        return datetime(year, month, day, hour, minute, second, tzinfo=timezone.utc).timestamp()
    except ValueError as error:
        raise DsaEdgeError(f"line {number} has a bad time ({error}). tegrastats writes MM-DD-YYYY") from error


class _Second(NamedTuple):
    stamp: float
    lines: int


def _times(stamps: list[float], interval_s: float | None) -> tuple[list[float], float]:
    """Give each line a time, from stamps in whole seconds. Also returns the doubt in seconds, where that is large."""
    seconds = [_Second(stamp, len(list(lines))) for stamp, lines in groupby(stamps)]
    if len(seconds) == len(stamps):
        times, doubt_s = _one_to_a_stamp(stamps, interval_s)
    else:
        times, doubt_s = _spread(seconds, interval_s)
    length_s = sum(b - a for a, b in pairwise(times) if 0 < b - a <= LONGEST_STEP_S)
    return times, doubt_s if doubt_s > _DOUBTFUL * length_s else 0.0


def _by_interval(stamps: list[float], interval_s: float | None) -> list[float] | None:
    """Space the lines by the interval that the user gave, unless their stamps contradict it."""
    if interval_s is None:
        return None
    times = [stamps[0] + index * interval_s for index in range(len(stamps))]
    return times if all(abs(time - stamp) < 1 for time, stamp in zip(times, stamps, strict=True)) else None


def _one_to_a_stamp(stamps: list[float], interval_s: float | None) -> tuple[list[float], float]:
    """Time lines that are a second or more apart. Even steps are taken for the interval, and others to be rounded."""
    if times := _by_interval(stamps, interval_s):
        return times, 0.0
    steps = [b - a for a, b in pairwise(stamps)]
    rounded = len(steps) == 1 or any(abs(a - b) == 1 for a, b in pairwise(steps))
    return stamps, 1.0 if rounded else 0.0


def _spread(seconds: list[_Second], interval_s: float | None) -> tuple[list[float], float]:
    """Spread the lines of each second over it.

    A run's first and last second are only partly filled. They keep the spacing of the whole seconds between them, or
    else that of the file's other runs. With neither, they are spread as widely as can be.
    """
    runs: list[list[_Second]] = []
    for second in seconds:
        if not runs or runs[-1][-1].stamp != second.stamp - 1:
            runs.append([])
        runs[-1].append(second)
    all_whole = [second.lines for run in runs for second in run[1:-1]]
    times: list[float] = []
    doubt_s = 0.0
    for run in runs:
        whole = [second.lines for second in run[1:-1]]
        stamps = [second.stamp for second in run for _ in range(second.lines)]
        # tegrastats takes longer than its interval, so enough whole seconds tell more. Their count is off by up to one.
        given = _by_interval(stamps, interval_s)
        if given and sum(whole) * _DOUBTFUL < 1:
            times += given
            continue
        counts = whole or all_whole
        per_second = fmean(counts) if counts else max(second.lines for second in run)
        start = len(times)
        for second in run:
            slots = max(second.lines, per_second) if second in (run[0], run[-1]) else second.lines
            first_slot = slots - second.lines if second == run[0] else 0
            times += [second.stamp + (first_slot + line) / slots for line in range(second.lines)]
        doubt_s += (times[-1] - times[start] - len(whole)) / (sum(counts) or 1)
        if len(set(whole)) > 1:  # the lines drift through the seconds, so the two ends may be off by one of them
            doubt_s += 1 / per_second
    return times, doubt_s
