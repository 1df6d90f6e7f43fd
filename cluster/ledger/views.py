"""The books as the API shows them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from cluster.booking.booking import Booking, BookingState
from cluster.booking.pricing import charged, full_price
from cluster.ledger.books import Books, Key
from cluster.ledger.projection import Dimension, UsageRow


class TenantView(BaseModel):
    name: str
    prepaid: bool
    balance_nanos: int | None = Field(description="Credit less charges so far; null for a metered tenant")
    created_at: datetime


class KeyView(BaseModel):
    id: str
    tenant: str
    name: str | None
    created_at: datetime
    revoked_at: datetime | None
    key: str | None = Field(default=None, description="Shown once, when it is made", exclude_if=lambda key: not key)


class BookingView(BaseModel):
    id: str
    tenant: str
    kind: Literal["gpu"]
    model: str
    devices: list[str]
    state: BookingState
    start: datetime
    end: datetime
    price_nanos: int = Field(description="Of the whole window")
    charged_nanos: int = Field(description="So far")
    reason: str | None = Field(description="Why it failed")


class Usage(BaseModel):
    requests: int
    input_tokens: int
    output_tokens: int
    charged_nanos: int


class UsageGroup(Usage):
    group: dict[Dimension, str]


class UsageView(Usage):
    balance_nanos: int | None = Field(description="Null for a metered tenant, and across tenants")
    groups: list[UsageGroup]


def tenant_view(books: Books, name: str, now: datetime) -> TenantView:
    tenant = books.tenants[name]
    balance = books.balance(name, now) if tenant.prepaid else None
    return TenantView(name=name, prepaid=tenant.prepaid, balance_nanos=balance, created_at=tenant.created_at)


def key_view(key: Key, secret: str | None = None) -> KeyView:
    return KeyView(**asdict(key), key=secret)


def booking_view(booking: Booking, now: datetime, *, announced: bool = True) -> BookingView:
    """It reads as active only once the gateways know that it is."""
    state = "verifying" if booking.is_active and not announced else booking.state
    return BookingView(
        **asdict(booking) | {"state": state}, price_nanos=full_price(booking), charged_nanos=charged(booking, now)
    )


def usage_view(
    books: Books, settled: Sequence[UsageRow], only: Mapping[Dimension, str], by: Sequence[Dimension], now: datetime
) -> UsageView:
    accruing = [UsageRow(b.tenant, b.model, b.kind, 0, 0, 0, charged(b, now)) for b in books.live.values()]
    rows = [*settled, *(row for row in accruing if all(getattr(row, key) == only[key] for key in only))]
    groups: dict[tuple[str, ...], list[UsageRow]] = defaultdict(list)
    for row in rows if by else ():
        groups[tuple(getattr(row, dimension) for dimension in by)].append(row)
    return UsageView(
        **_sums(rows),
        balance_nanos=tenant_view(books, only["tenant"], now).balance_nanos if "tenant" in only else None,
        groups=[UsageGroup(**_sums(groups[key]), group=dict(zip(by, key, strict=True))) for key in sorted(groups)],
    )


def _sums(rows: Sequence[UsageRow]) -> dict[str, int]:
    return {
        "requests": sum(row.requests for row in rows),
        "input_tokens": sum(row.input_tokens for row in rows),
        "output_tokens": sum(row.output_tokens for row in rows),
        "charged_nanos": sum(row.nanos for row in rows),
    }
