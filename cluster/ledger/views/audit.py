"""The audit trail. Each summary names the fields that it shows, so no hash or engine's environment can slip in."""

from collections.abc import Callable
from datetime import datetime, timedelta

from pydantic import BaseModel, Field, JsonValue

from cluster.common.units import format_duration, format_nanos, format_time
from cluster.ledger import records
from cluster.ledger.state import LedgerState
from cluster.ledger.trail import Entry
from cluster.ledger.trail_values import HIDDEN
from cluster.protocol.booking import Booking
from cluster.protocol.callers import OPERATOR
from cluster.protocol.records import EngineLoaded

_LONGEST_SUMMARY = 400
_NO_KEY = {"ledger": "Slotbook", OPERATOR.key: "operator: on the server"}
_IN_SECONDS = ("furthest_start", "longest_booking", "shortest_booking", "cancel_notice", "idle_timeout")

Said = tuple[str, str]
"""A subject and a summary."""


class FieldChangeView(BaseModel):
    field: str
    old: JsonValue
    new: JsonValue


class AuditView(BaseModel):
    id: int = Field(description="Rises with each entry")
    at: datetime
    by: str = Field(description="The id of a key, `operator` for a command on the server, or `ledger` if nobody asked")
    by_name: str = Field(description="That key's tenant or role, and its name")
    action: str = Field(description="The kind of event, such as `booking_made`")
    subject: str = Field(description="The id or name of what it was done to")
    summary: str = Field(description="One line for people, whose wording may change")
    changes: list[FieldChangeView] = Field(description="A value that may hold a secret reads `hidden`")


def audit_view(books: LedgerState, find_booking: Callable[[str], Booking | None], entry: Entry) -> AuditView:
    (event,), by = entry.change.events, entry.change.actor
    subject, summary = (
        _of_tenant(event) or _of_key(books, event) or _of_booking(find_booking, event) or _of_fleet(event)
    )
    changes = [FieldChangeView(**field._asdict()) for field in entry.fields]
    return AuditView(
        id=entry.id,
        at=entry.change.at,
        by=by,
        by_name=_holder(books, by),
        action=event.type,
        subject=subject,
        summary=_one_line(f"{summary}: {'; '.join(map(_in_words, changes))}" if changes else summary),
        changes=changes,
    )


def _of_tenant(event: records.Event) -> Said | None:
    match event:
        case records.TenantCreated():
            return event.tenant, f"Created the {'prepaid' if event.prepaid else 'metered'} tenant {event.tenant}"
        case records.CreditAdded():
            return event.tenant, f"Added {format_nanos(event.nanos)} to the credit of {event.tenant}"
        case records.BudgetSet() | records.WeightSet():
            return event.tenant, f"Changed the tenant {event.tenant}"
        case records.FeedSet():
            deed = "Made a new address for" if event.sha256 else "Revoked"
            return event.tenant, f"{deed} the calendar feed of {event.tenant}"
    return None


def _of_key(books: LedgerState, event: records.Event) -> Said | None:
    match event:
        case records.KeyCreated():
            person = f" for the subject {event.subject} of {event.issuer}" if event.subject else ""
            return event.key, f"Created {_key(books, event.key)}{person}"
        case records.KeyLimited():
            return event.key, f"Changed the limits of {_key(books, event.key)}"
        case records.KeyRevoked():
            return event.key, f"Revoked {_key(books, event.key)}"
        case records.OperatorKeySet():
            return event.key, "Took the operator's key that it was started with, in place of any earlier one"
        case records.SignedIn():
            by_provider = event.key in books.keys and books.keys[event.key].subject
            return event.key, f"Signed in {'by OpenID Connect' if by_provider else 'with a key'}"
        case records.SignedOut():
            return event.key, f"Ended a sign-in of {_key(books, event.key)}"
    return None


def _of_booking(find: Callable[[str], Booking | None], event: records.Event) -> Said | None:
    if not (booking := find(getattr(event, "booking", ""))):
        return None
    it = f"the booking of {booking.model} for {booking.tenant}"
    match event:
        case records.BookingMade():
            seat = f"a seat of {event.seat.tokens_per_s:g} tokens/s on " if event.seat else ""
            window = f"{format_duration(event.end - event.start)} from {format_time(event.start)}"
            return booking.id, f"Booked {seat}{event.model} for {event.tenant}: {window}, on {', '.join(event.devices)}"
        case records.BookingMoved() | records.ActiveBookingMoved():
            return booking.id, f"Moved {it}"
        case records.BookingExtended():
            return booking.id, f"Extended {it}"
        case records.BookingStarted():
            return booking.id, f"Started {it}"
        case records.BookingInterrupted():
            return booking.id, f"Could not serve {it}: {event.cause}"
        case records.BookingResumed():
            return booking.id, f"Resumed {it}"
        case records.MissesCredited():
            nanos = sum(event.credit_nanos.values())
            return booking.id, f"Credited {format_nanos(nanos)} to {it}, for misses that were reported late"
        case records.BookingEnded():
            deed = {"completed": "Completed", "cancelled": "Cancelled", "failed": "Gave up"}[event.state]
            reason = f". {event.reason}" if event.reason else ""
            return booking.id, f"{deed} {it}, at a charge of {format_nanos(event.nanos)}{reason}"
    return None


def _of_fleet(event: records.Event) -> Said:
    match event:
        case records.BlockSet():
            window = f"from {format_time(event.start)} to {format_time(event.end)}"
            reason = f" ({event.reason})" if event.reason else ""
            return event.block, f"Set maintenance{reason} {window} on {', '.join(event.devices)}"
        case records.BlockEnded():
            return event.block, f"Ended the maintenance {event.block}"
        case records.DrainBegun():
            return event.node, f"Began to drain {event.node}"
        case records.DrainUndone():
            return event.node, f"Put {event.node} back in service"
        case records.CapacitySet():
            return "capacity", f"Set version {event.version} of the limits on bookings"
        case records.ModelChanged():
            return event.model, _model_change(event)
        case records.EvidenceForgotten():
            return "models", "Forgot a model's fingerprints and profiles"
        case records.DeviceSeen():
            return event.device, f"Found {event.device} ({event.device_type}) on {event.node}"
        case records.QuarantineBegun():
            return event.device, f"Quarantined {event.device}. {event.cause or ''}".strip()
        case records.QuarantineCleared():
            return event.device, f"Cleared the quarantine of {event.device}"
        case records.QuarantineEnded():
            return event.device, f"Saw {event.device} ready again after its quarantine"
        case EngineLoaded():
            return event.replica, f"Loaded the engine {event.replica}"
        case records.LedgerOpened():
            return "ledger", "Opened the ledger"
    raise NotImplementedError(event.type)


def _model_change(event: records.ModelChanged) -> str:
    if event.removed:
        return f"Removed the model {event.model}"
    deed = {True: "Asked to load", False: "Unloaded", None: "Added or replaced"}[event.loaded]
    return f"{deed} the model {event.model}"


def _in_words(change: FieldChangeView) -> str:
    def show(value: JsonValue) -> str:
        match value:
            case None:
                return "none"
            case list():
                return ", ".join(map(str, value))
            case bool():
                return "yes" if value else "no"
            case int() if change.field.endswith("_nanos"):
                return format_nanos(value)
            case int() | float() if change.field in _IN_SECONDS:
                return format_duration(timedelta(seconds=value))
        return str(value)

    name = change.field.removesuffix("_nanos").replace("_", " ")
    return f"{name} changed" if change.new == HIDDEN else f"{name} {show(change.old)} → {show(change.new)}"


def _key(books: LedgerState, key_id: str) -> str:
    return f"{key_id} ({_holder(books, key_id)})" if key_id in books.keys else key_id


def _holder(books: LedgerState, key_id: str) -> str:
    """The tenant or role comes first, since a tenant may give its keys any name."""
    if not (key := books.keys.get(key_id)):
        return _NO_KEY.get(key_id, key_id)
    return _one_line(": ".join(filter(None, (key.tenant or key.role, key.name))))


def _one_line(text: str) -> str:
    line = "".join(letter if letter.isprintable() else " " for letter in text[: _LONGEST_SUMMARY + 1])
    return line if len(line) <= _LONGEST_SUMMARY else f"{line[: _LONGEST_SUMMARY - 1]}…"
