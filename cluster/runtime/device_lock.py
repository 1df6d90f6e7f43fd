"""The lock under which engines take turns to load and stop on one device.

It gives each rise and fall of the device's memory a single cause, so that the memory can be attributed to an engine.
"""

import asyncio
from collections import deque

from cluster.common.errors import SlotbookError


class DeviceClosed(SlotbookError):
    """The device takes no more engines, because it is quarantined or Slotbook is stopping."""


class DeviceLock:
    """A first-come, first-served lock. Unlike `asyncio.Lock` it knows its holder, and closing it fails its waiters."""

    def __init__(self) -> None:
        self.holder: object = None
        self._waiters: deque[tuple[object, asyncio.Future[None]]] = deque()
        self._closed_because: str | None = None

    async def acquire(self, holder: object) -> None:
        if self._closed_because:
            raise DeviceClosed(self._closed_because)
        if self.holder is None:
            self.holder = holder
            return
        turn = asyncio.get_running_loop().create_future()
        self._waiters.append((holder, turn))
        try:
            await turn
        except asyncio.CancelledError:
            self.release(holder)  # Its turn may have come in the same instant.
            raise

    def release(self, holder: object) -> None:
        """Passes the lock to the next waiter. It does nothing unless `holder` has the lock."""
        if self.holder is not holder:
            return
        self.holder = None
        while self._waiters and self.holder is None:
            waiter, turn = self._waiters.popleft()
            if not turn.done():
                self.holder = waiter
                turn.set_result(None)

    def close(self, cause: str) -> None:
        """Raises DeviceClosed in every waiter, and in whoever tries to acquire the lock until it is reopened."""
        self._closed_because = cause
        while self._waiters:
            _, turn = self._waiters.popleft()
            if not turn.done():
                turn.set_exception(DeviceClosed(cause))

    def reopen(self) -> None:
        self._closed_because = None
