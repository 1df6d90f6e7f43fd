"""The state that the log adds up to."""

from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import assert_never

from cluster.booking.booking import Booking
from cluster.booking.pricing import charged, full_price
from cluster.ledger import records

REMEMBER_REQUESTS_FOR = timedelta(hours=24)


@dataclass
class Tenant:
    name: str
    prepaid: bool
    created_at: datetime
    credit_nanos: int = 0
    spent_nanos: int = 0
    """On spot tokens and on bookings that have ended."""


@dataclass
class Key:
    id: str
    tenant: str
    sha256: str
    name: str | None
    created_at: datetime
    revoked_at: datetime | None = None


@dataclass
class Books:
    tenants: dict[str, Tenant] = field(default_factory=dict)
    keys: dict[str, Key] = field(default_factory=dict)
    bookings: dict[str, Booking] = field(default_factory=dict)
    live: dict[str, Booking] = field(default_factory=dict)
    shipped: dict[str, int] = field(default_factory=dict)
    """By journal: how many of its runs are booked."""
    remembered: dict[str, tuple[datetime, records.RequestRemembered]] = field(default_factory=dict)
    model_changes: dict[str, tuple[datetime, records.ModelChanged]] = field(default_factory=dict)
    fingerprints: dict[str, records.FingerprintRecorded] = field(default_factory=dict)
    profiles: dict[str, records.ProfileMeasured] = field(default_factory=dict)

    def apply(self, change: records.Change) -> None:
        for event in change.events:
            self._apply(event, change.at)

    def balance(self, tenant: str, now: datetime) -> int:
        accrued = sum(charged(booking, now) for booking in self.live.values() if booking.tenant == tenant)
        return self.tenants[tenant].credit_nanos - self.tenants[tenant].spent_nanos - accrued

    def uncommitted(self, tenant: str) -> int:
        """What is left once every live booking has run to its end."""
        held = sum(full_price(booking) for booking in self.live.values() if booking.tenant == tenant)
        return self.tenants[tenant].credit_nanos - self.tenants[tenant].spent_nanos - held

    def violations(self) -> list[str]:
        """What must never be true, whatever the log holds."""
        devices = [device for booking in self.live.values() for device in booking.devices]
        prepaid = [name for name, tenant in self.tenants.items() if tenant.prepaid]
        return [
            *(f"device {device} is booked twice" for device in set(devices) if devices.count(device) > 1),
            *(f"prepaid tenant {name} is overdrawn" for name in prepaid if self.uncommitted(name) < 0),
        ]

    def _apply(self, event: records.Event, at: datetime) -> None:
        match event:
            case records.TenantCreated():
                self.tenants[event.tenant] = Tenant(event.tenant, event.prepaid, at)
            case records.CreditAdded():
                self.tenants[event.tenant].credit_nanos += event.nanos
            case records.KeyCreated():
                self.keys[event.key] = Key(event.key, event.tenant, event.sha256, event.name, at)
            case records.KeyRevoked():
                self.keys[event.key].revoked_at = at
            case records.BookingMade():
                terms = event.model_dump(exclude={"type", "booking"})
                self._put(Booking(id=event.booking, made_at=at, **terms))
            case records.BookingAdvanced():
                self._put(replace(self.live[event.booking], state=event.state))
            case records.BookingStarted():
                self._put(replace(self.live[event.booking], state="active", start=event.start, end=event.end))
            case records.BookingEnded():
                booking = self.live.pop(event.booking)
                self.tenants[booking.tenant].spent_nanos += event.nanos
                self.bookings[booking.id] = replace(
                    booking, state=event.state, end=event.end, settled_nanos=event.nanos, reason=event.reason
                )
            case records.UsageShipped():
                self.shipped[event.journal] = event.first + len(event.runs)
                for run in event.runs:
                    self.tenants[run.tenant].spent_nanos += run.nanos
            case records.RequestRemembered():
                self._forget_before(at - REMEMBER_REQUESTS_FOR)
                self.remembered[event.idempotency_sha256] = (at, event)
            case records.ModelChanged():
                self.model_changes[event.model] = (at, event)
            case records.FingerprintRecorded():
                self.fingerprints[event.key] = event
            case records.ProfileMeasured():
                self.profiles[event.key] = event
            case records.EvidenceForgotten():
                for key in event.keys:
                    self.fingerprints.pop(key, None)
                    self.profiles.pop(key, None)
            case _:
                assert_never(event)

    def _put(self, booking: Booking) -> None:
        self.bookings[booking.id] = self.live[booking.id] = booking

    def _forget_before(self, cutoff: datetime) -> None:
        while self.remembered and self.remembered[oldest := next(iter(self.remembered))][0] < cutoff:
            del self.remembered[oldest]
