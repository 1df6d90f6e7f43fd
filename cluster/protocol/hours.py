"""The hours of the week in which a host is on offer, by the clocks where its owner lives."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta
from itertools import count
from typing import Annotated
from zoneinfo import ZoneInfo

from pydantic import Field

from cluster.common.units import MICROSECOND, Zone

DAY_MINUTES = 24 * 60
WEEK_MINUTES = 7 * DAY_MINUTES
MOST_WINDOWS = 64

_Minute = Annotated[int, Field(ge=0, le=2 * WEEK_MINUTES)]


def _day(minute: int) -> str:
    return ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")[minute // DAY_MINUTES % 7]


def _time(minute: int) -> str:
    return f"{minute // 60 % 24:02}:{minute % 60:02}"


@dataclass(frozen=True)
class Hours:
    """Windows that repeat each week. A time that the clocks skip or repeat is read so that less is on offer."""

    zone: Zone
    windows: Annotated[tuple[tuple[_Minute, _Minute], ...], Field(max_length=MOST_WINDOWS)]
    """Each is a start and an end, in minutes since Monday began. They may overlap, and may end in the next week."""

    def __str__(self) -> str:
        days: dict[str, list[str]] = {}
        for opens, closes in sorted(self.windows):
            until = f"{_day(closes)} " * (closes - opens >= DAY_MINUTES)
            days.setdefault(f"{_time(opens)} to {until}{_time(closes)}", []).append(_day(opens))
        windows = "; ".join(f"{', '.join(names)} {times}" for times, names in days.items())
        return f"{windows or 'never'} in {self.zone}"

    def is_open(self, at: datetime) -> bool:
        return not self.closed_between(at, at + MICROSECOND)

    def closed_between(self, start: datetime, end: datetime) -> list[tuple[datetime, datetime]]:
        """Returns, in order and in UTC, the parts of that time which are not on offer."""
        start, end, closed = start.astimezone(UTC), end.astimezone(UTC), []
        for opens, closes in self._open_around(start, end):
            if start < min(opens, end):
                closed.append((start, min(opens, end)))
            start = max(start, closes)
        return [*closed, (start, end)] if start < end else closed

    def _open_around(self, start: datetime, end: datetime) -> Iterator[tuple[datetime, datetime]]:
        zone = ZoneInfo(self.zone)
        day = start.astimezone(zone).date()
        monday = datetime.combine(day - timedelta(weeks=2, days=day.weekday()), time(), zone)

        def instants(minute: int) -> list[datetime]:
            return [(monday + timedelta(minutes=minute)).replace(fold=fold).astimezone(UTC) for fold in (0, 1)]

        # Windows that touch are joined first, or a change of the clocks would open a gap between them.
        joined: list[list[int]] = []
        for week in count(0, WEEK_MINUTES):
            if min(instants(week)) > end + timedelta(days=1):
                break
            for opens, closes in sorted(self.windows):
                if joined and week + opens <= joined[-1][1]:
                    joined[-1][1] = max(joined[-1][1], week + closes)
                elif opens < min(closes, WEEK_MINUTES):
                    joined.append([week + opens, week + closes])
        spans = ((max(instants(opens)), min(instants(closes))) for opens, closes in joined)
        return ((opens, closes) for opens, closes in spans if opens < closes)
