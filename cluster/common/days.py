"""Reads the days of the week as people type them."""

import re
from typing import Literal, get_args

Day = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]

DAYS: tuple[Day, ...] = get_args(Day)
_DAY_NAMES = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_SETS_OF_DAYS = {"daily": DAYS, "weekdays": DAYS[:5], "weekends": DAYS[5:], "weekly": ()}
DASH = re.compile(r" ?[-\N{EN DASH}] ?")


def as_days(value: object) -> object:
    """Turns days as people type them, such as `mon-wed,fri` or `weekdays`, into a list."""
    words = DASH.sub("-", value).replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(words, list):
        return value
    days: list[str] = []
    for word in (str(word).strip().lower() for word in words):
        days += _SETS_OF_DAYS[word] if word in _SETS_OF_DAYS else _span(word)
    return days


def _span(word: str) -> tuple[Day, ...]:
    """Returns one day, or the days from one to another, which may be in the next week."""
    ends = word.split("-", 1)
    if not all(len(end) >= 3 and any(name.startswith(end) for name in _DAY_NAMES) for end in ends):
        others = ", ".join(_SETS_OF_DAYS)
        raise ValueError(f"{word!r:.40} is no day. Name days, such as mon,wed or mon-thu, or one of {others}")
    first, last = DAYS.index(ends[0][:3]), DAYS.index(ends[-1][:3])
    return (DAYS * 2)[first : first + (last - first) % 7 + 1]
