"""The projection lists every booking ever made, keeps those that have ended, and knows on which devices they ran."""

import sqlite3
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import NamedTuple

from pydantic import TypeAdapter

from cluster.booking.calendar import microseconds
from cluster.booking.pricing import charged, with_misses
from cluster.booking.usage import usage_change
from cluster.config.schema import LONGEST_GRACE
from cluster.control.bookings import records
from cluster.control.bookings.records import ENDED_BOOKINGS, LATE_MISSES, LIVE_BOOKINGS, BookingMade, MissesCredited
from cluster.control.common import sums, uninvoiced
from cluster.control.host_accounts import settlement
from cluster.ledger.records import Event
from cluster.ledger.state import ChangedRows, Events, LedgerState
from cluster.protocol.booking import Assignment, Booking, BookingState
from cluster.protocol.records import UsageRecord, UsageShipped

SQL = """
    CREATE TABLE IF NOT EXISTS bookings (
        made INTEGER PRIMARY KEY, id TEXT UNIQUE, tenant TEXT, series TEXT, member TEXT, ended BLOB
    );
    CREATE INDEX IF NOT EXISTS bookings_by_tenant ON bookings (tenant);
    CREATE INDEX IF NOT EXISTS bookings_by_series ON bookings (series) WHERE series IS NOT NULL;
    CREATE TABLE IF NOT EXISTS stays (
        device, end_us, start_us, booking, tenant, model, state, share, member, PRIMARY KEY (device, end_us, booking)
    ) WITHOUT ROWID;
"""

_BOOKING = TypeAdapter(Booking)
_MILLISECOND = timedelta(milliseconds=1)


class DeviceTime(NamedTuple):
    """One booking had one device for this time."""

    end_us: int
    start_us: int
    booking: str
    tenant: str
    model: str
    state: BookingState
    share: float | None
    """A seat has this fraction of the device. It is None for a whole device."""
    member: str | None

    @classmethod
    def of(cls, booking: Booking, assignment: Assignment) -> "DeviceTime":
        share = round(float(booking.share), 4) if booking.seat else None
        times = microseconds(assignment.end), microseconds(assignment.start)
        return cls(*times, booking.id, booking.tenant, booking.model, booking.state, share, booking.member)


def look_up_booking(state: LedgerState, db: sqlite3.Connection, booking_id: str) -> Booking | None:
    """Returns any booking. The state comes first, as it shows a change that is still being decided."""
    return records.recent_booking(state, booking_id) or ended_booking(db, booking_id)


def booking_ids(
    db: sqlite3.Connection,
    tenant: str | None = None,
    series: str | None = None,
    live: bool | None = None,
    after: str | None = None,
    limit: int = -1,
    newest_first: bool = False,
    member: str | None = None,
) -> list[str]:
    """Returns the ids of the bookings that match, in the order in which they were made or its reverse."""
    beyond, order = ("<", "DESC") if newest_first else (">", "ASC")
    conditions = {
        "tenant = ?": tenant,
        "member = ?": member,
        "series = ?": series,
        "(ended IS NULL) = ?": live,
        f"made {beyond} (SELECT made FROM bookings WHERE id = ?)": after,
    }
    given = {condition: value for condition, value in conditions.items() if value is not None}
    query = f"SELECT id FROM bookings WHERE {' AND '.join(['true', *given])} ORDER BY made {order} LIMIT ?"
    return [booking for (booking,) in db.execute(query, (*given.values(), limit))]


def ended_on(db: sqlite3.Connection, device: str, start: datetime, end: datetime, limit: int) -> list[DeviceTime]:
    """Returns the time that ended bookings had on a device within a window, earliest first."""
    query = f"""SELECT {", ".join(DeviceTime._fields)} FROM stays
        WHERE device = ? AND end_us > ? AND start_us < ? ORDER BY end_us LIMIT ?"""
    return list(map(DeviceTime._make, db.execute(query, (device, microseconds(start), microseconds(end), limit))))


def _after_credit(credit: MissesCredited | None, booking: Booking) -> Booking:
    """Returns a booking as a late credit leaves it, whether or not it shows that credit already."""
    if not credit:
        return booking
    left = [
        replace(one, missed=ms * _MILLISECOND) for one, ms in zip(booking.left, credit.left_missed_ms, strict=False)
    ]
    missed, settled_nanos = credit.missed_ms * _MILLISECOND, credit.settled_nanos
    return replace(booking, missed=missed, settled_nanos=settled_nanos, left=tuple(left) or booking.left)


def project(db: sqlite3.Connection, events: Sequence[Event], changed: ChangedRows) -> None:
    """Adds one record's new and ended bookings to the projection."""
    made = [(one.booking, one.tenant, one.series, one.member) for one in events if isinstance(one, BookingMade)]
    db.executemany("INSERT INTO bookings (id, tenant, series, member) VALUES (?, ?, ?, ?)", made)
    for table, key in changed:
        if table.spec is ENDED_BOOKINGS and key in table:
            _save_ended(db, table[key].value)
        elif table.spec is LATE_MISSES and (booking := ended_booking(db, key)):
            _save_ended(db, _after_credit(table[key], booking))


def _save_ended(db: sqlite3.Connection, booking: Booking) -> None:
    rows = sums.of_booking(booking, booking.end)
    # If misses were credited after its end, it has been saved before, and only the difference is added.
    if earlier := ended_booking(db, booking.id):
        for row, measures in sums.of_booking(earlier, earlier.end).items():
            rows[row].subtract(measures)
    sums.add(db, rows)
    uninvoiced.add_booking(db, booking, earlier)
    db.execute("UPDATE bookings SET ended = ? WHERE id = ?", (_BOOKING.dump_json(booking), booking.id))
    for assignment in booking.assignments:
        if assignment.start < assignment.end:
            times = [(device, *DeviceTime.of(booking, assignment)) for device in assignment.devices]
            db.executemany("REPLACE INTO stays VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", times)


def ended_booking(db: sqlite3.Connection, booking_id: str) -> Booking | None:
    found = db.execute("SELECT ended FROM bookings WHERE id = ? AND ended NOT NULL", (booking_id,)).fetchone()
    return _BOOKING.validate_json(found[0]) if found else None


def with_late_credits(state: LedgerState, db: sqlite3.Connection, events: Iterable[Event], now: datetime) -> Events:
    """Passes the events on, and puts before each batch of usage the late credits that it calls for.

    A seat's misses are credited however late they arrive, as they may from a gateway's journal after a crash. While the
    ledger state has a booking, applying its usage credits them. After that only the projection has the booking, so the
    credit is worked out here and recorded as an event.
    """
    for event in events:
        for name, runs in (records.missed_runs(event.runs) if isinstance(event, UsageShipped) else {}).items():
            is_kept = name in state[LIVE_BOOKINGS] or (
                name in state[ENDED_BOOKINGS] and state[ENDED_BOOKINGS][name].at >= now - LONGEST_GRACE
            )
            if not is_kept and (booking := look_up_booking(state, db, name)):
                yield _credit(state, _after_credit(state[LATE_MISSES].get(name), booking), runs, now)
        yield event


def _credit(state: LedgerState, old: Booking, runs: Sequence[UsageRecord], now: datetime) -> MissesCredited:
    new = with_misses(old, runs, now)
    changes = usage_change(old, new).items()
    return MissesCredited(
        booking=new.id,
        tenant=new.tenant,
        key=new.made_by,
        credit_nanos={quota.period: -nanos for quota, nanos in changes if quota.kind == "spend" and quota.key},
        missed_ms=new.missed // _MILLISECOND,
        settled_nanos=charged(new, now),
        left_missed_ms=tuple(one.missed // _MILLISECOND for one in new.left),
        payments=tuple(settlement(state, old, new)),
    )
