"""Keeps slow spot prompts out of the moment in which a seat, going by its recent pauses, will ask again."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from serve_app.scheduler.request import ScheduledRequest

_SLOW_S = 0.25
"""Behind more prefill than this, a seat's first token is late."""
_UNSEEN_TOKENS = 3
"""May come before a new prompt is read: one on its way, one being made, and one begun while the prompt travels."""
_OVERDUE_S = 1
_REMEMBER_S = 60
_PATIENCE_S = 10
"""Beside a seat that leaves no safe moment, one slow prompt in this time starts all the same."""


@dataclass
class _Habit:
    answered_s: float = -math.inf
    is_away: bool = False
    pauses_s: deque[float] = field(default_factory=lambda: deque([0], maxlen=8))
    """From an answer's end to the next request. A new seat is taken to ask again at once."""

    def is_due(self, away_s: float, within_s: float) -> bool:
        return any(-_OVERDUE_S < pause_s - away_s < within_s for pause_s in self.pauses_s)


class Comebacks:
    def __init__(self) -> None:
        self._habits: dict[str, _Habit] = {}
        """By booking."""
        self._held_since_s = math.inf

    def answered(self, booking: str, now_s: float) -> None:
        self._habits = {name: h for name, h in self._habits.items() if now_s - h.answered_s < _REMEMBER_S}
        habit = self._habits.setdefault(booking, _Habit())
        habit.answered_s, habit.is_away = now_s, True

    def sent(self, request: ScheduledRequest, prefill_s: float, now_s: float) -> None:
        if not request.hold:
            if prefill_s > _SLOW_S:
                self._held_since_s = math.inf
        elif (habit := self._habits.get(request.hold.booking)) and habit.is_away:
            habit.pauses_s.append(now_s - habit.answered_s)
            habit.is_away = False

    def holds_back(
        self, request: ScheduledRequest, prefill_s: float, streams: Iterable[ScheduledRequest], now_s: float
    ) -> bool:
        """Ask last, since the first yes starts the wait that is bounded. `streams` are the seats' requests."""
        if prefill_s <= _SLOW_S:
            return False
        away_s = {name: now_s - habit.answered_s for name, habit in self._habits.items() if habit.is_away}
        away_s |= {stream.hold.booking: 0 for stream in streams if stream.hold and _is_ending(stream)}
        if not any(self._habits.get(name, _Habit()).is_due(s, prefill_s - _SLOW_S) for name, s in away_s.items()):
            return False
        self._held_since_s = min(self._held_since_s, now_s)
        return now_s - max(request.arrived_s, self._held_since_s) < _PATIENCE_S


def _is_ending(stream: ScheduledRequest) -> bool:
    return stream.progress.is_done or stream.progress.tokens + _UNSEEN_TOKENS >= (stream.max_tokens or math.inf)
