"""Stands in for aiohttp between gateways. The channels, leases and rate limiters on either side are the real ones."""

import asyncio
from contextlib import asynccontextmanager
from types import MappingProxyType

import aiohttp

from cluster.common.errors import Refusal
from serve_app.peers.channel import PeerChannel
from serve_app.peers.server import serve_openings
from tests.simulation.loop import PROCESS
from tests.simulation.network import End


class Server:
    """Stands in for PeerServer. Its listener enters it in the table in which sessions find ports."""

    def __init__(self, listener, password, relay, topics, peer_methods):
        self.process = PROCESS.get()
        self.url = f"peer://{self.process.name}"
        self._password, self._topics, self._methods = password, topics, peer_methods
        listener(self.url, self)

    async def serve_forever(self):
        await asyncio.Event().wait()

    async def handle(self, end, path):
        try:
            headers, body = await end.read() or ({}, None)
            if not self._admits(headers):
                end.write(b"HTTP/1.1 401" if body is None else 401)
            elif body is None:
                serve_openings(channel := PeerChannel(), self._topics, self._password)
                channel.accept(_Transport(end))
                await _feed(channel, end)
            else:
                end.write(200)
                end.write(await self._methods[path.removeprefix("methods/")](body) or b"")
        finally:
            end.close()

    def _admits(self, headers):
        try:
            return headers.get("authorization") == self._password(False)
        except Refusal:
            return False


class Session:
    def __init__(self, network, ports):
        self._network, self._ports = network, ports

    async def run_channel(self, url, password, channel):
        end = self._connect(f"{url}/channel", {"authorization": password}, None)
        channel.connection_made(_Transport(end))
        await _feed(channel, end)

    @asynccontextmanager
    async def post(self, url, data, headers):
        end = self._connect(url, headers, data)
        try:
            yield Answer(await _read(end), lambda: _read(end), end.close)
        finally:
            end.close()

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


class _Transport:
    def __init__(self, end):
        self.write, self.abort = end.write, end.close

    def is_closing(self):
        return False

    def pause_reading(self):
        """The network holds whatever is sent, as if its buffers had no end."""

    resume_reading = pause_reading


async def _feed(channel, end):
    while (data := await end.read()) is not None:
        channel.data_received(data)
    channel.connection_lost(None)


async def _read(end):
    if (item := await end.read()) is None:
        raise aiohttp.ServerDisconnectedError
    return item
