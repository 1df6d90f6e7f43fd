"""Money, durations and sizes, between what people type and what the code holds."""

import re
from datetime import timedelta
from decimal import Decimal
from typing import Annotated

import pytimeparse2
from pydantic import BeforeValidator, PlainSerializer, WithJsonSchema

MIB = 1 << 20
GIB = 1 << 30
LONGEST_DURATION = timedelta(days=366)

_AMOUNT = re.compile(r"[0-9]{0,9}\.[0-9]{1,9}|[0-9]{1,9}\.?")


def parse_amount(value: object) -> Decimal:
    # A float comes from an unquoted 0.10 in YAML or JSON; its shortest form is what was typed.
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
    """Exact, with at least two decimals: 2.00, 0.0000153."""
    whole, _, fraction = f"{Decimal(nanos).scaleb(-9):f}".partition(".")
    return f"{whole}.{fraction.rstrip('0'):0<2}"


def parse_duration(value: object) -> timedelta:
    """Text needs a unit, as in 90m, 1h30m or 2 hours. A number is seconds."""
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
    WithJsonSchema({"type": "string", "examples": ["30m"]}),
]
