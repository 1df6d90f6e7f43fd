"""Large answers are written as JSON or CSV, and compressed with gzip.

The ledger writes them, because unpickling their rows would stall a gateway's streams. So would copying tens of
megabytes at once, which is why they are compressed.
"""

import csv
import gzip
import io
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal, TextIO

from pydantic_core import to_json

from cluster.common.event_loop import in_slices

BodyFormat = Literal["json", "csv"]
_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")  # noqa: RUF001
"""A spreadsheet runs a cell that begins with one of these, even in its wide form, so such a cell is quoted."""


async def as_json(fields: Mapping[str, Any], name: str, rows: Iterable[object]) -> bytes:
    """Returns an object with these fields, followed by the list of rows under `name`."""
    others = {field: value for field, value in fields.items() if field != name}
    with _compressing(body := io.BytesIO()) as text:
        text.write(to_json(others | {name: []}).decode().removesuffix("]}"))
        async for number, row in in_slices(enumerate(rows)):
            text.write("," * (number > 0) + to_json(row).decode())
        text.write("]}")
    return body.getvalue()


async def as_page(rows: Iterable[object], *, has_more: bool = False) -> bytes:
    return await as_json({"has_more": has_more}, "data", rows)


async def as_csv(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> bytes:
    """Returns a table. Each column of nanos is followed by one in currency, as spreadsheets round long integers."""
    with _compressing(body := io.BytesIO()) as text:
        writer = csv.writer(text)
        writer.writerow(name for column in columns for name in dict.fromkeys([column, _in_units(column)]))
        async for row in in_slices(rows):
            writer.writerow([cell for column in columns for cell in _cells(column, row[column])])
    return body.getvalue()


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """Returns a small table. It begins with the mark by which a spreadsheet knows UTF-8."""
    csv.writer(text := io.StringIO()).writerows(map(_as_text, row) for row in rows)
    return f"\ufeff{text.getvalue()}"


def _compressing(body: io.BytesIO) -> TextIO:
    return gzip.open(body, "wt", compresslevel=1, encoding="utf-8", newline="")


def _in_units(column: str) -> str:
    return "amount" if column == "nanos" else column.removesuffix("_nanos")


def _cells(column: str, value: object) -> list[object]:
    if column.endswith("nanos"):
        return [value, f"{Decimal(f'{value}e-9'):f}"]
    if isinstance(value, datetime):
        return [value.isoformat()]
    return [_as_text(value)]


def _as_text(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS) else value
