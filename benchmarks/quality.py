"""Measures KL against bytes per token, for bundles' modes and for llama.cpp's quantizations of the same checkpoint.

llama.cpp's own tools make its files. transformers then runs their dequantized weights in FP32, on the
windows that `eval` uses. That spares them llama.cpp's rounding of activations, while ours keep theirs.
recorded_quality.json holds the results so far.
"""

import hashlib
import subprocess
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import click
import numpy as np
from quality_results import THEIRS, Point, Series, draw, read_results, resume, save, show

from dsa_edge.backends.backend import Backend
from dsa_edge.backends.running import score as score_rows
from dsa_edge.backends.select import BACKENDS, open_on_bundle
from dsa_edge.bundle.manifest import Source
from dsa_edge.bundle.store import open_bundle
from dsa_edge.cli.console import note
from dsa_edge.cli.options import PATH, POSITIVE, cache_option, together
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import Array
from dsa_edge.errors import DsaEdgeError
from dsa_edge.evaluate.divergence import Divergence
from dsa_edge.evaluate.quality import DEFAULT_WINDOW, DEFAULT_WINDOWS, text_windows
from dsa_edge.evaluate.windows import spread_windows, windows_in
from dsa_edge.files import read_text
from dsa_edge.ops.step import Span, Sparsity
from dsa_edge.runtime.tokenizer import Tokenizer

WITH_MATRIX = ", imatrix"
QUANTIZATIONS = tuple(kind + WITH_MATRIX for kind in ("Q4_0", "IQ4_XS", "Q4_K_M"))
CALIBRATION_WINDOWS = 20  # as many as the shipped recipes fit to
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def made_once(path: Path, make: Callable[[Path], object]) -> Path:
    """Makes a file unless it exists. It gets its name only when it is whole, so an interrupted run makes it again."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        staged = path.with_stem("partial-" + path.stem)
        make(staged)
        staged.replace(path)
    return path


def source_logits(source: Source, architecture: Architecture, tokens: Array, work: Path) -> Array:
    """Returns the source's logits, [windows, positions, vocabulary]. They are kept on disk, so that it runs once."""

    def make(path: Path) -> None:
        from dsa_edge.evaluate.reference import Reference

        reference = Reference(source, architecture)
        logits = np.lib.format.open_memmap(path, "w+", np.float32, (*tokens[:, :-1].shape, architecture.vocabulary))
        for index, window in enumerate(tokens):
            logits[index] = reference.logits(reference.hidden(window[:-1].tolist()))
        logits.flush()

    stored: Array = np.load(made_once(work / f"logits-{digest((source, tokens.tolist()))}.npy", make), mmap_mode="r")
    return stored


def score(logits_of: Callable[[list[int]], Array], tokens: Array, truths: Array) -> dict[str, float]:
    total = Divergence()
    for window, truth in zip(tokens, truths, strict=True):
        total.add(truth, logits_of(window[:-1].tolist()), window[1:])
    return {"kl": round(total.kl, 4), "top1": round(total.top1, 4), "perplexity": round(total.perplexity, 2)}


def score_mode(
    backend: Backend, architecture: Architecture, name: str, sparsity: Sparsity, tokens: Array, truths: Array
) -> Point:
    rates = []

    def logits_of(inputs: list[int]) -> Array:
        hidden, counted = score_rows(backend, inputs, 1, sparsity)
        rates.append(counted[1:])
        return backend.logits(hidden, sparsity.head_threshold)

    figures = score(logits_of, tokens, truths)
    head_rate = 1.0
    if sparsity.head_threshold:  # only a step counts the head's reads, so the first window runs again as one
        first = tokens[0, :-1].tolist()
        head_rate = float(np.mean(backend.step([Span(first, 0, sparsity, logits=range(1, len(first)))]).head_rates))
    rate = float(np.mean(rates))
    read = round(architecture.weight_bytes_read(rate, head_rate))
    return Point(name=name, bytes=read, rate=round(rate, 4), head_rate=round(head_rate, 4), **figures)


def checkpoint_windows(tokenizer: Tokenizer, architecture: Architecture, path: Path, count: int) -> Array:
    """Returns the windows that `text_windows` cuts for a bundle of this checkpoint."""
    tokens = tokenizer.encode_plain(read_text(path))
    size = min(DEFAULT_WINDOW, architecture.max_context)
    if windows_in(tokens, size, tokenizer.opening) < count:
        raise DsaEdgeError(f"{path} is too short for {count} windows of {size} tokens. Give a longer text.")
    return spread_windows(tokens, size, count, tokenizer.opening)


def run_tool(program: Path, *words: object) -> str:
    """Runs one of llama.cpp's programs, and returns its log."""
    done = subprocess.run([program.absolute(), *map(str, words)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise DsaEdgeError(f"{program.name} failed. Its log ends:\n{done.stderr[-1000:]}")
    return done.stderr


def importance_matrix(tools: Path, gguf: Path, calibration: str, work: Path) -> Path:
    def make(path: Path) -> None:
        text = work / "calibration.txt"
        text.write_text(calibration, encoding="utf-8")
        run_tool(tools / "llama-imatrix", "-m", gguf, "-f", text, "-o", path, "-c", DEFAULT_WINDOW, "--no-ppl")

    return made_once(work / f"imatrix-{digest((gguf.resolve(), gguf.stat().st_mtime_ns, calibration))}.gguf", make)


def quantized_file(tools: Path, gguf: Path, name: str, calibration: str, work: Path) -> Path:
    options = ("--imatrix", importance_matrix(tools, gguf, calibration, work)) if name.endswith(WITH_MATRIX) else ()
    kind = name.removesuffix(WITH_MATRIX)
    key = digest((gguf.resolve(), gguf.stat().st_mtime_ns, options))
    return made_once(
        work / f"{kind}-{key}.gguf", lambda path: run_tool(tools / "llama-quantize", *options, gguf, path, kind)
    )


scoring_options = together(
    click.option("--text", type=FILE, required=True),
    click.option("--windows", type=POSITIVE, default=DEFAULT_WINDOWS),
    click.option("--work", type=PATH, required=True, help="A folder for gigabytes of files, which later runs reuse."),
    click.option("-o", "--output", type=PATH, required=True, help="The JSON file that each row is added to."),
)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command("llama-cpp")
@click.argument("model")
@click.option("--gguf", type=FILE, required=True, help="The checkpoint in F16, from convert_hf_to_gguf.py.")
@click.option("--tools", type=PATH, required=True, help="Where llama-quantize and llama-imatrix are.")
@click.option("--calibration", type=FILE, required=True, help="The bundles', for the importance matrix.")
@click.option("--type", "names", multiple=True, default=QUANTIZATIONS, help="Such as Q4_0 or 'Q4_0, imatrix'.")
@scoring_options
def llama_cpp(
    model: str, gguf: Path, tools: Path, calibration: Path, names: tuple[str, ...],
    text: Path, windows: int, work: Path, output: Path,
) -> None:  # fmt: skip
    """Score llama.cpp's quantizations of the checkpoint MODEL, except those that the output holds already.

    It needs the gguf and accelerate packages.
    """
    from gguf_models import gguf_bytes, gguf_logits

    from dsa_edge.export.source.checkpoint import open_checkpoint

    version = run_tool(tools / "llama-imatrix", "--version").partition("version: ")[2].partition("\n")[0]
    checkpoint = open_checkpoint(model)
    architecture = checkpoint.architecture
    tokenizer = Tokenizer(checkpoint.text, checkpoint.template_tokens)
    tokens = checkpoint_windows(tokenizer, architecture, text, windows)
    sample = checkpoint_windows(tokenizer, architecture, calibration, CALIBRATION_WINDOWS)
    seen = "".join(tokenizer.decode_stream(sample.ravel().tolist()))
    title = Path(checkpoint.source.model).name
    series = resume(output, Series(model=title, label=THEIRS, version=version, windows=digest(tokens.tolist())))
    for name in names:
        if any(row.name == name for row in series.rows):
            continue
        path = quantized_file(tools, gguf, name, seen, work)
        truths = source_logits(checkpoint.source, architecture, tokens, work)
        figures = score(gguf_logits(path, checkpoint.weights_folder()), tokens, truths)
        series.rows.append(Point(name=name, bytes=gguf_bytes(path), **figures))
        save(output, series)
        note(f"Scored {name}.")
    show(series)


@main.command()
@click.argument("path", metavar="BUNDLE", type=PATH)
@click.option("--label", required=True, help="Its line's name, such as 'tuned'. A line of that name is replaced.")
@click.option("--backend", type=click.Choice(BACKENDS), default="auto")
@click.option("--reference", metavar="MODEL", help="The source checkpoint, if it has moved since export.")
@cache_option
@scoring_options
def bundle(
    path: Path, label: str, backend: str, reference: str | None, cache: str | None,
    text: Path, windows: int, work: Path, output: Path,
) -> None:  # fmt: skip
    """Score each of BUNDLE's modes, as `eval` does."""
    opened = open_bundle(path, cache)
    manifest = opened.manifest
    architecture = manifest.architecture
    source = manifest.source.moved_to(reference)
    tokens = text_windows(opened, text, None, windows)
    series = Series(model=Path(manifest.source.model).name, label=f"dsa-edge, {label}", windows=digest(tokens.tolist()))
    resume(output, series)  # only for its refusal of other windows, since the bundle may have changed
    truths = source_logits(source, architecture, tokens, work)
    with closing(open_on_bundle(backend, opened, tokens.shape[1])) as running:
        series = series.model_copy(update={"backend": running.name})
        for mode in manifest.modes:
            series.rows.append(score_mode(running, architecture, mode, manifest.sparsity(mode), tokens, truths))
            save(output, series)
            note(f"Scored {mode}.")
    show(series)


@main.command()
@click.argument("results", type=FILE, nargs=-1, required=True)
@click.option("-o", "--output", type=PATH, required=True)
def plot(results: tuple[Path, ...], output: Path) -> None:
    """Draw a panel for each model in the RESULTS files, with a line for each bundle."""
    draw([series for path in results for series in read_results(path)], output)


if __name__ == "__main__":
    try:
        main()
    except DsaEdgeError as error:
        raise SystemExit(f"Error: {error}") from error
