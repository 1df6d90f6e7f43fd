"""The terms of a seat that concern single requests: its allowance of input tokens, and what counts as a miss."""

from collections.abc import Iterable

from cluster.protocol.snapshot import PublishedBooking
from serve_app.limits.rate_limiter import TokenBucket
from serve_app.scheduler.request import ScheduledRequest

_AT_ONCE_S = 0.25
"""A request that gets its slots within this time counts as having started at once."""


class InputAllowances:
    """Limits how fast each seat may send input, with a token bucket that holds a full context for each stream."""

    def __init__(self) -> None:
        self._buckets: dict[str, TokenBucket] = {}

    def update(self, bookings: Iterable[PublishedBooking], context: int, now_s: float) -> None:
        self._buckets = {
            booking.id: self._buckets.get(booking.id)
            or TokenBucket(context * booking.seat.streams, booking.seat.input_tokens_per_s, now_s)
            for booking in bookings
            if booking.seat and booking.seat.input_tokens_per_s is not None
        }

    def covers(self, booking: PublishedBooking, inputs: Iterable[int], now_s: float) -> bool:
        """Tells whether the booking may send prompts of these sizes now. One without an allowance always may."""
        bucket = self._buckets.get(booking.id)
        return bucket is None or bucket.level(now_s) >= sum(min(tokens, bucket.size) for tokens in inputs)

    def take(self, booking: PublishedBooking, input_tokens: int, now_s: float) -> None:
        if bucket := self._buckets.get(booking.id):
            bucket.take(input_tokens, now_s)


def missed_s(request: ScheduledRequest) -> float:
    """Returns the stream time to credit: all of a seat request's, if it was too slow or was kept from a free stream."""
    if not (seat := request.seat):
        return 0
    progress, since_s = request.progress, request.arrived_s if request.waited_within_terms else request.granted_s
    speed = progress.tokens_per_s
    if (speed is None or speed >= seat.tokens_per_s) and request.granted_s - since_s <= _AT_ONCE_S:
        return 0
    return max(0, max(progress.last_s, request.granted_s) - since_s - progress.held_s) * request.slots
