"""Archiving ends all that a tenant has and keeps its history, as at the end of a term."""

from datetime import datetime
from functools import partial

from pydantic import Field

from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.bookings.service import BookingService
from cluster.control.bookings.views import CancellationView
from cluster.control.common.accounts import balance_of, find_tenant, open_tenant
from cluster.control.common.confirmations import Planned, code_for, confirmed
from cluster.control.common.service import Service, ServiceContext
from cluster.control.feeds import FEEDS, FeedSet, working_feed
from cluster.control.keys.records import KEYS, KeyRevoked
from cluster.control.sign_ins import SIGN_INS
from cluster.control.tenants import TenantArchived
from cluster.ledger.state import Events, LedgerState
from cluster.protocol.callers import Caller, ChangeContext


class ArchivePreview(CancellationView):
    """Counts what ends. The bookings are cancelled with no fee."""

    members: int
    keys: int
    sign_ins: int
    feeds: int
    balance_nanos: int | None = Field(description="What a prepaid tenant has left, which stays on its account")


class ArchiveService(Service):
    def __init__(self, context: ServiceContext, bookings: BookingService) -> None:
        super().__init__(context)
        self._bookings = bookings

    async def preview(self, caller: Caller, name: str) -> ArchivePreview:
        return self._preview(caller, partial(self._archive, caller, name))

    async def archive(self, origin: ChangeContext, name: str, confirmation: str | None = None) -> None:
        await self.context.change(origin, name, confirmed(partial(self._archive, origin.caller, name), confirmation))

    async def restore(self, origin: ChangeContext, name: str) -> None:
        def decide(state: LedgerState, now: datetime) -> Events:
            if find_tenant(state, name).archived_at:
                yield TenantArchived(tenant=name, is_archived=False)

        await self.context.change(origin, name, decide)

    def _archive(self, caller: Caller, name: str, state: LedgerState, now: datetime) -> Planned[ArchivePreview]:
        tenant = open_tenant(state, name)
        keys = {key.id: key for key in state[KEYS].values() if key.tenant == name and not key.revoked_at}
        feeds = [feed for one, feed in state[FEEDS].items() if feed.tenant == name and working_feed(state, one, now)]
        bookings = [booking for booking in state[LIVE_BOOKINGS].values() if booking.tenant == name]
        cancelled = yield from self._bookings.cancel_all(caller, bookings, now)
        yield from (FeedSet(tenant=name, sha256=None, member=feed.member) for feed in feeds)
        yield from (KeyRevoked(key=key_id) for key_id in keys)  # A sign-in lasts only while its key works.
        yield TenantArchived(tenant=name)
        members = sum(key.is_member for key in keys.values())
        return ArchivePreview(
            **dict(cancelled) | {"confirmation": code_for(name, list(keys), cancelled.confirmation)},
            members=members,
            keys=len(keys) - members,
            sign_ins=sum(one.key in keys and one.expires_at > now for one in state[SIGN_INS].values()),
            feeds=len(feeds),
            balance_nanos=balance_of(state, name, now) if tenant.prepaid else None,
        )
