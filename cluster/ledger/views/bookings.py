"""Bookings, availability and the capacity profile."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from cluster.booking.pricing import cancellation_fee, charged, full_price
from cluster.common.units import format_time
from cluster.config.booking import CapacityConfig
from cluster.config.models import ModelConfig, Task
from cluster.ledger.state import LedgerState
from cluster.ledger.views import delays
from cluster.protocol.booking import NEVER, Booking, BookingKind, BookingState, DeviceBlock, Overflow
from cluster.protocol.reconcile import ActualState

ALLOWANCE = "A seat's allowance of input, for all its streams together. Up to a full context for each is saved up"


class BookingView(BaseModel):
    id: str
    tenant: str
    kind: BookingKind
    model: str
    task: Task | None = Field(description="Its model's, while that is served")
    devices: list[str] = Field(description="They may change to equal ones")
    gpu_type: str | None
    tokens_per_s: float | None
    streams: int | None
    overflow: Overflow | None
    input_tokens_per_s: float | None = Field(description=ALLOWANCE)
    keys: list[str] = Field(description="The only keys that use it, if any are named")
    owner_keys: list[str] = Field(description="The key that made it, and that key's maker")
    lend: bool = Field(description="Its tenant lets spot work use its whole devices while it is idle")
    series: str | None = Field(description="The id of the first booking of its series")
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
    reason: str | None = Field(description="Why it failed")


class MadeView(BookingView):
    occurrences: list[BookingView] | None = Field(description="Every booking of the series, this one first")


class Window(BaseModel):
    start: datetime
    end: datetime


class Free(Window):
    gpus: int = Field(description="Devices that are free for the whole window")
    seat_tokens_per_s: float = Field(description="The fastest seat of one stream; 0 until the model is profiled")


class AvailabilityView(Free):
    model: str | None
    periods: list[Free] = Field(description="The window in `steps` equal parts")


class OfferView(BaseModel):
    model: str
    gpu: list[str] = Field(description="The types of device that it can have whole")
    seat: list[str] = Field(description="The types of device on which it has seats, and `provider` for a provider's")


class CapacityView(CapacityConfig):
    version: int
    set_at: datetime
    set_by: str = Field(description="The id of a key, or `ledger` for the configuration file")


def booking_view(
    books: LedgerState,
    booking: Booking,
    scene: delays.Scene,
    model: ModelConfig | None,
    now: datetime,
    *,
    announced: bool,
) -> BookingView:
    """It reads as active only once the gateways know that it is."""
    seat, seen, observed = booking.seat, books.devices.get(booking.devices[0]), scene.observed
    is_loading = booking.state == "loading"
    progress = observed.cached(seen.value.node, model).progress if is_loading and model and seen else None
    risk = _risk(books, booking, observed, model) if booking.is_live else None
    has_fee = booking.is_live and not risk
    return BookingView(
        **vars(booking) | {"state": "verifying" if booking.is_active and not announced else booking.state},
        kind=booking.kind,
        owner_keys=list(books.owner_keys(booking.made_by)),
        task=model.task if model else None,
        booked_end=booking.booked_end,
        changeover_start=max(booking.booked_start - booking.lead, booking.made_at),
        gpu_type=gpu_type_of(books, booking),
        tokens_per_s=seat and seat.tokens_per_s,
        streams=seat and seat.streams,
        overflow=seat and seat.overflow,
        input_tokens_per_s=seat and seat.input_tokens_per_s,
        price_nanos=full_price(booking),
        charged_nanos=charged(booking, now),
        cancel_fee_nanos=cancellation_fee(booking, books.capacity(booking.capacity_version), now) if has_fee else 0,
        model_check=booking.check and booking.check.result,
        download_percent=progress and 100 * progress.done_bytes // max(progress.total_bytes, 1),
        waiting_for=delays.of_booking(books, booking, scene, model, now),
        at_risk=risk,
    )


def capacity_view(books: LedgerState, version: int) -> CapacityView:
    stamp = books.capacities[version]
    return CapacityView(**dict(books.capacity(version)), version=version, set_at=stamp.at, set_by=stamp.actor)


def gpu_type_of(books: LedgerState, booking: Booking) -> str | None:
    seen = books.devices.get(booking.devices[0])
    return seen.value.device_type if seen else None


def _risk(books: LedgerState, booking: Booking, observed: ActualState, model: ModelConfig | None) -> str | None:
    if booking.is_down:
        return f"It has been down since {format_time(booking.outages[-1].start)}: {booking.outages[-1].cause}."
    for device in booking.devices:
        for claim in books.calendar.timelines[device].between(booking.taken_at, booking.end):
            if isinstance(claim, DeviceBlock) and claim.end < NEVER:
                return f"Its device has maintenance from {format_time(claim.start)} to {format_time(claim.end)}."
            if isinstance(claim, DeviceBlock) and not booking.is_active:  # a drain cuts no active booking
                return "Its device is out of service until further notice, and no equal one is free."
    if not observed.devices:
        return None
    if observed.out_of_service(device for device in booking.devices if device in books.devices):
        return "Its device is out of service, and no equal one is free."
    return None if model else f"Model {booking.model} is no longer served here."
