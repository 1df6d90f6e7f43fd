"""The invoice service shows invoices, makes adjustments and closes months.

Drafts are worked out a slice at a time, so that sales and heartbeats go on meanwhile. What is recorded in
between is either on them or left for the next invoice.
"""

import asyncio
from collections.abc import Sequence
from datetime import datetime
from itertools import chain

from pydantic import BaseModel, Field

from cluster.common.errors import Conflict, NotFound, OutOfFunds
from cluster.common.event_loop import in_slices
from cluster.common.ids import new_id
from cluster.common.units import format_nanos, format_time
from cluster.control.common import bodies
from cluster.control.common.accounts import TENANTS, Tenant, find_tenant
from cluster.control.common.confirmations import Plan, Planned, Preview, code_for, confirmed
from cluster.control.common.service import Service, ServiceContext
from cluster.control.invoices.drafts import Drafter
from cluster.control.invoices.months import open_months
from cluster.control.invoices.records import (
    ADJUSTMENTS,
    CLOSED_MONTHS,
    AdjustmentMade,
    Invoice,
    InvoiceIssued,
    InvoiceLine,
    MonthClosed,
    Period,
    issued,
)
from cluster.control.keys.records import funds_left
from cluster.ledger.state import Events, LedgerState
from cluster.protocol.callers import Caller, ChangeContext, QuotaKey

MOST_ADJUSTMENTS = 10_000
_CSV_HEADING = ("month", "status", "tenant", "cost_centre", "prepaid", "currency")


class MonthView(Period):
    closed_at: datetime | None = Field(description="Null while it is open")


class InvoiceView(Invoice):
    closed_at: datetime | None = Field(description="Null for a draft, which changes until its month is closed")


class MonthTotal(Period):
    invoices: int
    total_nanos: int


class Closing(Preview):
    months: list[MonthTotal] = Field(description="The month, after any earlier ones that are still open")


class AdjustmentView(BaseModel):
    id: str
    tenant: str
    month: str = Field(description="The month whose invoice lists it")
    nanos: int = Field(description="Negative for a refund")
    reason: str


class InvoiceService(Service):
    def __init__(self, context: ServiceContext) -> None:
        super().__init__(context)
        self._drafting = asyncio.Lock()
        """No month is closed or adjusted while drafts are being worked out."""

    async def months(self) -> list[MonthView]:
        """Returns every month so far, oldest first."""
        closed = [MonthView(**dict(stamp.value), closed_at=stamp.at) for stamp in self.state[CLOSED_MONTHS].values()]
        return closed + [MonthView(**dict(period), closed_at=None) for period in self._open_months()]

    async def invoices(self, month: str, tenant: str | None = None) -> list[InvoiceView]:
        """Returns a month's invoices by tenant, or their drafts if it is open."""
        tenants = [find_tenant(self.state, name) for name in ([tenant] if tenant else sorted(self.state[TENANTS]))]
        async with self._drafting:
            if closed := self.state[CLOSED_MONTHS].get(month):
                found = [one async for its in in_slices(tenants, 1) for one in issued(self.context.db, its.name, month)]
            else:
                found = (await self._drafts(tenants, self._open_until(month)))[month]
        return [InvoiceView(**dict(invoice), closed_at=closed.at if closed else None) for invoice in found]

    async def invoice(self, month: str, tenant: str) -> InvoiceView:
        if not (found := await self.invoices(month, tenant)):
            raise NotFound("invoice_not_found", f"{tenant} has no invoice for {month}, as it was no tenant then.")
        return found[0]

    async def invoices_body(self, month: str, tenant: str | None, format: bodies.BodyFormat) -> bytes:
        """The CSV form has a row for each line and none for a total, so that a spreadsheet can add up any column."""
        found = await self.invoices(month, tenant)
        if format == "json":
            return await bodies.as_page(found)
        rows = (
            {**dict(invoice), "status": "closed" if invoice.closed_at else "draft", **dict(line)}
            for invoice in found
            for line in invoice.lines
        )
        return await bodies.as_csv([*_CSV_HEADING, *InvoiceLine.model_fields], rows)

    async def preview_closing(self, caller: Caller, month: str) -> Closing:
        async with self._drafting:
            return self._preview(caller, await self._closing(month))

    async def close(self, origin: ChangeContext, month: str, confirmation: str | None = None) -> MonthView:
        """Closes a month, and every earlier one that is still open, each with its own invoices."""
        async with self._drafting:
            await self.context.change(origin, month, confirmed(await self._closing(month), confirmation))
        closed = self.state[CLOSED_MONTHS][month]
        return MonthView(**dict(closed.value), closed_at=closed.at)

    async def adjust(
        self, origin: ChangeContext, tenant: str, nanos: int, reason: str, month: str | None = None
    ) -> AdjustmentView:
        """Charges or refunds a tenant at once, and lists that on the invoice of an open month or the present one."""
        context = self.context
        find_tenant(self.state, tenant)
        await context.leases.until_known()
        async with self._drafting, context.leases.recalled(tenant):
            month = month or self._open_months()[-1].month
            made = AdjustmentMade(adjustment=new_id("adj"), tenant=tenant, month=month, nanos=nanos, reason=reason)

            def decide(state: LedgerState, now: datetime) -> Events:
                self._open_until(made.month)
                if len(state[ADJUSTMENTS]) >= MOST_ADJUSTMENTS:
                    message = f"{MOST_ADJUSTMENTS} adjustments are waiting for an invoice. Close a month first."
                    raise Conflict("too_many_adjustments", message)
                left = funds_left(state, balance := QuotaKey("balance", tenant))
                if left is not None and nanos > (free := max(0, left - context.gateways.leased(balance))):
                    message = f"{tenant} is prepaid, and has only {format_nanos(free)} left. Add credit first."
                    raise OutOfFunds("insufficient_quota", message, param="charge")
                yield made

            return AdjustmentView(**dict(made), id=await context.change(origin, made.adjustment, decide))

    def _open_months(self) -> list[Period]:
        return open_months(self.state, self.context.db, self.context.config.invoices.timezone, self.context.clock())

    def _open_until(self, month: str) -> list[Period]:
        """Returns the open months up to this one, which must be open."""
        if closed := self.state[CLOSED_MONTHS].get(month):
            message = f"{month} was closed at {format_time(closed.at)}, and never changes. Corrections go on the next."
            raise Conflict("month_closed", message, param="month")
        periods = self._open_months()
        if not periods[0].month <= month <= periods[-1].month:
            first = min(self.state[CLOSED_MONTHS], default=periods[0].month)
            message = f"There are invoices for {first} to {periods[-1].month}, and none for {month}."
            raise NotFound("month_not_found", message, param="month")
        return [period for period in periods if period.month <= month]

    async def _drafts(self, tenants: Sequence[Tenant], periods: Sequence[Period]) -> dict[str, list[Invoice]]:
        context = self.context
        drafter = Drafter(self.state, lambda: context.db, context.config.invoices, context.clock())
        by_month: dict[str, list[Invoice]] = {period.month: [] for period in periods}
        for tenant in tenants:
            async for draft in drafter.drafts(tenant, periods):
                by_month[draft.month].append(draft)
        return by_month

    async def _closing(self, month: str) -> Plan[Closing]:
        """Works out the invoices, and returns the plan that issues them.

        It is the plan that refuses a closed month, so that a retry with an `Idempotency-Key` is not refused.
        """
        periods = [] if month in self.state[CLOSED_MONTHS] else self._open_until(month)
        if periods and self.context.clock() < (last := periods[-1]).end:
            message = f"{month} ends at {format_time(last.end)}, which is midnight in {last.timezone}. Close it then."
            raise Conflict("month_not_over", message, param="month")
        drafts = await self._drafts([tenant for _, tenant in sorted(self.state[TENANTS].items())], periods)
        codes = [code_for(one.model_dump_json()) async for one in in_slices(chain(*drafts.values()), 1)]

        def plan(state: LedgerState, now: datetime) -> Planned[Closing]:
            self._open_until(month)
            totals = []
            for period in periods:
                invoices = drafts[period.month]
                yield from (InvoiceIssued(invoice=invoice) for invoice in invoices)
                yield MonthClosed(period=period)
                total = sum(invoice.total_nanos for invoice in invoices)
                totals.append(MonthTotal(**dict(period), invoices=len(invoices), total_nanos=total))
            return Closing(months=totals, confirmation=code_for(totals, codes))

        return plan
