"""Which bookings on one replica are idle, and for how long they are likely to stay so."""

import math
from collections.abc import Set
from dataclasses import dataclass

from cluster.protocol.snapshot import BookingHold, Replica

_FIRST_GAP_S = 600
"""Expected of a booking that has not come back from a gap yet."""
_LEARNING = 0.5


@dataclass
class _Habit:
    idle_since_s: float | None
    usual_gap_s: float | None = None


class Lender:
    def __init__(self) -> None:
        self.after_s = math.inf
        """How long a booking keeps its room after each request."""
        self._habits: dict[str, _Habit] = {}

    @property
    def is_lending(self) -> bool:
        return bool(self._habits)

    def update(self, replica: Replica, busy: Set[str], now_s: float) -> None:
        """Nothing is lent while a booking is about to begin, since the replica is being cleared for it."""
        can_lend = replica.weights is not None and all(hold.active and hold.lends for hold in replica.holds)
        names = [hold.booking for hold in replica.holds if can_lend]
        self._habits = {name: self._habits.get(name) or _Habit(now_s) for name in names}
        for name in self._habits.keys() & busy:
            self._habits[name].idle_since_s = None

    def lent(self, now_s: float) -> dict[str, float]:
        """By booking: how much longer it is likely to be idle. One that is overdue seems to have changed its ways."""
        return {
            name: abs((habit.usual_gap_s or _FIRST_GAP_S) - (now_s - habit.idle_since_s))
            for name, habit in self._habits.items()
            if habit.idle_since_s is not None and now_s - habit.idle_since_s >= self.after_s
        }

    def note_request(self, hold: BookingHold, now_s: float) -> bool:
        """Whether its room was lent."""
        if not (habit := self._habits.get(hold.booking)) or habit.idle_since_s is None:
            return False
        gap_s, habit.idle_since_s = now_s - habit.idle_since_s, None
        if gap_s >= self.after_s:
            usual_s = habit.usual_gap_s or gap_s
            habit.usual_gap_s = usual_s + (gap_s - usual_s) * _LEARNING
        return gap_s >= self.after_s

    def note_idle(self, hold: BookingHold, now_s: float) -> None:
        if habit := self._habits.get(hold.booking):
            habit.idle_since_s = now_s
