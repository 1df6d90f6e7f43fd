"""A gateway's peer port. Only the other gateways know its password."""

import asyncio
import hmac
import socket
from collections.abc import Awaitable, Callable, Mapping

from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from cluster.common.errors import Refusal
from cluster.common.logs import REQUEST_ID
from cluster.deploy.proxy_limits import IDLE_WITHIN_S
from serve_app.peers.guests import Guests
from serve_app.peers.wire import HEARTBEAT_S, Line, Refused

Question = Callable[[bytes], Awaitable[bytes]]
Topic = Callable[[Line], Awaitable[None]]


class PeerPort:
    def __init__(
        self,
        listener: socket.socket,
        password: Callable[[bool], str],
        guests: Guests,
        topics: Mapping[str, Topic],
        peer_methods: Mapping[str, Question],
    ) -> None:
        """`password` raises while the gateway may admit nothing, unless it is told that this admits nothing."""
        host, port = listener.getsockname()[:2]
        self.url = str(URL.build(scheme="http", host=host, port=port))
        self._listener = listener
        self._password = password
        self._topics = topics
        self._questions = peer_methods
        # The gateway that a request came through has already held its body to the operator's limit.
        app = web.Application(middlewares=[self._guard], client_max_size=0)
        app.router.add_post("/stays/{stay}/{path:chat/completions|completions|embeddings}", guests.relay)
        app.router.add_post("/questions/{question}", self._answer)
        app.router.add_get("/{topic}", self._converse)
        # The keep-alive timeout, an hour by default, is also aiohttp's deadline for a request's headers.
        self._runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1, keepalive_timeout=IDLE_WITHIN_S
        )

    async def serve_forever(self) -> None:
        await self._runner.setup()
        try:
            await web.SockSite(self._runner, self._listener, backlog=1024).start()
            await asyncio.Event().wait()
        finally:
            await self._runner.cleanup()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            expected = self._password(request.match_info.get("question") == "figures")
        except Refusal:
            raise web.HTTPServiceUnavailable from None
        given = request.headers.get("authorization", "")
        if not (given.isascii() and hmac.compare_digest(given, expected)):
            raise web.HTTPUnauthorized
        REQUEST_ID.set(request.headers.get("x-request-id", ""))
        return await handler(request)

    async def _answer(self, request: web.Request) -> web.Response:
        try:
            return web.Response(body=await self._questions[request.match_info["question"]](await request.read()))
        except Refusal as refusal:
            return web.Response(status=Refused.STATUS, text=Refused.of(refusal).model_dump_json())

    async def _converse(self, request: web.Request) -> web.WebSocketResponse:
        await (websocket := web.WebSocketResponse(heartbeat=HEARTBEAT_S, compress=False)).prepare(request)
        await self._topics[request.match_info["topic"]](line := Line(websocket))
        await line.close()
        return websocket
