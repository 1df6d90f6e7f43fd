"""A deadline for a request's headers, which uvicorn lacks."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from cluster.deploy.proxy_limits import HEADERS_WITHIN_S


class HeaderDeadlineProtocol(HttpToolsProtocol):
    """Closes a connection that is slow to begin a request.

    Uvicorn's only timer starts after a response and stops at the next byte, so a client that sends nothing, or half
    a request, would keep its connection for ever.
    """

    _header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_header_timer()

    def data_received(self, data: bytes) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self._start_header_timer()
        super().data_received(data)

    def on_headers_complete(self) -> None:
        self._stop_header_timer()
        super().on_headers_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_header_timer()
        super().connection_lost(exc)

    def _start_header_timer(self) -> None:
        self._header_timer = self._header_timer or self.loop.call_later(HEADERS_WITHIN_S, self.transport.close)

    def _stop_header_timer(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None
