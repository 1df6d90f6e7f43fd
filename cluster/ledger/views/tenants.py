"""Tenants."""

from dataclasses import asdict
from datetime import datetime

from pydantic import BaseModel, Field

from cluster.ledger.decisions import feeds
from cluster.ledger.state import LedgerState, Tenant
from cluster.protocol.callers import QuotaKey, month_of

THIS_MONTH = "Spent in this UTC month, and held for the bookings in it"


class TenantView(BaseModel):
    name: str
    prepaid: bool
    balance_nanos: int | None = Field(description="Credit less charges so far; null for a metered tenant")
    available_nanos: int | None = Field(description="What will be left once its bookings have run")
    monthly_budget_nanos: int | None
    month_nanos: int = Field(description=THIS_MONTH)
    weight: float = Field(description="Its share of the tokens when spot requests queue, beside other tenants' weights")
    has_feed: bool = Field(description="Whether an address gives its bookings to calendar applications")
    feed_owner_keys: list[str] = Field(description="The tenant's key that made that address, and that key's maker")
    created_at: datetime


def tenant_view(books: LedgerState, tenant: Tenant, now: datetime) -> TenantView:
    return TenantView(
        **asdict(tenant),
        balance_nanos=books.balance(tenant.name, now) if tenant.prepaid else None,
        available_nanos=books.left(QuotaKey("balance", tenant.name)),
        has_feed=feeds.working(books, tenant.name, now) is not None,
        feed_owner_keys=list(feeds.owner_keys(books, tenant.name)),
        monthly_budget_nanos=tenant.monthly_nanos,
        month_nanos=books.tallies.get(QuotaKey("spend", tenant.name, "", month_of(now)), 0),
    )
