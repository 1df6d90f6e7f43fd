"""The wall clock. Decisions never import it: they are handed the time."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta

Clock = Callable[[], datetime]

_TOLERANCE = timedelta(milliseconds=500)


def utc_now() -> datetime:
    return datetime.now(UTC)


class LedgerClock:
    """The ledger's time on another machine, whose own clock may be wrong."""

    def __init__(self, own: Clock = utc_now) -> None:
        self._own = own
        self._offset = timedelta(0)

    def __call__(self) -> datetime:
        return self._own() + self._offset

    def follow(self, told: datetime | None, under_way_s: float = 0) -> None:
        """A right clock is ahead of what it is told by as long as that was under way, at most."""
        if told and not -_TOLERANCE <= self() - told <= max(_TOLERANCE, timedelta(seconds=under_way_s)):
            self._offset = told - self._own()
