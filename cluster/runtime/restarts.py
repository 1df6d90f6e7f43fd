"""Decides whether a crashed engine is started again."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

RESTART_AFTER = timedelta(milliseconds=500)
MOST_RESTARTS = 5
WITHIN = timedelta(minutes=2)
FAILED_FOR = timedelta(minutes=1)
"""An engine that has used up its restarts is tried afresh after this pause."""


@dataclass
class RestartBudget:
    """Allows an engine five restarts in two minutes, and five in a row that do not make it ready."""

    _times: list[datetime] = field(default_factory=list)
    _since_ready: int = 0

    def became_ready(self) -> None:
        self._since_ready = 0

    def allow(self, now: datetime) -> bool:
        """Says whether the engine may restart now, and counts the restart if so."""
        self._times = [time for time in self._times if now - time < WITHIN]
        # An engine that takes minutes to fail its load would never fill the window.
        if max(len(self._times), self._since_ready) >= MOST_RESTARTS:
            return False
        self._times.append(now)
        self._since_ready += 1
        return True
