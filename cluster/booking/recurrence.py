"""Lists the starts of a repeating booking, which keeps its local time of day whatever daylight saving does."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from itertools import count, islice, takewhile
from zoneinfo import ZoneInfo

from cluster.common.errors import Invalid

MAX_OCCURRENCES = 366


@dataclass(frozen=True)
class Recurrence:
    """Says on which days a booking repeats, and for how long."""

    zone: ZoneInfo
    weekdays: Collection[int] = ()
    """Monday is 0. If this is empty, the booking repeats on the weekday of its first start."""
    until: date | None = None
    """The last day on which it may start, in `zone`."""
    count: int | None = None


def occurrence_starts(first: datetime, recurrence: Recurrence) -> list[datetime]:
    """Returns the start of each occurrence in UTC.

    It refuses a series that is empty or too long, or one with a start that a change of the clocks makes unclear.
    """
    local = first.astimezone(recurrence.zone).replace(tzinfo=None, fold=0)
    every_day = (local + timedelta(days=n) for n in count())
    days = takewhile(lambda at: at.date() <= (recurrence.until or date.max), every_day)
    chosen = (at for at in days if at.weekday() in (recurrence.weekdays or [local.weekday()]))
    times = list(islice(chosen, recurrence.count or MAX_OCCURRENCES + 1))
    if not 0 < len(times) <= MAX_OCCURRENCES:
        how_many = f"more than {MAX_OCCURRENCES} bookings" if times else "no booking"
        raise Invalid("invalid_repeat", f"That series would have {how_many}. Change `until`.", param="repeat")
    if unclear := [f"{at:%Y-%m-%d %H:%M} {problem}" for at in times if (problem := clock_change(at, recurrence.zone))]:
        message = f"The clocks change in {recurrence.zone.key}: {'; '.join(unclear)}."
        raise Invalid("invalid_repeat", f"{message} Choose another time or other days.", param="repeat")
    return [at.replace(tzinfo=recurrence.zone).astimezone(UTC) for at in times]


def clock_change(local: datetime, zone: ZoneInfo) -> str | None:
    """Says why a local time names no single instant in the zone, or returns None if it names one."""
    earlier, later = (local.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1))
    if earlier == later:
        return None
    return "occurs twice" if earlier < later else "does not exist"
