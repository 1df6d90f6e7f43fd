"""These decisions make, limit and revoke keys.

A key that a tenant makes is a part of its parent. So making one gains nothing that lending one's own key would not, and
whatever the operator does to a key holds for all the keys that it made.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from operator import attrgetter
from typing import Any, NamedTuple

from cluster.common.errors import Conflict, Forbidden, Invalid, NotFound, Unauthenticated
from cluster.common.ids import new_id
from cluster.config.models import ModelConfig
from cluster.config.names import index_names
from cluster.control.common.accounts import TENANTS, Tenant, open_tenant
from cluster.control.keys.records import (
    KEYS,
    Key,
    KeyCreated,
    KeyIndex,
    KeyLimited,
    KeyRevoked,
    OperatorKeySet,
    owner_keys,
)
from cluster.ledger.records import Event
from cluster.ledger.state import Events, LedgerState
from cluster.protocol.callers import OPERATOR, WRONG_KEY, Caller, RateLimits, TenantTerms, member_id

_LIMITS_ON_USE = ("models", "monthly_nanos", *RateLimits._fields, "tags")
NO_LIMITS = dict.fromkeys(("expires_at", *_LIMITS_ON_USE))
_TURNOVER = 4
"""Revoked keys are kept for ever, so in one day a key may make only this many times as many as it may have."""
_MOST_OF_MEMBERS = 10_000
"""A tenant may give its members this many keys, counting those that were revoked within a day."""


def find_key(state: LedgerState, caller: Caller, key_id: str) -> Key:
    key = state[KEYS].get(key_id)
    if key is None or key.is_member or not caller.may_see(key.tenant, key.member):
        raise NotFound("key_not_found", f"There is no key with the id {key_id[:24]!r}.")
    return key


def find_member(state: LedgerState, tenant: str, member: str) -> Key:
    found = state[KEYS].get(member_id(tenant, member))
    if found is None or found.revoked_at:
        raise NotFound("member_not_found", f"{tenant} has no member named {member[:128]!r}.", param="member")
    return found


def parent_for(state: LedgerState, caller: Caller, tenant: str | None, member: str | None) -> str | None:
    """Returns the parent of a key that this caller makes. A member's is for that member, unless it names another."""
    if not tenant or not (member := member or caller.member):
        return caller.key if caller.tenant else None
    if member != caller.member:
        caller.require_admin()
    elif not caller.acts_as_member:
        raise Forbidden("wrong_key", "A member's key that has limits of its own cannot make others.")
    return find_member(state, tenant, member).id


def create_key(state: LedgerState, caller: Caller, key: KeyCreated, most_made: int, now: datetime) -> Events:
    """Creates a key. `most_made` is how many working keys one parent may have made."""
    if caller.key != OPERATOR.key:
        require_working(state, caller.key)
    if key.tenant is not None:
        open_tenant(state, key.tenant)
    if key.maker and caller.tenant:
        _require_may_make(state, key.maker, most_made, now)
    yield key


def require_few_keys(state: LedgerState, caller: Caller, now: datetime) -> None:
    """Refuses a change after which the members of the caller's tenant have too many keys. Every gateway holds them."""
    ends = state[KeyIndex].members_keys_end[caller.tenant]
    if len(ends) - bisect_right(ends, now - timedelta(days=1)) > _MOST_OF_MEMBERS:
        message = f"A tenant's members may have {_MOST_OF_MEMBERS} keys, with those revoked in the last day."
        raise Conflict("too_many_keys", message)


def limit_key(
    state: LedgerState, key: Key, changes: Mapping[str, Any], names: Mapping[str, str], now: datetime
) -> Events:
    """Changes a key's limits. Those that `changes` does not name stay as they are."""
    if (expires_at := changes.get("expires_at")) and expires_at <= now:
        raise Invalid("in_the_past", "The key would have expired already. Give a later time.", param="expires_at")
    for name in changes.get("models") or ():
        if name not in names:
            raise NotFound.model(name, names)
        if key.maker and not _within(names, [name], allowed := state[KEYS][key.maker].models or ()):
            message = (
                f"{key.member or 'The key that made it'} may use only {', '.join(allowed)}, so it could not use {name}."
            )
            raise Invalid("invalid_value", message, param="models")
        if key.tenant and not _within(names, [name], allowed := state[TENANTS][key.tenant].models or ()):
            message = f"{key.tenant} may use only {', '.join(allowed)}, so its key could not use {name}."
            raise Invalid("invalid_value", message, param="models")
    if key.tenant is None and any(changes.get(name) is not None for name in _LIMITS_ON_USE):
        raise Invalid("invalid_value", "Only a tenant's key uses models, so the only limit of others is an expiry.")
    yield from _set_limits(key, changes)


def copy_limits(source: Key, key: Key) -> Events:
    return _set_limits(key, _limits_of(source))


def adopt_operator_key(state: LedgerState, sha256: str | None) -> Events:
    """Records the key that Slotbook was started with, only once, so that a revoked one does not come back."""
    if sha256 and all(key.sha256 != sha256 for key in state[KEYS].values()):
        yield OperatorKeySet(key=new_id("key"), sha256=sha256)


def require_working(state: LedgerState, key_id: str) -> Key:
    """Refuses a revoked key, whose request a gateway may have let in just before the revocation.

    It is needed only for a change that would outlast the key.
    """
    if not (key := state[KEYS].get(key_id)) or key.revoked_at:
        raise Unauthenticated(*WRONG_KEY)
    return key


def effective_scope(
    state: LedgerState, key: Key, names: Mapping[str, str] = {}
) -> tuple[datetime | None, tuple[str, ...] | None]:
    """Returns until when a key works and on which models, neither of which goes beyond its parent's."""
    parent = state[KEYS][key.maker] if key.maker else key
    expires_at = min(filter(None, (key.expires_at, parent.expires_at)), default=None)
    if key.models is None or parent.models is None:
        return expires_at, key.models or parent.models
    return expires_at, _within(names, key.models, parent.models)


def resolved(names: Mapping[str, str], listed: Iterable[str]) -> frozenset[str]:
    """Returns the models that a list names now. It is stored as it was written, so that it follows an alias."""
    return frozenset(names.get(name, name) for name in listed)


def _within(names: Mapping[str, str], listed: Iterable[str], bound: Sequence[str]) -> tuple[str, ...]:
    """Returns those of the listed names whose model `bound` has under any name. An empty bound allows all."""
    allowed = resolved(names, bound)
    return tuple(name for name in listed if not bound or names.get(name, name) in allowed)


def caller_of(state: LedgerState, key_id: str, names: Mapping[str, str], models: Iterable[ModelConfig]) -> Caller:
    """Returns one key with the limits that it has now. An operator's key from a start may not be recorded."""
    if not (key := state[KEYS].get(key_id)):
        return Caller(key_id)
    tenant, caller = state[TENANTS].get(key.tenant or ""), own_terms(state, key, names)
    return caller.under(tenant_terms(tenant, names, outside_models(models))) if tenant else caller


def own_terms(state: LedgerState, key: Key, names: Mapping[str, str]) -> Caller:
    """Returns a key's caller without its tenant's terms."""
    parent = own_terms(state, state[KEYS][key.maker], names) if key.maker else None
    expires_at, models = effective_scope(state, key, names)
    own_limits = RateLimits(key.requests_per_minute, key.tokens_per_minute, key.concurrency)
    return Caller(
        key.id,
        key.tenant,
        is_reader=key.role == "reader",
        expires_at=expires_at,
        models=None if models is None else resolved(names, models),
        has_budget=key.monthly_nanos is not None,
        rate_limits={**(parent.rate_limits if parent else {}), **({key.id: own_limits} if any(own_limits) else {})},
        parent=parent,
        is_person=key.subject is not None,
        name=key.name,
        tags=tuple(sorted({*(key.tags or ()), *(parent.tags if parent else ())})),
        member=key.member,
        is_admin=(parent or key).is_admin,
        may_book=(parent or key).may_book,
        acts_as_member=key.member is not None and not _has_limits(key),
    )


def tenant_terms(tenant: Tenant, names: Mapping[str, str], outside: frozenset[str]) -> TenantTerms:
    return TenantTerms(
        prepaid=tenant.prepaid,
        tenant_has_budget=tenant.monthly_nanos is not None,
        weight=tenant.weight,
        tenant_models=resolved(names, tenant.models) if tenant.models else None,
        keep_in_cluster=tenant.keep_in_cluster,
        outside_models=outside if tenant.keep_in_cluster else frozenset(),
        untrusted_hosts=tenant.untrusted_hosts,
    )


def require_tenant_may_use(tenant: Tenant, model: str, models: Collection[ModelConfig]) -> None:
    """Refuses a model that the tenant may not use, even if it is the operator who asks on its behalf."""
    terms = tenant_terms(tenant, index_names(models), outside_models(models))
    Caller("", tenant.name).under(terms).require_model(model)


def outside_models(models: Iterable[ModelConfig]) -> frozenset[str]:
    return frozenset(model.name for model in models if model.is_outside)


def _has_limits(key: Key) -> bool:
    return any(limit is not None for name, limit in _limits_of(key).items() if name != "tags")


def _limits_of(key: Key) -> dict[str, Any]:
    return {name: getattr(key, name) for name in NO_LIMITS}


def _set_limits(key: Key, changes: Mapping[str, Any]) -> Events:
    if (changed := _limits_of(key) | dict(changes)) != _limits_of(key):
        yield KeyLimited.model_validate({"key": key.id, **changed})


def _require_may_make(state: LedgerState, parent: str, most: int, now: datetime) -> None:
    if not most:
        raise Forbidden("operator_key_required", "Here only the operator makes keys.")
    if state[KEYS][parent].maker:
        raise Forbidden("wrong_key", "A key that a tenant made cannot make others. Use the key that made it.")
    made, holder = state[KeyIndex].children[parent].values(), state[KEYS][parent].member or "This key"
    if sum(not key.revoked_at for key in made) >= most:
        raise Conflict("too_many_keys", f"{holder} may have made {most} keys at a time. Revoke one of them first.")
    if sum(now - key.created_at < timedelta(days=1) for key in made) >= _TURNOVER * most:
        raise Conflict("too_many_keys", f"{holder} may make {_TURNOVER * most} keys in a day. Try again tomorrow.")


class Revocation(NamedTuple):
    """A revocation sorts the working keys that the revoked key made, directly or through others."""

    ended: list[Key]
    kept: list[Key]


def plan_revocation(state: LedgerState, caller: Caller, key_id: str, *, keep_made: bool) -> Revocation:
    """Works out which keys end with this one. Revoking a key a second time ends those that were kept the first time.

    The keys that a tenant's key made always end with it. Of those that an operator's key made, operators' and readers'
    keys end too unless they are to be kept, since whoever is being shut out may hold them. Tenants' keys stay, since
    applications depend on them. So do the keys that an admin made for other members.
    """
    key = find_key(state, caller, key_id)
    if key.subject and caller.tenant and not key.member:  # The person's next key would begin its budget anew.
        raise Forbidden("operator_key_required", "Only the operator revokes the key of a person who signs in.")
    caller.require_own(owner_keys(state, key.id), "revoke only itself and the keys that it made")
    if keep_made and key.tenant:
        message = "The keys that a tenant's key made are a part of it, so they cannot be kept without it."
        raise Invalid("invalid_value", message, param="keep_made")

    made = _descendants(state, key)
    # An operator who rotates a key revokes the old one with the new one, which must not shut them out.
    spared = {own.id for one in made if one.id == caller.key for own in (one, *_descendants(state, one))}
    outcome = Revocation([], [])
    for one in (one for one in made if not one.revoked_at):
        if key.member:
            ends = one.member == key.member and one.id not in spared
        else:
            ends = one.maker == key.id if key.tenant else not (one.tenant or keep_made or one.id in spared)
        (outcome.ended if ends else outcome.kept).append(one)
    return outcome


def revoke(key: Key, planned: Revocation) -> list[Event]:
    return [KeyRevoked(key=one.id) for one in (key, *planned.ended) if not one.revoked_at]


def _descendants(state: LedgerState, key: Key) -> list[Key]:
    """Returns the keys that this key made, and those that they made in turn.

    A person gets a new key after each revocation, so for them it counts what any of their keys for that role made.
    """
    identity = attrgetter("issuer", "subject", "role", "tenant", "member")
    made, alike = state[KeyIndex].created_by, state[KeyIndex].of_subject.get(key.subject, {}).values()
    own = [one for one in alike if identity(one) == identity(key)] if key.subject else [key]
    found = [child for one in own for child in made.get(one.id, {}).values()]
    for one in found:  # The list grows while it is read.
        found += made.get(one.id, {}).values()
    return found
