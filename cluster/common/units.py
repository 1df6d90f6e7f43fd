"""Converts money, durations, times and sizes between what people type and what the code holds.

Money is held as integer nanos, which are billionths of the operator's currency, so that sums are exact. The annotated
types at the end let pydantic models take the same forms.
"""

import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import cache
from operator import methodcaller
from typing import Annotated
from zoneinfo import available_timezones

import pytimeparse2
from pydantic import AfterValidator, BeforeValidator, PlainSerializer, WithJsonSchema

MIB = 1 << 20
GIB = 1 << 30
MICROSECOND = timedelta(microseconds=1)
HOUR_US = timedelta(hours=1) // MICROSECOND
LARGEST_NANOS = 10**18
"""No single amount may be larger than this, so that each fits a 64-bit integer."""
LONGEST_DURATION = timedelta(days=366)

_SECONDS = {"type": "number", "description": "Seconds"}
_AMOUNT = re.compile(r"[0-9]{0,9}\.[0-9]{1,9}|[0-9]{1,9}\.?")


def parse_amount(value: object) -> Decimal:
    """Reads an amount of money exactly, and refuses anything but a plain decimal."""
    # A float comes from an unquoted 0.10 in YAML or JSON. Its shortest form is what was typed.
    text = f"{Decimal(str(value)):f}" if isinstance(value, float | Decimal) else str(value).strip()
    if not _AMOUNT.fullmatch(text):
        raise ValueError(
            f'{value!r} is not an amount. Write a plain decimal such as "2.50": no sign, currency or '
            "commas, and at most 9 digits on each side of the point"
        )
    return Decimal(text)


def to_nanos(amount: Decimal) -> int:
    return int(amount.scaleb(9))


def format_nanos(nanos: int) -> str:
    """Writes an amount exactly, with at least two decimals, as in 2.00 or 0.0000153."""
    whole, _, fraction = f"{Decimal(nanos).scaleb(-9):f}".partition(".")
    return f"{whole}.{fraction.rstrip('0'):0<2}"


def parse_duration(value: object) -> timedelta:
    """Reads a duration. Text needs a unit, as in 90m, 1h30m or 2 hours, and a number counts as seconds."""
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    elif isinstance(value, str) and len(value) <= 40 and value.strip()[-1:].isalpha():
        seconds = pytimeparse2.parse(value.strip())
    else:
        seconds = None
    if seconds is None:
        raise ValueError(f"{value!r} is not a duration. Give it a unit, as in 45s, 30m, 1h30m or 2 days")
    if not 0.001 <= seconds <= LONGEST_DURATION.total_seconds():
        raise ValueError(f"{value!r} is out of range. Give more than zero and at most 366 days")
    return timedelta(seconds=seconds)


def format_duration(duration: timedelta) -> str:
    """Writes a duration as it could be typed, as in 1h30m."""
    parts, rest = [], duration
    for unit, size in {"d": timedelta(days=1), "h": timedelta(hours=1), "m": timedelta(minutes=1)}.items():
        count, rest = divmod(rest, size)
        parts += [f"{count}{unit}"] if count else []
    return "".join(parts) + (f"{round(rest.total_seconds(), 3):g}s" if rest or not parts else "")


def parse_time(value: object) -> datetime:
    """Reads an ISO 8601 time, which must have an offset, and returns it in UTC."""
    try:
        # In a query, a plus that was not escaped arrives as a space.
        at = datetime.fromisoformat(re.sub(r"(:\d\d:\d\d[.\d]*) (\d\d:\d\d)$", r"\1+\2", str(value).strip().upper()))
    except ValueError:
        raise ValueError(f"{value!r:.60} is not a time. Write one such as 2030-01-31T14:00:00+01:00") from None
    if at.tzinfo is None:
        raise ValueError(f"{value!r} has no offset, so it names no instant. End it with Z, or one such as +01:00")
    if not 2000 <= at.year <= 9000:
        raise ValueError(f"{value!r} is out of range")
    return at.astimezone(UTC)


def parse_zone(name: str) -> str:
    """Returns a time zone's name as the time zone database spells it."""
    if not (known := _zones().get(name.strip().lower().replace(" ", "_"))):
        raise ValueError(f"{name!r:.60} is not a time zone. Name one such as Europe/Berlin, America/New_York or UTC")
    return known


@cache
def _zones() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones() - {"localtime"}}


def format_time(at: datetime) -> str:
    """Writes a time in UTC. It rounds up, so that the time at which a device comes free can be booked as shown."""
    return f"{(at + timedelta(microseconds=999_999)).astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"


def format_size(size_bytes: int) -> str:
    if size_bytes >= GIB:
        return f"{size_bytes / GIB:.1f} GiB"
    return f"{size_bytes / MIB:.0f} MiB" if size_bytes >= MIB or size_bytes <= 0 else f"{size_bytes / 1024:.0f} KiB"


Amount = Annotated[
    Decimal,
    BeforeValidator(parse_amount),
    PlainSerializer(lambda amount: f"{amount:f}", when_used="json"),
    WithJsonSchema({"type": "string", "examples": ["2.50"]}),
]
Duration = Annotated[
    timedelta,
    BeforeValidator(parse_duration),
    PlainSerializer(timedelta.total_seconds, when_used="json"),
    WithJsonSchema({"anyOf": [{"type": "string"}, _SECONDS], "examples": ["30m"]}, mode="validation"),
    WithJsonSchema(_SECONDS, mode="serialization"),
]
Time = Annotated[datetime, BeforeValidator(parse_time)]
"""The API takes times as this type, which explains what is wrong with one that it cannot read."""
Instant = Annotated[datetime, AfterValidator(methodcaller("astimezone", UTC))]
"""Stored records hold times as this type, which is always in UTC."""
Zone = Annotated[str, AfterValidator(parse_zone)]
