"""Step 5: adds up what a run used over all of its attempts, and what of that is to be paid for.

The prompt counts once and so does each token of the answer, however often they were prefilled. The tokens of a stream
are counted as they come, by `TokenCounter` in `serve_app/common/streams.py`.
"""

from cluster.protocol.snapshot import TokenPrices
from serve_app.common.streams import TokenCount
from serve_app.scheduler.request import ScheduledRequest
from serve_app.scheduler.seat_terms import missed_s


class Meter:
    """Sorts a run's tokens into those that a booking covered and those that are paid for one by one."""

    def __init__(self) -> None:
        self.count: TokenCount | None = None
        self.first_request: ScheduledRequest | None = None
        """The first attempt that is part of the answer. The run is recorded under its tier, booking and replica."""
        self.free_input_tokens = self.free_output_tokens = 0
        """Tokens are free if a booking covered them."""
        self.busy_s = 0.0
        """The run's share of the time for which its replicas had tenants' work."""
        self.missed_s = 0.0
        """The time by which a seat's promise was missed, which is credited."""
        self.paused_s = 0.0
        """The time between attempts, in which the client heard nothing of the answer."""
        self.outlived_bookings: set[ScheduledRequest] = set()
        """The attempts whose booking ended while they ran."""

    def add_attempt(self, request: ScheduledRequest, count: TokenCount | None) -> None:
        """Adds an attempt that has given back its slots. `count` is of the whole answer so far."""
        is_covered = request.booking is not None and request not in self.outlived_bookings
        self._advance_to(count, is_covered=is_covered)
        self.first_request = (self.first_request or request) if count else None
        self.busy_s += request.busy_s
        self.missed_s += missed_s(request) if is_covered else 0

    def note_booking_end(self, request: ScheduledRequest, count: TokenCount | None) -> None:
        """The tokens in `count` are free, and the rest of this attempt is paid for."""
        self._advance_to(count, is_covered=True)
        self.outlived_bookings.add(request)

    def owed(self, prices: TokenPrices, *, has_failed: bool = False) -> int:
        """Returns the price in nanos. A run that failed costs nothing, unless its client got some of the answer."""
        count = self.count
        if not count or (has_failed and not (count.delivered and count.output_tokens)):
            return 0
        return prices.charge(count.input_tokens - self.free_input_tokens, count.output_tokens - self.free_output_tokens)

    def _advance_to(self, count: TokenCount | None, *, is_covered: bool) -> None:
        """A count can also fall, when tokens are taken back to be generated again."""
        input_before, output_before = self.count[:2] if self.count else (0, 0)
        input_tokens, output_tokens = count[:2] if count else (0, 0)
        if is_covered:
            self.free_input_tokens += max(0, input_tokens - input_before)
            self.free_output_tokens += max(0, output_tokens - output_before)
        self.free_input_tokens = min(self.free_input_tokens, input_tokens)
        self.free_output_tokens = min(self.free_output_tokens, output_tokens)
        self.count = count
