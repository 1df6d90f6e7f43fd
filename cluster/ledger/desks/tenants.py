"""Tenants and keys."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from cluster.ledger.books import Books
from cluster.ledger.callers import Ask, new_id, new_secret, sha256
from cluster.ledger.decisions import keys, tenants
from cluster.ledger.desks.desk import Desk
from cluster.ledger.records import Event, KeyCreated, Role
from cluster.ledger.views.tenants import KeyView, TenantView, key_view, tenant_view


class TenantDesk(Desk):
    async def create_tenant(self, ask: Ask, name: str, credit_nanos: int | None, **terms: Any) -> TenantView:
        await self._change(ask, name, lambda books, now: tenants.create_tenant(books, name, credit_nanos, terms))
        return await self.tenant(name)

    async def add_credit(self, ask: Ask, name: str, nanos: int) -> TenantView:
        await self._change(ask, name, lambda books, now: tenants.add_credit(books, name, nanos))
        return await self.tenant(name)

    async def change_tenant(self, ask: Ask, name: str, **changes: Any) -> TenantView:
        await self._change(ask, name, lambda books, now: tenants.change_tenant(books, name, changes))
        async with self._recalled(name):  # leases were cut from the budget as it was
            return await self.tenant(name)

    async def tenant(self, name: str) -> TenantView:
        return tenant_view(self._books, tenants.find_tenant(self._books, name), self._clock())

    async def tenants(self) -> list[TenantView]:
        return [tenant_view(self._books, tenant, self._clock()) for tenant in self._books.tenants.values()]

    async def create_key(
        self, ask: Ask, tenant: str | None, name: str | None, role: Role = "tenant", **limits: Any
    ) -> KeyView:
        secret, maker = new_secret(), ask.caller.key if ask.caller.tenant else None
        key = KeyCreated(key=new_id("key"), tenant=tenant, sha256=sha256(secret), name=name, role=role, maker=maker)
        for model in limits.get("models") or ():
            ask.caller.require_model(model)

        def decide(books: Books, now: datetime) -> Iterator[Event]:
            yield from keys.create_key(books, key, self._config.gateway.made_keys, now)
            yield from keys.limit_key(books.keys[key.key], limits, self._catalog.models, now)

        key_id = await self._change(ask, key.key, decide)
        return self._key_view(key_id, secret if key_id == key.key else None)

    async def limit_key(self, ask: Ask, key_id: str, limits: Mapping[str, Any]) -> KeyView:
        def decide(books: Books, now: datetime) -> Iterator[Event]:
            return keys.limit_key(keys.find_key(books, ask.caller, key_id), limits, self._catalog.models, now)

        await self._change(ask, key_id, decide)
        async with self._recalled(self._books.keys[key_id].tenant or ""):
            return self._key_view(key_id)

    async def revoke_key(self, ask: Ask, key_id: str) -> KeyView:
        await self._change(ask, key_id, lambda books, now: keys.revoke_key(books, ask.caller, key_id))
        return self._key_view(key_id)

    async def keys(self, tenant: str | None, role: Role = "tenant") -> list[KeyView]:
        self._require_tenant(tenant)
        found = (key for key in self._books.keys.values() if key.role == role and tenant in (None, key.tenant))
        return [self._key_view(key.id) for key in found]

    def _key_view(self, key_id: str, secret: str | None = None) -> KeyView:
        return key_view(self._books, self._books.keys[key_id], self._clock(), secret)
