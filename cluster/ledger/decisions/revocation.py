"""Revoking a key, and what becomes of the keys that it made.

Those that a tenant's key made are a part of it, and always end with it. Of those that an operator made, operators' and
readers' end unless they are to be kept, since whoever is being shut out may hold them. Tenants' keys stay, since
applications depend on them.
"""

from collections import defaultdict
from operator import attrgetter
from typing import NamedTuple

from cluster.common.errors import Forbidden, Invalid
from cluster.ledger.decisions.keys import find_key
from cluster.ledger.records import Event, KeyRevoked
from cluster.ledger.state import Key, LedgerState
from cluster.protocol.callers import Caller


class Revocation(NamedTuple):
    """The keys that came of the revoked one, directly or through others, and were not revoked already."""

    ended: list[Key]
    kept: list[Key]


def plan(books: LedgerState, caller: Caller, key_id: str, *, keep_made: bool) -> Revocation:
    """Revoking a key again ends what was kept the first time."""
    key = find_key(books, caller, key_id)
    if key.subject and caller.tenant:  # their next key would begin its budget anew
        raise Forbidden("operator_key_required", "Only the operator revokes the key of a person who signs in.")
    caller.require_own(books.owner_keys(key.id), "revoke only itself and the keys that it made")
    if keep_made and key.tenant:
        message = "The keys that a tenant's key made are a part of it, so they cannot be kept without it."
        raise Invalid("invalid_value", message, param="keep_made")

    made = _descendants(books, key)
    # An operator who rotates a key revokes the old one with the new one, which must not shut them out.
    spared = {own.id for one in made if one.id == caller.key for own in (one, *_descendants(books, one))}
    outcome = Revocation([], [])
    for one in (one for one in made if not one.revoked_at):
        ends = one.maker == key.id if key.tenant else not (one.tenant or keep_made or one.id in spared)
        (outcome.ended if ends else outcome.kept).append(one)
    return outcome


def revoke(key: Key, planned: Revocation) -> list[Event]:
    return [KeyRevoked(key=one.id) for one in (key, *planned.ended) if not one.revoked_at]


def _descendants(books: LedgerState, key: Key) -> list[Key]:
    """A person gets a new key after each revocation, so what any of their keys for that role made counts."""
    whose = attrgetter("issuer", "subject", "role", "tenant")
    made: defaultdict[str | None, list[Key]] = defaultdict(list)
    for one in books.keys.values():
        made[one.created_by].append(one)
    own = [one for one in books.keys.values() if whose(one) == whose(key)] if key.subject else [key]
    found = [child for one in own for child in made[one.id]]
    for one in found:  # it grows as it is read
        found += made[one.id]
    return found
