"""Replaces the actors and gateways of another build with this build's, while Slotbook goes on serving.

The ledger comes first, so that no gateway records what the ledger cannot store. Each node's cache and owners follow,
and adopt the engines, which never stop. Serve then replaces the gateways. Each step looks at what runs, so a driver
that dies halfway leaves the rest to the next.
"""

import asyncio
import logging
from contextlib import suppress

from cluster.common.build import BUILD
from cluster.common.errors import SlotbookError
from cluster.config.schema import LedgerConfig
from cluster.control.registry import SCHEMA
from cluster.deploy import actors, node_actors
from cluster.deploy.node_identity import NodeIdentity
from cluster.ledger.next_projection import NextProjection
from cluster.ledger.stores import open_store

logger = logging.getLogger(__name__)


async def replace_ledger(ledger: node_actors.Ledger, log: LedgerConfig, head: NodeIdentity) -> None:
    """Replaces the ledger if it is of another build. Calls wait for the new one, and gateways serve from their leases.

    If this build cannot read the log, or has no room for its projection, that is raised before anything has changed.
    """
    if (running := await ledger.build()) == BUILD:
        return
    logger.info("Upgrading from Slotbook %s to %s", running, BUILD)
    projection = NextProjection(head.paths.projection)
    with projection.claim():
        if not await asyncio.to_thread(projection.prepare, open_store(log, head.paths.ledger), SCHEMA):
            raise SlotbookError(f"Nothing was upgraded, since {projection.folder} cannot be written. Make room for it.")
        checkpoint = await ledger.retire()
        await actors.kill(actors.LEDGER)
        try:
            checkpoint.save(head.paths)
        finally:  # Without either the new ledger only starts more slowly, but without a ledger serving ends.
            with suppress(OSError):
                projection.adopt()
            node_actors.start_ledger(checkpoint.config, checkpoint.boot, head)
