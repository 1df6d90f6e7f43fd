"""The time between a run's pieces, in which its client hears nothing of the answer."""

import asyncio
from collections.abc import Awaitable, Callable

_KEEP_ALIVE_EVERY_S = 5


class Gaps:
    def __init__(self, keep_alive: Callable[[], Awaitable[None]]) -> None:
        self.total_s = 0.0
        self._keep_alive = keep_alive
        self._since_s = 0.0
        self._keeping: asyncio.Task[None] | None = None

    @property
    def is_open(self) -> bool:
        return self._keeping is not None

    def open(self, since_s: float) -> None:
        if not self._keeping:
            self._since_s, self._keeping = since_s, asyncio.create_task(self._keep_connection())

    def close(self, now_s: float) -> None:
        if self._keeping:
            self._keeping.cancel()
            self.total_s, self._keeping = self.total_s + now_s - self._since_s, None

    async def _keep_connection(self) -> None:
        while True:
            await self._keep_alive()
            await asyncio.sleep(_KEEP_ALIVE_EVERY_S)
