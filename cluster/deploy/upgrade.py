"""Replaces the actors and gateways of another build with this build's, while Slotbook goes on serving.

The ledger comes first, so that no gateway records what the ledger cannot store. Each node's cache and owners follow,
and adopt the engines, which never stop. Serve then replaces the gateways. Each step looks at what runs, so a driver
that dies halfway leaves the rest to the next.
"""

import asyncio
import logging
import shutil
from pathlib import Path

from cluster.common.build import BUILD
from cluster.common.paths import Paths
from cluster.config.schema import LedgerConfig
from cluster.control.registry import SCHEMA
from cluster.deploy import actors, node_actors
from cluster.deploy.node_identity import NodeIdentity
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.stores import open_store

logger = logging.getLogger(__name__)


async def replace_ledger(ledger: node_actors.Ledger, log: LedgerConfig, head: NodeIdentity) -> None:
    """Replaces the ledger if it is of another build. Calls wait for the new one, and gateways serve from their leases.

    If this build cannot read the log, that is raised before anything has changed.
    """
    if (running := await ledger.build()) == BUILD:
        return
    logger.info("Upgrading from Slotbook %s to %s", running, BUILD)
    paths, staged = head.paths, head.paths.projection.with_suffix(".next")
    await asyncio.to_thread(_stage_projection, log, paths, staged)
    checkpoint = await ledger.retire()
    await actors.kill(actors.LEDGER)
    try:
        checkpoint.save(paths)
        shutil.rmtree(paths.projection, ignore_errors=True)  # A ledger on a full disk has none.
        staged.rename(paths.projection)
    finally:  # Without either file the new ledger only starts more slowly, but without a ledger serving ends.
        node_actors.start_ledger(checkpoint.config, checkpoint.boot, head)


def _stage_projection(log: LedgerConfig, paths: Paths, staged: Path) -> None:
    """Makes this build's projection beside the running ledger's, which takes minutes if the whole log is replayed."""
    shutil.rmtree(staged, ignore_errors=True)
    Projection.copy(paths.projection, staged)
    Reader(open_store(log, paths.ledger), Projection(SCHEMA, staged)).projection.db.close()
