"""Decides when spot requests make way for a booking on the same engine, and when the booking's own must end.

First the replica admits no new spot requests to the booked capacity. After the drain timeout, those that still run
there are preempted. The ledger puts the results into the gateways' snapshot.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta

from cluster.protocol.booking import Booking

PREEMPT_AHEAD = timedelta(seconds=2)
"""Preemption comes this long before the start, so that the ledger has heard by then that the replica is clear."""


def closes_to_spot(booking: Booking, drain_timeout: timedelta, now: datetime) -> bool:
    """Says whether the booking is so near that its capacity admits no new spot requests."""
    return now >= booking.start - PREEMPT_AHEAD - drain_timeout


def preempts_spot(booking: Booking, drain_timeout: timedelta, now: datetime) -> bool:
    """Says whether spot requests that still use the booking's capacity are to be preempted.

    Running requests always get the drain timeout, even if that makes a booking at short notice late.
    """
    return booking.is_active or now >= max(booking.start - PREEMPT_AHEAD, booking.made_at + drain_timeout)


def is_in_grace(ended: Booking, grace: timedelta, now: datetime) -> bool:
    """Says whether requests that run past the end of their booking are still free.

    Only a booking that ran its course has a grace period, and it is no longer than the booking was. Otherwise a booking
    of a moment would buy free tokens.
    """
    return ended.state == "completed" and now < ended.end + min(grace, ended.end - ended.start)


def slots_left_for_spot(bookings: Sequence[Booking], now: datetime) -> int | None:
    """Returns the slots that spot requests may fill, both now and at the start of each of these bookings.

    It returns None if there is no booking, and so no limit.
    """
    slots = []
    for at in {max(now, booking.start) for booking in bookings}:
        present = [b for b in bookings if b.start <= at and (at < b.end or at == now)]
        seats = [booking.seat for booking in present if booking.seat]
        shared = len(seats) == len(present) > 0
        slots.append(max(0, min(seat.batch for seat in seats) - sum(seat.streams for seat in seats)) if shared else 0)
    return min(slots, default=None)
