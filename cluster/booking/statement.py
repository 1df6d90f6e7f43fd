"""A booking's price, and every step from there to what it costs. The lines add up to the charge."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

from cluster.booking import pricing
from cluster.common.units import format_duration
from cluster.protocol.booking import Booking

StatementItem = Literal[
    "price", "opening_input", "late_start", "downtime", "misses", "unused", "to_come", "cancellation_fee"
]

SPEED_SUMMARY = (
    "{tokens_per_s:g} tokens/s on average, for {promised:g} promised; {missed_requests} of {requests} requests missed. "
    "The mean wait was {wait_s:g} s, with any for your own streams or allowance"
)
INTERRUPTIONS_SUMMARY = (
    "{interrupted_requests} of {requests} requests were broken off, and lost {interrupted_s:g} s in all"
)


@dataclass(frozen=True)
class StatementLine:
    item: StatementItem
    text: str
    seconds: float
    nanos: int
    """A credit is negative."""
    start: datetime | None = None


def statement_lines(booking: Booking, now: datetime) -> list[StatementLine]:
    until, remaining = pricing.paid_until(booking, now), booking.duration
    for_time = pricing.time_charge(booking.hour_nanos, remaining)
    found = [StatementLine("price", "Booked", remaining.total_seconds(), for_time, booking.booked_start)]
    if opening := booking.opening_nanos:
        found.append(StatementLine("opening_input", "The allowance of input that it begins with", 0, opening))
        if not pricing.opening_charge(booking, now):
            found.append(
                StatementLine("opening_input", "That allowance is charged only once the seat is served", 0, -opening)
            )

    def credit(item: StatementItem, text: str, lost: timedelta, start: datetime) -> None:
        nonlocal remaining
        # From what remains, so that rounding cannot make the lines differ from the charge.
        before, after = (pricing.time_charge(booking.hour_nanos, time) for time in (remaining, remaining - lost))
        remaining -= lost
        if lost:
            found.append(StatementLine(item, text, lost.total_seconds(), after - before, start))

    credit("late_start", "Lost to a late start", booking.lost_at_start, booking.booked_start)
    for outage in booking.outages:
        credit("downtime", f"Down: {outage.cause}", pricing.lost_to(outage, until), outage.start)
    rest = remaining - pricing.delivered(booking, now)
    credit("misses", "Requests that missed the seat's terms", pricing.lost_to_misses(booking, now), booking.start)
    if booking.is_live:
        credit("to_come", "Held, and not yet charged", rest, until)
    else:
        credit(
            "unused", f"Not used, since it {'failed' if booking.state == 'failed' else 'was cancelled'}", rest, until
        )
    if fee := pricing.charged(booking, now) - sum(line.nanos for line in found):
        found.append(StatementLine("cancellation_fee", "Cancellation fee", 0, fee))
    return found


def statement_notes(booking: Booking) -> list[str]:
    inconclusive = booking.check and booking.check.result == "inconclusive"
    delay = booking.start - booking.booked_start
    found = [
        inconclusive and "The model check was inconclusive: nothing was wrong, but its answers were not confirmed.",
        delay and f"It became active {format_duration(delay)} after the time booked; the wait is not charged.",
        booking.reason,
    ]
    return [note for note in found if isinstance(note, str)]
