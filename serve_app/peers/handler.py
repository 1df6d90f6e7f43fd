"""Serves requests that came through another gateway, for a replica that this one holds.

This gateway gives them slots and passes the replica's bytes on. The other one meters them and answers the client, with
a `RemoteSlotLease`. A lease lasts no longer than its channel.
"""

import asyncio
import itertools
import logging
import math
import time
from dataclasses import replace

from aiohttp import web

from cluster.common.errors import Moved, Refusal
from cluster.common.logs import REQUEST_ID, TRACEPARENT
from cluster.protocol.snapshot import Replica
from serve_app.common.replica_errors import CONNECTION_ERRORS
from serve_app.peers import messages
from serve_app.peers.answer_copy import AfterWrite, AnswerCopy, AnswerSink
from serve_app.peers.channel import Incoming, MessageChannel, OnIncoming, PeerChannel
from serve_app.peers.websocket_channel import ResponseSink
from serve_app.routing.dispatcher import Dispatcher
from serve_app.routing.router import LocalSlotLease
from serve_app.routing.upstreams import Upstreams
from serve_app.scheduler.request import ScheduledRequest

logger = logging.getLogger(__name__)

_ASK_AGAIN_AFTER_S = 0.1
_MOST_BRIEFS = 64
_RELEASE_WITHIN_S = 1
"""The other gateway has this long to end an interrupted run with the right error, before its lease is cut off."""


class PeerHandler:
    def __init__(self, dispatcher: Dispatcher, upstreams: Upstreams, after_write: AfterWrite) -> None:
        self.leases: dict[str, _PeerLease] = {}
        self._briefs: dict[str, tuple[Replica, Replica]] = {}
        self.numbers = itertools.count()
        self.dispatcher, self.upstreams, self.after_write = dispatcher, upstreams, after_write

    def serve_lease(self, channel: MessageChannel, opening: messages.AcquireSlots) -> OnIncoming:
        """Holds a place in a pool for the peer's request, until the peer releases it or the channel breaks."""
        pool, fields, now_s = self.dispatcher.pool(opening.model), messages.fields_of_request(opening), time.monotonic()
        deadline_s = None if opening.deadline_in_s is None else now_s + opening.deadline_in_s
        request = ScheduledRequest(arrived_s=now_s - opening.waited_s, deadline_s=deadline_s, **fields)
        request.untrusted_hosts &= self.dispatcher.has_opted_in(request.key)  # The peer's snapshot may be older.
        lease = LocalSlotLease(self.dispatcher, self.upstreams, pool, request)
        return _PeerLease(self, channel, lease, opening).receive

    def in_brief(self, replica: Replica) -> Replica:
        """Leaves out what only the scheduler needs. The copy is kept, since making it takes longer than sending it."""
        whole, brief = self._briefs.get(replica.id, (None, replica))
        if whole is not replica:
            brief = replace(replica, profile=None, verification=None, bookings=())
            self._briefs = dict(list(self._briefs.items())[-_MOST_BRIEFS:]) | {replica.id: (replica, brief)}
        return brief

    async def relay(self, http: web.Request) -> web.StreamResponse:
        """Answers a gateway of 0.4, for which a broken answer must break the connection."""
        body, sink = await http.read(), ResponseSink(http)
        if held := self.leases.get(http.match_info["lease"]):
            held.relaying = asyncio.current_task()
            try:
                if await held.relay(http.match_info["path"], body, sink):
                    return sink.response
            finally:
                held.relaying = None
        if http.transport:
            http.transport.close()
        return sink.response


class _PeerLease:
    """One lease of another gateway's, which acts on that gateway's messages and tells it what the scheduler decides."""

    def __init__(
        self, handler: PeerHandler, channel: MessageChannel, lease: LocalSlotLease, opening: messages.AcquireSlots
    ) -> None:
        self._handler, self._channel, self._lease, self._opening = handler, channel, lease, opening
        self._id = str(next(handler.numbers))
        self._post: messages.PostBody | None = None
        self._status = 0
        self._is_interrupted = self._has_had_last_word = False
        self.relaying: asyncio.Task[object] | None = None
        """The task that passes the replica's answer on, which is cancelled when the lease ends."""
        self._admitting = asyncio.create_task(self._admit())
        handler.leases[self._id] = self

    def receive(self, incoming: Incoming) -> None:
        lease = self._lease
        match incoming:
            case bytes() if self._post:
                self.relaying = asyncio.create_task(self._answer(self._post, incoming))
            case messages.PostBody():
                self._post = incoming
            case messages.ReleaseSlots():
                lease.request.used, lease.request.cached_tokens = incoming.used, incoming.cached_tokens
                self._end()
            case messages.LeaseEvent():
                events = {
                    "withdraw": lease.withdraw,
                    "replica_failed": lease.note_failure,
                    "cannot_continue": lease.note_cannot_continue,
                    "abort": self._stop_relaying,
                }
                events[incoming.type]()
            case None:
                self._end()

    async def relay(self, path: str, body: bytes, sink: AnswerSink) -> bool:
        """Posts the body to the replica, passes the answer on, and says whether all of it came."""
        lease, request, self._status = self._lease, self._lease.request, 0
        if not lease.is_current:
            return False
        try:
            async with lease.post(path, body) as answer:
                self._status = answer.status
                await AnswerCopy(answer, request, sink, self._handler.after_write).run()
        except CONNECTION_ERRORS:
            # An error in the middle of a write is of the connection to the peer, and not of the replica.
            has_crashed = not request.granted_replica.is_provider and request.progress.writing_since_s is None
            if has_crashed or not self._status:
                lease.note_unreachable()
            return False
        return True

    async def _admit(self) -> None:
        REQUEST_ID.set(self._opening.request_id or REQUEST_ID.get())
        lease, request = self._lease, self._lease.request
        try:
            if self._handler.dispatcher.is_retired:
                await asyncio.sleep(_ASK_AGAIN_AFTER_S)  # The peer has yet to hear of this gateway's successor.
                raise Moved.away()
            in_background = self._opening.in_background
            is_accepted = await lease.enter(self._interrupt, self._on_booking_end, in_background=in_background)
            if not request.replica or request.reason != "none" or request.awaited:
                why = {"reason": request.reason, "overflow": request.overflow, "awaited": request.awaited}
                self._tell(messages.SlotsQueued(is_accepted=is_accepted, **why), more=bool(request.replica))
            if is_accepted:
                await lease.wait_for_slots()
                granted = messages.SlotsGranted(
                    lease_id=self._id,
                    replica=self._handler.in_brief(request.granted_replica),
                    booking=request.booking,
                    overflow=request.overflow,
                    likely_cached_tokens=request.likely_cached_tokens,
                )
                self._tell(granted)
        except Refusal as refusal:
            self._tell(messages.PeerRefusal.of(refusal))

    async def _answer(self, post: messages.PostBody, body: bytes) -> None:
        REQUEST_ID.set(self._opening.request_id)
        TRACEPARENT.set(post.traceparent)
        channel, request = self._channel, self._lease.request
        assert isinstance(channel, PeerChannel)
        try:
            is_whole = await self.relay(post.path, body, channel)
        except Exception:
            logger.exception("An answer could not be passed on")
            if is_whole := not self._status:  # A broken connection would have the request sent again.
                channel.send(messages.AnswerBegun(status=500, retry_after=None))
        # A booking's next request must find its stream free, so that release is waited for.
        if is_whole and self._status == 200 and not (request.booking or request.stream_of or request.overflow):
            self._lease.count_busy_time()
            self._say_last_word(more=True)
        channel.send(messages.AnswerEnded(is_whole=is_whole))

    def _interrupt(self, refusal: Refusal) -> None:
        if not self._is_interrupted:
            self._is_interrupted = True
            self._tell(messages.PeerRefusal.of(refusal))
            self._channel.close_in(_RELEASE_WITHIN_S)

    def _on_booking_end(self) -> None:
        self._tell(messages.LeaseEvent(type="booking_ended"))

    def _stop_relaying(self) -> None:
        if self.relaying:
            self.relaying.cancel()

    def _end(self) -> None:
        if self._handler.leases.pop(self._id, None):
            self._admitting.cancel()
            self._stop_relaying()
            self._lease.release()
            self._say_last_word()
            self._channel.close_in(math.inf)

    def _say_last_word(self, *, more: bool = False) -> None:
        if not self._has_had_last_word:
            request = self._lease.request
            released = messages.SlotsReleased(
                booking=request.booking,
                busy_s=request.busy_s,
                expected_cached_tokens=request.expected_cached_tokens,
                preempted_for=request.preempted_for,
                overflow=request.overflow,
            )
            self._tell(released, more=more)
            self._has_had_last_word = True

    def _tell(self, message: messages.PeerMessage, *, more: bool = False) -> None:
        """After the last word the channel may be another lease's."""
        if not self._has_had_last_word:
            self._channel.send(message, more=more)
