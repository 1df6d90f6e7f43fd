"""Requests that came through another gateway, for a replica that this one holds.

This gateway gives them slots and passes the replica's bytes on. The other meters them, and answers the client.
"""

import asyncio
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass, replace

import aiohttp
from aiohttp import web

from cluster.common.errors import Refusal
from serve_app.peers.wire import Enter, Entered, Granted, Leave, Left, Line, Note, Refused
from serve_app.pipeline.meter import Meter, Shape
from serve_app.pipeline.relay import BROKEN, MALFORMED, Events
from serve_app.routing.dispatcher import Dispatcher
from serve_app.routing.slot_lease import LocalSlotLease
from serve_app.routing.upstreams import Upstreams
from serve_app.scheduler.request import ScheduledRequest

_TOLD_WITHIN_S = 1
"""For the other gateway to end a run that was interrupted, with the right error, before it is cut off."""


@dataclass
class _Guest:
    lease: LocalSlotLease
    relaying: asyncio.Task[object] | None = None


class Guests:
    def __init__(self, dispatcher: Dispatcher, upstreams: Upstreams) -> None:
        self._dispatcher = dispatcher
        self._upstreams = upstreams
        self._guests: dict[str, _Guest] = {}

    def __len__(self) -> int:
        return len(self._guests)

    async def host(self, line: Line) -> None:
        """For as long as the line lasts."""
        asked = await anext(messages := aiter(line), None)
        if not isinstance(asked, Enter) or asked.model not in self._dispatcher.models():
            return
        terms = asked.model_dump(exclude={"says", "model", "waited_s", "patiently"})
        request = ScheduledRequest(arrived_s=time.monotonic() - asked.waited_s, **terms)
        lease = LocalSlotLease(self._dispatcher, self._upstreams, self._dispatcher.pool(asked.model), request)
        guest = self._guests[name := secrets.token_hex(16)] = _Guest(lease)
        notes = {
            "recall": lease.recall,
            "replica_failed": lease.note_failure,
            "cannot_continue": lease.note_cannot_continue,
        }
        admitting = None
        try:
            async with asyncio.timeout(None) as deadline:
                admitting = asyncio.create_task(_admit(line, name, lease, deadline, in_background=asked.in_background))
                async for message in messages:
                    if isinstance(message, Leave):
                        request.used = message.used
                        break
                    notes[message.says]()
        except TimeoutError:
            pass
        finally:
            del self._guests[name]
            for task in filter(None, (admitting, guest.relaying)):
                task.cancel()
            lease.release()
        line.say(Left(hold=request.hold, busy_s=request.busy_s, preempted_for=request.preempted_for))

    async def relay(self, http: web.Request) -> web.StreamResponse:
        """Whatever goes wrong with the replica happens to this connection, so that the other gateway sees the same."""
        body, response = await http.read(), web.StreamResponse()
        if (guest := self._guests.get(http.match_info["stay"])) and guest.lease.is_current:
            guest.relaying, is_answered = asyncio.current_task(), False
            try:
                async with guest.lease.post(http.match_info["path"], body) as answer:
                    response.set_status(answer.status)
                    is_answered = True
                    return await _pass_on(answer, guest.lease.request, http, response)
            except BROKEN:
                request = guest.lease.request
                has_crashed = (
                    not request.granted.is_provider and request.progress.writing_since_s is None
                )  # else a write failed
                if has_crashed or not is_answered:
                    guest.lease.note_unreachable()
            finally:
                guest.relaying = None
        if http.transport:
            http.transport.close()
        return response


async def _admit(
    line: Line, name: str, lease: LocalSlotLease, deadline: asyncio.Timeout, *, in_background: bool
) -> None:
    def interrupt(refusal: Refusal) -> None:
        if deadline.when() is None:
            line.say(Refused.of(refusal))
            deadline.reschedule(asyncio.get_running_loop().time() + _TOLD_WITHIN_S)

    request = lease.request
    try:
        is_taken = await lease.enter(
            interrupt, lambda: line.say(Note(says="booking_ended")), in_background=in_background
        )
        line.say(Entered(is_taken=is_taken, reason=request.reason))
        if is_taken:
            replica = replace(await lease.granted(), profile=None, verification=None, holds=())
            line.say(Granted(lease=name, replica=replica, hold=request.hold, is_owed=request.is_owed))
    except Refusal as refusal:
        line.say(Refused.of(refusal))


async def _pass_on(
    answer: aiohttp.ClientResponse, request: ScheduledRequest, http: web.Request, response: web.StreamResponse
) -> web.StreamResponse:
    """Admission needs to know how fast the tokens come, so they are counted here as well."""
    shape = Shape(request.slots, request.slots, request.input_tokens, max_tokens=request.max_tokens)
    events, meter = Events(answer), Meter(shape, request.granted.dialect)
    is_stream = answer.content_type == "text/event-stream"
    request.progress.writing_since_s = time.monotonic()
    await response.prepare(http)
    request.progress.written(time.monotonic())
    while data := await events.receive(is_finished=meter.is_finished):
        with suppress(*MALFORMED, Refusal):  # the other gateway refuses it
            for chunk in events.parse(data) if is_stream else ():
                meter.read(chunk)
        request.note_output(meter.longest, time.monotonic())
        request.progress.writing_since_s = time.monotonic()
        await response.write(data)
        request.progress.written(time.monotonic())
        request.stall_detector.expect_output(request, time.monotonic())
    request.stall_detector.note_output(request, time.monotonic())
    request.progress.finish(meter.longest)
    return response
