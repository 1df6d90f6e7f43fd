"""Each kind of fault. It returns when the fault is over, with a probe that passes once that kind of part works."""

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
from loadtest.chaos.client import Refused
from loadtest.chaos.plan import Fault
from loadtest.chaos.stage import BOOKED, SHARED, SPARE, Stage, require
from loadtest.ray_cluster import Node

T = TypeVar("T")
Probe = Callable[[], object]

_PAUSE_S = (1, 12)
"""The longest outlasts the gateways' and the driver's patience with an actor."""
_FULL_DISK_S = (2, 10)
_SHORT_PARTITION_S = (1, 8)
_LONG_PARTITION_S = LEASE_S + 10


def inject(stage: Stage, fault: Fault) -> Probe:
    verb, _, part = fault.kind.partition("-")
    if part not in _PARTS:
        return _OTHERS[fault.kind](stage, fault)
    title, probe = _PARTS[part]
    found = [(node, p) for node in stage.ray.nodes for p in sorted(node.processes(title), key=lambda p: p.pid)]
    node, process = _pick(found, fault)
    if verb == "pause":
        process.suspend()
        time.sleep(_length_s(_PAUSE_S, fault))
        with suppress(psutil.NoSuchProcess):  # Ray may have given it up
            process.resume()
    else:
        if part == "ledger":  # the likeliest to be taken for a wrong one
            stage.client.keys["newest"] = stage.client.call("POST", "/tenants/spot/keys", {})["key"]
        process.kill()
    return partial(probe, stage, node)


def _probe_ledger(stage: Stage, node: Node) -> None:
    for via in stage.ray.nodes if "newest" in stage.client.keys else ():
        with suppress(Refused):  # the checks read how it was refused
            stage.client.call("GET", "/capacity", via=via, who="newest")
    stage.client.credit(stage.client.new_amount())


def _probe_caches(stage: Stage, node: Node) -> None:
    stage.client.call("POST", f"/models/{SPARE}/cancel-pull")  # every cache is asked


def _probe_owners(stage: Stage, node: Node) -> None:
    devices = [device for device in stage.client.listed("/devices") if device["node"] == node.name]
    require([device["state"] for device in devices] == ["ready"] * (node.gpus + 1), f"{node.name} lacks a device")
    for device in devices:
        stage.client.call("DELETE", f"/devices/{device['id']}/quarantine")  # there is none, but its owner is asked


def _probe_driver(stage: Stage, node: Node) -> None:
    """Only a driver starts an engine."""
    stage.client.call("POST", f"/models/{SPARE}/load")
    stage.until(lambda: require(stage.engines(SPARE), "no engine is started"))
    stage.until(lambda: stage.client.call("POST", f"/models/{SPARE}/unload"))


def _probe_node(stage: Stage, node: Node) -> None:
    _probe_owners(stage, node)
    stage.require_gateway(node)


def _probe_disk(stage: Stage) -> None:
    stage.client.credit(stage.client.new_amount())
    stage.client.chat("spot", SHARED)


def _kill_engine(stage: Stage, fault: Fault) -> Probe:
    engine = _pick(stage.engines(), fault)
    next(p for node in stage.workers for p in node.processes() if p.pid == engine["pid"]).kill()
    if engine["model"] == BOOKED:  # not even the operator may use it
        return partial(stage.client.chat, "gpu", BOOKED)
    return partial(stage.client.chat, "operator", engine["model"], replica=engine["id"])


def _kill_worker(stage: Stage, fault: Fault) -> Probe:
    """It stays away until Ray has given it up, or returns before that."""
    (node := _pick(stage.workers, fault)).kill()
    time.sleep(_length_s((1, 25), fault))
    return partial(_probe_node, stage, node)


def _fill_disk(stage: Stage, fault: Fault) -> Probe:
    filler, until_s = stage.ray.state / "filler", time.monotonic() + _length_s(_FULL_DISK_S, fault)
    with filler.open("wb", buffering=0) as file:
        while time.monotonic() < until_s:  # what is freed meanwhile is taken too
            try:
                file.write(bytes(MIB))
            except OSError:
                time.sleep(0.02)
    filler.unlink()
    return partial(_probe_disk, stage)


def _partition_briefly(stage: Stage, fault: Fault) -> Probe:
    with network.cut_off(node := _pick(stage.workers, fault)):
        time.sleep(_length_s(_SHORT_PARTITION_S, fault))
    return partial(_probe_node, stage, node)


def _partition_past_lease(stage: Stage, fault: Fault) -> Probe:
    """What the node answers meanwhile is late usage, which the checks look for in the log like any other."""
    answered_s = []
    with network.cut_off(node := stage.holder()):
        cut_s = time.monotonic()
        while (sent_s := time.monotonic() - cut_s) < _LONG_PARTITION_S:
            with suppress(Refused):
                stage.client.chat("gpu", BOOKED, node)
                answered_s.append(sent_s)
            time.sleep(0.5)
    print(
        f"    Cut off, {node.name} admitted {len(answered_s)} probes, the last after {max(answered_s, default=0):.0f} s"
    )
    if not answered_s:
        stage.find(f"{node.name} served nothing while it was cut off.")
    elif answered_s[-1] > LEASE_S:
        stage.find(f"{node.name} admitted a request {answered_s[-1]:.1f} s after it was cut off.")
    return partial(_probe_node, stage, node)


def _lose_cluster(stage: Stage, fault: Fault) -> Probe:
    """The checkpoint goes with it, so the new one has only the log and the journals."""
    stage.ray.kill()
    shutil.rmtree(Paths.find(stage.ray.state).projection)

    def probe() -> None:
        if not stage.ray.is_running(stage.ray.head):
            stage.deploy()
        stage.require_whole()
        for text in list(checks.forgotten(stage.client)):
            stage.find(text)

    return probe


def _pick(victims: Sequence[T], fault: Fault) -> T:
    require(victims, "there is nothing to strike")
    return victims[int(fault.victim * len(victims))]


def _length_s(bounds: tuple[int, int], fault: Fault) -> float:
    return bounds[0] + fault.length * (bounds[1] - bounds[0])


_PARTS: dict[str, tuple[str, Callable[[Stage, Node], None]]] = {
    "ledger": ("ray::Ledger", _probe_ledger),
    "cache": ("ray::ModelCache", _probe_caches),
    "owner": ("ray::RuntimeOwner", _probe_owners),
    "gateway": ("ray::ServeReplica", Stage.require_gateway),
    "controller": ("ray::ServeController", lambda stage, _: stage.require_serve()),
    "driver": ("bin/slotbook deploy", _probe_driver),
}
"""What each has in its command line, and its probe."""
_OTHERS: dict[str, Callable[[Stage, Fault], Probe]] = {
    "kill-engine": _kill_engine,
    "kill-worker": _kill_worker,
    "full-disk": _fill_disk,
    "short-partition": _partition_briefly,
    "long-partition": _partition_past_lease,
    "lose-cluster": _lose_cluster,
}
