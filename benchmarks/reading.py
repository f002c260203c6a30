"""The peak memory of reading a long text, beside that of reading a short one."""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from dsa_edge.bundle.store import open_bundle
from dsa_edge.cli.console import print_table
from dsa_edge.cli.options import PATH
from dsa_edge.evaluate.quality import text_windows
from dsa_edge.files import read_text
from dsa_edge.runtime.tokenizer import Tokenizer

SHORT_BYTES = 20_000
LONG_BYTES = 31_000_000
READERS = ("export", "tune", "eval")


def write_repeated(path: Path, parts: list[str], size: int) -> Path:
    with path.open("wb") as file:
        for part in cycle(parts):
            if file.tell() >= size:
                break
            file.write(part.encode())
    return path


def write_texts(folder: Path, text: str) -> Iterator[tuple[str, Path]]:
    lines = [line for line in text.splitlines(keepends=True) if line.strip()]
    unbroken = ["".join(line.split()) for line in lines]
    chats = [json.dumps({"messages": [{"role": "user", "content": line}]}) + "\n" for line in lines]
    yield "20 KB", write_repeated(folder / "short.txt", lines, SHORT_BYTES)
    yield "31 MB", write_repeated(folder / "long.txt", lines, LONG_BYTES)
    yield "31 MB, no break or space", write_repeated(folder / "unbroken.txt", unbroken, LONG_BYTES)
    yield "31 MB of chats", write_repeated(folder / "chats.jsonl", chats, LONG_BYTES)


def peak_mb(*words: object) -> str:
    """Runs Python with these arguments, and gives its peak resident memory."""
    child = os.posix_spawn(sys.executable, [sys.executable, *map(str, words)], os.environ)
    _, status, usage = os.wait4(child, 0)
    if status:
        raise click.ClickException(f"{words} failed.")
    return f"{usage.ru_maxrss * 1024 / 1e6:.0f}"


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("bundle", type=PATH)
@click.option("--text", type=PATH, required=True, help="It is repeated to fill each file.")
def table(bundle: Path, text: Path) -> None:
    """Run all of `profile add`, and the reading alone of the other commands, each in a process of its own."""
    rows = []
    with TemporaryDirectory() as folder:
        copy = shutil.copytree(bundle, Path(folder, "bundle"))
        for name, path in write_texts(Path(folder), read_text(text)):
            profile = peak_mb("-m", "dsa_edge", "profile", "add", copy, "trial", "--text", path, "--replace")
            rows.append((name, profile, *(peak_mb(__file__, "read", reader, bundle, path) for reader in READERS)))
    print_table(rows, ("Peak MB", "profile add", *READERS))


@main.command()
@click.argument("reader", type=click.Choice(READERS))
@click.argument("bundle", type=PATH)
@click.argument("text", type=PATH)
def read(reader: str, bundle: Path, text: Path) -> None:
    """Read TEXT as that command does at its defaults."""
    opened = open_bundle(bundle)
    if reader == "eval":
        text_windows(opened, text)
        return

    from dsa_edge.export.recipe import load_recipe
    from dsa_edge.export.source.calibration import CalibrationSet, read_calibration
    from dsa_edge.export.tuning.corpus import Corpus, read_tuning_text
    from dsa_edge.export.tuning.trainer import Schedule

    shape = opened.manifest.architecture
    tokenizer = Tokenizer(opened.text, opened.manifest.template_tokens)
    settings = load_recipe().calibration
    if reader == "export":
        found = read_calibration(text, tokenizer, settings, shape.max_context)
        CalibrationSet(found, tokenizer, settings, shape.max_context)
    else:
        found = read_tuning_text(text, tokenizer, settings.window, Schedule.of(shape).tokens // settings.window)
        Corpus(tokenizer, opened.manifest.stop_tokens, found, settings.window, 0)


if __name__ == "__main__":
    main()
