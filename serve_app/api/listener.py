"""Serves a gateway's application on a port of its own, with no proxy in front."""

import asyncio
import socket
import sys
from email.utils import formatdate
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.server import ServerState

from cluster.deploy.proxy_limits import IDLE_WITHIN_S, UNREAD_WITHIN_S
from cluster.tunnel.multiplexer import MESSAGE_BYTES
from serve_app.api.connections import GatewayProtocol

_BACKLOG = 4096


def uvicorn_config(app: ASGIApp, **settings: Any) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http=GatewayProtocol,
        lifespan="off",
        proxy_headers=False,
        timeout_keep_alive=IDLE_WITHIN_S,
        log_config=None,
        log_level="error",
        access_log=False,
        ws_max_size=MESSAGE_BYTES,
        ws_per_message_deflate=False,
        ws_ping_interval=None,  # A tunnel has pings of its own.
        **settings,
    )


class Listener:
    """Unlike uvicorn's own server, it can move to another address, and stop without cutting a WebSocket."""

    def __init__(self, app: ASGIApp) -> None:
        self._config, self._state = uvicorn_config(app), ServerState()
        self._server: asyncio.Server | None = None
        self._keep_date()

    async def listen(self, **where: Any) -> None:
        """Takes the arguments of asyncio's `create_server`."""
        self._server = await asyncio.get_running_loop().create_server(
            lambda: GatewayProtocol(self._config, self._state, {}), backlog=_BACKLOG, **where
        )
        for one in self._server.sockets if sys.platform == "linux" else ():  # Its connections inherit this.
            one.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * UNREAD_WITHIN_S)

    def close(self) -> None:
        """Accepts no further connections."""
        if self._server:
            self._server.close()
        self._server = None

    def stop(self) -> bool:
        """Takes no further requests, and says whether all that it took have been answered. WebSockets stay open."""
        self.close()
        connections = [one for one in self._state.connections if isinstance(one, GatewayProtocol)]
        for connection in connections:
            if not connection.transport.is_closing():  # A TLS transport that is closed twice cannot be asked more.
                connection.shutdown()
        return all(one.transport.is_closing() and not one.transport.get_write_buffer_size() for one in connections)

    def _keep_date(self) -> None:
        """The console sets its clock by this header."""
        self._state.default_headers = [(b"date", formatdate(usegmt=True).encode())]
        asyncio.get_running_loop().call_later(1, self._keep_date)
