"""Serves a gateway's peer port. Only the other gateways know its password."""

import asyncio
import hmac
import socket
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from cluster.common.errors import Refusal
from cluster.common.logs import REQUEST_ID, TRACEPARENT
from cluster.deploy.proxy_limits import IDLE_WITHIN_S
from serve_app.peers.channel import Incoming, MessageChannel, OnIncoming, PeerChannel
from serve_app.peers.messages import AcquirePermit, AcquireSlots, PeerRefusal, ReleaseSlots
from serve_app.peers.websocket_channel import WEBSOCKET_PING_S, WebSocketToPeer

PeerMethod = Callable[[bytes], Awaitable[bytes | None]]
"""Takes the body of a peer's call, and returns the body of the answer, if it has one."""

ServeOpening = Callable[[MessageChannel, Any], OnIncoming]
"""Begins to serve the lease or permit that an opening asks for, and returns the function that gets what follows."""


def serve_openings(
    channel: MessageChannel, topics: Mapping[str, ServeOpening], password: Callable[[bool], str]
) -> None:
    """Serves one opening after another, for as long as this gateway may admit anything."""
    serving: OnIncoming | None = None

    def receive(incoming: Incoming) -> None:
        nonlocal serving
        if type(incoming) is AcquireSlots or type(incoming) is AcquirePermit:
            try:
                password(False)
                serving = topics[incoming.type](channel, incoming)
            except Refusal:
                serving = None
                channel.close_in(0)
        elif serving:
            serving(incoming)
            if type(incoming) is ReleaseSlots:  # An idle channel would otherwise keep the request's body in memory.
                serving = None

    channel.on_incoming = receive


@dataclass
class PeerServer:
    _listener: socket.socket
    _password: Callable[[bool], str]
    """Raises a Refusal while the gateway is cut off from the ledger, and so may admit nothing.

    Its argument is True for a scrape of metrics, which admits nothing and is answered even then.
    """
    _relay: Handler
    """Passes a leased request's body to its replica, for a gateway of 0.4."""
    _topics: Mapping[str, ServeOpening]
    _methods: Mapping[str, PeerMethod]

    @cached_property
    def url(self) -> str:
        host, port = self._listener.getsockname()[:2]
        return str(URL.build(scheme="http", host=host, port=port))

    async def serve_forever(self) -> None:
        # Bodies have no limit here, since the gateway that a request came through has applied the operator's.
        app = web.Application(middlewares=[self._authenticate], client_max_size=0)
        app.router.add_post("/slots/{lease}/{path:chat/completions|completions|embeddings|rerank}", self._relay)
        app.router.add_post("/methods/{method}", self._call_method)
        app.router.add_get("/channel", self._serve_channel)
        app.router.add_get("/{topic:acquire_slots|acquire_permit}", self._serve_websocket)
        # The keep-alive timeout, an hour by default, is also aiohttp's deadline for a request's headers.
        runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1, keepalive_timeout=IDLE_WITHIN_S
        )
        await runner.setup()
        try:
            await web.SockSite(runner, self._listener, backlog=1024).start()
            await asyncio.Event().wait()
        finally:
            await runner.cleanup()

    @web.middleware
    async def _authenticate(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            expected = self._password(request.match_info.get("method") == "metrics")
        except Refusal:
            raise web.HTTPServiceUnavailable from None
        given = request.headers.get("authorization", "")
        if not (given.isascii() and hmac.compare_digest(given, expected)):
            raise web.HTTPUnauthorized
        REQUEST_ID.set(request.headers.get("x-request-id", ""))
        TRACEPARENT.set(request.headers.get("traceparent", ""))
        return await handler(request)

    async def _call_method(self, request: web.Request) -> web.Response:
        try:
            return web.Response(body=await self._methods[request.match_info["method"]](await request.read()))
        except Refusal as refusal:
            return web.Response(status=PeerRefusal.STATUS, text=PeerRefusal.of(refusal).model_dump_json())

    async def _serve_channel(self, request: web.Request) -> web.Response:
        """Takes the connection away from aiohttp, which hears of it again only when it has ended."""
        if transport := request.transport:
            serve_openings(channel := PeerChannel(), self._topics, self._password)
            transport.set_protocol(channel)
            channel.accept(transport)
            try:
                await asyncio.wait([channel.closed])
            finally:
                channel.close()
                request.protocol.connection_lost(None)
        return web.Response()

    async def _serve_websocket(self, request: web.Request) -> web.WebSocketResponse:
        await (websocket := web.WebSocketResponse(heartbeat=WEBSOCKET_PING_S, compress=False)).prepare(request)
        serve_openings(channel := WebSocketToPeer(), self._topics, self._password)
        channel.task = asyncio.create_task(channel.run(websocket))
        try:
            await asyncio.wait([channel.task])
        finally:
            channel.task.cancel()
        return websocket
