"""Provides the wall clock. Pure decisions never import this module: their callers hand them the time."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta

Clock = Callable[[], datetime]

_TOLERANCE = timedelta(milliseconds=500)


def utc_now() -> datetime:
    return datetime.now(UTC)


class LedgerClock:
    """Tells the ledger's time on another machine, whose own clock may be wrong, by keeping an offset from it."""

    def __init__(self, local: Clock = utc_now) -> None:
        self._local = local
        self._offset = timedelta(0)

    def __call__(self) -> datetime:
        return self._local() + self._offset

    def follow(self, ledger_time: datetime | None, in_transit_s: float = 0) -> None:
        """Corrects the offset if this clock disagrees with a time that the ledger has just sent.

        A correct clock is ahead of that time by as long as the message travelled, which is at most `in_transit_s`. Such
        a difference is left alone.
        """
        if ledger_time and not -_TOLERANCE <= self() - ledger_time <= max(_TOLERANCE, timedelta(seconds=in_transit_s)):
            self._offset = ledger_time - self._local()
