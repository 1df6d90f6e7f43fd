"""A feed is a secret address at which calendar applications read a tenant's bookings.

A tenant has at most one. So has each of its members who is no admin, and that one shows only the member's bookings.
"""

import heapq
import secrets
from datetime import datetime
from typing import Literal

from cluster.common.errors import NotFound
from cluster.common.ids import new_id
from cluster.control.bookings.history import booking_ids, look_up_booking
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.common.accounts import open_tenant
from cluster.control.common.service import Service
from cluster.control.keys.decisions import effective_scope
from cluster.control.keys.records import KEYS, owner_keys
from cluster.control.waitlist.records import Entry, all_entries
from cluster.ledger.schema import Feature, Summary
from cluster.ledger.state import Events, LedgerState, TableSpec
from cluster.protocol.booking import Booking
from cluster.protocol.callers import NO_FEED, Caller, ChangeContext, member_id, sha256
from cluster.protocol.records import Stored

_MOST_LIVE = 500
_MOST_ENDED = 200

# Records


class FeedSet(Stored):
    """A new feed takes the place of the tenant's last one."""

    type: Literal["feed_set"] = "feed_set"
    tenant: str
    sha256: str | None
    """The secret in the address is stored as its SHA-256. None only revokes the last feed."""
    maker: str | None = None
    """The tenant made the feed with this key. It is None if the operator made it."""
    member: str | None = None


def feed_name(tenant: str, member: str | None) -> str:
    return member_id(tenant, member) if member else tenant


FEEDS = TableSpec("feeds", str, FeedSet)
"""Each feed is kept under its `feed_name`."""


def _apply(state: LedgerState, event: FeedSet, at: datetime, author: str) -> None:
    state[FEEDS].put(feed_name(event.tenant, event.member), event if event.sha256 else None)


def _summarize(event: FeedSet, *_: object) -> Summary:
    action = "Made a new address for" if event.sha256 else "Revoked"
    return event.tenant, f"{action} the calendar feed of {feed_name(event.tenant, event.member)}"


FEATURE = Feature(FeedSet, _apply, [FEEDS], _summarize)

# Decisions


def working_feed(state: LedgerState, name: str, now: datetime) -> FeedSet | None:
    """Returns a feed. One that a tenant's key made ends with that key, or when its member gets another role."""
    feed = state[FEEDS].get(name)
    if feed and feed.maker:
        expires_at, _ = effective_scope(state, key := state[KEYS][feed.maker])
        only_member = None if state[KEYS][key.maker or key.id].is_admin else key.member
        if key.revoked_at or (expires_at and expires_at <= now) or feed.member != only_member:
            return None
    return feed


def feed_owner_keys(state: LedgerState, name: str) -> tuple[str, ...]:
    feed = state[FEEDS].get(name)
    return owner_keys(state, feed.maker) if feed and feed.maker else ()


def set_feed(state: LedgerState, caller: Caller, tenant: str, sha256: str | None, now: datetime) -> Events:
    """Replaces the caller's feed in a tenant, or only revokes it if `sha256` is None."""
    open_tenant(state, tenant)
    if working_feed(state, name := feed_name(tenant, caller.only_member), now):
        caller.require_own(feed_owner_keys(state, name), "replace or revoke only a feed that it made")
    if sha256 or name in state[FEEDS]:
        maker = caller.key if caller.tenant else None
        yield FeedSet(tenant=tenant, sha256=sha256, maker=maker, member=caller.only_member)


# Service


class FeedService(Service):
    async def create(self, origin: ChangeContext, tenant: str) -> str | None:
        """Makes a feed and returns its secret, or None for a repeated request."""
        secret, attempt = secrets.token_urlsafe(), new_id("feed")
        made = await self.context.change(
            origin, attempt, lambda state, now: set_feed(state, origin.caller, tenant, sha256(secret), now)
        )
        return secret if made == attempt else None

    async def revoke(self, origin: ChangeContext, tenant: str) -> None:
        await self.context.change(origin, tenant, lambda state, now: set_feed(state, origin.caller, tenant, None, now))

    async def read(self, name: str, secret_sha256: str, now: datetime) -> list[Booking]:
        """Returns the ended bookings that were made last, and the live ones that start first."""
        if not (feed := working_feed(self.state, name, now)) or feed.sha256 != secret_sha256:
            raise NotFound(*NO_FEED)
        db, tenant, member = self.context.db, feed.tenant, feed.member
        live = (b for b in self.state[LIVE_BOOKINGS].values() if b.tenant == tenant and member in (None, b.member))
        ended = booking_ids(db, tenant, live=False, limit=_MOST_ENDED, newest_first=True, member=member)
        first = heapq.nsmallest(_MOST_LIVE, live, key=lambda booking: booking.start)
        return [*filter(None, (look_up_booking(self.state, db, one) for one in reversed(ended))), *first]

    async def read_waitlist(self, name: str, now: datetime) -> list[Entry]:
        """Returns the latest entries that have no booking, for a feed whose secret `read` has checked."""
        if not (feed := working_feed(self.state, name, now)):
            raise NotFound(*NO_FEED)
        own = (
            e
            for e in all_entries(self.state)
            if e.terms.tenant == feed.tenant and feed.member in (None, e.terms.member)
        )
        return [entry for entry in own if entry.state in ("waiting", "lapsed")][-_MOST_ENDED:]
