"""The gateways as a Ray Serve deployment, which has one replica on each node."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray import serve

from cluster.common.errors import SlotbookError, Unavailable
from cluster.common.processes import usable_cores
from cluster.config.schema import Config
from cluster.deploy import actors, ray_internals, serving
from cluster.deploy.node_identity import NodeIdentity

_JOIN_WITHIN_S = 20
_ROLLOUT_WITHIN_S = 600
_SURGE_PERCENT = 10
"""An upgrade replaces this share of the gateways at a time, and at least one."""


class _Ingress(ray_internals.BuildsAppInReplica):
    """One replica. It builds the node's gateways, and ties them to Serve's health checks and shutdown."""

    def __init__(self, find_identity: Callable[[], NodeIdentity], config: Config, is_deployed: bool) -> None:
        self._find_identity = find_identity
        self._config = config
        self._is_deployed = is_deployed
        self._gateways: Any = None
        self._unwanted_since_s: float | None = None
        self._is_stopping = False
        self._failure: str | None = None

    async def build_app(self) -> Any:
        """Waits until this node may have gateways, and builds them. Only replicas need the imports below."""
        from serve_app import serve_hook
        from serve_app.gateway.node_lock import NodeLock
        from serve_app.node_gateways import NodeGateways

        identity, ledger = self._find_identity(), actors.find(actors.LEDGER)
        within_s = _JOIN_WITHIN_S if self._is_deployed else None
        async with asyncio.timeout(within_s):
            # Serve puts a gateway wherever there is none, and that may be a node which Slotbook does not use.
            while self._is_deployed and not await _is_used(ledger, identity):
                await asyncio.sleep(0.2)
        address = ray.util.get_node_ip_address() if self._is_deployed else None  # type: ignore[no-untyped-call]
        gateways = NodeGateways(identity, self._config, await self._count(ledger), address)
        await gateways.prepare()
        async with asyncio.timeout(within_s):
            self._lock = NodeLock(identity.paths.run)
            await self._lock.acquire()
        await gateways.start()
        self._gateways = gateways
        if self._is_deployed:
            self._yielding = asyncio.create_task(self._lock.yield_to_successors(gateways))
            serve_hook.gateway_app = gateways.own.app
        return gateways.own.app

    async def _count(self, ledger: Any) -> int:
        """Returns how many gateways this node is to have."""
        from serve_app.gateway.node_share import default_count

        if not (count := self._config.gateway.per_node):
            here, most = ray.get_runtime_context().get_node_id(), self._config.cluster.gpus_per_node
            nodes = ray.nodes()  # type: ignore[no-untyped-call]
            gpus_by_node = {node["NodeID"]: int(node["Resources"].get("GPU", 0)) for node in nodes if node["Alive"]}
            gpus = min(gpus_by_node[here], most) if self._is_deployed and most is not None else gpus_by_node[here]
            # Serve's default proxy sends all of a node's requests to one process, and is slower than that.
            is_proxied = self._is_deployed and not ray_internals.replicas_have_ports()
            count = 1 if is_proxied else default_count(usable_cores(), gpus, sum(map(bool, gpus_by_node.values())))
        while count > 1:
            with suppress(Unavailable):
                # A gateway that knows nothing of siblings would ask only the first for all of the node's engines.
                peers = (heartbeat.peer for heartbeat in await ledger.gateway_heartbeats())
                return 1 if any(peer and peer.siblings is None for peer in peers) else count
            await asyncio.sleep(0.2)
        return count

    async def check_health(self) -> None:
        """Raises if the gateway has failed or its node was given back. Serve stops it after three failures in a row.

        That is the only way to have Serve stop this very gateway, since Serve picks one itself when their number falls.
        """
        if not self._gateways:
            return
        gateway, now_s = self._gateways.own.gateway, time.monotonic()
        if fault := self._failure or gateway.fault:
            self._failure = fault
            gateway.abort_requests()
            raise SlotbookError(fault)
        # A gateway whose node was given back waits for a moment when it would cut no run short.
        self._unwanted_since_s = (self._unwanted_since_s or now_s) if gateway.is_node_released else None
        if self._unwanted_since_s:
            is_overdue = now_s - self._unwanted_since_s > gateway.dispatcher.config.run_timeout.total_seconds()
            if self._is_stopping or is_overdue or not self._gateways.runs_in_flight:
                self._is_stopping = True
                raise SlotbookError("Slotbook has given this node back.")

    async def __del__(self) -> None:
        """Serve calls this once the requests that came through its proxies have ended, and kills it afterwards."""
        if self._gateways:
            await self._gateways.finish(has_failed=self._failure is not None)


async def _is_used(ledger: Any, identity: NodeIdentity) -> bool:
    """Says whether Slotbook uses this node. It goes by Ray's id, since a restarted node keeps its name."""
    with suppress(Unavailable):
        return bool(await ledger.has_owner(actors.owner_name(identity.ray_id, "cpu")))
    return False


def application(find_identity: Callable[[], NodeIdentity], config: Config, gateways: int | None) -> Any:
    """Returns the application for Serve to run. With no count of `gateways` it has one replica, and no proxy."""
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
