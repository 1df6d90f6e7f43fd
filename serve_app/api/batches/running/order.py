"""Decides which batches a gateway works on, which of their requests are its own, and in what order it sends them."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

import orjson

from cluster.protocol.batches import PublishedBatch
from serve_app.api.batches.store import IndexEntry
from serve_app.scheduler.constants import BATCH_URGENT_S

MOST_ACTIVE = 64
"""A gateway works on this many batches at a time, and holds about a megabyte for each of the largest."""
TURN = timedelta(minutes=10)
"""If more tenants have batches than a gateway can work on, they are drawn again this often."""
SHARE_REQUESTS = 128
"""Gateways divide a batch into runs of this many neighbours, so that most of a shared prefix stays with one of them."""


class RunOrder(NamedTuple):
    """What a gateway keeps of a file's index while it runs the batch."""

    order: Sequence[int]
    """The requests' numbers, with those that share a prefix side by side."""
    places: Sequence[int]
    """The part, start, size and checksum of each request in turn."""

    def entry(self, number: int) -> IndexEntry:
        part, start, size, crc32 = self.places[4 * number : 4 * number + 4]
        return IndexEntry("", 0, part, start, size, crc32, "")


def plan_of(index: bytes) -> RunOrder:
    entries = [IndexEntry(*orjson.loads(line)) for line in index.splitlines()]
    order = sorted(range(len(entries)), key=lambda number: entries[number].prefix)
    places = (value for one in entries for value in (one.part, one.start, one.size, one.crc32))
    return RunOrder(array("I", order), array("I", places))


def share_of(node: str, nodes: Collection[str], batch: str, order: Sequence[int]) -> Iterator[int]:
    """Yields the requests that this node's gateway runs. When a node comes or goes, only its own share moves."""
    for first in range(0, len(order), SHARE_REQUESTS):
        if node == max(nodes, key=lambda one: _lot(batch, first, one), default=None):
            yield from order[first : first + SHARE_REQUESTS]


def choose_active(batches: Iterable[PublishedBatch], now: datetime) -> list[PublishedBatch]:
    """Returns the batches to work on. Of one tenant's for one model, the nearest to its deadline comes first.

    Each tenant gets a place before any gets a second, and each of its models likewise, so a model that is down holds
    up no other. The scheduler then divides the slots among the tenants.
    """
    by_deadline = sorted(batches, key=lambda batch: (not batch.stop, batch.terms.expires_at, batch.terms.id))
    of_model = _ranks((batch.terms.id, (batch.terms.tenant, batch.terms.model)) for batch in by_deadline)
    by_model = sorted(by_deadline, key=lambda batch: of_model[batch.terms.id])
    of_tenant = _ranks((batch.terms.id, batch.terms.tenant) for batch in by_model)
    turn = now.timestamp() // TURN.total_seconds()

    def precedence(batch: PublishedBatch) -> tuple[int, bool, bytes]:
        is_urgent = batch.stop or (batch.terms.expires_at - now).total_seconds() < BATCH_URGENT_S
        return of_tenant[batch.terms.id], not is_urgent, _lot(batch.terms.tenant, turn)

    return sorted(by_model, key=precedence)[:MOST_ACTIVE]


def _ranks(members: Iterable[tuple[str, object]]) -> dict[str, int]:
    """Numbers the members of each group in the order in which they come."""
    seen, ranks = Counter[object](), {}
    for name, group in members:
        seen[group] += 1
        ranks[name] = seen[group]
    return ranks


def _lot(*names: object) -> bytes:
    return hashlib.blake2s(repr(names).encode(), digest_size=8).digest()
