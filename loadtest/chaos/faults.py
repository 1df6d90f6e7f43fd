"""Injects each kind of fault.

A fault's function returns when the fault is over. It returns a probe, which passes once the part that was hit works
again.
"""

import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

import psutil

from cluster.common.paths import Paths
from cluster.common.units import MIB
from cluster.protocol.heartbeat import LEASE_S
from loadtest.chaos import checks, network
from loadtest.chaos.client import CallFailed
from loadtest.chaos.compaction import kill_compacting_ledger
from loadtest.chaos.deployment import BOOKED, HOSTED, SHARED, SIBLING, SPARE, ChaosDeployment, require
from loadtest.chaos.host_faults import HOST_FAULTS
from loadtest.chaos.plan import Fault
from loadtest.ray_cluster import Node

T = TypeVar("T")
Probe = Callable[[], object]

_PAUSE_S = (1, 12)
"""The longest pause outlasts the timeouts that the gateways and the driver have for an actor."""
_FULL_DISK_S = (2, 10)
_SHORT_PARTITION_S = (1, 8)
_LONG_PARTITION_S = LEASE_S + 10


def inject(deployment: ChaosDeployment, fault: Fault) -> Probe:
    verb, _, part = fault.kind.partition("-")
    if part not in _PARTS:
        return _OTHERS[fault.kind](deployment, fault)
    title, probe = _PARTS[part]
    found = [(node, p) for node in deployment.ray.nodes for p in sorted(node.processes(title), key=lambda p: p.pid)]
    node, process = _pick(found, fault)
    if verb == "pause":
        process.suspend()
        time.sleep(fault.length_s(_PAUSE_S))
        with suppress(psutil.NoSuchProcess):  # Ray may have killed it meanwhile.
            process.resume()
    else:
        if part == "ledger":  # The newest key is the one most likely to be taken for a wrong one after the restart.
            deployment.client.keys["newest"] = deployment.client.call("POST", "/tenants/spot/keys", {})["key"]
        process.kill()
    return partial(probe, deployment, node)


def _probe_ledger(deployment: ChaosDeployment, node: Node) -> None:
    for via in deployment.ray.nodes if "newest" in deployment.client.keys else ():
        with suppress(CallFailed):  # The checks look at how it was refused.
            deployment.client.call("GET", "/capacity", via=via, who="newest")
    deployment.client.credit(deployment.client.new_amount())


def _probe_caches(deployment: ChaosDeployment, node: Node) -> None:
    deployment.client.call("POST", f"/models/{SPARE}/cancel-pull")  # This calls every cache.


def _probe_owners(deployment: ChaosDeployment, node: Node) -> None:
    devices = [device for device in deployment.client.get_list("/devices") if device["node"] == node.name]
    require([device["state"] for device in devices] == ["ready"] * (node.gpus + 1), f"{node.name} lacks a device")
    for device in devices:
        # There is no quarantine, but this calls the device's owner.
        deployment.client.call("DELETE", f"/devices/{device['id']}/quarantine")


def _probe_driver(deployment: ChaosDeployment, node: Node) -> None:
    """Loads and unloads a model, since only a driver starts an engine."""
    deployment.client.call("POST", f"/models/{SPARE}/load")
    deployment.until(lambda: require(deployment.engines(SPARE), "no engine is started"))
    deployment.until(lambda: deployment.client.call("POST", f"/models/{SPARE}/unload"))


def _probe_node(deployment: ChaosDeployment, node: Node) -> None:
    _probe_owners(deployment, node)
    deployment.require_gateway(node)


def _probe_disk(deployment: ChaosDeployment) -> None:
    deployment.client.credit(deployment.client.new_amount())
    deployment.client.chat("spot", SHARED)


def _kill_engine(deployment: ChaosDeployment, fault: Fault) -> Probe:
    engine = _pick([engine for engine in deployment.engines() if engine["pid"]], fault)
    next(p for node in deployment.workers for p in node.processes() if p.pid == engine["pid"]).kill()
    if engine["model"] == BOOKED:  # Not even the operator may use a booked device.
        return partial(deployment.client.chat, "gpu", BOOKED)
    return partial(deployment.client.chat, "operator", engine["model"], replica=engine["id"])


def _kill_worker(deployment: ChaosDeployment, fault: Fault) -> Probe:
    """Kills a worker, which stays away until Ray has declared it dead or returns before that."""
    (node := _pick(deployment.workers, fault)).kill()
    time.sleep(fault.length_s((1, 25)))
    return partial(_probe_node, deployment, node)


def _fill_disk(deployment: ChaosDeployment, fault: Fault) -> Probe:
    filler, until_s = deployment.ray.state / "filler", time.monotonic() + fault.length_s(_FULL_DISK_S)
    with filler.open("wb", buffering=0) as file:
        while time.monotonic() < until_s:  # Space that is freed meanwhile is filled too.
            try:
                file.write(bytes(MIB))
            except OSError:
                time.sleep(0.02)
    filler.unlink()
    return partial(_probe_disk, deployment)


def _partition_briefly(deployment: ChaosDeployment, fault: Fault) -> Probe:
    with network.cut_off(node := _pick(deployment.workers, fault)):
        time.sleep(fault.length_s(_SHORT_PARTITION_S))
    return partial(_probe_node, deployment, node)


def _partition_past_lease(deployment: ChaosDeployment, fault: Fault) -> Probe:
    """Cuts a node off for longer than its lease, and checks that it serves at first and stops in time.

    What it answers meanwhile is late usage, which the checks look for in the log like any other.
    """
    answered_s = []
    # Both hosts' tunnels may end at that node's gateway, and the booking on them would then have nowhere to go.
    deployment.may_fail.add(deployment.long_bookings[HOSTED])
    with network.cut_off(node := deployment.booked_node()):
        cut_s = time.monotonic()
        while (sent_s := time.monotonic() - cut_s) < _LONG_PARTITION_S:
            with suppress(CallFailed):
                deployment.client.chat("gpu", BOOKED, node)
                answered_s.append(sent_s)
            time.sleep(0.5)
    print(
        f"    Cut off, {node.name} admitted {len(answered_s)} probes, the last after {max(answered_s, default=0):.0f} s"
    )
    if not answered_s:
        deployment.add_finding(f"{node.name} served nothing while it was cut off.")
    elif answered_s[-1] > LEASE_S:
        deployment.add_finding(f"{node.name} admitted a request {answered_s[-1]:.1f} s after it was cut off.")
    return partial(_probe_node, deployment, node)


def _lose_cluster(deployment: ChaosDeployment, fault: Fault) -> Probe:
    """Kills every node and deletes the checkpoint, so that the new cluster has only the log and the journals."""
    deployment.ray.kill()
    shutil.rmtree(Paths.find(deployment.ray.state).projection)

    def probe() -> None:
        if not deployment.ray.is_running(deployment.ray.head):
            deployment.deploy()
        deployment.require_healthy()
        for text in list(checks.forgotten_by_ledger(deployment.client)):
            deployment.add_finding(text)

    return probe


def _pick(targets: Sequence[T], fault: Fault) -> T:
    require(targets, "there is nothing to strike")
    return targets[int(fault.target * len(targets))]


_PARTS: dict[str, tuple[str, Callable[[ChaosDeployment, Node], None]]] = {
    "ledger": ("ray::Ledger", _probe_ledger),
    "cache": ("ray::ModelCache", _probe_caches),
    "owner": ("ray::RuntimeOwner", _probe_owners),
    "gateway": ("ray::ServeReplica", ChaosDeployment.require_gateway),
    "sibling": (SIBLING, ChaosDeployment.require_gateway),
    "controller": ("ray::ServeController", lambda deployment, _: deployment.require_serve()),
    "driver": ("bin/slotbook deploy", _probe_driver),
}
"""For each part that can be killed or paused, the text in its command line and its probe."""
_OTHERS: dict[str, Callable[[ChaosDeployment, Fault], Probe]] = {
    "kill-compacting-ledger": kill_compacting_ledger,
    "kill-engine": _kill_engine,
    "kill-worker": _kill_worker,
    "full-disk": _fill_disk,
    "short-partition": _partition_briefly,
    "long-partition": _partition_past_lease,
    "lose-cluster": _lose_cluster,
    **HOST_FAULTS,
}
