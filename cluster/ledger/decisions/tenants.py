"""Tenants, their credit and their budgets."""

from collections.abc import Iterator, Mapping
from typing import Any

from cluster.common.errors import Conflict, Invalid, NotFound
from cluster.common.units import LARGEST_NANOS, format_nanos
from cluster.ledger import records
from cluster.ledger.records import Event
from cluster.ledger.state import LedgerState, Tenant


def find_tenant(books: LedgerState, name: str) -> Tenant:
    if name not in books.tenants:
        raise NotFound("tenant_not_found", f"There is no tenant named {name[:80]!r}. Create it first.")
    return books.tenants[name]


def create_tenant(books: LedgerState, name: str, credit_nanos: int | None, terms: Mapping[str, Any]) -> Iterator[Event]:
    if name in books.tenants:
        raise Conflict("tenant_exists", f"A tenant named {name!r} exists already.", param="name")
    yield records.TenantCreated(tenant=name, prepaid=credit_nanos is not None)
    if credit_nanos:
        yield records.CreditAdded(tenant=name, nanos=credit_nanos)
    yield from change_tenant(books, name, terms)


def add_credit(books: LedgerState, name: str, nanos: int) -> Iterator[Event]:
    if not find_tenant(books, name).prepaid:
        raise Conflict("not_prepaid", f"Tenant {name} is metered, so it has no balance to add to.")
    if not 0 < nanos <= LARGEST_NANOS + books.amount(name, "credit"):
        raise Invalid(
            "invalid_amount",
            f"Add more than 0, and in all no more than {format_nanos(LARGEST_NANOS)}.",
            param="amount",
        )
    yield records.CreditAdded(tenant=name, nanos=nanos)


def change_tenant(books: LedgerState, name: str, changes: Mapping[str, Any]) -> Iterator[Event]:
    tenant = find_tenant(books, name)
    if (monthly_nanos := changes.get("monthly_nanos", tenant.monthly_nanos)) != tenant.monthly_nanos:
        yield records.BudgetSet(tenant=name, monthly_nanos=monthly_nanos)
    if (weight := changes.get("weight", tenant.weight)) != tenant.weight:
        yield records.WeightSet(tenant=name, weight=weight)
