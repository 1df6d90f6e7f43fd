"""Sign-ins. Each acts as one key, for a while, and only while that key works.

A person who comes by OpenID Connect is given a key, by which limits, usage and the audit trail then go.
"""

from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta

from cluster.common.errors import Forbidden
from cluster.config.gateway import OidcConfig
from cluster.ledger.decisions import keys
from cluster.ledger.decisions.tenants import find_tenant
from cluster.ledger.records import Event, KeyCreated, SignedIn, SignedOut
from cluster.ledger.state import Key, LedgerState
from cluster.protocol.callers import Caller, Person, SignIn, require_unexpired, sha256

LASTS = timedelta(hours=12)
MOST_FOR_A_KEY = 100


def begin(books: LedgerState, new: SignedIn, now: datetime) -> Iterator[Event]:
    """Past the bound the oldest ends, since most are in browsers that were closed long ago."""
    others = [other for other in books.sign_ins.values() if other.key == new.key and other.expires_at > now]
    for oldest in sorted(others, key=lambda other: other.expires_at, reverse=True)[MOST_FOR_A_KEY - 1 :]:
        yield from end(books, oldest.sha256)
    yield new


def end(books: LedgerState, cookie_sha256: str) -> Iterator[Event]:
    if sign_in := books.sign_ins.get(cookie_sha256):
        yield SignedOut(sha256=cookie_sha256, key=sign_in.key)


def key_for(books: LedgerState, oidc: OidcConfig, person: Person, secret_sha256: str) -> KeyCreated:
    """It may exist already. Its id follows from whose it is, so that two sign-ins at once make one key."""
    if not (grant := oidc.grant_for(person.subject, person.groups)):
        raise Forbidden("no_role", "You have no role here. Ask the operator for one.")
    whose = {"issuer": oidc.issuer, "subject": person.subject, "role": grant.role, "tenant": grant.tenant}
    revoked = sum(key.revoked_at is not None for key in _keys_of(books, whose))
    key_id = f"key_{sha256(repr((*whose.values(), revoked)))[:16]}"
    return KeyCreated.model_validate({"key": key_id, "sha256": secret_sha256, "name": person.name, **whose})


def provide(books: LedgerState, key: KeyCreated, now: datetime) -> Iterator[Event]:
    """One that follows a revoked key has its limits, so an expiry keeps a person out until the operator lifts it."""
    if key.key not in books.keys:
        if key.tenant:
            find_tenant(books, key.tenant)
        earlier = _keys_of(books, key.model_dump(include={"issuer", "subject", "role", "tenant"}))
        yield key
        if earlier:
            yield from keys.copy_limits(earlier[-1], books.keys[key.key])
    require_unexpired(keys.require_working(books, key.key).expires_at, now)


def end_unmapped(books: LedgerState, oidc: OidcConfig | None) -> Iterator[Event]:
    """For good: they do not come back with the mapping."""
    for sign_in in [one for one in books.sign_ins.values() if not _is_mapped(books, one, oidc)]:
        yield from end(books, sign_in.sha256)


def standing(
    books: LedgerState, callers: Mapping[str, Caller], boot: str, oidc: OidcConfig | None
) -> dict[str, SignIn]:
    """By the SHA-256 of the cookie."""
    by_id = {caller.key: caller for caller in callers.values()}
    return {
        one.sha256: SignIn(by_id[one.key], one.expires_at)
        for one in books.sign_ins.values()
        if one.key in by_id and one.boot in (None, boot) and _is_mapped(books, one, oidc)
    }


def _is_mapped(books: LedgerState, sign_in: SignedIn, oidc: OidcConfig | None) -> bool:
    if not (key := books.keys.get(sign_in.key)) or key.subject is None:
        return True
    grant = oidc.grant_for(key.subject, sign_in.groups) if oidc and oidc.issuer == key.issuer else None
    return grant is not None and (grant.role, grant.tenant) == (key.role, key.tenant)


def _keys_of(books: LedgerState, whose: Mapping[str, object]) -> list[Key]:
    return [key for key in books.keys.values() if all(getattr(key, name) == value for name, value in whose.items())]
