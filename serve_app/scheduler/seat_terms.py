"""The terms of a seat that concern single requests: its allowance of input, and what counts as a miss."""

from collections.abc import Iterable

from cluster.protocol.snapshot import BookingHold
from serve_app.limits.bucket import Bucket
from serve_app.scheduler.request import ScheduledRequest

_AT_ONCE_S = 0.25


class Allowances:
    def __init__(self) -> None:
        self._buckets: dict[str, Bucket] = {}

    def update(self, holds: Iterable[BookingHold], context: int, now_s: float) -> None:
        self._buckets = {
            hold.booking: self._buckets.get(hold.booking)
            or Bucket(context * hold.seat.streams, hold.seat.input_tokens_per_s, now_s)
            for hold in holds
            if hold.seat and hold.seat.input_tokens_per_s is not None
        }

    def covers(self, hold: BookingHold, inputs: Iterable[int], now_s: float) -> bool:
        bucket = self._buckets.get(hold.booking)
        return bucket is None or bucket.level(now_s) >= sum(min(tokens, bucket.size) for tokens in inputs)

    def take(self, hold: BookingHold, input_tokens: int, now_s: float) -> None:
        if bucket := self._buckets.get(hold.booking):
            bucket.take(input_tokens, now_s)


def missed_s(request: ScheduledRequest) -> float:
    """The stream time to credit: all of a request's, if it was too slow or was kept from a free stream."""
    if not (seat := request.seat):
        return 0
    speed, since_s = request.progress.tokens_per_s, request.arrived_s if request.is_owed else request.granted_s
    if (speed is None or speed >= seat.tokens_per_s) and request.granted_s - since_s <= _AT_ONCE_S:
        return 0
    return max(0, max(request.progress.last_s, request.granted_s) - since_s - request.progress.held_s) * request.slots
