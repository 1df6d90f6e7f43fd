"""The calendar, statements, usage, earnings and accounts."""

import asyncio

from cluster.ledger import history, sums
from cluster.ledger.callers import Caller
from cluster.ledger.desks.bookings import BookingDesk
from cluster.ledger.views import calendar
from cluster.ledger.views import reports as views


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
        self._require_tenant(query.only.get("tenant"))
        return views.usage_view(self._books, query, self._total(sums.USAGE, query), self._clock())

    async def earnings(self, query: sums.Query) -> views.EarningsView:
        by = ("device", "day") if "day" in query.by else ("device",)
        found = self._total(sums.EARNINGS, sums.Query({}, by, query.first_day, query.last_day))
        return views.earnings_view(self._books, query, found, self._clock())

    async def accounts(self, tenant: str | None) -> list[views.AccountView]:
        self._require_tenant(tenant)
        return views.account_views(self._books, tenant)

    def _total(self, table: sums.Sums, query: sums.Query) -> sums.Totals:
        now = self._clock()
        return sums.total(
            self._reader.projection.db, table, query, sums.of_bookings(self._books.calendar.due(now), now)
        )
