"""Results go to stdout; progress and notes go to stderr."""

import json
import logging
import time
from collections.abc import Iterable, Sequence
from typing import Any

import click
import rich.progress
from rich.console import Console
from rich.table import Table

from dsa_edge.progress import Item, Progress

_LOG_INTERVAL_S = 15


def note(message: str) -> None:
    click.echo(message, err=True)


def print_json(report: dict[str, Any]) -> None:
    click.echo(json.dumps(report))


def print_table(rows: Iterable[Sequence[str]], headers: Sequence[str] = ()) -> None:
    table = Table(box=None, show_header=bool(headers), pad_edge=False)
    for header in headers:
        table.add_column(header)
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 200
    console.print(table)


class ConsoleProgress(Progress):
    """A bar on a terminal, and a line now and then in a log."""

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
