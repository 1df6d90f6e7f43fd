"""A feed shows bookings as iCalendar (RFC 5545). It shows no money, since calendar services keep copies."""

from collections.abc import Iterable
from datetime import datetime, timedelta

from icalendar import Calendar, Event

from cluster.common.event_loop import in_slices
from cluster.protocol.booking import Booking

_END = b"END:VCALENDAR\r\n"
_SHORTEST = timedelta(seconds=1)
"""The format has no fractions of a second, and an event must end after it starts."""


async def as_icalendar(tenant: str, bookings: Iterable[Booking], console_url: str, now: datetime) -> bytes:
    calendar = Calendar()
    calendar.add("version", "2.0")
    calendar.add("prodid", "-//Slotbook//Bookings//EN")
    # The name and the interval are each given twice: as the standard has them, and as most applications read them.
    for name in ("name", "x-wr-calname"):
        calendar.add(name, f"Slotbook: {tenant}")
    calendar.add("refresh-interval", timedelta(minutes=15), parameters={"value": "DURATION"})
    calendar.add("x-published-ttl", "PT15M")
    events = [_event(booking, console_url, now).to_ical() async for booking in in_slices(bookings, 5)]
    return b"".join([calendar.to_ical().removesuffix(_END), *events, _END])


def _event(booking: Booking, console_url: str, now: datetime) -> Event:
    never_ran = not booking.is_live and booking.end <= booking.start
    start, end = (booking.booked_start, booking.booked_end) if never_ran else (booking.start, booking.end)
    gpus = "1 device" if len(booking.devices) == 1 else f"{len(booking.devices)} devices"
    what = f"seat of {booking.seat.tokens_per_s:g} tokens/s" if booking.seat else gpus
    fate = f" ({booking.state})" if booking.state in ("cancelled", "failed") else ""
    properties = {
        "uid": f"{booking.id}@slotbook",
        "dtstamp": now,
        "dtstart": start,
        "dtend": max(end, start + _SHORTEST),
        "summary": f"{booking.model}: {what}{fate}",
        "description": "\n".join(filter(None, (f"Booking {booking.id} of {booking.tenant}.", booking.reason))),
        "location": ", ".join(booking.devices),
        "url": f"{console_url}#/bookings/{booking.id}",
        "status": "CANCELLED" if never_ran else "CONFIRMED",
        "transp": "TRANSPARENT",  # It is the device that is busy, and not whoever subscribes.
    }
    event = Event()
    for name, value in properties.items():
        event.add(name, value)
    return event
