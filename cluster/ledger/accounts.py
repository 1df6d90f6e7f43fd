"""Double entry. Money only ever moves from one of a tenant's accounts to another, so they sum to zero.

credit --> available --> held --> bookings
               |   ^-------'
               '--> spot
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from cluster.booking.pricing import full_price
from cluster.protocol.booking import Booking
from cluster.protocol.records import UsageRecord

Kind = Literal["credit", "available", "held", "bookings", "spot"]


class Account(NamedTuple):
    tenant: str
    kind: Kind
    """A metered tenant has no `credit`, so its `available` falls below zero by what it owes and holds."""


class Transfer(NamedTuple):
    tenant: str
    source: Kind
    target: Kind
    nanos: int


def for_credit(tenant: str, nanos: int) -> Iterator[Transfer]:
    yield Transfer(tenant, "credit", "available", nanos)


def for_booking(old: Booking | None, new: Booking) -> Iterator[Transfer]:
    held = full_price(old) if old else 0
    if old and old.settled_nanos is not None and new.settled_nanos is not None:
        yield Transfer(new.tenant, "bookings", "available", old.settled_nanos - new.settled_nanos)
    elif new.settled_nanos is None:
        yield Transfer(new.tenant, "available", "held", full_price(new) - held)
    else:
        yield Transfer(new.tenant, "held", "bookings", new.settled_nanos)
        yield Transfer(new.tenant, "held", "available", held - new.settled_nanos)


def for_runs(runs: Iterable[UsageRecord]) -> Iterator[Transfer]:
    charges: Counter[str] = Counter()
    for run in runs:
        charges[run.tenant] += run.nanos
    for tenant, nanos in charges.items():
        yield Transfer(tenant, "available", "spot", nanos)
