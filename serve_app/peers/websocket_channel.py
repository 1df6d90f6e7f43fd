"""Talks to a gateway of 0.4 during an upgrade. That has a WebSocket for each lease, and gets bodies by POST."""

import asyncio
import math
from collections.abc import Awaitable
from contextlib import suppress

import aiohttp
from aiohttp import web

from serve_app.common.upstream_response import UpstreamResponse
from serve_app.peers import messages
from serve_app.peers.channel import PING_EVERY_S, OnIncoming

WEBSOCKET_PING_S = 2 * PING_EVERY_S
_QUEUED = messages.SlotsQueued(is_accepted=True, reason="none", overflow=None, awaited=None)

_WebSocket = aiohttp.ClientWebSocketResponse | web.WebSocketResponse


class WebSocketToPeer:
    """Implements `MessageChannel`, for as long as the task that `run`s it lasts."""

    task: asyncio.Task[object]

    def __init__(self) -> None:
        self.on_incoming: OnIncoming = lambda _: None
        self._unsent: asyncio.Queue[messages.PeerMessage] = asyncio.Queue()
        self._has_sent = self._is_of_permit = False
        self._timer: asyncio.TimerHandle | None = None

    def send(self, message: messages.PeerMessage, *, more: bool = False) -> None:
        if isinstance(message, messages.SlotsGranted) and not self._has_sent:
            self._unsent.put_nowait(_QUEUED)
        self._unsent.put_nowait(message)
        self._has_sent = True

    def close_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self.task.cancel) if seconds < math.inf else None

    async def run(self, socket: _WebSocket) -> None:
        sending = asyncio.create_task(self._send(socket))
        try:
            while (frame := await socket.receive()).type == aiohttp.WSMsgType.BINARY:
                message = messages.decode_message(frame.data)
                self._is_of_permit |= isinstance(message, messages.AcquirePermit)
                self.on_incoming(message)
        finally:
            sending.cancel()
            self.close_in(math.inf)
            self.on_incoming(None)
            await socket.close()

    async def _send(self, socket: _WebSocket) -> None:
        """To 0.4, the end of the WebSocket confirms a release, and a permit that is refused needs none."""
        with suppress(ConnectionError):  # The reader sees the broken connection too, and acts on it.
            while not isinstance(message := await self._unsent.get(), messages.PermitReleased):
                await socket.send_bytes(messages.encode_message(message))
                if isinstance(message, messages.PeerRefusal if self._is_of_permit else messages.SlotsReleased):
                    break
            self.close_in(0)


class ResponseSink:
    """An `AnswerSink` for the response to a POST."""

    has_room = False

    def __init__(self, http: web.Request) -> None:
        self._http, self.response = http, web.StreamResponse()

    def begin_answer(self, answer: UpstreamResponse) -> Awaitable[object]:
        self.response.set_status(answer.status)
        return self.response.prepare(self._http)

    def send_body(self, data: bytes, *, more: bool = False) -> Awaitable[object]:
        return self.response.write(data)
