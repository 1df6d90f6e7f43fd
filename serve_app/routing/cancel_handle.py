"""The connection over which a piece comes. It is cut without cancelling its reader, who may be writing."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager

import aiohttp


class CancelHandle:
    def __init__(self) -> None:
        self._is_cut = False
        self._opening: asyncio.Timeout | None = None
        self._answer: aiohttp.ClientResponse | None = None

    @asynccontextmanager
    async def hold(
        self, posting: AbstractAsyncContextManager[aiohttp.ClientResponse]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        async with AsyncExitStack() as stack:
            try:
                async with asyncio.timeout(0 if self._is_cut else None) as self._opening:
                    self._answer = await stack.enter_async_context(posting)
            finally:
                self._opening = None
            if self._is_cut:
                self.cut()
            yield self._answer

    def cut(self) -> None:
        """The reader gets an error of the connection, unless the whole answer has come."""
        self._is_cut = True
        if self._opening and not self._opening.expired():
            self._opening.reschedule(0)
        elif self._answer and not self._answer.content.is_eof():
            self._answer.close()
