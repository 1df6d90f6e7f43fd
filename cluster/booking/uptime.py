"""When an active booking was not served. An outage runs from the last moment at which it is known to have been."""

from collections.abc import Collection, Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from cluster.booking.booking import Booking
from cluster.booking.standing import Standing
from cluster.ledger.records import BookingInterrupted, BookingResumed, Event

_SILENT_FOR = timedelta(seconds=15)
"""A gateway that is merely busy may miss some reports."""


class _Served(NamedTuple):
    at: datetime
    by: tuple[str, int] | None = None
    """The gateway, and the engine's generation."""


def interrupt(booking: Booking, since: datetime, cause: str) -> Iterator[Event]:
    resumed = booking.outages[-1].end if booking.outages else booking.start
    if booking.is_active and resumed and max(since, resumed) < booking.end:
        yield BookingInterrupted(booking=booking.id, since=max(since, resumed), cause=cause)


class Uptime:
    def __init__(self) -> None:
        self._last: dict[str, _Served] = {}

    def keep_only(self, bookings: Collection[str]) -> None:
        self._last = {booking: served for booking, served in self._last.items() if booking in bookings}

    def judge(self, booking: Booking, standing: Standing, now: datetime) -> Iterator[Event]:
        last, load = self._last.setdefault(booking.id, _Served(now)), standing.load
        if standing.trouble:
            yield from interrupt(booking, last.at, standing.trouble)
        elif load is None:
            if now - last.at > _SILENT_FOR:
                yield from interrupt(booking, last.at, "its gateway was not running")
        elif not standing.check:
            yield from interrupt(booking, last.at, "its engine had not passed the model check")
        else:
            by = (load.gateway, load.generation)
            self._last[booking.id] = _Served(now - timedelta(seconds=load.silent_s), by)
            missed = (
                [*interrupt(booking, last.at, "its engine or gateway restarted")] if last.by not in (None, by) else []
            )
            yield from missed
            if missed or booking.is_down:
                yield BookingResumed(booking=booking.id)
