"""One run: make its reservation, relay the answer, and settle exactly once."""

import asyncio
import math
import time
from collections.abc import Callable
from functools import partial

import aiohttp

from cluster.errors import Abandoned, Busy, Invalid, NotFound, Refusal, ReplicaFailed, Unavailable
from cluster.ledger import records
from cluster.ledger.callers import Caller
from cluster.ledger.messages import Replica
from serve_app.admission.seat_terms import missed_s
from serve_app.admission.ticket import Ticket
from serve_app.gateway import Gateway
from serve_app.inference.endings import ending_of, log_failure
from serve_app.inference.exchange import Count, Delivery, Exchange, Headers
from serve_app.inference.options import Options
from serve_app.inference.relay import MALFORMED, broken_off
from serve_app.inference.reservation import Reservation
from serve_app.stays import Stay

_ATTEMPTS = 3
_BUSY_RUNS = 16
_LONG_ANSWER_S = 0.5
_UNTOUCHED_S = 1
"""A connection that fails this soon was closed before the request came, not because of it."""


class _Unreachable(Exception):
    """The replica never began on the request."""


class Run:
    def __init__(self, gateway: Gateway, caller: Caller, exchange: Exchange, options: Options) -> None:
        self._gateway = gateway
        self._caller = caller
        self._exchange = exchange
        self._options = options
        self._admitted_at = gateway.clock()
        route = self._route = gateway.holders.route(exchange.model)
        caller.require_model(exchange.model)
        if options.replica and options.replica not in (known := [replica.id for replica in route.replicas]):
            message = f"{route.model} has no such replica. It has: {', '.join(known[:20]) or 'none now'}."
            raise NotFound("replica_not_found", message, param="x-slotbook-replica")
        self._reservation = Reservation(gateway, caller, route, exchange.demand(route), self._admitted_at, options)
        self._deadline: asyncio.Timeout | None = None
        self._interruption: Refusal | None = None
        self._covered: tuple[int, int] | None = None
        """The input and output tokens that its booking had covered when it ended."""
        self._holding: asyncio.Task[None] | None = None
        self._last_replica: str | None = None
        self._error: Exception | None = None
        self.outcome: records.Outcome = "abandoned"

    @property
    def limit_headers(self) -> Headers:
        return [(name.encode(), value.encode()) for name, value in self._reservation.limit_headers.items()]

    async def answer(self, on_accepted: Callable[[], None] = lambda: None) -> None:
        """All but the last byte. Whatever comes of it, the run must then be settled."""
        self._gateway.runs_under_way += 1
        try:
            await self._answer_in_time(on_accepted)
        except Exception as error:
            self.fail(error)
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

    def settle(self, result_sha256: str | None = None) -> None:
        count, ticket = self._exchange.count(), self._reservation.ticket
        self._gateway.runs_under_way -= 1
        if self._holding:
            self._holding.cancel()
        nanos = self._reservation.settle(self._price(count, ticket))
        if count and ticket.replica and self._caller.tenant:
            self._gateway.journal.append(record := self._record(count, ticket, ticket.replica, nanos, result_sha256))
            if ticket.seat and self._covered is None:
                self._gateway.counts.note_seat(record.model, missed=record.missed_ms > 0)
        self._note_ending(count, ticket)

    def _note_ending(self, count: Count | None, ticket: Ticket) -> None:
        model, ending = self._route.model, ending_of(self.outcome, self._error)
        pool = None if ticket.replica else self._gateway.dispatcher.pools.get(model)
        self._gateway.counts.note_run(model, pool.tier_of(ticket) if pool else _tier(ticket), ending, ticket, count)
        if ending == "failed":
            response = {"response_id": self._options.run_id} if self._options.in_background else {}
            fields = {"tenant": self._caller.tenant, "model": model, "replica": self._last_replica, **response}
            log_failure(self._error, fields)
        self._error = None  # its traceback holds this run, and so the prompt, until the cycle is collected

    async def _leave(self) -> None:
        await self._reservation.leave(self._exchange.count(), refused=self.outcome == "failed")

    async def _answer_in_time(self, on_accepted: Callable[[], None]) -> None:
        limit_s, own_s = self._gateway.dispatcher.limits.run_timeout.total_seconds(), self._options.timeout_s
        try:
            async with asyncio.timeout(0 if self._interruption else min(limit_s, own_s or limit_s)) as self._deadline:
                await self._try_replicas(on_accepted)
        except TimeoutError:
            raise self._interruption or _too_late(limit_s, own_s) from None
        finally:
            self._deadline = None

    async def _try_replicas(self, on_accepted: Callable[[], None]) -> None:
        reservation = self._reservation
        for _ in range(_ATTEMPTS):
            stay = await reservation.take_slots(self.interrupt, self._become_spot, on_accepted)
            if not stay.is_current:
                await reservation.give_up_slots(avoid=False)
                continue
            try:
                return await self._relay_within_balance(stay)
            except _Unreachable:
                stay.note_unreachable()
                await reservation.give_up_slots(avoid=False)
            except (ReplicaFailed, Busy):
                stay.note_failure()
                # Only once, since the request may be what breaks them.
                if self._exchange.count() or reservation.ticket.avoid:
                    raise
                await reservation.give_up_slots(avoid=True)
                if not self._gateway.holders.has_replica_for(self._route.model, reservation.ticket):
                    raise
        raise ReplicaFailed("replica_failed", f"No replica of {self._exchange.model} answered. Try again shortly.")

    async def _relay_within_balance(self, stay: Stay) -> None:
        try:
            await self._relay(stay, cap := self._reservation.cap)
        except Invalid as refusal:
            if not cap or refusal.code != "context_length_exceeded" or self._exchange.count():
                raise
            await self._relay(stay, None)  # the cap does not fit beside the prompt, so the context is a tighter one

    async def _relay(self, stay: Stay, cap: int | None) -> None:
        ticket, replica, sent_s = stay.ticket, stay.ticket.replica, time.monotonic()
        assert replica is not None
        self._last_replica = replica.id
        headers = [
            (b"x-slotbook-tier", _tier(ticket).encode()),
            (b"x-slotbook-replica", replica.id.encode()),
            (b"x-slotbook-queue-reason", self._reservation.reason.encode()),
            (b"x-slotbook-gateway", self._gateway.directory.node.encode()),
            *self.limit_headers,
        ]
        try:
            async with stay.post(*self._exchange.ask(replica, cap)) as answer:
                if not answer.ok:  # a refusal is a sign of life too
                    ticket.pulse.heard(ticket, time.monotonic())
                delivery = Delivery(headers, self._route.pace_seats, partial(self._ease_off, ticket, answer))
                await self._exchange.relay(answer, ticket, delivery)
        except (aiohttp.ClientError, OSError) as error:
            untouched = self._exchange.count() is None and (
                isinstance(error, aiohttp.ClientConnectorError) or time.monotonic() - sent_s < _UNTOUCHED_S
            )
            raise (_Unreachable() if untouched else broken_off()) from error
        except MALFORMED as error:
            raise ReplicaFailed("replica_failed", "The replica's answer is not in OpenAI's form.") from error

    def _ease_off(self, ticket: Ticket, answer: aiohttp.ClientResponse) -> None:
        """Never where tokens are promised or timed, nor for a short answer, whose slot would be freed late."""
        gateway, progress = self._gateway, ticket.progress
        is_long = progress.last_s - progress.first_s > _LONG_ANSWER_S
        if gateway.runs_under_way >= _BUSY_RUNS and is_long and not (ticket.hold or ticket.speedometer):
            gateway.read_batcher.pause(answer, gateway.dispatcher.limits.stream_interval.total_seconds())

    def _become_spot(self) -> None:
        """Its booking has ended, so the rest is paid for, or else cut off."""

        async def hold_or_stop() -> None:
            try:
                await self._reservation.hold_in_full()
            except Refusal as refusal:
                self.interrupt(refusal)

        count = self._exchange.count()
        self._covered = (count.input_tokens, count.output_tokens) if count else (0, 0)
        self._holding = asyncio.create_task(hold_or_stop())

    def _price(self, count: Count | None, ticket: Ticket) -> int:
        covered = self._covered if ticket.hold else (0, 0)
        if not (count and covered and (count.delivered or self.outcome != "failed")):
            return 0
        input_tokens, output_tokens = count.input_tokens - covered[0], count.output_tokens - covered[1]
        return self._reservation.prices.charge(max(0, input_tokens), max(0, output_tokens))

    def _record(self, count: Count, ticket: Ticket, replica: Replica, nanos: int, digest: str | None) -> records.Run:
        speed = ticket.progress.tokens_per_s if ticket.seat else None
        return records.Run(
            id=self._options.run_id,
            at=self._admitted_at,
            tenant=ticket.tenant,
            key=ticket.key,
            model=self._exchange.model,
            replica=replica.id,
            tier=_tier(ticket),
            booking=ticket.hold.booking if ticket.hold else None,
            input_tokens=count.input_tokens,
            output_tokens=count.output_tokens,
            nanos=nanos,
            outcome=self.outcome,
            estimated=count.estimated,
            busy_ms=round(1000 * ticket.busy_s),
            devices=tuple(sorted(replica.devices)) if replica.is_provider or len(replica.devices) > 1 else (),
            wait_ms=round(1000 * (ticket.granted_s - ticket.arrived_s)),
            tokens_per_s=speed and round(speed, 2),
            missed_ms=math.ceil(1000 * missed_s(ticket)) if self._covered is None else 0,  # else it outlived its seat
            result_sha256=digest,
        )


def _too_late(limit_s: float, own_s: float | None) -> Refusal:
    if own_s and own_s < limit_s:
        return Abandoned("deadline_exceeded", f"The request ran past its own x-slotbook-timeout of {own_s:g} s.")
    return Unavailable("run_timeout", "The request ran past the operator's time limit. Ask for fewer tokens.")


def _tier(ticket: Ticket) -> records.Tier:
    return ("seat" if ticket.seat else "gpu") if ticket.hold else "spot"
