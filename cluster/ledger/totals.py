"""Adds up a report of any size without holding up the ledger's loop."""

import asyncio
import sqlite3
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from contextlib import aclosing, asynccontextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from cluster.common.errors import Invalid
from cluster.common.event_loop import in_slices
from cluster.ledger import sums
from cluster.protocol.booking import Booking

MOST_GROUPS = 100_000

Parts = AsyncGenerator[sums.Part, None]


async def read(
    db: sqlite3.Connection, table: sums.Sums, query: sums.Query, accruing: Sequence[Booking], now: datetime
) -> Parts:
    """What is stored now, and what these live bookings have come to. One that ends meanwhile still counts once."""
    async with _rows_as_of_now(db, *sums.select(table, query)) as rows:
        async for part in in_slices(sums.stored(table, query, rows)):
            yield part
    async for booking in in_slices(accruing, 1):  # a long one has a part for each day
        for part in sums.matching(table, query, sums.of_bookings([booking], now)):
            yield part


async def add_up(parts: Parts, names: Sequence[str]) -> tuple[dict[str, int], list[sums.Part]]:
    """The sum of them all, and each group's in order."""
    whole: sums.Totals = {(): dict.fromkeys(names, 0)}
    groups: sums.Totals = {}
    async with aclosing(parts):
        async for group, figures in parts:
            sums.add_part(whole, names, ((), figures))
            sums.add_part(groups, names, (group, figures))
            if len(groups) > MOST_GROUPS:
                message = f"A report may have {MOST_GROUPS} rows. Ask for fewer days, or group by less."
                raise Invalid("report_too_large", message, param="group_by")
    return whole[()], [(group, groups[group]) async for group in in_slices(sorted(groups), 1000) if group]


@asynccontextmanager
async def _rows_as_of_now(
    db: sqlite3.Connection, sql: str, parameters: Sequence[str]
) -> AsyncIterator[Iterable[tuple[Any, ...]]]:
    """SQLite does the work in a thread and without the GIL, on a connection that sees no later write."""
    if not (own := _begin_reading(db)):
        yield db.execute(sql, parameters).fetchall()
        return
    work = asyncio.ensure_future(asyncio.to_thread(own.execute, f"CREATE TEMP TABLE found AS {sql}", parameters))
    try:
        await asyncio.shield(work)
        yield own.execute("SELECT * FROM found")
    finally:
        work.add_done_callback(lambda _: own.close())  # never under the thread, which cannot be cancelled


def _begin_reading(db: sqlite3.Connection) -> sqlite3.Connection | None:
    """None for a projection that has no file, as in read-only mode or on a full disk."""
    file = Path(db.execute("PRAGMA database_list").fetchone()[2])
    if not file.is_file():
        return None
    own = sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True, check_same_thread=False)
    own.execute("BEGIN")
    own.execute("SELECT * FROM position").fetchall()  # a transaction's view is fixed by its first read
    return own
