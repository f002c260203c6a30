"""Results go to stdout; progress and notes go to stderr."""

import json
import logging
import os
import queue
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import click
import rich.progress
from rich.console import Console
from rich.table import Table

from dsa_edge.ops.step import LONG_CONTEXT, Routing
from dsa_edge.progress import Item, Progress

_LOG_INTERVAL_S = 15
_WAITING_LINES = 4096
_FLUSH_S = 1.0


def note(message: str) -> None:
    click.echo(message, err=True)


def budget_words(routing: Routing) -> str:
    budget = routing.attention_budget
    share = routing.attention_share
    if budget and routing.attention_coverage:
        prefill = ", with sparse prefill" if routing.prefill_coverage else ""
        long = f" ({100 * routing.long_coverage:g}% from {LONG_CONTEXT:,} tokens)" if routing.long_coverage else ""
        return f"{budget} keys, then {100 * routing.attention_coverage:g}% of the attention{long}{prefill}"
    return f"{budget or 'all'} keys" + (f", or {100 * share:g}% of a longer context" if budget and share else "")


def print_json(report: dict[str, Any]) -> None:
    click.echo(json.dumps(report))


def print_table(rows: Iterable[Sequence[str | None]], headers: Sequence[str] = ()) -> None:
    """Print rows in columns. A row with a cell of None is left out."""
    table = Table(*headers, box=None, show_header=bool(headers), pad_edge=False)
    for row in rows:
        if None not in row:
            table.add_row(*row)
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 200
    console.print(table)


class ConsoleProgress(Progress):
    """Shows a bar on a terminal, and a line now and then in a log."""

    def track(self, items: Sequence[Item], label: str) -> Iterable[Item]:
        console = Console(stderr=True)
        if console.is_terminal:
            yield from rich.progress.track(items, f"{label:<31}", console=console)
            return
        started = shown = time.monotonic()
        note(f"{label}: 0/{len(items)}")
        for done, item in enumerate(items, 1):
            yield item
            if done == len(items) or time.monotonic() - shown > _LOG_INTERVAL_S:
                shown = time.monotonic()
                note(f"{label}: {done}/{len(items)} in {shown - started:.0f} s")

    def note(self, message: str) -> None:
        note(message)


class NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


class _BackgroundHandler(logging.Handler):
    """Writes lines from a thread. While stderr is not read they wait, and past a limit they are counted and dropped."""

    def __init__(self) -> None:
        super().__init__()
        self._lines = queue.SimpleQueue[str | None]()
        self._dropped = 0
        self._writer = threading.Thread(target=self._write, name="log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= _WAITING_LINES:
            self._dropped += 1
            return
        if self._dropped:
            self._lines.put(f"The log was not being read, and {self._dropped} lines were lost.")
            self._dropped = 0
        self._lines.put(record.getMessage())

    def finish(self) -> None:
        self._lines.put(None)
        self._writer.join(_FLUSH_S)

    def _write(self) -> None:
        while (line := self._lines.get()) is not None:
            with suppress(OSError):  # not through sys.stderr, whose lock the interpreter needs at its exit
                os.write(2, f"{line}\n".encode(errors="backslashreplace"))


@contextmanager
def notes_in_background() -> Iterator[None]:
    """Write the log from a thread, since a server must not wait for whoever reads it."""
    logger = logging.getLogger("dsa_edge")
    background = _BackgroundHandler()
    usual = logger.handlers
    logger.handlers = [background if isinstance(handler, NoteHandler) else handler for handler in usual]
    try:
        yield
    finally:
        logger.handlers = usual
        background.finish()
