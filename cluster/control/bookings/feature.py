"""This module declares the bookings feature to the ledger, with what the audit log says of each of its events."""

import sqlite3

from cluster.common.units import format_duration, format_nanos, format_time
from cluster.control.bookings import history
from cluster.control.bookings.history import look_up_booking
from cluster.control.bookings.records import (
    ENDED_BOOKINGS,
    LATE_MISSES,
    LIVE_BOOKINGS,
    ActiveBookingMoved,
    BookingAdvanced,
    BookingChecked,
    BookingEnded,
    BookingEvent,
    BookingExtended,
    BookingInterrupted,
    BookingMade,
    BookingMoved,
    BookingResumed,
    BookingStarted,
    MissesCredited,
    apply_booking_event,
)
from cluster.ledger.schema import AuditedValues, Feature, Summary
from cluster.ledger.state import LedgerState
from cluster.protocol.records import UsageShipped


def _summarize(event: BookingEvent, state: LedgerState, db: sqlite3.Connection) -> Summary:
    booking = look_up_booking(state, db, event.booking)
    assert booking, "The projection keeps every booking."
    return booking.id, _describe(event, f"the booking of {booking.model} for {booking.tenant}")


def _describe(event: BookingEvent, it: str) -> str:
    match event:
        case BookingMade():
            seat = f"a seat of {event.seat.tokens_per_s:g} tokens/s on " if event.seat else ""
            window = f"{format_duration(event.end - event.start)} from {format_time(event.start)}"
            return f"Booked {seat}{event.model} for {event.tenant}: {window}, on {', '.join(event.devices)}"
        case BookingMoved() | ActiveBookingMoved():
            return f"Moved {it}"
        case BookingExtended():
            return f"Extended {it}"
        case BookingStarted():
            return f"Started {it}"
        case BookingInterrupted():
            return f"Could not serve {it}: {event.cause}"
        case BookingResumed():
            return f"Resumed {it}"
        case MissesCredited():
            return (
                f"Credited {format_nanos(sum(event.credit_nanos.values()))} to {it}, for misses that were reported late"
            )
        case BookingEnded():
            action = {"completed": "Completed", "cancelled": "Cancelled", "failed": "Gave up"}[event.state]
            reason = f". {event.reason}" if event.reason else ""
            return f"{action} {it}, at a charge of {format_nanos(event.nanos)}{reason}"
        case BookingAdvanced() | BookingChecked():
            raise AssertionError("The audit log leaves out routine events.")


def _audited_values(event: BookingEvent) -> AuditedValues | None:
    if not isinstance(event, BookingMade | BookingMoved | ActiveBookingMoved | BookingExtended | BookingStarted):
        return None
    values = event.model_dump(mode="json", include={"start", "end", "devices"})
    return AuditedValues(event.booking, values, initial=values if isinstance(event, BookingMade) else {})


FEATURE = Feature(
    BookingEvent,
    apply_booking_event,
    [LIVE_BOOKINGS, ENDED_BOOKINGS, LATE_MISSES],
    _summarize,
    routine=BookingAdvanced | BookingChecked,
    audited_values=_audited_values,
    also_applies=UsageShipped,
    sql=history.SQL,
    project=history.project,
)
