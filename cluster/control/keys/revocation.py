"""Revoking a key also decides what becomes of the keys that it made.

Those that a tenant's key made are a part of it, and always end with it. Of those that an operator's key made,
operators' and readers' keys end too unless they are to be kept, since whoever is being shut out may hold them. Tenants'
keys stay, since applications depend on them.
"""

from collections import defaultdict
from operator import attrgetter
from typing import NamedTuple

from cluster.common.errors import Forbidden, Invalid
from cluster.control.keys.decisions import find_key
from cluster.control.keys.records import KEYS, Key, KeyRevoked, owner_keys
from cluster.ledger.records import Event
from cluster.ledger.state import LedgerState
from cluster.protocol.callers import Caller


class Revocation(NamedTuple):
    """A revocation sorts the working keys that the revoked key made, directly or through others."""

    ended: list[Key]
    kept: list[Key]


def plan_revocation(state: LedgerState, caller: Caller, key_id: str, *, keep_made: bool) -> Revocation:
    """Works out which keys end with this one. Revoking a key a second time ends those that were kept the first time."""
    key = find_key(state, caller, key_id)
    if key.subject and caller.tenant:  # The person's next key would begin its budget anew.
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
        ends = one.maker == key.id if key.tenant else not (one.tenant or keep_made or one.id in spared)
        (outcome.ended if ends else outcome.kept).append(one)
    return outcome


def revoke(key: Key, planned: Revocation) -> list[Event]:
    return [KeyRevoked(key=one.id) for one in (key, *planned.ended) if not one.revoked_at]


def _descendants(state: LedgerState, key: Key) -> list[Key]:
    """Returns the keys that this key made, and those that they made in turn.

    A person gets a new key after each revocation, so for them it counts what any of their keys for that role made.
    """
    identity = attrgetter("issuer", "subject", "role", "tenant")
    made: defaultdict[str | None, list[Key]] = defaultdict(list)
    for one in state[KEYS].values():
        made[one.created_by].append(one)
    own = [one for one in state[KEYS].values() if identity(one) == identity(key)] if key.subject else [key]
    found = [child for one in own for child in made[one.id]]
    for one in found:  # The list grows while it is read.
        found += made[one.id]
    return found
