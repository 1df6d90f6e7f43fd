"""These routes quote, make, change and list bookings, and show availability, the calendar and the capacity profile."""

from datetime import date, timedelta
from typing import Annotated, Self
from zoneinfo import ZoneInfo

from fastapi import APIRouter, Query, Response
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from cluster.booking import recurrence
from cluster.common.days import DAYS, Day, as_days
from cluster.common.errors import Invalid
from cluster.common.units import Duration, Time, Zone
from cluster.config.schema import CapacityConfig
from cluster.config.section import ANY_CASE, Count
from cluster.control.bookings.sale import BookingRequest
from cluster.control.bookings.views import (
    AvailabilityView,
    BookingView,
    CancellationView,
    ExtensionView,
    NewBookingView,
    OfferView,
    QuoteView,
)
from cluster.control.calendar import CalendarQuery, CalendarView
from cluster.control.capacity import CapacityView
from cluster.protocol.booking import NO_MODEL, BookingKind, Overflow, Seat
from cluster.protocol.callers import Caller
from serve_app.api.control.dependencies import STAFF_ONLY, AnyCaller, Body, Confirmation, Origin, Page, TheServices
from serve_app.api.control.workspaces import NewWorkspace

router = APIRouter(tags=["bookings"])

_SEAT_TERMS = ("tokens_per_s", "streams", "prompt_tokens", "requests_per_minute", "overflow")
_BARE_TERMS = ("gpus", "max_nodes", "workspace")


def _has_words(text: str) -> str:
    if not any(map(str.isalnum, text)):
        raise ValueError("give words of the device's name, such as H100")
    return text


GpuType = Annotated[str, Field(max_length=128), AfterValidator(_has_words)]
WholeSeries = Annotated[bool, Query(description="All of its series")]


class RepeatRule(Body):
    days: Annotated[tuple[Day, ...], BeforeValidator(as_days)] = Field(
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
        return recurrence.Recurrence(ZoneInfo(self.timezone), set(map(DAYS.index, self.days)), self.until, self.count)


class NewBooking(Body):
    kind: Annotated[BookingKind, ANY_CASE] = "gpu"
    model: str | None = Field(default=None, min_length=1, description="Every kind but `bare` needs one")
    gpus: Count | None = Field(default=None, ge=1, le=4096, description="How many bare GPUs")
    max_nodes: Count | None = Field(default=None, ge=1, le=4096, description="The most nodes that they may lie on")
    workspace: NewWorkspace | None = Field(default=None, description="What to start on them")
    duration: Duration
    start: Time | None = Field(default=None, description="Without it, now")
    gpu_type: GpuType | None = None
    prefer_device: str | None = Field(
        default=None, max_length=256, description="A wish, for a whole device booked for later: the id of one"
    )
    tokens_per_s: float | None = Field(default=None, ge=0.01, le=1_000_000, strict=True)
    streams: Count | None = Field(default=None, ge=1, le=4096)
    prompt_tokens: Count | None = Field(default=None, ge=1, le=1 << 24, description="The longest prompt to cover")
    requests_per_minute: float | None = Field(
        default=None, ge=0.01, le=1_000_000, strict=True, description="Of that length, with nothing cached"
    )
    overflow: Annotated[Overflow, ANY_CASE] | None = None
    keys: tuple[str, ...] | None = Field(default=None, min_length=1, max_length=100, description="Their ids")
    lend: bool = Field(default=False, strict=True, description="Spot work may use its devices while it is idle")
    repeat: RepeatRule | None = None
    max_price_nanos: Count | None = Field(default=None, ge=0, description="A quote's price, so as to pay no more")
    tenant: str | None = Field(default=None, description="For the operator, who books on a tenant's behalf")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.kind == "bare":
            if self.gpus is None:
                raise ValueError("a bare booking needs `gpus`")
            if given := [f"`{term}`" for term in ("model", "keys", "lend") if getattr(self, term)]:
                raise ValueError(f"a bare booking serves no requests, so it takes no {', '.join(given)}")
        elif given := [f"`{term}`" for term in _BARE_TERMS if getattr(self, term)]:
            raise ValueError(f'only `"kind": "bare"` takes {", ".join(given)}')
        elif self.model is None:
            raise Invalid(
                "invalid_value", 'Name a `model`, or book GPUs without one as `"kind": "bare"`.', param="model"
            )
        if self.kind == "seat" and self.tokens_per_s is None:
            raise ValueError("a seat needs `tokens_per_s`")
        if self.kind != "seat" and (given := [f"`{term}`" for term in _SEAT_TERMS if getattr(self, term)]):
            raise ValueError(f'only `"kind": "seat"` takes {", ".join(given)}')
        if self.kind == "seat" and self.lend:
            raise ValueError("`lend` is for a whole device. An idle seat's room is lent without it")
        if self.repeat and self.start is None:
            raise ValueError("a series needs a `start`, which gives its first day and its time of day")
        return self

    def request(self, caller: Caller) -> BookingRequest:
        terms = {term: value for term in _SEAT_TERMS if (value := getattr(self, term))}
        seat = Seat(**terms) if terms else None
        repeat = self.repeat.rule() if self.repeat else None
        tenant, keys = caller.acting_for(self.tenant, for_members=True), tuple(dict.fromkeys(self.keys or ()))
        return BookingRequest(
            tenant,
            self.model or NO_MODEL,
            self.duration,
            self.start,
            seat,
            self.gpu_type,
            keys,
            repeat,
            self.lend,
            self.prefer_device,
            self.max_price_nanos,
            self.gpus,
            self.max_nodes,
            self.workspace.choice() if self.workspace else None,
        )


class Offers(Page[OfferView]):
    bare: list[str] = Field(description="The types of GPU that can be booked with no model")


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
    services: TheServices,
    caller: AnyCaller,
    model: str | None = None,
    gpu_type: GpuType | None = None,
    start: Time | None = None,
    duration: Duration = timedelta(hours=1),
    steps: Annotated[int, Query(ge=0, le=168)] = 0,
) -> AvailabilityView:
    return await services.bookings.availability(model or None, gpu_type, start, duration, steps, caller)


@router.get("/offers")
async def list_offers(services: TheServices, caller: AnyCaller) -> Offers:
    """The models that this key can book, and on which types of device."""
    return Offers(data=await services.bookings.offers(caller), bare=await services.bookings.bare_types(caller))


@router.post("/quotes")
async def quote(services: TheServices, origin: Origin, body: NewBooking) -> QuoteView:
    """What booking this would give and cost, or its refusal. It holds nothing."""
    return await services.bookings.quote(origin.caller, body.request(origin.caller))


@router.post("/bookings", status_code=201)
async def book(
    services: TheServices, origin: Origin, body: NewBooking, confirmation: Confirmation = None
) -> NewBookingView:
    return await services.bookings.book(origin, body.request(origin.caller), confirmation)


@router.get("/bookings")
async def list_bookings(
    services: TheServices,
    caller: AnyCaller,
    tenant: str | None = None,
    series: str | None = None,
    live: Annotated[bool | None, Query(description="Only those that have not ended, or only those that have")] = None,
    starts_before: Annotated[Time | None, Query(description="Only the live ones that do, the soonest first")] = None,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    newest_first: bool = False,
) -> Page[BookingView]:
    tenant = caller.scope(tenant, for_members=True)
    if not starts_before:
        bookings = await services.bookings.find(caller, tenant, series, live, after, limit + 1, newest_first)
    elif live is False or newest_first:
        raise Invalid("invalid_value", "`starts_before` gives live bookings, the soonest first.", param="starts_before")
    else:
        bookings = await services.bookings.upcoming(caller, tenant, series, starts_before, after, limit + 1)
    return Page(data=bookings[:limit], has_more=len(bookings) > limit)


@router.get("/bookings/{id}")
async def get_booking(services: TheServices, caller: AnyCaller, id: str) -> BookingView:
    return await services.bookings.get(caller, id)


@router.post("/bookings/{id}/extend/preview")
async def preview_extension(services: TheServices, caller: AnyCaller, id: str, body: Extension) -> ExtensionView:
    """What extending it would cost, or the refusal. It holds nothing."""
    return await services.bookings.preview_extension(caller, id, body.duration)


@router.post("/bookings/{id}/extend")
async def extend(
    services: TheServices, origin: Origin, id: str, body: Extension, confirmation: Confirmation = None
) -> BookingView:
    return await services.bookings.extend(origin, id, body.duration, confirmation)


@router.post("/bookings/{id}/cancel/preview")
async def preview_cancellation(
    services: TheServices, caller: AnyCaller, id: str, series: WholeSeries = False
) -> CancellationView:
    """Which bookings cancelling it would end, and their fees. It changes nothing."""
    return await services.bookings.preview_cancellation(caller, id, series=series)


@router.delete("/bookings/{id}")
async def cancel(
    services: TheServices, origin: Origin, id: str, series: WholeSeries = False, confirmation: Confirmation = None
) -> BookingView:
    return await services.bookings.cancel(origin, id, confirmation, series=series)


@router.get("/capacity")
async def get_capacity(
    services: TheServices, caller: AnyCaller, version: Annotated[int | None, Query(ge=1)] = None
) -> CapacityView:
    return await services.capacity.get(version)


@router.patch("/capacity", dependencies=STAFF_ONLY)
async def change_capacity(services: TheServices, origin: Origin, body: CapacityChange) -> CapacityView:
    return await services.capacity.change(origin, {name: getattr(body, name) for name in body.model_fields_set})


_LONGEST_CALENDAR = timedelta(days=32)


@router.get("/calendar", response_model=CalendarView)
async def calendar(
    services: TheServices,
    caller: AnyCaller,
    start: Time,
    end: Time,
    search: Annotated[str, Query(max_length=200, description="Words of a device's node, id or type")] = "",
    offset: Annotated[int, Query(ge=0, le=1_000_000)] = 0,
    limit: Annotated[int, Query(ge=1, le=50)] = 25,
) -> Response:
    if not start < end <= start + _LONGEST_CALENDAR:
        message = f"The end must follow the start, by at most {_LONGEST_CALENDAR.days} days."
        raise Invalid("invalid_value", message, param="end")
    page = await services.calendar.page(caller, CalendarQuery(start, end, search, offset, limit))
    return Response(page, media_type="application/json")
