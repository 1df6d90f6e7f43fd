"""Serves a gateway's application on a port of its own, with no proxy in front."""

import asyncio
import socket
import sys
from contextlib import suppress
from email.utils import formatdate
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.server import ServerState

from cluster.deploy.proxy_limits import IDLE_WITHIN_S, UNREAD_WITHIN_S
from cluster.tunnel.multiplexer import MESSAGE_BYTES
from serve_app.api.connections import GatewayProtocol

_BACKLOG, _ACCEPTED_PER_TURN = 4096, 100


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
        self._accepting: asyncio.Task[None] | None = None
        self._opening: set[asyncio.Task[None]] = set()
        self._keep_date()

    def listen(self, port: socket.socket, **tls: Any) -> None:
        """Takes over a bound socket. `tls` has asyncio's arguments for that, if any."""
        port.listen(_BACKLOG)
        port.setblocking(False)
        if sys.platform == "linux":  # Its connections inherit this.
            port.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * UNREAD_WITHIN_S)
        self._accepting = asyncio.create_task(self._accept_forever(port, tls))
        self._accepting.add_done_callback(lambda _: port.close())

    def close(self) -> None:
        """Accepts no further connections."""
        if self._accepting:
            self._accepting.cancel()

    def stop(self) -> bool:
        """Takes no further requests, and says whether all that it took have been answered. WebSockets stay open."""
        self.close()
        connections = [one for one in self._state.connections if isinstance(one, GatewayProtocol)]
        for connection in connections:
            if not connection.transport.is_closing():  # A TLS transport that is closed twice cannot be asked more.
                connection.shutdown()
        is_accepting = self._accepting and not self._accepting.done()
        return not is_accepting and all(
            one.transport.is_closing() and not one.transport.get_write_buffer_size() for one in connections
        )

    async def _accept_forever(self, port: socket.socket, tls: dict[str, Any]) -> None:
        """uvloop's own server accepts one connection in each turn, so beside many streams new clients would starve."""
        while True:
            try:
                for number in range(_ACCEPTED_PER_TURN):
                    client, _ = port.accept() if number else await asyncio.get_running_loop().sock_accept(port)
                    self._opening.add(opening := asyncio.create_task(self._open(client, tls)))
                    opening.add_done_callback(self._opening.discard)
            except BlockingIOError:
                pass
            except OSError:  # The process has no file descriptor left, or the client has gone.
                await asyncio.sleep(0.01)

    async def _open(self, client: socket.socket, tls: dict[str, Any]) -> None:
        with suppress(OSError):  # The client may leave, or fail its handshake.
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: GatewayProtocol(self._config, self._state, {}), client, **tls
            )

    def _keep_date(self) -> None:
        """The console sets its clock by this header."""
        self._state.default_headers = [(b"date", formatdate(usegmt=True).encode())]
        asyncio.get_running_loop().call_later(1, self._keep_date)
