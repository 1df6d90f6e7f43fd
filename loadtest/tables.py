"""Reads CSV tables, and prints Markdown ones, which can be pasted into the docs."""

import csv
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any


def read_lines(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"{path} cannot be read as UTF-8 text: {error}") from None


def read_csv(path: Path, columns: Mapping[str, Callable[[str], Any]]) -> list[tuple[Any, ...]]:
    """Returns these columns of each row that is not blank, converted. It exits with the line of a wrong value."""
    reader = csv.reader(read_lines(path))
    filled = (cells for row in reader if any(cells := [cell.strip() for cell in row]))
    heading = [name.lower() for name in next(filled, [])]
    if lacking := [name for name in columns if name.lower() not in heading]:
        raise SystemExit(f"The first line of {path} must name the columns {', '.join(lacking)}, with commas between.")
    places = [(heading.index(name.lower()), convert) for name, convert in columns.items()]
    try:
        return [tuple(convert(cells[place]) for place, convert in places) for cells in filled]
    except (ValueError, IndexError) as error:
        raise SystemExit(f"Line {reader.line_num} of {path} has a wrong or missing value: {error}") from None


def print_table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(heading, *rows, strict=True)]
    for row in (heading, ["-" * width for width in widths], *rows):
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)), "|", flush=True)
