"""Reports as CSV."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal

from fastapi import Response

Format = Literal["json", "csv"]

OR_CSV: dict[int | str, dict[str, Any]] = {200: {"content": {"text/csv": {}}}}

_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")  # noqa: RUF001  (spreadsheets take the wide forms too)


def as_csv(name: str, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> Response:
    """Each column of nanos is followed by one in currency units, since a spreadsheet rounds long integers."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(name for column in columns for name in dict.fromkeys([column, _in_units(column)]))
    writer.writerows([cell for column in columns for cell in _cells(column, row[column])] for row in rows)
    disposition = {"content-disposition": f'attachment; filename="{name}.csv"'}
    return Response(text.getvalue(), media_type="text/csv", headers=disposition)


def _in_units(column: str) -> str:
    return "amount" if column == "nanos" else column.removesuffix("_nanos")


def _cells(column: str, value: object) -> list[object]:
    if column.endswith("nanos"):
        return [value, f"{Decimal(f'{value}e-9'):f}"]
    if isinstance(value, datetime):
        return [value.isoformat()]
    return [f"'{value}" if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS) else value]
