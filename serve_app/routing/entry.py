"""A dispatcher's ways to reach one request. If one of its callbacks raises, that request alone is ended."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from cluster.common.errors import Refusal
from serve_app.scheduler.isolation import isolated
from serve_app.scheduler.pool import Pool
from serve_app.scheduler.request import ScheduledRequest


@dataclass
class Entry:
    pool: Pool
    request: ScheduledRequest
    _interrupt: Callable[[Refusal], None]
    _on_booking_end: Callable[[], None] | None
    _hang_up: Callable[[], None]
    turn: asyncio.Event = field(default_factory=asyncio.Event)
    """It is set once the ticket has slots or a refusal."""

    def refuse(self, refusal: Refusal) -> None:
        """Takes a waiting ticket out of its queue."""
        self.request.refuse(refusal)
        self.turn.set()
        self.pool.leave(self.request, time.monotonic())

    def interrupt(self, refusal: Refusal) -> None:
        with isolated(lambda _: self._hang_up() if self.request.replica else self.refuse(refusal)):
            self._interrupt(refusal)

    def hang_up(self) -> None:
        with isolated(self._interrupt):
            self._hang_up()

    def note_booking_end(self) -> None:
        """Only the first call tells the request."""
        tell, self._on_booking_end = self._on_booking_end, None
        if tell:
            with isolated(self.interrupt):
                tell()
