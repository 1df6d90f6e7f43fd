"""The host's end of a tunnel. It dials, carries out the cluster's calls, and reports what has changed."""

import asyncio
import logging
import math
import os
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn, Protocol
from urllib.parse import unquote_to_bytes

import aiohttp

from cluster.common.errors import Invalid, Refusal, Unavailable, explain
from cluster.common.event_loop import within
from cluster.protocol.devices import TOLERANCE_BYTES, DeviceTelemetry
from cluster.protocol.hosts import MACHINE_HEADER, TUNNEL_PATH, HostCall, HostReport, HostToken, TunnelNews
from cluster.tunnel import messages
from cluster.tunnel.engine_requests import serve_engine_request
from cluster.tunnel.multiplexer import MESSAGE_BYTES, ClosedByPeer, Multiplexer, Stream

logger = logging.getLogger(__name__)

_DIAL_WITHIN_S = 20
_CLOSE_WITHIN_S = 1
_LOOK_EVERY_S = 0.2
_TELEMETRY_EVERY_S = 10
_MOST_CALLS = 1024
_LONGEST_ERROR = 4000
_MOST_FINISHING = 16

_finishing: set[asyncio.Task[Exception]] = set()
"""These tunnels have moved, and only finish their answers."""


class HostedNode(Protocol):
    """What a tunnel needs of the host that it serves."""

    async def report(self) -> HostReport: ...

    async def call(self, call: HostCall) -> None: ...

    def follow(self, news: TunnelNews) -> None:
        """Takes what the cluster says of itself. The first news show that the tunnel has been admitted."""

    async def socket_for(self, engine_id: str, generation: int, body: bytes) -> str | None:
        """Returns the engine's socket, or None if there is no such engine. It may refuse the request."""


async def serve_tunnel(
    session: aiohttp.ClientSession, url: str, token: HostToken, machine: str, host: HostedNode, **options: Any
) -> NoReturn:
    """Dials once, and serves until the tunnel ends. It raises why as a refusal, but a certificate's fault as it is.

    Answers that are under way when a gateway sends the host to another go on, for as long as the session is open.
    `options` go to `ws_connect`.
    """
    end = _HostEnd(host, await _dial(session, url, token, machine, options))
    running = asyncio.create_task(end.run())
    try:
        either: list[asyncio.Future[Any]] = [running, end.moved]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    finally:
        if end.moved.done() and len(_finishing) < _MOST_FINISHING:
            _finishing.add(running)
            running.add_done_callback(_finishing.discard)
        elif running.cancel():
            await asyncio.wait([running])
    if end.moved.done():
        raise Unavailable(messages.TUNNEL_MOVED, "The cluster's gateway is being replaced.")
    error = running.result()
    if isinstance(error, ClosedByPeer):
        raise messages.decode_goodbye(error.reason)
    raise error if isinstance(error, Refusal) else Unavailable("tunnel_closed", f"The tunnel was cut. {error}")


async def _dial(
    session: aiohttp.ClientSession, url: str, token: HostToken, machine: str, options: dict[str, Any]
) -> aiohttp.ClientWebSocketResponse:
    hello = {
        "authorization": f"Bearer {token}",
        MACHINE_HEADER: machine,
        messages.PROTOCOL_HEADER: str(messages.PROTOCOL),
        messages.VERSION_HEADER: messages.VERSION,
    }
    try:
        async with asyncio.timeout(_DIAL_WITHIN_S):
            address = url.rstrip("/") + TUNNEL_PATH
            socket: aiohttp.ClientWebSocketResponse = await session.ws_connect(
                address, headers=hello, max_msg_size=2 * MESSAGE_BYTES, **options
            )
            return socket
    except (aiohttp.ClientSSLError, aiohttp.ServerFingerprintMismatch):
        raise
    except aiohttp.ClientHttpProxyError as error:
        raise Unavailable("tunnel_closed", f"The proxy answers HTTP {error.status} for {url}.") from None
    except aiohttp.WSServerHandshakeError as error:
        if error.headers and (goodbye := error.headers.get(messages.GOODBYE_HEADER)):
            raise messages.decode_goodbye(unquote_to_bytes(goodbye)) from None
        # Serve answers 404 while it starts, so no status proves that the URL is wrong.
        cure = "If that lasts, check that it is Slotbook 0.5 or later, and that any proxy passes WebSockets."
        raise Unavailable("tunnel_closed", f"{url} answers HTTP {error.status}. {cure}") from None
    except (aiohttp.ClientError, OSError) as error:
        raise Unavailable("tunnel_closed", f"{url} does not answer: {_cause(error)}.") from None


def _cause(error: Exception) -> str:
    """Gives the system's words, since aiohttp's quote its own settings. A failed look-up has a negative number."""
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno) if error.errno > 0 else str(error.strerror)
    return str(error) or "it timed out"


class _WebSocketChannel:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        self._socket = socket

    async def send(self, message: bytes) -> None:
        await self._socket.send_bytes(message)

    async def receive(self) -> bytes:
        if (message := await self._socket.receive()).type != aiohttp.WSMsgType.BINARY:
            raise ConnectionResetError("The connection has closed.")
        return bytes(message.data)


class _HostEnd:
    def __init__(self, host: HostedNode, socket: aiohttp.ClientWebSocketResponse) -> None:
        self._host, self._socket = host, socket
        self._multiplexer = Multiplexer(_WebSocketChannel(socket), self._serve)
        self.moved: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._has_control = False
        self._refusal: Refusal | None = None
        self._calls = asyncio.Semaphore(_MOST_CALLS)
        self._answers: dict[str, str | None] = {}
        self._has_answers = asyncio.Event()

    async def run(self) -> Exception:
        try:
            error = await self._multiplexer.run()
            return self._refusal or error
        finally:
            with suppress(TimeoutError):
                await within(_CLOSE_WITHIN_S, self._socket.close())

    async def _serve(self, stream: Stream) -> None:
        if self._has_control:
            return await serve_engine_request(stream, self._host.socket_for)
        self._has_control = True
        try:
            async with asyncio.TaskGroup() as tasks:
                await self._follow_orders(stream, tasks)
                tasks.create_task(self._send_updates(stream))
                while True:
                    await self._follow_orders(stream, tasks)
        except* Invalid as errors:
            self._refusal = Unavailable("host_version", f"{errors.exceptions[0]} Install the cluster's Slotbook here.")
            self._multiplexer.close()
        except* ConnectionError:
            pass
        except* Exception:
            logger.exception("The tunnel failed")
            self._multiplexer.close()
        finally:
            if not self._multiplexer.has_ended:
                self.moved.set_result(None)

    async def _follow_orders(self, stream: Stream, tasks: asyncio.TaskGroup) -> None:
        orders = await messages.ORDERS.read(stream)
        self._host.follow(orders.news)
        for call in orders.calls:
            await self._calls.acquire()
            tasks.create_task(self._carry_out(call))

    async def _carry_out(self, call: messages.EncodedCall) -> None:
        try:
            await self._host.call(call.decode())
            self._answers[call.id] = None
        except Exception as error:
            self._answers[call.id] = explain(error)[:_LONGEST_ERROR]
        self._has_answers.set()

    async def _send_updates(self, stream: Stream) -> None:
        sent, sent_s = None, -math.inf
        while True:
            self._has_answers.clear()
            answers, self._answers = self._answers, {}
            report, now_s = await self._host.report(), time.monotonic()
            is_due = answers or sent is None or now_s - sent_s >= _TELEMETRY_EVERY_S
            if report != sent and (is_due or _without_telemetry(report) != _without_telemetry(sent or report)):
                await messages.UPDATE.write(stream, messages.Update(report, answers))
                sent, sent_s = report, now_s
            elif answers:
                await messages.UPDATE.write(stream, messages.Update(None, answers))
            for _ in answers:
                self._calls.release()
            with suppress(TimeoutError):
                await within(_LOOK_EVERY_S, self._has_answers.wait())


def _without_telemetry(report: HostReport) -> HostReport:
    """Leaves out what differs in every reading of a real device."""
    devices = (
        replace(one, reading=DeviceTelemetry(), host_memory=None, foreign_bytes=one.foreign_bytes // TOLERANCE_BYTES)
        for one in report.devices
    )
    return replace(report, devices=tuple(devices))
