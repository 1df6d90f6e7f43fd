"""Tenants and keys."""

from collections.abc import Generator, Iterator, Mapping
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Any

from cluster.common.event_loop import in_slices
from cluster.common.ids import new_id, new_secret
from cluster.ledger import bodies
from cluster.ledger.decisions import keys, revocation, tenants
from cluster.ledger.decisions.confirmations import confirmed, rehearse
from cluster.ledger.desks.desk import Desk
from cluster.ledger.records import Event, KeyCreated
from cluster.ledger.state import LedgerState
from cluster.ledger.views.keys import KeyView, KeyViews, MadeKeys, RevocationPreview, RevokedKeyView
from cluster.ledger.views.tenants import TenantView, tenant_view
from cluster.protocol.callers import OPERATOR, Caller, ChangeContext, sha256
from cluster.protocol.records import Role

KEYS_IN_A_PAGE = 10_000
"""Revoked keys are kept for ever, so their number has no other bound."""


class TenantDesk(Desk):
    async def create_tenant(self, ask: ChangeContext, name: str, credit_nanos: int | None, **terms: Any) -> TenantView:
        await self._change(ask, name, lambda books, now: tenants.create_tenant(books, name, credit_nanos, terms))
        return await self.tenant(name)

    async def add_credit(self, ask: ChangeContext, name: str, nanos: int) -> TenantView:
        await self._change(ask, name, lambda books, now: tenants.add_credit(books, name, nanos))
        return await self.tenant(name)

    async def change_tenant(self, ask: ChangeContext, name: str, **changes: Any) -> TenantView:
        await self._change(ask, name, lambda books, now: tenants.change_tenant(books, name, changes))
        async with self._recalled(name):  # leases were cut from the budget as it was
            return await self.tenant(name)

    async def tenant(self, name: str) -> TenantView:
        return tenant_view(self._books, tenants.find_tenant(self._books, name), self._clock())

    async def tenants_body(self) -> bytes:
        books, now = self._books, self._clock()
        return await bodies.as_page(tenant_view(books, books.tenants[name], now) for name in list(books.tenants))

    async def create_key(
        self, ask: ChangeContext, tenant: str | None, name: str | None, role: Role = "tenant", **limits: Any
    ) -> KeyView:
        secret, maker = new_secret(), ask.caller.key if ask.caller.tenant else None
        key = KeyCreated(key=new_id("key"), tenant=tenant, sha256=sha256(secret), name=name, role=role, maker=maker)
        for model in limits.get("models") or ():
            ask.caller.require_model(model)

        def decide(books: LedgerState, now: datetime) -> Iterator[Event]:
            yield from keys.create_key(books, ask.caller, key, self._config.gateway.made_keys, now)
            yield from keys.limit_key(books, books.keys[key.key], limits, self._catalog.models, now)

        key_id = await self._change(ask, key.key, decide)
        return self._key_views(ask.caller).of(self._books.keys[key_id], secret if key_id == key.key else None)

    async def limit_key(self, ask: ChangeContext, key_id: str, limits: Mapping[str, Any]) -> KeyView:
        def decide(books: LedgerState, now: datetime) -> Iterator[Event]:
            return keys.limit_key(books, keys.find_key(books, ask.caller, key_id), limits, self._catalog.models, now)

        await self._change(ask, key_id, decide)
        async with self._recalled(self._books.keys[key_id].tenant or ""):
            return self._key_views(ask.caller).of(self._books.keys[key_id])

    async def preview_revocation(self, caller: Caller, key_id: str, *, keep_made: bool = False) -> RevocationPreview:
        return rehearse(partial(self._revoke, caller, key_id, keep_made), self._books, self._clock(), caller.key)

    async def revoke_key(
        self, ask: ChangeContext, key_id: str, confirmation: str | None = None, *, keep_made: bool = False
    ) -> RevokedKeyView:
        done = MadeKeys(ended=[], kept=[])  # which is what a repeated request is told

        def plan(books: LedgerState, now: datetime) -> Generator[Event, None, RevocationPreview]:
            nonlocal done
            done = yield from self._revoke(ask.caller, key_id, keep_made, books, now)
            return done

        await self._change(ask, key_id, confirmed(plan, confirmation))
        key = self._key_views(ask.caller).of(self._books.keys[key_id])
        return RevokedKeyView(**vars(key), ended=done.ended, kept=done.kept)

    async def keys(
        self, tenant: str | None, role: Role = "tenant", caller: Caller = OPERATOR, after: str | None = None
    ) -> list[KeyView]:
        """One more than a page holds, if there are more."""
        self._require_tenant(tenant)
        known = self._books.keys
        first = list(known).index(keys.find_key(self._books, caller, after).id) + 1 if after else 0
        found = [
            key for key in islice(known.values(), first, None) if key.role == role and tenant in (None, key.tenant)
        ]
        views = self._key_views(caller)
        return [views.of(key) async for key in in_slices(found[: KEYS_IN_A_PAGE + 1])]

    async def keys_body(self, tenant: str | None, role: Role, caller: Caller, after: str | None) -> bytes:
        found = await self.keys(tenant, role, caller, after)
        return await bodies.as_page(found[:KEYS_IN_A_PAGE], has_more=len(found) > KEYS_IN_A_PAGE)

    def _revoke(
        self, caller: Caller, key_id: str, keep_made: bool, books: LedgerState, now: datetime
    ) -> Generator[Event, None, RevocationPreview]:
        planned = revocation.plan(books, caller, key_id, keep_made=keep_made)
        shown = self._key_views(caller).preview(key_id, planned)
        yield from revocation.revoke(books.keys[key_id], planned)
        return shown

    def _key_views(self, caller: Caller) -> KeyViews:
        return KeyViews(self._books, caller, self._catalog.models, self._config.oidc, self._clock())
