"""Keys and their limits.

A key that a tenant makes is a part of the key that made it. So making one gains nothing that lending one's own key
would not, and whatever the operator does to a key holds for all that came of it.
"""

from collections.abc import Collection, Iterator, Mapping
from datetime import datetime, timedelta
from typing import Any

from cluster.common.errors import Conflict, Forbidden, Invalid, NotFound, Unauthenticated
from cluster.ledger import records
from cluster.ledger.decisions.tenants import find_tenant
from cluster.ledger.records import Event
from cluster.ledger.state import Key, LedgerState
from cluster.protocol.callers import OPERATOR, WRONG_KEY, Caller, RateLimits

_LIMITS_ON_USE = ("models", "monthly_nanos", *RateLimits._fields)
_TURNOVER = 4
"""Revoked keys are kept for ever, so in a day a key may make only this many times as many as it may have."""


def find_key(books: LedgerState, caller: Caller, key_id: str) -> Key:
    key = books.keys.get(key_id)
    if key is None or not caller.may_see(key.tenant):
        raise NotFound("key_not_found", f"There is no key with the id {key_id[:24]!r}.")
    return key


def create_key(
    books: LedgerState, caller: Caller, key: records.KeyCreated, most_made: int, now: datetime
) -> Iterator[Event]:
    if caller.key != OPERATOR.key:
        require_working(books, caller.key)
    if key.tenant is not None:
        find_tenant(books, key.tenant)
    if key.maker:
        _require_may_make(books, key.maker, most_made, now)
    yield key


def limit_key(
    books: LedgerState, key: Key, changes: Mapping[str, Any], models: Collection[str], now: datetime
) -> Iterator[Event]:
    """The limits that `changes` does not name stay as they are."""
    if (expires_at := changes.get("expires_at")) and expires_at <= now:
        raise Invalid("in_the_past", "The key would have expired already. Give a later time.", param="expires_at")
    for name in changes.get("models") or ():
        if name not in models:
            raise NotFound.model(name, models)
        if key.maker and (allowed := books.keys[key.maker].models) is not None and name not in allowed:
            message = f"The key that made it may use only {', '.join(allowed)}, so it could not use {name}."
            raise Invalid("invalid_value", message, param="models")
    if key.tenant is None and any(changes.get(name) is not None for name in _LIMITS_ON_USE):
        raise Invalid("invalid_value", "Only a tenant's key uses models, so the only limit of others is an expiry.")
    yield from _set_limits(key, changes)


def copy_limits(source: Key, key: Key) -> Iterator[Event]:
    return _set_limits(key, _limits_of(source))


def require_working(books: LedgerState, key_id: str) -> Key:
    """For what would outlast the key: the gateway may have let a request in just before it was revoked."""
    if not (key := books.keys.get(key_id)) or key.revoked_at:
        raise Unauthenticated(*WRONG_KEY)
    return key


def reach(books: LedgerState, key: Key) -> tuple[datetime | None, tuple[str, ...] | None]:
    """Until when it works and on which models, which is never beyond its maker."""
    maker = books.keys[key.maker] if key.maker else key
    expires_at = min(filter(None, (key.expires_at, maker.expires_at)), default=None)
    if key.models is None or maker.models is None:
        return expires_at, key.models or maker.models
    return expires_at, tuple(model for model in key.models if model in maker.models)


def callers(books: LedgerState) -> dict[str, Caller]:
    """By the SHA-256 of the key."""
    working = [key for key in books.keys.values() if not key.revoked_at]
    by_id: dict[str, Caller] = {}
    for key in sorted(working, key=lambda key: key.maker is not None):
        by_id[key.id] = _caller(books, key, by_id[key.maker] if key.maker else None)
    return {key.sha256: by_id[key.id] for key in working}


def _caller(books: LedgerState, key: Key, maker: Caller | None) -> Caller:
    tenant, (expires_at, models) = books.tenants.get(key.tenant or ""), reach(books, key)
    own_limits = RateLimits(key.requests_per_minute, key.tokens_per_minute, key.concurrency)
    return Caller(
        key.id,
        key.tenant,
        is_reader=key.role == "reader",
        expires_at=expires_at,
        models=None if models is None else frozenset(models),
        prepaid=bool(tenant and tenant.prepaid),
        tenant_has_budget=bool(tenant and tenant.monthly_nanos is not None),
        has_budget=key.monthly_nanos is not None,
        weight=tenant.weight if tenant else 1,
        rate_limits={**(maker.rate_limits if maker else {}), **({key.id: own_limits} if any(own_limits) else {})},
        parent=maker,
        is_person=key.subject is not None,
        name=key.name,
    )


def _limits_of(key: Key) -> dict[str, Any]:
    return {name: getattr(key, name) for name in ("expires_at", *_LIMITS_ON_USE)}


def _set_limits(key: Key, changes: Mapping[str, Any]) -> Iterator[Event]:
    if (changed := _limits_of(key) | dict(changes)) != _limits_of(key):
        yield records.KeyLimited.model_validate({"key": key.id, **changed})


def _made_by(books: LedgerState, maker: str) -> list[Key]:
    return [key for key in books.keys.values() if key.maker == maker]


def _require_may_make(books: LedgerState, maker: str, most: int, now: datetime) -> None:
    if not most:
        raise Forbidden("operator_key_required", "Here only the operator makes keys.")
    if books.keys[maker].maker:
        raise Forbidden("wrong_key", "A key that a tenant made cannot make others. Use the key that made it.")
    made = _made_by(books, maker)
    if sum(not key.revoked_at for key in made) >= most:
        raise Conflict("too_many_keys", f"This key may have made {most} keys at a time. Revoke one of them first.")
    if sum(now - key.created_at < timedelta(days=1) for key in made) >= _TURNOVER * most:
        raise Conflict("too_many_keys", f"This key may make {_TURNOVER * most} keys in a day. Try again tomorrow.")
