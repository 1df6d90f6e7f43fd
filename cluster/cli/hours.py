"""Reads the hours in which a host is on offer, as its owner types them."""

import re
from collections.abc import Iterator, Sequence
from typing import cast

from cluster.common.days import DASH, DAYS, Day, as_days
from cluster.common.errors import SlotbookError
from cluster.protocol.hours import DAY_MINUTES, MOST_WINDOWS, WEEK_MINUTES, Hours

_TIME = r"(\d\d?)(?:[:.](\d\d))? ?([ap]m)?"
_RANGE = re.compile(rf"{_TIME}-{_TIME}")


def read_hours(typed: Sequence[str], zone: str) -> Hours:
    """Each text has days, ranges of times, or both. A range that ends no later than it starts ends on the next day."""
    try:
        windows = sorted({window for text in typed for part in text.split(";") for window in _windows(part)})
        if not 0 < len(windows) <= MOST_WINDOWS:
            raise ValueError(f"give from 1 to {MOST_WINDOWS} ranges in a week")
    except ValueError as error:
        raise SlotbookError(
            f"--hours: {error}. Write it as in --hours 'mon-fri 19:00-08:00' --hours weekends."
        ) from None
    return Hours(zone, tuple(windows))


def _windows(text: str) -> Iterator[tuple[int, int]]:
    if not (text := DASH.sub("-", " ".join(text.lower().split()).replace(" to ", "-"))):
        return
    words, times = cast(re.Match[str], re.fullmatch(r"(\D*)(.*)", text)).groups()
    if (rest := _RANGE.sub("", times)).strip(", "):
        raise ValueError(f"{rest.strip(', ')!r:.40} is no range of times")
    ranges = [(_minute(*found[:3]), _minute(*found[3:])) for found in _RANGE.findall(times)]
    if any(bool(found[2]) != bool(found[5]) for found in _RANGE.findall(times)):
        raise ValueError("put am or pm after both times, or after neither")
    for day in cast(list[Day], as_days(words.rstrip(": "))) or DAYS:
        for opens, closes in ranges or [(0, DAY_MINUTES)]:
            start = (DAYS.index(day) * DAY_MINUTES + opens) % WEEK_MINUTES
            yield start, start + ((closes - opens) % DAY_MINUTES or DAY_MINUTES)


def _minute(hour: str, minute: str, half: str) -> int:
    total = 60 * (int(hour) % 12 + 12 * (half == "pm") if half else int(hour)) + int(minute or 0)
    if total > DAY_MINUTES or int(minute or 0) > 59 or (half and not 1 <= int(hour) <= 12):
        raise ValueError(f"{hour}:{minute or '00'}{half} is no time of day")
    return total
