"""Tables for people and JSON for scripts. Whatever a server or a user wrote stays plain text."""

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

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


def plain(text: object) -> str:
    """Without the control characters that a terminal would obey."""
    return "".join(char if char.isprintable() or char == "\n" else " " for char in str(text))


def one_line(text: object) -> str:
    """For a cell, in which a line break could pass for another row."""
    return plain(text).replace("\n", " ")


def say(text: str) -> None:
    print(plain(text), flush=True)


def note(text: str) -> None:
    """Beside the result, where a script that reads the result does not see it."""
    print(plain(text), file=sys.stderr, flush=True)


def show_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, empty: str) -> None:
    table = Table(*(Column(heading.upper(), no_wrap=True) for heading in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*("-" if cell is None or cell == "" else one_line(cell) for cell in row))
    if table.row_count:
        # Never squeezed to the terminal, since an id that is cut or folded cannot be pasted.
        Console(width=10_000, markup=False, highlight=False, emoji=False).print(table)
    else:
        say(empty)


def local_time(rfc3339: str, zone: tzinfo | None = None) -> str:
    return datetime.fromisoformat(rfc3339).astimezone(zone).strftime("%Y-%m-%d %H:%M:%S %Z")


def log_to_terminal() -> None:
    class Plain(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return plain(super().format(record))

    handler = logging.StreamHandler()
    handler.setFormatter(Plain("%(asctime)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("cluster")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)


def this_command() -> str:
    """How to run this installation's slotbook from the user's shell."""
    script, on_path = Path(sys.argv[0]).absolute(), shutil.which("slotbook")
    return "slotbook" if on_path and Path(on_path).resolve() == script.resolve() else shlex.quote(str(script))
