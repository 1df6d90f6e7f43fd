"""Runs a node's gateways: one in Serve's replica, and its *siblings* in actors that die with the replica.

They take and leave the node together, and an engine changes gateways at no other time. So whatever keeps slots exact
for one gateway in an upgrade or a crash does so for all.
"""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import ray
from filelock import AsyncFileLock
from ray.exceptions import RayError

from cluster.config.schema import Config
from cluster.deploy import actors, endpoint, ray_internals
from cluster.deploy.node_identity import NodeIdentity
from serve_app.gateway.node_share import NodeShare
from serve_app.gateway_process import GatewayProcess

logger = logging.getLogger(__name__)

_CHECK_EVERY_S = 1
_ANSWER_WITHIN_S = 30
"""Serve gives a replica as long to answer its health check."""
_POLL_EVERY_S = 0.1


class NodeGateways:
    def __init__(self, identity: NodeIdentity, config: Config, count: int, address: str | None) -> None:
        self._paths, self._is_deployed = identity.paths, address is not None
        own, *others = ((identity, config, NodeShare(self._paths.run, n, count), address) for n in range(count))
        self.own = GatewayProcess(*own)
        self._siblings = [_Sibling(arguments) for arguments in others]
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def runs_in_flight(self) -> int:
        return self.own.gateway.runs_in_flight + sum(sibling.runs_in_flight for sibling in self._siblings)

    async def prepare(self) -> None:
        """Starts the siblings' processes, which takes seconds that the node should not be without its last gateways."""
        await asyncio.gather(*(sibling.spawn() for sibling in self._siblings))

    async def start(self) -> None:
        """The caller must have the node's lock."""
        await self._until_others_have_left()
        await self.own.start()
        self.own.gateway.is_stopping = ray_internals.is_replica_stopping
        await self._tell(lambda sibling: sibling.start())
        self._tasks = [asyncio.create_task(sibling.keep_running()) for sibling in self._siblings]
        if not self._is_deployed:
            await asyncio.gather(self.own.take_endpoint(endpoint.OF_DRIVER), self._offer(endpoint.OF_DRIVER))
        elif self._siblings and ray_internals.replicas_have_ports():
            self._tasks.append(asyncio.create_task(self._share_replicas_port()))

    async def retire(self) -> None:
        await asyncio.gather(self.own.retire(), self._tell(lambda sibling: sibling.retire()))

    async def reinstate(self) -> None:
        await self._until_others_have_left()
        await asyncio.gather(self.own.reinstate(), self._tell(lambda sibling: sibling.reinstate()))

    async def finish(self, *, has_failed: bool) -> None:
        if has_failed:  # The node's next gateways cannot start while the siblings wait for their streams.
            return await self.own.finish(has_failed=True)
        finishing = (sibling.finish() for sibling in self._siblings)
        await asyncio.gather(self.own.finish(), *finishing)
        return None

    async def _until_others_have_left(self) -> None:
        """The siblings of a replica that was killed outlive it for a moment, and may have had other shares."""
        for file in self._paths.run.glob("gateway-*.lock"):
            async with AsyncFileLock(file):
                pass

    async def _share_replicas_port(self) -> None:
        """Serve listens there only once the replica has started, and expects it to be closed when that has drained."""
        while not (listener := ray_internals.replica_listener()):
            await asyncio.sleep(_POLL_EVERY_S)
        offering = endpoint.hand_out(self._paths, name := f"endpoint-{os.getpid()}", listener)
        await self._offer(name)
        while not ray_internals.is_replica_stopping():
            await asyncio.sleep(_CHECK_EVERY_S)
        offering.cancel()

    async def _offer(self, name: str) -> None:
        await self._tell(lambda sibling: sibling.take_endpoint(name))

    async def _tell(self, what: Callable[["_Sibling"], Awaitable[None]]) -> None:
        await asyncio.gather(*map(what, self._siblings))


class _Sibling:
    """Keeps one sibling's actor running. One that fails at anything is killed, which frees its lock and its slots."""

    def __init__(self, arguments: tuple[NodeIdentity, Config, NodeShare, str | None]) -> None:
        remote: Any = ray.remote(GatewayProcess)
        here = actors.on_node(ray.get_runtime_context().get_node_id())
        options = {"num_cpus": 0, "label_selector": here, "enable_task_events": False}
        self._create = partial(remote.options(**options).remote, *arguments)
        self._actor: Any = None
        self._turn = asyncio.Lock()
        """A sibling is never replaced while it is being told to retire."""
        self._is_retired = self._has_finished = False
        self._endpoint: str | None = None
        self.runs_in_flight = 0

    async def spawn(self) -> None:
        self._actor = self._create()
        await self._actor.__ray_ready__.remote()

    async def start(self) -> None:
        async with self._turn:
            await self._call("start")

    async def take_endpoint(self, name: str) -> None:
        async with self._turn:
            self._endpoint = name
            await self._call("take_endpoint", name)

    async def retire(self) -> None:
        async with self._turn:
            self._is_retired = True
            await self._call("retire")

    async def reinstate(self) -> None:
        async with self._turn:
            self._is_retired = False
            await self._call("reinstate")

    async def finish(self) -> None:
        """A sibling that dies meanwhile is not replaced."""
        self._has_finished = True
        await self._call("finish", within_s=None)

    async def keep_running(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_EVERY_S)
            async with self._turn:
                await self._check()
            if self._is_missing:
                await self._replace()

    @property
    def _is_missing(self) -> bool:
        return not (self._actor or self._is_retired or self._has_finished)

    async def _replace(self) -> None:
        """A process may be slow to load on a busy node, and killing it for that would only begin the wait anew."""
        actor = self._create()
        with suppress(RayError):  # The first call then fails too.
            await actor.__ray_ready__.remote()
        async with self._turn:
            if self._is_missing:  # Otherwise Ray ends the actor, to which nothing refers.
                self._actor = actor
                await self._call("start")
                if self._endpoint and not ray_internals.is_replica_stopping():
                    await self._call("take_endpoint", self._endpoint)

    async def _check(self) -> None:
        health = await self._call("check", is_stopping=ray_internals.is_replica_stopping())
        fault, self.runs_in_flight = health or (None, 0)
        if fault:
            await self._call("finish", has_failed=True)
            self._kill(fault)

    async def _call(
        self, method: str, *arguments: object, within_s: float | None = _ANSWER_WITHIN_S, **keywords: object
    ) -> Any:
        try:
            async with asyncio.timeout(within_s):
                return self._actor and await getattr(self._actor, method).remote(*arguments, **keywords)
        except TimeoutError:
            return self._kill(f"It gave no answer to {method} in {within_s} s.")
        except RayError as error:  # The sibling's own log does not have the cause.
            return self._kill(f"It failed at {method}: {error}")

    def _kill(self, reason: str) -> None:
        if self._actor:
            logger.warning("A gateway of this node is ended. %s", reason)
            ray.kill(self._actor)
        self._actor = None
