"""Wires the actors, the gateway and the reconciler onto a running Ray cluster."""

import asyncio
import importlib
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

from ray import serve

from cluster import actors
from cluster.config import Config
from cluster.devices.device import Device
from cluster.errors import SlotbookError, Unavailable, explain
from cluster.ledger.actor import Ledger
from cluster.ledger.callers import Boot
from cluster.ledger.messages import Report
from cluster.models.actor import ModelCache
from cluster.paths import Paths
from cluster.reconcile.loop import Reconciler
from cluster.runtime.owner import RuntimeOwner

logger = logging.getLogger(__name__)

_APPLICATION = "serve_app.deployment"
_FLUSH_WITHIN_S = 5
_STOP_ENGINES_WITHIN_S = 45


class Driver:
    def __init__(self, config: Config, paths: Paths, devices: Sequence[Device], boot: Boot) -> None:
        self._config = config
        self._paths = paths
        self._ledger = actors.start(Ledger, actors.LEDGER, config, paths, boot)
        nodes = {device.node: [other for other in devices if other.node == device.node] for device in devices}
        caches = {
            node: actors.start(ModelCache, actors.cache_name(node), its_devices, paths, config.cache)
            for node, its_devices in nodes.items()
        }
        self._owners = {
            device: actors.start(
                RuntimeOwner,
                actors.owner_name(device.id),
                device,
                paths,
                caches[device.node],
                num_gpus=int(device.kind != "cpu"),
            )
            for device in devices
        }
        self._reconciler = Reconciler(self._ledger, self._owners, caches)
        self._reconciling: asyncio.Task[None] | None = None

    async def start(self, host: str, port: int) -> None:
        """Returns once the endpoint is ready."""
        await asyncio.gather(self._deploy(host, port), self._begin_reconciling())
        await self._until(lambda reports: bool(self.fatal or (reports and all(report.ready for report in reports))))
        if self.fatal:
            raise SlotbookError(self.fatal)
        failed = {engine.spec.model.name for engine in self._reconciler.observed.engines if engine.state == "failed"}
        problems = self._reconciler.outlook.models
        # A model that was added by command can be removed only while Slotbook serves.
        hopeless = {m.name for m in self._config.models if m.name in failed & problems.keys() and not m.providers}
        if hopeless and hopeless == self._reconciler.desired.models.keys():
            raise SlotbookError(f"No model could be started. {next(iter(problems.values()))}")
        for problem in problems.values():
            logger.warning("%s", problem.summary)

    @property
    def fatal(self) -> str | None:
        return self._reconciler.desired.fatal

    async def drain(self) -> None:
        """Refuses new work, and gives running work its grace."""
        await self._wind_down(self._config.gateway.drain_timeout.total_seconds(), stopping=False)

    async def stop(self) -> None:
        """Ends what still runs, has its usage booked, and stops the engines."""
        await self._wind_down(_FLUSH_WITHIN_S, stopping=True)
        if self._reconciling:
            self._reconciling.cancel()
        closing = (asyncio.wait_for(owner.close(), _STOP_ENGINES_WITHIN_S) for owner in self._owners.values())
        for outcome in await asyncio.gather(*closing, return_exceptions=True):
            if isinstance(outcome, Exception):
                logger.warning("An owner did not stop its engines; they will be killed. %s", explain(outcome))

    async def _wind_down(self, limit_s: float, *, stopping: bool) -> None:
        with suppress(TimeoutError, Unavailable):  # what was not shipped stays in the journals
            async with asyncio.timeout(limit_s):
                await self._ledger.drain(stopping=stopping)
                await self._until(lambda reports: not any(report.unfinished for report in reports))

    async def _deploy(self, host: str, port: int) -> None:
        application = importlib.import_module(_APPLICATION).application(self._paths, self._config.ledger)

        def deploy() -> None:
            quiet = {"log_level": "WARNING", "enable_access_log": False}
            serve.start(http_options={"host": host, "port": port}, logging_config=quiet)
            serve.run(application, name="slotbook", logging_config=quiet)

        try:
            await asyncio.to_thread(deploy)
        except (RuntimeError, TimeoutError) as error:
            cause = str(error).strip().splitlines()[-1]
            raise SlotbookError(
                f"Ray Serve did not start: {cause} Free the address or cause named, and try again."
            ) from error

    async def _begin_reconciling(self) -> None:
        await asyncio.gather(self._ledger.desired(), *(owner.report() for owner in self._owners.values()))
        self._reconciling = asyncio.create_task(self._reconciler.run())

    async def _until(self, condition: Callable[[list[Report]], bool]) -> None:
        while True:
            with suppress(Unavailable):  # Ray restarts the ledger
                if condition(await self._ledger.gateway_reports()):
                    return
            await asyncio.sleep(0.05)
