"""The driver, which is the process that reconciles, waits until Slotbook is ready, and shuts it down.

`slotbook up` uses EmbeddedDriver. `slotbook deploy` uses Driver itself, and leaves the actors to the node manager.
"""

import asyncio
import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial

from cluster.common.errors import SlotbookError, Unavailable, explain
from cluster.common.event_loop import within
from cluster.common.logs import logged
from cluster.common.paths import Paths
from cluster.config.schema import Config
from cluster.control.plane.actor import Ledger
from cluster.deploy import actors, endpoint, serving
from cluster.deploy.node_identity import NodeIdentity
from cluster.models.actor import ModelCache
from cluster.protocol.actual_state import ActualState
from cluster.protocol.callers import BootInfo
from cluster.protocol.devices import Device
from cluster.protocol.heartbeat import Heartbeat
from cluster.reconcile.clients import ActorClients
from cluster.reconcile.loop import Reconciler
from cluster.runtime.owner import RuntimeOwner
from cluster.runtime.workspace import WorkspaceContext

logger = logging.getLogger(__name__)

_FLUSH_WITHIN_S = 5
_STOP_ENGINES_WITHIN_S = 45
_END_RENTALS_WITHIN_S = 180


def _warn_of_rentals(hosts: Collection[str]) -> None:
    for host in sorted(hosts):
        logger.warning("The rented machine %s may run until its timeout, unless you stop it or start Slotbook.", host)


class Driver:
    """Holds the reconciler, waits until the gateways are ready, and shuts Slotbook down in order."""

    def __init__(
        self, config: Config, ledger: Ledger, clients: ActorClients, actual: ActualState | None = None
    ) -> None:
        self._config = config
        self._ledger = ledger
        self._clients = clients
        self.reconciler = Reconciler(ledger, clients, actual)
        self._reconciling: asyncio.Task[None] | None = None

    @property
    def fatal(self) -> str | None:
        """Returns the ledger's reason why Slotbook must stop, if it has one."""
        return self.reconciler.target.fatal

    async def until_ready(self) -> None:
        """Waits until every gateway is ready, or until `fatal` says that none will be."""
        await self._until(lambda reports: bool(self.fatal or (reports and all(report.ready for report in reports))))

    async def drain(self) -> None:
        """Has the gateways refuse new requests, and waits for running ones up to the drain timeout."""
        limits = self.reconciler.target if self._reconciling else self._config.gateway  # A reload may have changed it.
        await self._drain_gateways(limits.drain_timeout.total_seconds(), stopping=False)

    async def stop(self) -> None:
        """Ends the requests that still run, waits for their usage to be recorded, and stops engines and rentals."""
        await self._drain_gateways(_FLUSH_WITHIN_S, stopping=True)
        ending = asyncio.create_task(self._end_rentals())
        if self._reconciling:  # It would start the engines again.
            self._reconciling.cancel()
        closing = (within(_STOP_ENGINES_WITHIN_S, owner.close()) for owner in self._clients.owners.values())
        for outcome in await asyncio.gather(*closing, return_exceptions=True):
            if isinstance(outcome, Exception):
                logger.warning("An owner did not stop its engines; they will be killed. %s", explain(outcome))
        await ending

    def abandon(self) -> None:
        """Takes the place of `stop` once Ray has died."""
        _warn_of_rentals(self.reconciler.target.rented)

    async def _end_rentals(self) -> None:
        left: Collection[str] = self.reconciler.target.rented
        with suppress(TimeoutError, SlotbookError):
            if left := (await within(_FLUSH_WITHIN_S, self._ledger.target_state())).rented:
                logger.info("Ending the rented machines")
                left = await within(_END_RENTALS_WITHIN_S, self._ledger.renter.end_all())
        _warn_of_rentals(left)

    async def _drain_gateways(self, limit_s: float, *, stopping: bool) -> None:
        with suppress(TimeoutError, Unavailable):  # Usage that was not shipped stays in the journals.
            async with asyncio.timeout(limit_s):
                await self._ledger.drain(stopping=stopping)
                await self._until(lambda reports: not any(report.unfinished for report in reports))

    async def _until(self, condition: Callable[[list[Heartbeat]], bool]) -> None:
        """Polls the gateways' latest heartbeats until they meet `condition`."""
        while True:
            with suppress(Unavailable):  # Ray is restarting the ledger.
                if condition(await self._ledger.gateway_heartbeats()):
                    return
            await asyncio.sleep(0.05)


class EmbeddedDriver(Driver):
    """The driver of `slotbook up`, whose one node is the embedded head. Its constructor starts all the actors."""

    def __init__(self, config: Config, paths: Paths, devices: Sequence[Device], boot: BootInfo, host: str) -> None:
        node = devices[0].node
        ledger = actors.start(logged(Ledger, paths, "ledger"), actors.LEDGER, config, paths, boot)
        names = {device: actors.owner_name(node, device.id) for device in devices}
        cache_name = actors.cache_name(names[devices[0]])
        cache = actors.start(logged(ModelCache, paths, "cache"), cache_name, devices, paths, config.cache)
        owners = {}
        for device, name in names.items():
            owner = logged(RuntimeOwner, paths, f"owner-{device.id}")
            arguments = device, paths, cache, name, WorkspaceContext(actors.LedgerOfOwner(), host)
            owners[device] = actors.start(owner, name, *arguments, num_gpus=int(device.kind != "cpu"))
        super().__init__(config, ledger, ActorClients(owners, {node: cache}))
        self._paths, self._find_identity = paths, partial(NodeIdentity, node, paths)

    async def start(self, host: str, port: int) -> None:
        """Starts the gateway and the reconciler, and returns once the endpoint is ready.

        It raises if no model at all could be started, and only logs the problems of some.
        """
        self._offering = endpoint.offer(self._paths, host, port)
        gateway = serving.start(self._find_identity, self._config, None)
        await asyncio.gather(gateway, self._begin_reconciling())
        await self.until_ready()
        if self.fatal:
            raise SlotbookError(self.fatal)
        failed = {engine.spec.model.name for engine in self.reconciler.actual.engines if engine.state == "failed"}
        problems = self.reconciler.status.models
        # Only the file's models can fail the start, since a model that a command added can be removed only while
        # Slotbook serves.
        unstartable = {m.name for m in self._config.models if m.name in failed & problems.keys() and not m.providers}
        target = self.reconciler.target
        if unstartable and unstartable == target.models.keys() and not target.hosts:  # A host may yet run them.
            raise SlotbookError(f"No model could be started. {next(iter(problems.values()))}")
        for problem in problems.values():
            logger.warning("%s", problem.summary)

    async def _begin_reconciling(self) -> None:
        """Starts the reconciler once the actors answer, so that it does not take a slow start for a failure."""
        await asyncio.gather(self._ledger.target_state(), *(owner.report() for owner in self._clients.owners.values()))
        self._reconciling = asyncio.create_task(self.reconciler.run())
