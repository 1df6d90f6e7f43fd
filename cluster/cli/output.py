"""Prints tables for people and JSON for scripts.

Names and messages come from servers and from other users, so all text loses its control characters before it reaches
the terminal.
"""

import json
import logging
import shlex
import shutil
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime, tzinfo
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Column, Table

from cluster.common.text import one_line, printable

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


def say(text: str) -> None:
    """Prints a command's result on standard output."""
    print(printable(text), flush=True)


def note(text: str) -> None:
    """Prints progress or a warning on standard error, where a script that reads the result does not see it."""
    print(printable(text), file=sys.stderr, flush=True)


def show_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, empty: str) -> None:
    """Prints a table, or the message `empty` if there are no rows."""
    table = Table(*(Column(heading.upper(), no_wrap=True) for heading in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*("-" if cell is None or cell == "" else one_line(cell) for cell in row))
    if table.row_count:
        # The table is never squeezed to fit the terminal, since an id that is cut or folded cannot be pasted.
        Console(width=10_000, markup=False, highlight=False, emoji=False).print(table)
    else:
        say(empty)


def local_time(rfc3339: str, zone: tzinfo | None = None) -> str:
    return datetime.fromisoformat(rfc3339).astimezone(zone).strftime("%Y-%m-%d %H:%M:%S %Z")


def log_to_terminal() -> None:
    """Shows the log of the `cluster` package on standard error, for the commands that run a server."""

    class PrintableFormatter(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return printable(super().format(record))

    handler = logging.StreamHandler()
    handler.setFormatter(PrintableFormatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("cluster")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)


def this_command() -> str:
    """Returns what the user must type to run this installation's `slotbook`, which may not be on the PATH."""
    script, on_path = Path(sys.argv[0]).absolute(), shutil.which("slotbook")
    return "slotbook" if on_path and Path(on_path).resolve() == script.resolve() else shlex.quote(str(script))
