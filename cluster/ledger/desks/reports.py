"""The calendar, statements, usage, earnings and accounts."""

import asyncio
from contextlib import aclosing
from dataclasses import replace

from cluster.common.event_loop import in_slices
from cluster.ledger import bodies, history, sums, totals
from cluster.ledger.desks.bookings import BookingDesk
from cluster.ledger.views import calendar
from cluster.ledger.views import reports as views
from cluster.protocol.callers import Caller


class ReportDesk(BookingDesk):
    async def calendar(self, caller: Caller, query: calendar.Query) -> bytes:
        """A CalendarView as JSON, which travels between processes far more quickly than its thousands of parts."""
        books, scales = self._books, self._config.cluster.autoscale is not None
        devices = calendar.devices(books, self._require_observed(), self._catalog.models, come_and_go=scales)
        types = sorted({device.type for device in devices})
        devices, rows = calendar.matching(devices, query.search), []
        moved = [booking for booking in books.calendar.due(self._clock()) if booking.left]
        for device in devices[query.offset :][: query.limit]:
            most = calendar.MOST_CLAIMS + 1
            ended = history.ended_on(self._reader.projection.db, device.id, query.start, query.end, most)
            earlier = [*ended, *calendar.moved_from(filter(lambda b: b.id in books.live, moved), device.id, query)]
            rows.append(calendar.row(books, caller, device, query, earlier))
            await asyncio.sleep(0)  # sales and gateways' reports go on between rows
        page = calendar.CalendarView.model_construct(total=len(devices), types=types, devices=rows)
        return page.model_dump_json().encode()

    async def statement(self, caller: Caller, booking_id: str) -> views.StatementView:
        booking = self._find_booking(caller, booking_id)
        runs = sums.total(self._reader.projection.db, sums.DELIVERED, sums.Query({"booking": booking_id}), {})[()]
        trace = history.trace_of(self._reader.projection.db, booking_id)
        return views.statement_view(booking, self._booking_view(booking).state, runs, trace, self._clock())

    async def usage(self, query: sums.Query) -> views.UsageView:
        books, now = self._books, self._clock()
        self._require_tenant(name := query.only.get("tenant"))
        balance = books.balance(name, now) if name and books.tenants[name].prepaid else None
        whole, parts = await totals.add_up(self._parts(sums.USAGE, query), sums.USAGE.figures)
        groups = [views.usage_group(books, query, part) async for part in in_slices(parts)]
        return views.UsageView.model_construct(None, **whole, balance_nanos=balance, groups=groups)

    async def usage_body(self, query: sums.Query, format: bodies.Format) -> bytes:
        report = await self.usage(query)
        if format == "json":
            return await bodies.as_json(dict(report), "groups", report.groups)
        columns = [*query.by, *(["key_name"] if "key" in query.by else []), *sums.USAGE.figures]
        rows = (dict([*group.items(), *group["group"].items()]) for group in report.groups)
        return await bodies.as_csv(columns, rows if query.by else [dict(report)])

    async def earnings(self, query: sums.Query) -> views.EarningsView:
        whole, parts = await totals.add_up(self._earnings(query), (*sums.EARNINGS.figures, "known_us"))
        groups = [views.earnings_group(query, part) async for part in in_slices(parts)]
        return views.EarningsView.model_construct(**views.earnings(whole), groups=groups)

    async def earnings_body(self, query: sums.Query, format: bodies.Format) -> bytes:
        report = await self.earnings(query)
        if format == "json":
            return await bodies.as_json(dict(report), "groups", report.groups)
        rows = (dict([*group, *group.group.items()]) for group in report.groups)
        return await bodies.as_csv([*query.by, *views.Earnings.model_fields], rows if query.by else [dict(report)])

    async def accounts(self, tenant: str | None) -> list[views.AccountView]:
        self._require_tenant(tenant)
        names = in_slices([tenant] if tenant else list(self._books.tenants))
        return [account async for name in names for account in views.account_views(self._books, name)]

    async def accounts_body(self, tenant: str | None, format: bodies.Format) -> bytes:
        found = await self.accounts(tenant)
        if format == "json":
            return await bodies.as_page(found)
        return await bodies.as_csv(list(views.AccountView.model_fields), map(dict, found))

    def _parts(self, table: sums.Sums, query: sums.Query) -> totals.Parts:
        now = self._clock()
        due = [b for b in self._books.calendar.due(now) if query.only.get("tenant", b.tenant) == b.tenant]
        return totals.read(self._reader.projection.db, table, query, due, now)

    async def _earnings(self, query: sums.Query) -> totals.Parts:
        books, now, used = self._books, self._clock(), set[str]()
        by_device = replace(query, only={}, by=("device", "day") if "day" in query.by else ("device",))
        async with aclosing(self._parts(sums.EARNINGS, by_device)) as earned:
            async for part in earned:
                used.add(part[0][0])
                if regrouped := views.earnings_part(books, query, part):
                    yield regrouped
        async for part in in_slices(views.known_time(books, query, used, now)):
            if regrouped := views.earnings_part(books, query, part):
                yield regrouped
