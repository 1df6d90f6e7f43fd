"""How spot work makes way for a booking on the same engine: first nothing new is let in, then what is left is cut."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from cluster.protocol.booking import Booking

CUT_AHEAD = timedelta(seconds=2)
"""So that the ledger has heard that the replica is clear by the start."""


def closes_to_spot(booking: Booking, drain_timeout: timedelta, now: datetime) -> bool:
    return now >= booking.start - CUT_AHEAD - drain_timeout


def preempts_spot(booking: Booking, drain_timeout: timedelta, now: datetime) -> bool:
    """Running requests always get their time, even if that makes a booking at short notice late."""
    return booking.is_active or now >= max(booking.start - CUT_AHEAD, booking.made_at + drain_timeout)


def is_in_grace(ended: Booking, grace: timedelta, now: datetime) -> bool:
    """Only after it has run its course, and for no longer than that was: else a moment's booking buys free tokens."""
    return ended.state == "completed" and now < ended.end + min(grace, ended.end - ended.start)


def slots_left_for_spot(bookings: Sequence[Booking], now: datetime) -> int | None:
    """The slots that spot work may fill, now and at each of their starts. None with no booking."""
    rooms = []
    for at in {max(now, booking.start) for booking in bookings}:
        present = [b for b in bookings if b.start <= at and (at < b.end or at == now)]
        seats = [booking.seat for booking in present if booking.seat]
        shared = len(seats) == len(present) > 0
        rooms.append(max(0, min(seat.batch for seat in seats) - sum(seat.streams for seat in seats)) if shared else 0)
    return min(rooms, default=None)
