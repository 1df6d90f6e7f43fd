"""Bookings, availability and the capacity profile."""

import re
from datetime import date, timedelta
from typing import Annotated, Literal, Self, get_args
from zoneinfo import ZoneInfo

from fastapi import APIRouter, Query
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from cluster.booking import recurrence
from cluster.common.errors import Invalid
from cluster.common.units import Duration, Time, Zone
from cluster.config.booking import CapacityConfig
from cluster.config.section import ANY_CASE, Count
from cluster.ledger.decisions.bookings import BookingRequest
from cluster.ledger.views.bookings import AvailabilityView, BookingView, CapacityView, MadeView, OfferView
from cluster.ledger.views.previews import CancellationView, ExtensionView, QuoteView
from cluster.protocol.booking import BookingKind, Overflow, Seat
from cluster.protocol.callers import Caller
from serve_app.api.control import calendar
from serve_app.api.control.confirmation import Confirmation
from serve_app.api.control.dependencies import STAFF_ONLY, AnyCaller, Body, Page, TheAsk, TheLedger

router = APIRouter(tags=["bookings"])
router.include_router(calendar.router)

Day = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]

_DAYS: tuple[Day, ...] = get_args(Day)
_DAY_NAMES = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_SETS_OF_DAYS = {"daily": _DAYS, "weekdays": _DAYS[:5], "weekends": _DAYS[5:], "weekly": ()}
_DASH = re.compile(r" ?[-\N{EN DASH}] ?")


def _days(value: object) -> object:
    words = _DASH.sub("-", value).replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(words, list):
        return value
    days: list[str] = []
    for word in (str(word).strip().lower() for word in words):
        days += _SETS_OF_DAYS[word] if word in _SETS_OF_DAYS else _span(word)
    return days


def _span(word: str) -> tuple[Day, ...]:
    """One day, or those from one to another, which may be in the next week."""
    ends = word.split("-", 1)
    if not all(len(end) >= 3 and any(name.startswith(end) for name in _DAY_NAMES) for end in ends):
        others = ", ".join(_SETS_OF_DAYS)
        raise ValueError(f"{word!r:.40} is no day. Name days, such as mon,wed or mon-thu, or one of {others}")
    first, last = _DAYS.index(ends[0][:3]), _DAYS.index(ends[-1][:3])
    return (_DAYS * 2)[first : first + (last - first) % 7 + 1]


def _has_words(text: str) -> str:
    if not any(map(str.isalnum, text)):
        raise ValueError("give words of the device's name, such as H100")
    return text


GpuType = Annotated[str, Field(max_length=128), AfterValidator(_has_words)]
WholeSeries = Annotated[bool, Query(description="All of its series")]


class Repeat(Body):
    days: Annotated[tuple[Day, ...], BeforeValidator(_days)] = Field(
        default=(), description="Or `daily`, `weekdays` or `weekends`. Without it, weekly"
    )
    timezone: Zone = Field(description="Each occurrence begins at the time of day that `start` has here")
    until: date | None = Field(default=None, description="The last day")
    count: Count | None = Field(default=None, ge=1, le=recurrence.MAX_OCCURRENCES)

    @model_validator(mode="after")
    def _ends(self) -> Self:
        if self.until is None and self.count is None:
            raise ValueError("a series needs an end: give `until` or `count`")
        return self

    def rule(self) -> recurrence.Recurrence:
        return recurrence.Recurrence(ZoneInfo(self.timezone), set(map(_DAYS.index, self.days)), self.until, self.count)


class NewBooking(Body):
    kind: Annotated[BookingKind, ANY_CASE] = "gpu"
    model: str
    duration: Duration
    start: Time | None = Field(default=None, description="Without it, now")
    gpu_type: GpuType | None = None
    prefer_device: str | None = Field(
        default=None, max_length=256, description="A wish, for a whole device booked for later: the id of one"
    )
    tokens_per_s: float | None = Field(default=None, ge=0.01, le=1_000_000, strict=True)
    streams: Count | None = Field(default=None, ge=1, le=4096)
    overflow: Annotated[Overflow, ANY_CASE] | None = None
    keys: tuple[str, ...] | None = Field(default=None, min_length=1, max_length=100, description="Their ids")
    lend: bool = Field(default=False, strict=True, description="Spot work may use its devices while it is idle")
    repeat: Repeat | None = None
    max_price_nanos: Count | None = Field(default=None, ge=0, description="A quote's price, so as to pay no more")
    tenant: str | None = Field(default=None, description="For the operator, who books on a tenant's behalf")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.kind == "seat" and self.tokens_per_s is None:
            raise ValueError("a seat needs `tokens_per_s`")
        if self.kind == "gpu" and (self.tokens_per_s or self.streams or self.overflow):
            raise ValueError('`tokens_per_s`, `streams` and `overflow` are for `"kind": "seat"`')
        if self.kind == "seat" and self.lend:
            raise ValueError("`lend` is for a whole device. An idle seat's room is lent without it")
        if self.repeat and self.start is None:
            raise ValueError("a series needs a `start`, which gives its first day and its time of day")
        return self

    def request(self, caller: Caller) -> BookingRequest:
        seat = Seat(self.tokens_per_s, self.streams or 1, self.overflow or "spot") if self.tokens_per_s else None
        repeat = self.repeat.rule() if self.repeat else None
        tenant, keys = caller.acting_for(self.tenant), tuple(dict.fromkeys(self.keys or ()))
        return BookingRequest(
            tenant,
            self.model,
            self.duration,
            self.start,
            seat,
            self.gpu_type,
            keys,
            repeat,
            self.lend,
            self.prefer_device,
            self.max_price_nanos,
        )


class Extension(Body):
    duration: Duration = Field(description="To add")


class CapacityChange(CapacityConfig):
    """The limits to change. A null puts one back to its default."""

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, keys: object) -> object:
        if not isinstance(keys, dict):
            return keys
        defaults = dict(CapacityConfig())
        return {key: defaults.get(key) if value is None else value for key, value in keys.items()}


@router.get("/availability")
async def availability(
    ledger: TheLedger,
    caller: AnyCaller,
    model: str | None = None,
    gpu_type: GpuType | None = None,
    start: Time | None = None,
    duration: Duration = timedelta(hours=1),
    steps: Annotated[int, Query(ge=0, le=168)] = 0,
) -> AvailabilityView:
    if model:
        caller.require_model(model)
    return await ledger.availability(model or None, gpu_type, start, duration, steps)


@router.get("/offers")
async def list_offers(ledger: TheLedger, caller: AnyCaller) -> Page[OfferView]:
    """The models that this key can book, and on which types of device."""
    return Page(data=await ledger.offers(caller))


@router.post("/quotes")
async def quote(ledger: TheLedger, ask: TheAsk, body: NewBooking) -> QuoteView:
    """What booking this would give and cost, or its refusal. It holds nothing."""
    return await ledger.quote(ask.caller, body.request(ask.caller))


@router.post("/bookings", status_code=201)
async def book(ledger: TheLedger, ask: TheAsk, body: NewBooking, confirmation: Confirmation = None) -> MadeView:
    return await ledger.book(ask, body.request(ask.caller), confirmation)


@router.get("/bookings")
async def list_bookings(
    ledger: TheLedger,
    caller: AnyCaller,
    tenant: str | None = None,
    recurrence: str | None = None,
    live: Annotated[bool | None, Query(description="Only those that have not ended, or only those that have")] = None,
    starts_before: Annotated[Time | None, Query(description="Only the live ones that do, the soonest first")] = None,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    newest_first: bool = False,
) -> Page[BookingView]:
    tenant = caller.scope(tenant)
    if not starts_before:
        bookings = await ledger.bookings(caller, tenant, recurrence, live, after, limit + 1, newest_first)
    elif live is False or newest_first:
        raise Invalid("invalid_value", "`starts_before` gives live bookings, the soonest first.", param="starts_before")
    else:
        bookings = await ledger.coming(caller, tenant, recurrence, starts_before, after, limit + 1)
    return Page(data=bookings[:limit], has_more=len(bookings) > limit)


@router.get("/bookings/{id}")
async def get_booking(ledger: TheLedger, caller: AnyCaller, id: str) -> BookingView:
    return await ledger.booking(caller, id)


@router.post("/bookings/{id}/extend/preview")
async def preview_extension(ledger: TheLedger, caller: AnyCaller, id: str, body: Extension) -> ExtensionView:
    """What extending it would cost, or the refusal. It holds nothing."""
    return await ledger.preview_extension(caller, id, body.duration)


@router.post("/bookings/{id}/extend")
async def extend(
    ledger: TheLedger, ask: TheAsk, id: str, body: Extension, confirmation: Confirmation = None
) -> BookingView:
    return await ledger.extend(ask, id, body.duration, confirmation)


@router.post("/bookings/{id}/cancel/preview")
async def preview_cancellation(
    ledger: TheLedger, caller: AnyCaller, id: str, recurrence: WholeSeries = False
) -> CancellationView:
    """Which bookings cancelling it would end, and their fees. It changes nothing."""
    return await ledger.preview_cancellation(caller, id, series=recurrence)


@router.delete("/bookings/{id}")
async def cancel(
    ledger: TheLedger, ask: TheAsk, id: str, recurrence: WholeSeries = False, confirmation: Confirmation = None
) -> BookingView:
    return await ledger.cancel(ask, id, confirmation, series=recurrence)


@router.get("/capacity")
async def get_capacity(
    ledger: TheLedger, caller: AnyCaller, version: Annotated[int | None, Query(ge=1)] = None
) -> CapacityView:
    return await ledger.capacity(version)


@router.patch("/capacity", dependencies=STAFF_ONLY)
async def change_capacity(ledger: TheLedger, ask: TheAsk, body: CapacityChange) -> CapacityView:
    return await ledger.change_capacity(ask, {name: getattr(body, name) for name in body.model_fields_set})
