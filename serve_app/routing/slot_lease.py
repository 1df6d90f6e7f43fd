"""A ticket's stay in one gateway's pool, from when it enters until it leaves."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

import aiohttp

from cluster.protocol.gateway import Replica
from serve_app.routing.cancel_handle import Cord
from serve_app.routing.dispatcher import Dispatcher, Interrupt
from serve_app.routing.upstreams import Upstreams
from serve_app.scheduler.pool import Pool
from serve_app.scheduler.ticket import PauseCause, Ticket


class Stay(Protocol):
    ticket: Ticket

    async def enter(self, interrupt: Interrupt, on_booking_end: Callable[[], None], *, patiently: bool) -> bool:
        """Into slots or a queue. False if the ticket does not pay, and no booking here covers it."""

    async def granted(self) -> Replica: ...

    def recall(self) -> None:
        """If it still waits, `granted` raises Moved."""

    @property
    def is_current(self) -> bool:
        """Whether what was granted may still be sent."""

    def post(self, path: str, body: bytes) -> AbstractAsyncContextManager[aiohttp.ClientResponse]: ...

    def pause(self, cause: PauseCause) -> None:
        """What was posted is broken off."""

    def note_unreachable(self) -> None: ...

    def note_cannot_continue(self) -> None: ...

    def note_failure(self) -> None: ...

    def release(self) -> asyncio.Task[None] | None:
        """Whatever came of entering. The task, if any, ends when the slots are free."""


class LocalStay:
    def __init__(self, dispatcher: Dispatcher, upstreams: Upstreams, pool: Pool, ticket: Ticket) -> None:
        self.ticket = ticket
        self._dispatcher = dispatcher
        self._upstreams = upstreams
        self._pool = pool
        self._patiently = False
        self._cord = Cord()

    async def enter(self, interrupt: Interrupt, on_booking_end: Callable[[], None], *, patiently: bool) -> bool:
        if not (self.ticket.pays or self._pool.covers(self.ticket, time.monotonic())):
            return False
        self._patiently = patiently
        await self._dispatcher.enter(self._pool, self.ticket, interrupt, on_booking_end, self._cord.cut)
        return True

    async def granted(self) -> Replica:
        return await self._dispatcher.granted(self.ticket, patiently=self._patiently)

    def recall(self) -> None:
        self._dispatcher.recall(self.ticket)

    @property
    def is_current(self) -> bool:
        return self.ticket.replica is not None and self._pool.members.is_current(self.ticket.replica)

    def post(self, path: str, body: bytes) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        if not self.ticket.paused:
            self.ticket.pulse.expect(self.ticket, time.monotonic())
        return self._cord.hold(self._upstreams.post(self.ticket.granted, path, body, self.ticket))

    def pause(self, cause: PauseCause) -> None:
        self._dispatcher.pause(self.ticket, cause)

    def note_unreachable(self) -> None:
        if not self.ticket.paused:
            self._dispatcher.set_down(self._pool, self.ticket.granted, True)

    def note_cannot_continue(self) -> None:
        self.ticket.can_continue = False
        self._pool.members.note_more_than_text(self.ticket.granted)

    def note_failure(self) -> None:
        self._pool.members.note_failure(self.ticket.granted, time.monotonic())

    def release(self) -> None:
        self._dispatcher.release(self.ticket)
