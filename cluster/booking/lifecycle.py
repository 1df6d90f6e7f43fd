"""How a booking moves on: scheduled, loading, verifying, active, and then one end."""

from datetime import datetime, timedelta

from cluster.booking.booking import Booking, FinalState, PendingState
from cluster.booking.pricing import charged
from cluster.engines.choice import serves_everyone
from cluster.ledger.records import BookingAdvanced, BookingEnded, BookingStarted
from cluster.reconcile.state import Desired, Observed, Outlook

MUST_START_WITHIN = timedelta(minutes=15)


def end(booking: Booking, state: FinalState, now: datetime, reason: str | None = None) -> BookingEnded:
    at = min(max(now, booking.start), booking.end) if booking.is_active else booking.start
    return BookingEnded(booking=booking.id, state=state, end=at, nanos=charged(booking, now), reason=reason)


def on_time(booking: Booking, now: datetime) -> BookingEnded | None:
    """What the clock alone decides."""
    if booking.is_active:
        return end(booking, "completed", now) if now >= booking.end else None
    if now - booking.start >= MUST_START_WITHIN:
        return end(booking, "failed", now, "It could not start within 15 minutes.")
    return None


def on_news(
    booking: Booking, desired: Desired, observed: Observed, outlook: Outlook, now: datetime
) -> BookingAdvanced | BookingStarted | BookingEnded | None:
    if ended := on_time(booking, now):
        return ended
    if problem := outlook.bookings.get(booking.id):
        return end(booking, "failed", now, problem.summary)
    if booking.is_active:
        return None

    engines = [engine for engine in observed.engines if set(engine.spec.device_ids) & set(booking.devices)]
    engines = [engine for engine in engines if not serves_everyone(engine.spec.model, engine.spec.devices[0])]
    if [(e.spec.model.name, e.spec.device_ids, e.state) for e in engines] != [
        (booking.model, booking.devices, "ready")
    ]:
        return _advance(booking, "loading")
    load = desired.load_of(engines[0])
    if (
        not load
        or load.booking != booking.id
        or load.tenants - {booking.tenant}
        or load.checks.model_check in (None, "failed")
    ):
        return _advance(booking, "verifying")
    return BookingStarted(booking=booking.id, start=now, end=now + (booking.end - booking.start))


def _advance(booking: Booking, state: PendingState) -> BookingAdvanced | None:
    return None if booking.state == state else BookingAdvanced(booking=booking.id, state=state)
