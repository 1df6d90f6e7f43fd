"""The projection's tables for looking back: where ended bookings ran, and how fast each booking was."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from pydantic import TypeAdapter

from cluster.booking.calendar import microseconds
from cluster.booking.usage import SpeedHistory
from cluster.protocol.booking import Assignment, Booking, BookingState
from cluster.protocol.records import UsageRecord

SCHEMA = """
    CREATE TABLE IF NOT EXISTS stays (
        device, end_us, start_us, booking, tenant, model, state, share, PRIMARY KEY (device, end_us, booking)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS traces (booking TEXT PRIMARY KEY, trace BLOB);
"""

_TRACE = TypeAdapter(SpeedHistory)


class Entry(NamedTuple):
    """A booking's time on one device."""

    end_us: int
    start_us: int
    booking: str
    tenant: str
    model: str
    state: BookingState
    share: float | None
    """A seat's."""

    @classmethod
    def of(cls, booking: Booking, stay: Assignment) -> "Entry":
        share = round(booking.seat.streams / booking.seat.batch, 4) if booking.seat else None
        times = microseconds(stay.end), microseconds(stay.start)
        return cls(*times, booking.id, booking.tenant, booking.model, booking.state, share)


def add_ended(db: sqlite3.Connection, booking: Booking) -> None:
    """Adding it again changes nothing."""
    assignments = (stay for stay in booking.assignments if stay.start < stay.end)
    rows = [(device, *Entry.of(booking, stay)) for stay in assignments for device in stay.devices]
    db.executemany("REPLACE INTO stays VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)


def ended_on(db: sqlite3.Connection, device: str, start: datetime, end: datetime, limit: int) -> list[Entry]:
    """The earliest first."""
    query = f"""SELECT {", ".join(Entry._fields)} FROM stays
        WHERE device = ? AND end_us > ? AND start_us < ? ORDER BY end_us LIMIT ?"""
    return list(map(Entry._make, db.execute(query, (device, microseconds(start), microseconds(end), limit))))


def add_runs(db: sqlite3.Connection, runs: Iterable[UsageRecord]) -> None:
    by_booking = defaultdict(list)
    for run in runs:
        if run.booking:
            by_booking[run.booking].append(run)
    for booking, its_runs in by_booking.items():
        trace = trace_of(db, booking).with_runs(its_runs)
        db.execute("REPLACE INTO traces VALUES (?, ?)", (booking, _TRACE.dump_json(trace)))


def trace_of(db: sqlite3.Connection, booking: str) -> SpeedHistory:
    found = db.execute("SELECT trace FROM traces WHERE booking = ?", (booking,)).fetchone()
    return _TRACE.validate_json(found[0]) if found else SpeedHistory()
