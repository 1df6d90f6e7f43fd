"""What uvicorn lacks to face clients with no proxy in front: bounds on connections and headers, and requests' ids.

Every proxy of Serve's imports this module, which must therefore import little.
"""

import asyncio
import os
import re
import resource
from binascii import hexlify
from collections import deque

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from cluster.deploy.proxy_limits import CONNECTIONS_PER_FILE, HEADERS_WITHIN_S, MOST_HEADER_BYTES, OPEN_FILES

_OFFER_OF_HTTP2 = re.compile(rb"\r\nupgrade: *h2c(?=\r\n)", re.IGNORECASE)


def allow_many_files() -> None:
    """Shells and `ray start` leave the limit at 1,024, and each stream takes two."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))


def _new_uuid() -> bytes:
    """Gives what `uuid4` does, in a fifth of the time."""
    digits = hexlify(os.urandom(15))
    return b"%b-%b-4%b-a%b-%b" % (digits[:8], digits[8:12], digits[12:15], digits[15:18], digits[18:])


class BoundedProtocol(HttpToolsProtocol):
    """Closes a connection that is one too many, is slow to begin a request, or sends headers without end.

    Uvicorn's only timer starts after a response and stops at the next byte, so a client that sends nothing, or half
    a request, would keep its connection for ever.
    """

    _header_timer: asyncio.TimerHandle | None = None
    _header_bytes = 0
    """This much has come since the last of a body. Trailers are headers too."""
    _is_between_requests = True

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._earlier: deque[RequestResponseCycle] = deque()
        """These requests were unanswered when the next came, which is the only one that uvicorn looks after."""
        self._start_header_timer()
        if len(self.connections) > CONNECTIONS_PER_FILE * resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
            transport.close()

    def data_received(self, data: bytes) -> None:
        # Java's client and `curl --http2` offer an upgrade, and the parser would then drop the request's body.
        if self._is_between_requests and (offer := _OFFER_OF_HTTP2.search(data, 0, data.find(b"\r\n\r\n") + 2)):
            data = data[: offer.start()] + data[offer.end() :]
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MOST_HEADER_BYTES:
            self.send_400_response(f"The headers are larger than the limit of {MOST_HEADER_BYTES} bytes.")
        elif self.cycle and self.cycle.response_complete and self.transport.get_protocol() is self:
            self._start_header_timer()  # Unless it has become a WebSocket, the next request has begun.

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        self._stop_header_timer()
        if self._answering():
            self._earlier.append(self.cycle)
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_begin(self) -> None:
        self._is_between_requests = False
        super().on_message_begin()

    def on_message_complete(self) -> None:
        self._is_between_requests = True
        super().on_message_complete()

    def send_400_response(self, msg: str) -> None:
        """Closes in silence if the refusal would pass for an earlier request's answer, or for a part of one."""
        if (answering := self._answering()) and (answering.response_started or not answering.more_body):
            return self.transport.close()
        return super().send_400_response(msg)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_header_timer()
        if answering := self._answering():
            answering.disconnected = True
            answering.message_event.set()
        super().connection_lost(exc)

    def _answering(self) -> RequestResponseCycle | None:
        """Returns the request whose answer is under way, if any is."""
        while self._earlier and self._earlier[0].response_complete:
            self._earlier.popleft()
        first = self._earlier[0] if self._earlier else self.cycle
        return first if first and not first.response_complete else None

    def _start_header_timer(self) -> None:
        self._header_timer = self._header_timer or self.loop.call_later(HEADERS_WITHIN_S, self.transport.close)

    def _stop_header_timer(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None


class GatewayProtocol(BoundedProtocol):
    """Gives each request an `x-request-id` unless it has one, and repeats that in the answer, as Serve's proxies do.

    Middleware could do it too, but would be called for every token. The scope also gets what a `BodyWriter` needs.
    """

    def on_headers_complete(self) -> None:
        if not (request_id := dict(self.headers).get(b"x-request-id")):
            self.headers.append((b"x-request-id", request_id := _new_uuid()))
        earlier = self.cycle
        super().on_headers_complete()
        if self.cycle is not earlier:  # A WebSocket has none.
            self.cycle.default_headers = [*self.cycle.default_headers, (b"x-request-id", request_id)]
            if self.scope["http_version"] == "1.1":  # No other version promises that a stream is sent in chunks.
                self.scope["connection"] = self.transport, self.flow  # type: ignore[typeddict-unknown-key]
