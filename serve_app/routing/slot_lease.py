"""A ticket's stay in one gateway's pool, from when it enters until it leaves."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

import aiohttp

from cluster.protocol.snapshot import Replica
from serve_app.routing.cancel_handle import CancelHandle
from serve_app.routing.dispatcher import Dispatcher, Interrupt
from serve_app.routing.upstreams import Upstreams
from serve_app.scheduler.pool import Pool
from serve_app.scheduler.request import PreemptionCause, ScheduledRequest


class SlotLease(Protocol):
    request: ScheduledRequest

    async def enter(self, interrupt: Interrupt, on_booking_end: Callable[[], None], *, in_background: bool) -> bool:
        """Into slots or a queue. False if the ticket does not pay, and no booking here covers it."""

    async def granted(self) -> Replica: ...

    def recall(self) -> None:
        """If it still waits, `granted` raises Moved."""

    @property
    def is_current(self) -> bool:
        """Whether what was granted may still be sent."""

    def post(self, path: str, body: bytes) -> AbstractAsyncContextManager[aiohttp.ClientResponse]: ...

    def pause(self, cause: PreemptionCause) -> None:
        """What was posted is broken off."""

    def note_unreachable(self) -> None: ...

    def note_cannot_continue(self) -> None: ...

    def note_failure(self) -> None: ...

    def release(self) -> asyncio.Task[None] | None:
        """Whatever came of entering. The task, if any, ends when the slots are free."""


class LocalSlotLease:
    def __init__(self, dispatcher: Dispatcher, upstreams: Upstreams, pool: Pool, request: ScheduledRequest) -> None:
        self.request = request
        self._dispatcher = dispatcher
        self._upstreams = upstreams
        self._pool = pool
        self._patiently = False
        self._cord = CancelHandle()

    async def enter(self, interrupt: Interrupt, on_booking_end: Callable[[], None], *, in_background: bool) -> bool:
        if not (self.request.pays_per_token or self._pool.covers(self.request, time.monotonic())):
            return False
        self._patiently = in_background
        await self._dispatcher.enter(self._pool, self.request, interrupt, on_booking_end, self._cord.cut)
        return True

    async def granted(self) -> Replica:
        return await self._dispatcher.granted(self.request, in_background=self._patiently)

    def recall(self) -> None:
        self._dispatcher.recall(self.request)

    @property
    def is_current(self) -> bool:
        return self.request.replica is not None and self._pool.members.is_current(self.request.replica)

    def post(self, path: str, body: bytes) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        if not self.request.preempted_for:
            self.request.stall_detector.expect_output(self.request, time.monotonic())
        return self._cord.hold(self._upstreams.post(self.request.granted, path, body, self.request))

    def pause(self, cause: PreemptionCause) -> None:
        self._dispatcher.pause(self.request, cause)

    def note_unreachable(self) -> None:
        if not self.request.preempted_for:
            self._dispatcher.set_down(self._pool, self.request.granted, True)

    def note_cannot_continue(self) -> None:
        self.request.can_continue = False
        self._pool.members.note_more_than_text(self.request.granted)

    def note_failure(self) -> None:
        self._pool.members.note_failure(self.request.granted, time.monotonic())

    def release(self) -> None:
        self._dispatcher.release(self.request)
