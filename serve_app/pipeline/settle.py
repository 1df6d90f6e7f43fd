"""Steps 5 and 6: adds up what a run used, charges it, writes its usage to the journal, and records how it went.

This happens exactly once for each run that was authorised, whether it completed, failed or was cancelled. The prompt
counts once and so does each token of the answer, however often they were prefilled. The run is also judged against its
tenant's booking: whether it overflowed, and whether it missed a seat's promise.
"""

import logging
import math
import time

from cluster.common.chunks import Json
from cluster.common.errors import Busy, Refusal
from cluster.protocol.records import MissReason, TermsRecord, UsageRecord
from cluster.protocol.snapshot import PublishedBooking, Replica, TokenPrices
from serve_app.common.errors import status_of, unexpected
from serve_app.common.streams import TokenCount
from serve_app.metrics.request_metrics import Ending
from serve_app.pipeline.context import RunContext
from serve_app.pipeline.reserve import Reservation
from serve_app.scheduler.request import ScheduledRequest, SeatOverflow
from serve_app.scheduler.seat_terms import missed_s

logger = logging.getLogger(__name__)

_AT_ONCE_MS = 1000
"""A client can be refused thousands of times a second, so runs that end unanswered this soon are only tallied."""


class Meter:
    """Sorts a run's tokens into those that a booking covered and those that are paid for one by one."""

    def __init__(self) -> None:
        self.count: TokenCount | None = None
        self.first_request: ScheduledRequest | None = None
        """The first attempt that is part of the answer. The run is recorded under its tier, booking and replica."""
        self.free_input_tokens = self.free_output_tokens = 0
        """Tokens are free if a booking covered them."""
        self.busy_s = 0.0
        """The run's share of the time for which its replicas had tenants' work."""
        self.missed_s = 0.0
        """The time by which a seat's promise was missed, which is credited."""
        self.paused_s = 0.0
        """The time between attempts, in which the client heard nothing of the answer."""
        self.outlived_bookings: set[ScheduledRequest] = set()
        """The attempts whose booking ended while they ran."""
        self.cost_nanos: dict[str, int] = {}
        """What each provider charges the operator for the run."""
        self._paid_after: list[tuple[Replica, int]] = []
        """Each attempt that added tokens which are paid for has the number of such output tokens at its end."""

    def add_attempt(self, request: ScheduledRequest, count: TokenCount | None) -> None:
        """Adds an attempt that has given back its slots. `count` is of the whole answer so far."""
        is_covered = request.booking is not None and request not in self.outlived_bookings
        before = self.count
        self._advance_to(count, is_covered=is_covered)
        if request.replica and count and not is_covered and (not before or count[:2] != before[:2]):
            self._paid_after.append((request.replica, count.output_tokens - self.free_output_tokens))
        self.first_request = (self.first_request or request) if count else None
        self.busy_s += request.busy_s
        self.missed_s += missed_s(request) if is_covered else 0

    def discard(self, request: ScheduledRequest) -> None:
        """Adds a model's last attempt, and takes back all that the model did, since another is to answer."""
        self.add_attempt(request, None)
        self.busy_s = self.missed_s = self.paused_s = 0.0
        self.outlived_bookings.clear()
        self._paid_after.clear()

    def add_cost(self, provider: Replica, count: TokenCount) -> None:
        """A provider charges for each attempt that it took, whoever pays for the run and whatever the client got."""
        assert provider.cost is not None
        (device,) = provider.devices
        nanos = provider.cost.charge(count.input_tokens, count.output_tokens, count.cached_tokens)
        self.cost_nanos[device] = self.cost_nanos.get(device, 0) + nanos

    def note_booking_end(self, request: ScheduledRequest, count: TokenCount | None) -> None:
        """The tokens in `count` are free, and the rest of this attempt is paid for."""
        self._advance_to(count, is_covered=True)
        self.outlived_bookings.add(request)

    def owed(self, prices: TokenPrices, *, has_failed: bool = False) -> int:
        """Returns the price in nanos. A run that failed costs nothing, unless its client got some of the answer."""
        count = self.count
        if not count or (has_failed and not (count.delivered and count.output_tokens)):
            return 0
        paid_input = count.input_tokens - self.free_input_tokens
        cached = min(paid_input, count.billed_cached_tokens or 0)
        return prices.charge(paid_input, count.output_tokens - self.free_output_tokens, cached)

    def moved_nanos(self, prices: TokenPrices, nanos: int, first: Replica) -> dict[str, int]:
        """Returns the parts of the charge that other replicas than the first have earned, by device.

        Each earns the output that the answer kept of it. The prompt's price goes to the last, or it would pay a host to
        break every answer off after one token.
        """
        moved: dict[str, int] = {}
        if all(replica is first for replica, _ in self._paid_after):
            return moved
        rest = nanos
        for place in reversed(range(len(self._paid_after))):
            replica, kept = (
                self._paid_after[place][0],
                min(tokens for _, tokens in self._paid_after[max(place - 1, 0) :]),
            )
            earlier = min(rest, prices.charge(0, kept)) if place else 0
            part, rest = rest - earlier, earlier
            for rank, device in enumerate(sorted(replica.devices) if part and replica.id != first.id else ()):
                moved[device] = moved.get(device, 0) + (part + rank) // len(replica.devices)
        return moved

    def _advance_to(self, count: TokenCount | None, *, is_covered: bool) -> None:
        """A count can also fall, when tokens are taken back to be generated again."""
        input_before, output_before = self.count[:2] if self.count else (0, 0)
        input_tokens, output_tokens = count[:2] if count else (0, 0)
        if is_covered:
            self.free_input_tokens += max(0, input_tokens - input_before)
            self.free_output_tokens += max(0, output_tokens - output_before)
        self.free_input_tokens = min(self.free_input_tokens, input_tokens)
        self.free_output_tokens = min(self.free_output_tokens, output_tokens)
        self.count = count


async def settle(run: RunContext, reservation: Reservation, meter: Meter, last_request: ScheduledRequest) -> None:
    """The journal is a file beside the gateway, so the run waits for no actor. The ledger gets the usage in batches."""
    gateway, request, ended_s = run.gateway, meter.first_request or last_request, time.monotonic()
    owed = meter.owed(run.route.prices, has_failed=run.outcome == "failed")
    if request.is_batch and run.outcome != "completed":  # A batch's results hold only whole answers.
        owed = 0
    try:
        await reservation.hold_shortfall(owed)
    finally:
        charged = run.options.record.charged_nanos = reservation.charge(owed)
        gateway.runs_in_flight -= 1
        if run.caller.tenant and (usage := _usage_of(run, meter, request, charged, ended_s)):
            replica, terms = usage["replica"], usage["terms"]
            if request.is_batch and run.outcome == "completed":  # It is billed only if its answer is kept.
                gateway.batch_usage.add(UsageRecord(**usage))
            elif not replica and terms and terms.stream_ms < _AT_ONCE_MS and not meter.cost_nanos:
                gateway.journal.tally(UsageRecord(**usage))
            else:
                gateway.journal.append(usage)
            if terms and terms.overflow:
                gateway.metrics.note_overflow(run.route.model, terms.overflow)
            elif usage["tier"] == "seat" and not meter.outlived_bookings and (replica or usage["missed_ms"]):
                gateway.metrics.note_seat(usage["model"], missed=usage["missed_ms"] > 0)


def record_ending(run: RunContext, meter: Meter, last: ScheduledRequest) -> None:
    """Notes what the run came to in its request's record, which has its attempts already, and in the metrics."""
    record, first, ending, error = run.options.record, meter.first_request or last, _ending_of(run), run.error
    record.model, record.max_tokens = run.route.model, run.demand.max_tokens or None
    record.outcome = "refused" if ending == "busy" else ending
    record.overflow = run.overflow.reason if run.overflow and not last.booking else None
    if run.fell_back_from:
        record.fallbacks = [{"model": model, "error": code} for model, code in run.fell_back_from]
    if first.replica:
        record.tier, record.booking = first.tier, first.booking.id if first.booking else None
    if error:
        refusal = error if isinstance(error, Refusal) else unexpected()
        record.status, record.error = status_of(refusal), refusal.code
    elif ending == "completed":
        record.status = 200
    if count := meter.count:
        record.input_tokens, record.output_tokens = count.input_tokens, count.output_tokens
        record.cached_input_tokens, record.estimated = count.billed_cached_tokens or 0, count.estimated
        record.first_token_s = first.progress.first_s - record._arrived_s if first.progress.first_s else None
        record.tokens_per_s = last.progress.tokens_per_s or first.progress.tokens_per_s
        record.paused_s, record.slow_reader_s = meter.paused_s, last.progress.held_s
    note_ending(run, count, first)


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


def _usage_of(run: RunContext, meter: Meter, request: ScheduledRequest, nanos: int, now_s: float) -> Json | None:
    """Returns the fields of the run's `UsageRecord`.

    A run that no replica answered is recorded only if a booking's statement counts it, or if it had a cost.
    """
    count, (terms, credit_s) = meter.count, _terms_record(run, meter, request, now_s)
    booking = _booking_for(run, request) if terms and not terms.overflow else None
    if request.is_batch and request.booking and not request.booking.seat:  # A seat's statement is of its promises.
        booking = request.booking
    usage = {
        "id": run.options.run_id,
        "at": run.admitted_at,
        "tenant": request.tenant,
        "key": request.key,
        "model": run.route.lora.name if run.route.lora else run.route.model,
        "tier": request.tier_under(booking),
        "booking": booking and booking.id,
        "nanos": nanos,
        "outcome": run.outcome,
        "missed_ms": max(1, math.ceil(1000 * credit_s)) if terms and terms.miss else math.ceil(1000 * credit_s),
        "terms": terms,
        "cost_nanos": meter.cost_nanos,
    }
    if not count:
        # The space that is left in a full journal is for runs that are served.
        is_recorded = (terms or meter.cost_nanos) and run.gateway.journal.is_writable
        return usage | {"replica": "", "input_tokens": 0, "output_tokens": 0} if is_recorded else None
    speed, replica = request.progress.tokens_per_s if request.seat else None, request.granted_replica
    return usage | {
        "replica": replica.id,
        "input_tokens": count.input_tokens,
        "cached_input_tokens": count.billed_cached_tokens or 0,
        "output_tokens": count.output_tokens,
        "estimated": count.estimated,
        "busy_ms": round(1000 * meter.busy_s),
        "devices": tuple(sorted(replica.devices)) if replica.is_provider or len(replica.devices) > 1 else (),
        "moved_nanos": meter.moved_nanos(run.route.prices, nanos, replica),
        "wait_ms": round(1000 * (request.granted_s - request.arrived_s)),
        "tokens_per_s": speed and round(speed, 2),
        "paused_ms": math.ceil(1000 * meter.paused_s),
        "result_sha256": run.result_sha256,
        "member": run.caller.member,
        "user": run.options.record.user,
        "tags": run.options.record.tags,
    }


def _terms_record(
    run: RunContext, meter: Meter, request: ScheduledRequest, now_s: float
) -> tuple[TermsRecord | None, float]:
    """Returns what the statement of the tenant's booking says of the run, and the stream time that is credited."""
    count, progress, overflow = meter.count, request.progress, _overflow_of(run, request)
    if overflow:
        name, miss, credit_s = overflow.booking, None, 0.0
    elif (booking := _booking_for(run, request)) and (request.booking or not request.replica):
        name, (miss, credit_s) = booking.id, _miss_of(run, meter, request, now_s)
        if not count and run.outcome == "failed" and not _is_slotbooks_failure(run):
            return None, 0  # The client's own bad request, or its key's limit, says nothing of the booking.
    else:
        return None, 0
    return TermsRecord(
        booking=name,
        overflow=overflow and overflow.reason,
        waited_for=exceeded.reason if request.booking and (exceeded := request.overflow or run.overflow) else None,
        miss=miss,
        first_token_ms=round(1000 * (progress.first_s - request.arrived_s)) if count and progress.first_s else None,
        streams=request.slots,
        stream_ms=int(1000 * (now_s - (request.granted_s if request.replica else request.arrived_s))),
        # A seat judges a prompt by its estimate, and is charged for its true length.
        prompt_tokens=max(run.demand.input_tokens, count.input_tokens if count else 0),
        cached_tokens=request.expected_cached_tokens if request.cached_tokens is None else request.cached_tokens,
    ), credit_s


def _booking_for(run: RunContext, request: ScheduledRequest) -> PublishedBooking | None:
    """Returns the booking that gave the request its slots, or else the one that was active for it when it came."""
    if request.is_batch:  # No booking promises it anything, so it is neither a miss nor an overflow.
        return None
    if request.booking:
        return request.booking
    for booking in run.route.bookings:
        is_own = booking.tenant == request.tenant and booking.is_for(request.tenant, request.key)
        if is_own and booking.active and request.only_booking in (None, booking.id):
            return booking
    return None


def _overflow_of(run: RunContext, request: ScheduledRequest) -> SeatOverflow | None:
    """Returns which seat did not take the request, and why. One that got the seat after all did not overflow."""
    if request.booking:
        return None
    if request.overflow or not ((booking := _booking_for(run, request)) and booking.seat):
        return request.overflow or (run.overflow if run.fell_back_from else None)
    # No scheduler is asked about a seat that is down or out of reach. Its downtime is credited, so this is no miss.
    is_down = booking.id in run.gateway.router.routes.get(run.route.model, run.route).outages
    return SeatOverflow(booking.id, "unavailable") if request.pays_per_token or is_down else run.overflow


def overflow_header(run: RunContext, request: ScheduledRequest) -> dict[str, str]:
    """Also remembers the reason, so that the statement gives it too, whatever becomes of a later attempt."""
    overflow = _overflow_of(run, request)
    if not (request.booking or run.handler.reply.has_delivered):  # A stream that has begun gets no more headers.
        run.overflow = overflow
    return {"x-slotbook-overflow": overflow.reason} if overflow else {}


def _is_slotbooks_failure(run: RunContext) -> bool:
    """Tells whether the run failed, timed out in a queue or found no room, through no fault of its client's."""
    if run.outcome != "failed" or not isinstance(error := run.error, Refusal):
        return run.outcome == "failed"
    # These have a server's status, but the request crashes engines, or asks for more tokens than the time allows.
    if error.code == "request_suspected" or (error.code == "run_timeout" and run.handler.count()):
        return False
    return isinstance(error, Busy) or status_of(error) >= 500


def _miss_of(run: RunContext, meter: Meter, request: ScheduledRequest, now_s: float) -> tuple[MissReason | None, float]:
    """Returns how a request that did not overflow missed its seat's promise, if it did, and the time to credit."""
    if not ((booking := _booking_for(run, request)) and (seat := booking.seat)):
        return None, 0
    # One that had to wait beyond its seat's terms is promised nothing until it has a stream.
    spent_s = now_s - (request.granted_s if request.overflow else request.arrived_s)
    if _is_slotbooks_failure(run) and not meter.outlived_bookings:
        return "failed", spent_s * request.slots
    if run.outcome == "abandoned" and not request.progress.tokens and spent_s > (seat.first_token_s or spent_s):
        return "first_token", spent_s * request.slots
    if not meter.missed_s:
        return None, 0
    is_slow = meter.paused_s or (request.progress.tokens_per_s or seat.tokens_per_s) < seat.tokens_per_s
    return "rate" if is_slow else "first_token", meter.missed_s
