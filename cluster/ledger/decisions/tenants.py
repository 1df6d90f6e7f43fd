"""Tenants, their credit and budgets, and keys."""

from collections.abc import Collection, Iterator, Mapping
from datetime import datetime
from typing import Any

from cluster.errors import Conflict, Invalid, NotFound
from cluster.ledger import records
from cluster.ledger.books import Books, Key, Tenant
from cluster.ledger.callers import Caller, RateLimits
from cluster.ledger.records import Event
from cluster.units import LARGEST_NANOS, format_nanos

_LIMITS_ON_USE = ("models", "monthly_nanos", *RateLimits._fields)


def find_tenant(books: Books, name: str) -> Tenant:
    if name not in books.tenants:
        raise NotFound("tenant_not_found", f"There is no tenant named {name[:80]!r}. Create it first.")
    return books.tenants[name]


def find_key(books: Books, caller: Caller, key_id: str) -> Key:
    key = books.keys.get(key_id)
    if key is None or not caller.may_see(key.tenant):
        raise NotFound("key_not_found", f"There is no key with the id {key_id[:24]!r}.")
    return key


def create_tenant(books: Books, name: str, credit_nanos: int | None, terms: Mapping[str, Any]) -> Iterator[Event]:
    if name in books.tenants:
        raise Conflict("tenant_exists", f"A tenant named {name!r} exists already.", param="name")
    yield records.TenantCreated(tenant=name, prepaid=credit_nanos is not None)
    if credit_nanos:
        yield records.CreditAdded(tenant=name, nanos=credit_nanos)
    yield from change_tenant(books, name, terms)


def add_credit(books: Books, name: str, nanos: int) -> Iterator[Event]:
    if not find_tenant(books, name).prepaid:
        raise Conflict("not_prepaid", f"Tenant {name} is metered, so it has no balance to add to.")
    if not 0 < nanos <= LARGEST_NANOS + books.amount(name, "credit"):
        raise Invalid(
            "invalid_amount",
            f"Add more than 0, and in all no more than {format_nanos(LARGEST_NANOS)}.",
            param="amount",
        )
    yield records.CreditAdded(tenant=name, nanos=nanos)


def change_tenant(books: Books, name: str, changes: Mapping[str, Any]) -> Iterator[Event]:
    tenant = find_tenant(books, name)
    if (monthly_nanos := changes.get("monthly_nanos", tenant.monthly_nanos)) != tenant.monthly_nanos:
        yield records.BudgetSet(tenant=name, monthly_nanos=monthly_nanos)
    if (weight := changes.get("weight", tenant.weight)) != tenant.weight:
        yield records.WeightSet(tenant=name, weight=weight)


def create_key(books: Books, key: records.KeyCreated) -> Iterator[Event]:
    if key.tenant is not None:
        find_tenant(books, key.tenant)
    yield key


def limit_key(key: Key, changes: Mapping[str, Any], models: Collection[str], now: datetime) -> Iterator[Event]:
    """The limits that `changes` does not name stay as they are."""
    if (expires_at := changes.get("expires_at")) and expires_at <= now:
        raise Invalid("in_the_past", "The key would have expired already. Give a later time.", param="expires_at")
    for name in changes.get("models") or ():
        if name not in models:
            raise NotFound.model(name, models)
    if key.tenant is None and any(changes.get(name) is not None for name in _LIMITS_ON_USE):
        raise Invalid("invalid_value", "Only a tenant's key uses models, so the only limit of others is an expiry.")
    limits = {name: getattr(key, name) for name in ("expires_at", *_LIMITS_ON_USE)}
    if (changed := limits | dict(changes)) != limits:
        yield records.KeyLimited.model_validate({"key": key.id, **changed})


def revoke_key(books: Books, caller: Caller, key_id: str) -> Iterator[Event]:
    key = find_key(books, caller, key_id)
    caller.require_own(key.id, "revoke only itself")
    if not key.revoked_at:
        yield records.KeyRevoked(key=key_id)


def callers(books: Books) -> dict[str, Caller]:
    """By the SHA-256 of the key."""

    def caller(key: Key) -> Caller:
        tenant = books.tenants.get(key.tenant or "")
        rate_limits = RateLimits(key.requests_per_minute, key.tokens_per_minute, key.concurrency)
        return Caller(
            key.id,
            key.tenant,
            is_reader=key.role == "reader",
            expires_at=key.expires_at,
            models=frozenset(key.models) if key.models else None,
            prepaid=bool(tenant and tenant.prepaid),
            tenant_has_budget=bool(tenant and tenant.monthly_nanos is not None),
            has_budget=key.monthly_nanos is not None,
            weight=tenant.weight if tenant else 1,
            rate_limits=rate_limits if any(rate_limits) else None,
            name=key.name,
        )

    return {key.sha256: caller(key) for key in books.keys.values() if not key.revoked_at}
