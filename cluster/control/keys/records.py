"""The ledger records each key with its limits, and counts what it spends against the budgets that bound it.

Only the SHA-256 of a key's secret is ever stored. Spending is bounded by the tenant's balance and monthly budget, and
by the budgets of the key and its parent.

A member of a tenant is kept as a key that has no secret, and is the parent of all the member's keys. So the member's
limits and budget hold across those keys just as any parent's do.
"""

from bisect import bisect_right, insort
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Literal

from cluster.common.units import Instant
from cluster.control.common.accounts import QUOTA_USAGE, TENANTS, account_nanos, add_quota_usage
from cluster.ledger.schema import AuditedValues, Feature, Summary
from cluster.ledger.state import LedgerState, TableSpec
from cluster.protocol.callers import QuotaKey
from cluster.protocol.records import Role, Stored

_NEVER = datetime.max.replace(tzinfo=UTC)


class KeyCreated(Stored):
    type: Literal["key_created"] = "key_created"
    key: str
    tenant: str | None
    sha256: str
    name: str | None = None
    role: Role = "tenant"
    maker: str | None = None
    """If a tenant's key made this one, that key is its parent and is named here."""
    issuer: str | None = None
    subject: str | None = None
    """With `issuer`, this names the person who acts as the key by OpenID Connect. Nobody has its secret."""


class KeyLimited(Stored):
    """All of a key's limits are given each time, and replace the earlier ones."""

    type: Literal["key_limited"] = "key_limited"
    key: str
    expires_at: Instant | None = None
    models: tuple[str, ...] | None = None
    monthly_nanos: int | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    concurrency: int | None = None
    tags: tuple[str, ...] | None = None


class OperatorKeySet(Stored):
    """The key that Slotbook was started with takes the place of the last such key."""

    type: Literal["operator_key_set"] = "operator_key_set"
    key: str
    sha256: str


class KeyRevoked(Stored):
    type: Literal["key_revoked"] = "key_revoked"
    key: str


class MemberSet(Stored):
    """Adds a member, changes one, or takes back one who was removed. `KeyRevoked` removes one."""

    type: Literal["member_set"] = "member_set"
    key: str
    tenant: str
    member: str
    name: str | None = None
    is_admin: bool = False
    may_book: bool = True


KeyEvent = MemberSet | KeyCreated | KeyLimited | OperatorKeySet | KeyRevoked


@dataclass(frozen=True)
class Key:
    id: str
    tenant: str | None
    role: Role
    sha256: str
    name: str | None
    created_at: datetime
    revoked_at: datetime | None = None
    expires_at: datetime | None = None
    models: tuple[str, ...] | None = None
    monthly_nanos: int | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    concurrency: int | None = None
    tags: tuple[str, ...] | None = None
    maker: str | None = None
    """The parent is the tenant's key that made this one.

    A key counts toward its parent's limits, and ends with its parent.
    """
    issuer: str | None = None
    subject: str | None = None
    created_by: str | None = None
    """The key that asked for this one may be an operator's, unlike a parent."""
    member: str | None = None
    """This is the member of that name, or one of that member's keys."""
    is_admin: bool = False
    may_book: bool = True
    """This and `is_admin` are kept for the member, and not for each of the member's keys."""

    @property
    def is_member(self) -> bool:
        return self.member is not None and self.maker is None


class KeyIndex:
    """The index has groups of keys by their ids, with those that are revoked, so that no decision reads all keys."""

    def __init__(self) -> None:
        self.children: defaultdict[str | None, dict[str, Key]] = defaultdict(dict)
        self.members: defaultdict[str | None, dict[str, Key]] = defaultdict(dict)
        self.created_by: defaultdict[str | None, dict[str, Key]] = defaultdict(dict)
        self.of_subject: defaultdict[str | None, dict[str, Key]] = defaultdict(dict)
        self.members_keys_end: defaultdict[str | None, list[datetime]] = defaultdict(list)
        """Each tenant has the times at which its members' keys were revoked, in order. Those that work come last."""

    def replace_claim(self, old: Key | None, new: Key | None) -> None:
        if not (key := new or old):
            return
        names = key.maker, key.is_member and key.tenant, key.created_by, key.subject
        for groups, name in zip((self.children, self.members, self.created_by, self.of_subject), names, strict=True):
            if name and new:
                groups[name][key.id] = new
            elif name:
                del groups[name][key.id]
        if key.member and key.maker:
            ends = self.members_keys_end[key.tenant]
            if old:
                del ends[bisect_right(ends, old.revoked_at or _NEVER) - 1]
            if new:
                insort(ends, new.revoked_at or _NEVER)


KEYS = TableSpec("keys", str, Key, index=KeyIndex)


def owner_keys(state: LedgerState, key_id: str) -> tuple[str, ...]:
    """Returns the keys that own whatever this key made: itself and its parent, even after a revocation."""
    key = state[KEYS].get(key_id)
    return (key_id, key.maker) if key and key.maker else (key_id,)


def keys_named_by(state: LedgerState, key_id: str) -> tuple[str, ...]:
    """Returns the keys that a booking for this id serves. A member's id stands for all of that member's keys."""
    is_member = key_id in state[KEYS] and state[KEYS][key_id].is_member
    return (key_id, *(state[KeyIndex].children[key_id] if is_member else ()))


def holder_of(key: Key) -> str:
    """Says whose key this is. The tenant or role comes first, since a tenant may give its keys any name."""
    return ": ".join(filter(None, (key.tenant or key.role, key.member, key.name)))


def describe_key(state: LedgerState, key_id: str) -> str:
    return f"{key_id} ({holder_of(state[KEYS][key_id])})" if key_id in state[KEYS] else key_id


def _apply(state: LedgerState, event: KeyEvent, at: datetime, author: str) -> None:
    keys, fields = state[KEYS], event.model_dump(exclude={"type", "key"})
    match event:
        case MemberSet():
            known = keys.get(event.key) or Key(event.key, event.tenant, "tenant", "", None, at)
            keys.put(event.key, replace(known, **fields, revoked_at=None))
        case KeyCreated():
            parent = keys.get(event.maker or "")
            fields["member"] = parent and parent.member
            creator = None if author == event.key else author  # A person's key is made by their own sign-in.
            keys.put(event.key, Key(event.key, **fields, created_at=at, created_by=creator))
        case KeyLimited():
            keys.put(event.key, replace(keys[event.key], **fields))
        case KeyRevoked():
            keys.put(event.key, replace(keys[event.key], revoked_at=at))
        case OperatorKeySet():
            if (earlier := keys.get(state.status.operator_key or "")) and not earlier.revoked_at:
                keys.put(earlier.id, None)
            keys.put(event.key, Key(event.key, None, "operator", event.sha256, "given at start", at))
            state.update_status(operator_key=event.key)


def _summarize(event: KeyEvent, state: LedgerState, *_: object) -> Summary:
    is_member = event.key in state[KEYS] and state[KEYS][event.key].is_member
    key = f"the member {event.key}" if is_member else describe_key(state, event.key)
    match event:
        case MemberSet():
            return event.key, f"Added or changed {key}"
        case KeyCreated():
            person = f" for the subject {event.subject} of {event.issuer}" if event.subject else ""
            return event.key, f"Created {key}{person}"
        case KeyLimited():
            return event.key, f"Changed the limits of {key}"
        case KeyRevoked():
            return event.key, f"{'Removed' if is_member else 'Revoked'} {key}"
        case OperatorKeySet():
            return event.key, "Took the operator's key that it was started with, in place of any earlier one"


def _audited_values(event: KeyEvent) -> AuditedValues | None:
    if isinstance(event, MemberSet):
        initial = {"is_admin": False, "may_book": True}
        return AuditedValues(event.key, event.model_dump(include=set(initial)), initial)
    if not isinstance(event, KeyLimited):
        return None
    limits = event.model_dump(mode="json", exclude={"type", "key", "monthly_nanos"})
    return AuditedValues(event.key, {"monthly_budget_nanos": event.monthly_nanos, **limits})


FEATURE = Feature(KeyEvent, _apply, [KEYS], _summarize, audited_values=_audited_values)


THIS_MONTH = "Spent in this UTC month, and held for the bookings in it"


def funds_left(state: LedgerState, quota: QuotaKey) -> int | None:
    """Returns what is left of a balance or budget once every live booking has run, or None if there is no bound."""
    tenant = state[TENANTS][quota.tenant]
    if quota.kind == "balance":
        return account_nanos(state, tenant.name, "available") if tenant.prepaid else None
    bounded = state[KEYS].get(quota.key) if quota.key else tenant
    budget = bounded.monthly_nanos if bounded else None
    return None if budget is None else budget - state[QUOTA_USAGE].get(quota, 0)


def toward_parents(state: LedgerState, counts: Mapping[QuotaKey, int]) -> Counter[QuotaKey]:
    """Returns what these amounts add to the quotas of parent keys, since what a key spends, its parent spends too."""
    added: Counter[QuotaKey] = Counter()
    for quota, nanos in counts.items():
        if (key := state[KEYS].get(quota.key)) and key.maker:
            added[quota._replace(key=key.maker)] += nanos
    return added


def count_spending(state: LedgerState, changes: Mapping[QuotaKey, int]) -> None:
    """Adds these amounts to what their quotas have used, and to the quotas of the parent keys."""
    add_quota_usage(state, changes)
    add_quota_usage(state, toward_parents(state, changes))
