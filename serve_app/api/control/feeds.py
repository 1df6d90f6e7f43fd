"""These routes give a tenant's bookings to calendar applications, as iCalendar (RFC 5545).

Those can send no key, so the address is the secret. A feed shows no money, since calendar services keep copies.
"""

from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta

from fastapi import APIRouter, Request, Response
from icalendar import Alarm, Calendar, Event
from pydantic import BaseModel, Field

from cluster.common.errors import NotFound
from cluster.common.event_loop import in_slices
from cluster.common.units import format_duration
from cluster.control.tenants import TenantView
from cluster.control.waitlist.records import Entry
from cluster.protocol.booking import Booking
from cluster.protocol.callers import NO_FEED, sha256
from serve_app.api.control.dependencies import Origin, TheGateway, TheServices, pace, pace_change
from serve_app.api.cookies import public_url

PATH = "/api/v1/feeds/"

router = APIRouter(tags=["tenants"])
_END = b"END:VCALENDAR\r\n"
_SHORTEST = timedelta(seconds=1)
"""The format has no fractions of a second, and an event must end after it starts."""


class FeedView(BaseModel):
    url: str | None = Field(description="Shown once. Null for a repeated request")


class CalendarResponse(Response):
    media_type = "text/calendar"


@router.post("/tenants/{name}/feed", status_code=201)
async def create_feed(
    gateway: TheGateway, services: TheServices, request: Request, origin: Origin, name: str
) -> FeedView:
    """It takes the place of the earlier one."""
    await pace_change(gateway, origin.caller)
    secret = await services.feeds.create(origin, origin.caller.acting_for(name, for_members=True))
    return FeedView(url=secret and f"{public_url(request)}{PATH}{secret}.ics")


@router.delete("/tenants/{name}/feed")
async def revoke_feed(services: TheServices, origin: Origin, name: str) -> TenantView:
    await services.feeds.revoke(origin, origin.caller.acting_for(name, for_members=True))
    return await services.tenants.get(name, origin.caller.only_member)


@router.head("/feeds/{secret}.ics", include_in_schema=False)  # This checks an address without reading it.
@router.get("/feeds/{secret}.ics", response_class=CalendarResponse)
async def read_feed(gateway: TheGateway, services: TheServices, request: Request, secret: str) -> CalendarResponse:
    if not (name := gateway.snapshot.feeds.get(hashed := sha256(secret))):  # No stranger reaches the ledger.
        gateway.require_contact()
        raise NotFound(*NO_FEED)
    await pace(gateway, f"feed of {name}", per_minute=30)
    bookings = await services.feeds.read(name, hashed, now := gateway.clock())
    entries = await services.feeds.read_waitlist(name, now)
    return CalendarResponse(await as_icalendar(name, [*bookings, *entries], f"{public_url(request)}/console", now))


async def as_icalendar(tenant: str, shown: Iterable[Booking | Entry], console_url: str, now: datetime) -> bytes:
    calendar = Calendar()
    calendar.add("version", "2.0")
    calendar.add("prodid", "-//Slotbook//Bookings//EN")
    # The name and the interval are each given twice: as the standard has them, and as most applications read them.
    for name in ("name", "x-wr-calname"):
        calendar.add(name, f"Slotbook: {tenant}")
    calendar.add("refresh-interval", timedelta(minutes=15), parameters={"value": "DURATION"})
    calendar.add("x-published-ttl", "PT15M")
    events = [
        (_entry_event(one, console_url, now) if isinstance(one, Entry) else _event(one, console_url, now)).to_ical()
        async for one in in_slices(shown, 5)
    ]
    return b"".join([calendar.to_ical().removesuffix(_END), *events, _END])


def _entry_event(entry: Entry, console_url: str, now: datetime) -> Event:
    """An entry has the id of its booking, so a calendar application turns the one into the other."""
    request = entry.terms.request
    return _event_with(
        {
            "uid": f"{entry.booking}@slotbook",
            "dtstamp": now,
            "dtstart": entry.earliest_start,
            "dtend": max(entry.deadline, entry.earliest_start + _SHORTEST),
            "summary": f"{request.model or 'Bare GPUs'}: {format_duration(request.duration)} ({entry.state})",
            # The reason for a lapse is left out, since it may name money.
            "description": f"Entry {entry.id} of {request.tenant} on the waitlist.",
            "url": f"{console_url}#/waitlist",
            "status": "TENTATIVE" if entry.state == "waiting" else "CANCELLED",
            "transp": "TRANSPARENT",
        }
    )


def _event_with(properties: Mapping[str, object]) -> Event:
    event = Event()
    for name, value in properties.items():
        event.add(name, value)
    return event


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
        "summary": f"{booking.model or 'Bare GPUs'}: {what}{fate}",
        "description": "\n".join(filter(None, (f"Booking {booking.id} of {booking.tenant}.", booking.reason))),
        "location": ", ".join(booking.devices),
        "url": f"{console_url}#/bookings/{booking.id}",
        "status": "CANCELLED" if never_ran else "CONFIRMED",
        "transp": "TRANSPARENT",  # It is the device that is busy, and not whoever subscribes.
    }
    event = _event_with(properties)
    if booking.bare and booking.is_live:
        event.add_component(alarm := Alarm())
        alarm.add("action", "DISPLAY")
        alarm.add("description", f"Booking {booking.id} ends soon. Save your work, or extend it.")
        alarm.add("trigger", -booking.bare.notice, parameters={"related": "END"})
    return event
