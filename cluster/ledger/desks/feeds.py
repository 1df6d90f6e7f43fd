"""Tenants' calendar feeds."""

import heapq
import secrets
from collections.abc import Iterator
from datetime import datetime

from cluster.common.errors import NotFound
from cluster.common.ids import new_id
from cluster.ledger.decisions import feeds
from cluster.ledger.desks.desk import Desk
from cluster.ledger.records import Event
from cluster.ledger.state import LedgerState
from cluster.protocol.booking import Booking
from cluster.protocol.callers import NO_FEED, ChangeContext, sha256

_MOST_LIVE = 500
_MOST_ENDED = 200


class FeedDesk(Desk):
    async def create_feed(self, ask: ChangeContext, tenant: str) -> str | None:
        """Its secret, or None for a repeated request."""
        secret, attempt = secrets.token_urlsafe(), new_id("feed")

        def decide(books: LedgerState, now: datetime) -> Iterator[Event]:
            return feeds.set_feed(books, ask.caller, tenant, sha256(secret), now)

        return secret if await self._change(ask, attempt, decide) == attempt else None

    async def revoke_feed(self, ask: ChangeContext, tenant: str) -> None:
        await self._change(ask, tenant, lambda books, now: feeds.set_feed(books, ask.caller, tenant, None, now))

    async def feed(self, tenant: str, secret_sha256: str, now: datetime) -> list[Booking]:
        """The live bookings that come first, and the ended ones that were made last."""
        if not (feed := feeds.working(self._books, tenant, now)) or feed.sha256 != secret_sha256:
            raise NotFound(*NO_FEED)
        live = (booking for booking in self._books.live.values() if booking.tenant == tenant)
        ended = self._reader.projection.booking_ids(tenant, live=False, limit=_MOST_ENDED, newest_first=True)
        first = heapq.nsmallest(_MOST_LIVE, live, key=lambda booking: booking.start)
        return [*filter(None, map(self._reader.booking, reversed(ended))), *first]
