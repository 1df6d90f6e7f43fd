"""Kills the ledger while it writes a checkpoint, deletes packed records or packs a segment."""

import time
from collections.abc import Callable

from cluster.common.paths import Paths
from cluster.control.registry import SCHEMA
from cluster.ledger import checkpoints, segments
from cluster.ledger.log import Log
from cluster.ledger.stores import Folder
from loadtest.chaos.deployment import ChaosDeployment, require
from loadtest.chaos.plan import Fault

_BEGINS_WITHIN_S = 30
_LONGEST_DELAY_S = 0.3


def kill_compacting_ledger(deployment: ChaosDeployment, fault: Fault) -> Callable[[], object]:
    """Fills the log's block with credits, which sets compaction off, and strikes before its segment is in place."""
    client, store = deployment.client, Folder(Paths.find(deployment.ray.state).ledger)
    log, ledgers = Log(store, SCHEMA), deployment.ray.head.processes("ray::Ledger")
    block = segments.block_of(log.last_acknowledged().number + 10)
    earlier = store.names(checkpoints.FOLDER)
    while (last := log.last_acknowledged().number) < block.stop:
        if last < block.stop - 10:  # The block before may still be having its checkpoint written.
            earlier = store.names(checkpoints.FOLDER)
        client.credit(client.new_amount())
    began_s, strike_s = time.monotonic(), None
    while not store.names(segments.STAGING) and time.monotonic() < (strike_s or began_s + _BEGINS_WITHIN_S):
        if not strike_s and store.names(checkpoints.FOLDER) != earlier:
            strike_s = time.monotonic() + fault.length * _LONGEST_DELAY_S
        time.sleep(0.001)
    for ledger in ledgers:
        ledger.kill()
    require(time.monotonic() < began_s + _BEGINS_WITHIN_S, "compaction did not begin")
    print(f"    Killed {'after' if segments.is_packed(store, block.start) else 'before'} the segment was in place")

    def probe() -> None:
        client.credit(client.new_amount())
        require(segments.is_packed(store, block.start), "compaction has not gone on")

    return probe
