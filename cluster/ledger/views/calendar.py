"""Devices down the side and time across. A tenant sees the bookings of others only as taken."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple, NotRequired

from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from cluster.booking.calendar import EPOCH
from cluster.booking.offers import PROVIDER
from cluster.common.units import MICROSECOND
from cluster.config.models import ModelConfig
from cluster.ledger.history import Entry
from cluster.ledger.state import LedgerState
from cluster.protocol.booking import NEVER, Booking, BookingState, Claim, DeviceBlock
from cluster.protocol.callers import Caller
from cluster.protocol.reconcile import ActualState
from cluster.protocol.verification import provider_device

MOST_CLAIMS = 1000
"""In one row."""


@dataclass(frozen=True)
class Query:
    start: datetime
    end: datetime
    search: str = ""
    offset: int = 0
    limit: int = 25


class Device(NamedTuple):
    node: str
    id: str
    type: str
    in_service: bool


class ClaimView(TypedDict):
    """`id`, `tenant`, `model` and `state` are absent from another tenant's booking, and `reason` is the operator's."""

    kind: Literal["gpu", "seat", "maintenance", "drain"]
    start: datetime
    end: datetime
    share: NotRequired[float]
    id: NotRequired[str]
    tenant: NotRequired[str]
    model: NotRequired[str]
    state: NotRequired[BookingState]
    reason: NotRequired[str | None]


class Changeover(TypedDict):
    """The time before a booking in which its model is loaded, and no other model may have the device."""

    start: datetime
    end: datetime


class Row(TypedDict):
    """Plain dictionaries, since a page has thousands. `has_more`: only its earliest claims are here."""

    id: str
    node: str
    type: str
    in_service: bool
    claims: list[ClaimView]
    changeovers: list[Changeover]
    has_more: bool


class CalendarView(BaseModel):
    total: int = Field(description="Of the devices that match, on every page")
    types: list[str] = Field(description="Of all the devices, whether or not they match")
    devices: list[Row]


def devices(
    books: LedgerState, observed: ActualState, models: Mapping[str, ModelConfig], *, come_and_go: bool
) -> list[Device]:
    """All that can be booked. If nodes `come_and_go`, one that is gone is of interest only for its bookings."""
    states = {status.device.id: status.state for status in observed.devices}
    found = [
        Device(seen.node, seen.device, seen.device_type, states.get(seen.device) == "ready")
        for seen in (stamp.value for stamp in books.devices.values())
        if seen.bookable and (seen.device in states or not come_and_go or books.calendar.timelines[seen.device].claims)
    ]
    providers = {provider_device(p) for model in models.values() for p in model.providers if p.exclusive}
    return [
        *sorted(found, key=_as_people_count),
        *(Device(PROVIDER, name, PROVIDER, True) for name in sorted(providers)),
    ]


def matching(devices: Iterable[Device], search: str) -> list[Device]:
    words = search.lower().split()
    return [d for d in devices if all(word in f"{d.node} {d.id} {d.type}".lower() for word in words)]


def row(books: LedgerState, caller: Caller, device: Device, query: Query, earlier: Sequence[Entry]) -> Row:
    """`earlier` has the time on this device of bookings that have ended, or have moved away."""
    live = books.calendar.timelines[device.id].between(query.start, query.end)
    entries = [*earlier, *(Entry.of(b, b.assignments[-1]) for b in live[: MOST_CLAIMS + 1] if isinstance(b, Booking))]
    claims = [
        *(_of_block(block, caller, query) for block in live if isinstance(block, DeviceBlock)),
        *(claim for entry in entries if (claim := _of_entry(entry, caller))["start"] < query.end),
    ]
    claims.sort(key=lambda claim: claim["start"])
    return Row(
        id=device.id,
        node=device.node,
        type=device.type,
        in_service=device.in_service,
        claims=claims[:MOST_CLAIMS],
        changeovers=list(_changeovers(live[:MOST_CLAIMS])),
        has_more=len(claims) > MOST_CLAIMS,
    )


def moved_from(bookings: Iterable[Booking], device: str, query: Query) -> Iterator[Entry]:
    for booking in bookings:
        yield from (Entry.of(booking, s) for s in booking.left if device in s.devices and s.end > query.start)


def _changeovers(claims: Iterable[Claim]) -> Iterator[Changeover]:
    """Only what no claim covers. A booking that follows another of its model finds the model loaded."""
    taken_until = EPOCH
    for claim in sorted(claims, key=lambda claim: claim.start):
        is_coming = isinstance(claim, Booking) and not claim.is_active and not claim.floats
        if is_coming and (start := max(claim.taken_at, taken_until)) < claim.start:
            yield Changeover(start=start, end=claim.start)
        taken_until = max(taken_until, claim.end)


def _as_people_count(device: Device) -> list[str]:
    """So that node-10 follows node-9."""
    return [re.sub(r"\d+", lambda number: number[0].zfill(12), name) for name in (device.node, device.id)]


def _of_entry(entry: Entry, caller: Caller) -> ClaimView:
    claim = ClaimView(kind="gpu", start=EPOCH + entry.start_us * MICROSECOND, end=EPOCH + entry.end_us * MICROSECOND)
    if entry.share:
        claim["kind"], claim["share"] = "seat", entry.share
    if caller.may_see(entry.tenant):
        claim.update({"id": entry.booking, "tenant": entry.tenant, "model": entry.model, "state": entry.state})
    return claim


def _of_block(block: DeviceBlock, caller: Caller, query: Query) -> ClaimView:
    if block.end == NEVER:
        return ClaimView(kind="drain", start=block.start, end=query.end)
    claim = ClaimView(kind="maintenance", start=block.start, end=block.end)
    if caller.tenant is None:
        claim["id"], claim["reason"] = block.id, block.reason
    return claim
