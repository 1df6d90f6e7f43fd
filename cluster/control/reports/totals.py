"""This module adds up a report of any size without holding up the ledger's event loop."""

import asyncio
import sqlite3
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from contextlib import aclosing, asynccontextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from cluster.common.errors import Invalid
from cluster.common.event_loop import in_slices
from cluster.control import sums
from cluster.protocol.booking import Booking

MOST_GROUPS = 100_000
Parts = AsyncGenerator[sums.Part, None]


async def read(
    db: sqlite3.Connection, table: sums.SumTable, query: sums.ReportQuery, accruing: Sequence[Booking], now: datetime
) -> Parts:
    """Yields what is stored now, and what these live bookings have come to.

    One that ends meanwhile still counts once.
    """
    async with _rows_as_of_now(db, *sums.select(table, query)) as rows:
        async for part in in_slices(sums.stored(table, query, rows)):
            yield part
    async for booking in in_slices(accruing, 1):  # A long booking has a part for each day.
        for part in sums.matching(table, query, sums.of_bookings([booking], now)):
            yield part


async def add_up(parts: Parts, names: Sequence[str]) -> tuple[dict[str, int], list[sums.Part]]:
    """Returns the sum of all the parts, and the sum of each group in order."""
    whole: sums.Totals = {(): dict.fromkeys(names, 0)}
    groups: sums.Totals = {}
    async with aclosing(parts):
        async for group, measures in parts:
            sums.add_part(whole, names, ((), measures))
            sums.add_part(groups, names, (group, measures))
            if len(groups) > MOST_GROUPS:
                message = f"A report may have {MOST_GROUPS} rows. Ask for fewer days, or group by less."
                raise Invalid("report_too_large", message, param="group_by")
    return whole[()], [(group, groups[group]) async for group in in_slices(sorted(groups), 1000) if group]


@asynccontextmanager
async def _rows_as_of_now(
    db: sqlite3.Connection, sql: str, parameters: Sequence[str]
) -> AsyncIterator[Iterable[tuple[Any, ...]]]:
    """Runs a query in a thread, where SQLite works without the GIL, on a connection that sees no later write."""
    if not (own := _begin_reading(db)):
        yield db.execute(sql, parameters).fetchall()
        return
    work = asyncio.ensure_future(asyncio.to_thread(own.execute, f"CREATE TEMP TABLE found AS {sql}", parameters))
    try:
        await asyncio.shield(work)
        yield own.execute("SELECT * FROM found")
    finally:
        work.add_done_callback(lambda _: own.close())  # The thread cannot be cancelled, so it ends first.


def _begin_reading(db: sqlite3.Connection) -> sqlite3.Connection | None:
    """Opens a second connection. It returns None if the projection has no file, as when read-only or on a full disk."""
    file = Path(db.execute("PRAGMA database_list").fetchone()[2])
    if not file.is_file():
        return None
    own = sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True, check_same_thread=False)
    own.execute("BEGIN")
    own.execute("SELECT * FROM position").fetchall()  # A transaction's view is fixed by its first read.
    return own
