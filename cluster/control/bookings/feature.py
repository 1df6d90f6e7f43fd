"""`FEATURE` declares the bookings' events and tables to the ledger, with what the audit log says of each event."""

import sqlite3

from cluster.common.units import format_duration, format_nanos, format_time
from cluster.control.bookings import history, records
from cluster.ledger.schema import AuditedValues, Feature, Summary
from cluster.ledger.state import LedgerState
from cluster.protocol.records import UsageShipped


def _summarize(event: records.BookingEvent, state: LedgerState, db: sqlite3.Connection) -> Summary:
    booking = history.look_up_booking(state, db, event.booking)
    assert booking, "The projection keeps every booking."
    return booking.id, _describe(event, f"the booking of {booking.model or 'bare GPUs'} for {booking.tenant}")


def _describe(event: records.BookingEvent, it: str) -> str:
    match event:
        case records.BookingMade():
            seat = f"a seat of {event.seat.tokens_per_s:g} tokens/s on " if event.seat else ""
            window = f"{format_duration(event.end - event.start)} from {format_time(event.start)}"
            return (
                f"Booked {seat}{event.model or 'bare GPUs'} for {event.tenant}: {window}, on {', '.join(event.devices)}"
            )
        case records.BookingMoved() | records.ActiveBookingMoved():
            return f"Moved {it}"
        case records.BookingExtended():
            return f"Extended {it}"
        case records.BookingStarted():
            return f"Started {it}"
        case records.BookingInterrupted():
            return f"Could not serve {it}: {event.cause}"
        case records.BookingResumed():
            return f"Resumed {it}"
        case records.ReleaseAnnounced(at=None):
            return f"Withdrew the warning of releasing {it}"
        case records.ReleaseAnnounced():
            return f"Warned of releasing {it}, whose devices are idle"
        case records.MissesCredited():
            nanos = sum(event.credit_nanos.values())
            return f"Credited {format_nanos(nanos)} to {it}, for misses that were reported late"
        case records.BookingEnded():
            action = {"completed": "Completed", "cancelled": "Cancelled", "failed": "Gave up"}[event.state]
            reason = f". {event.reason}" if event.reason else ""
            return f"{action} {it}, at a charge of {format_nanos(event.nanos)}{reason}"
        case records.BookingAdvanced() | records.BookingChecked():
            raise AssertionError("The audit log leaves out routine events.")


def _audited_values(event: records.BookingEvent) -> AuditedValues | None:
    moves = records.BookingMoved | records.ActiveBookingMoved
    if not isinstance(event, records.BookingMade | records.BookingExtended | records.BookingStarted | moves):
        return None
    values = event.model_dump(mode="json", include={"start", "end", "devices"})
    return AuditedValues(event.booking, values, initial=values if isinstance(event, records.BookingMade) else {})


FEATURE = Feature(
    records.BookingEvent,
    records.apply_booking_event,
    [records.LIVE_BOOKINGS, records.ENDED_BOOKINGS, records.LATE_MISSES],
    _summarize,
    routine=records.BookingAdvanced | records.BookingChecked,
    audited_values=_audited_values,
    also_applies=UsageShipped,
    sql=history.SQL,
    project=history.project,
)
