"""One run: reserve its money, take a slot, relay the answer, and settle exactly once."""

import asyncio
import time
from typing import Literal

import aiohttp

from cluster.clock import utc_now
from cluster.errors import Refusal, ReplicaFailed, Unavailable
from cluster.ledger import records
from cluster.ledger.callers import Caller
from cluster.ledger.messages import Replica
from serve_app.admission.pool import Ticket
from serve_app.admission.purse import Reservation
from serve_app.gateway import Gateway
from serve_app.inference.dialects import upstream_body
from serve_app.inference.meter import Meter
from serve_app.inference.relay import broken_off, chunks_of
from serve_app.inference.replies import Reply
from serve_app.inference.request import Request

_ATTEMPTS = 3


class _Unreachable(Exception):
    """The replica failed before it answered at all, so another may be tried."""


class Run:
    def __init__(self, gateway: Gateway, caller: Caller, request: Request, request_id: str, reply: Reply) -> None:
        assert caller.tenant is not None
        self._gateway = gateway
        self._caller = caller
        self._tenant = caller.tenant
        self._request = request
        self._request_id = request_id
        self._reply = reply
        self._pool = gateway.dispatcher.pool(request.model)
        request.check_against(self._pool.route)
        self._prices = self._pool.route.prices
        self._ticket = Ticket(self._tenant, request.sequences, time.monotonic())
        self._reservation: Reservation | None = None
        self._meter: Meter | None = None
        self._deadline = asyncio.timeout(gateway.snapshot.limits.run_timeout.total_seconds())
        self._interruption: Refusal | None = None

    async def serve(self) -> None:
        """To end it as its client's fault, cancel it."""
        outcome: Literal["completed", "abandoned", "failed"] = "abandoned"
        self._gateway.runs_under_way += 1
        try:
            meter = await self._generate_in_time()
            outcome = "completed"
        except Exception:
            outcome = "failed"
            raise
        finally:
            self._settle(outcome)  # before the last byte, so that no whole answer goes unrecorded
        await self._reply.finish(meter.usage())

    def _interrupt(self, refusal: Refusal) -> None:
        if not self._deadline.expired():
            self._interruption = refusal
            self._deadline.reschedule(0)

    async def _generate_in_time(self) -> Meter:
        try:
            async with self._deadline:
                return await self._generate()
        except TimeoutError:
            raise self._interruption or Unavailable(
                "run_timeout", "The request ran past the operator's time limit. Ask for fewer tokens."
            ) from None

    async def _generate(self) -> Meter:
        dispatcher = self._gateway.dispatcher
        if not self._pool.route.bookers.get(self._tenant):
            await self._reserve()  # first, so that a tenant who cannot pay takes no place in the queue
        for _ in range(_ATTEMPTS):
            self._gateway.require_open()
            replica = await dispatcher.acquire(self._pool, self._ticket, self._interrupt)
            if replica.hold is None:
                await self._reserve()  # its booking may have ended while it waited
            try:
                return await self._relay(replica)
            except _Unreachable:
                dispatcher.set_down(self._pool, replica, True)
                dispatcher.release(self._pool, self._ticket)
                self._ticket = Ticket(self._tenant, self._request.sequences, self._ticket.arrived_s)
        raise ReplicaFailed("replica_failed", f"No replica of {self._request.model} answered. Try again shortly.")

    async def _reserve(self) -> None:
        if self._caller.prepaid and self._reservation is None:
            worst = self._prices.charge(*self._request.most_tokens(self._pool.route.context))
            self._reservation = await self._gateway.funds.reserve(self._tenant, worst)

    async def _relay(self, replica: Replica) -> Meter:
        request, ticket = self._request, self._ticket
        body = upstream_body(request, replica, self._tenant, self._gateway.secret)
        meter = self._meter = Meter(request, replica.dialect)
        self._reply.headers = [
            (b"x-slotbook-tier", b"gpu" if replica.hold else b"spot"),
            (b"x-slotbook-replica", replica.id.encode()),
            (b"x-slotbook-queue-reason", ticket.reason.encode()),
        ]
        ticket.awaiting_token_since_s = time.monotonic()
        try:
            async with self._gateway.upstreams.post(replica, request.endpoint, body) as answer:
                async for chunks in chunks_of(answer, replica):
                    for chunk in chunks:
                        meter.read(chunk)
                        chunk["model"] = request.model
                    ticket.awaiting_token_since_s = None
                    if pieces := [chunk for chunk in chunks if chunk.get("choices")]:
                        await self._reply.add(pieces)
                    ticket.awaiting_token_since_s = time.monotonic()
        except (aiohttp.ClientError, OSError) as error:
            raise (broken_off() if meter.has_begun else _Unreachable()) from error
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise ReplicaFailed("replica_failed", "The replica's answer is not in OpenAI's form.") from error
        if meter.finished_choices < request.sequences:
            raise broken_off()
        return meter

    def _settle(self, outcome: Literal["completed", "abandoned", "failed"]) -> None:
        gateway, replica, meter = self._gateway, self._ticket.replica, self._meter
        gateway.runs_under_way -= 1
        gateway.dispatcher.release(self._pool, self._ticket)
        input_tokens, output_tokens = meter.tokens() if meter and meter.has_begun else (0, 0)
        undelivered = outcome == "failed" and not self._reply.has_begun
        nanos = 0 if undelivered or (replica and replica.hold) else self._prices.charge(input_tokens, output_tokens)
        if self._reservation:
            nanos = gateway.funds.purse.settle(self._reservation, nanos)
        if replica and meter and meter.has_begun:
            run = records.Run(
                id=self._request_id,
                at=utc_now(),
                tenant=self._tenant,
                key=self._caller.key,
                model=self._request.model,
                replica=replica.id,
                tier="gpu" if replica.hold else "spot",
                booking=replica.hold.booking if replica.hold else None,
                input_tokens=input_tokens,
                output_tokens=output_tokens,
                nanos=nanos,
                outcome=outcome,
                estimated=meter.is_estimate,
            )
            gateway.journal.append(run)
