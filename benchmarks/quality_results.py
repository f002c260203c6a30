"""The file that quality.py keeps its results in, which is a JSON list of `Series`, and the figure drawn from it."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import Field, TypeAdapter, ValidationError

from dsa_edge.cli.console import print_table
from dsa_edge.errors import DsaEdgeError, explain
from dsa_edge.files import read_text, write_file
from dsa_edge.records import Record

THEIRS = "llama.cpp"


class Point(Record):
    name: str  # a bundle's mode, or one of llama.cpp's types
    bytes: int  # of weights that a token reads
    kl: float
    top1: float
    perplexity: float | None = None
    rate: float | None = None  # a bundle's, as counted
    head_rate: float | None = None


class Series(Record):
    """One bundle's modes, or llama.cpp's quantizations of one model."""

    model: str
    label: str
    version: str | None = None  # llama.cpp's
    backend: str | None = None  # that ran a bundle
    windows: str | None = None  # a digest of the tokens that were scored; rows copied from `eval` have none
    rows: list[Point] = Field(default_factory=list)


_FILE = TypeAdapter(list[Series])


def read_results(path: Path) -> list[Series]:
    try:
        return _FILE.validate_json(read_text(path))
    except ValidationError as error:
        raise DsaEdgeError(f"{path} does not hold results of quality.py: {explain(error)}.") from error


def by_model(results: Sequence[Series]) -> dict[str, list[Series]]:
    """Groups the series by model. It refuses series on different windows, whose KLs cannot be compared."""
    models: dict[str, list[Series]] = {}
    for series in results:
        models.setdefault(series.model, []).append(series)
    for model, lines in models.items():
        if len({series.windows for series in lines} - {None}) > 1:
            raise DsaEdgeError(f"{model} has results on different windows. Use one --text and --windows for all.")
    return models


def resume(path: Path, new: Series) -> Series:
    """Returns the file's series of the same model and label, or else `new`."""
    lines = by_model([*(read_results(path) if path.exists() else []), new])[new.model]
    found = next(series for series in lines if series.label == new.label)
    if found.version != new.version:
        raise DsaEdgeError(f"{path} has rows from {found.label} {found.version}, not {new.version}. Use another file.")
    return found


def save(path: Path, new: Series) -> None:
    """Add a series to the file, in place of any of the same model and label."""
    held = {(series.model, series.label): series for series in (read_results(path) if path.exists() else [])}
    held[new.model, new.label] = new
    write_file(path, _FILE.dump_json(list(held.values()), indent=1, exclude_none=True) + b"\n")


def show(series: Series) -> None:
    print_table(
        ([row.name, f"{row.bytes / 1e6:.1f}", f"{row.kl:.3f}", f"{row.top1:.1%}"] for row in series.rows),
        ("Setting", "MB a token", "KL", "Same top token"),
    )


def draw(results: Sequence[Series], output: Path) -> None:
    from matplotlib.figure import Figure

    models = by_model(results)
    labels = list(dict.fromkeys(series.label for series in results))  # each has one colour in every panel
    figure = Figure((5.5 * len(models), 4), layout="constrained")
    for axes, (model, lines) in zip(figure.subplots(1, len(models), squeeze=False)[0], models.items(), strict=True):
        for series in lines:
            points = {row.name: (row.bytes / 1e6, row.kl) for row in sorted(series.rows, key=lambda row: row.bytes)}
            style = "s" if series.label == THEIRS else "o-"
            colour = f"C{labels.index(series.label)}"
            axes.plot(*zip(*points.values(), strict=True), style, color=colour, label=series.label)
            for name, point in points.items():
                offset = (-20, -11) if series.label.endswith("tuned") else (3, 6)
                if name.endswith("imatrix"):
                    offset = (7, -3)  # clear of its twin without one, which may lie close
                axes.annotate(name, point, offset, textcoords="offset points", fontsize=8, color=colour)
        axes.set(title=model, xlabel="MB of weights read for a token", ylabel="KL from the source, nats")
        axes.margins(x=0.4, y=0.15)
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(output, dpi=110)
