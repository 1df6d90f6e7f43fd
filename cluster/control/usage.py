"""Gateways ship their usage records in batches, which the ledger charges to tenants exactly once.

The ledger state keeps only the money. Everything else about usage goes into the projection.
"""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

from pydantic import TypeAdapter

from cluster.booking.seat_demand import SeatDemand
from cluster.booking.usage import SpeedHistory, spend_of_runs
from cluster.control import host_accounts
from cluster.control.common import label_bounds, sums, uninvoiced
from cluster.control.common.accounts import TENANTS, account_nanos, transfer
from cluster.control.common.indexes import grouped, summed
from cluster.control.keys.records import count_spending
from cluster.control.tenants import recreate_missing
from cluster.ledger.records import Event
from cluster.ledger.schema import Feature
from cluster.ledger.state import ChangedRows, Events, LedgerState, TableSpec
from cluster.protocol.records import UsageRecord, UsageShipped

SHIPPED = TableSpec("shipped", str, int, in_snapshot=False)
"""The ledger has recorded this many usage records of each gateway's journal."""

_SQL = sums.SQL + label_bounds.SQL + "CREATE TABLE IF NOT EXISTS traces (booking TEXT PRIMARY KEY, trace BLOB);"
_TRACE = TypeAdapter(tuple[SpeedHistory, SeatDemand])


def record_usage(state: LedgerState, batch: UsageShipped) -> Events:
    """Records those of a batch's usage records that no earlier batch carried."""
    recorded = max(state[SHIPPED].get(batch.journal, 0), batch.first)
    if runs := batch.runs[recorded - batch.first :]:
        # A journal may be newer than a restored or repaired ledger, and name a tenant that the ledger lacks.
        yield from recreate_missing(state, (run.tenant for run in runs))
        yield UsageShipped(journal=batch.journal, first=recorded, runs=tuple(_within_balances(state, runs)))


def _within_balances(state: LedgerState, runs: Iterable[UsageRecord]) -> Iterator[UsageRecord]:
    """Lowers each charge to what a prepaid tenant has left, and so forgives the excess.

    A gateway that was cut off spent from a lease that other gateways may have been given since.
    """
    spent: Counter[str] = Counter()
    for run in runs:
        if state[TENANTS][run.tenant].prepaid:
            if run.nanos > (left := max(0, account_nanos(state, run.tenant, "available") - spent[run.tenant])):
                run = run.lowered_to(left)
            spent[run.tenant] += run.nanos
        yield run


def trace_of(db: sqlite3.Connection, booking: str) -> tuple[SpeedHistory, SeatDemand]:
    """Returns how fast a booking's requests were over time, and the most that they asked of it."""
    found = db.execute("SELECT trace FROM traces WHERE booking = ?", (booking,)).fetchone()
    return _TRACE.validate_json(found[0]) if found else (SpeedHistory(), SeatDemand())


def _apply(state: LedgerState, batch: UsageShipped, at: datetime, author: str) -> None:
    state[SHIPPED].put(batch.journal, batch.first + len(batch.runs))
    for tenant, nanos in summed((run.tenant, run.nanos) for run in batch.runs).items():
        transfer(state, tenant, "available", "spot", nanos)
    count_spending(state, spend_of_runs(batch.runs))
    host_accounts.count_runs(state, batch.runs)


def _project(db: sqlite3.Connection, events: Sequence[Event], changed: ChangedRows) -> None:
    for batch in (event for event in events if isinstance(event, UsageShipped)):
        sums.add(db, sums.of_runs(list(label_bounds.within_bounds(db, batch.runs))))
        uninvoiced.add_runs(db, batch.runs)
        for booking, runs in grouped((name, run) for run in batch.runs if (name := run.statement_of)).items():
            history, demand = trace_of(db, booking)
            trace = history.with_runs(runs), demand.with_runs(run for run in runs if run.tier in ("seat", "spot"))
            db.execute("REPLACE INTO traces VALUES (?, ?)", (booking, _TRACE.dump_json(trace)))


FEATURE = Feature(UsageShipped, _apply, [SHIPPED], sql=_SQL, project=_project, not_copied=UsageShipped)
