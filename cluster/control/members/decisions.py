"""These decisions add, change and remove members."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from cluster.common.errors import Conflict
from cluster.common.ids import new_id, new_secret
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.common.accounts import open_tenant
from cluster.control.keys.decisions import NO_LIMITS, create_key, limit_key
from cluster.control.keys.records import KEYS, Key, KeyCreated, KeyIndex, KeyRevoked, MemberSet, keys_named_by
from cluster.control.members.terms import MOST_MEMBERS, MemberTerms
from cluster.ledger.records import Event
from cluster.ledger.state import Events, LedgerState
from cluster.protocol.booking import Booking
from cluster.protocol.callers import Caller, member_id, sha256


@dataclass(frozen=True)
class Enrolment:
    """An enrolment decides what one admin asks for the members of one tenant, at one moment."""

    state: LedgerState
    caller: Caller
    tenant: str
    model_names: Mapping[str, str]
    most_keys: int
    now: datetime

    def __post_init__(self) -> None:
        self.caller.require_admin()
        open_tenant(self.state, self.tenant)

    def present(self) -> dict[str, Key]:
        """Returns the members who have not been removed, by name."""
        members = self.state[KeyIndex].members[self.tenant].values()
        return {member.member: member for member in members if member.member and not member.revoked_at}

    def add(self, terms: MemberTerms) -> Generator[Event, None, str]:
        """Adds a member with a first key, and returns its secret."""
        yield from self.add_without_key(terms)
        parent, secret = member_id(self.tenant, terms.member), new_secret()
        key = KeyCreated(key=new_id("key"), tenant=self.tenant, sha256=sha256(secret), maker=parent)
        yield from create_key(self.state, self.caller, key, self.most_keys, self.now)
        return secret

    def add_without_key(self, terms: MemberTerms) -> Events:
        """One who was removed starts again with only these terms, but with what they have spent this month."""
        key_id = member_id(self.tenant, terms.member)
        if (earlier := self.state[KEYS].get(key_id)) and not earlier.revoked_at:
            raise Conflict("member_exists", f"{terms.member} is a member of {self.tenant} already.", param="member")
        if not earlier and len(self.state[KeyIndex].members[self.tenant]) >= MOST_MEMBERS:
            message = f"A tenant may have {MOST_MEMBERS} members, with those who were removed. Use a new tenant."
            raise Conflict("too_many_members", message)
        yield from self._set(
            MemberSet(key=key_id, tenant=self.tenant, member=terms.member), NO_LIMITS | dict(terms.changes)
        )

    def change(self, member: Key, changes: Mapping[str, object]) -> Events:
        return self._set(_as_set(member), changes)

    def _set(self, base: MemberSet, changes: Mapping[str, object]) -> Events:
        limits = dict(changes)
        own: dict[str, object] = {name: limits.pop(name) for name in ("name", "may_book") if name in limits}
        if role := limits.pop("role", None):
            own["is_admin"] = role == "admin"
        event, known = base.model_copy(update=own), self.state[KEYS].get(base.key)
        if not known or known.revoked_at or event != base:
            yield event
        yield from limit_key(self.state, self.state[KEYS][base.key], limits, self.model_names, self.now)


def remove(state: LedgerState, members: Sequence[Key]) -> Generator[Event, None, list[str]]:
    """Removes members, and returns the ids of their keys, which end with them."""
    keys = [key.id for one in members for key in state[KeyIndex].children[one.id].values() if not key.revoked_at]
    yield from (KeyRevoked(key=key_id) for key_id in (*keys, *(member.id for member in members)))
    return keys


def bookings_only_for(state: LedgerState, members: Sequence[Key]) -> list[Booking]:
    """Returns the live bookings that serve nobody but these members."""
    theirs = {key_id for member in members for key_id in keys_named_by(state, member.id)}
    return [booking for booking in state[LIVE_BOOKINGS].values() if booking.keys and theirs.issuperset(booking.keys)]


def _as_set(member: Key) -> MemberSet:
    fields = {name: getattr(member, name) for name in MemberSet.model_fields.keys() - {"type", "key"}}
    return MemberSet(key=member.id, **fields)
