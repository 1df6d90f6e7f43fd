"""Serves requests that came through another gateway, for a replica that this one holds.

This gateway gives them slots and passes the replica's bytes on. The other one meters them and answers the client, with
a `RemoteSlotLease`. A lease lasts no longer than its channel, and the request's body comes in a separate HTTP request.
"""

import asyncio
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from aiohttp import web

from cluster.common.errors import Moved, Refusal
from serve_app.common.host_counts import counter_for
from serve_app.common.replica_errors import CONNECTION_ERRORS, FORMAT_ERRORS
from serve_app.common.streams import EventReader, TokenBounds
from serve_app.common.upstream_response import UpstreamResponse
from serve_app.peers import messages
from serve_app.routing.dispatcher import Dispatcher
from serve_app.routing.router import LocalSlotLease
from serve_app.routing.upstreams import Upstreams
from serve_app.scheduler.request import ScheduledRequest

_NOT_OF_REQUEST = ("type", "keeps_channel", "request_id", "model", "waited_s", "in_background", "deadline_in_s")
_ASK_AGAIN_AFTER_S = 0.1
_RELEASE_WITHIN_S = 1
"""The other gateway has this long to end an interrupted run with the right error, before its lease is cut off."""

AfterWrite = Callable[[ScheduledRequest, UpstreamResponse], None]


@dataclass
class _PeerLease:
    lease: LocalSlotLease
    relaying: asyncio.Task[object] | None = None
    """The task that passes the replica's answer on, which is cancelled when the lease ends."""


class PeerHandler:
    def __init__(self, dispatcher: Dispatcher, upstreams: Upstreams, after_write: AfterWrite) -> None:
        self.leases: dict[str, _PeerLease] = {}
        self._dispatcher = dispatcher
        self._upstreams = upstreams
        self._after_write = after_write

    async def serve_lease(self, channel: messages.PeerChannel, opening: messages.AcquireSlots) -> bool:
        """Holds a place in a pool for the peer's request, until the peer releases it or the channel breaks."""
        if opening.model not in self._dispatcher.models():
            return False
        if self._dispatcher.is_retired:  # The peer asks again at once, and has yet to hear of this gateway's successor.
            await asyncio.sleep(_ASK_AGAIN_AFTER_S)
            channel.send(messages.PeerRefusal.of(Moved.away()))
            return False
        fields = {name: value for name, value in vars(opening).items() if name not in _NOT_OF_REQUEST}
        now_s = time.monotonic()
        deadline_s = None if opening.deadline_in_s is None else now_s + opening.deadline_in_s
        request = ScheduledRequest(arrived_s=now_s - opening.waited_s, deadline_s=deadline_s, **fields)
        request.untrusted_hosts &= self._dispatcher.has_opted_in(request.key)  # The peer's snapshot may be older.
        lease = LocalSlotLease(self._dispatcher, self._upstreams, self._dispatcher.pool(opening.model), request)
        held = self.leases[lease_id := secrets.token_hex(16)] = _PeerLease(lease)
        events = {
            "withdraw": lease.withdraw,
            "replica_failed": lease.note_failure,
            "cannot_continue": lease.note_cannot_continue,
        }
        admitting, is_released = None, False
        try:
            async with asyncio.timeout(None) as deadline:
                admitting = asyncio.create_task(_admit(channel, lease_id, lease, deadline, opening.in_background))
                async for message in channel:
                    if isinstance(message, messages.ReleaseSlots):
                        request.used, request.cached_tokens = message.used, message.cached_tokens
                        is_released = True
                        break
                    events[message.type]()
        except TimeoutError:
            pass
        finally:
            del self.leases[lease_id]
            for task in filter(None, (admitting, held.relaying)):
                task.cancel()
            lease.release()
        released = messages.SlotsReleased(
            booking=request.booking,
            busy_s=request.busy_s,
            expected_cached_tokens=request.expected_cached_tokens,
            preempted_for=request.preempted_for,
            overflow=request.overflow,
        )
        channel.send(released)
        return is_released

    async def relay(self, http: web.Request) -> web.StreamResponse:
        """Posts a leased request's body to its replica, and streams the answer back.

        Whatever goes wrong with the replica happens to this connection too, so that the other gateway sees the same.
        """
        body, response = await http.read(), web.StreamResponse()
        if (held := self.leases.get(http.match_info["lease"])) and held.lease.is_current:
            held.relaying, request, is_answered = asyncio.current_task(), held.lease.request, False
            try:
                async with held.lease.post(http.match_info["path"], body) as answer:
                    response.set_status(answer.status)
                    is_answered = True
                    return await _copy_answer(answer, request, http, response, self._after_write)
            except CONNECTION_ERRORS:
                # An error in the middle of a write is of the connection to the peer, and not of the replica.
                has_crashed = not request.granted_replica.is_provider and request.progress.writing_since_s is None
                if has_crashed or not is_answered:
                    held.lease.note_unreachable()
            finally:
                held.relaying = None
        if http.transport:
            http.transport.close()
        return response


async def _admit(
    channel: messages.PeerChannel, lease_id: str, lease: LocalSlotLease, deadline: asyncio.Timeout, in_background: bool
) -> None:
    """Enters the pool, and tells the peer what the scheduler decides."""

    def interrupt(refusal: Refusal) -> None:
        if deadline.when() is None:
            channel.send(messages.PeerRefusal.of(refusal))
            deadline.reschedule(asyncio.get_running_loop().time() + _RELEASE_WITHIN_S)

    def on_booking_end() -> None:
        channel.send(messages.LeaseEvent(type="booking_ended"))

    request = lease.request
    try:
        is_accepted = await lease.enter(interrupt, on_booking_end, in_background=in_background)
        channel.send(messages.SlotsQueued(is_accepted=is_accepted, **request.as_dict()))
        if is_accepted:
            await lease.wait_for_slots()
            replica = replace(request.granted_replica, profile=None, verification=None, bookings=())
            granted = messages.SlotsGranted(
                lease_id=lease_id,
                replica=replica,
                booking=request.booking,
                overflow=request.overflow,
                likely_cached_tokens=request.likely_cached_tokens,
            )
            channel.send(granted)
    except Refusal as refusal:
        channel.send(messages.PeerRefusal.of(refusal))


async def _copy_answer(
    answer: UpstreamResponse,
    request: ScheduledRequest,
    http: web.Request,
    response: web.StreamResponse,
    after_write: AfterWrite,
) -> web.StreamResponse:
    """Passes the bytes on unchanged. It also counts their tokens, since the scheduler must know how fast they come."""
    bounds = TokenBounds(request.slots, request.slots, request.input_tokens, max_tokens=request.max_tokens)
    events, counter, progress = EventReader(answer), counter_for(bounds, request.granted_replica), request.progress
    is_stream = answer.headers.get("content-type", "").startswith("text/event-stream")
    progress.writing_since_s = time.monotonic()
    await response.prepare(http)
    progress.written(time.monotonic())
    while data := await events.receive(is_finished=counter.is_finished):
        with suppress(*FORMAT_ERRORS, Refusal):  # The other gateway refuses a malformed answer.
            for chunk in events.parse(data) if is_stream else ():
                counter.read(chunk)
        request.cached_tokens = counter.cached_tokens
        request.note_output(counter.longest, time.monotonic())
        progress.writing_since_s = time.monotonic()
        await response.write(data)
        progress.written(time.monotonic())
        request.stall_detector.expect_output(request, time.monotonic())
        after_write(request, answer)
    request.stall_detector.note_output(request, time.monotonic())
    progress.finish(counter.longest)
    return response
