"""Each change that can be asked for: the books in, and events or a refusal out."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

from cluster.booking import calendar, lifecycle, pricing
from cluster.booking.booking import Booking
from cluster.config import ModelConfig, Prices
from cluster.errors import Conflict, Invalid, NotFound, OutOfFunds
from cluster.ledger import records
from cluster.ledger.books import Books, Tenant
from cluster.ledger.callers import Ask, Caller
from cluster.ledger.messages import Finding
from cluster.ledger.records import Event
from cluster.reconcile.state import Observed
from cluster.units import format_nanos

_LARGEST_NANOS = 10**18
"""So that sums stay within a 64-bit integer."""


@dataclass(frozen=True)
class BookingRequest:
    id: str
    tenant: str
    model: ModelConfig
    duration: timedelta


def find_tenant(books: Books, name: str) -> Tenant:
    if name not in books.tenants:
        raise NotFound("tenant_not_found", f"There is no tenant named {name!r}. Create it first.")
    return books.tenants[name]


def find_booking(books: Books, caller: Caller, booking_id: str) -> Booking:
    booking = books.bookings.get(booking_id)
    if booking is None or not caller.may_see(booking.tenant):
        raise NotFound("booking_not_found", f"There is no booking {booking_id!r}.")
    return booking


def earlier_subject(books: Books, ask: Ask) -> str | None:
    """What this same request made the first time, if it is a repeat."""
    if ask.idempotency_sha256 not in books.remembered:
        return None
    _, earlier = books.remembered[ask.idempotency_sha256]
    if earlier.request_sha256 != ask.request_sha256:
        raise Conflict("idempotency_key_reused", "This Idempotency-Key was used for a different request.")
    return earlier.subject


def remember(ask: Ask, subject: str) -> list[Event]:
    if ask.idempotency_sha256 is None:
        return []
    return [
        records.RequestRemembered(
            idempotency_sha256=ask.idempotency_sha256, request_sha256=ask.request_sha256, subject=subject
        )
    ]


def create_tenant(books: Books, name: str, credit_nanos: int | None) -> list[Event]:
    if name in books.tenants:
        raise Conflict("tenant_exists", f"A tenant named {name!r} exists already.", param="name")
    created = records.TenantCreated(tenant=name, prepaid=credit_nanos is not None)
    return [created, records.CreditAdded(tenant=name, nanos=credit_nanos)] if credit_nanos else [created]


def add_credit(books: Books, name: str, nanos: int) -> list[Event]:
    tenant = find_tenant(books, name)
    if not tenant.prepaid:
        raise Conflict("not_prepaid", f"Tenant {name} is metered, so it has no balance to add to.")
    if not 0 < nanos <= _LARGEST_NANOS - tenant.credit_nanos:
        raise Invalid(
            "invalid_amount",
            f"Add more than 0, and in all no more than {format_nanos(_LARGEST_NANOS)}.",
            param="amount",
        )
    return [records.CreditAdded(tenant=name, nanos=nanos)]


def create_key(books: Books, key: records.KeyCreated) -> list[Event]:
    find_tenant(books, key.tenant)
    return [key]


def revoke_key(books: Books, caller: Caller, key_id: str) -> list[Event]:
    key = books.keys.get(key_id)
    if key is None or not caller.may_see(key.tenant):
        raise NotFound("key_not_found", f"There is no key with the id {key_id[:24]!r}.")
    return [] if key.revoked_at else [records.KeyRevoked(key=key_id)]


def book(
    books: Books, request: BookingRequest, prices: Prices, observed: Observed, leased_nanos: int, now: datetime
) -> list[Event]:
    tenant = find_tenant(books, request.tenant)
    devices = calendar.choose_devices(request.model, observed, books.live.values(), now)
    hour_nanos = sum(pricing.hour_price(prices.gpu_hour, device.type) for device in devices)
    price = pricing.time_charge(hour_nanos, request.duration)
    if price > _LARGEST_NANOS:
        raise Invalid("invalid_duration", "That booking would cost more than can be counted.", param="duration")
    if tenant.prepaid and price > (free := books.uncommitted(tenant.name) - leased_nanos):
        raise OutOfFunds(
            "insufficient_quota",
            f"This booking costs {format_nanos(price)}, and {tenant.name} has {format_nanos(max(free, 0))} to "
            "spend. Book for less time, or ask the operator for credit.",
        )
    made = records.BookingMade(
        booking=request.id,
        tenant=tenant.name,
        kind="gpu",
        model=request.model.name,
        devices=tuple(device.id for device in devices),
        hour_nanos=hour_nanos,
        start=now,
        end=now + request.duration,
    )
    return [made]


def cancel(books: Books, caller: Caller, booking_id: str, now: datetime) -> list[Event]:
    booking = find_booking(books, caller, booking_id)
    if not booking.is_live:
        return []
    return [lifecycle.on_time(booking, now) or lifecycle.end(booking, "cancelled", now)]


def ship(books: Books, batch: records.UsageShipped) -> list[Event]:
    """Only the runs that no earlier batch carried."""
    booked = max(books.shipped.get(batch.journal, 0), batch.first)
    # A journal may be newer than a ledger restored from a backup; a stranger's run could not be replayed.
    runs = batch.runs[booked - batch.first :]
    known = tuple(run for run in runs if run.tenant in books.tenants)
    first = booked + len(runs) - len(known)
    return [records.UsageShipped(journal=batch.journal, first=first, runs=known)] if runs else []


def record_findings(books: Books, findings: Iterable[Finding]) -> list[Event]:
    """The first for each key stands."""
    new = {f.key: f for f in findings if f.key not in books.fingerprints and f.key not in books.profiles}
    return list(new.values())
