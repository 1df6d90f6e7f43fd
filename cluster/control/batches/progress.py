"""These decisions record what the gateway that runs a batch reports. Each may be repeated, by any gateway."""

from datetime import datetime

from cluster.control.batches import files
from cluster.control.batches.decisions import stop_batch
from cluster.control.batches.records import PROGRESS, BatchAdvanced, BatchEnded, TenantFiles
from cluster.control.usage import SHIPPED, record_usage
from cluster.ledger.state import Events, LedgerState
from cluster.protocol.batches import BatchStop, BatchTotals
from cluster.protocol.records import UsageRecord, UsageShipped

OVER_QUOTA = BatchStop(
    status="failed",
    code="file_quota_exceeded",
    message="The results filled the tenant's quota for files. Delete some files, and send the other requests again.",
)


def record_part(
    state: LedgerState,
    batch_id: str,
    number: int,
    totals: BatchTotals,
    runs: tuple[UsageRecord, ...],
    quota: int,
    now: datetime,
) -> Events:
    """Records and bills a part if it is the next one, and stops the batch if that leaves no room for more results."""
    if not (batch := state[TenantFiles].unfinished.get(batch_id)) or number != state[PROGRESS][batch_id].parts:
        return
    nanos = 0
    for event in record_usage(state, UsageShipped(journal=batch_id, first=state[SHIPPED].get(batch_id, 0), runs=runs)):
        nanos += sum(run.nanos for run in event.runs) if isinstance(event, UsageShipped) else 0
        yield event
    yield BatchAdvanced(batch=batch_id, totals=totals.model_copy(update={"nanos": nanos}))
    if _unanswered(state, batch_id) and files.stored_bytes(state, batch.terms.tenant, now) > quota:
        yield from stop_batch(state, batch_id, OVER_QUOTA)


def end_if_answered(state: LedgerState, batch_id: str) -> Events:
    """Ends a batch once each of its requests has an answer or an error."""
    if batch_id in state[TenantFiles].unfinished and not _unanswered(state, batch_id):
        yield BatchEnded(batch=batch_id)


def end_early(state: LedgerState, batch_id: str, stop: BatchStop) -> Events:
    """Ends a batch whose remaining requests cannot even be listed in its error file."""
    if batch_id in state[TenantFiles].unfinished:
        yield from stop_batch(state, batch_id, stop)
        yield BatchEnded(batch=batch_id)


def _unanswered(state: LedgerState, batch_id: str) -> int:
    totals = state[PROGRESS][batch_id].totals
    return state[TenantFiles].unfinished[batch_id].terms.requests - totals.completed - totals.failed
