"""The ledger measures how much bare bookings use their GPUs, for their statements and to release those that are idle.

A period of use lasts a minute at first, and later a twentieth of the booking's time so far. So the log gets about 40
periods for an hour, 105 for a day and 225 for a year, however often the booking is extended.
"""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import product
from statistics import fmean
from typing import Literal

from pydantic import BaseModel, Field

from cluster.booking.calendar import Calendar, microseconds
from cluster.booking.pricing import cancellation_fee
from cluster.booking.usage import prorate
from cluster.common.units import MICROSECOND, Instant, format_duration
from cluster.control.bookings import lifecycle
from cluster.control.bookings.history import ended_booking
from cluster.control.bookings.records import LIVE_BOOKINGS, BookingEnded, ReleaseAnnounced
from cluster.control.capacity import capacity_at
from cluster.control.common import sums
from cluster.ledger.records import Event
from cluster.ledger.schema import Feature
from cluster.ledger.state import ChangedRows, Events, LedgerState
from cluster.protocol.actual_state import ActualState
from cluster.protocol.booking import Booking
from cluster.protocol.devices import DeviceTelemetry
from cluster.protocol.records import Stored

_SHORTEST_PERIOD = timedelta(minutes=1)
_PERIODS_SO_FAR = 20
_LONGEST_GAP = timedelta(minutes=1)
"""Nothing is known of a longer time between two readings, so a booking's idle time begins again after it."""


class GpuUse(BaseModel):
    start: Instant
    end: Instant
    utilization_percent: float | None = Field(description="The mean of its GPUs. Null if they do not report it")
    memory_bytes: int | None = Field(description="The most that any one of its GPUs had in use")


class GpuUseMeasured(Stored):
    type: Literal["gpu_use_measured"] = "gpu_use_measured"
    booking: str
    use: GpuUse


def _project(db: sqlite3.Connection, events: Sequence[Event], changed: ChangedRows) -> None:
    """A booking's use joins the sums when it ends, as its charge does. Its last period is recorded after that."""
    for name in (event.booking for event in events if isinstance(event, BookingEnded)):
        if (uses := gpu_use_of(db, name)) and (booking := ended_booking(db, name)):
            sums.add(db, busy_time(booking, uses))
    for one in (event for event in events if isinstance(event, GpuUseMeasured)):
        row = one.booking, microseconds(one.use.start), one.use.model_dump_json()
        db.execute("REPLACE INTO gpu_use VALUES (?, ?, ?)", row)
        if booking := ended_booking(db, one.booking):
            sums.add(db, busy_time(booking, [one.use]))


FEATURE = Feature(
    GpuUseMeasured,
    lambda state, event, at, author: None,
    [],
    sql="CREATE TABLE IF NOT EXISTS gpu_use (booking, start_us, use, PRIMARY KEY (booking, start_us)) WITHOUT ROWID;",
    project=_project,
)


def gpu_use_of(db: sqlite3.Connection, booking_id: str) -> list[GpuUse]:
    rows = db.execute("SELECT use FROM gpu_use WHERE booking = ? ORDER BY start_us", (booking_id,))
    return [GpuUse.model_validate_json(use) for (use,) in rows]


def busy_time(booking: Booking, uses: Sequence[GpuUse]) -> sums.SumRows:
    """Returns for how long a bare booking kept each of its GPUs busy, taking them all to be as busy as their mean."""
    rows: sums.SumRows = defaultdict(Counter)
    for use, assignment in product(uses, booking.assignments):
        start, end = max(use.start, assignment.start), min(use.end, assignment.end)
        if start < end and use.utilization_percent:
            busy_us = round((end - start) / MICROSECOND * use.utilization_percent / 100)
            for (day, its_us), device in product(prorate(busy_us, start, end, "day"), assignment.devices):
                rows[sums.EARNINGS, (str(day), device)].update(busy_us=its_us)
    return rows


@dataclass
class _OpenUsePeriod:
    """The readings of one booking since its last period was recorded."""

    start: datetime
    end: datetime
    percent_sum: float = 0
    percent_count: int = 0
    memory_bytes: int | None = None

    def add(self, readings: Sequence[DeviceTelemetry], now: datetime) -> None:
        self.end = now
        if percents := [one.utilization_percent for one in readings if one.utilization_percent is not None]:
            self.percent_sum += fmean(percents)
            self.percent_count += 1
        sizes = (self.memory_bytes, *(one.used_bytes for one in readings))
        self.memory_bytes = max((size for size in sizes if size is not None), default=None)

    def recorded(self, booking_id: str) -> Events:
        percent = round(self.percent_sum / self.percent_count, 1) if self.percent_count else None
        if self.start < self.end:
            use = GpuUse(start=self.start, end=self.end, utilization_percent=percent, memory_bytes=self.memory_bytes)
            yield GpuUseMeasured(booking=booking_id, use=use)


@dataclass
class GpuUseMeter:
    """The meter keeps only the open periods. A crash or a failed write loses one, and the statement then has a gap."""

    _periods: dict[str, _OpenUsePeriod] = field(default_factory=dict)
    _idle_since: dict[str, datetime] = field(default_factory=dict)

    def step(self, state: LedgerState, actual: ActualState, now: datetime) -> Events:
        """Takes a fresh observation's readings, records the periods that are over, and releases idle bookings."""
        for name in [name for name in self._periods if name not in state[LIVE_BOOKINGS]]:
            self._idle_since.pop(name, None)
            yield from self._periods.pop(name).recorded(name)
        active = [booking for booking in state[Calendar].agenda(now).bare if booking.is_active]
        ready = {s.device.id: s.reading for s in actual.devices if s.state == "ready"} if active else {}
        for booking in active:
            readings = [ready.get(device, DeviceTelemetry()) for device in booking.devices]
            period = self._periods.setdefault(booking.id, _OpenUsePeriod(now, now))
            has_gap = now - period.end > _LONGEST_GAP
            period.add(readings, now)
            if now - period.start >= max(_SHORTEST_PERIOD, (period.start - booking.start) / _PERIODS_SO_FAR):
                self._periods[booking.id] = _OpenUsePeriod(now, now)
                yield from period.recorded(booking.id)
            # A GPU that gives no reading is never taken for idle.
            if has_gap or booking.is_down or any(reading.utilization_percent != 0 for reading in readings):
                self._idle_since[booking.id] = now
            yield from _release_if_idle(state, booking, now - self._idle_since.setdefault(booking.id, now), now)


def _release_if_idle(state: LedgerState, booking: Booking, idle_for: timedelta, now: datetime) -> Events:
    """A release costs what cancelling would, or leaving GPUs idle would be the cheaper way to give them up."""
    if not (terms := booking.bare) or not terms.idle_after:
        return
    if idle_for < terms.idle_after:
        if booking.release_at:
            yield ReleaseAnnounced(booking=booking.id, at=None)
    elif not booking.release_at:
        if now + terms.notice < booking.end:
            yield ReleaseAnnounced(booking=booking.id, at=now + terms.notice)
    elif now >= booking.release_at:
        fee = cancellation_fee(booking, capacity_at(state, booking.capacity_version), now)
        reason = f"It was released, since its GPUs were idle for {format_duration(terms.idle_after + terms.notice)}."
        yield lifecycle.end(booking, "cancelled", now, reason, fee)
