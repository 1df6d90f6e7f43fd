"""What a gateway needs of an HTTP response, whether it comes from an engine, a provider or another gateway."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Protocol

import aiohttp


class UpstreamResponse(Protocol):
    """A response whose status has come. It may be used only within the block that opened it."""

    status: int

    @property
    def headers(self) -> Mapping[str, str]:
        """Names are looked up in lower case."""

    @property
    def is_whole(self) -> bool:
        """All of the body has arrived, though it may not have been read."""

    @property
    def transport(self) -> asyncio.Transport | None:
        """The connection, if it carries only this response and so may be paused."""

    async def read(self) -> bytes:
        """Returns the next bytes, or none at the end. A connection error comes after the bytes that preceded it."""

    def abort(self) -> None:
        """Closes the connection, which gives the reader a connection error."""


PendingResponse = AbstractAsyncContextManager[UpstreamResponse]
"""Entering this sends a request and waits for its status."""

Shortcut = Callable[[bytes], bytes]
"""Handles what it can of the start of a body's next bytes, without waiting, and returns the rest."""


class HasShortcut:
    """An `UpstreamResponse` that can hand bytes over as they arrive, which spares waking the task that reads it."""

    shortcut: Shortcut | None = None
    """While `read` waits, this gets the bytes first. `read` returns only what it leaves, and raises what it raises."""

    def poll(self) -> None:
        """Takes in what has come, without waiting for the event loop to notice it."""


class AiohttpResponse:
    """An `UpstreamResponse` that aiohttp reads."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response, self._content = response, response.content
        self.status = response.status
        self.headers: Mapping[str, str] = response.headers

    @property
    def is_whole(self) -> bool:
        return self._content.is_eof()

    @property
    def transport(self) -> asyncio.Transport | None:
        return connection.transport if (connection := self._response.connection) else None

    async def read(self) -> bytes:
        try:
            return await self._content.readany()
        except aiohttp.ClientPayloadError as error:
            # aiohttp reports a dropped connection ahead of the bytes that came before it, which may end the answer.
            self._content.set_exception(None)  # type: ignore[arg-type]
            data = self._content.read_nowait()
            self._content.set_exception(error)
            if not data:
                raise
            return data

    def abort(self) -> None:
        self._response.close()
