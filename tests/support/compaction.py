"""Helpers that write a small log of every kind of run, compact it, and say what it adds up to."""

import random
from collections import deque
from datetime import timedelta

from cluster.config.schema import LedgerConfig
from cluster.control.registry import SCHEMA
from cluster.control.run_totals import SUMMERS
from cluster.control.tenants import CreditAdded, TenantCreated
from cluster.ledger.compaction import Compactor
from cluster.ledger.log import Log
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.records import Change, StillServing
from cluster.protocol.records import UsageShipped
from tests.support.builders import NOW, after, run

PACK = LedgerConfig(delete_delay="0.001s")
SUM = LedgerConfig(delete_delay="0.001s", keep_runs_for="30d")
LATER = after(days=400)


def random_run(rng, at):
    return run(
        rng.choice(["acme", "bolt"]),
        rng.choice([0, rng.randrange(10**6), rng.randrange(10**6)]),
        id=f"run-{rng.getrandbits(64):x}",
        at=at - timedelta(seconds=rng.choice([1, 1, 1, 90_000])),
        input_tokens=rng.randrange(1000),
        busy_ms=rng.randrange(1000),
        **rng.choice([{}, {}, {"tier": "batch"}, {"user": "u", "tags": ("t",)}, {"devices": ("a", "b", "c")}]),
        cost_nanos=rng.choice([{}, {"provider": rng.randrange(100)}]),
    )


def fill(store, folder, records, seed=0, runs=12):
    """Adds records to a log, a minute apart, and returns the reader that wrote them."""
    reader, rng = Reader(store, Projection(SCHEMA, folder)), random.Random(seed)
    for number in range(reader.log.position.number, reader.log.position.number + records):
        at = NOW + timedelta(minutes=number)
        shipped = UsageShipped(journal="j", first=runs * number, runs=[random_run(rng, at) for _ in range(runs)])
        credit = CreditAdded(tenant="acme", nanos=number)
        events = rng.choice([[shipped]] * 4 + [[StillServing()], [credit], [credit, shipped]])
        events = events if number else [TenantCreated(tenant=name, prepaid=False) for name in ("acme", "bolt")]
        reader.take(reader.log.append([Change(at=at, actor="operator", events=tuple(events))]))
    return reader


def compact(reader, config=PACK, now=LATER, summers=SUMMERS):
    """Runs two rounds, since the first leaves the files that it has just packed."""
    compactor = Compactor(reader, summers)
    for minutes in range(2):
        deque(compactor.work(config, now + timedelta(minutes=minutes)), maxlen=0)
    return compactor


def totals(reader):
    return (
        reader.log.position,
        {name: dict(table) for name, table in reader.state.tables.items()},
        reader.projection.digests(),
    )


def replayed(store):
    return totals(Reader(store, Projection(SCHEMA), load="nothing"))


def runs_in(store):
    events = (event for record in Log(store, SCHEMA).replay() for change in record.changes for event in change.events)
    return [one for event in events if isinstance(event, UsageShipped) for one in event.runs]
