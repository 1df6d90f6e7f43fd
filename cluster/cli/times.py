"""Reads times as people type them, and shows them with their zone.

Text that could mean two instants, or none, is refused with the reason, since a booking at the wrong time costs money.
"""

import re
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Any
from zoneinfo import ZoneInfo

import tzlocal

from cluster.booking.recurrence import clock_change
from cluster.common.errors import SlotbookError
from cluster.common.units import format_duration, parse_duration, parse_zone

_EXAMPLES = "Write it as in 'tomorrow 14:00', 'in 2 hours' or 2030-01-31T14:00."
_FROM_NOW = re.compile(r"(?:in |\+)(.+)", re.IGNORECASE)
_ZONE_AT_END = re.compile(r"(.+?)(?:\s+([+-]\d\d:\d\d)|\s+(\w+/[\w/+-]+|(?i:utc|gmt)|(?![AP]M|NOON)[A-Z]{2,5}))")


def zone_named(name: str | None) -> ZoneInfo:
    """Returns the time zone with this name, or this machine's if there is no name."""
    try:
        return ZoneInfo(parse_zone(name)) if name else tzlocal.get_localzone()
    except ValueError as error:
        raise SlotbookError(f"{error}.") from None
    except LookupError:
        raise SlotbookError("This machine's time zone has no name. Give one, as in --timezone Europe/Berlin.") from None


def read_time(text: str | None, zone: ZoneInfo, now: datetime, prefer: str = "future") -> datetime | None:
    """Returns the instant that the text names, or None if it means now. `zone` applies unless it names its own."""
    text = " ".join((text or "now").split())
    if text.lower() == "now":
        return None
    if ahead := _FROM_NOW.fullmatch(text):  # This is elapsed time, even across a change of the clocks.
        with suppress(ValueError):
            return (now + parse_duration(ahead[1])).replace(microsecond=0)
    if re.search(r"(?:^| )\d\d?:\d\d-\d\d?:\d\d$", text):
        raise SlotbookError(
            f"{text!r} could end in a range of times or an offset. Give one time, with a space before any offset."
        )
    if iso := _read_iso(text):
        return iso if iso.tzinfo else _in_zone(iso, zone)
    words, offset, name = found.groups() if (found := _ZONE_AT_END.fullmatch(text)) else (text, None, None)
    if name and ("/" in name or name.upper() in ("UTC", "GMT")):
        zone, name = zone_named(name), None
    local = _read_iso(words) or _read_wall_time(words, now.astimezone(zone), prefer)
    if offset:
        return _read_iso(f"{local.isoformat()}{offset}") or _unreadable(text)
    return _with_abbreviation(local, name, zone) if name else _in_zone(local, zone)


def read_start(text: str | None, zone: ZoneInfo, now: datetime) -> str | None:
    """Reads a time as `read_time` does, and returns it in the form that the API takes."""
    start = read_time(text, zone, now)
    return start.isoformat() if start else None


def pin_start(text: str | None, start: str | None, option: str = "start") -> str:
    """Returns the option that gives the same time later on, if it was typed as a time from now."""
    return f"--{option} {start} " if _FROM_NOW.match((text or "").strip()) else ""


def read_day(text: str | None, zone: ZoneInfo, now: datetime, prefer: str = "future") -> date | None:
    """Returns the day that the text names. `prefer` says whether a weekday is in the "future" or the "past"."""
    if text is None:
        return None
    with suppress(ValueError):
        return date.fromisoformat(text.strip())
    found, period = _parse(text, now.astimezone(zone), prefer)
    if period not in ("day", "time") or text.strip().isdecimal():
        raise SlotbookError(f"{text!r} does not name one day. Write it as in 2030-01-31.")
    return found.date()


def show_time(rfc3339: str, zone: ZoneInfo) -> str:
    return f"{datetime.fromisoformat(rfc3339).astimezone(zone):%a %Y-%m-%d %H:%M:%S %Z}"


def show_window(window: Any, zone: ZoneInfo) -> str:
    """Describes the `start` and `end` of an object from the API, with its length, zone and offset."""
    start, end = (datetime.fromisoformat(window[edge]) for edge in ("start", "end"))
    offset = start.astimezone(zone).isoformat()[-6:]
    edges = f"{show_time(window['start'], zone)} to {show_time(window['end'], zone)}"
    return f"{edges} ({format_duration(end - start)}; {zone.key}, UTC{offset})"


def _read_iso(text: str) -> datetime | None:
    with suppress(ValueError):
        if re.search(r"\d[T ]\d", text, re.IGNORECASE):  # A date alone does not mean midnight.
            return datetime.fromisoformat(text.upper())
    return None


def _read_wall_time(text: str, now: datetime, prefer: str) -> datetime:
    """Reads words such as "tomorrow 14:00" as a time without a zone."""
    found, period = _parse(text, now, prefer)
    # The library fills in what it does not understand, as in "tomorrow 9", from the present. `_parse` gives the present
    # a microsecond, by which such a guess is recognised.
    if period != "time" or found.microsecond:
        raise SlotbookError(f"{text!r} has no clear time of day. {_EXAMPLES}")
    if found.tzinfo:
        raise SlotbookError(f"The time zone in {text!r} is unclear. Name it with --timezone, as in Europe/Berlin.")
    return found


def _parse(text: str, now: datetime, prefer: str) -> tuple[datetime, str]:
    """Returns the time that dateparser reads, and how precise it is, such as "day" or "time".

    The text is read both with the day first and with the month first, and is refused if the two differ.
    """
    from dateparser.date import DateDataParser  # The import is slow, and most commands do not need it.

    base = now.replace(tzinfo=None, microsecond=1)
    settings: Any = {
        "RELATIVE_BASE": base,
        "TIMEZONE": "UTC",
        "PREFER_DATES_FROM": prefer,
        "RETURN_TIME_AS_PERIOD": True,
    }
    orders = ("DMY", "MDY") if len(text) <= 60 else ()
    parsers = (DateDataParser(languages=["en"], settings=settings | {"DATE_ORDER": order}) for order in orders)
    readings = {found.date_obj: found.period for parser in parsers if (found := parser.get_date_data(text)).date_obj}
    if len(readings) > 1:
        either = " or ".join(f"{reading:%d %B %Y}".lstrip("0") for reading in readings)
        raise SlotbookError(f"{text!r} is ambiguous: it could be {either}. Write the date as in 2030-01-31.")
    return next(iter(readings.items()), None) or _unreadable(text)


def _in_zone(local: datetime, zone: ZoneInfo) -> datetime:
    """Gives a local time its zone, unless a change of the clocks skips that time or repeats it."""
    if problem := clock_change(local, zone):
        either = " or ".join(local.replace(tzinfo=zone, fold=fold).isoformat() for fold in (0, 1))
        advice = f"Say which: {either}" if problem == "occurs twice" else "Choose a time before or after the change"
        raise SlotbookError(f"{local:%Y-%m-%d %H:%M} {problem} in {zone.key}, where the clocks change then. {advice}.")
    return local.replace(tzinfo=zone)


def _with_abbreviation(local: datetime, name: str, zone: ZoneInfo) -> datetime:
    """Accepts an abbreviation only if it is the zone's own, since CST or IST alone could be any of several zones."""
    for at in (local.replace(tzinfo=zone, fold=fold) for fold in (0, 1)):
        if at.tzname() == name and clock_change(local, zone) != "does not exist":
            return at.astimezone(UTC)
    raise SlotbookError(
        f"{name} is not what {zone.key} calls its time then, and elsewhere it is ambiguous. Name the zone in full, "
        "as in --timezone Europe/Berlin."
    )


def _unreadable(text: str) -> Any:
    raise SlotbookError(f"{text!r:.80} is not a time that Slotbook can read. {_EXAMPLES}")
