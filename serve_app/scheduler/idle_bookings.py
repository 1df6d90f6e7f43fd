"""Tracks which bookings on one replica are idle, and predicts how long they will stay so.

Spot work may borrow an idle booking's capacity. `admission.py` decides whether that is worth the preemption that
follows when the booking's next request comes.
"""

import math
from collections.abc import Set
from dataclasses import dataclass

from cluster.protocol.snapshot import PublishedBooking, Replica

_FIRST_GAP_S = 600
"""A booking that has never come back from an idle spell is expected to be idle for this long."""
_SMOOTHING = 0.5
"""The usual gap moves this part of the way toward each new one."""


@dataclass
class _IdleHistory:
    idle_since_s: float | None
    """When the booking fell idle, or None while it has a request running."""
    usual_gap_s: float | None = None


class IdleBookings:
    def __init__(self) -> None:
        self.lend_after_s = math.inf
        """A booking keeps its capacity for this long after each request."""
        self.may_lend = False
        """The replica has bookings, and they lend their capacity whenever they are idle."""
        self._histories: dict[str, _IdleHistory] = {}

    def update(self, replica: Replica, busy: Set[str], now_s: float) -> None:
        """Follows the replica's bookings. Nothing is lent while it is being cleared for one that is about to begin."""
        can_lend = replica.weights_id is not None and all(
            booking.active and booking.lends for booking in replica.bookings
        )
        names = [booking.id for booking in replica.bookings if can_lend]
        self._histories = {name: self._histories.get(name) or _IdleHistory(now_s) for name in names}
        self.may_lend = bool(names)
        for name in self._histories.keys() & busy:
            self._histories[name].idle_since_s = None

    def lent(self, now_s: float) -> dict[str, float]:
        """Returns the bookings whose capacity is lent now, and how much longer each is likely to be idle.

        A booking that is overdue seems to have changed its pattern, so its estimate grows again.
        """
        return {
            name: abs((history.usual_gap_s or _FIRST_GAP_S) - (now_s - history.idle_since_s))
            for name, history in self._histories.items()
            if history.idle_since_s is not None and now_s - history.idle_since_s >= self.lend_after_s
        }

    def note_request(self, booking: PublishedBooking, now_s: float) -> bool:
        """Ends the booking's idle spell, and returns whether its capacity was lent."""
        if not (history := self._histories.get(booking.id)) or history.idle_since_s is None:
            return False
        gap_s, history.idle_since_s = now_s - history.idle_since_s, None
        if gap_s >= self.lend_after_s:
            usual_s = history.usual_gap_s or gap_s
            history.usual_gap_s = usual_s + (gap_s - usual_s) * _SMOOTHING
        return gap_s >= self.lend_after_s

    def note_idle(self, booking: PublishedBooking, now_s: float) -> None:
        if history := self._histories.get(booking.id):
            history.idle_since_s = now_s
