"""The invariants span several features, and so does what a repair must know about their events.

The checks work everything out afresh, without the calendar's index or its rules, so that they catch a fault in either.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from cluster.booking.pricing import full_price
from cluster.common.units import format_nanos
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.capacity import CAPACITIES, CapacitySet
from cluster.control.common.accounts import ACCOUNTS, TENANTS, account_nanos
from cluster.control.common.indexes import by_device, summed
from cluster.control.hosts.earnings.records import earnings_violations
from cluster.control.keys.records import KEYS
from cluster.control.tenants import TenantCreated, recreate_missing
from cluster.ledger.records import Event
from cluster.ledger.repair import Repair
from cluster.ledger.state import Events, LedgerState
from cluster.protocol.booking import Booking
from cluster.protocol.records import UsageShipped

_SHOWN = ("tenant", "key", "booking", "model", "node")
"""A repair's report shows only these fields of an event, so that no hash or model setting is printed."""


def violations(state: LedgerState, ended: Iterable[Booking] = ()) -> list[str]:
    """Describes each broken invariant. `ended` adds bookings that the state has dropped to the check of devices."""
    begun = [*ended, *(booking for booking in state[LIVE_BOOKINGS].values() if booking.is_active)]
    served = [part for booking in begun for part in _parts(booking) if part.end > part.start]
    promised = [_parts(booking)[-1] for booking in state[LIVE_BOOKINGS].values()]
    return list(
        dict.fromkeys([*_of_money(state), *earnings_violations(state), *_of_devices(promised), *_of_devices(served)])
    )


def _parts(booking: Booking) -> list[Booking]:
    """Splits a booking that moved while it was active into one booking for each place where it ran."""
    return [replace(booking, **vars(assignment)) for assignment in booking.assignments] if booking.left else [booking]


def _of_money(state: LedgerState) -> Iterator[str]:
    sums = summed((account.tenant, nanos) for account, nanos in state[ACCOUNTS].items())
    prices = summed((booking.tenant, full_price(booking)) for booking in state[LIVE_BOOKINGS].values())
    for name, tenant in state[TENANTS].items():
        if sums[name]:
            yield f"the accounts of {name} do not sum to zero"
        if account_nanos(state, name, "held") != prices[name]:
            yield f"what is held of {name} is not the price of its live bookings"
        if tenant.prepaid and account_nanos(state, name, "available") < 0:
            yield f"prepaid tenant {name} is overdrawn"


def _of_devices(booked: Iterable[Booking]) -> Iterator[str]:
    for device, bookings in by_device(sorted(booked, key=lambda booking: booking.start)).items():
        present: list[Booking] = []
        for booking in bookings:
            present = [*(other for other in present if other.end > booking.start), booking]
            if len(present) > 1 and not _can_share(present):
                yield f"device {device} is oversold at {booking.start:%Y-%m-%d %H:%M:%S}, by {booking.id}"


def _can_share(bookings: list[Booking]) -> bool:
    """Says whether these overlapping bookings are all seats on one replica, and fit in its batch."""
    seats = [booking.seat for booking in bookings if booking.seat]
    is_one_replica = len({(booking.model, booking.devices) for booking in bookings}) == 1
    are_all_seats = len(seats) == len(bookings)
    return is_one_replica and are_all_seats and sum(seat.streams for seat in seats) <= min(seat.batch for seat in seats)


class LedgerRepair(Repair):
    """The repair makes lost tenants and capacity profiles again, and drops what belongs to a lost key or booking."""

    def prerequisites(self, event: Event) -> Events:
        named = [run.tenant for run in event.runs] if isinstance(event, UsageShipped) else []
        if not isinstance(event, TenantCreated) and (tenant := getattr(event, "tenant", None)):
            named.append(tenant)
        yield from recreate_missing(self.state, named)
        versions = self.state[CAPACITIES]
        needed = event.version - 1 if isinstance(event, CapacitySet) else getattr(event, "capacity_version", None)
        for version in range(len(versions) + 1, (needed or 0) + 1):
            limits = versions[version - 1].value.limits if version > 1 else {}
            yield CapacitySet(version=version, limits=limits, in_file="")

    def is_orphan(self, event: Event) -> bool:
        parent, keys = getattr(event, "maker", None), self.state[KEYS]
        # A member is still removed if the record that took them back is lost.
        return parent is not None and (parent not in keys or bool(keys[parent].is_member and keys[parent].revoked_at))

    def describe(self, event: Any) -> str:
        if isinstance(event, UsageShipped):
            return f"the usage of {len(event.runs)} requests"
        fields = [f"{name} {value}" for name in _SHOWN if (value := getattr(event, name, None))]
        if nanos := getattr(event, "nanos", None):
            fields.append(f"amount {format_nanos(nanos)}")
        if isinstance(event, TenantCreated):
            fields.append("prepaid" if event.prepaid else "metered")
        kind: str = event.type.replace("_", " ")
        return f"{kind} ({', '.join(fields)})" if fields else kind

    def losses(self, checkpoint: LedgerState) -> Iterator[str]:
        for tenant in checkpoint[TENANTS]:
            if (nanos := account_nanos(checkpoint, tenant, "spot") - account_nanos(self.state, tenant, "spot")) > 0:
                yield f"Lost: usage of {tenant} that had been charged {format_nanos(nanos)}."

    def violations(self) -> list[str]:
        return violations(self.state)
