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
from serve_app.routing.slot_lease import LocalStay
from serve_app.routing.upstreams import Upstreams
from serve_app.scheduler.ticket import Ticket

_TOLD_WITHIN_S = 1
"""For the other gateway to end a run that was interrupted, with the right error, before it is cut off."""


@dataclass
class _Guest:
    stay: LocalStay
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
        ticket = Ticket(arrived_s=time.monotonic() - asked.waited_s, **terms)
        stay = LocalStay(self._dispatcher, self._upstreams, self._dispatcher.pool(asked.model), ticket)
        guest = self._guests[name := secrets.token_hex(16)] = _Guest(stay)
        notes = {
            "recall": stay.recall,
            "replica_failed": stay.note_failure,
            "cannot_continue": stay.note_cannot_continue,
        }
        admitting = None
        try:
            async with asyncio.timeout(None) as deadline:
                admitting = asyncio.create_task(_admit(line, name, stay, deadline, patiently=asked.patiently))
                async for message in messages:
                    if isinstance(message, Leave):
                        ticket.used = message.used
                        break
                    notes[message.says]()
        except TimeoutError:
            pass
        finally:
            del self._guests[name]
            for task in filter(None, (admitting, guest.relaying)):
                task.cancel()
            stay.release()
        line.say(Left(hold=ticket.hold, busy_s=ticket.busy_s, paused=ticket.paused))

    async def relay(self, request: web.Request) -> web.StreamResponse:
        """Whatever goes wrong with the replica happens to this connection, so that the other gateway sees the same."""
        body, response = await request.read(), web.StreamResponse()
        if (guest := self._guests.get(request.match_info["stay"])) and guest.stay.is_current:
            guest.relaying, is_answered = asyncio.current_task(), False
            try:
                async with guest.stay.post(request.match_info["path"], body) as answer:
                    response.set_status(answer.status)
                    is_answered = True
                    return await _pass_on(answer, guest.stay.ticket, request, response)
            except BROKEN:
                ticket = guest.stay.ticket
                has_crashed = (
                    not ticket.granted.is_provider and ticket.progress.writing_since_s is None
                )  # else a write failed
                if has_crashed or not is_answered:
                    guest.stay.note_unreachable()
            finally:
                guest.relaying = None
        if request.transport:
            request.transport.close()
        return response


async def _admit(line: Line, name: str, stay: LocalStay, deadline: asyncio.Timeout, *, patiently: bool) -> None:
    def interrupt(refusal: Refusal) -> None:
        if deadline.when() is None:
            line.say(Refused.of(refusal))
            deadline.reschedule(asyncio.get_running_loop().time() + _TOLD_WITHIN_S)

    ticket = stay.ticket
    try:
        is_taken = await stay.enter(interrupt, lambda: line.say(Note(says="booking_ended")), patiently=patiently)
        line.say(Entered(is_taken=is_taken, reason=ticket.reason))
        if is_taken:
            replica = replace(await stay.granted(), profile=None, evidence=None, holds=())
            line.say(Granted(stay=name, replica=replica, hold=ticket.hold, is_owed=ticket.is_owed))
    except Refusal as refusal:
        line.say(Refused.of(refusal))


async def _pass_on(
    answer: aiohttp.ClientResponse, ticket: Ticket, request: web.Request, response: web.StreamResponse
) -> web.StreamResponse:
    """Admission needs to know how fast the tokens come, so they are counted here as well."""
    shape = Shape(ticket.slots, ticket.slots, ticket.input_tokens, max_tokens=ticket.max_tokens)
    events, meter = Events(answer), Meter(shape, ticket.granted.dialect)
    is_stream = answer.content_type == "text/event-stream"
    ticket.progress.writing_since_s = time.monotonic()
    await response.prepare(request)
    ticket.progress.written(time.monotonic())
    while data := await events.receive(is_finished=meter.is_finished):
        with suppress(*MALFORMED, Refusal):  # the other gateway refuses it
            for chunk in events.parse(data) if is_stream else ():
                meter.read(chunk)
        ticket.heard(meter.longest, time.monotonic())
        ticket.progress.writing_since_s = time.monotonic()
        await response.write(data)
        ticket.progress.written(time.monotonic())
        ticket.pulse.expect(ticket, time.monotonic())
    ticket.pulse.heard(ticket, time.monotonic())
    ticket.progress.finish(meter.longest)
    return response
