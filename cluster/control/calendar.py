"""The calendar has a row for each device, with time across. A tenant sees the bookings of others only as taken."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple, NotRequired

from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from cluster.booking.calendar import EPOCH, Calendar
from cluster.booking.offers import PROVIDER
from cluster.common.event_loop import in_slices
from cluster.common.units import MICROSECOND
from cluster.config.models import ModelConfig
from cluster.control.bookings.history import DeviceTime, ended_on
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.common.host_offers import OwnerBlock
from cluster.control.common.service import Service
from cluster.control.devices import DEVICES, is_awaited_back
from cluster.control.waitlist.views import UnmetDemand, unmet_demand
from cluster.ledger.state import LedgerState
from cluster.protocol.actual_state import ActualState
from cluster.protocol.booking import NEVER, NO_MODEL, Booking, BookingState, Claim, DeviceBlock
from cluster.protocol.callers import Caller
from cluster.protocol.verification import provider_device

MOST_CLAIMS = 1000
"""A row shows at most this many bookings and blocks."""


@dataclass(frozen=True)
class CalendarQuery:
    start: datetime
    end: datetime
    search: str = ""
    offset: int = 0
    limit: int = 25


class _CalendarDevice(NamedTuple):
    node: str
    id: str
    type: str
    in_service: bool


# Views


class ClaimView(TypedDict):
    """`id`, `tenant`, `model` and `state` are absent from the bookings of others, and `reason` is the operator's."""

    kind: Literal["gpu", "seat", "bare", "maintenance", "drain", "not_offered"]
    start: datetime
    end: datetime
    share: NotRequired[float]
    id: NotRequired[str]
    tenant: NotRequired[str]
    model: NotRequired[str | None]
    state: NotRequired[BookingState]
    reason: NotRequired[str | None]


class Changeover(TypedDict):
    """A changeover is the time in which a booking's device is made ready for it, or a bare one's grace period."""

    start: datetime
    end: datetime


class CalendarRow(TypedDict):
    """A row has one device's claims. With `has_more`, only the earliest of them are here."""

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
    devices: list[CalendarRow]
    unmet_demand: list[UnmetDemand] | None = Field(
        description="Entries that wait or have waited in vain. Not for tenants"
    )


def _bookable(
    state: LedgerState, actual: ActualState, models: Mapping[str, ModelConfig], *, autoscales: bool
) -> list[_CalendarDevice]:
    """Returns all that can be booked."""
    states = {status.device.id: status.state for status in actual.devices}
    found = [
        _CalendarDevice(seen.node, seen.device, seen.device_type, states.get(seen.device) == "ready")
        for seen in (stamp.value for stamp in state[DEVICES].values())
        if seen.bookable and (seen.device in states or is_awaited_back(state, seen, autoscales=autoscales))
    ]
    providers = {provider_device(p) for model in models.values() for p in model.providers if p.exclusive}
    return [
        *sorted(found, key=_natural_order),
        *(_CalendarDevice(PROVIDER, name, PROVIDER, True) for name in sorted(providers)),
    ]


def _matching(devices: Iterable[_CalendarDevice], search: str) -> list[_CalendarDevice]:
    words = search.lower().split()
    return [d for d in devices if all(word in f"{d.node} {d.id} {d.type}".lower() for word in words)]


def _row(
    state: LedgerState, caller: Caller, device: _CalendarDevice, query: CalendarQuery, earlier: Sequence[DeviceTime]
) -> CalendarRow:
    """Returns a device's row, as plain dictionaries because a page has thousands.

    `earlier` has the time on this device of bookings that have ended or have moved away.
    """
    live = state[Calendar].timelines[device.id].between(query.start, query.end)
    bookings = (claim for claim in live[: MOST_CLAIMS + 1] if isinstance(claim, Booking))
    entries = [*earlier, *(DeviceTime.of(booking, booking.assignments[-1]) for booking in bookings)]
    claims = [
        *(_of_block(block, caller, query) for block in live if isinstance(block, DeviceBlock)),
        *(
            claim
            for entry in entries
            if (claim := _of_entry(entry, caller))["start"] < query.end and claim["end"] > query.start
        ),
    ]
    claims.sort(key=lambda claim: claim["start"])
    return CalendarRow(
        id=device.id,
        node=device.node,
        type=device.type,
        in_service=device.in_service,
        claims=claims[:MOST_CLAIMS],
        changeovers=list(_changeovers(live[:MOST_CLAIMS])),
        has_more=len(claims) > MOST_CLAIMS,
    )


def _moved_from(bookings: Iterable[Booking], device: str, query: CalendarQuery) -> Iterator[DeviceTime]:
    """Yields the time that these live bookings had on a device before they moved off it."""
    for booking in bookings:
        yield from (DeviceTime.of(booking, s) for s in booking.left if device in s.devices and s.end > query.start)


def _changeovers(claims: Iterable[Claim]) -> Iterator[Changeover]:
    """Yields the changeovers that no claim covers. A booking that follows another of its model finds that loaded."""
    taken_until = EPOCH
    for claim in sorted(claims, key=lambda claim: claim.start):
        is_coming = isinstance(claim, Booking) and not claim.is_active and not claim.floats
        if is_coming and (start := max(claim.taken_at, taken_until)) < claim.start:
            yield Changeover(start=start, end=claim.start)
        if claim.freed_at > claim.end:
            yield Changeover(start=claim.end, end=claim.freed_at)
        taken_until = max(taken_until, claim.freed_at)


def _natural_order(device: _CalendarDevice) -> list[str]:
    """Returns a sort key by which node-10 follows node-9."""
    return [re.sub(r"\d+", lambda number: number[0].zfill(12), name) for name in (device.node, device.id)]


def _of_entry(entry: DeviceTime, caller: Caller) -> ClaimView:
    claim = ClaimView(kind="gpu", start=EPOCH + entry.start_us * MICROSECOND, end=EPOCH + entry.end_us * MICROSECOND)
    if entry.share:
        claim["kind"], claim["share"] = "seat", entry.share
    elif entry.model == NO_MODEL:
        claim["kind"] = "bare"
    if caller.may_see(entry.tenant, entry.member):
        claim.update({"id": entry.booking, "tenant": entry.tenant, "model": entry.model or None, "state": entry.state})
    return claim


def _of_block(block: DeviceBlock, caller: Caller, query: CalendarQuery) -> ClaimView:
    if isinstance(block, OwnerBlock):
        return ClaimView(kind="not_offered", start=block.start, end=query.end if block.end == NEVER else block.end)
    if block.end == NEVER:
        return ClaimView(kind="drain", start=block.start, end=query.end)
    claim = ClaimView(kind="maintenance", start=block.start, end=block.end)
    if caller.tenant is None:
        claim["id"], claim["reason"] = block.id, block.reason
    return claim


# Service


class CalendarService(Service):
    async def page(self, caller: Caller, query: CalendarQuery) -> bytes:
        """Returns a `CalendarView` as JSON, which travels between processes far faster than its thousands of parts.

        Sales and heartbeats go on between its rows.
        """
        state, context = self.state, self.context
        autoscales = context.config.cluster.autoscale is not None
        devices = _bookable(state, context.cluster.require_actual(), context.models, autoscales=autoscales)
        types = sorted({device.type for device in devices})
        devices, rows = _matching(devices, query.search), []
        moved = [booking for booking in state[Calendar].due(context.clock()) if booking.left]
        async for device in in_slices(devices[query.offset :][: query.limit], 1):
            ended = ended_on(context.db, device.id, query.start, query.end, MOST_CLAIMS + 1)
            earlier = [*ended, *_moved_from((b for b in moved if b.id in state[LIVE_BOOKINGS]), device.id, query)]
            rows.append(_row(state, caller, device, query, earlier))
        unmet = None if caller.tenant else unmet_demand(state, query.start, query.end, MOST_CLAIMS)
        view = CalendarView.model_construct(total=len(devices), types=types, devices=rows, unmet_demand=unmet)
        return view.model_dump_json().encode()
