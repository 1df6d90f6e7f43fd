"""Stands in for aiohttp between gateways. The channels, leases and rate limiters on either side are the real ones."""

import asyncio
from contextlib import asynccontextmanager
from types import MappingProxyType, SimpleNamespace

import aiohttp

from cluster.common.errors import Refusal
from serve_app.peers.messages import PING_AFTER_S, PeerChannel
from serve_app.peers.server import serve_channel
from tests.simulation.loop import PROCESS
from tests.simulation.network import End


class Server:
    """Stands in for PeerServer. Its listener enters it in the table in which sessions find ports."""

    def __init__(self, listener, password, relay, topics, peer_methods):
        self.process = PROCESS.get()
        self.url = f"peer://{self.process.name}"
        self._password, self._relay_body, self._topics, self._methods = password, relay, topics, peer_methods
        listener(self.url, self)

    async def serve_forever(self):
        await asyncio.Event().wait()

    async def handle(self, end, path):
        try:
            headers, body = await end.read() or ({}, None)
            if not self._admits(headers):
                end.write(401)
            elif body is None:
                end.write(101)
                await serve_channel(PeerChannel(_WebSocket(end)), self._topics, self._password)
            elif path.startswith("methods/"):
                end.write(200)
                end.write(await self._methods[path.removeprefix("methods/")](body) or b"")
            else:
                end.on_close = asyncio.current_task().cancel
                await self._relay(end, path, body)
        finally:
            end.on_close = lambda: None
            end.close()

    async def _relay(self, end, path, body):
        async def read():
            return body

        match_info = dict(zip(("lease", "path"), path.split("/", 2)[1:], strict=True))
        await self._relay_body(SimpleNamespace(read=read, match_info=match_info, transport=end))
        end.write(b"")

    def _admits(self, headers):
        try:
            return headers.get("authorization") == self._password(False)
        except Refusal:
            return False


class StreamResponse:
    prepared, status = False, 200

    def set_status(self, status):
        self.status = status

    async def prepare(self, request):
        self.prepared, self._end = True, request.transport
        self._end.write(self.status)

    async def write(self, data):
        self._end.write(data)


class Session:
    def __init__(self, network, ports):
        self._network, self._ports = network, ports

    async def ws_connect(self, url, headers, heartbeat):
        end = self._connect(url, headers, None)
        try:
            if await end.read() != 101:
                raise aiohttp.ClientConnectionError
        except BaseException:
            end.close()
            raise
        return _WebSocket(end)

    @asynccontextmanager
    async def post(self, url, data, headers):
        end = self._connect(url, headers, data)
        try:
            yield Answer(await _read(end), lambda: _read(end), end.close)
        finally:
            end.close()

    def pending_response(self, address, idle, method, url, headers, body):
        return self.post(url, body, headers)

    def _connect(self, url, headers, body):
        *address, path = url.split("/", 3)
        port = self._ports["/".join(address)]
        if port.process.is_dead:
            raise aiohttp.ClientConnectionError
        here, there = End.pair(self._network, PROCESS.get(), port.process)
        port.process.spawn(port.handle(there, path)).add_done_callback(lambda task: task.cancelled() or task.result())
        here.write((headers, body))
        return here


class Answer:
    """Is both an `UpstreamResponse`, and as much of aiohttp's response as the gateway reads."""

    headers = MappingProxyType({"content-type": "text/event-stream"})
    is_whole, transport = False, None

    def __init__(self, status, read, abort):
        self.status, self.read, self.abort = status, read, abort

    def raise_for_status(self):
        if self.status != 200:
            raise aiohttp.ClientError(self.status)


class _WebSocket:
    def __init__(self, end):
        self._end = end
        end.keep_alive(1.5 * PING_AFTER_S)

    async def receive(self):
        data = await self._end.read()
        return SimpleNamespace(type=aiohttp.WSMsgType.CLOSED if data is None else aiohttp.WSMsgType.BINARY, data=data)

    async def send_bytes(self, data):
        self._end.write(data)

    async def close(self):
        self._end.close()


async def _read(end):
    if (item := await end.read()) is None:
        raise aiohttp.ServerDisconnectedError
    return item
