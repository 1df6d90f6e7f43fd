"""A booking goes from `scheduled` through `loading` and `verifying` to `active`, and then ends exactly once."""

from collections.abc import Callable
from datetime import datetime, timedelta

from cluster.booking.pricing import charged, paid_until
from cluster.control.bookings.records import BookingAdvanced, BookingChecked, BookingEnded, BookingStarted
from cluster.control.bookings.uptime import ReplicaHealth
from cluster.ledger.state import Events
from cluster.protocol.agenda import Agenda
from cluster.protocol.booking import Booking, FinalState

MUST_START_WITHIN = timedelta(minutes=15)


def end(booking: Booking, state: FinalState, now: datetime, reason: str | None = None, fee: int = 0) -> BookingEnded:
    """Returns the event that ends a booking now, with the charge for its time so far and any fee."""
    nanos = charged(booking, now) + fee
    return BookingEnded(booking=booking.id, state=state, end=paid_until(booking, now), nanos=nanos, reason=reason)


def end_if_due(booking: Booking, now: datetime) -> BookingEnded | None:
    """Returns the event that ends a booking because of the time alone, or None if it goes on."""
    if booking.is_active:
        return end(booking, "completed", now) if now >= booking.end else None
    if now - booking.start >= MUST_START_WITHIN:
        return end(booking, "failed", now, "It could not start within 15 minutes.")
    if now >= booking.end and not booking.floats:
        return end(booking, "failed", now, "It could not start before its time was over.")
    return None


def ends_due(agenda: Agenda, now: datetime) -> list[BookingEnded]:
    bookings = agenda if now >= agenda.first_end else agenda.inactive
    return [ended for booking in bookings if (ended := end_if_due(booking, now))]


def toward_start(booking: Booking, health: ReplicaHealth, free_until: Callable[[], datetime], now: datetime) -> Events:
    """Moves a booking that is due through its states, and starts it once its replica is checked and has capacity.

    `free_until` gives the latest end that the calendar allows, if a booking for now were to begin at this instant.
    """
    until = free_until() if booking.floats else booking.end
    if until <= now:
        yield end(booking, "failed", now, "It could not start before the next booking needed its device.")
        return
    if booking.state != (state := "loading" if health.trouble else "verifying"):
        yield BookingAdvanced(booking=booking.id, state=state)
    is_clear = health.is_allocated
    if health.check and health.load:
        if not booking.check or booking.check.result != health.check:
            yield BookingChecked(booking=booking.id, result=health.check)
        is_clear = booking.id in health.load.cleared_for
    if now >= booking.start and is_clear:
        yield BookingStarted(booking=booking.id, start=now if booking.is_late(now) else booking.start, end=until)
