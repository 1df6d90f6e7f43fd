"""A rental is recorded before its machine is asked for, and ends once that is seen to be gone."""

import sqlite3
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Literal

from cluster.booking.calendar import Calendar
from cluster.booking.pricing import time_charge
from cluster.booking.usage import prorate
from cluster.common.units import Instant, format_nanos, format_time
from cluster.config.rent import LONGEST_SPEND_WINDOW
from cluster.control.bookings.records import ActiveBookingMoved, BookingMade, BookingMoved
from cluster.control.common import sums
from cluster.control.devices import DeviceSeen, devices_of
from cluster.ledger.records import Event
from cluster.ledger.schema import Feature, Summary
from cluster.ledger.state import ChangedRows, LedgerState, Stamped, TableSpec
from cluster.protocol.actual_state import ActualState
from cluster.protocol.booking import NEVER, DeviceBlock, DeviceSet
from cluster.protocol.records import Stored, UsageShipped

_MINUTE = timedelta(minutes=1)


class RentingBegun(Stored):
    """The salt is part of every rented machine's name, which tells them from those of other deployments."""

    type: Literal["renting_begun"] = "renting_begun"
    salt: str


class RentalBegun(Stored):
    type: Literal["rental_begun"] = "rental_begun"
    host: str
    flavor: str
    gpus: int
    hour_nanos: int
    why: str
    join_by: Instant
    serves_until: Instant
    """It is drained from this time on, so that nothing runs there at its timeout."""
    timeout_at: Instant
    flavor_key: str
    need_key: str
    """Each of these two keys includes the settings that could make it fail, and so changes when they are mended."""


class RentalLaunched(Stored):
    type: Literal["rental_launched"] = "rental_launched"
    host: str


class RentalEnding(Stored):
    type: Literal["rental_ending"] = "rental_ending"
    host: str
    reason: str
    blamed: str | None = None
    """Nothing is rented for a while with this key, which is that of its flavor or of its need."""


class RentalEnded(Stored):
    type: Literal["rental_ended"] = "rental_ended"
    host: str
    paid_from: Instant
    paid_until: Instant
    nanos: int


class OrphanFound(Stored):
    type: Literal["orphan_found"] = "orphan_found"
    host: str


RentalEvent = RentingBegun | RentalBegun | RentalLaunched | RentalEnding | RentalEnded | OrphanFound


@dataclass(frozen=True)
class Rental:
    terms: RentalBegun
    begun_at: datetime
    launched_at: datetime | None = None
    """The machine was first known to exist at this time."""
    joined_at: datetime | None = None
    devices: DeviceSet = ()
    was_used: bool = False
    """It has had a booking, or served a request."""
    ending: Stamped[RentalEnding] | None = None
    ended: RentalEnded | None = None

    @property
    def host(self) -> str:
        return self.terms.host

    def paid(self, until: datetime) -> RentalEnded:
        """Returns the record of its end at that time. Every minute that has begun is paid for."""
        minutes = max(0, -((self.begun_at - until) // _MINUTE))
        nanos = time_charge(self.terms.hour_nanos, minutes * _MINUTE)
        return RentalEnded(host=self.host, paid_from=self.begun_at, paid_until=until, nanos=nanos)

    def so_far(self, now: datetime) -> RentalEnded:
        return self.ended or self.paid(min(now, self.terms.timeout_at))


SALT = TableSpec("rent_salt", str, str, in_snapshot=False)
"""Its one row is under the empty name."""
RENTALS = TableSpec("rentals", str, Rental)
ENDED_RENTALS = TableSpec("ended_rentals", str, Stamped[Rental], keep_for=LONGEST_SPEND_WINDOW, in_snapshot=False)
TIMEOUTS = TableSpec("rental_timeouts", str, DeviceBlock, index=Calendar, in_snapshot=False)
"""The time after a rental's end is blocked, so no booking is sold, extended or moved into it."""


def all_rentals(state: LedgerState) -> list[Rental]:
    """Returns the live rentals and those that have ended lately, with the newest first."""
    rentals = (*state[RENTALS].values(), *(stamp.value for stamp in state[ENDED_RENTALS].values()))
    return sorted(rentals, key=lambda rental: (rental.begun_at, rental.host), reverse=True)


def without_timeout(state: LedgerState, actual: ActualState) -> set[str]:
    """Returns the rented devices that have just appeared. They must not be sold before their block is recorded."""
    live = state[RENTALS]
    devices = (status.device for status in actual.devices) if live else ()
    return {device.id for device in devices if device.node in live and device.id not in live[device.node].devices}


def rent_by_day(ended: RentalEnded) -> sums.SumRows:
    days = prorate(ended.nanos, ended.paid_from, ended.paid_until, "day") if ended.nanos else ()
    return {(sums.RENT, (str(day), ended.host)): Counter(rent_nanos=nanos) for day, nanos in days}


def _apply(state: LedgerState, event: Event, at: datetime, author: str) -> None:
    live = state[RENTALS]
    match event:
        case RentingBegun():
            state[SALT].put("", event.salt)
        case RentalBegun():
            live.put(event.host, Rental(event, at))
        case RentalLaunched() if rental := live.get(event.host):
            live.put(event.host, replace(rental, launched_at=at))
        case DeviceSeen() if rental := live.get(event.node):
            devices, times = devices_of(state, event.node), (rental.launched_at or at, rental.joined_at or at)
            live.put(event.node, Rental(rental.terms, rental.begun_at, *times, devices, rental.was_used, rental.ending))
            block = DeviceBlock(f"end of {event.node}", devices, rental.terms.serves_until, NEVER, "Its rental ends")
            state[TIMEOUTS].put(event.node, block)
        case BookingMade() | BookingMoved() | ActiveBookingMoved() if live:
            _note_use(state, set(event.devices))
        case UsageShipped() if live:
            _note_use(state, {device for run in event.runs for device in run.device_ids})
        case RentalEnding() if rental := live.get(event.host):
            live.put(event.host, replace(rental, ending=Stamped(at, author, event)))
        case RentalEnded() if rental := live.get(event.host):
            state[ENDED_RENTALS].put(event.host, Stamped(at, author, replace(rental, ended=event)))
            live.put(event.host, None)
            state[TIMEOUTS].put(event.host, None)


def _note_use(state: LedgerState, devices: set[str]) -> None:
    for rental in [rental for rental in state[RENTALS].values() if not rental.was_used]:
        if devices.intersection(rental.devices):
            state[RENTALS].put(rental.host, replace(rental, was_used=True))


def _project(db: sqlite3.Connection, events: Sequence[Event], changed: ChangedRows) -> None:
    for event in events:
        if isinstance(event, RentalEnded):
            sums.add(db, rent_by_day(event))


def _summarize(event: RentalBegun | RentalEnding | RentalEnded | OrphanFound, *_: object) -> Summary:
    match event:
        case RentalBegun():
            terms = f"at {format_nanos(event.hour_nanos)} an hour until {format_time(event.timeout_at)} at most"
            return event.host, f"Rented {event.host} ({event.flavor}) {terms}, because {event.why}"
        case RentalEnding():
            return event.host, f"Began to end {event.host}, because {event.reason}"
        case RentalEnded():
            return event.host, f"Ended the rental of {event.host}, which cost {format_nanos(event.nanos)}"
        case OrphanFound():
            return event.host, f"Found {event.host} running with no rental, and began to stop it"


FEATURE = Feature(
    RentalEvent,
    _apply,
    [SALT, RENTALS, ENDED_RENTALS, TIMEOUTS],
    _summarize,
    routine=RentingBegun | RentalLaunched,
    also_applies=DeviceSeen | BookingMade | BookingMoved | ActiveBookingMoved | UsageShipped,
    project=_project,
)
