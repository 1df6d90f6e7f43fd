"""The gateway as a Ray Serve deployment. This is the only module of `serve_app` that imports Ray."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray import serve

from cluster.common import logs
from cluster.common.errors import SlotbookError, Unavailable
from cluster.common.event_loop import freeze_loaded_objects
from cluster.config.schema import Config
from cluster.deploy import actors, endpoint, ray_internals, serving
from cluster.deploy.node_identity import NodeIdentity
from cluster.ledger.stores import SharedStores

_JOIN_WITHIN_S = _SNAPSHOT_WITHIN_S = 20
_ROLLOUT_WITHIN_S = 600
_SURGE_PERCENT = 10
"""An upgrade replaces this share of the gateways at a time, and at least one."""


class _Ingress(ray_internals.BuildsAppInReplica):
    """One replica. It builds the node's gateway, and ties that to Serve's health checks and shutdown."""

    def __init__(self, find_identity: Callable[[], NodeIdentity], config: Config, has_peers: bool) -> None:
        self._find_identity = find_identity
        self._config = config
        self._has_peers = has_peers
        self._gateway: Any = None
        self._unwanted_since_s: float | None = None
        self._is_stopping = False
        self._failure: str | None = None

    async def build_app(self) -> Any:
        """Waits until this node may have a gateway, and builds it. Only replicas need the imports below."""
        from serve_app import serve_hook
        from serve_app.api.app import App
        from serve_app.api.connections import allow_many_files
        from serve_app.api.listener import Listener
        from serve_app.api.tls_listener import TlsListener
        from serve_app.gateway.gateway import Gateway
        from serve_app.gateway.node_lock import NodeLock

        identity, ledger = self._find_identity(), actors.find(actors.LEDGER)
        async with asyncio.timeout(_JOIN_WITHIN_S if self._has_peers else None):
            # Serve puts a gateway wherever there is none, and that may be a node which Slotbook does not use.
            while self._has_peers and not await _is_used(ledger, identity):
                await asyncio.sleep(0.2)
            # Slots are exact because one gateway at a time grants a node's, even if the last is not quite dead.
            self._lock = NodeLock(identity.paths.run)
            await self._lock.acquire()
        self._paths, self._log = identity.paths, logs.write_to(identity.paths, "gateway")
        listener = _peer_listener(self._config.cluster.peer_port) if self._has_peers else None
        self._gateway = Gateway(ledger, identity.paths, identity.node, listener)
        self._gateway.is_stopping = ray_internals.is_replica_stopping
        app = App(self._gateway, actors.NodeActors(), SharedStores.open(self._config.ledger, identity.paths))
        allow_many_files()
        self._plain, self._tls = Listener(app), TlsListener(self._gateway, app)
        if self._has_peers:
            self._yielding = asyncio.create_task(self._lock.yield_to_successors(self._gateway, self._change_log_file))
            serve_hook.gateway_app = app
        else:
            await _until_first_snapshot(self._gateway)
            self._plain.listen(await asyncio.to_thread(endpoint.take, identity.paths))
        freeze_loaded_objects()
        return app

    def _change_log_file(self) -> None:
        """Two processes cannot rotate one file, so the node's log goes with its lock."""
        logging.getLogger().removeHandler(self._log)
        self._log = logs.write_to(self._paths, "gateway-retired" if self._gateway.directory.is_retired else "gateway")

    async def check_health(self) -> None:
        """Raises if the gateway has failed or its node was given back. Serve stops it after three failures in a row.

        That is the only way to have Serve stop this very gateway, since Serve picks one itself when their number falls.
        """
        if self._gateway and (fault := self._failure or self._gateway.fault):
            self._failure = fault
            self._gateway.abort_requests()
            raise SlotbookError(fault)
        # A gateway whose node was given back waits for a moment when it would cut no run short.
        gateway, now_s = self._gateway, time.monotonic()
        self._unwanted_since_s = (self._unwanted_since_s or now_s) if gateway and gateway.is_node_released else None
        if self._unwanted_since_s:
            is_overdue = now_s - self._unwanted_since_s > gateway.dispatcher.config.run_timeout.total_seconds()
            if self._is_stopping or is_overdue or not gateway.runs_in_flight:
                self._is_stopping = True
                raise SlotbookError("Slotbook has given this node back.")

    async def __del__(self) -> None:
        """Serve calls this once the requests that came through its proxies have ended, and kills it afterwards."""
        gateway, until_s = self._gateway, time.monotonic() + serving.STOP_WITHIN_S
        # A gateway that has failed may never ship its journal, so it leaves that to the next.
        while gateway and not (self._failure or gateway.fault):
            # Serve may stop an outdated gateway before it starts one on the same node, whose engines still need it.
            is_needed = gateway.is_outdated and not gateway.directory.is_retired
            if not is_needed and all([self._plain.stop(), self._tls.stop()]) and not gateway.unfinished:
                await gateway.leave()
                break
            if time.monotonic() > until_s and not (gateway.is_outdated or gateway.directory.is_retired):
                break
            await gateway.flush_own_usage()
            await asyncio.sleep(0.1)
        if self._gateway:
            await self._gateway.flush_requests()


async def _until_first_snapshot(gateway: Any) -> None:
    """Clients that have waited for this gateway would be refused before then."""
    until_s = time.monotonic() + _SNAPSHOT_WITHIN_S
    while time.monotonic() < until_s:
        with suppress(Unavailable):
            if gateway.snapshot:
                return
        await asyncio.sleep(0.02)


async def _is_used(ledger: Any, identity: NodeIdentity) -> bool:
    """Says whether Slotbook uses this node. It goes by Ray's id, since a restarted node keeps its name."""
    with suppress(Unavailable):
        return bool(await ledger.has_owner(actors.owner_name(identity.ray_id, "cpu")))
    return False


def _peer_listener(first_port: int) -> socket.socket:
    """Listens for other gateways on the first free port from `first_port`, since nodes may share a machine."""
    address: str = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    for port in range(first_port, first_port + 100):
        with suppress(OSError):
            return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    raise SlotbookError(f"No port from {first_port} to {first_port + 99} is free. Change cluster.peer_port.")


def application(find_identity: Callable[[], NodeIdentity], config: Config, gateways: int | None) -> Any:
    """Returns the application for Serve to run. With no count of `gateways` there is one, with no peers or proxy."""
    options: dict[str, Any] = {"num_cpus": 0}
    if gateways:
        of_job = ray.get_runtime_context().runtime_env  # It may name the environment in which this build is installed.
        options["runtime_env"] = {**of_job, "env_vars": {**of_job.env_vars(), **ray_internals.INLINE_REPLIES}}
        options["resources"] = serving.one_per_node()
        if config.cluster.node_labels:
            options["label_selector"] = config.cluster.node_labels
    upgrade_s = config.gateway.run_timeout.total_seconds() + _ROLLOUT_WITHIN_S
    deployment: Any = serve.deployment(
        serve.ingress()(_Ingress),
        name=serving.DEPLOYMENT,
        num_replicas=gateways or 1,
        max_surge_percent=_SURGE_PERCENT,
        max_ongoing_requests=100_000,  # The gateway's own slots and queues are the bounds.
        ray_actor_options=options,
        health_check_period_s=1,
        graceful_shutdown_timeout_s=upgrade_s if gateways else serving.STOP_WITHIN_S,
    )
    return deployment.bind(find_identity, config, gateways is not None)
