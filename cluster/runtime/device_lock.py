"""The right to change what runs on a device: one holder at a time, and waiters in order.

Engines take turns to load and stop, so that each rise and fall of the device's memory has one cause.
"""

import asyncio
from collections import deque

from cluster.common.errors import SlotbookError


class DeviceClosed(SlotbookError):
    """The device takes no more engines."""


class Token:
    def __init__(self, lock: "DeviceLock") -> None:
        self._place = lock

    def release(self) -> None:
        """Does nothing the second time."""
        self._place._pass_on(self)


class DeviceLock:
    def __init__(self) -> None:
        self._holder: Token | None = None
        self._waiters: deque[tuple[Token, asyncio.Future[None]]] = deque()
        self._closed_because: str | None = None

    @property
    def is_held(self) -> bool:
        return self._holder is not None

    async def acquire(self) -> Token:
        if self._closed_because:
            raise DeviceClosed(self._closed_because)
        token = Token(self)
        if self._holder is None:
            self._holder = token
            return token
        turn = asyncio.get_running_loop().create_future()
        self._waiters.append((token, turn))
        try:
            await turn
        except asyncio.CancelledError:
            token.release()  # its turn may have come in the same instant
            raise
        return token

    def close(self, cause: str) -> None:
        self._closed_because = cause
        while self._waiters:
            _, turn = self._waiters.popleft()
            if not turn.done():
                turn.set_exception(DeviceClosed(cause))

    def reopen(self) -> None:
        self._closed_because = None

    def _pass_on(self, token: Token) -> None:
        if self._holder is not token:
            return
        self._holder = None
        while self._waiters and self._holder is None:
            waiting, turn = self._waiters.popleft()
            if not turn.done():
                self._holder = waiting
                turn.set_result(None)
