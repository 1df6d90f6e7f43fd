"""A slot lease on another gateway's pool. `handler.py` is the other side."""

import asyncio
import time
from collections.abc import Callable

from cluster.common.errors import Moved, Refusal
from cluster.protocol.heartbeat import Peer
from serve_app.common.upstream_response import PendingResponse
from serve_app.peers import messages
from serve_app.peers.channel import Incoming
from serve_app.peers.client import PeerClient, PeerSession
from serve_app.routing.request_handle import Interrupt
from serve_app.routing.upstreams import CancelHandle
from serve_app.scheduler.request import PreemptionCause, ScheduledRequest


class RemoteSlotLease:
    """Implements `SlotLease`. The peer schedules a copy of the request, and its messages update the one here."""

    is_current = True
    """The peer checks this for itself, just before it sends."""

    def __init__(self, client: PeerClient, peer: Peer, model: str, request: ScheduledRequest) -> None:
        self.request = request
        self._client = client
        self._peer = peer
        self._model = model
        self._session: PeerSession | None = None
        self._lease_id = ""
        self._cancel_handle = CancelHandle()
        self._is_turned_away = self._is_released = False
        self._queued, self._decided = asyncio.Event(), asyncio.Event()

    async def enter(self, interrupt: Interrupt, on_booking_end: Callable[[], None], *, in_background: bool) -> bool:
        self._interrupt, self._on_booking_end = interrupt, on_booking_end
        waited_s = time.monotonic() - self.request.arrived_s
        deadline_in_s = self.request.deadline_s and self.request.deadline_s - time.monotonic()
        fields = messages.fields_of_request(self.request)
        fields.update(model=self._model, waited_s=waited_s, in_background=in_background, deadline_in_s=deadline_in_s)
        opening = messages.AcquireSlots.model_validate(fields)
        self._session = self._client.begin(self._peer, opening, self._on_message)
        await self._queued.wait()
        if self.request.refusal:
            raise self.request.refusal
        return not self._is_turned_away

    async def wait_for_slots(self) -> None:
        await self._decided.wait()
        if self.request.refusal:
            raise self.request.refusal

    def post(self, path: str, body: bytes) -> PendingResponse:
        assert self._session is not None
        return self._cancel_handle.attach(self._session.post(self._lease_id, path, body))

    def withdraw(self) -> None:
        self._send(messages.LeaseEvent(type="withdraw"))

    def preempt(self, cause: PreemptionCause) -> None:
        self.request.preempted_for = cause
        self._cancel_handle.abort()

    def note_unreachable(self) -> None:
        """Does nothing, since the peer has seen the failure for itself."""

    def note_failure(self) -> None:
        self._send(messages.LeaseEvent(type="replica_failed"))

    def note_cannot_continue(self) -> None:
        self.request.can_continue = False
        self._send(messages.LeaseEvent(type="cannot_continue"))

    def release(self) -> asyncio.Future[None] | None:
        if self._is_released or not self._session:
            return None
        self._is_released = True
        if seat := self.request.seat:
            self.request.progress.stop(seat.tokens_per_s, time.monotonic())
        return self._session.close(
            messages.ReleaseSlots(used=self.request.used, cached_tokens=self.request.cached_tokens)
        )

    def _send(self, event: messages.LeaseEvent) -> None:
        if self._session:
            self._session.send(event)

    def _on_message(self, message: Incoming) -> None:
        request = self.request
        match message:
            case messages.SlotsQueued():
                self._is_turned_away = not message.is_accepted
                request.reason, request.overflow, request.awaited = message.reason, message.overflow, message.awaited
                self._queued.set()
            case messages.SlotsGranted() if not request.refusal:
                request.replica, request.booking, request.granted_s = message.replica, message.booking, time.monotonic()
                self._lease_id, request.overflow = message.lease_id, message.overflow
                request.likely_cached_tokens = message.likely_cached_tokens
                self._queued.set()
                self._decided.set()
            case messages.LeaseEvent() if not self._is_released:
                self._on_booking_end()
            case messages.SlotsReleased() if not self._is_turned_away:  # Else the request is in another pool by now.
                request.overflow = message.overflow
                if self._lease_id:
                    request.booking, request.busy_s = message.booking, message.busy_s
                    request.expected_cached_tokens = message.expected_cached_tokens
                    request.preempted_for = request.preempted_for or message.preempted_for
            case messages.PeerRefusal():
                self._end(message.refusal)
            case None if not self._is_released and request.replica:
                self._cancel_handle.abort()  # A peer that only falls silent would keep the answer waiting.
            case None:
                self._end(Moved.away())

    def _end(self, refusal: Refusal) -> None:
        """Interrupts the run if it has slots, and otherwise ends its wait."""
        if self._is_released:
            return
        if self.request.replica:
            self._interrupt(refusal)
        else:
            self.request.refuse(refusal)
            self._queued.set()
            self._decided.set()
