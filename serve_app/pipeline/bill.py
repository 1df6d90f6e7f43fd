"""What a run comes to over all its pieces: the prompt once and each token once, less what bookings cover."""

import math
from dataclasses import dataclass, field

from cluster.protocol.snapshot import TokenPrices
from serve_app.pipeline.exchange import Count
from serve_app.scheduler.request import ScheduledRequest
from serve_app.scheduler.seat_terms import missed_s


@dataclass
class Bill:
    first: ScheduledRequest | None = None
    """Of the first piece that is part of the answer. The run is recorded under its tier, booking and replica."""
    covered: tuple[int, int] = (0, 0)
    """Input and output tokens."""
    busy_s: float = 0
    missed_s: float = 0
    has_outlived_booking: bool = False
    _counted: tuple[int, int] = (0, 0)
    _outlived: set[ScheduledRequest] = field(default_factory=set)

    def note_booking_end(self, ticket: ScheduledRequest, count: Count | None) -> None:
        """The rest of this piece is paid for."""
        self._count(count, is_covered=True)
        self._outlived.add(ticket)
        self.has_outlived_booking = True

    def add_piece(self, ticket: ScheduledRequest, count: Count | None) -> None:
        """Once it has left its slots. The count is of the whole answer so far."""
        is_covered = ticket.hold is not None and ticket not in self._outlived
        self._count(count, is_covered=is_covered)
        self.first = (self.first or ticket) if count else None
        self.busy_s += ticket.busy_s
        self.missed_s += missed_s(ticket) if is_covered else 0

    def nanos(self, prices: TokenPrices) -> int:
        return prices.charge(self._counted[0] - self.covered[0], self._counted[1] - self.covered[1])

    @property
    def missed_ms(self) -> int:
        return math.ceil(1000 * self.missed_s)

    def _count(self, count: Count | None, *, is_covered: bool) -> None:
        """A count falls when tokens are taken back, to be generated again."""

        def covered(side: int) -> int:
            added = max(0, counted[side] - self._counted[side]) if is_covered else 0
            return min(self.covered[side] + added, counted[side])

        counted = (count.input_tokens, count.output_tokens) if count else (0, 0)
        self.covered, self._counted = (covered(0), covered(1)), counted
