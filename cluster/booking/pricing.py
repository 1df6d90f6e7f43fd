"""Works out what a booking costs, in integer nanos: its hourly price, its charge so far, and its statement.

A booking pays only for the time in which it was served as promised. A late start, downtime and a seat's missed requests
are all credited, and the statement shows each step from the price to the charge.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Literal, NamedTuple

from cluster.common.units import HOUR_US, MICROSECOND, format_duration, to_nanos
from cluster.config.schema import ANY_GPU_TYPE, CapacityConfig
from cluster.perf.seat_capacity import SeatCapacity
from cluster.protocol.booking import Assignment, Booking, Downtime, Seat
from cluster.protocol.records import UsageRecord
from cluster.protocol.snapshot import TokenPrices
from cluster.protocol.verification import Profile

StatementItem = Literal[
    "price", "opening_input", "late_start", "downtime", "misses", "unused", "to_come", "cancellation_fee"
]

_SLOW_SEAT = 0.25
"""A seat is very slow if it has less than this part of the speed of a stream that has the replica to itself."""


def matches_device_type(name: str, device_type: str) -> bool:
    """Matches by whole words, so that H100 matches an NVIDIA H100 80GB HBM3, and A10 does not match an A100.

    An empty name matches every type.
    """
    return _words(name) <= _words(device_type)


def hour_price(table: Mapping[str, Decimal], device_type: str) -> int | None:
    """Returns the price of the longest entry that matches the type, or else the default entry's.

    It returns None if the table has no price for the type, which is not the same as a price of 0.
    """
    entry = max((entry for entry in table if matches_device_type(entry, device_type)), key=len, default=ANY_GPU_TYPE)
    return to_nanos(table[entry]) if entry in table else None


def seat_hour_price(tok_s_hour: Decimal, seat: Seat, capacity: SeatCapacity) -> int:
    """Returns the listed price of an hour of a sized seat, which grows with its share beyond that of a default one.

    A very slow seat pays for that further share as a faster one would, or it could have most of a replica's time for
    prompts for next to nothing. A rate counts as the decimal typed, not the nearest float.
    """

    def default(tokens_per_s: float) -> tuple[Fraction, Fraction]:
        price = to_nanos(tok_s_hour) * Fraction(str(tokens_per_s)) * seat.streams
        return price, capacity.sized(Seat(tokens_per_s, seat.streams)).replica_share

    price, share = default(seat.tokens_per_s)
    faster_price, faster_share = default(max(seat.tokens_per_s, _SLOW_SEAT / capacity.model.step_s(1)))
    return math.ceil(price + max(Fraction(0), seat.replica_share - share) * faster_price / faster_share)


def replica_spot_value(prices: TokenPrices, profile: Profile) -> int:
    """Returns the spot price of the most that a replica can yield in an hour, either by prefill or by decode."""
    output_per_s = max(batch * speed for batch, speed in profile.decode_tokens_per_s.items())
    return max(prices.for_an_hour(profile.prefill_tokens_per_s, 0), prices.for_an_hour(0, output_per_s))


def time_charge(hour_nanos: int, duration: timedelta) -> int:
    return hour_nanos * (duration // MICROSECOND) // HOUR_US


def full_price(booking: Booking) -> int:
    """Returns what the booking costs if it is served for its whole duration."""
    return booking.opening_nanos + time_charge(booking.hour_nanos, booking.duration)


def paid_until(booking: Booking, now: datetime) -> datetime:
    """Returns the end of the part of the booking's window that has been used so far."""
    if not booking.is_live:
        return booking.end
    return min(max(now, booking.start), booking.end) if booking.is_active else booking.start


def billing_window(booking: Booking, until: datetime) -> tuple[datetime, datetime]:
    """Returns the window over which reports and budgets spread the booking's charge.

    The fee for a booking that was cancelled before its start belongs to the moment of the cancellation.
    """
    if booking.settled_at and booking.settled_at < booking.start:
        return booking.settled_at, booking.settled_at
    return booking.start, until


def lost_to(outage: Downtime, until: datetime) -> timedelta:
    """Returns the length of the downtime, counting none of it after `until`."""
    return max(timedelta(0), min(outage.end or until, until) - outage.start)


def delivered(booking: Booking, now: datetime) -> timedelta:
    """Returns the time for which the booking has been active so far, less its downtime."""
    return delivered_until(booking, paid_until(booking, now))


def delivered_until(booking: Booking, until: datetime) -> timedelta:
    return until - booking.start - sum((lost_to(outage, until) for outage in booking.outages), timedelta(0))


def lost_to_misses(booking: Booking, now: datetime) -> timedelta:
    """Converts the stream time of a seat's missed requests into time of the whole seat."""
    return min(booking.missed / booking.seat.streams, delivered(booking, now)) if booking.seat else timedelta(0)


def charged(booking: Booking, now: datetime) -> int:
    """Returns the booking's charge so far, which is its final charge once it has ended."""
    if booking.settled_nanos is not None:
        return booking.settled_nanos
    return opening_charge(booking, now) + _time_charge_so_far(booking, now)


def opening_charge(booking: Booking, now: datetime) -> int:
    """Returns the whole opening price once the seat has been served at all, since its allowance is usable at once."""
    return booking.opening_nanos if delivered(booking, now) > timedelta(0) else 0


class AssignmentCharge(NamedTuple):
    """The part of a booking's charge that belongs to one assignment."""

    assignment: Assignment
    served: timedelta
    time_nanos: int
    credit_nanos: int
    """The credit for misses, which is negative."""
    fee_nanos: int = 0

    @property
    def nanos(self) -> int:
        return self.time_nanos + self.credit_nanos + self.fee_nanos


def charge_by_assignment(booking: Booking, now: datetime) -> Iterator[AssignmentCharge]:
    """Divides the charge so far among the assignments. The parts add up to it exactly.

    Each is paid for the time that it served, and bears the credit for its own misses. The last gets any fee.
    """
    until, served = paid_until(booking, now), delivered(booking, now)
    start, end = billing_window(booking, until)
    for_time = time_charge(booking.hour_nanos, served)
    nanos, credit = opening_charge(booking, now) + for_time, _time_charge_so_far(booking, now) - for_time
    counted, missed, given, credited = timedelta(0), timedelta(0), 0, 0
    for assignment in booking.left:
        so_far = delivered_until(booking, left_at := min(assignment.end, until))
        due, due_credit = (
            _part(nanos, so_far, served),
            _part(credit, missed := missed + assignment.missed, booking.missed),
        )
        left = Assignment(assignment.devices, start, left_at)
        yield AssignmentCharge(left, so_far - counted, due - given, due_credit - credited)
        start, counted, given, credited = left_at, so_far, due, due_credit
    last, fee = Assignment(booking.devices, start, end), charged(booking, now) - nanos - credit
    yield AssignmentCharge(last, served - counted, nanos - given, credit - credited, fee)


def _part(nanos: int, time: timedelta, whole: timedelta) -> int:
    return nanos * (time // MICROSECOND) // max(whole // MICROSECOND, 1)


def with_misses(booking: Booking, runs: Iterable[UsageRecord], now: datetime) -> Booking:
    """Credits the booking for its runs' missed time. Usage may arrive after it has ended, and its charge then falls."""
    left, missed = list(booking.left), booking.missed
    for run in runs:
        missed += (lost := timedelta(milliseconds=run.missed_ms))
        if (place := next((place for place, one in enumerate(left) if run.at < one.end), None)) is not None:
            left[place] = replace(left[place], missed=left[place].missed + lost)
    credited = replace(booking, missed=missed, left=tuple(left))
    if booking.settled_nanos is None:
        return credited
    refund = _time_charge_so_far(booking, now) - _time_charge_so_far(credited, now)
    return replace(credited, settled_nanos=booking.settled_nanos - refund)


def cancellation_fee(booking: Booking, terms: CapacityConfig, now: datetime) -> int:
    """Returns the fee for cancelling now. There is none while Slotbook is at fault: the booking is late or down."""
    if booking.is_late(now) or booking.is_down or now < booking.start - (terms.cancel_notice or timedelta(0)):
        return 0
    if booking.waited and now < (booking.waited.no_fee_until or now):
        return 0
    unused = time_charge(booking.hour_nanos, booking.end - paid_until(booking, now))
    return unused * terms.cancel_fee_percent // 100


def _time_charge_so_far(booking: Booking, now: datetime) -> int:
    return time_charge(booking.hour_nanos, delivered(booking, now) - lost_to_misses(booking, now))


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


@dataclass(frozen=True)
class StatementLine:
    """One step from a booking's price to its charge."""

    item: StatementItem
    text: str
    seconds: float
    nanos: int
    """A credit is negative."""
    start: datetime | None = None


def statement_lines(booking: Booking, now: datetime) -> list[StatementLine]:
    """Returns the booking's price, followed by each credit and fee. The lines add up to its charge."""
    until, remaining = paid_until(booking, now), booking.duration
    for_time = time_charge(booking.hour_nanos, remaining)
    lines = [StatementLine("price", "Booked", remaining.total_seconds(), for_time, booking.booked_start)]
    if opening := booking.opening_nanos:
        lines.append(StatementLine("opening_input", "The allowance of input that it begins with", 0, opening))
        if not opening_charge(booking, now):
            text = "That allowance is charged only once the seat is served"
            lines.append(StatementLine("opening_input", text, 0, -opening))

    def credit(item: StatementItem, text: str, lost: timedelta, start: datetime) -> None:
        nonlocal remaining
        # A credit is the difference of two charges, so that rounding cannot make the lines differ from the total.
        before, after = (time_charge(booking.hour_nanos, time) for time in (remaining, remaining - lost))
        remaining -= lost
        if lost:
            lines.append(StatementLine(item, text, lost.total_seconds(), after - before, start))

    credit("late_start", "Lost to a late start", booking.lost_at_start, booking.booked_start)
    for outage in booking.outages:
        credit("downtime", f"Down: {outage.cause}", lost_to(outage, until), outage.start)
    rest = remaining - delivered(booking, now)
    credit("misses", "Requests that missed the seat's terms", lost_to_misses(booking, now), booking.start)
    if booking.is_live:
        credit("to_come", "Held, and not yet charged", rest, until)
    else:
        why = "failed" if booking.state == "failed" else "was cancelled"
        credit("unused", f"Not used, since it {why}", rest, until)
    if fee := charged(booking, now) - sum(line.nanos for line in lines):
        lines.append(StatementLine("cancellation_fee", "Cancellation fee", 0, fee))
    return lines


def statement_notes(booking: Booking) -> list[str]:
    """Returns what the tenant should know of the booking that is not an amount."""
    notes = []
    if booking.check and booking.check.result == "inconclusive":
        notes.append("The model check was inconclusive: nothing was wrong, but its answers were not confirmed.")
    if delay := booking.start - booking.booked_start:
        notes.append(f"It became active {format_duration(delay)} after the time booked; the wait is not charged.")
    return notes if booking.reason is None else [*notes, booking.reason]
