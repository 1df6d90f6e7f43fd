"""These decisions create and stop batches."""

from datetime import datetime

from cluster.common.errors import Busy, Conflict, NotFound
from cluster.control.batches import files
from cluster.control.batches.records import (
    BATCHES,
    FILES,
    Batch,
    BatchCreated,
    BatchStopped,
    FilesForgotten,
    TenantFiles,
)
from cluster.control.keys.decisions import require_working
from cluster.ledger.state import Events, LedgerState
from cluster.protocol.batches import BatchStop
from cluster.protocol.callers import Caller

MOST_UNFINISHED = 100
MOST_WITHOUT_FILES = 1000
"""A tenant's batches are bounded by its files, and by this once their files are gone."""
CANCELLED = BatchStop(status="cancelled", code="batch_cancelled", message="The batch was cancelled.")


def find_batch(state: LedgerState, caller: Caller, batch_id: str) -> Batch:
    batch = state[BATCHES].get(batch_id)
    if not batch or caller.tenant not in (None, batch.terms.tenant):
        raise NotFound("batch_not_found", f"There is no batch with the id {batch_id[:40]!r}. It may have expired.")
    files.require_own(caller, batch.owner_keys, "batches")
    return batch


def create_batch(state: LedgerState, caller: Caller, created: BatchCreated, quota: int, now: datetime) -> Events:
    tenant, index = created.terms.tenant, state[TenantFiles]
    require_working(state, caller.key)
    files.find_file(state, caller, created.terms.input_file, now)
    files.bytes_left(state, tenant, quota, 1, now)
    if len(index.unfinished_of(tenant)) >= MOST_UNFINISHED:
        message = f"A tenant may have {MOST_UNFINISHED} unfinished batches. Cancel some, or wait for them to end."
        raise Busy("too_many_batches", message, headers={"x-should-retry": "false"})
    ended = (batch.terms for batch in index.batches_of(tenant) if batch.ended_at)
    bare = [terms for terms in ended if terms.output_file not in state[FILES] and terms.error_file not in state[FILES]]
    if oldest := sorted(bare, key=lambda terms: (terms.created_at, terms.id))[:-MOST_WITHOUT_FILES]:
        yield FilesForgotten(ids=tuple(terms.id for terms in oldest))
    yield created


def cancel_batch(state: LedgerState, caller: Caller, batch_id: str) -> Events:
    """Cancelling a batch again changes nothing."""
    batch = find_batch(state, caller, batch_id)
    if batch.ended_at and not (batch.stop and batch.stop.status == "cancelled"):
        raise Conflict("batch_ended", "This batch has ended, so it cannot be cancelled.")
    yield from stop_batch(state, batch_id, CANCELLED)


def stop_batch(state: LedgerState, batch_id: str, stop: BatchStop) -> Events:
    """Only the first reason to stop a batch counts."""
    if (batch := state[TenantFiles].unfinished.get(batch_id)) and not batch.stop:
        yield BatchStopped(batch=batch_id, stop=stop)
