"""Times as people type them. Whatever could mean two instants, or none, is refused with the reason."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Any
from zoneinfo import ZoneInfo

import tzlocal

from cluster.booking.series import clock_change
from cluster.common.errors import SlotbookError
from cluster.common.units import format_duration, parse_duration, parse_zone

_EXAMPLES = "Write it as in 'tomorrow 14:00', 'in 2 hours' or 2030-01-31T14:00."
_FROM_NOW = re.compile(r"(?:in |\+)(.+)", re.IGNORECASE)
_ZONE_AT_END = re.compile(r"(.+?)(?:\s+([+-]\d\d:\d\d)|\s+(\w+/[\w/+-]+|(?i:utc|gmt)|(?![AP]M|NOON)[A-Z]{2,5}))")


def zone_named(name: str | None) -> ZoneInfo:
    try:
        return ZoneInfo(parse_zone(name)) if name else tzlocal.get_localzone()
    except ValueError as error:
        raise SlotbookError(f"{error}.") from None
    except LookupError:
        raise SlotbookError("This machine's time zone has no name. Give one, as in --timezone Europe/Berlin.") from None


def read_time(text: str | None, zone: ZoneInfo, now: datetime) -> datetime | None:
    """None for now."""
    text = " ".join((text or "now").split())
    if text.lower() == "now":
        return None
    if ahead := _FROM_NOW.fullmatch(text):  # elapsed time, whatever the clocks do
        with suppress(ValueError):
            return (now + parse_duration(ahead[1])).replace(microsecond=0)
    if re.search(r"(?:^| )\d\d?:\d\d-\d\d?:\d\d$", text):
        raise SlotbookError(
            f"{text!r} could end in a range of times or an offset. Give one time, with a space before any offset."
        )
    if iso := _iso(text):
        return iso if iso.tzinfo else _in_zone(iso, zone)
    words, offset, name = found.groups() if (found := _ZONE_AT_END.fullmatch(text)) else (text, None, None)
    if name and ("/" in name or name.upper() in ("UTC", "GMT")):
        zone, name = zone_named(name), None
    local = _iso(words) or _wall_time(words, now.astimezone(zone))
    if offset:
        return _iso(f"{local.isoformat()}{offset}") or _unreadable(text)
    return _with_abbreviation(local, name, zone) if name else _in_zone(local, zone)


def read_start(text: str | None, zone: ZoneInfo, now: datetime) -> str | None:
    """As the API takes it."""
    start = read_time(text, zone, now)
    return start.isoformat() if start else None


def pin_start(text: str | None, start: str | None) -> str:
    """The option that gives the same start later, if it was typed as a time from now."""
    return f"--start {start} " if _FROM_NOW.match((text or "").strip()) else ""


def read_day(text: str | None, zone: ZoneInfo, now: datetime, prefer: str = "future") -> date | None:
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
    start, end = (datetime.fromisoformat(window[edge]) for edge in ("start", "end"))
    offset = start.astimezone(zone).isoformat()[-6:]
    edges = f"{show_time(window['start'], zone)} to {show_time(window['end'], zone)}"
    return f"{edges} ({format_duration(end - start)}; {zone.key}, UTC{offset})"


def _iso(text: str) -> datetime | None:
    with suppress(ValueError):
        if re.search(r"\d[T ]\d", text, re.IGNORECASE):  # a date alone is not midnight
            return datetime.fromisoformat(text.upper())
    return None


def _wall_time(text: str, now: datetime) -> datetime:
    found, period = _parse(text, now, "future")
    # The library fills in from the present what it does not understand, as in "tomorrow 9", fraction and all.
    if period != "time" or found.microsecond:
        raise SlotbookError(f"{text!r} has no clear time of day. {_EXAMPLES}")
    if found.tzinfo:
        raise SlotbookError(f"The time zone in {text!r} is unclear. Name it with --timezone, as in Europe/Berlin.")
    return found


def _parse(text: str, now: datetime, prefer: str) -> tuple[datetime, str]:
    from dateparser.date import DateDataParser  # slow to import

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
    if trouble := clock_change(local, zone):
        either = " or ".join(local.replace(tzinfo=zone, fold=fold).isoformat() for fold in (0, 1))
        cure = f"Say which: {either}" if trouble == "occurs twice" else "Choose a time before or after the change"
        raise SlotbookError(f"{local:%Y-%m-%d %H:%M} {trouble} in {zone.key}, where the clocks change then. {cure}.")
    return local.replace(tzinfo=zone)


def _with_abbreviation(local: datetime, name: str, zone: ZoneInfo) -> datetime:
    """Only the zone's own, as Slotbook shows it: CST or IST alone could be any of several."""
    for at in (local.replace(tzinfo=zone, fold=fold) for fold in (0, 1)):
        if at.tzname() == name and clock_change(local, zone) != "does not exist":
            return at.astimezone(UTC)
    raise SlotbookError(
        f"{name} is not what {zone.key} calls its time then, and elsewhere it is ambiguous. Name the zone in full, "
        "as in --timezone Europe/Berlin."
    )


def _unreadable(text: str) -> Any:
    raise SlotbookError(f"{text!r:.80} is not a time that Slotbook can read. {_EXAMPLES}")
