"""The report service adds up reports a slice at a time, so that sales and heartbeats go on meanwhile.

Each method whose name ends in `_body` returns its report as compressed JSON or CSV, ready to be sent.
"""

from contextlib import aclosing
from dataclasses import replace

from cluster.booking.calendar import Calendar
from cluster.common.event_loop import in_slices
from cluster.control import sums
from cluster.control.accounts import TENANTS, balance_of, require_tenant
from cluster.control.bookings.service import BookingService
from cluster.control.common import bodies
from cluster.control.common.service import Service, ServiceContext
from cluster.control.reports import totals, views
from cluster.control.tenants import tenant_view
from cluster.control.usage import speed_history_of
from cluster.protocol.callers import Caller


class ReportService(Service):
    def __init__(self, context: ServiceContext, bookings: BookingService) -> None:
        super().__init__(context)
        self._bookings = bookings

    async def statement(self, caller: Caller, booking_id: str) -> views.StatementView:
        booking = self._bookings.visible_to(caller, booking_id)
        runs = sums.total(self.context.db, sums.DELIVERED, sums.ReportQuery({"booking": booking_id}), {})[()]
        history = speed_history_of(self.context.db, booking_id)
        return views.statement_view(booking, self._bookings.view(booking).state, runs, history, self.context.clock())

    async def usage(self, query: sums.ReportQuery) -> views.UsageView:
        state, now = self.state, self.context.clock()
        require_tenant(self.state, name := query.only.get("tenant"))
        balance = balance_of(state, name, now) if name and state[TENANTS][name].prepaid else None
        whole, parts = await totals.add_up(self._parts(sums.USAGE, query), sums.USAGE.measures)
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
        whole, parts = await totals.add_up(self._earnings(query), (*sums.EARNINGS.measures, "known_us"))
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

    def _parts(self, table: sums.SumTable, query: sums.ReportQuery) -> totals.Parts:
        """Yields the stored sums that match a query, and then what the live bookings add to them."""
        now = self.context.clock()
        due = [b for b in self.state[Calendar].due(now) if query.only.get("tenant", b.tenant) == b.tenant]
        return totals.read(self.context.db, table, query, due, now)

    async def _earnings(self, query: sums.ReportQuery) -> totals.Parts:
        """Yields what each device earned, and then the time in which it could have, grouped as the query asks."""
        state, now, used = self.state, self.context.clock(), set[str]()
        by_device = replace(query, only={}, by=("device", "day") if "day" in query.by else ("device",))
        async with aclosing(self._parts(sums.EARNINGS, by_device)) as earned:
            async for part in earned:
                used.add(part[0][0])
                if regrouped := views.earnings_part(state, query, part):
                    yield regrouped
        async for part in in_slices(views.known_time(state, query, used, now)):
            if regrouped := views.earnings_part(state, query, part):
                yield regrouped
