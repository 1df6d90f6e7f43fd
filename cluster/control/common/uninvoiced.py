"""The projection keeps what the ledger has charged and no invoice has listed yet.

Usage adds to it when it is recorded, and a booking when it ends. An invoice subtracts its lines. So whatever comes
late, or changes after it was invoiced, is left over for the next invoice, and nothing is listed twice.
"""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Literal, get_args

from cluster.booking import pricing
from cluster.booking.calendar import EPOCH, microseconds
from cluster.common.units import MICROSECOND
from cluster.control.common.indexes import grouped
from cluster.protocol.booking import Booking
from cluster.protocol.records import UsageRecord

TokenItem = Literal["tokens", "batch_tokens"]
TOKEN_ITEMS: tuple[TokenItem, ...] = get_args(TokenItem)
Item = Literal[TokenItem, "booking", "late_start", "downtime", "misses", "cancellation_fee", "credit_added"]
QUANTITIES = ("requests", "input_tokens", "cached_input_tokens", "output_tokens", "time_ms")

LONG_AGO = EPOCH
"""What is left over from closed months is kept at this time."""
_QUARTER_HOUR_S = 900
"""Tokens are added up for this long at a time, since midnight is at a quarter hour of UTC in every time zone."""

_MEASURES = (*QUANTITIES, "nanos_high", "nanos_low")
"""Nanos are kept in two halves, since their sum can pass 64 bits."""
SQL = f"""CREATE TABLE IF NOT EXISTS uninvoiced (
    tenant, at_us, item, subject, {", ".join(_MEASURES)}, PRIMARY KEY (tenant, at_us, item, subject)
) WITHOUT ROWID;"""
_ADD = f"""INSERT INTO uninvoiced VALUES (?, ?, ?, ?{", ?" * len(_MEASURES)})
    ON CONFLICT DO UPDATE SET {", ".join(f"{name} = {name} + excluded.{name}" for name in _MEASURES)}"""
_SUM = f"""SELECT item, subject, {", ".join(f"sum({name})" for name in _MEASURES)} FROM uninvoiced
    WHERE tenant = ? AND at_us >= ? AND at_us < ? GROUP BY item, subject"""


class Charges(defaultdict[tuple[Item, str], Counter[str]]):
    """Maps an item and its model or booking to its `nanos` and its `QUANTITIES`, of which any may be negative."""

    def __init__(self) -> None:
        super().__init__(Counter)

    def add(self, other: "Charges", sign: int = 1) -> "Charges":
        for key, measures in other.items():
            self[key].update({name: sign * value for name, value in measures.items()})
        return self

    def nonzero(self) -> Iterator[tuple[Item, str, Counter[str]]]:
        return ((*key, measures) for key, measures in self.items() if any(measures.values()))


def _of_booking(booking: Booking, now: datetime) -> Charges:
    """Sorts the lines of a booking's statement. Time that was not used is not listed, but left out of the price."""
    charges = Charges()
    for line in pricing.statement_lines(booking, now):
        time_ms = round(1000 * line.seconds)
        match line.item:
            case "price" | "opening_input":
                charges["booking", booking.id].update(nanos=line.nanos, time_ms=time_ms)
            case "unused" | "to_come":
                charges["booking", booking.id].update(nanos=line.nanos, time_ms=-time_ms)
            case "late_start" | "downtime" | "misses" | "cancellation_fee":
                charges[line.item, booking.id].update(nanos=line.nanos, time_ms=time_ms)
    return charges


def _charged_at(booking: Booking) -> datetime:
    """Returns the last instant of an ended booking, or that of its cancellation if it never began."""
    start, end = pricing.billing_window(booking, booking.end)
    return max(start, end - MICROSECOND)


def running_at(bookings: Iterable[Booking], at: datetime) -> Charges:
    """Returns what those of the bookings that were running at that time had come to by then.

    Misses are left for a booking's end, since the ledger does not keep when they happened.
    """
    charges = Charges()
    for booking in bookings:
        if booking.start < at and (booking.is_active if booking.is_live else at <= _charged_at(booking)):
            charges.add(_of_booking(replace(booking, state="active", settled_nanos=None, missed=timedelta(0)), at))
    return charges


def add(db: sqlite3.Connection, tenant: str, at: datetime, charges: Charges) -> None:
    for item, subject, measures in charges.nonzero():
        values = *(measures[name] for name in QUANTITIES), *divmod(measures["nanos"], 1 << 32)
        db.execute(_ADD, (tenant, microseconds(at), item, subject, *values))


def add_runs(db: sqlite3.Connection, runs: Iterable[UsageRecord]) -> None:
    """Adds the tokens that are paid for one by one, which leaves out those that a booking covered."""
    paid = (run for run in runs if run.nanos or (run.replica and run.tier == "spot"))
    periods = grouped(((run.tenant, run.model, run.at.timestamp() // _QUARTER_HOUR_S), run) for run in paid)
    for (tenant, model, quarter), its_runs in periods.items():
        charges = Charges()
        for run in its_runs:
            measures = charges["batch_tokens" if run.tier == "batch" else "tokens", model]
            for name in ("requests", "input_tokens", "cached_input_tokens", "output_tokens", "nanos"):
                measures[name] += getattr(run, name)
        add(db, tenant, datetime.fromtimestamp(quarter * _QUARTER_HOUR_S, UTC), charges)


def add_booking(db: sqlite3.Connection, booking: Booking, earlier: Booking | None) -> None:
    """Adds an ended booking. If it was added before as `earlier`, only the difference is."""
    charges = _of_booking(booking, booking.end)
    if earlier:
        charges.add(_of_booking(earlier, earlier.end), -1)
    add(db, booking.tenant, _charged_at(booking), charges)


def subtract(db: sqlite3.Connection, tenant: str, invoiced: Charges, until: datetime) -> None:
    """Subtracts what an invoice lists. What is left from before its end becomes one row for each item."""
    left = between(db, tenant, LONG_AGO, until).add(invoiced, -1)
    db.execute("DELETE FROM uninvoiced WHERE tenant = ? AND at_us < ?", (tenant, microseconds(until)))
    add(db, tenant, LONG_AGO, left)


def between(db: sqlite3.Connection, tenant: str, start: datetime, end: datetime) -> Charges:
    charges = Charges()
    for item, subject, *quantities, high, low in db.execute(_SUM, (tenant, microseconds(start), microseconds(end))):
        charges[item, subject].update(dict(zip(QUANTITIES, quantities, strict=True)), nanos=(high << 32) + low)
    return charges


def bookings_since(db: sqlite3.Connection, tenant: str, at: datetime) -> list[str]:
    """Returns the ids of the ended bookings that ran until after that time."""
    query = "SELECT subject FROM uninvoiced WHERE tenant = ? AND at_us >= ? AND item = 'booking'"
    return [booking for (booking,) in db.execute(query, (tenant, microseconds(at)))]


def earliest(db: sqlite3.Connection, tenant: str) -> datetime | None:
    (at_us,) = db.execute("SELECT min(at_us) FROM uninvoiced WHERE tenant = ?", (tenant,)).fetchone()
    return None if at_us is None else EPOCH + at_us * MICROSECOND
