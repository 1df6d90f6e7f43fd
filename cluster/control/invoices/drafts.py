"""A draft is the invoice that a tenant would get for an open month, if that were closed now."""

import sqlite3
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import chain, pairwise
from typing import Any
from zoneinfo import ZoneInfo

from cluster.booking.calendar import Calendar
from cluster.common.event_loop import in_slices
from cluster.config.schema import InvoicesConfig
from cluster.control.bookings.history import look_up_booking
from cluster.control.common import uninvoiced
from cluster.control.common.accounts import Tenant
from cluster.control.invoices.records import ADJUSTMENTS, INVOICED_BALANCES, Invoice, InvoiceLine, Period, rounded
from cluster.ledger.state import LedgerState
from cluster.protocol.booking import Booking

_BOOKING_ITEMS: dict[uninvoiced.Item, tuple[str, str]] = {
    "booking": ("booking", "{}"),
    "late_start": ("credit", "Late start: {}"),
    "downtime": ("credit", "Downtime: {}"),
    "misses": ("credit", "Missed requests: {}"),
    "cancellation_fee": ("fee", "Cancellation fee: {}"),
}
"""Each has the kind and the text of its line. A booking's lines come in this order."""


@dataclass(frozen=True)
class Drafter:
    state: LedgerState
    db: Callable[[], sqlite3.Connection]
    config: InvoicesConfig
    now: datetime

    async def drafts(self, tenant: Tenant, periods: Sequence[Period]) -> AsyncIterator[Invoice]:
        """Yields the tenant's draft for each of these months, of which the first must be the first that is open."""
        balance = self.state[INVOICED_BALANCES].get(tenant.name, 0)
        async for period in in_slices(periods, 1):
            lines, added = await self._lines(tenant.name, period, is_first=period is periods[0])
            total = sum(line.nanos for line in lines)
            if rest := rounded(total) - sum(line.rounded_nanos for line in lines):
                rounding = {"kind": "rounding", "item": "rounding", "subject": "", "text": "Rounding"}
                lines.append(InvoiceLine.model_validate(rounding | {"nanos": 0, "rounded_nanos": rest}))
            balance += added - total
            if not (lines or added or _existed_in(tenant, period)):
                continue
            yield Invoice(
                **dict(period),
                tenant=tenant.name,
                cost_centre=tenant.cost_centre,
                prepaid=tenant.prepaid,
                issuer=self.config.issuer,
                currency=self.config.currency,
                lines=tuple(lines),
                total_nanos=total,
                rounded_nanos=rounded(total),
                credit_added_nanos=added,
                balance_nanos=balance if tenant.prepaid else None,
            )

    async def _lines(self, tenant: str, period: Period, *, is_first: bool) -> tuple[list[InvoiceLine], int]:
        """Returns a month's lines and the credit that was added. The first open month takes all that came late.

        A booking that runs past the month's end is charged up to there, and what it had come to at the month's start is
        the earlier months'.
        """
        # These are read at one moment, so that a booking that ends meanwhile counts once.
        db, since = self.db(), uninvoiced.LONG_AGO if is_first else period.start
        late, own = (uninvoiced.between(db, tenant, *times) for times in pairwise((since, period.start, period.end)))
        bookings = {booking.id: booking for booking in self.state[Calendar].due(self.now) if booking.tenant == tenant}
        named = {subject for _, subject in (*late, *own)}.union(uninvoiced.bookings_since(db, tenant, period.end))

        async for name in in_slices(named - bookings.keys()):
            if booking := look_up_booking(self.state, self.db(), name):
                bookings[name] = booking
        at_start, at_end = (
            uninvoiced.running_at(bookings.values(), min(at, self.now)) for at in (period.start, period.end)
        )
        own.add(at_end).add(at_start, -1)
        if is_first:
            late.add(at_start)
        added = sum(charges.pop(("credit_added", ""), Counter())["nanos"] for charges in (own, late))
        adjustments = [
            _line("adjustment", "adjustment", made.adjustment, made.reason, nanos=made.nanos)
            for made in self.state[ADJUSTMENTS].values()
            if made.tenant == tenant and (made.month == period.month or (is_first and made.month < period.month))
        ]
        lines = chain(self._listed(own, bookings, late=False), self._listed(late, bookings, late=True), adjustments)
        return [line async for line in in_slices(lines)], added

    def _listed(
        self, charges: uninvoiced.Charges, bookings: Mapping[str, Booking], *, late: bool
    ) -> Iterator[InvoiceLine]:
        """Yields the bookings in order of time, each with its credits and its fee, and then the tokens."""
        listed = {(item, subject): measures for item, subject, measures in charges.nonzero()}
        ids = {subject for item, subject in listed if item not in uninvoiced.TOKEN_ITEMS}
        for name in sorted(ids, key=lambda name: (bookings[name].start if name in bookings else self.now, name)):
            for item, (kind, text) in _BOOKING_ITEMS.items():
                if measures := listed.get((item, name)):
                    yield _line(
                        kind, item, name, text.format(self._describe(bookings.get(name))), late=late, **measures
                    )
        for model, item in sorted((subject, item) for item, subject in listed if item in uninvoiced.TOKEN_ITEMS):
            text = f"Tokens of {model}" + (" in batches" if item == "batch_tokens" else "")
            yield _line("tokens", item, model, text, late=late, **listed[item, model])

    def _describe(self, booking: Booking | None) -> str:
        if booking is None:
            return "A booking that was lost in a repair of the ledger"
        devices = "1 device" if len(booking.devices) == 1 else f"{len(booking.devices)} devices"
        what = f"Seat of {seat.streams} x {seat.tokens_per_s:g} tokens/s" if (seat := booking.seat) else devices
        start = booking.start.astimezone(ZoneInfo(self.config.timezone))
        use = f"for {booking.model}" if booking.model else "with no model"
        return f"{what} {use}, from {start:%Y-%m-%d %H:%M}"


def _line(kind: str, item: str, subject: str, text: str, **fields: Any) -> InvoiceLine:
    named = {"kind": kind, "item": item, "subject": subject, "text": text}
    return InvoiceLine.model_validate(named | fields | {"rounded_nanos": rounded(fields["nanos"])})


def _existed_in(tenant: Tenant, period: Period) -> bool:
    return tenant.created_at < period.end and (tenant.archived_at or period.end) > period.start
