"""Tenants' calendar feeds. One that a tenant's key made ends with that key, or it would outlast a revocation."""

from collections.abc import Iterator
from datetime import datetime

from cluster.ledger.decisions.keys import reach
from cluster.ledger.decisions.tenants import find_tenant
from cluster.ledger.records import Event, FeedSet
from cluster.ledger.state import LedgerState
from cluster.protocol.callers import Caller


def working(books: LedgerState, tenant: str, now: datetime) -> FeedSet | None:
    feed = books.feeds.get(tenant)
    if feed and feed.maker:
        expires_at, _ = reach(books, maker := books.keys[feed.maker])
        if maker.revoked_at or (expires_at and expires_at <= now):
            return None
    return feed


def owner_keys(books: LedgerState, tenant: str) -> tuple[str, ...]:
    feed = books.feeds.get(tenant)
    return books.owner_keys(feed.maker) if feed and feed.maker else ()


def set_feed(books: LedgerState, caller: Caller, tenant: str, sha256: str | None, now: datetime) -> Iterator[Event]:
    """With no hash it is only revoked."""
    find_tenant(books, tenant)
    if working(books, tenant, now):
        caller.require_own(owner_keys(books, tenant), "replace or revoke only a feed that it made")
    if sha256 or tenant in books.feeds:
        yield FeedSet(tenant=tenant, sha256=sha256, maker=caller.key if caller.tenant else None)
