"""What time and tokens cost, in integer nanos."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from decimal import Decimal
from fractions import Fraction

from cluster.booking.periods import HOUR_US, MICROSECOND
from cluster.booking.seats import step_times
from cluster.common.units import to_nanos
from cluster.config.schema import ANY_GPU_TYPE, CapacityConfig
from cluster.protocol.booking import Assignment, Booking, Downtime, Seat
from cluster.protocol.gateway import TokenPrices
from cluster.protocol.verification import Profile


def matches_device_type(name: str, device_type: str) -> bool:
    """By whole words, so H100 names an NVIDIA H100 80GB HBM3, and A10 does not name an A100."""
    return _words(name) <= _words(device_type)


def hour_price(table: Mapping[str, Decimal], device_type: str) -> int | None:
    """None if the table names no price for that type, which is not the same as a price of 0."""
    entry = max((entry for entry in table if matches_device_type(entry, device_type)), key=len, default=ANY_GPU_TYPE)
    return to_nanos(table[entry]) if entry in table else None


def seat_hour_price(tok_s_hour: Decimal, seat: Seat) -> int:
    """The rate counts as the decimal that was typed, not as the float nearest to it."""
    return math.ceil(to_nanos(tok_s_hour) * Fraction(str(seat.tokens_per_s)) * seat.streams)


def seat_spot_value(prices: TokenPrices, seat: Seat, profile: Profile, *, is_paced: bool) -> int:
    """The spot price of all the tokens that a seat can yield in an hour.

    A seat that is not paced runs as fast as its replica can, however low a rate it was promised.
    """
    speed = seat.tokens_per_s if is_paced else 1 / step_times(profile)[seat.streams - 1]
    return prices.for_an_hour(seat.input_tokens_per_s or 0, speed * seat.streams)


def replica_spot_value(prices: TokenPrices, profile: Profile) -> int:
    """The spot price of all the tokens that a replica can yield in an hour, by reading prompts or by answering."""
    output_per_s = max(batch * speed for batch, speed in profile.decode_tokens_per_s.items())
    return max(prices.for_an_hour(profile.prefill_tokens_per_s, 0), prices.for_an_hour(0, output_per_s))


def time_charge(hour_nanos: int, duration: timedelta) -> int:
    return hour_nanos * (duration // MICROSECOND) // HOUR_US


def full_price(booking: Booking) -> int:
    return booking.opening_nanos + time_charge(booking.hour_nanos, booking.duration)


def paid_until(booking: Booking, now: datetime) -> datetime:
    if not booking.is_live:
        return booking.end
    return min(max(now, booking.start), booking.end) if booking.is_active else booking.start


def billing_window(booking: Booking, until: datetime) -> tuple[datetime, datetime]:
    """The window over which reports and budgets spread its charge. A fee for one that never ran is of its own day."""
    if booking.settled_at and booking.settled_at < booking.start:
        return booking.settled_at, booking.settled_at
    return booking.start, until


def lost_to(outage: Downtime, until: datetime) -> timedelta:
    return max(timedelta(0), min(outage.end or until, until) - outage.start)


def delivered(booking: Booking, now: datetime) -> timedelta:
    return delivered_until(booking, paid_until(booking, now))


def delivered_until(booking: Booking, until: datetime) -> timedelta:
    return until - booking.start - sum((lost_to(outage, until) for outage in booking.outages), timedelta(0))


def lost_to_misses(booking: Booking, now: datetime) -> timedelta:
    return min(booking.missed / booking.seat.streams, delivered(booking, now)) if booking.seat else timedelta(0)


def charged(booking: Booking, now: datetime) -> int:
    """So far. Only time in which it was served as promised is paid for."""
    if booking.settled_nanos is not None:
        return booking.settled_nanos
    return opening_charge(booking, now) + _for_time(booking, now)


def opening_charge(booking: Booking, now: datetime) -> int:
    """All of it once the seat has been served at all, since its allowance can be used at once."""
    return booking.opening_nanos if delivered(booking, now) > timedelta(0) else 0


def charge_by_assignment(booking: Booking, now: datetime) -> Iterator[tuple[Assignment, timedelta, int]]:
    """Each stay so far, with the time served in it and its part of the charge. The parts add up exactly."""
    until, served, nanos = paid_until(booking, now), delivered(booking, now), charged(booking, now)
    start, end = billing_window(booking, until)
    counted, given = timedelta(0), 0
    for stay in booking.left:
        so_far = delivered_until(booking, left_at := min(stay.end, until))
        due = nanos * (so_far // MICROSECOND) // max(served // MICROSECOND, 1)
        yield Assignment(stay.devices, start, left_at), so_far - counted, due - given
        start, counted, given = left_at, so_far, due
    yield Assignment(booking.devices, start, end), served - counted, nanos - given


def with_misses(booking: Booking, missed: timedelta, now: datetime) -> Booking:
    """Usage may arrive after a booking was settled, whose charge then falls."""
    credited = replace(booking, missed=booking.missed + missed)
    if booking.settled_nanos is None:
        return credited
    return replace(credited, settled_nanos=booking.settled_nanos - _for_time(booking, now) + _for_time(credited, now))


def cancellation_fee(booking: Booking, terms: CapacityConfig, now: datetime) -> int:
    """Nothing while Slotbook is the one at fault: the booking is late, or down."""
    if booking.is_late(now) or booking.is_down or now < booking.start - (terms.cancel_notice or timedelta(0)):
        return 0
    unused = time_charge(booking.hour_nanos, booking.end - paid_until(booking, now))
    return unused * terms.cancel_fee_percent // 100


def _for_time(booking: Booking, now: datetime) -> int:
    return time_charge(booking.hour_nanos, delivered(booking, now) - lost_to_misses(booking, now))


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))
