"""Takes over another gateway's tenants, and its keys by their hashes, so that its clients keep their secrets.

An import only adds what is missing and ends the keys that were blocked there. So it can be repeated, and undoes nothing
that the operator has changed since.
"""

from collections.abc import Generator, Mapping, Sequence
from datetime import datetime
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from cluster.common.ids import new_id
from cluster.control.common.accounts import TENANTS
from cluster.control.common.confirmations import Planned, Preview, code_for, confirmed
from cluster.control.common.service import Service
from cluster.control.keys.decisions import create_key, limit_key, plan_revocation, resolved, revoke
from cluster.control.keys.records import KEYS, Key, KeyCreated
from cluster.control.members.decisions import Enrolment
from cluster.control.members.terms import MemberTerms
from cluster.control.tenants import change_tenant, create_tenant
from cluster.ledger.records import Event
from cluster.ledger.state import LedgerState
from cluster.protocol.callers import Caller, ChangeContext, member_id

Outcome = Literal["created", "unchanged", "revoked", "blocked", "expired", "no_models", "no_tenant"]
_Step = Generator[Event, None, Outcome]


class ImportedTenant(NamedTuple):
    name: str
    credit_nanos: int | None
    settings: Mapping[str, Any]


class ImportedKey(NamedTuple):
    tenant: str
    sha256: str
    name: str | None
    is_blocked: bool
    limits: Mapping[str, Any]
    member: MemberTerms | None = None
    """The key is this member's, who is added on these terms if they are new."""


class ImportView(BaseModel):
    """Each list has an outcome for each item that was sent, in the same order."""

    tenants: list[Outcome]
    keys: list[Outcome]


class ImportPreview(ImportView, Preview):
    pass


class ImportService(Service):
    async def preview(
        self, caller: Caller, tenants: Sequence[ImportedTenant], keys: Sequence[ImportedKey]
    ) -> ImportPreview:
        return self._preview(caller, partial(self._plan, caller, tenants, keys))

    async def apply(
        self,
        origin: ChangeContext,
        tenants: Sequence[ImportedTenant],
        keys: Sequence[ImportedKey],
        confirmation: str | None = None,
    ) -> ImportView:
        # This is what a request that repeats an Idempotency-Key is told.
        done = ImportView(tenants=["unchanged"] * len(tenants), keys=["unchanged"] * len(keys))

        def plan(state: LedgerState, now: datetime) -> Planned[ImportPreview]:
            nonlocal done
            done = yield from self._plan(origin.caller, tenants, keys, state, now)
            return done

        await self.context.change(origin, "import", confirmed(plan, confirmation))
        return done

    def _plan(
        self,
        caller: Caller,
        tenants: Sequence[ImportedTenant],
        keys: Sequence[ImportedKey],
        state: LedgerState,
        now: datetime,
    ) -> Planned[ImportPreview]:
        of_tenants, of_keys, by_hash = [], [], {key.sha256: key for key in state[KEYS].values()}
        for tenant in tenants:
            of_tenants.append((yield from self._add_tenant(state, tenant)))
        for key in keys:
            if known := by_hash.get(key.sha256):
                of_keys.append((yield from _end_if_blocked(state, caller, known, key)))
            else:
                of_keys.append((yield from self._add_key(state, caller, key, now)))
        return ImportPreview(tenants=of_tenants, keys=of_keys, confirmation=code_for(of_tenants, of_keys))

    def _add_tenant(self, state: LedgerState, tenant: ImportedTenant) -> _Step:
        if tenant.name in state[TENANTS]:
            return "unchanged"
        if (models := self._served(tenant.settings.get("models"))) == ():
            return "no_models"
        yield from create_tenant(state, tenant.name, tenant.credit_nanos)
        yield from change_tenant(state, tenant.name, {**tenant.settings, "models": models}, self.context.model_names)
        return "created"

    def _add_key(self, state: LedgerState, caller: Caller, key: ImportedKey, now: datetime) -> _Step:
        if key.is_blocked:
            return "blocked"
        if (expires_at := key.limits.get("expires_at")) and expires_at <= now:
            return "expired"
        if not (tenant := state[TENANTS].get(key.tenant)) or tenant.archived_at:
            return "no_tenant"
        parent = member_id(key.tenant, key.member.member) if key.member else None
        if key.member and parent not in state[KEYS]:
            if (own := self._served(key.member.changes.get("models"), tenant.models)) == ():
                return "no_models"
            terms = key.member._replace(changes={**key.member.changes, "models": own})
            yield from Enrolment(state, caller, key.tenant, self.context.model_names, 0, now).add_without_key(terms)
        if (member := state[KEYS].get(parent or "")) and member.revoked_at:
            return "blocked"
        if (models := self._served(key.limits.get("models"), tenant.models, member.models if member else None)) == ():
            return "no_models"
        made = KeyCreated(key=new_id("key"), tenant=key.tenant, sha256=key.sha256, name=key.name, maker=parent)
        yield from create_key(state, caller, made, 0, now)
        limits = {**key.limits, "models": models}
        yield from limit_key(state, state[KEYS][made.key], limits, self.context.model_names, now)
        return "created"

    def _served(self, patterns: Sequence[str] | None, *bounds: Sequence[str] | None) -> tuple[str, ...] | None:
        """Returns the names here that the patterns match, and whose models all `bounds` allow. None stands for all."""
        if patterns is None:
            return None
        names = self.context.model_names
        allowed = set(names.values()).intersection(*(resolved(names, bound) for bound in bounds if bound))
        return tuple(n for n in names if names[n] in allowed and any(fnmatchcase(n, one) for one in patterns))


def _end_if_blocked(state: LedgerState, caller: Caller, known: Key, key: ImportedKey) -> _Step:
    if not (key.is_blocked and known.tenant) or known.revoked_at:
        return "unchanged"
    yield from revoke(known, plan_revocation(state, caller, known.id, keep_made=False))
    return "revoked"
