"""One run: reserve its money, take a slot, relay the answer, and settle exactly once."""

import asyncio
import time

import aiohttp

from cluster.clock import utc_now
from cluster.errors import Refusal, ReplicaFailed, Unavailable
from cluster.ledger import records
from cluster.ledger.callers import Caller
from cluster.ledger.messages import Replica
from serve_app.admission.member import Ticket
from serve_app.admission.purse import Reservation
from serve_app.gateway import Gateway
from serve_app.inference.exchange import Exchange
from serve_app.inference.relay import MALFORMED, broken_off

_ATTEMPTS = 3


class _Unreachable(Exception):
    """The connection failed before the replica answered at all, so another may be tried."""


class Run:
    def __init__(self, gateway: Gateway, caller: Caller, exchange: Exchange, request_id: str) -> None:
        assert caller.tenant is not None
        self._gateway = gateway
        self._caller = caller
        self._tenant = caller.tenant
        self._exchange = exchange
        self._request_id = request_id
        self._admitted_at = utc_now()
        self._bounds = caller.bounds(self._admitted_at)
        self._pool = gateway.dispatcher.pool(exchange.model)
        caller.require_model(exchange.model)
        exchange.check_against(self._pool.route)
        self._prices = self._pool.route.prices
        self._ticket = Ticket(self._tenant, exchange.slots, time.monotonic(), caller.key)
        self._reservation: Reservation | None = None
        self._deadline = asyncio.timeout(gateway.snapshot.limits.run_timeout.total_seconds())
        self._interruption: Refusal | None = None
        self._covered: tuple[int, int] | None = None
        """The input and output tokens that its booking had covered when it ended."""
        self._reserving: asyncio.Task[None] | None = None

    async def serve(self) -> None:
        """To end it as its client's fault, cancel it."""
        outcome: records.Outcome = "abandoned"
        self._gateway.runs_under_way += 1
        try:
            await self._answer_in_time()
            outcome = "completed"
        except Exception:
            outcome = "failed"
            raise
        finally:
            self._settle(outcome)  # before the last byte, so that no whole answer goes unrecorded
        await self._exchange.finish()

    def _interrupt(self, refusal: Refusal) -> None:
        if not self._deadline.expired():
            self._interruption = refusal
            self._deadline.reschedule(0)

    def _become_spot(self) -> None:
        """Its booking has ended, so the rest is paid for, or else cut off."""

        async def reserve_or_stop() -> None:
            try:
                await self._reserve()
            except Refusal as refusal:
                self._interrupt(refusal)

        count = self._exchange.count()
        self._covered = (count.input_tokens, count.output_tokens) if count else (0, 0)
        self._reserving = asyncio.create_task(reserve_or_stop())

    async def _answer_in_time(self) -> None:
        try:
            async with self._deadline:
                await self._answer()
        except TimeoutError:
            raise self._interruption or Unavailable(
                "run_timeout", "The request ran past the operator's time limit. Ask for fewer tokens."
            ) from None

    async def _answer(self) -> None:
        dispatcher = self._gateway.dispatcher
        for _ in range(_ATTEMPTS):
            self._ticket.pays = not self._pool.covers(self._ticket)
            if self._ticket.pays:
                await self._reserve()  # first, so that a tenant who cannot pay takes no place in the queue
            self._gateway.require_open(booked=not self._ticket.pays)
            replica = await dispatcher.acquire(self._pool, self._ticket, self._interrupt, self._become_spot)
            if self._ticket.hold is None:
                await self._reserve()  # its booking may have ended while it waited
            try:
                return await self._relay(replica)
            except _Unreachable:
                dispatcher.set_down(self._pool, replica, True)
                dispatcher.release(self._pool, self._ticket)
                self._ticket = Ticket(self._tenant, self._exchange.slots, self._ticket.arrived_s, self._caller.key)
        raise ReplicaFailed("replica_failed", f"No replica of {self._exchange.model} answered. Try again shortly.")

    async def _reserve(self) -> None:
        if self._bounds and self._reservation is None:
            worst = self._prices.charge(*self._exchange.most_tokens(self._pool.route.context))
            self._reservation = await self._gateway.funds.reserve(self._bounds, worst)

    async def _relay(self, replica: Replica) -> None:
        ticket = self._ticket
        headers = [
            (b"x-slotbook-tier", _tier(ticket).encode()),
            (b"x-slotbook-replica", replica.id.encode()),
            (b"x-slotbook-queue-reason", ticket.reason.encode()),
        ]
        ticket.pulse.expect(ticket, sent_s := time.monotonic())
        try:
            async with self._gateway.upstreams.post(replica, *self._exchange.ask(replica)) as answer:
                if not answer.ok:  # a refusal is a sign of life too
                    ticket.pulse.heard(ticket, time.monotonic())
                await self._exchange.relay(answer, ticket, headers)
        except (aiohttp.ClientError, OSError) as error:
            # One that the replica had worked on may be what broke it, and must not break the next.
            untouched = self._exchange.count() is None and (
                isinstance(error, aiohttp.ClientConnectorError) or time.monotonic() - sent_s < 1
            )
            raise (_Unreachable() if untouched else broken_off()) from error
        except MALFORMED as error:
            raise ReplicaFailed("replica_failed", "The replica's answer is not in OpenAI's form.") from error

    def _settle(self, outcome: records.Outcome) -> None:
        gateway, ticket, replica, count = self._gateway, self._ticket, self._ticket.replica, self._exchange.count()
        gateway.runs_under_way -= 1
        gateway.dispatcher.release(self._pool, self._ticket)
        if self._reserving:
            self._reserving.cancel()
        covered = self._covered if ticket.hold else (0, 0)
        nanos = 0
        if count and covered and (count.delivered or outcome != "failed"):
            nanos = self._prices.charge(
                max(0, count.input_tokens - covered[0]), max(0, count.output_tokens - covered[1])
            )
        if self._bounds:
            nanos = gateway.funds.purse.settle(self._reservation, nanos) if self._reservation else 0
        if count and replica:
            run = records.Run(
                id=self._request_id,
                at=self._admitted_at,
                tenant=self._tenant,
                key=self._caller.key,
                model=self._exchange.model,
                replica=replica.id,
                tier=_tier(ticket),
                booking=ticket.hold.booking if ticket.hold else None,
                input_tokens=count.input_tokens,
                output_tokens=count.output_tokens,
                nanos=nanos,
                outcome=outcome,
                estimated=count.estimated,
                busy_ms=round(1000 * ticket.busy_s),
                devices=tuple(sorted(replica.devices)) if replica.is_provider or len(replica.devices) > 1 else (),
            )
            gateway.journal.append(run)


def _tier(ticket: Ticket) -> records.Tier:
    return ("seat" if ticket.hold.seat else "gpu") if ticket.hold else "spot"
