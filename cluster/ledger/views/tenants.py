"""Tenants and keys."""

from dataclasses import asdict
from datetime import datetime

from pydantic import BaseModel, Field

from cluster.booking.tallies import Tally, month_of
from cluster.ledger.books import Books, Key, Tenant
from cluster.ledger.decisions import feeds
from cluster.ledger.decisions.keys import reach
from cluster.ledger.records import Role

_THIS_MONTH = "Spent in this UTC month, and held for the bookings in it"


class TenantView(BaseModel):
    name: str
    prepaid: bool
    balance_nanos: int | None = Field(description="Credit less charges so far; null for a metered tenant")
    available_nanos: int | None = Field(description="What will be left once its bookings have run")
    monthly_budget_nanos: int | None
    month_nanos: int = Field(description=_THIS_MONTH)
    weight: float = Field(description="Its share of the tokens when spot requests queue, beside other tenants' weights")
    has_feed: bool = Field(description="Whether an address gives its bookings to calendar applications")
    feed_owner_keys: list[str] = Field(description="The tenant's key that made that address, and that key's maker")
    created_at: datetime


class KeyView(BaseModel):
    id: str
    tenant: str | None
    role: Role
    name: str | None
    maker: str | None = Field(description="The tenant's key that made it. It shares its limits, and ends with it")
    subject: str | None = Field(description="Of the person who acts as it, by OpenID Connect")
    created_at: datetime
    revoked_at: datetime | None
    expires_at: datetime | None
    models: list[str] | None = Field(description="Null for all")
    monthly_budget_nanos: int | None
    month_nanos: int = Field(description=f"{_THIS_MONTH}, by it and the keys that it made")
    requests_per_minute: int | None
    tokens_per_minute: int | None
    concurrency: int | None
    key: str | None = Field(default=None, description="Shown once, when it is made", exclude_if=lambda key: not key)


def tenant_view(books: Books, tenant: Tenant, now: datetime) -> TenantView:
    return TenantView(
        **asdict(tenant),
        balance_nanos=books.balance(tenant.name, now) if tenant.prepaid else None,
        available_nanos=books.left(Tally("balance", tenant.name)),
        has_feed=feeds.working(books, tenant.name, now) is not None,
        feed_owner_keys=list(feeds.owner_keys(books, tenant.name)),
        monthly_budget_nanos=tenant.monthly_nanos,
        month_nanos=books.tallies.get(Tally("spend", tenant.name, "", month_of(now)), 0),
    )


def key_view(books: Books, key: Key, now: datetime, secret: str | None = None) -> KeyView:
    month_nanos = books.tallies.get(Tally("spend", key.tenant or "", key.id, month_of(now)), 0)
    expires_at, models = reach(books, key)
    fields = asdict(key) | {"expires_at": expires_at, "models": models}
    return KeyView(**fields, monthly_budget_nanos=key.monthly_nanos, month_nanos=month_nanos, key=secret)
