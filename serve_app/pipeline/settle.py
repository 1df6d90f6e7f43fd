"""Step 6: charges a run, writes its usage to the journal, and counts it in the metrics.

This happens exactly once for each run that was authorised, whether it completed, failed or was cancelled.
"""

import logging
import math

from cluster.common.errors import Busy, Refusal
from cluster.protocol.records import UsageRecord
from serve_app.common.errors import status_of
from serve_app.common.streams import TokenCount
from serve_app.metrics.request_metrics import Ending
from serve_app.pipeline.context import RunContext
from serve_app.pipeline.meter import Meter
from serve_app.pipeline.reserve import Reservation
from serve_app.scheduler.request import ScheduledRequest

logger = logging.getLogger(__name__)


async def settle(run: RunContext, reservation: Reservation, meter: Meter, last_request: ScheduledRequest) -> None:
    """The journal is a file beside the gateway, so the run waits for no actor. The ledger gets the usage in batches."""
    gateway, count, first = run.gateway, meter.count, meter.first_request
    owed = meter.owed(run.route.prices, has_failed=run.outcome == "failed")
    try:
        await reservation.hold_shortfall(owed)
    finally:
        charged = reservation.charge(owed)
        gateway.runs_in_flight -= 1
        if count and first and run.caller.tenant:
            gateway.journal.append(record := _usage_record(run, meter, count, first, charged))
            if first.seat and not meter.outlived_bookings:
                gateway.metrics.note_seat(record.model, missed=record.missed_ms > 0)
        note_ending(run, count, first or last_request)


def note_ending(run: RunContext, count: TokenCount | None, request: ScheduledRequest) -> None:
    """Counts the run in the metrics, and logs it if it failed."""
    model, ending = run.route.model, _ending_of(run)
    pool = None if request.replica else run.gateway.dispatcher.pools.get(model)
    run.gateway.metrics.note_run(model, pool.tier_of(request) if pool else request.tier, ending, request, count)
    if ending == "failed":
        _log_failure(run)
    run.error = None  # Its traceback would hold the run, and so the prompt, until the cycle is collected.


def _ending_of(run: RunContext) -> Ending:
    """In the metrics, only what went wrong on Slotbook's side counts as failed."""
    if run.outcome != "failed" or not isinstance(run.error, Refusal) or status_of(run.error) >= 500:
        return run.outcome
    return "busy" if isinstance(run.error, Busy) else "refused"


def _log_failure(run: RunContext) -> None:
    """A refusal is logged by its code and never by its message, in which an engine may quote the prompt."""
    code, unexpected = (run.error.code, None) if isinstance(run.error, Refusal) else ("internal_error", run.error)
    response = {"response_id": run.options.run_id} if run.options.in_background else {}
    fields = {"tenant": run.caller.tenant, "model": run.route.model, "replica": run.last_replica, **response}
    level = logging.ERROR if unexpected else logging.WARNING
    logger.log(level, "A run failed", exc_info=unexpected, extra={"fields": {**fields, "code": code}})


def _usage_record(
    run: RunContext, meter: Meter, count: TokenCount, request: ScheduledRequest, nanos: int
) -> UsageRecord:
    speed, replica = request.progress.tokens_per_s if request.seat else None, request.granted_replica
    return UsageRecord(
        id=run.options.run_id,
        at=run.admitted_at,
        tenant=request.tenant,
        key=request.key,
        model=run.handler.model,
        replica=replica.id,
        tier=request.tier,
        booking=request.booking.id if request.booking else None,
        input_tokens=count.input_tokens,
        output_tokens=count.output_tokens,
        nanos=nanos,
        outcome=run.outcome,
        estimated=count.estimated,
        busy_ms=round(1000 * meter.busy_s),
        devices=tuple(sorted(replica.devices)) if replica.is_provider or len(replica.devices) > 1 else (),
        wait_ms=round(1000 * (request.granted_s - request.arrived_s)),
        tokens_per_s=speed and round(speed, 2),
        missed_ms=math.ceil(1000 * meter.missed_s),
        paused_ms=math.ceil(1000 * meter.paused_s),
        result_sha256=run.result_sha256,
    )
