"""One run: make its reservation, get the answer in time, and settle exactly once."""

import asyncio
import hashlib
import math
import time
from collections.abc import Callable
from functools import partial

from cluster.common.errors import Abandoned, Conflict, NotFound, Refusal, Unavailable
from cluster.protocol import records
from cluster.protocol.callers import Caller
from cluster.protocol.records import UsageRecord
from serve_app.gateway.gateway import Gateway
from serve_app.pipeline.attempts import suspected
from serve_app.pipeline.endings import ending_of, log_failure
from serve_app.pipeline.exchange import Count, Exchange, Headers
from serve_app.pipeline.options import Options
from serve_app.pipeline.pieces import Pieces
from serve_app.pipeline.reservation import Reservation
from serve_app.scheduler.request import ScheduledRequest


class Run:
    def __init__(self, gateway: Gateway, caller: Caller, exchange: Exchange, options: Options) -> None:
        self._gateway = gateway
        self._caller = caller
        self._exchange = exchange
        self._options = options
        self._admitted_at = gateway.clock()
        route = self._route = gateway.router.route(exchange.model)
        caller.require_model(exchange.model)
        if options.replica and options.replica not in (known := [replica.id for replica in route.replicas]):
            message = f"{route.model} has no such replica. It has: {', '.join(known[:20]) or 'none now'}."
            raise NotFound("replica_not_found", message, param="x-slotbook-replica")
        usable = (hold.booking for hold in route.holds if hold.active and hold.is_for(caller.tenant or "", caller.key))
        if options.booking and options.booking not in usable:
            message = f"That is not a booking of {route.model} that is active now and that this key may use."
            raise Conflict("booking_not_active", message, param="x-slotbook-booking")
        if gateway.poison_list and gateway.poison_list.includes(self._identity(), time.monotonic()):
            raise suspected()
        self._reservation = Reservation(gateway, caller, route, exchange.demand(route), self._admitted_at, options)
        self._pieces = Pieces(gateway, route, exchange, self._reservation)
        self._deadline: asyncio.Timeout | None = None
        self._interruption: Refusal | None = None
        self._holding: asyncio.Task[None] | None = None
        self._error: Exception | None = None
        self.outcome: records.Outcome = "abandoned"

    @property
    def limit_headers(self) -> Headers:
        return self._reservation.limit_header_bytes

    async def answer(self, on_accepted: Callable[[], None] = lambda: None) -> None:
        """All but the last byte. Whatever comes of it, the run must then be settled."""
        self._gateway.runs_in_flight += 1
        try:
            await self._answer_in_time(on_accepted)
        except Exception as error:
            self.fail(error)
            if self._pieces.attempts.is_suspect:
                await self._gateway.add_to_poison_list(self._identity())
            if isinstance(error, Refusal) and (headers := self._reservation.limit_headers):
                raise error.with_headers(headers) from None
            raise
        else:
            self.outcome = "completed"
        finally:
            await self._leave()

    def fail(self, error: Exception) -> None:
        self.outcome, self._error = "abandoned" if isinstance(error, Abandoned) else "failed", error

    def interrupt(self, refusal: Refusal) -> None:
        self._interruption = self._interruption or refusal
        if self._deadline and not self._deadline.expired():
            self._deadline.reschedule(0)

    async def settle(self, result_sha256: str | None = None) -> None:
        count, bill, reservation = self._exchange.count(), self._pieces.bill, self._reservation
        if self._holding:
            self._holding.cancel()
        bill.add_piece(reservation.ticket, count)
        is_payable = count and (self.outcome != "failed" or (count.delivered and count.output_tokens))
        owed = bill.nanos(reservation.prices) if is_payable else 0
        try:
            await reservation.hold_shortfall(owed)
        finally:
            self._close(count, reservation.settle(owed), result_sha256)

    def _close(self, count: Count | None, nanos: int, result_sha256: str | None) -> None:
        bill, reservation = self._pieces.bill, self._reservation
        self._gateway.runs_in_flight -= 1
        if count and bill.first and self._caller.tenant:
            self._gateway.journal.append(record := self._record(count, bill.first, nanos, result_sha256))
            if bill.first.seat and not bill.has_outlived_booking:
                self._gateway.metrics.note_seat(record.model, missed=record.missed_ms > 0)
        self._note_ending(count, bill.first or reservation.ticket)

    def _identity(self) -> bytes:
        """The same at every gateway, unlike Python's own hash."""
        return hashlib.blake2s(f"{self._caller.tenant}\n".encode() + self._exchange.identity()).digest()

    def _note_ending(self, count: Count | None, ticket: ScheduledRequest) -> None:
        model, ending = self._route.model, ending_of(self.outcome, self._error)
        pool = None if ticket.replica else self._gateway.dispatcher.pools.get(model)
        self._gateway.metrics.note_run(model, pool.tier_of(ticket) if pool else ticket.tier, ending, ticket, count)  # type: ignore[arg-type]
        if ending == "failed":
            response = {"response_id": self._options.run_id} if self._options.in_background else {}
            fields = {"tenant": self._caller.tenant, "model": model, "replica": self._pieces.last_replica, **response}
            log_failure(self._error, fields)
        self._error = None  # its traceback holds this run, and so the prompt, until the cycle is collected

    async def _leave(self) -> None:
        await self._reservation.leave(self._exchange.count(), refused=self.outcome == "failed")

    async def _answer_in_time(self, on_accepted: Callable[[], None]) -> None:
        limit_s, own_s = self._gateway.dispatcher.limits.run_timeout.total_seconds(), self._options.timeout_s
        take_slots = partial(self._reservation.take_slots, self.interrupt, self._become_spot, on_accepted)
        try:
            async with asyncio.timeout(0 if self._interruption else min(limit_s, own_s or limit_s)) as self._deadline:
                await self._pieces.relay(take_slots)
        except TimeoutError:
            raise self._interruption or _too_late(limit_s, own_s) from None
        finally:
            self._deadline = None

    def _become_spot(self) -> None:
        """Its booking has ended, so the rest is paid for, or else cut off."""

        async def hold_or_stop() -> None:
            try:
                await self._reservation.hold_in_full()
            except Refusal as refusal:
                self.interrupt(refusal)

        self._pieces.bill.note_booking_end(self._reservation.ticket, self._exchange.count())
        self._holding = asyncio.create_task(hold_or_stop())

    def _record(self, count: Count, ticket: ScheduledRequest, nanos: int, digest: str | None) -> UsageRecord:
        speed, replica, bill = ticket.progress.tokens_per_s if ticket.seat else None, ticket.granted, self._pieces.bill
        return UsageRecord(
            id=self._options.run_id,
            at=self._admitted_at,
            tenant=ticket.tenant,
            key=ticket.key,
            model=self._exchange.model,
            replica=replica.id,
            tier=ticket.tier,
            booking=ticket.hold.booking if ticket.hold else None,
            input_tokens=count.input_tokens,
            output_tokens=count.output_tokens,
            nanos=nanos,
            outcome=self.outcome,
            estimated=count.estimated,
            busy_ms=round(1000 * bill.busy_s),
            devices=tuple(sorted(replica.devices)) if replica.is_provider or len(replica.devices) > 1 else (),
            wait_ms=round(1000 * (ticket.granted_s - ticket.arrived_s)),
            tokens_per_s=speed and round(speed, 2),
            missed_ms=bill.missed_ms,
            paused_ms=math.ceil(1000 * self._pieces.gaps.total_s),
            result_sha256=digest,
        )


def _too_late(limit_s: float, own_s: float | None) -> Refusal:
    if own_s and own_s < limit_s:
        return Abandoned("deadline_exceeded", f"The request ran past its own x-slotbook-timeout of {own_s:g} s.")
    return Unavailable("run_timeout", "The request ran past the operator's time limit. Ask for fewer tokens.")
