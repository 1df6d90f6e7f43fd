"""These views show bookings, why one is not being served, and what is free.

They also preview what making, extending or cancelling a booking would do and cost, each with the code that confirms it.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from cluster.booking.calendar import Calendar
from cluster.booking.offers import OfferCatalog
from cluster.booking.pricing import cancellation_fee, charged, full_price
from cluster.common.units import format_time
from cluster.config.models import ModelConfig, Task
from cluster.control.bookings.bare_views import (
    OCCUPIED,
    BareTermsView,
    BareView,
    bare_terms_view,
    bare_view,
    waiting_for_devices,
)
from cluster.control.capacity import capacity_at, capacity_version, current_capacity
from cluster.control.common.confirmations import Preview, code_for
from cluster.control.common.host_offers import OwnerBlock, closed_devices
from cluster.control.common.indexes import ObservedIndex
from cluster.control.devices import BLOCKS, DEVICES, drained_devices
from cluster.control.keys.records import owner_keys
from cluster.ledger.state import LedgerState
from cluster.protocol.actual_state import ActualState
from cluster.protocol.booking import NEVER, Booking, BookingKind, BookingState, DeviceBlock, Overflow, Seat


def _waiting_for(
    state: LedgerState, booking: Booking, index: ObservedIndex, model: ModelConfig | None, now: datetime
) -> str | None:
    """Returns what a booking is waiting for, or None while it is served or before its changeover.

    Tenants read the answer, so it names nobody else's work.
    """
    if not booking.is_live or now < booking.taken_at or (booking.is_active and not booking.is_down):
        return None
    if not index.actual.devices:
        return "Slotbook sees no devices now."
    if problem := index.status.bookings.get((booking.id, booking.devices)):
        return problem.summary
    if booking.bare:
        return _of_devices(state, booking, index, now) or waiting_for_devices(booking, index, now)
    if booking.devices[0] in state[DEVICES] and model:  # Otherwise it is a seat on a provider.
        if why := _of_devices(state, booking, index, now) or _of_engine(state, booking, index, model):
            return f"It has moved to an equal device. {why}" if booking.is_moving else why
    elif booking.is_down or booking.state == "loading":
        return "Its provider does not answer."
    if booking.is_down or not booking.check:
        return "Its replica is being checked and made ready."
    if now < booking.start:
        return f"It is warm, and starts at {format_time(booking.start)}."
    return "Others' requests are finishing on its replica."


def _of_devices(state: LedgerState, booking: Booking, index: ObservedIndex, now: datetime) -> str | None:
    claims = (c for d in booking.devices for c in state[Calendar].timelines[d].between(now, now + now.resolution))
    if ends := [claim.end for claim in claims if isinstance(claim, DeviceBlock) and claim.id in state[BLOCKS]]:
        return f"Its device is under maintenance until {format_time(max(ends))}."
    if not closed_devices(state, now).isdisjoint(booking.devices):
        return "Its device's owner does not offer it at this hour."
    if not booking.is_active and not drained_devices(state).isdisjoint(booking.devices):
        return "Its device is out of service until further notice, and no equal one is free."
    if index.actual.out_of_service(booking.devices):
        stays = booking.bare and booking.is_active
        return f"Its device is out of service, and {'it waits for that one' if stays else 'no equal one is free'}."
    if not index.silent.isdisjoint(booking.devices):
        return "The node of its device does not answer."
    return None


def _of_engine(state: LedgerState, booking: Booking, index: ObservedIndex, model: ModelConfig) -> str | None:
    here = index.engines_on(booking.devices)
    if any(e.leaving or (e.spec.model.name, e.spec.device_ids) != (model.name, booking.devices) for e in here):
        return "Other work is leaving its device."
    if not here:
        is_fetched = index.actual.cached(state[DEVICES][booking.devices[0]].value.node, model).fetched
        return "Its engine is about to start." if is_fetched else "Its model's files are being fetched."
    return {"ready": None, "loading": "Its model is loading."}.get(here[0].state, "Its engine is starting again.")


class SeatSize(BaseModel):
    """All of these are null for a whole device, and all but the last for a seat that was sold without a size."""

    prompt_tokens: int | None = Field(description="The longest prompt that a seat covers")
    requests_per_minute: float | None = Field(description="Of that length with nothing cached, for all its streams")
    first_token_s: float | None = Field(description="A request within those terms has its first token by then")
    input_tokens_per_s: float | None = Field(description="The uncached input that a seat covers")


def _size_of(seat: Seat | None) -> dict[str, Any]:
    return {name: seat and getattr(seat, name) for name in SeatSize.model_fields}


class BookingView(SeatSize):
    id: str
    tenant: str
    kind: BookingKind
    model: str | None = Field(description="Null for a bare booking")
    bare: BareView | None
    task: Task | None = Field(description="Its model's, while that is served")
    context: int | None = Field(description="A request under it may have at least this many tokens")
    devices: list[str] = Field(description="They may change to equal ones")
    gpu_type: str | None
    tokens_per_s: float | None
    streams: int | None
    overflow: Overflow | None
    keys: list[str] = Field(description="The only keys that use it, if any are named")
    owner_keys: list[str] = Field(description="The key that made it, and that key's maker")
    member: str | None = Field(description="The member who made it")
    lend: bool = Field(description="Its tenant lets spot work use its whole devices while it is idle")
    series: str | None = Field(description="The id of the first booking of its series")
    waitlist_entry: str | None = Field(description="The entry of the waitlist that it came from")
    no_fee_until: datetime | None = Field(description="One that had to wait can be cancelled with no fee until then")
    state: BookingState
    start: datetime
    end: datetime = Field(description="Once it has ended, the end of the time that it was active")
    booked_start: datetime
    booked_end: datetime
    changeover_start: datetime = Field(description="When its devices are cleared and its model begins to load")
    price_nanos: int = Field(description="Of the whole window, as booked and extended")
    charged_nanos: int = Field(description="So far")
    cancel_fee_nanos: int = Field(description="If its tenant cancelled it now, beside the time used")
    capacity_version: int | None
    model_check: Literal["passed", "inconclusive"] | None
    download_percent: int | None = Field(description="While its model's files are fetched and prepared")
    waiting_for: str | None = Field(description="Why it is not being served, once its changeover has begun")
    at_risk: str | None = Field(description="Why it may not be served in full")
    reason: str | None = Field(description="Why it failed, or was released")


class NewBookingView(BookingView):
    occurrences: list[BookingView] | None = Field(description="Every booking of the series, this one first")


class Window(BaseModel):
    start: datetime
    end: datetime


class FreeCapacity(Window):
    gpus: int = Field(description="Devices that are free for the whole window")
    seat_tokens_per_s: float = Field(description="The fastest default seat of one stream; 0 until it is profiled")


class AvailabilityView(FreeCapacity):
    model: str | None
    periods: list[FreeCapacity] = Field(description="The window in `steps` equal parts")


class OfferView(BaseModel):
    model: str
    gpu: list[str] = Field(description="The types of device that it can have whole")
    seat: list[str] = Field(description="The types of device on which it has seats, and `provider` for a provider's")


class QuoteView(Preview, Window, SeatSize):
    price_nanos: int = Field(description="Of all the occurrences")
    opening_nanos: int = Field(description="Of each one's price, what is charged whole once a seat has been served")
    gpu_type: str | None
    untrusted_host: bool = Field(description="Whether it is on an untrusted host, whose owner can read its prompts")
    bare: BareTermsView | None
    cheaper_gpu_nanos: int | None = Field(description="The price of whole devices instead, if it is below a seat's")
    occurrences: list[Window]
    cancel_notice_s: float = Field(description="Cancelling is free until this long before the start")
    cancel_fee_percent: int = Field(description="Of the time not used, after that")
    capacity_version: int | None


class ExtensionView(Preview):
    end: datetime
    added_nanos: int
    price_nanos: int = Field(description="Of the whole booking, with the time added")


class CancelledBooking(Window):
    id: str
    fee_nanos: int


class CancellationView(Preview):
    bookings: list[CancelledBooking] = Field(description="Those that it ends. One that has ended already is left out")
    fee_nanos: int = Field(description="Of them all, at most: an active booking's fee falls as its time is used")
    used_nanos: int = Field(description="For their time that has been used so far")


def booking_view(
    state: LedgerState,
    booking: Booking,
    index: ObservedIndex,
    model: ModelConfig | None,
    now: datetime,
    *,
    gateways_serve: bool,
) -> BookingView:
    """Shows a booking. It reads as active only once the gateways serve it, since its tenant may then send at once."""
    seat, seen, actual = booking.seat, state[DEVICES].get(booking.devices[0]), index.actual
    is_loading = booking.state == "loading"
    progress = actual.cached(seen.value.node, model).progress if is_loading and model and seen else None
    risk = _risk(state, booking, actual, model) if booking.is_live else None
    has_fee = booking.is_live and not risk
    shown_state = "verifying" if booking.is_active and not gateways_serve else booking.state
    return BookingView(
        **vars(booking)
        | {"state": shown_state, "context": booking.context or (model and model.context)}
        | {"model": booking.model or None, "bare": bare_view(state, booking, now)},
        kind=booking.kind,
        waitlist_entry=booking.waited and booking.waited.entry,
        no_fee_until=booking.waited and booking.waited.no_fee_until,
        owner_keys=list(owner_keys(state, booking.made_by)),
        task=model.task if model else None,
        booked_end=booking.booked_end,
        changeover_start=max(booking.booked_start - booking.lead, booking.made_at),
        gpu_type=_gpu_type_of(state, booking),
        tokens_per_s=seat and seat.tokens_per_s,
        streams=seat and seat.streams,
        overflow=seat and seat.overflow,
        **_size_of(seat),
        price_nanos=full_price(booking),
        charged_nanos=charged(booking, now),
        cancel_fee_nanos=cancellation_fee(booking, capacity_at(state, booking.capacity_version), now) if has_fee else 0,
        model_check=booking.check and booking.check.result,
        download_percent=progress and 100 * progress.done_bytes // max(progress.total_bytes, 1),
        waiting_for=_waiting_for(state, booking, index, model, now),
        at_risk=risk,
    )


def quote_view(
    state: LedgerState, catalog: OfferCatalog, made: Sequence[Booking], whole_device_nanos: int | None
) -> QuoteView:
    is_untrusted = any(map(catalog.hosts.untrusted_host_of, made))
    first, terms = made[0], current_capacity(state)
    seat = max((b.seat for b in made if b.seat), key=lambda seat: seat.first_token_s or 0, default=None)
    bare = bare_terms_view(max(made, key=lambda booking: booking.bare.nodes if booking.bare else 0))
    product = first.tenant, first.model, dict(bare) if bare else seat, _gpu_type_of(state, first), is_untrusted
    windows = [(None if booking.floats else booking.start.timestamp(), booking.duration) for booking in made]
    price = sum(map(full_price, made))
    return QuoteView(
        start=first.start,
        end=first.end,
        price_nanos=price,
        opening_nanos=first.opening_nanos,
        gpu_type=_gpu_type_of(state, first),
        untrusted_host=is_untrusted,
        bare=bare,
        cheaper_gpu_nanos=whole_device_nanos if (whole_device_nanos or 0) < price else None,
        **_size_of(seat),
        occurrences=[Window(start=booking.start, end=booking.end) for booking in made],
        cancel_notice_s=terms.cancel_notice.total_seconds() if terms.cancel_notice else 0,
        cancel_fee_percent=terms.cancel_fee_percent,
        capacity_version=capacity_version(state),
        confirmation=code_for("book", product, windows, price, terms.cancel_notice, terms.cancel_fee_percent),
    )


def extension_view(before: Booking, after: Booking) -> ExtensionView:
    return ExtensionView(
        end=after.end,
        added_nanos=full_price(after) - full_price(before),
        price_nanos=full_price(after),
        confirmation=code_for("extend", after.id, before.duration, after.duration),  # Its hourly price is fixed.
    )


def cancellation_view(ending: Sequence[Booking], fees: Mapping[str, int], used_nanos: int) -> CancellationView:
    # A fee that applies only falls with time, unless its booking is extended. So the amount is not among the terms.
    terms = [(booking.id, booking.duration, fees[booking.id] > 0) for booking in ending]
    return CancellationView(
        bookings=[CancelledBooking(id=b.id, start=b.start, end=b.end, fee_nanos=fees[b.id]) for b in ending],
        fee_nanos=sum(fees[booking.id] for booking in ending),
        used_nanos=used_nanos,
        confirmation=code_for("cancel", terms),
    )


def _gpu_type_of(state: LedgerState, booking: Booking) -> str | None:
    seen = state[DEVICES].get(booking.devices[0])
    return seen.value.device_type if seen else None


def _risk(state: LedgerState, booking: Booking, actual: ActualState, model: ModelConfig | None) -> str | None:
    """Returns why a live booking may not be served in full. Such a booking can be cancelled without a fee."""
    if booking.is_down:
        return f"It has been down since {format_time(booking.outages[-1].start)}: {booking.outages[-1].cause}."
    for device in booking.devices:
        for claim in state[Calendar].timelines[device].between(booking.taken_at, booking.end):
            if isinstance(claim, DeviceBlock) and claim.end < NEVER:
                what = "is not on offer" if isinstance(claim, OwnerBlock) else "has maintenance"
                return f"Its device {what} from {format_time(claim.start)} to {format_time(claim.end)}."
            if isinstance(claim, DeviceBlock) and not booking.is_active:  # A drain cuts no active booking.
                return "Its device is out of service until further notice, and no equal one is free."
    if not actual.devices:
        return None
    if actual.out_of_service(device for device in booking.devices if device in state[DEVICES]):
        return "Its device is out of service, and no equal one is free."
    if booking.bare and actual.occupied.intersection(booking.devices) and booking.is_prepared:
        return OCCUPIED
    return None if model or booking.bare else f"Model {booking.model} is no longer served here."
