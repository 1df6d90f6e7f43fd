"""A ticket's stay in another gateway's pool. The ticket here follows the one there."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import aiohttp

from cluster.common.errors import Moved, Refusal
from cluster.protocol.heartbeat import Peer
from cluster.protocol.snapshot import Replica
from serve_app.peers.client import Call, Peers
from serve_app.peers.wire import Enter, Entered, Granted, Leave, Left, Message, Note, Refused
from serve_app.routing.cancel_handle import CancelHandle
from serve_app.routing.dispatcher import Interrupt
from serve_app.scheduler.request import PreemptionCause, ScheduledRequest


class RemoteSlotLease:
    def __init__(self, peers: Peers, peer: Peer, model: str, request: ScheduledRequest) -> None:
        self.request = request
        self._peers = peers
        self._peer = peer
        self._model = model
        self._call: Call | None = None
        self._name = ""
        self._cord = CancelHandle()
        self._is_taken = self._has_left = False
        self._entered, self._decided = asyncio.Event(), asyncio.Event()

    async def enter(self, interrupt: Interrupt, on_booking_end: Callable[[], None], *, in_background: bool) -> bool:
        self._interrupt, self._on_booking_end = interrupt, on_booking_end
        waited_s = time.monotonic() - self.request.arrived_s
        asked = Enter(model=self._model, waited_s=waited_s, in_background=in_background, **vars(self.request))
        self._call = self._peers.open_session(self._peer, "stays", asked, self._hear)
        await self._entered.wait()
        if self.request.refusal:
            raise self.request.refusal
        return self._is_taken

    async def granted(self) -> Replica:
        await self._decided.wait()
        if self.request.refusal:
            raise self.request.refusal
        assert self.request.replica is not None
        return self.request.replica

    def recall(self) -> None:
        self._say(Note(says="recall"))

    @property
    def is_current(self) -> bool:
        """Its holder checks, just before it sends."""
        return True

    def post(self, path: str, body: bytes) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        return self._cord.hold(self._peers.post(self._peer, f"stays/{self._name}/{path}", body))

    def pause(self, cause: PreemptionCause) -> None:
        self.request.preempted_for = cause
        self._cord.cut()

    def note_cannot_continue(self) -> None:
        self.request.can_continue = False
        self._say(Note(says="cannot_continue"))

    def note_unreachable(self) -> None:
        """Its holder has seen that for itself."""

    def note_failure(self) -> None:
        self._say(Note(says="replica_failed"))

    def release(self) -> asyncio.Task[None] | None:
        if self._has_left or not self._call:
            return None
        self._has_left = True
        if seat := self.request.seat:
            self.request.progress.stop(seat.tokens_per_s, time.monotonic())
        return self._call.hang_up(Leave(used=self.request.used))

    def _say(self, note: Note) -> None:
        if self._call:
            self._call.say(note)

    def _hear(self, message: Message | None) -> None:
        request = self.request
        match message:
            case Entered():
                self._is_taken, request.reason = message.is_taken, message.reason
                self._entered.set()
            case Granted() if not request.refusal:
                request.replica, request.hold, request.is_owed = message.replica, message.hold, message.is_owed
                self._name, request.granted_s = message.lease, time.monotonic()
                self._decided.set()
            case Note() if not self._has_left:
                self._on_booking_end()
            case Left() if self._name:
                request.hold, request.busy_s = message.hold, message.busy_s
                request.preempted_for = request.preempted_for or message.preempted_for
            case Refused():
                self._end(message.refusal)
            case None if not self._has_left and request.replica:
                self._cord.cut()  # a peer that only falls silent would keep the answer waiting
            case None:
                self._end(Moved.away())

    def _end(self, refusal: Refusal) -> None:
        if self._has_left:
            return
        if self.request.replica:
            self._interrupt(refusal)
        else:
            self.request.refusal = self.request.refusal or refusal
            self._entered.set()
            self._decided.set()
