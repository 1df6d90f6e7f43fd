"""Each event in a booking's life changes the booking, and may move its tenant's money."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import takewhile
from typing import Literal

from cluster.booking.calendar import Calendar
from cluster.booking.pricing import full_price, with_misses
from cluster.booking.usage import usage_change
from cluster.common.units import Instant
from cluster.config.schema import LONGEST_GRACE
from cluster.control.common.accounts import transfer
from cluster.control.common.indexes import grouped
from cluster.control.host_accounts import Payment, count_elsewhere, count_payments, settlement
from cluster.control.keys.records import count_spending
from cluster.ledger.state import LedgerState, Stamped, TableSpec
from cluster.protocol.booking import (
    BareTerms,
    Booking,
    BookingKind,
    Downtime,
    FinalState,
    PendingState,
    Seat,
    StartCheck,
    Waited,
)
from cluster.protocol.callers import spend_quotas
from cluster.protocol.records import Stored, UsageRecord, UsageShipped


class BookingMade(Stored):
    type: Literal["booking_made"] = "booking_made"
    booking: str
    tenant: str
    kind: BookingKind
    model: str
    devices: tuple[str, ...]
    hour_nanos: int
    opening_nanos: int = 0
    start: Instant
    end: Instant
    floats: bool = True
    lead_s: float = 0
    starts_engine: bool = False
    wakes_engine: bool = False
    seat: Seat | None = None
    bare: BareTerms | None = None
    context: int | None = None
    slots: int | None = None
    keys: tuple[str, ...] = ()
    lend: bool = False
    series: str | None = None
    member: str | None = None
    waited: Waited | None = None
    capacity_version: int | None = None


class BookingMoved(Stored):
    """A booking that has not begun moves to equal devices."""

    type: Literal["booking_moved"] = "booking_moved"
    booking: str
    devices: tuple[str, ...]


class ActiveBookingMoved(Stored):
    """An active booking moves to equal devices. Its time until now stays with the devices that it leaves."""

    type: Literal["active_booking_moved"] = "active_booking_moved"
    booking: str
    devices: tuple[str, ...]


class BookingExtended(Stored):
    type: Literal["booking_extended"] = "booking_extended"
    booking: str
    end: Instant
    capacity_version: int | None


class BookingAdvanced(Stored):
    """A booking whose changeover has begun enters another of the states before `active`."""

    type: Literal["booking_advanced"] = "booking_advanced"
    booking: str
    state: PendingState


class BookingChecked(Stored):
    """A booking's replica has had the model check that lets the booking start."""

    type: Literal["booking_checked"] = "booking_checked"
    booking: str
    result: Literal["passed", "inconclusive"]


class BookingStarted(Stored):
    type: Literal["booking_started"] = "booking_started"
    booking: str
    start: Instant
    end: Instant


class BookingInterrupted(Stored):
    """An active booking has not been served since this time, and is not charged until it resumes."""

    type: Literal["booking_interrupted"] = "booking_interrupted"
    booking: str
    since: Instant
    cause: str


class BookingResumed(Stored):
    type: Literal["booking_resumed"] = "booking_resumed"
    booking: str
    at: Instant | None = None
    """The time is given only if the booking did not resume when the event was recorded."""


class ReleaseAnnounced(Stored):
    """A bare booking's devices are idle, and it ends at this time unless they are used. None withdraws the warning."""

    type: Literal["release_announced"] = "release_announced"
    booking: str
    at: Instant | None


class BookingEnded(Stored):
    type: Literal["booking_ended"] = "booking_ended"
    booking: str
    state: FinalState
    end: Instant
    nanos: int
    """The tenant is charged this much in all. The rest of what was held goes back to the tenant."""
    reason: str | None = None


class MissesCredited(Stored):
    """Misses that arrive after the state has dropped their booking are credited, before their usage is recorded."""

    type: Literal["misses_credited"] = "misses_credited"
    booking: str
    tenant: str
    key: str
    """The booking was made with this key."""
    credit_nanos: dict[str, int]
    """The credit is split by the months whose spending it lowers."""
    missed_ms: int
    settled_nanos: int
    """Like `missed_ms`, this is the booking's new total, and not a difference."""
    left_missed_ms: tuple[int, ...] = ()
    """These are the new totals of the assignments that the booking has left."""
    payments: tuple[Payment, ...] = ()
    """The devices bear the credit in these parts. Records from before there were hosts have none."""


_BookingChange = (
    BookingMoved
    | ActiveBookingMoved
    | BookingExtended
    | BookingAdvanced
    | BookingChecked
    | BookingStarted
    | BookingInterrupted
    | BookingResumed
    | ReleaseAnnounced
)
BookingEvent = BookingMade | _BookingChange | BookingEnded | MissesCredited

LIVE_BOOKINGS = TableSpec("live", str, Booking, index=Calendar, in_snapshot=False)
"""These bookings have not ended. A snapshot shows only those that are due, which the calendar tells it."""
ENDED_BOOKINGS = TableSpec("ended", str, Stamped[Booking], keep_for=LONGEST_GRACE)
"""A booking stays here for as long as its requests may still be running. After that only the projection has it."""
LATE_MISSES = TableSpec("late_misses", str, MissesCredited)
"""Only the last late credit of each booking is kept."""


def recent_booking(state: LedgerState, booking_id: str) -> Booking | None:
    """Returns a booking that is live or has ended lately."""
    ended = state[ENDED_BOOKINGS].get(booking_id)
    return ended.value if ended else state[LIVE_BOOKINGS].get(booking_id)


def ended_since(state: LedgerState, at: datetime) -> list[Booking]:
    return [stamp.value for stamp in takewhile(lambda stamp: stamp.at >= at, reversed(state[ENDED_BOOKINGS].values()))]


def missed_runs(runs: Iterable[UsageRecord]) -> Mapping[str, list[UsageRecord]]:
    """Returns, for each booking, those of these requests that missed its terms."""
    return grouped((run.booking or "", run) for run in runs if run.missed_ms)


def booking_of(made: BookingMade, at: datetime, author: str) -> Booking:
    return Booking(
        **{name: value for name, value in made if name not in ("type", "booking", "kind", "lead_s")},
        id=made.booking,
        made_at=at,
        made_by=made.waited.key if made.waited else author,
        booked_start=made.start,
        duration=made.end - made.start,
        lead=timedelta(seconds=made.lead_s),
    )


def apply_booking_event(state: LedgerState, event: BookingEvent | UsageShipped, at: datetime, author: str) -> None:
    ended = state[ENDED_BOOKINGS]
    match event:
        case BookingMade():
            _put(state, None, booking_of(event, at, author))
        case BookingEnded():
            old = state[LIVE_BOOKINGS][event.booking]
            new = replace(
                old, state=event.state, end=event.end, settled_nanos=event.nanos, settled_at=at, reason=event.reason
            )
            _put(state, old, new)
            ended.put(new.id, Stamped(at, author, new))
        case UsageShipped():
            for name, runs in missed_runs(event.runs).items():
                if booking := recent_booking(state, name):
                    _put(state, booking, new := with_misses(booking, runs, at))
                    if name in ended:
                        ended.put(name, replace(ended[name], value=new))
        case MissesCredited():
            ended.put(event.booking, None)  # If it were still there, the usage that follows would credit it again.
            state[LATE_MISSES].put(event.booking, event)
            count_payments(state, event.payments)
            count_elsewhere(state, 0 if event.payments else -sum(event.credit_nanos.values()))
            for month, nanos in event.credit_nanos.items():
                transfer(state, event.tenant, "bookings", "available", nanos)
                count_spending(state, dict.fromkeys(spend_quotas(event.tenant, event.key, month), -nanos))
        case BookingInterrupted() | BookingResumed():  # An outage moves no money until the booking ends.
            state[LIVE_BOOKINGS].put(event.booking, _changed(state[LIVE_BOOKINGS][event.booking], event, at))
        case _:
            _put(state, old := state[LIVE_BOOKINGS][event.booking], _changed(old, event, at))


def _put(state: LedgerState, old: Booking | None, new: Booking) -> None:
    """Stores a changed booking and moves its money. The price is held while it is live, and settled at its end."""
    held = full_price(old) if old else 0
    if new.settled_nanos is None:
        transfer(state, new.tenant, "available", "held", full_price(new) - held)
    elif old and old.settled_nanos is not None:
        transfer(state, new.tenant, "bookings", "available", old.settled_nanos - new.settled_nanos)
    else:
        transfer(state, new.tenant, "held", "bookings", new.settled_nanos)
        transfer(state, new.tenant, "held", "available", held - new.settled_nanos)
    count_spending(state, usage_change(old, new))
    count_payments(state, settlement(state, old, new))
    state[LIVE_BOOKINGS].put(new.id, new if new.is_live else None)


def _changed(booking: Booking, event: _BookingChange, at: datetime) -> Booking:
    match event:
        case BookingMoved():
            return replace(booking, devices=event.devices)
        case ActiveBookingMoved():
            return booking.moved(event.devices, at)
        case BookingExtended():
            return booking.extended(event.end - booking.end)
        case BookingAdvanced():
            return replace(booking, state=event.state, is_prepared=True)
        case BookingChecked():
            return replace(booking, check=StartCheck(at, event.result))
        case BookingStarted():
            lost = booking.duration - (event.end - event.start)
            return replace(booking, state="active", start=event.start, end=event.end, lost_at_start=lost)
        case BookingInterrupted():
            return replace(booking, outages=(*booking.outages, Downtime(event.since, None, event.cause)))
        case ReleaseAnnounced():
            return replace(booking, release_at=event.at)
        case BookingResumed():
            return replace(booking, outages=(*booking.outages[:-1], replace(booking.outages[-1], end=event.at or at)))
