"""How a booking moves on: scheduled, loading, verifying, active, and then one end."""

from collections.abc import Callable, Iterator
from datetime import datetime, timedelta

from cluster.booking.pricing import charged, paid_until
from cluster.control.bookings.standing import Standing
from cluster.ledger.records import BookingAdvanced, BookingChecked, BookingEnded, BookingStarted, Event
from cluster.protocol.booking import Booking, FinalState

MUST_START_WITHIN = timedelta(minutes=15)


def end(booking: Booking, state: FinalState, now: datetime, reason: str | None = None, fee: int = 0) -> BookingEnded:
    nanos = charged(booking, now) + fee
    return BookingEnded(booking=booking.id, state=state, end=paid_until(booking, now), nanos=nanos, reason=reason)


def on_time(booking: Booking, now: datetime) -> BookingEnded | None:
    """What the clock alone decides."""
    if booking.is_active:
        return end(booking, "completed", now) if now >= booking.end else None
    if now - booking.start >= MUST_START_WITHIN:
        return end(booking, "failed", now, "It could not start within 15 minutes.")
    if now >= booking.end and not booking.floats:
        return end(booking, "failed", now, "It could not start before its time was over.")
    return None


def toward_start(
    booking: Booking, standing: Standing, free_until: Callable[[], datetime], now: datetime
) -> Iterator[Event]:
    """`room_until` gives the end that the calendar allows, were a booking for now to begin at this instant."""
    until = free_until() if booking.floats else booking.end
    if until <= now:
        yield end(booking, "failed", now, "It could not start before the next booking needed its device.")
        return
    if booking.state != (state := "loading" if standing.trouble else "verifying"):
        yield BookingAdvanced(booking=booking.id, state=state)
    if standing.trouble or not standing.check or not standing.load:
        return
    if not booking.check or booking.check.result != standing.check:
        yield BookingChecked(booking=booking.id, result=standing.check)
    if now >= booking.start and booking.id in standing.load.cleared_for:
        yield BookingStarted(booking=booking.id, start=now if booking.is_late(now) else booking.start, end=until)
