"""Has Serve run one gateway of this build on each node that Slotbook uses."""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from functools import partial

from cluster.config.schema import Config
from cluster.control.plane.actor import Ledger
from cluster.deploy import ray_internals, serving
from cluster.deploy.node_identity import register_node
from cluster.deploy.node_manager import NodeManager

logger = logging.getLogger(__name__)

_SCALE_DOWN_POLL_S = 0.05


@dataclass
class GatewayKeeper:
    _ledger: Ledger
    _config: Config
    _nodes: NodeManager
    _stopping_since_s: dict[str, float] = field(default_factory=dict)

    async def deploy(self) -> None:
        """Starts the gateways, or has Serve begin to replace those of another build."""
        if serving.NAME not in await serving.applications():
            await self._start(wait=True)
        elif (gateways := await serving.gateways()) and (gateways.failure or not gateways.is_this_build):
            await self._start(wait=False)

    async def until_upgraded(self) -> None:
        """Waits until the gateways of other builds have finished their streams, or Serve has failed to replace them."""
        shown = 0
        while (gateways := await serving.gateways()) and gateways.outdated:
            if gateways.failure:
                logger.error("The upgrade has stopped, and the earlier gateways serve on. %s", gateways.failure)
                return
            if shown != gateways.outdated:
                logger.info("Gateways that are still to be replaced, or finish streams: %d", shown := gateways.outdated)
            await asyncio.sleep(1)

    async def step(self) -> None:
        """Keeps one gateway for each node in use, and deploys them again if Serve has lost them."""
        # The number is not lowered while too many run, because Serve would pick which to stop. The gateway on a node
        # that was given back stops itself instead. Serve replaces it at once, and when the number falls it picks that
        # replacement. An autoscaler that sees the replacement launches a node for it, so this polls quickly.
        while (gateways := await serving.gateways()) and self._nodes.size < min(gateways.wanted, gateways.running):
            await asyncio.sleep(_SCALE_DOWN_POLL_S)
        if not gateways:
            logger.warning("Ray Serve runs no gateway, so they are deployed again")
            return await self._start(wait=False)
        if gateways.wanted != (size := self._nodes.size):
            await self._ledger.check_term()
            await ray_internals.scale_deployment(serving.NAME, serving.DEPLOYMENT, size)
            # Serve would wait for these to stop gracefully, and the autoscaler would launch a node for each meanwhile.
            await serving.kill(gateways.unplaced if size < gateways.wanted else [])
        return await self._kill_stuck(gateways.stopping)

    async def _kill_stuck(self, stopping: list[str]) -> None:
        """Serve would give a gateway that hangs as long as one that an upgrade replaces, and start no other there."""
        now_s = time.monotonic()
        self._stopping_since_s = since_s = {name: self._stopping_since_s.get(name, now_s) for name in stopping}
        await serving.kill(name for name in stopping if now_s - since_s[name] > serving.STOP_WITHIN_S)

    async def _start(self, *, wait: bool) -> None:
        await self._ledger.check_term()
        await serving.start(partial(register_node, self._config.cluster), self._config, self._nodes.size, wait=wait)
