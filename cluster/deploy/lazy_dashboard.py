"""Starts Ray's dashboard when something first connects to its port, and passes every connection on to it.

The dashboard and its monitors are over a dozen processes, of which serving needs none.
"""

import asyncio
import logging
import select
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from cluster.common.errors import explain

logger = logging.getLogger(__name__)

MOST_CONNECTIONS = 128
"""Further ones wait, so that they cannot use up the driver's file descriptors."""
_READ_BYTES = 64 * 1024


def serve(listener: socket.socket, start: Callable[[], int]) -> None:
    """Serves until this process ends. `start` returns the port on loopback at which the dashboard listens."""

    def run() -> None:
        with listener:
            select.select([listener], [], [])
            try:
                port = start()
            except Exception as error:
                return logger.error("Ray's dashboard did not start. Slotbook serves on without it. %s", explain(error))
            return asyncio.run(_relay_all(listener, port))

    # Ray has the system kill its processes once the thread that started them ends.
    threading.Thread(target=run, name="dashboard", daemon=True).start()


async def _relay_all(listener: socket.socket, port: int) -> None:
    async def relay_one_at_a_time() -> None:
        while True:
            with suppress(OSError):
                async with accepting:
                    client, _ = await loop.sock_accept(listener)
                with client, socket.create_connection(("127.0.0.1", port)) as dashboard:
                    for end in (client, dashboard):
                        end.setblocking(False)
                        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    await asyncio.gather(_copy(client, dashboard), _copy(dashboard, client))

    loop, accepting = asyncio.get_running_loop(), asyncio.Lock()
    listener.setblocking(False)
    await asyncio.gather(*(relay_one_at_a_time() for _ in range(MOST_CONNECTIONS)))


async def _copy(source: socket.socket, sink: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    with suppress(OSError):
        while data := await loop.sock_recv(source, _READ_BYTES):
            await loop.sock_sendall(sink, data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
