"""Tenants' money is kept by double entry. Every feature that charges or credits a tenant goes through here.

Money only ever moves from one of a tenant's accounts to another, so they sum to zero:

    credit --> available --> held --> bookings
                   |   ^-------'
                   +--> spot
                   '<-> adjustments

A metered tenant has no `credit`, so its `available` falls below zero by what it owes and holds. The feature
`tenants.py` has the events that create and change tenants.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Literal, NamedTuple

from cluster.booking.calendar import Calendar
from cluster.booking.pricing import charged
from cluster.common.errors import Conflict, NotFound
from cluster.ledger.state import LedgerState, TableSpec
from cluster.protocol.callers import QuotaKey

AccountKind = Literal["credit", "available", "held", "bookings", "spot", "adjustments"]


@dataclass(frozen=True)
class Tenant:
    name: str
    prepaid: bool
    created_at: datetime
    monthly_nanos: int | None = None
    weight: float = 1
    models: tuple[str, ...] | None = None
    keep_in_cluster: bool = False
    cost_centre: str | None = None
    furthest_start: timedelta | None = None
    longest_booking: timedelta | None = None
    gpus_at_once: int | None = None
    gpu_hours_per_week: Decimal | None = None
    archived_at: datetime | None = None
    untrusted_hosts: bool = False

    @property
    def has_opted_in(self) -> bool:
        return self.untrusted_hosts and not self.archived_at


TENANT_BOOKING_LIMITS = ("furthest_start", "longest_booking", "gpus_at_once", "gpu_hours_per_week")
"""These settings of a tenant take the place of the capacity profile's limits of the same names."""


class Account(NamedTuple):
    tenant: str
    kind: AccountKind


class OptedIn:
    """The index has the tenants that let untrusted hosts serve them, each with its list of models."""

    def __init__(self) -> None:
        self.models: dict[str, tuple[str, ...] | None] = {}
        self.version = 0

    def replace_claim(self, old: Tenant | None, new: Tenant | None) -> None:
        before, after = ({one.name: one.models} if one and one.has_opted_in else {} for one in (old, new))
        if before != after:
            self.version += 1
            for name in before:
                del self.models[name]
            self.models |= after


TENANTS = TableSpec("tenants", str, Tenant, index=OptedIn)
ACCOUNTS = TableSpec("accounts", Account, int, key_label="Account", in_snapshot=False)
QUOTA_USAGE = TableSpec("tallies", QuotaKey, int, key_label="Tally", in_snapshot=False)
"""Budgets and limits are held against these running totals."""


def find_tenant(state: LedgerState, name: str) -> Tenant:
    if name not in state[TENANTS]:
        raise NotFound("tenant_not_found", f"There is no tenant named {name[:80]!r}. Create it first.")
    return state[TENANTS][name]


def open_tenant(state: LedgerState, name: str) -> Tenant:
    """Returns a tenant that is to get something new, which an archived one cannot."""
    if (tenant := find_tenant(state, name)).archived_at:
        raise Conflict("tenant_archived", f"Tenant {name} is archived. `slotbook tenant restore` opens it again.")
    return tenant


class OptIns(NamedTuple):
    """The tenants that let untrusted hosts serve them, and the models that any of them may use."""

    tenants: frozenset[str]
    models: frozenset[str]


def opt_ins(state: LedgerState, model_names: Mapping[str, str]) -> OptIns:
    lists = state[OptedIn].models
    names = (name for listed in set(lists.values()) for name in listed or model_names)
    return OptIns(frozenset(lists), frozenset(model_names[name] for name in names if name in model_names))


def require_tenant(state: LedgerState, name: str | None) -> None:
    """Refuses a filter that names an unknown tenant. None stands for all tenants."""
    if name is not None:
        find_tenant(state, name)


def account_nanos(state: LedgerState, tenant: str, kind: AccountKind) -> int:
    return state[ACCOUNTS].get(Account(tenant, kind), 0)


def balance_of(state: LedgerState, tenant: str, now: datetime) -> int:
    """Returns a tenant's credit less its charges so far. What is held for time that is yet to come still counts."""
    accrued = sum(charged(booking, now) for booking in state[Calendar].due(now) if booking.tenant == tenant)
    return account_nanos(state, tenant, "available") + account_nanos(state, tenant, "held") - accrued


def transfer(state: LedgerState, tenant: str, source: AccountKind, target: AccountKind, nanos: int) -> None:
    name = state[TENANTS][tenant].name  # This raises for an unknown tenant, which is how a damaged log is noticed.
    for kind, change in ((source, -nanos), (target, nanos)) if nanos else ():
        state[ACCOUNTS].put(Account(name, kind), account_nanos(state, name, kind) + change)


def add_quota_usage(state: LedgerState, changes: Mapping[QuotaKey, int]) -> None:
    for quota, change in changes.items():
        if change:
            state[QUOTA_USAGE].put(quota, (state[QUOTA_USAGE].get(quota, 0) + change) or None)
