"""A sign-in lets a browser act as one key, for a while, and only while that key works.

A person who comes by OpenID Connect is given a key of their own, which their limits, usage and audit entries then go
by. The secrets of keys and cookies stay with the gateway, which passes on only their hashes.
"""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any, Literal, NamedTuple

from pydantic import Field

from cluster.common.errors import Forbidden, Unauthenticated
from cluster.common.ids import new_secret
from cluster.common.units import Instant
from cluster.config.schema import OidcConfig
from cluster.control.common.accounts import TENANTS, open_tenant
from cluster.control.common.service import Service
from cluster.control.keys.decisions import copy_limits, effective_scope, require_working
from cluster.control.keys.records import KEYS, Key, KeyCreated, KeyIndex, describe_key
from cluster.control.members.terms import folded
from cluster.ledger.schema import Feature, Summary
from cluster.ledger.state import Decide, Events, LedgerState, TableSpec
from cluster.protocol.callers import (
    OPERATOR,
    WRONG_KEY,
    Caller,
    ChangeContext,
    Person,
    member_id,
    require_unexpired,
    sha256,
)
from cluster.protocol.records import Role, Stored

SIGN_IN_LASTS = timedelta(hours=12)
MOST_FOR_A_KEY = 100

# Records


class SignedIn(Stored):
    type: Literal["signed_in"] = "signed_in"
    sha256: str
    """The cookie is stored only as its SHA-256."""
    key: str
    expires_at: Instant
    boot: str | None = None
    """If the key lasts only as long as one start of Slotbook, that start is named here."""
    groups: tuple[str, ...] = ()
    """Only those of the person's groups that the configuration named are kept."""
    claims: Mapping[str, str] = Field(default={})
    """So are only those other claims that a grant went by."""


class SignedOut(Stored):
    type: Literal["signed_out"] = "signed_out"
    sha256: str
    key: str


SIGN_INS = TableSpec("sign_ins", str, SignedIn)


def _apply(state: LedgerState, event: SignedIn | SignedOut, at: datetime, author: str) -> None:
    if isinstance(event, SignedIn):
        for expired in [one.sha256 for one in state[SIGN_INS].values() if one.expires_at <= at]:
            state[SIGN_INS].put(expired, None)
    state[SIGN_INS].put(event.sha256, event if isinstance(event, SignedIn) else None)


def _summarize(event: SignedIn | SignedOut, state: LedgerState, *_: object) -> Summary:
    if isinstance(event, SignedOut):
        return event.key, f"Ended a sign-in of {describe_key(state, event.key)}"
    by_provider = event.key in state[KEYS] and state[KEYS][event.key].subject
    return event.key, f"Signed in {'by OpenID Connect' if by_provider else 'with a key'}"


FEATURE = Feature(SignedIn | SignedOut, _apply, [SIGN_INS], _summarize)

# Decisions


def _begin(state: LedgerState, now: datetime, cookie_sha256: str, key: str, **terms: Any) -> Events:
    """Begins a sign-in. Past the bound the key's oldest ends, since most are in browsers that were closed long ago."""
    others = [other for other in state[SIGN_INS].values() if other.key == key and other.expires_at > now]
    for oldest in sorted(others, key=lambda other: other.expires_at, reverse=True)[MOST_FOR_A_KEY - 1 :]:
        yield from _end(state, oldest.sha256)
    yield SignedIn(sha256=cookie_sha256, key=key, expires_at=now + SIGN_IN_LASTS, **terms)


def _end(state: LedgerState, cookie_sha256: str) -> Events:
    if sign_in := state[SIGN_INS].get(cookie_sha256):
        yield SignedOut(sha256=cookie_sha256, key=sign_in.key)


class _Granted(NamedTuple):
    role: Role
    tenant: str | None
    maker: str | None
    """The id of the member as whom the person acts."""


def _granted(state: LedgerState, oidc: OidcConfig, person: Person) -> _Granted | None:
    """Returns what the first grant that applies gives a person. One for an archived tenant does not apply."""
    claims = {**person.claims, "sub": person.subject}
    for grant in (grant for grant in oidc.grants if grant.names(claims, person.groups)):
        if grant.member_claim:
            member = state[KEYS].get(member_id(grant.tenant or "", folded(claims.get(grant.member_claim, ""))))
            if member and not member.revoked_at:
                return _Granted(grant.role, grant.tenant, member.id)
        elif not (tenant := state[TENANTS].get(grant.tenant or "")) or not tenant.archived_at:
            return _Granted(grant.role, grant.tenant, None)
    return None


def _key_for(state: LedgerState, oidc: OidcConfig, person: Person, secret_sha256: str) -> KeyCreated:
    """Returns a person's key, which may exist already.

    Its id follows from whose it is, so that two sign-ins at once make only one key.
    """
    if not (granted := _granted(state, oidc, person)):
        if person.groups_withheld:
            raise Forbidden("groups_withheld", "The identity provider withheld your groups, since you are in too many.")
        raise Forbidden("no_role", "You have no role here. Ask the operator for one.")
    identity = {"issuer": oidc.issuer, "subject": person.subject, **granted._asdict()}
    revoked = sum(key.revoked_at is not None for key in _keys_of(state, identity))
    whose = (oidc.issuer, person.subject, granted.role, granted.maker or granted.tenant)
    key_id = f"key_{sha256(repr((*whose, revoked)))[:16]}"
    return KeyCreated.model_validate({"key": key_id, "sha256": secret_sha256, "name": person.name, **identity})


def _provide_key(state: LedgerState, key: KeyCreated, now: datetime) -> Events:
    """Creates a person's key unless it exists, and refuses one that does not work.

    A key that follows a revoked one inherits its limits, so an expiry keeps a person out until the operator lifts it.
    """
    if key.key not in state[KEYS]:
        if key.tenant:
            open_tenant(state, key.tenant)
        if key.maker:
            _require_unclaimed(state, require_working(state, key.maker))
        earlier = _keys_of(state, key.model_dump(include={"issuer", "subject", "role", "tenant", "maker"}))
        yield key
        if earlier:
            yield from copy_limits(earlier[-1], state[KEYS][key.key])
    require_unexpired(effective_scope(state, require_working(state, key.key))[0], now)


def _require_unclaimed(state: LedgerState, member: Key) -> None:
    """A member stays with the first person who signs in as them, since an address or a login can pass to another."""
    if any(key.subject and not key.revoked_at for key in state[KeyIndex].children[member.id].values()):
        raise Forbidden("member_taken", "Somebody else has signed in as this member. Ask an admin.")


def end_unmapped(state: LedgerState, oidc: OidcConfig | None) -> Events:
    """Ends the sign-ins of people who no longer have their role. They stay ended even if the grant comes back."""
    for sign_in in [one for one in state[SIGN_INS].values() if not is_mapped(state, one, oidc)]:
        yield from _end(state, sign_in.sha256)


def is_mapped(state: LedgerState, sign_in: SignedIn, oidc: OidcConfig | None) -> bool:
    if not (key := state[KEYS].get(sign_in.key)) or key.subject is None:
        return True
    person = Person(key.subject, "", sign_in.groups, sign_in.claims)
    granted = _granted(state, oidc, person) if oidc and oidc.issuer == key.issuer else None
    return granted == (key.role, key.tenant, key.maker)


def _keys_of(state: LedgerState, identity: Mapping[str, Any]) -> list[Key]:
    keys = state[KeyIndex].of_subject.get(identity["subject"], {}).values()
    return [key for key in keys if all(getattr(key, name) == value for name, value in identity.items())]


# Service


class SignInService(Service):
    async def with_key(self, key_sha256: str, cookie_sha256: str) -> Caller:
        if not (caller := self.context.callers().get(key_sha256)):
            raise Unauthenticated(*WRONG_KEY)
        boot = self.context.boot.id if caller == OPERATOR else None
        await self._change(caller, lambda state, now: _begin(state, now, cookie_sha256, caller.key, boot=boot))
        return caller

    async def with_oidc(self, issuer: str, person: Person, cookie_sha256: str) -> None:
        if not (oidc := self.context.config.oidc) or oidc.issuer != issuer:
            raise Unauthenticated("oidc_expired", "The identity provider was changed meanwhile. Begin again.")
        key = _key_for(self.state, oidc, person, sha256(new_secret()))

        def decide(state: LedgerState, now: datetime) -> Events:
            yield from _provide_key(state, key, now)
            yield from _begin(state, now, cookie_sha256, key.key, groups=person.groups, claims=person.claims)

        await self.context.change(ChangeContext(Caller(key.key)), key.key, decide)

    async def sign_out(self, caller: Caller, cookie_sha256: str) -> None:
        await self._change(caller, lambda state, now: _end(state, cookie_sha256))

    async def _change(self, caller: Caller, decide: Decide) -> None:
        await self.context.change(ChangeContext(caller), caller.key, decide)
