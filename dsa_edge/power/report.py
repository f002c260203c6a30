"""Reading a power log of any of the three kinds."""

from collections.abc import Sequence
from pathlib import Path

from dsa_edge.errors import DsaEdgeError
from dsa_edge.files import read_text
from dsa_edge.power.series import Series
from dsa_edge.power.tables import read_table
from dsa_edge.power.tegrastats import read_tegrastats

MAX_LOG_BYTES = 64 << 20


def read_log(path: Path, rails: Sequence[str] = (), interval_s: float | None = None) -> Series:
    """`rails` replaces the board's own rule for the total. `interval_s` is for tegrastats' lines without times."""
    text = read_text(path, MAX_LOG_BYTES, allow_nul=True)  # a power cut leaves NUL bytes where it lost data
    *lines, unended = text.split("\n")
    lines = [line.rpartition("\0")[2] for line in lines]
    try:
        series = read_table(lines, rails) or read_tegrastats(lines, rails, interval_s)
    except DsaEdgeError as error:
        raise DsaEdgeError(f"{path}: {error}.") from error
    if "\0" in text:
        series.warnings.append("It holds NUL bytes, as a power cut leaves them. Lines that they end were skipped.")
    if unended.strip():
        series.warnings.append("Its last line has no line end, so it counts as cut and was skipped.")
    if not series.points:
        raise DsaEdgeError(
            f"{path} has no power readings. Give a log of `dsa-edge power log`, jtop_logger or tegrastats. "
            + " ".join(series.warnings)
        )
    return series
