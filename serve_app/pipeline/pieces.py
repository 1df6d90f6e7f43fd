"""Gets a run's answer from replicas: in one piece, or in several if it is paused or broken off."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial

import aiohttp

from cluster.common.errors import Busy, Invalid, Refusal, ReplicaFailed
from cluster.protocol.snapshot import Route
from serve_app.gateway.gateway import Gateway
from serve_app.pipeline.attempts import Attempts, suspected
from serve_app.pipeline.bill import Bill
from serve_app.pipeline.exchange import Delivery, Exchange, Headers
from serve_app.pipeline.gaps import Gaps
from serve_app.pipeline.relay import BROKEN, MALFORMED, NotReady, broken_off
from serve_app.pipeline.reservation import Reservation
from serve_app.routing.dispatcher import device_booked
from serve_app.routing.router import SlotLease
from serve_app.scheduler.request import ScheduledRequest

_BUSY_RUNS = 16
_LONG_ANSWER_S = 0.5
_UNTOUCHED_S = 1
"""A connection that fails this soon may have been closed before the request came."""
_BACK_OFF_S, _LONGEST_BACK_OFF_S = 0.5, 4
"""Longer for each failure in a row. A dying engine answers with failures for a few seconds."""


class Pieces:
    def __init__(self, gateway: Gateway, route: Route, exchange: Exchange, reservation: Reservation) -> None:
        self._gateway = gateway
        self._route = route
        self._exchange = exchange
        self._reservation = reservation
        self.attempts = Attempts()
        self.bill = Bill()
        self.gaps = Gaps(exchange.keep_alive)
        self.last_replica: str | None = None
        self._answered: ScheduledRequest | None = None
        """The last to get a status from its replica."""
        self._failures_in_a_row = 0

    async def relay(self, take_slots: Callable[[], Awaitable[SlotLease]]) -> None:
        try:
            lease = await take_slots()
            while not await self._is_last(lease):
                try:
                    lease = await take_slots()
                except Refusal as refusal:
                    had_no_place = lease.request.preempted_for == "booking" and refusal.code == "model_unavailable"
                    raise device_booked() if had_no_place else refusal from None
        finally:
            self.gaps.close(time.monotonic())

    async def _is_last(self, lease: SlotLease) -> bool:
        """Relays one piece. Unless that ends the answer, the reservation is then ready for the next."""
        if not lease.is_current:
            await self._after_break(lease, was_sent=False)
            return False
        try:
            await self._relay_within_balance(lease)
        except BROKEN as error:
            await self._after_break(lease, was_sent=not isinstance(error, aiohttp.ClientConnectorError))
        except Invalid as refusal:
            if lease.request.weights:  # it is the continuation that was refused, not what the client sent
                raise broken_off() from refusal
            raise
        except (ReplicaFailed, Busy) as failure:
            await self._after_failure(lease, failure)
        except MALFORMED as error:
            malformed = ReplicaFailed("replica_failed", "The replica's answer is not in OpenAI's form.")
            if self._exchange.count():  # who can say how much of it went out
                raise malformed from error
            await self._after_failure(lease, malformed)
        else:
            return True
        return False

    async def _after_break(self, lease: SlotLease, *, was_sent: bool) -> None:
        """The connection has ended. Only the replica's holder knows whether that was a pause."""
        ticket, replica = lease.request, lease.request.granted
        is_untouched = ticket is not self._answered and (
            not was_sent or time.monotonic() - ticket.granted_s < _UNTOUCHED_S
        )
        if is_untouched or not replica.is_provider:
            lease.note_unreachable()
        was_drained = not is_untouched and self._gateway.router.is_draining(self._route.model, replica)
        await self._reservation.give_up_slots()
        if was_drained:  # its time was up, which is no crash
            ticket.preempted_for = ticket.preempted_for or "drain"
        if not ticket.preempted_for:
            crashed = replica if was_sent and not replica.is_provider else None
            self.attempts.note_break(crashed, answered=self._exchange.count() is not None)
        self._go_on(
            ticket, broken_off(), is_resumed=bool(ticket.preempted_for or ticket.is_resumed or not is_untouched)
        )

    async def _after_failure(self, lease: SlotLease, failure: Refusal) -> None:
        """The replica lives, or did so a moment ago."""
        ticket = lease.request
        is_still_waiting = ticket.is_resumed and not ticket.progress.tokens
        lease.note_failure()
        if not (is_still_waiting and isinstance(failure, NotReady | Busy)):  # else only the time bounds it
            self.attempts.note_break(None, answered=self._exchange.count() is not None)
        await self._reservation.give_up_slots()
        if is_still_waiting or (ticket.is_preemptible and self._exchange.count()):
            self._go_on(ticket, failure, is_resumed=True)
            self._failures_in_a_row = self._failures_in_a_row + 1 if is_still_waiting else 0
            await asyncio.sleep(min(_BACK_OFF_S * self._failures_in_a_row, _LONGEST_BACK_OFF_S))
            return self._reservation.require_time_left()
        # To another replica, and only once, since the request may be what breaks them.
        has_another = self._gateway.router.has_another_replica(self._route.model, ticket)
        if self._reservation.has_changed_replica or not has_another:
            raise failure
        return self._go_on(ticket, failure, is_resumed=ticket.is_resumed or ticket.progress.tokens > 0, avoid=True)

    def _go_on(self, ticket: ScheduledRequest, failure: Refusal, *, is_resumed: bool, avoid: bool = False) -> None:
        if self.attempts.are_used_up:
            raise suspected() if self.attempts.is_suspect else failure
        if not self._exchange.rewind(ticket):
            raise failure
        self.bill.add_piece(ticket, count := self._exchange.count())
        if is_resumed:
            if ticket.preempted_for or not self.gaps.is_open:
                self._gateway.metrics.note_interruption(self._route.model, ticket.preempted_for or "failure")
            self.gaps.open(ticket.progress.last_s if count and ticket.progress.tokens else ticket.granted_s)
        self._reservation.renew(count, self.bill.covered[1], is_resumed=is_resumed, avoid=avoid)

    async def _relay_within_balance(self, lease: SlotLease) -> None:
        earlier = self._exchange.count() if lease.request.is_resumed else None
        try:
            await self._relay(lease, cap := self._reservation.cap)
        except Invalid as refusal:
            if not cap or refusal.code != "context_length_exceeded" or self._exchange.count() != earlier:
                raise
            await self._relay(lease, None)  # the cap does not fit beside the prompt, so the context is a tighter one

    async def _relay(self, lease: SlotLease, cap: int | None) -> None:
        ticket, self.last_replica = lease.request, lease.request.granted.id
        async with lease.post(*self._exchange.ask(ticket, cap)) as answer:
            self._answered = ticket
            if not answer.ok:  # a refusal is a sign of life too
                ticket.stall_detector.note_output(ticket, time.monotonic())
            after_write = partial(self._after_write, ticket, answer)
            delivery = Delivery(self._headers(ticket), self._route.pace_seats, after_write, lease.note_cannot_continue)
            await self._exchange.relay(answer, ticket, delivery)

    def _headers(self, ticket: ScheduledRequest) -> Headers:
        return [
            (b"x-slotbook-tier", ticket.tier.encode()),
            (b"x-slotbook-replica", ticket.granted.id.encode()),
            (b"x-slotbook-queue-reason", self._reservation.reason.encode()),
            (b"x-slotbook-gateway", self._gateway.directory.node.encode()),
            *self._reservation.limit_header_bytes,
        ]

    def _after_write(self, ticket: ScheduledRequest, answer: aiohttp.ClientResponse) -> None:
        gateway, progress = self._gateway, ticket.progress
        if self.gaps.is_open:
            self.gaps.close(time.monotonic())
        # Not where tokens are promised or timed, nor for a short answer, whose slot would be freed late.
        is_long = progress.last_s - progress.first_s > _LONG_ANSWER_S
        if gateway.runs_in_flight >= _BUSY_RUNS and is_long and not (ticket.hold or ticket.latency_estimator):
            gateway.read_batcher.pause(answer, gateway.dispatcher.limits.stream_interval.total_seconds())
