"""The waitlist service adds, lists and withdraws entries. No entry shows its place, which would tell of others'."""

from dataclasses import replace
from datetime import datetime
from functools import partial
from operator import attrgetter

from cluster.common.errors import Conflict, NotFound
from cluster.common.ids import new_id
from cluster.control.bookings.service import BookingService
from cluster.control.common.accounts import require_tenant
from cluster.control.common.confirmations import Planned, confirmed
from cluster.control.common.service import Service, ServiceContext
from cluster.control.keys.records import owner_keys
from cluster.control.waitlist.decisions import WaitlistRequest, join
from cluster.control.waitlist.records import ENDED_ENTRIES, WAITING, Entry, WaitlistLeft, all_entries
from cluster.control.waitlist.views import EntryView, JoinPreview, entry_view, join_preview
from cluster.ledger.state import Events, LedgerState
from cluster.protocol.callers import Caller, ChangeContext


class WaitlistService(Service):
    def __init__(self, context: ServiceContext, bookings: BookingService) -> None:
        super().__init__(context)
        self._bookings = bookings

    async def preview(self, caller: Caller, wanted: WaitlistRequest) -> JoinPreview:
        plan = partial(self._join, caller, "wait_preview", wanted)
        return await self._bookings.preview_spending(caller, wanted.booking.tenant, plan)

    async def join(self, origin: ChangeContext, wanted: WaitlistRequest, confirmation: str | None = None) -> EntryView:
        plan = partial(self._join, origin.caller, name := new_id("wait"), wanted)
        made = await self._bookings.spend(origin, name, wanted.booking.tenant, confirmed(plan, confirmation))
        return await self.get(origin.caller, made)

    async def withdraw(self, origin: ChangeContext, entry_id: str) -> EntryView:
        def decide(state: LedgerState, now: datetime) -> Events:
            entry = self._visible_to(origin.caller, entry_id)
            origin.caller.require_own(owner_keys(state, entry.made_by), "withdraw only the entries that it made")
            if entry.state == "booked":
                message = f"It has been booked already, as {entry.booking}. Cancel that if you do not want it."
                raise Conflict("already_booked", message)
            if entry.state == "waiting":
                yield WaitlistLeft(entry=entry.id, state="withdrawn")

        await self.context.change(origin, entry_id, decide)
        return await self.get(origin.caller, entry_id)

    async def get(self, caller: Caller, entry_id: str) -> EntryView:
        return self._view(self._visible_to(caller, entry_id))

    async def find(
        self, caller: Caller, tenant: str | None, waiting: bool | None, after: str | None, limit: int
    ) -> list[EntryView]:
        """Returns the entries that match, the newest first."""
        require_tenant(self.state, tenant := caller.scope(tenant, for_members=True))
        order = attrgetter("made_at", "place", "id")
        last = order(self._visible_to(caller, after)) if after else None
        found = (
            entry
            for entry in all_entries(self.state)
            if caller.may_see(entry.terms.tenant, entry.terms.member) and tenant in (None, entry.terms.tenant)
            if waiting in (None, entry.state == "waiting") and (not last or order(entry) < last)
        )
        return list(map(self._view, sorted(found, key=order, reverse=True)[:limit]))

    def _join(
        self, caller: Caller, name: str, wanted: WaitlistRequest, state: LedgerState, now: datetime
    ) -> Planned[JoinPreview]:
        model = self.context.model_names.get(wanted.booking.model, wanted.booking.model)
        wanted = replace(wanted, booking=replace(wanted.booking, model=model))
        sale = self._bookings.sale(caller, now)
        if wanted.booking.seat:
            self._bookings.ask_for_profile(sale, wanted.booking)
        yield from join(sale, name, wanted)
        return join_preview(state, sale.catalog, self._visible_to(caller, name))

    def _visible_to(self, caller: Caller, entry_id: str) -> Entry:
        """Returns an entry. To a tenant or a member, the entry of another does not exist."""
        ended = self.state[ENDED_ENTRIES].get(entry_id)
        entry = ended.value if ended else self.state[WAITING].get(entry_id)
        if entry is None or not caller.may_see(entry.terms.tenant, entry.terms.member):
            raise NotFound("entry_not_found", f"The waitlist has no entry {entry_id[:80]!r}.")
        return entry

    def _view(self, entry: Entry) -> EntryView:
        return entry_view(self.state, entry, self.context.waitlist.hindrance(entry.id))
