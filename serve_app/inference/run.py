"""One run: reserve its money, take a slot, relay the answer, and settle exactly once."""

import asyncio
import time

import aiohttp

from cluster.clock import utc_now
from cluster.errors import Refusal, ReplicaFailed, Unavailable
from cluster.ledger import records
from cluster.ledger.callers import Caller
from cluster.ledger.messages import Replica
from serve_app.admission.pool import Ticket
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
        self._pool = gateway.dispatcher.pool(exchange.model)
        exchange.check_against(self._pool.route)
        self._prices = self._pool.route.prices
        self._ticket = Ticket(self._tenant, exchange.slots, time.monotonic())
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
        if not self._pool.route.bookers.get(self._tenant):
            await self._reserve()  # first, so that a tenant who cannot pay takes no place in the queue
        for _ in range(_ATTEMPTS):
            self._gateway.require_open(booked=bool(self._pool.route.bookers.get(self._tenant)))
            replica = await dispatcher.acquire(self._pool, self._ticket, self._interrupt, self._become_spot)
            if replica.hold is None:
                await self._reserve()  # its booking may have ended while it waited
            try:
                return await self._relay(replica)
            except _Unreachable:
                dispatcher.set_down(self._pool, replica, True)
                dispatcher.release(self._pool, self._ticket)
                self._ticket = Ticket(self._tenant, self._exchange.slots, self._ticket.arrived_s)
        raise ReplicaFailed("replica_failed", f"No replica of {self._exchange.model} answered. Try again shortly.")

    async def _reserve(self) -> None:
        if self._caller.prepaid and self._reservation is None:
            worst = self._prices.charge(*self._exchange.most_tokens(self._pool.route.context))
            self._reservation = await self._gateway.funds.reserve(self._tenant, worst)

    async def _relay(self, replica: Replica) -> None:
        ticket = self._ticket
        headers = [
            (b"x-slotbook-tier", _tier(replica).encode()),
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
        gateway, replica, count = self._gateway, self._ticket.replica, self._exchange.count()
        gateway.runs_under_way -= 1
        gateway.dispatcher.release(self._pool, self._ticket)
        if self._reserving:
            self._reserving.cancel()
        covered = self._covered if replica and replica.hold else (0, 0)
        nanos = 0
        if count and covered and (count.delivered or outcome != "failed"):
            nanos = self._prices.charge(
                max(0, count.input_tokens - covered[0]), max(0, count.output_tokens - covered[1])
            )
        if self._caller.prepaid:
            nanos = gateway.funds.purse.settle(self._reservation, nanos) if self._reservation else 0
        if count and replica:
            run = records.Run(
                id=self._request_id,
                at=utc_now(),
                tenant=self._tenant,
                key=self._caller.key,
                model=self._exchange.model,
                replica=replica.id,
                tier=_tier(replica),
                booking=replica.hold.booking if replica.hold else None,
                input_tokens=count.input_tokens,
                output_tokens=count.output_tokens,
                nanos=nanos,
                outcome=outcome,
                estimated=count.estimated,
            )
            gateway.journal.append(run)


def _tier(replica: Replica) -> records.Tier:
    return "gpu" if replica.hold else "spot"
