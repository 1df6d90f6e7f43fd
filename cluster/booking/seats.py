"""How many seats fit on a replica.

Seat rates do not add up: every stream in a batch runs at about one speed. So seats fit if, at every instant, their
streams fit the replica, and its speed at that batch is at least the highest rate promised to any of them.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import accumulate

from cluster.protocol.booking import Booking, Seat
from cluster.protocol.verification import Profile

Speeds = tuple[float, ...]
"""The rate that may be promised to each stream in a batch of 1, of 2, and so on, up to the most that fit."""


def step_times(profile: Profile) -> list[float]:
    """The seconds for a token in a batch of 1, of 2, and so on, up to the largest that was measured."""
    measured = sorted(profile.decode_tokens_per_s)

    def step_s(batch: int) -> float:
        above = bisect_left(measured, batch)
        low, high = measured[max(above - 1, 0)], measured[above]
        quick, slow = (1 / max(profile.decode_tokens_per_s[size], 1e-9) for size in (low, high))
        return slow if high == low else quick + (slow - quick) * (batch - low) / (high - low)

    # A larger batch that measured faster than a smaller one was noise.
    return list(accumulate(map(step_s, range(1, measured[-1] + 1)), max))


def speeds_for_sale(profile: Profile, most_streams: int, margin_percent: int) -> Speeds:
    return tuple(round((100 - margin_percent) / step, 6) // 1 / 100 for step in step_times(profile)[:most_streams])


def input_for_sale(profile: Profile, margin_percent: int) -> float:
    """Input tokens a second for all of a replica's seats. Their prefill must fit the time that the margin leaves."""
    return profile.prefill_tokens_per_s * max(margin_percent, 1) / 100


def with_allowance(seat: Seat, input_tokens_per_s: float) -> Seat:
    """Its share, by its streams' share of the batch."""
    return replace(seat, input_tokens_per_s=round(input_tokens_per_s * seat.streams / max(seat.batch, 1), 2))


def with_batch(seat: Seat, speeds: Speeds) -> Seat:
    return replace(seat, batch=_largest_batch(speeds, seat.tokens_per_s))


def fit(seats: Sequence[Seat], speeds: Speeds | None = None) -> bool:
    """By the batches that they were sold for. A new sale is held to today's `speeds` as well."""
    batch = min(seat.batch for seat in seats)
    if speeds is not None:
        batch = min(batch, _largest_batch(speeds, max(seat.tokens_per_s for seat in seats)))
    return sum(seat.streams for seat in seats) <= batch


def concurrent_seats(bookings: Iterable[Booking], since: datetime) -> Iterator[tuple[datetime, list[Seat]]]:
    """The seats in force at `since`, and at each later time that one begins. In between, seats only leave."""
    present: list[Booking] = []
    for booking in sorted(bookings, key=lambda booking: booking.start):
        at = max(since, booking.start)
        present = [other for other in [*present, booking] if other.end > at]
        yield at, [other.seat for other in present if other.seat]


def fastest_seat(speeds: Speeds, neighbours: Iterable[Booking], since: datetime) -> float:
    """The highest rate that one more stream could be promised, throughout their time."""
    fastest = speeds[0] if speeds else 0
    for _, seats in concurrent_seats(neighbours, since):
        if not fit([*seats, with_batch(Seat(0), speeds)], speeds):
            return 0
        fastest = min(fastest, speeds[sum(seat.streams for seat in seats)])
    return fastest


def _largest_batch(speeds: Speeds, tokens_per_s: float) -> int:
    return bisect_left(speeds, True, key=lambda speed: speed < tokens_per_s)
