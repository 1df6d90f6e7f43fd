"""A connection between two gateways, which carries messages and bodies in frames.

It begins as an HTTP request to the peer port, which the other gateway answers with its first ping. Each end is called
back as frames arrive, since a WebSocket's tasks and queues would cost as much as all the rest of a request.
"""

import asyncio
import math
import struct
import time
from collections.abc import Callable
from typing import Protocol, cast

from serve_app.common.upstream_response import UpstreamResponse
from serve_app.peers.messages import AnswerBegun, PeerMessage, decode_message, encode_message

PING_EVERY_S = 5
_SILENT_PINGS = 3
"""A channel is given up once it has been silent for this many pings."""
_LEAST_WAIT_S = 0.01
_HOLD_S, _MOST_HELD_BYTES = 0.02, 16 * 1024
_HEADER = struct.Struct("!cI")
"""A frame begins with its kind and the length of the rest."""
_MESSAGE, _BODY, _PING = b"m", b"b", b"p"

Incoming = PeerMessage | bytes | None
"""A message, a part of a body, or at last None, however the channel ends."""
OnIncoming = Callable[[Incoming], None]


class MessageChannel(Protocol):
    """What a lease or a permit needs of a `PeerChannel`, or of a WebSocket to a gateway of 0.4."""

    on_incoming: OnIncoming

    def send(self, message: PeerMessage, *, more: bool = False) -> None:
        """Never waits, so that the scheduler's callbacks may call it."""

    def close_in(self, seconds: float) -> None:
        """Sets the time at which the channel ends, in place of any earlier one."""


class PeerChannel(asyncio.Protocol):
    def __init__(self) -> None:
        self.on_incoming: OnIncoming = lambda _: None
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.was_opened = False
        """The first ping has passed, before which frames would be taken for HTTP."""
        self._transport: asyncio.Transport | None = None
        self._unsent: list[bytes] = []
        self._flushing: asyncio.TimerHandle | None = None
        self._unparsed, self._frame_bytes = bytearray(), 0
        self._writable: asyncio.Future[None] | None = None
        self._heard_s = now_s = time.monotonic()
        self._close_s, self._ping_s = math.inf, now_s + PING_EVERY_S
        self._is_paused = False
        self._watch_at(self._ping_s, now_s)

    def accept(self, transport: asyncio.Transport) -> None:
        """Takes over a connection whose HTTP request had the password."""
        self._transport, self.was_opened = transport, True
        self._write(_PING, b"")

    @property
    def has_room(self) -> bool:
        return not self._writable

    def send(self, message: PeerMessage, *, more: bool = False) -> None:
        """With `more`, it waits for the next frame, since each write wakes the other gateway."""
        self._write(_MESSAGE, encode_message(message), more)

    def send_body(self, data: bytes, *, more: bool = False) -> asyncio.Future[None] | None:
        """Returns a future to wait for if the other end has not kept up. With `more`, a small part waits a moment."""
        self._write(_BODY, data, more := more and len(data) < _MOST_HELD_BYTES)
        if more:
            self._flush_soon()
        return self._writable and asyncio.shield(self._writable)

    def begin_answer(self, answer: UpstreamResponse) -> None:
        self.send(AnswerBegun(status=answer.status, retry_after=answer.headers.get("retry-after")), more=True)
        self._flush_soon()

    def flush(self) -> None:
        if self._flushing:
            self._flushing.cancel()
            self._flushing = None
        if self._unsent and self.was_opened and self._transport:
            frames, self._unsent = self._unsent, []
            if not self._transport.is_closing():
                self._transport.write(b"".join(frames))

    def set_paused(self, is_paused: bool) -> None:
        """Stops or resumes reading, so that a slow client holds up its own replica and fills no memory."""
        if self._transport and is_paused != self._is_paused and not self._transport.is_closing():
            self._is_paused, self._heard_s = is_paused, time.monotonic()
            self._transport.pause_reading() if is_paused else self._transport.resume_reading()

    def close_in(self, seconds: float) -> None:
        """The timer is only ever brought forward, so a busy channel seldom sets one."""
        self._close_s = (now_s := time.monotonic()) + seconds
        if self._close_s < self._watch_s and not self.closed.done():
            self._timer.cancel()
            self._watch_at(self._close_s, now_s)

    def close(self) -> None:
        if not self.closed.done():
            self.closed.set_result(None)
            self._timer.cancel()
            self.resume_writing()
            if self._transport:
                self._transport.abort()
            self.on_incoming(None)

    def _write(self, kind: bytes, payload: bytes, more: bool = False) -> None:
        self._unsent += _HEADER.pack(kind, len(payload)), payload
        if not more:
            self.flush()

    def _flush_soon(self) -> None:
        self._flushing = self._flushing or asyncio.get_running_loop().call_later(_HOLD_S, self.flush)

    def _watch_at(self, at_s: float, now_s: float) -> None:
        self._watch_s = at_s
        self._timer = asyncio.get_running_loop().call_later(max(at_s - now_s, _LEAST_WAIT_S), self._watch)

    def _watch(self) -> None:
        now_s = time.monotonic()
        if now_s >= self._close_s or (now_s - self._heard_s >= _SILENT_PINGS * PING_EVERY_S and not self._is_paused):
            return self.close()
        if now_s >= self._ping_s:
            self._write(_PING, b"")
            self._ping_s = now_s + PING_EVERY_S
        return self._watch_at(min(self._close_s, self._ping_s), now_s)

    # The event loop calls these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self.closed.done():
            self._transport.abort()

    def data_received(self, data: bytes) -> None:
        self._heard_s = time.monotonic()
        if self._unparsed:
            self._unparsed += data
            if len(self._unparsed) < self._frame_bytes:
                return None
            data, self._unparsed = bytes(self._unparsed), bytearray()
        start, size = 0, len(data)
        while start < size and not self.closed.done():
            kind, length = _HEADER.unpack_from(data, start) if start + _HEADER.size <= size else (_PING, 0)
            if kind not in (_BODY, _MESSAGE, _PING):  # It is an HTTP response, which refuses the password.
                return self.close()
            if (end := start + _HEADER.size + length) > size:
                self._frame_bytes = end - start
                return self._unparsed.extend(memoryview(data)[start:])
            payload, start = data[end - length : end], end
            if kind != _PING:
                self.on_incoming(payload if kind == _BODY else decode_message(payload))
            elif not self.was_opened:
                self.was_opened = True
                self.flush()
        return None

    def connection_lost(self, error: Exception | None) -> None:
        self.close()

    def pause_writing(self) -> None:
        self._writable = asyncio.get_running_loop().create_future()

    def resume_writing(self) -> None:
        writable, self._writable = self._writable, None
        if writable:
            writable.set_result(None)
