"""Days, weeks and months, all in UTC, and how an amount is divided among those that a window touches."""

from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta
from typing import Literal

Period = Literal["day", "week", "month"]

MICROSECOND = timedelta(microseconds=1)
HOUR_US = timedelta(hours=1) // MICROSECOND


def first_day(period: Period, at: datetime) -> date:
    day = at.astimezone(UTC).date()
    return day - timedelta(days={"day": 0, "week": day.weekday(), "month": day.day - 1}[period])


def midnight(day: date) -> datetime:
    return datetime.combine(day, time(), UTC)


def prorate(amount: int, start: datetime, end: datetime, period: Period) -> Iterator[tuple[date, int]]:
    """In proportion to time, by each period's first day. The parts add up exactly."""
    day, given = first_day(period, start), 0
    while (boundary := _next(period, day)) < end:
        due = amount * ((boundary - start) // MICROSECOND) // ((end - start) // MICROSECOND)
        yield day, due - given
        day, given = boundary.date(), due
    yield day, amount - given


def _next(period: Period, first: date) -> datetime:
    later = midnight(first) + timedelta(days={"day": 1, "week": 7, "month": 31}[period])
    return midnight(first_day(period, later))
