"""Decides how many seats fit on a replica, and at what speeds they may be sold.

Seat rates do not add up, because every stream in a batch runs at about the same speed. So seats fit if, at every
instant, their streams fit in the replica, and its speed at that batch size is at least the highest rate promised to any
of them.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import accumulate

from cluster.protocol.booking import Booking, Seat
from cluster.protocol.verification import Profile

Speeds = tuple[float, ...]
"""The rates that may be promised to each stream in a batch of 1, of 2, and so on, up to the largest."""


def step_times(profile: Profile) -> list[float]:
    """Returns the seconds per token in a batch of 1, of 2, and so on, up to the largest that was measured.

    Between two measured batch sizes the time is interpolated.
    """
    measured = sorted(profile.decode_tokens_per_s)

    def step_s(batch: int) -> float:
        above = bisect_left(measured, batch)
        low, high = measured[max(above - 1, 0)], measured[above]
        low_s, high_s = (1 / max(profile.decode_tokens_per_s[size], 1e-9) for size in (low, high))
        return high_s if high == low else low_s + (high_s - low_s) * (batch - low) / (high - low)

    # A larger batch that measured faster than a smaller one was noise.
    return list(accumulate(map(step_s, range(1, measured[-1] + 1)), max))


def speeds_for_sale(profile: Profile, most_streams: int, margin_percent: int) -> Speeds:
    """Returns the measured speeds less the margin, rounded down to hundredths, for up to `most_streams`."""
    return tuple(round((100 - margin_percent) / step, 6) // 1 / 100 for step in step_times(profile)[:most_streams])


def input_for_sale(profile: Profile, margin_percent: int) -> float:
    """Returns the input tokens per second that all the seats on a replica may send together.

    Their prefill must fit in the time that the margin leaves, which counts as at least 1%.
    """
    return profile.prefill_tokens_per_s * max(margin_percent, 1) / 100


def with_allowance(seat: Seat, input_tokens_per_s: float) -> Seat:
    """Gives the seat a share of the replica's input allowance that equals its streams' share of the batch."""
    return replace(seat, input_tokens_per_s=round(input_tokens_per_s * seat.streams / max(seat.batch, 1), 2))


def with_batch(seat: Seat, speeds: Speeds) -> Seat:
    """Sets the seat's `batch` to the largest in which the replica keeps the seat's rate."""
    return replace(seat, batch=_largest_batch(speeds, seat.tokens_per_s))


def fit(seats: Sequence[Seat], speeds: Speeds | None = None) -> bool:
    """Says whether the seats can share a replica, given the batch size that each was sold for.

    A new sale passes the current `speeds` and must fit those too, since the profile may have changed.
    """
    batch = min(seat.batch for seat in seats)
    if speeds is not None:
        batch = min(batch, _largest_batch(speeds, max(seat.tokens_per_s for seat in seats)))
    return sum(seat.streams for seat in seats) <= batch


def concurrent_seats(bookings: Iterable[Booking], since: datetime) -> Iterator[tuple[datetime, list[Seat]]]:
    """Yields the seats in force at `since`, and at each later time at which one begins.

    Between those times seats only leave, so no other time needs checking.
    """
    present: list[Booking] = []
    for booking in sorted(bookings, key=lambda booking: booking.start):
        at = max(since, booking.start)
        present = [other for other in [*present, booking] if other.end > at]
        yield at, [other.seat for other in present if other.seat]


def fastest_seat(speeds: Speeds, neighbours: Iterable[Booking], since: datetime) -> float:
    """Returns the highest rate that one more stream could be promised for as long as the `neighbours` last."""
    fastest = speeds[0] if speeds else 0
    for _, seats in concurrent_seats(neighbours, since):
        if not fit([*seats, with_batch(Seat(0), speeds)], speeds):
            return 0
        fastest = min(fastest, speeds[sum(seat.streams for seat in seats)])
    return fastest


def _largest_batch(speeds: Speeds, tokens_per_s: float) -> int:
    return bisect_left(speeds, True, key=lambda speed: speed < tokens_per_s)
