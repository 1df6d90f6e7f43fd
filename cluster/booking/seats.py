"""Asks a replica's `SeatCapacity` about seats over a window of time, and explains a seat that does not fit."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple

from cluster.perf.seat_capacity import SeatCapacity, Shortage
from cluster.protocol.booking import Booking, Seat

_TERMS = {
    "tokens_per_s": (100, "at most {} tokens/s"),
    "streams": (1, "at most {} streams"),
    "prompt_tokens": (1, "prompts of at most {} tokens"),
    "requests_per_minute": (100, "at most {} requests a minute"),
}
"""Each term of a seat is searched in steps of 1 divided by this number, and is offered in these words."""
_SHORTAGES: dict[Shortage, tuple[str, str]] = {
    "slots": ("too few slots", "streams"),
    "context": ("too short a context", "prompt_tokens"),
    "kv_memory": ("too little KV memory", "prompt_tokens"),
    "speed": ("too little speed", "tokens_per_s"),
    "input": ("too little time to read prompts", "requests_per_minute"),
    "first_token": ("too little time for the first tokens that it has promised", "prompt_tokens"),
}
"""Each shortage has these words, and this term that most directly causes it."""


class Misfit(NamedTuple):
    """Says why a seat does not fit on a replica."""

    lack: str
    """The replica has this, as in "too few slots"."""
    term: str
    """The tenant would best lower this term."""
    advice: str
    """This sentence says which smaller seats fit. It is empty if none does."""


def fit(seats: Sequence[Seat], capacity: SeatCapacity | None) -> bool:
    """Says whether the seats can share a replica.

    While the replica is being measured again it has no `capacity`, and what was recorded at each sale decides.
    """
    if capacity:
        return capacity.shortage(seats) is None
    is_in_batch = sum(seat.streams for seat in seats) <= min(seat.batch for seat in seats)
    return is_in_batch and round(sum(float(seat.replica_share) for seat in seats), 3) <= 1


def concurrent_seats(bookings: Iterable[Booking], since: datetime) -> Iterator[tuple[datetime, list[Seat]]]:
    """Yields the seats in force at `since`, and at each later time at which one begins.

    Between those times seats only leave, so no other time needs checking.
    """
    present: list[Booking] = []
    beginning = {}
    for booking in sorted(bookings, key=lambda booking: booking.start):
        at = max(since, booking.start)
        beginning[at] = present = [other for other in [*present, booking] if other.end > at]
    for at, present in beginning.items():
        yield at, [other.seat for other in present if other.seat]


def moments(neighbours: Iterable[Booking], since: datetime) -> list[list[Seat]]:
    """Returns the sets of seats beside which one more must fit. Without `neighbours`, that is the empty set."""
    return [seats for _, seats in concurrent_seats(neighbours, since)] or [[]]


def misfit(capacity: SeatCapacity, wanted: Seat, beside: Sequence[Sequence[Seat]] = ((),)) -> Misfit | None:
    """Explains why the seat that a tenant asked for does not fit beside each set of seats, or returns None."""

    def shortage(seat: Seat) -> Shortage | None:
        sized = capacity.sized(seat)
        return next(filter(None, (capacity.shortage([*others, sized]) for others in beside)), None)

    if not (lacking := shortage(wanted)):
        return None
    lack, cause = _SHORTAGES[lacking]
    terms = sorted(_TERMS, key=lambda term: term != cause)
    limits = {term: _most(wanted, term, getattr(capacity.sized(wanted), term), shortage) for term in terms}
    if ways := {term: _TERMS[term][1].format(f"{most:.10g}") for term, most in limits.items() if most}:
        advice = f"It would fit with {', or with '.join(ways.values())}.".replace(" 1 streams", " 1 stream")
        return Misfit(lack, next(iter(ways)), advice)
    rate = min(map(capacity.fastest, beside))
    return Misfit(lack, cause, f"One stream of the default size would fit, at up to {rate:g} tokens/s." if rate else "")


def _most(seat: Seat, term: str, asked: float, shortage: Callable[[Seat], Shortage | None]) -> float:
    """Returns a value of one term, as high as can be found below that `asked`, with which the seat fits, or else 0."""
    scale = _TERMS[term][0]

    def value(steps: int) -> Any:
        return steps / scale if scale > 1 else steps

    def is_too_much(steps: int) -> bool:
        return shortage(replace(seat, **{term: value(steps)})) is not None

    return bisect_left(range(1, round(asked * scale)), True, key=is_too_much) / scale
