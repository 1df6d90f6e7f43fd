"""The key service makes, limits, revokes and lists keys."""

from collections.abc import Mapping
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Any

from cluster.common.event_loop import in_slices
from cluster.common.ids import new_id, new_secret
from cluster.control.common import bodies
from cluster.control.common.accounts import require_tenant
from cluster.control.common.confirmations import Planned, confirmed
from cluster.control.common.service import Service
from cluster.control.keys.decisions import (
    create_key,
    find_key,
    limit_key,
    parent_for,
    plan_revocation,
    require_few_keys,
    revoke,
)
from cluster.control.keys.records import KEYS, KeyCreated
from cluster.control.keys.views import KeyView, KeyViews, MadeKeys, RevocationPreview, RevokedKeyView
from cluster.ledger.state import Events, LedgerState
from cluster.protocol.callers import OPERATOR, Caller, ChangeContext, sha256
from cluster.protocol.records import Role

KEYS_IN_A_PAGE = 10_000
"""Revoked keys are kept for ever, so only paging bounds the size of an answer."""


class KeyService(Service):
    async def create(
        self,
        origin: ChangeContext,
        tenant: str | None,
        name: str | None,
        role: Role = "tenant",
        member: str | None = None,
        **limits: Any,
    ) -> KeyView:
        """Makes a key. Its secret is in the answer only the first time, and not for a repeated request."""
        secret, made = new_secret(), new_id("key")
        for model in limits.get("models") or ():
            origin.caller.require_model(self.context.model_names.get(model, model))

        def decide(state: LedgerState, now: datetime) -> Events:
            parent = parent_for(state, origin.caller, tenant, member)
            key = KeyCreated(key=made, tenant=tenant, sha256=sha256(secret), name=name, role=role, maker=parent)
            yield from create_key(state, origin.caller, key, self.context.config.gateway.made_keys, now)
            yield from limit_key(state, state[KEYS][key.key], limits, self.context.model_names, now)
            require_few_keys(state, origin.caller, now)

        key_id = await self.context.change(origin, made, decide)
        return self._views(origin.caller).of(self.state[KEYS][key_id], secret if key_id == made else None)

    async def set_limits(self, origin: ChangeContext, key_id: str, limits: Mapping[str, Any]) -> KeyView:
        def decide(state: LedgerState, now: datetime) -> Events:
            return limit_key(state, find_key(state, origin.caller, key_id), limits, self.context.model_names, now)

        await self.context.change(origin, key_id, decide)
        async with self.context.leases.recalled(self.state[KEYS][key_id].tenant or ""):
            return self._views(origin.caller).of(self.state[KEYS][key_id])

    async def preview_revocation(self, caller: Caller, key_id: str, *, keep_made: bool = False) -> RevocationPreview:
        return self._preview(caller, partial(self._revoke, caller, key_id, keep_made))

    async def revoke(
        self, origin: ChangeContext, key_id: str, confirmation: str | None = None, *, keep_made: bool = False
    ) -> RevokedKeyView:
        done = MadeKeys(ended=[], kept=[])  # This is what a repeated request is told.

        def plan(state: LedgerState, now: datetime) -> Planned[RevocationPreview]:
            nonlocal done
            done = yield from self._revoke(origin.caller, key_id, keep_made, state, now)
            return done

        await self.context.change(origin, key_id, confirmed(plan, confirmation))
        key = self._views(origin.caller).of(self.state[KEYS][key_id])
        return RevokedKeyView(**vars(key), ended=done.ended, kept=done.kept)

    async def find(
        self, tenant: str | None, role: Role = "tenant", caller: Caller = OPERATOR, after: str | None = None
    ) -> list[KeyView]:
        """Returns a page of keys, with one more than a page holds if there are more."""
        require_tenant(self.state, tenant)
        known = self.state[KEYS]
        first = list(known).index(find_key(self.state, caller, after).id) + 1 if after else 0
        later = islice(known.values(), first, None)
        visible = (key for key in later if not key.is_member and caller.may_see(key.tenant, key.member))
        found = [key for key in visible if key.role == role and tenant in (None, key.tenant)]
        views = self._views(caller)
        return [views.of(key) async for key in in_slices(found[: KEYS_IN_A_PAGE + 1])]

    async def page_body(self, tenant: str | None, role: Role, caller: Caller, after: str | None) -> bytes:
        found = await self.find(tenant, role, caller, after)
        return await bodies.as_page(found[:KEYS_IN_A_PAGE], has_more=len(found) > KEYS_IN_A_PAGE)

    def _revoke(
        self, caller: Caller, key_id: str, keep_made: bool, state: LedgerState, now: datetime
    ) -> Planned[RevocationPreview]:
        planned = plan_revocation(state, caller, key_id, keep_made=keep_made)
        shown = self._views(caller).preview(key_id, planned)
        yield from revoke(state[KEYS][key_id], planned)
        return shown

    def _views(self, caller: Caller) -> KeyViews:
        return KeyViews(self.state, caller, self.context.model_names, self.context.config.oidc, self.context.clock())
