"""The starts of a repeating booking: the same time on the wall, whatever daylight saving does."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from itertools import count, islice, takewhile
from zoneinfo import ZoneInfo

from cluster.common.errors import Invalid

MAX_OCCURRENCES = 366


@dataclass(frozen=True)
class Recurrence:
    zone: ZoneInfo
    weekdays: Collection[int] = ()
    """From 0 for Monday. Empty means the day of the first start."""
    until: date | None = None
    """The last day, in that zone."""
    count: int | None = None


def occurrence_starts(first: datetime, repeat: Recurrence) -> list[datetime]:
    local = first.astimezone(repeat.zone).replace(tzinfo=None, fold=0)
    days = takewhile(lambda at: not repeat.until or at.date() <= repeat.until, (local + timedelta(n) for n in count()))
    chosen = (at for at in days if at.weekday() in (repeat.weekdays or [local.weekday()]))
    times = list(islice(chosen, repeat.count or MAX_OCCURRENCES + 1))
    if not 0 < len(times) <= MAX_OCCURRENCES:
        how_many = f"more than {MAX_OCCURRENCES} bookings" if times else "no booking"
        raise Invalid("invalid_repeat", f"That series would have {how_many}. Change `until`.", param="repeat")
    if unclear := [f"{at:%Y-%m-%d %H:%M} {trouble}" for at in times if (trouble := clock_change(at, repeat.zone))]:
        raise Invalid(
            "invalid_repeat",
            f"The clocks change in {repeat.zone.key}: {'; '.join(unclear)}. Choose another time or other days.",
            param="repeat",
        )
    return [at.replace(tzinfo=repeat.zone).astimezone(UTC) for at in times]


def clock_change(local: datetime, zone: ZoneInfo) -> str | None:
    """What keeps a time on the wall from naming one instant, if anything does."""
    earlier, later = (local.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1))
    if earlier == later:
        return None
    return "occurs twice" if earlier < later else "does not exist"
