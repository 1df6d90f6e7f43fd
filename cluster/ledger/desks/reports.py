"""Statements, usage, earnings and accounts."""

from cluster.ledger import sums
from cluster.ledger.callers import Caller
from cluster.ledger.desks.bookings import BookingDesk
from cluster.ledger.views import reports as views


class ReportDesk(BookingDesk):
    async def statement(self, caller: Caller, booking_id: str) -> views.StatementView:
        booking = self._find_booking(caller, booking_id)
        runs = sums.total(self._reader.projection.db, sums.DELIVERED, sums.Query({"booking": booking_id}), {})[()]
        return views.statement_view(booking, self._booking_view(booking).state, runs, self._clock())

    async def usage(self, query: sums.Query) -> views.UsageView:
        self._require_tenant(query.only.get("tenant"))
        return views.usage_view(self._books, query, self._total(sums.USAGE, query), self._clock())

    async def earnings(self, query: sums.Query) -> views.EarningsView:
        daily = sums.Query({}, ("day", "device"), query.first_day, query.last_day)
        return views.earnings_view(self._books, query, self._total(sums.EARNINGS, daily), self._clock())

    async def accounts(self, tenant: str | None) -> list[views.AccountView]:
        self._require_tenant(tenant)
        return views.account_views(self._books, tenant)

    def _total(self, table: sums.Sums, query: sums.Query) -> sums.Totals:
        now = self._clock()
        return sums.total(
            self._reader.projection.db, table, query, sums.of_bookings(self._books.calendar.due(now), now)
        )
