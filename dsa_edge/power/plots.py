"""The plots of `power report` and `power simulate`."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dsa_edge.errors import DsaEdgeError, require
from dsa_edge.power.logs.series import Point, Series
from dsa_edge.power.simulation import Trace

_LABELS = {
    "watts": "Watts",
    "mhz": "GPU MHz",
    "memory_mhz": "Memory MHz",
    "rate": "Activation rate",
    "temperature_c": "Hottest zone, °C",
}


def check_plot(path: Path) -> Path:
    require("plot", "--plot", "matplotlib")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise DsaEdgeError(f"--plot {path} has no picture's ending. Use .png, .svg or .pdf.")
    return path


def plot_series(series: Series, title: str, path: Path) -> None:
    """Plot a log. Lines break at gaps, and a stretch that goes back in time is laid after the one before."""
    fields = [name for name in _LABELS if any(getattr(point, name) is not None for point in series.points)]
    figure, panels = _figure(title, fields)
    summary = series.summary()
    times: list[float] = []
    rows: list[dict[str, Any]] = []
    start = series.points[0].time
    for stretch in series.stretches:
        start = min(start, stretch[0].time - (times[-1] if times else 0))
        times += [point.time - start for point in (*stretch, stretch[-1])]
        rows += [*map(_plotted, stretch), {}]

    def column(name: str) -> list[float]:
        return [math.nan if row.get(name) is None else row[name] for row in rows]

    for name, axes in panels.items():
        axes.plot(times, column(name), color="black", label="total", marker="." if len(rows) < 100 else "")
    for name in summary.rail_watts:
        if [name] != series.total_of:
            panels["watts"].plot(times, column(name), linewidth=0.8, label=_plain(name))
    if summary.caps:
        panels["watts"].plot(times, column("cap"), color="black", linestyle=":", label="the cap")
    _save(figure, panels, path)


def _plotted(point: Point) -> dict[str, Any]:
    return {**point._asdict(), **point.rails, "cap": point.capped.cap.watts if point.capped else None}


def plot_traces(traces: dict[str, Trace], cap: float | None, title: str, path: Path) -> None:
    figure, panels = _figure(title, ["watts", "mhz", "rate"])
    for order, (label, trace) in enumerate(traces.items()):
        style = {"label": _plain(label), "linewidth": 1.1 if order else 1.8, "zorder": 9 - order, "where": "post"}
        for name, axes in panels.items():
            axes.step(trace.column("start"), trace.column(name), **style)
    if cap:
        panels["watts"].axhline(cap, color="black", linestyle=":", label="the cap")
    _save(figure, panels, path)


def _plain(text: str) -> str:
    return text.replace("$", r"\$")  # or it would be typeset as a formula


def _figure(title: str, fields: Sequence[str]) -> tuple[Any, dict[str, Any]]:
    from matplotlib.figure import Figure

    figure = Figure((9, 2 + 1.5 * len(fields)), layout="constrained")
    figure.suptitle(_plain(title), fontsize=10)
    ratios = [2 if name == "watts" else 1 for name in fields]
    panels = figure.subplots(len(fields), sharex=True, squeeze=False, height_ratios=ratios)[:, 0]
    for name, axes in zip(fields, panels, strict=True):
        axes.set_ylabel(_LABELS[name])
        axes.grid(alpha=0.3)
    panels[-1].set_xlabel("Seconds")
    return figure, dict(zip(fields, panels, strict=True))


def _save(figure: Any, panels: dict[str, Any], path: Path) -> None:
    panels["watts"].set_ylim(bottom=0)
    figure.legend(*panels["watts"].get_legend_handles_labels(), loc="outside lower center", ncols=3, fontsize=8)
    figure.savefig(path, dpi=110)
