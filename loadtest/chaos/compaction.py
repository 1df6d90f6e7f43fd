"""Kills the ledger while it deletes packed records, packs a segment or writes a checkpoint."""

import time
from collections.abc import Callable

from cluster.common.paths import Paths
from cluster.control.registry import SCHEMA
from cluster.ledger import checkpoints, segments
from cluster.ledger.log import Log
from cluster.ledger.stores import Folder, name_of
from loadtest.chaos.deployment import ChaosDeployment, require
from loadtest.chaos.plan import Fault

_BEGINS_WITHIN_S = 30


def kill_compacting_ledger(deployment: ChaosDeployment, fault: Fault) -> Callable[[], object]:
    """Fills the log's block with credits, which sets compaction off, and strikes as soon as one of its stages shows."""
    client, store = deployment.client, Folder(Paths.find(deployment.ray.state).ledger)
    log, ledgers = Log(store, SCHEMA), deployment.ray.head.processes("ray::Ledger")
    block = segments.block_of(log.last_acknowledged().number + 10)
    earlier = name_of(block.start - segments.SIZE + 10)
    while log.last_acknowledged().number < block.stop:
        client.credit(client.new_amount())
    was_loose, following = store.has(earlier), f"{checkpoints.FOLDER}/{block.stop:012}"
    stages: dict[str, Callable[[], object]] = {
        "deleting records": lambda: was_loose and not store.has(earlier),
        "packing": lambda: store.names(segments.STAGING),
        "beginning a checkpoint": lambda: segments.is_packed(store, block.start),
        "writing a checkpoint": lambda: max(store.names(checkpoints.FOLDER), default="") > following,
    }
    awaited, until_s = list(stages)[int(fault.target * len(stages)) :], time.monotonic() + _BEGINS_WITHIN_S
    while not (begun := [stage for stage in awaited if stages[stage]()]):
        require(time.monotonic() < until_s, "compaction did not begin")
        time.sleep(0.001)
    for ledger in ledgers:
        ledger.kill()
    print(f"    Killed while {begun[-1]}")

    def probe() -> None:
        client.credit(client.new_amount())
        require(segments.is_packed(store, block.start), "compaction has not gone on")

    return probe
