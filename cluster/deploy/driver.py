"""What `slotbook up` and `slotbook deploy` both do once the actors run."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from cluster.common.errors import Unavailable, explain
from cluster.common.event_loop import within
from cluster.config.schema import Config
from cluster.ledger.actor import Ledger
from cluster.protocol.heartbeat import Heartbeat
from cluster.protocol.reconcile import ActualState
from cluster.reconcile.clients import ActorClients
from cluster.reconcile.loop import Reconciler

logger = logging.getLogger(__name__)

_FLUSH_WITHIN_S = 5
_STOP_ENGINES_WITHIN_S = 45


class Driver:
    """Holds the reconciler, waits until the gateways are ready, and shuts Slotbook down in order."""

    def __init__(
        self, config: Config, ledger: Ledger, clients: ActorClients, actual: ActualState | None = None
    ) -> None:
        self._config = config
        self._ledger = ledger
        self._clients = clients
        self.reconciler = Reconciler(ledger, clients, actual)

    @property
    def fatal(self) -> str | None:
        """This is the ledger's reason why Slotbook must stop, if it has one."""
        return self.reconciler.target.fatal

    async def until_ready(self) -> None:
        """Waits until every gateway is ready, or until `fatal` says that none will be."""
        await self._until(lambda reports: bool(self.fatal or (reports and all(report.ready for report in reports))))

    async def drain(self) -> None:
        """Has the gateways refuse new requests, and waits for running ones up to the drain timeout."""
        await self._drain_gateways(self._config.gateway.drain_timeout.total_seconds(), stopping=False)

    async def stop(self) -> None:
        """Ends the requests that still run, waits for their usage to be booked, and stops the engines."""
        await self._drain_gateways(_FLUSH_WITHIN_S, stopping=True)
        self._stop_reconciling()
        closing = (within(_STOP_ENGINES_WITHIN_S, owner.close()) for owner in self._clients.owners.values())
        for outcome in await asyncio.gather(*closing, return_exceptions=True):
            if isinstance(outcome, Exception):
                logger.warning("An owner did not stop its engines; they will be killed. %s", explain(outcome))

    def _stop_reconciling(self) -> None:
        """Lets a subclass that runs the reconciler cancel it, so that it does not restart the engines."""

    async def _drain_gateways(self, limit_s: float, *, stopping: bool) -> None:
        with suppress(TimeoutError, Unavailable):  # Usage that was not shipped stays in the journals.
            async with asyncio.timeout(limit_s):
                await self._ledger.drain(stopping=stopping)
                await self._until(lambda reports: not any(report.unfinished for report in reports))

    async def _until(self, condition: Callable[[list[Heartbeat]], bool]) -> None:
        """Polls the gateways' latest heartbeats until they meet `condition`."""
        while True:
            with suppress(Unavailable):  # Ray is restarting the ledger.
                if condition(await self._ledger.gateway_reports()):
                    return
            await asyncio.sleep(0.05)
