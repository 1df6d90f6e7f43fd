"""The driver of `slotbook up`, whose one node is the embedded Ray head."""

import asyncio
import logging
from collections.abc import Sequence
from functools import partial

from cluster.common.errors import SlotbookError
from cluster.common.logs import logged
from cluster.common.paths import Paths
from cluster.config.schema import Config
from cluster.deploy import actors, serving
from cluster.deploy.driver import Driver
from cluster.deploy.node_identity import NodeIdentity
from cluster.ledger.actor import Ledger
from cluster.models.actor import ModelCache
from cluster.protocol.callers import BootInfo
from cluster.protocol.devices import Device
from cluster.reconcile.clients import ActorClients
from cluster.runtime.owner import RuntimeOwner

logger = logging.getLogger(__name__)


class EmbeddedDriver(Driver):
    """Starts the ledger, the model cache and one owner for each device as it is constructed."""

    def __init__(self, config: Config, paths: Paths, devices: Sequence[Device], boot: BootInfo) -> None:
        node = devices[0].node
        ledger = actors.start(logged(Ledger, paths, "ledger"), actors.LEDGER, config, paths, boot)
        names = {device: actors.owner_name(node, device.id) for device in devices}
        cache_name = actors.cache_name(names[devices[0]])
        cache = actors.start(logged(ModelCache, paths, "cache"), cache_name, devices, paths, config.cache)
        owners = {}
        for device, name in names.items():
            owner = logged(RuntimeOwner, paths, f"owner-{device.id}")
            owners[device] = actors.start(owner, name, device, paths, cache, name, num_gpus=int(device.kind != "cpu"))
        super().__init__(config, ledger, ActorClients(owners, {node: cache}))
        self._find_identity = partial(NodeIdentity, node, paths)
        self._reconciling: asyncio.Task[None] | None = None

    async def start(self, host: str, port: int) -> None:
        """Starts the gateway and the reconciler, and returns once the endpoint is ready.

        It raises if no model at all could be started, and only logs the problems of some.
        """
        await asyncio.gather(
            serving.start(self._find_identity, self._config, host, port, None), self._begin_reconciling()
        )
        await self.until_ready()
        if self.fatal:
            raise SlotbookError(self.fatal)
        failed = {engine.spec.model.name for engine in self.reconciler.actual.engines if engine.state == "failed"}
        problems = self.reconciler.status.models
        # Only the file's models can fail the start, since a model that a command added can be removed only while
        # Slotbook serves.
        unstartable = {m.name for m in self._config.models if m.name in failed & problems.keys() and not m.providers}
        if unstartable and unstartable == self.reconciler.target.models.keys():
            raise SlotbookError(f"No model could be started. {next(iter(problems.values()))}")
        for problem in problems.values():
            logger.warning("%s", problem.summary)

    async def _begin_reconciling(self) -> None:
        """Starts the reconciler once the actors answer, so that it does not take a slow start for a failure."""
        await asyncio.gather(self._ledger.desired(), *(owner.report() for owner in self._clients.owners.values()))
        self._reconciling = asyncio.create_task(self.reconciler.run())

    def _stop_reconciling(self) -> None:
        if self._reconciling:
            self._reconciling.cancel()
