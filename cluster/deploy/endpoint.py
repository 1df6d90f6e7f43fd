"""Hands a listening socket to gateways, which then all accept clients on it and need no proxy to spread them.

The driver of `slotbook up` keeps the endpoint's open. So while a gateway is being replaced, clients wait for the next
and none is refused. On a cluster, a replica hands the port that HAProxy knows to its siblings.
"""

import asyncio
import socket
from contextlib import suppress

from cluster.common.paths import Paths
from cluster.deploy.preflight import require_free_port

OF_DRIVER = "endpoint"
"""An offer's name is that of a file in the run folder, which only this user can enter."""


def offer(paths: Paths, host: str, port: int) -> asyncio.Task[None]:
    """Binds the address, and offers it. The first gateway that takes it begins to listen."""
    require_free_port(host, port)
    endpoint = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    endpoint.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    endpoint.bind((host, port))
    return hand_out(paths, OF_DRIVER, endpoint)


def hand_out(paths: Paths, name: str, endpoint: socket.socket) -> asyncio.Task[None]:
    """Gives the socket to every gateway that asks, and closes it when the task is cancelled."""
    (paths.run / name).unlink(missing_ok=True)
    (handover := socket.socket(socket.AF_UNIX)).bind(str(paths.run / name))
    handover.listen()
    handover.setblocking(False)

    async def answer() -> None:
        with endpoint, handover:
            while True:
                gateway, _ = await asyncio.get_running_loop().sock_accept(handover)
                with gateway, suppress(ConnectionError):
                    socket.send_fds(gateway, [b"\0"], [endpoint.fileno()])

    return asyncio.create_task(answer())


def take(paths: Paths, name: str = OF_DRIVER) -> socket.socket:
    """Returns the socket that is offered under this name. It blocks until it has an answer."""
    with socket.socket(socket.AF_UNIX) as offerer:
        offerer.connect(str(paths.run / name))
        _, (descriptor,), *_ = socket.recv_fds(offerer, 1, 1)
    (endpoint := socket.socket(fileno=descriptor)).set_inheritable(False)
    return endpoint
