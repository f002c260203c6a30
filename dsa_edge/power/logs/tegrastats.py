"""tegrastats' text, from JetPack 4 to 7. Every field is optional."""

import re
from collections.abc import Sequence
from datetime import datetime, timezone
from itertools import groupby, pairwise
from statistics import fmean
from typing import NamedTuple

from dsa_edge.errors import DsaEdgeError
from dsa_edge.power.hardware.sensors import COLDEST_C, choose_total, is_soc_zone, total_watts
from dsa_edge.power.logs.series import LONGEST_STEP_S, Point, Series

DEFAULT_INTERVAL_S = 1.0  # tegrastats' own
_DOUBTFUL = 0.05  # of a log's length: a doubt that is worth a warning

_STAMP = re.compile(r"(?<!\d)(\d\d)-(\d\d)-(\d{4})\s+(\d\d):(\d\d):(\d\d)\s")
_RAIL = re.compile(r"(?<!\S)([A-Z]\w*)\s+(\d{1,9})(mW)?((?:/\d+(?:mW)?){0,2})(?!\S)")
_CLOCK = re.compile(r"GR3D_FREQ\s+(?:\d+%)?@\[?([\d,]+)")
_MEMORY_CLOCK = re.compile(r"EMC_FREQ\s+(?:\d+%)?@(\d{1,9})")
_ZONE = re.compile(r"(?<!\S)(\w+)@(-?\d+(?:\.\d+)?)C")


def read_tegrastats(lines: Sequence[str], rails: Sequence[str], interval_s: float | None) -> Series:
    series = Series("tegrastats")
    stamps: list[float | None] = []
    parsed = [(number, line, _rails(line)) for number, line in enumerate(lines, 1) if line.strip()]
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
        times = [index * (interval_s or DEFAULT_INTERVAL_S) for index in range(len(stamps))]
        if interval_s is None:
            series.warnings.append(
                "Its lines have no times, so they are taken to be 1 s apart. If not, give --interval."
            )
    series.points = [point._replace(time=time) for point, time in zip(series.points, times, strict=True)]
    return series


def _rails(line: str) -> dict[str, float]:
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
