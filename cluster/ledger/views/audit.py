"""The audit trail. Each summary names the fields that it shows, so no hash or engine's environment can slip in."""

from collections.abc import Callable
from datetime import datetime

from pydantic import BaseModel, Field

from cluster.booking.booking import Booking
from cluster.ledger import records
from cluster.ledger.books import Books
from cluster.ledger.callers import OPERATOR
from cluster.ledger.trail import Entry
from cluster.units import format_duration, format_nanos, format_time

_LONGEST_SUMMARY = 400
_NO_KEY = {"ledger": "Slotbook", OPERATOR.key: "operator: on the server"}

Said = tuple[str, str]
"""A subject and a summary."""


class AuditView(BaseModel):
    id: int = Field(description="Rises with each entry")
    at: datetime
    by: str = Field(description="The id of a key, `operator` for a command on the server, or `ledger` if nobody asked")
    by_name: str = Field(description="That key's tenant or role, and its name")
    action: str = Field(description="The kind of event, such as `booking_made`")
    subject: str = Field(description="The id or name of what it was done to")
    summary: str = Field(description="One line for people, whose wording may change")


def audit_view(books: Books, find_booking: Callable[[str], Booking | None], entry: Entry) -> AuditView:
    (event,), by = entry.change.events, entry.change.actor
    subject, summary = (
        _of_tenant(event) or _of_key(books, event) or _of_booking(find_booking, event) or _of_fleet(event)
    )
    return AuditView(
        id=entry.id,
        at=entry.change.at,
        by=by,
        by_name=_NO_KEY.get(by) or _holder(books, by),
        action=event.type,
        subject=subject,
        summary=_one_line(summary),
    )


def _of_tenant(event: records.Event) -> Said | None:
    match event:
        case records.TenantCreated():
            return event.tenant, f"Created the {'prepaid' if event.prepaid else 'metered'} tenant {event.tenant}"
        case records.CreditAdded():
            return event.tenant, f"Added {format_nanos(event.nanos)} to the credit of {event.tenant}"
        case records.BudgetSet():
            budget = "none" if event.monthly_nanos is None else format_nanos(event.monthly_nanos)
            return event.tenant, f"Set the monthly budget of {event.tenant} to {budget}"
        case records.WeightSet():
            return event.tenant, f"Set the weight of {event.tenant} to {event.weight:g}"
        case records.FeedSet():
            deed = "Made a new address for" if event.sha256 else "Revoked"
            return event.tenant, f"{deed} the calendar feed of {event.tenant}"
    return None


def _of_key(books: Books, event: records.Event) -> Said | None:
    match event:
        case records.KeyCreated():
            person = f" for the subject {event.subject} of {event.issuer}" if event.subject else ""
            return event.key, f"Created {_key(books, event.key)}{person}"
        case records.KeyLimited():
            return event.key, f"Set the limits of {_key(books, event.key)} to {_limits(event)}"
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
            return booking.id, f"Moved {it} to {', '.join(event.devices)}"
        case records.BookingExtended():
            return booking.id, f"Extended {it} until {format_time(event.end)}"
        case records.BookingStarted():
            return booking.id, f"Started {it}"
        case records.BookingInterrupted():
            return booking.id, f"Could not serve {it}: {event.cause}"
        case records.BookingResumed():
            return booking.id, f"Resumed {it}"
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
        case records.EngineLoaded():
            return event.replica, f"Loaded the engine {event.replica}"
        case records.LedgerOpened():
            return "ledger", "Opened the ledger"
    raise NotImplementedError(event.type)


def _model_change(event: records.ModelChanged) -> str:
    if event.removed:
        return f"Removed the model {event.model}"
    deed = {True: "Asked to load", False: "Unloaded", None: "Added or replaced"}[event.loaded]
    return f"{deed} the model {event.model}"


def _limits(event: records.KeyLimited) -> str:
    limits = [
        event.expires_at and f"until {format_time(event.expires_at)}",
        event.monthly_nanos is not None and f"{format_nanos(event.monthly_nanos)} a month",
        event.requests_per_minute and f"{event.requests_per_minute} requests a minute",
        event.tokens_per_minute and f"{event.tokens_per_minute} tokens a minute",
        event.concurrency and f"{event.concurrency} at once",
        event.models and f"only {', '.join(event.models)}",
    ]
    return "; ".join(limit for limit in limits if isinstance(limit, str)) or "none"


def _key(books: Books, key_id: str) -> str:
    return f"{key_id} ({_holder(books, key_id)})" if key_id in books.keys else key_id


def _holder(books: Books, key_id: str) -> str:
    """The tenant or role comes first, since a tenant may give its keys any name."""
    if not (key := books.keys.get(key_id)):
        return key_id
    return _one_line(": ".join(filter(None, (key.tenant or key.role, key.name))))


def _one_line(text: str) -> str:
    line = "".join(letter if letter.isprintable() else " " for letter in text[: _LONGEST_SUMMARY + 1])
    return line if len(line) <= _LONGEST_SUMMARY else f"{line[: _LONGEST_SUMMARY - 1]}…"
