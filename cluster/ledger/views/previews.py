"""What making, extending or cancelling a booking would do and cost, each with the code that confirms it."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from pydantic import Field

from cluster.booking.pricing import full_price
from cluster.ledger.decisions.confirmations import Preview, code_for
from cluster.ledger.state import LedgerState
from cluster.ledger.views.bookings import ALLOWANCE, Window, gpu_type_of
from cluster.protocol.booking import Booking


class QuoteView(Preview, Window):
    price_nanos: int = Field(description="Of all the occurrences")
    opening_nanos: int = Field(description="Of each one's price, what is charged whole once a seat has been served")
    gpu_type: str | None
    input_tokens_per_s: float | None = Field(description=ALLOWANCE)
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


def quote_view(books: LedgerState, made: Sequence[Booking]) -> QuoteView:
    first, terms = made[0], books.current_capacity
    goods = first.tenant, first.model, first.seat, gpu_type_of(books, first)
    windows = [(None if booking.floats else booking.start.timestamp(), booking.duration) for booking in made]
    price = sum(map(full_price, made))
    return QuoteView(
        start=first.start,
        end=first.end,
        price_nanos=price,
        opening_nanos=first.opening_nanos,
        gpu_type=gpu_type_of(books, first),
        input_tokens_per_s=first.seat and first.seat.input_tokens_per_s,
        occurrences=[Window(start=booking.start, end=booking.end) for booking in made],
        cancel_notice_s=terms.cancel_notice.total_seconds() if terms.cancel_notice else 0,
        cancel_fee_percent=terms.cancel_fee_percent,
        capacity_version=books.capacity_version,
        confirmation=code_for("book", goods, windows, price, terms.cancel_notice, terms.cancel_fee_percent),
    )


def extension_view(before: Booking, after: Booking) -> ExtensionView:
    return ExtensionView(
        end=after.end,
        added_nanos=full_price(after) - full_price(before),
        price_nanos=full_price(after),
        confirmation=code_for("extend", after.id, before.duration, after.duration),  # its hourly price is fixed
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
