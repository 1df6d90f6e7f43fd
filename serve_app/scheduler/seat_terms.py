"""The terms of a seat that concern single requests: its budget of uncached input, and what counts as a miss."""

from collections.abc import Iterable, Mapping

from cluster.protocol.booking import Seat
from cluster.protocol.snapshot import PublishedBooking
from serve_app.limits.rate_limiter import TokenBucket
from serve_app.scheduler.constants import QUICK_S
from serve_app.scheduler.request import ScheduledRequest


class InputBudgets:
    """Limits how fast each seat may send uncached input, with a token bucket."""

    def __init__(self) -> None:
        self._buckets: dict[str, TokenBucket] = {}

    def update(self, bookings: Iterable[PublishedBooking], context: int, now_s: float) -> None:
        self._buckets = {
            booking.id: self._buckets.get(booking.id)
            or TokenBucket(_burst_tokens(booking.seat, context), booking.seat.input_tokens_per_s, now_s)
            for booking in bookings
            if booking.seat and booking.seat.input_tokens_per_s is not None
        }

    def covers(self, booking: PublishedBooking, inputs: Mapping[ScheduledRequest, int], now_s: float) -> bool:
        """Tells whether the booking may send this much uncached input now. One without a budget always may."""
        bucket, least = self._buckets.get(booking.id), (n / (1 + one.input_error) for one, n in inputs.items())
        return bucket is None or bucket.level(now_s) >= sum(min(tokens, bucket.size) for tokens in least)

    def charge(self, request: ScheduledRequest, booking: PublishedBooking, uncached_tokens: int, now_s: float) -> None:
        if bucket := self._buckets.get(booking.id):
            bucket.take(uncached_tokens - request.charged_input, now_s)
            request.charged_input = uncached_tokens

    def settle(self, request: ScheduledRequest, booking: PublishedBooking, now_s: float) -> None:
        """Corrects the charge to what the replica says that it read, less a cache hit that it does not report."""
        if request.used:
            unreported = request.expected_cached_tokens if request.cached_tokens is None else 0
            self.charge(request, booking, max(0, request.used[0] - unreported), now_s)


def _burst_tokens(seat: Seat, context: int) -> float:
    """A seat may send a minute's prompts at once. One without a size was sold with a full context for each stream."""
    return seat.prompt_tokens * max(1, seat.requests_per_minute or 1) if seat.prompt_tokens else context * seat.streams


def is_too_long(request: ScheduledRequest, booking: PublishedBooking) -> bool:
    """A prompt whose count is only an estimate gets the benefit of the doubt."""
    longest = booking.seat.prompt_tokens if booking.seat else None
    return longest is not None and request.counted_input / (1 + request.input_error) > longest


def is_first_token_late(request: ScheduledRequest) -> bool:
    """A seat that was sold without a first-token time is late if its request was kept from a free stream."""
    if not (seat := request.seat) or request.overflow or request.is_resumed:
        return False
    if seat.first_token_s is None:
        return request.granted_s - request.arrived_s > QUICK_S
    return request.progress.first_s - request.arrived_s > seat.first_token_s


def missed_s(request: ScheduledRequest) -> float:
    """Returns the stream time to credit: all of a seat request's, if it was too slow or its first token was late."""
    progress, speed = request.progress, request.progress.tokens_per_s
    if not (seat := request.seat) or (request.overflow and request.overflow.reason == "prompt_tokens"):
        return 0
    if not is_first_token_late(request) and (speed is None or speed >= seat.tokens_per_s):
        return 0
    since_s = request.granted_s if request.overflow else request.arrived_s
    return max(0, max(progress.last_s, request.granted_s) - since_s - progress.held_s) * request.slots
