"""The report service adds up reports a slice at a time, so that sales and heartbeats go on meanwhile.

Each method whose name ends in `_body` returns its report as compressed JSON or CSV, ready to be sent.
"""

import asyncio
import sqlite3
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from cluster.booking.calendar import Calendar
from cluster.common.errors import Invalid
from cluster.common.event_loop import in_slices
from cluster.control.bookings.gpu_use import busy_time, gpu_use_of
from cluster.control.bookings.service import BookingService
from cluster.control.common import bodies, sums
from cluster.control.common.accounts import TENANTS, balance_of, require_tenant
from cluster.control.common.service import Service, ServiceContext
from cluster.control.host_accounts import HOST_DAYS, accruing
from cluster.control.rentals.records import RENTALS, rent_by_day
from cluster.control.reports import views
from cluster.control.reports.statement import StatementView, statement_view
from cluster.control.tenants import tenant_view
from cluster.control.usage import trace_of
from cluster.protocol.callers import Caller

MOST_GROUPS = 100_000

_Parts = AsyncGenerator[sums.Part, None]


class ReportService(Service):
    def __init__(self, context: ServiceContext, bookings: BookingService) -> None:
        super().__init__(context)
        self._bookings = bookings

    async def statement(self, caller: Caller, booking_id: str) -> StatementView:
        booking = self._bookings.visible_to(caller, booking_id)
        runs = sums.total(self.context.db, sums.DELIVERED, sums.ReportQuery({"booking": booking_id}))[()]
        model, trace = self.context.models.get(booking.model), trace_of(self.context.db, booking_id)
        state = self._bookings.view(booking).state
        context, gpu_use = (
            booking.context or (model.context if model else None),
            gpu_use_of(self.context.db, booking_id),
        )
        return statement_view(booking, state, runs, trace, gpu_use, context, self.context.clock())

    async def usage(self, query: sums.ReportQuery) -> views.UsageView:
        state, now = self.state, self.context.clock()
        require_tenant(self.state, name := query.only.get("tenant"))
        is_whole = "member" not in query.only
        balance = balance_of(state, name, now) if name and is_whole and state[TENANTS][name].prepaid else None
        if model := self.context.model_names.get(query.only.get("model", "")):
            query = replace(query, only={**query.only, "model": model})
        stored = replace(query, by=["tags" if name == "tag" else name for name in query.by])
        whole, parts = await _add_up(self._parts(sums.USAGE, stored), sums.USAGE.measures, partial(_by_tag, query))
        groups = [views.usage_group(state, query, part) async for part in in_slices(parts)]
        return views.UsageView.model_construct(None, **whole, balance_nanos=balance, groups=groups)

    async def usage_body(self, query: sums.ReportQuery, format: bodies.BodyFormat) -> bytes:
        report = await self.usage(query)
        if format == "json":
            return await bodies.as_json(dict(report), "groups", report.groups)
        columns = [*query.by, *(["key_name"] if "key" in query.by else []), *sums.USAGE.measures]
        rows = (dict([*group.items(), *group["group"].items()]) for group in report.groups)
        return await bodies.as_csv(columns, rows if query.by else [dict(report)])

    async def earnings(self, query: sums.ReportQuery) -> views.EarningsView:
        whole, parts = await _add_up(self._earnings(query), views.EARNINGS_MEASURES)
        groups = [views.earnings_group(query, part) async for part in in_slices(parts)]
        return views.EarningsView.model_construct(**views.earnings(whole), groups=groups)

    async def earnings_body(self, query: sums.ReportQuery, format: bodies.BodyFormat) -> bytes:
        report = await self.earnings(query)
        if format == "json":
            return await bodies.as_json(dict(report), "groups", report.groups)
        rows = (dict([*group, *group.group.items()]) for group in report.groups)
        return await bodies.as_csv([*query.by, *views.Earnings.model_fields], rows if query.by else [dict(report)])

    async def accounts(self, tenant: str | None) -> list[views.AccountView]:
        require_tenant(self.state, tenant)
        names = in_slices([tenant] if tenant else list(self.state[TENANTS]))
        return [account async for name in names for account in views.account_views(self.state, name)]

    async def accounts_body(self, tenant: str | None, format: bodies.BodyFormat) -> bytes:
        found = await self.accounts(tenant)
        if format == "json":
            return await bodies.as_page(found)
        return await bodies.as_csv(list(views.AccountView.model_fields), map(dict, found))

    async def tenants_body(self) -> bytes:
        """Lists every tenant with its balance and its spending this month."""
        state, now = self.state, self.context.clock()
        return await bodies.as_page(tenant_view(state, state[TENANTS][name], now) for name in list(state[TENANTS]))

    async def _parts(self, table: sums.SumTable, query: sums.ReportQuery) -> _Parts:
        """Yields the stored sums that match a query, and then what the live bookings add to them.

        Both are taken as of one moment, so a booking that ends meanwhile still counts once.
        """
        now = self.context.clock()
        due = [b for b in self.state[Calendar].due(now) if query.only.get("tenant", b.tenant) == b.tenant]
        uses = {b.id: gpu_use_of(self.context.db, b.id) for b in due if b.bare and table is sums.EARNINGS}
        async with _rows_as_of_now(self.context.db, *sums.select(table, query)) as rows:
            async for part in in_slices(sums.stored(table, query, rows)):
                yield part
        async for booking in in_slices(due, 1):  # A long booking has a part for each day.
            for live in (sums.of_booking(booking, now), busy_time(booking, uses.get(booking.id, ()))):
                for part in sums.matching(table, query, live):
                    yield part

    async def _earnings(self, query: sums.ReportQuery) -> _Parts:
        """Yields what each device earned, and then the time in which it could have, grouped as the query asks."""
        state, now, used = self.state, self.context.clock(), set[str]()
        by_device = replace(query, only={}, by=("device", "day") if "day" in query.by else ("device",))
        host_days = [*state[HOST_DAYS].values(), *accruing(state, state[Calendar].due(now), now)]
        async with aclosing(self._parts(sums.EARNINGS, by_device)) as earned:
            async for part in earned:
                used.add(part[0][0])
                if regrouped := views.earnings_part(state, query, part):
                    yield regrouped
        async for part in in_slices(
            chain(views.host_shares(query, host_days), views.known_time(state, query, used, now))
        ):
            if regrouped := views.earnings_part(state, query, part):
                yield regrouped
        async with aclosing(self._rent(replace(query, only={}, by=sums.RENT.dimensions))) as rent:
            async for part in rent:
                if regrouped := views.rent_part(query, part):
                    yield regrouped

    async def _rent(self, query: sums.ReportQuery) -> _Parts:
        live = [rental.so_far(self.context.clock()) for rental in self.state[RENTALS].values()]
        async with _rows_as_of_now(self.context.db, *sums.select(sums.RENT, query)) as rows:
            async for part in in_slices(sums.stored(sums.RENT, query, rows)):
                yield part
        for part in (part for paid in live for part in sums.matching(sums.RENT, query, rent_by_day(paid))):
            yield part


def _by_tag(query: sums.ReportQuery, group: sums.Group) -> list[sums.Group]:
    """Returns a group for each of a group's tags, if the query is by `tag`."""
    if "tag" not in query.by:
        return [group]
    at = query.by.index("tag")
    return [(*group[:at], tag, *group[at + 1 :]) for tag in group[at].split(",")]


async def _add_up(
    parts: _Parts, names: Sequence[str], groups_of: Callable[[sums.Group], list[sums.Group]] = lambda group: [group]
) -> tuple[dict[str, int], list[sums.Part]]:
    """Returns the sum of all the parts, and the sum of each group in order. A part counts once in the whole."""
    whole: sums.Totals = {(): dict.fromkeys(names, 0)}
    groups: sums.Totals = {}
    async with aclosing(parts):
        async for group, measures in parts:
            sums.add_part(whole, names, ((), measures))
            for one in groups_of(group):
                sums.add_part(groups, names, (one, measures))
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
