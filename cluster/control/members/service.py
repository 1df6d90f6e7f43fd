"""The member service adds, changes, removes and lists a tenant's members, one at a time or from a roster."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any

from cluster.common.errors import Conflict
from cluster.common.ids import new_id
from cluster.control.bookings.service import BookingService
from cluster.control.common import bodies
from cluster.control.common.accounts import find_tenant
from cluster.control.common.confirmations import Planned, code_for, confirmed
from cluster.control.common.service import Service, ServiceContext
from cluster.control.keys.decisions import find_member, require_few_keys
from cluster.control.keys.records import KEYS, Key, KeyIndex
from cluster.control.members.decisions import Enrolment, bookings_only_for, remove
from cluster.control.members.terms import MemberTerms, Roster
from cluster.control.members.views import (
    MemberView,
    RemovalPreview,
    RosterPreview,
    RosterView,
    changed_fields,
    member_view,
)
from cluster.ledger.state import Events, LedgerState
from cluster.protocol.callers import Caller, ChangeContext, member_id


class MemberService(Service):
    def __init__(self, context: ServiceContext, bookings: BookingService) -> None:
        super().__init__(context)
        self._bookings = bookings

    async def page_body(self, tenant: str, only: str | None) -> bytes:
        """Lists a tenant's members in order of name, or `only` one."""
        find_tenant(self.state, tenant)
        members = sorted(self.state[KeyIndex].members[tenant].values(), key=lambda member: member.id)
        now = self.context.clock()
        return await bodies.as_page(member_view(self.state, one, now) for one in members if only in (None, one.member))

    async def add(self, origin: ChangeContext, tenant: str, terms: MemberTerms) -> MemberView:
        """Adds a member. Their first key is in the answer only the first time, and not for a repeated request."""
        secret = None

        def decide(state: LedgerState, now: datetime) -> Events:
            nonlocal secret
            secret = yield from self._enrolment(origin.caller, tenant, now).add(terms)
            require_few_keys(state, origin.caller, now)

        await self.context.change(origin, terms.member, decide)
        return self._view(tenant, terms.member, secret)

    async def change(self, origin: ChangeContext, tenant: str, member: str, changes: Mapping[str, Any]) -> MemberView:
        def decide(state: LedgerState, now: datetime) -> Events:
            return self._enrolment(origin.caller, tenant, now).change(find_member(state, tenant, member), changes)

        await self.context.change(origin, member, decide)
        async with self.context.leases.recalled(tenant):  # The gateways' leases were cut from the old budget.
            return self._view(tenant, member)

    async def preview_removal(self, caller: Caller, tenant: str, member: str) -> RemovalPreview:
        return self._preview(caller, partial(self._remove_one, caller, tenant, member))

    async def remove(
        self, origin: ChangeContext, tenant: str, member: str, confirmation: str | None = None
    ) -> MemberView:
        plan = partial(self._remove_one, origin.caller, tenant, member)
        await self.context.change(origin, member, confirmed(plan, confirmation))
        return self._view(tenant, member)

    async def preview_import(self, caller: Caller, tenant: str, roster: Roster) -> RosterPreview:
        return self._preview(caller, partial(self._import, caller, tenant, roster, {}))

    async def import_roster(
        self, origin: ChangeContext, tenant: str, roster: Roster, confirmation: str | None = None
    ) -> RosterView:
        secrets: dict[str, str] = {}
        done: RosterPreview | None = None

        def plan(state: LedgerState, now: datetime) -> Planned[RosterPreview]:
            nonlocal done
            done = yield from self._import(origin.caller, tenant, roster, secrets, state, now)
            return done

        attempt = new_id("import")
        if await self.context.change(origin, attempt, confirmed(plan, confirmation)) != attempt or done is None:
            message = "This roster was imported, and its keys cannot be shown again. Remove the members to start over."
            raise Conflict("already_imported", message)
        rows = [(member, self.state[KEYS][member_id(tenant, member)].name, secrets[member]) for member in done.added]
        keys_csv = bodies.csv_text([("member", "name", "key"), *rows]) if rows else None
        async with self.context.leases.recalled(tenant):
            return RosterView(**vars(done), keys_csv=keys_csv)

    def _import(
        self, caller: Caller, tenant: str, roster: Roster, secrets: dict[str, str], state: LedgerState, now: datetime
    ) -> Planned[RosterPreview]:
        """Plans an import, and puts the keys of the new members into `secrets`."""
        enrolment = self._enrolment(caller, tenant, now)
        before, changed = enrolment.present(), {}
        for terms in roster.people:
            if not (old := before.get(terms.member)):
                secrets[terms.member] = yield from enrolment.add(terms)
                continue
            # Course systems each write a name in their own way, so one that is known stays.
            yield from enrolment.change(old, {**terms.changes, **({"name": old.name} if old.name else {})})
            if (new := state[KEYS][old.id]) != old:
                changed[terms.member] = changed_fields(member_view(state, old, now), member_view(state, new, now))
        after, listed = enrolment.present(), {terms.member for terms in roster.people}
        added = sorted(listed - before.keys())
        absent = sorted(name for name, member in before.items() if name not in listed and not member.is_admin)
        removed = absent if roster.remove_absent else []
        ended = yield from self._remove(caller, [before[name] for name in removed], now)
        require_few_keys(state, caller, now)
        terms_shown = sorted((one.member, sorted(one.changes.items())) for one in roster.people)
        return RosterPreview(
            **vars(ended) | {"confirmation": code_for(terms_shown, added, changed, removed, ended.confirmation)},
            column=roster.column,
            added=added,
            changed=changed,
            unchanged=len(listed) - len(added) - len(changed),
            admins=[
                name for name, one in after.items() if one.is_admin and not (name in before and before[name].is_admin)
            ],
            absent=absent,
            removed=removed,
        )

    def _remove_one(
        self, caller: Caller, tenant: str, member: str, state: LedgerState, now: datetime
    ) -> Planned[RemovalPreview]:
        caller.require_admin()
        return self._remove(caller, [find_member(state, tenant, member)], now)

    def _remove(self, caller: Caller, members: Sequence[Key], now: datetime) -> Planned[RemovalPreview]:
        cancelled = yield from self._bookings.cancel_all(caller, bookings_only_for(self.state, members), now)
        keys = yield from remove(self.state, members)
        return RemovalPreview(
            **dict(cancelled) | {"confirmation": code_for(keys, cancelled.confirmation)}, keys=len(keys)
        )

    def _enrolment(self, caller: Caller, tenant: str, now: datetime) -> Enrolment:
        context = self.context
        return Enrolment(self.state, caller, tenant, context.model_names, context.config.gateway.made_keys, now)

    def _view(self, tenant: str, member: str, secret: str | None = None) -> MemberView:
        return member_view(self.state, self.state[KEYS][member_id(tenant, member)], self.context.clock(), secret)
