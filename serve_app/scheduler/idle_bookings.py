"""Tracks which bookings on one replica are idle, and predicts their next requests from their recent ones."""

import math
import statistics
from collections import deque
from collections.abc import Set
from dataclasses import dataclass, field

from cluster.protocol.snapshot import PublishedBooking, Replica
from serve_app.scheduler.constants import PATIENCE_S, REMEMBERED_GAPS


@dataclass
class _History:
    idle_since_s: float | None
    """When the booking fell idle, or None while it has a request running."""
    gaps_s: deque[float] = field(default_factory=lambda: deque(maxlen=REMEMBERED_GAPS))
    context_tokens: int | None = None
    """Its last request held this much context at its end. It is None before the first."""


class IdleBookings:
    def __init__(self) -> None:
        self.lend_after_s = math.inf
        """A booking keeps its capacity for this long after each request."""
        self.may_lend = False
        """The replica has bookings, and they lend their capacity whenever they are idle."""
        self._histories: dict[str, _History] = {}

    def update(self, replica: Replica, busy: Set[str], now_s: float) -> None:
        """Follows the replica's bookings. Nothing is lent while it is being cleared for one that is about to begin."""
        bookings = replica.bookings
        self.may_lend = bool(bookings and replica.weights_id) and all(one.active and one.lends for one in bookings)
        self._histories = {one.id: self._histories.get(one.id) or _History(now_s) for one in bookings if one.active}
        for name in self._histories.keys() & busy:
            self._histories[name].idle_since_s = None

    def lent(self, now_s: float) -> dict[str, float]:
        """Returns the bookings whose capacity is lent now, and how much longer each is likely to be idle.

        A booking that is overdue seems to have changed its pattern, so its estimate grows again.
        """
        lent = {}
        for name, history in self._histories.items() if self.may_lend else ():
            if history.idle_since_s is not None and (idle_s := now_s - history.idle_since_s) >= self.lend_after_s:
                gaps_s = [gap_s for gap_s in history.gaps_s if gap_s >= self.lend_after_s]
                lent[name] = abs(statistics.fmean(gaps_s) - idle_s) if gaps_s else math.inf
        return lent

    def expects_request(self, ending: Set[str], within_s: float, now_s: float) -> bool:
        """Tells whether a booking that has just had an answer, or whose answer is `ending`, will soon ask again.

        One that has shown no gap yet is taken to ask again at once.
        """
        for name, history in self._histories.items():
            is_between_requests = history.idle_since_s is not None and history.context_tokens is not None
            idle_s = now_s - (history.idle_since_s or 0) if is_between_requests else 0 if name in ending else math.inf
            soonest_s = min(history.gaps_s, default=0)
            if max(idle_s, soonest_s) < self.lend_after_s and soonest_s - idle_s < within_s:
                return True
        return False

    def is_in_use(self, booking: PublishedBooking, now_s: float) -> bool:
        history = self._histories.get(booking.id)
        return not history or history.idle_since_s is None or now_s - history.idle_since_s < PATIENCE_S

    def recent_context_tokens(self, booking: PublishedBooking) -> int:
        return (history.context_tokens or 0) if (history := self._histories.get(booking.id)) else 0

    def note_request(self, booking: PublishedBooking, now_s: float) -> None:
        if (history := self._histories.get(booking.id)) and history.idle_since_s is not None:
            if history.context_tokens is not None:
                history.gaps_s.append(now_s - history.idle_since_s)
            history.idle_since_s = None

    def note_answered(self, booking: PublishedBooking, context_tokens: int, now_s: float, *, is_idle: bool) -> None:
        if history := self._histories.get(booking.id):
            history.context_tokens, history.idle_since_s = context_tokens, now_s if is_idle else None
