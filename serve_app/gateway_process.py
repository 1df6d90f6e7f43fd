"""A gateway with its application, ports and log: all that a process of Ray's needs in order to be one."""

import asyncio
import logging
import socket
import time
from contextlib import suppress

from filelock import AsyncFileLock
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.common import logs
from cluster.common.errors import SlotbookError
from cluster.common.event_loop import freeze_loaded_objects
from cluster.config.schema import Config
from cluster.deploy import actors, endpoint, ray_internals, serving
from cluster.deploy.node_identity import NodeIdentity
from cluster.ledger.stores import SharedStores
from serve_app.api.app import App
from serve_app.api.connections import allow_many_files
from serve_app.api.listener import Listener
from serve_app.api.tls_listener import TlsListener
from serve_app.gateway.gateway import Gateway
from serve_app.gateway.node_share import NodeShare


class GatewayProcess:
    """It grants slots only while it has the lock of its number, since the last with that number may not be dead."""

    def __init__(self, identity: NodeIdentity, config: Config, share: NodeShare, address: str | None) -> None:
        """Gateways on other nodes reach this one at `address`. Without one, there are no other nodes."""
        self._identity, self._config, self._share, self._address = identity, config, share, address
        self._lock = AsyncFileLock(identity.paths.run / f"gateway-{share.number}.lock")
        self._log: logging.Handler | None = None
        self.is_stopping = False
        """Serve has begun to stop the node's gateways."""

    async def start(self) -> None:
        await self._lock.acquire()
        self._log_to(self._share.log)
        node, paths = self._identity.node, self._identity.paths
        self.gateway = Gateway(actors.find(actors.LEDGER), paths, node, self._peer_listener(), share=self._share)
        self.gateway.is_stopping = lambda: self.is_stopping
        self.app = App(self.gateway, actors.NodeActors(), SharedStores.open(self._config.ledger, paths))
        allow_many_files()
        self._plain = Listener(_with_health_checks(self.app, self.gateway) if self._address else self.app)
        self._tls = TlsListener(self.gateway, self.app)
        freeze_loaded_objects()

    async def take_endpoint(self, name: str) -> None:
        """Accepts clients on the socket that is offered under this name. Those who have waited must not be refused."""
        await self.gateway.until_acquainted()
        self._plain.listen(await asyncio.to_thread(endpoint.take, self._identity.paths, name))

    async def check(self, *, is_stopping: bool) -> tuple[str | None, int]:
        """Returns why the gateway must be replaced, if it must, and how many runs it has in flight."""
        self.is_stopping = is_stopping
        if is_stopping and self._address:  # HAProxy's checks must reach the replica, which says that it is draining.
            self._plain.close()
        if fault := self.gateway.fault:
            self.gateway.abort_requests()
        return fault, self.gateway.runs_in_flight

    async def retire(self) -> None:
        await self.gateway.retire()
        self._log_to(f"{self._share.log}-retired")
        await self._lock.release()

    async def reinstate(self) -> None:
        await self._lock.acquire()
        await self.gateway.reinstate()
        self._log_to(self._share.log)

    async def finish(self, *, has_failed: bool = False) -> None:
        """Returns once the gateway may be killed. One that has failed leaves its journal to the next."""
        gateway, until_s = self.gateway, time.monotonic() + serving.STOP_WITHIN_S
        while not (has_failed or gateway.fault):
            # Serve may stop an outdated gateway before it starts one on the same node, whose engines still need it.
            is_needed = gateway.is_outdated and not gateway.directory.is_retired
            if not is_needed and all([self._plain.stop(), self._tls.stop()]) and not gateway.unfinished:
                await gateway.leave()
                break
            if time.monotonic() > until_s and not (gateway.is_outdated or gateway.directory.is_retired):
                break
            await gateway.flush_own_usage()
            await asyncio.sleep(0.1)
        await gateway.flush_requests()

    def _log_to(self, name: str) -> None:
        """Two processes cannot rotate one file, so each log goes with its lock."""
        if self._log:
            logging.getLogger().removeHandler(self._log)
        self._log = logs.write_to(self._identity.paths, name)

    def _peer_listener(self) -> socket.socket | None:
        """Listens on the first free port from `peer_port`, since a machine may have several gateways."""
        if not (address := self._address):
            return socket.create_server(("127.0.0.1", 0)) if self._share.count > 1 else None
        first, family = self._config.cluster.peer_port, socket.AF_INET6 if ":" in address else socket.AF_INET
        for port in range(first, first + 100):
            with suppress(OSError):
                return socket.create_server((address, port), family=family)
        raise SlotbookError(f"No port from {first} to {first + 99} is free. Change cluster.peer_port.")


def _with_health_checks(app: App, gateway: Gateway) -> ASGIApp:
    """HAProxy checks a replica's port for its health, and may reach any gateway that accepts clients there.

    This is no method of the actor, since Ray wraps those so that uvicorn would take one for a factory.
    """

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"].startswith(ray_internals.SERVES_OWN_PATHS):
            is_serving = not (gateway.is_stopping() or gateway.fault)
            return await PlainTextResponse(status_code=200 if is_serving else 503)(scope, receive, send)
        return await app(scope, receive, send)

    return serve
