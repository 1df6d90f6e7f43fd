"""The ledger and the owner as they start on a node of an existing cluster.

Each subclass has the name of its base class, because Ray's dashboard shows that name.
"""

import asyncio
import logging
import os
import time
from dataclasses import dataclass, replace
from typing import Any

import ray

from cluster.common.errors import SlotbookError, explain
from cluster.common.logs import logged
from cluster.common.paths import Paths
from cluster.config.schema import Config
from cluster.control.plane import actor as ledger
from cluster.control.plane.deployment import RestartCheckpoint
from cluster.deploy import actors, reaper
from cluster.deploy.node_identity import NodeIdentity
from cluster.devices.nvidia import find_gpus
from cluster.devices.simulated import simulated_gpu
from cluster.ledger.reader import Reader
from cluster.protocol.callers import BootInfo
from cluster.protocol.devices import Device
from cluster.runtime import owner
from cluster.runtime.workspace import WorkspaceContext

logger = logging.getLogger(__name__)

TYPE_LABEL = "ray.io/accelerator-type"

_KILLED_WITHIN_S = 20
_REPEATABLE = ("watch", "watch_changes", "report", "retire", "tunnels.calls", "tunnels.answer")
"""These calls may be made twice, so a ledger need not hold them back or see them end before it is replaced."""


def start_ledger(config: Config, boot: BootInfo, head: NodeIdentity) -> None:
    actors.start(logged(Ledger, head.paths, "ledger"), actors.LEDGER, config, head.paths, boot, node_id=head.ray_id)


class Ledger(ledger.Ledger):
    """A ledger that another build's can replace.

    It also waits for its log, since Ray never restarts an actor whose constructor has failed.
    """

    _calls_running = 0
    _retirement: asyncio.Task[None] | None = None

    async def call_fenced(self, term: int | None, method: str, *arguments: object, **keywords: object) -> Any:
        while (is_counted := method not in _REPEATABLE) and self._retirement:
            await asyncio.wait([self._retirement])
        self._calls_running += is_counted
        try:
            return await super().call_fenced(term, method, *arguments, **keywords)
        finally:
            self._calls_running -= is_counted

    async def retire(self) -> RestartCheckpoint:
        """Ends its work so that it can be killed, and returns what its replacement must start from.

        Calls that come from now on wait, and go to the replacement. If it is not killed soon, it carries on itself.
        """
        self.plane.publisher.publish(is_ledger_retiring=True)
        await self.plane.publisher.until_known()
        self._retirement = asyncio.create_task(self._stand_still(is_still := asyncio.Event()))
        await is_still.wait()
        return self.session.checkpoint()

    async def _stand_still(self, is_still: asyncio.Event) -> None:
        while self._calls_running:
            await asyncio.sleep(0.02)
        async with self.plane.writer.lock:
            is_still.set()
            await asyncio.sleep(_KILLED_WITHIN_S)
        self._retirement = None
        self.plane.publisher.publish(is_ledger_retiring=False)

    def _read(self, config: Config, paths: Paths) -> Reader:
        """Reads the log, and tries again for as long as its bucket or folder is away."""
        while True:
            try:
                return super()._read(config, paths)
            except OSError as error:
                logger.error("The ledger cannot be read, and is tried again. %s", explain(error))
                time.sleep(1)


class RuntimeOwner(owner.RuntimeOwner):
    """An owner that learns its device only once Ray has placed it."""

    def __init__(self, name: str, identity: NodeIdentity, cpu: Device | None, simulate: bool) -> None:
        """Owns `cpu` if that is given, and otherwise whichever GPU Ray has assigned to the actor."""
        reaper.register_owner(identity.raylet_pid, identity.ray_id, identity.paths.run)
        workspaces = WorkspaceContext(actors.LedgerOfOwner(), ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]
        device = cpu or _assigned_gpu(identity.node, simulate)
        super().__init__(device, identity.paths, _NodeCache(name), name, workspaces)


@dataclass
class _NodeCache:
    """Finds the node's model cache by its name for each call, since a driver replaces one that Ray has given up on."""

    owner: str

    def __getattr__(self, method: str) -> Any:
        async def call(*arguments: object) -> Any:
            return await getattr(await actors.NodeActors().cache(self.owner), method)(*arguments)

        return call


def _assigned_gpu(node: str, simulate: bool) -> Device:
    """Describes the one GPU that Ray has assigned to this actor."""
    context = ray.get_runtime_context()
    (number,) = context.get_accelerator_ids()["GPU"]
    if simulate:
        gpu = simulated_gpu(node, number)
        return replace(gpu, type=str(context.get_node_labels().get(TYPE_LABEL, gpu.type)))
    os.environ["CUDA_VISIBLE_DEVICES"] = number
    if len(found := find_gpus(node)) != 1:
        raise SlotbookError(f"Ray offers the GPU {number} on {node}, and NVML finds no such GPU there.")
    return found[0]
