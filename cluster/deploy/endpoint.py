"""Hands the endpoint's socket from the driver of `slotbook up` to its gateway, which then needs no proxy in front.

The driver keeps the socket open. So while a gateway is being replaced, clients wait for the next and none is refused.
"""

import asyncio
import socket
from contextlib import suppress

from cluster.common.paths import Paths
from cluster.deploy.preflight import require_free_port

_FILE = "endpoint"
"""It lies in the run folder, which only this user can enter."""


def offer(paths: Paths, host: str, port: int) -> asyncio.Task[None]:
    """Binds the address, and gives the socket to every gateway that asks. The first of them begins to listen."""
    require_free_port(host, port)
    endpoint = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    endpoint.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    endpoint.bind((host, port))
    (paths.run / _FILE).unlink(missing_ok=True)
    (handover := socket.socket(socket.AF_UNIX)).bind(str(paths.run / _FILE))
    handover.listen()
    handover.setblocking(False)

    async def hand_out() -> None:
        with endpoint, handover:
            while True:
                gateway, _ = await asyncio.get_running_loop().sock_accept(handover)
                with gateway, suppress(ConnectionError):
                    socket.send_fds(gateway, [b"\0"], [endpoint.fileno()])

    return asyncio.create_task(hand_out())


def take(paths: Paths) -> socket.socket:
    """Returns the socket that the driver offers. It blocks until the driver answers."""
    with socket.socket(socket.AF_UNIX) as driver:
        driver.connect(str(paths.run / _FILE))
        _, (descriptor,), *_ = socket.recv_fds(driver, 1, 1)
    (endpoint := socket.socket(fileno=descriptor)).set_inheritable(False)
    return endpoint
