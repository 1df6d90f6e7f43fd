"""The dispatcher's handle on one request: the event on which it waits, and the callbacks that reach its run."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from cluster.common.errors import Refusal
from serve_app.scheduler.pool import Pool
from serve_app.scheduler.request import ScheduledRequest, isolated

Interrupt = Callable[[Refusal], None]
"""Ends a run with this refusal, wherever the run is waiting."""


@dataclass
class RequestHandle:
    """Guards a request's callbacks: if one raises, that request alone is ended, by whichever other means is left."""

    pool: Pool
    request: ScheduledRequest
    _interrupt: Interrupt
    _on_booking_end: Callable[[], None] | None = None
    _abort_upstream: Callable[[], None] = lambda: None
    decided: asyncio.Event = field(default_factory=asyncio.Event)
    """The dispatcher sets this once the request has slots or a refusal."""

    def refuse(self, refusal: Refusal) -> None:
        """Takes a waiting request out of its queue, and wakes it."""
        self.request.refuse(refusal)
        self.decided.set()
        self.pool.leave(self.request, time.monotonic())

    def interrupt(self, refusal: Refusal) -> None:
        with isolated(lambda _: self._abort_upstream() if self.request.replica else self.refuse(refusal)):
            self._interrupt(refusal)

    def abort_upstream(self) -> None:
        """Closes the request's connection to its replica. The run then goes on as if the replica had broken off."""
        with isolated(self._interrupt):
            self._abort_upstream()

    def note_booking_end(self) -> None:
        """Tells the run that the rest of its answer must be paid for. Only the first call does anything."""
        notify, self._on_booking_end = self._on_booking_end, None
        if notify:
            with isolated(self.interrupt):
                notify()
