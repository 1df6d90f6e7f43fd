"""The deployment that the faults are injected into, and what it looks like when it is healthy."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

import httpx

from cluster.deploy.node_actors import TYPE_LABEL
from cluster.protocol.heartbeat import gateway_name, node_of_gateway
from loadtest.chaos.client import BOOKER, CallFailed, RecordingClient
from loadtest.chaos.history import RUN_TIMEOUT_S, Finding
from loadtest.chaos.hosts import HOST_GPU, HOSTS, SHARE_PERCENT, ChaosHost
from loadtest.harness import CREDIT, PRICES
from loadtest.ray_cluster import Node, RayCluster

SHARED, BOOKED, SPARE, HOSTED = "shared", "booked", "spare", "hosted"
LONG_BOOKING = timedelta(hours=24)
RECOVER_WITHIN_S = 180
CREDIT_NANOS = CREDIT * 10**9
GATEWAYS_PER_NODE = 2
SIBLING = "ray::GatewayProcess"

_GPUS = {"head": 0, "one": 2, "two": 2}
_PORT, _RAY_PORTS = 8000, (6379, 8265)
_GATEWAY = "x-slotbook-gateway"
_PROBES = 9
_KEEP_DRIVER = Path(__file__).parents[2] / "configs/keep-driver.sh"
_MODEL = {"engine": "simulated", "slots": 8, "prices": PRICES}
_ON_NODES = _MODEL | {"engine_env": {"CHAOS": "1"}}
"""Hosts take no variables, so these models stay on the nodes."""
_CONFIG = {
    "prices": {"gpu_hour": "0.50"},
    "capacity": {"gpus_at_once": 1000},
    "gateway": {"run_timeout": f"{RUN_TIMEOUT_S}s", "per_node": GATEWAYS_PER_NODE},
    "ledger": {"delete_delay": "1s"},
    "workspaces": [{"name": "idle", "isolation": "command", "command": ["sh", "-c", "echo $$; exec sleep 600"]}],
    "models": [
        {"name": SHARED, "min_replicas": 2, **_ON_NODES},
        {"name": BOOKED, "min_replicas": 0, **_ON_NODES},
        {"name": SPARE, "min_replicas": 0, **_ON_NODES},
        {"name": HOSTED, "min_replicas": 0, "idle_timeout": "3s", **_MODEL},
    ],
}
_LONG_BOOKINGS: dict[str, dict[str, Any]] = {
    "gpu": {"kind": "gpu", "model": BOOKED},
    "seat": {"kind": "seat", "model": SHARED, "tokens_per_s": 5, "streams": 2},
    HOSTED: {"kind": "gpu", "model": HOSTED, "gpu_type": HOST_GPU},
}
"""The bookings that must be served throughout, by their tenants' names.

The seat has one stream for locust and one for the probes.
"""


class Unhealthy(Exception):
    """Something in the deployment is not as it should be."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unhealthy(otherwise)


class ChaosDeployment:
    """Slotbook on a head, two workers and two hosts, with simulated GPUs. Those of the hosts are of another type."""

    def __init__(self, folder: Path) -> None:
        nodes = [Node(name, gpus, _PORT, labels={TYPE_LABEL: "A100"}) for name, gpus in _GPUS.items()]
        self.client = RecordingClient(nodes)
        settings = {"SLOTBOOK_ADMIN_KEY": self.client.keys["operator"], "SLOTBOOK_CACHE_DIR": str(folder / "cache")}
        self.ray = RayCluster(folder, nodes, _RAY_PORTS, settings, timedelta(seconds=RUN_TIMEOUT_S))
        self.workers = nodes[1:]
        self.long_bookings: dict[str, str] = {}
        self.hosts: list[ChaosHost] = []
        self.may_fail: set[str] = set()
        self._device_ids: set[str] = set()

    def deploy(self) -> None:
        for node in self.ray.nodes:
            self.ray.start(node)
        self.ray.spawn("driver", "sh", _KEEP_DRIVER, self.ray.config_file("slotbook", _CONFIG))

    def open(self) -> None:
        """Deploys Slotbook, creates the tenants and the long bookings, and waits until all is healthy."""
        self.deploy()
        self.until(lambda: require(len(self.engines(SHARED)) == 2, "the engines have not started"))
        for name in ("spot", BOOKER, *_LONG_BOOKINGS):
            self.client.call("POST", "/tenants", {"name": name, "credit": CREDIT})
            self.client.keys[name] = self.client.call("POST", f"/tenants/{name}/keys", {})["key"]
        self.until(lambda: require(all(e["profile"] for e in self.engines(SHARED)), "the model has no profile"))
        self.add_hosts()
        self._device_ids = {device["id"] for device in self.client.get_list("/devices")}
        for tenant in _LONG_BOOKINGS:
            self._book_long(tenant)
        self.until(self.require_healthy)

    def add_hosts(self) -> None:
        for name in HOSTS:
            added = self.client.call("POST", "/hosts", {"name": name, "trusted": True, "share_percent": SHARE_PERCENT})
            self.hosts.append(ChaosHost(name, added["token"], self.ray.head.url, self.ray.folder))
            self.hosts[-1].start()
        self.until(lambda: require(all(h["gateway"] for h in self.client.get_list("/hosts")), "a host has not joined"))

    def until(self, probe: Callable[[], object], within_s: float = RECOVER_WITHIN_S) -> None:
        """Repeats a probe until it passes, and raises Unhealthy if it has not within the time."""
        deadline = time.monotonic() + within_s
        while True:
            try:
                probe()
                return
            except (Unhealthy, CallFailed, httpx.HTTPError) as error:
                require(time.monotonic() < deadline, f"after {within_s} s, {error}")
            self._restart_dead_workers()
            time.sleep(0.2)

    def add_finding(self, text: str) -> None:
        self.client.history.findings.append(Finding(time.time(), text))

    def engines(self, model: str | None = None) -> list[Any]:
        engines = (engine for device in self.client.get_list("/devices") for engine in device["engines"])
        ready = (engine for engine in engines if engine["state"] == "ready" and model in (None, engine["model"]))
        return sorted(ready, key=lambda engine: engine["id"])

    def booked_node(self) -> Node:
        """Returns the node that has the long booking of a whole device."""
        devices = self.client.get_list("/devices")
        name = next(device["node"] for device in devices if self.long_bookings["gpu"] in device["bookings"])
        return next(node for node in self.workers if node.name == name)

    def require_healthy(self) -> None:
        """Requires that every device, engine, long booking and gateway works."""
        devices = self.client.get_list("/devices")
        ready = {device["id"] for device in devices if device["state"] == "ready"}
        require(ready == self._device_ids, f"these devices are missing or new: {sorted(ready ^ self._device_ids)}")
        require(not (faults := self.client.get_list("/faults")), " ".join(faults))
        engines = sorted((engine["model"], engine["state"]) for device in devices for engine in device["engines"])
        require(
            engines == [(model, "ready") for model in (BOOKED, HOSTED, SHARED, SHARED)], f"the engines are {engines}"
        )
        require(all(host.is_running for host in self.hosts), "a host has exited")
        for tenant in _LONG_BOOKINGS:
            self.require_served(tenant)
        self.may_fail.clear()
        for node in self.ray.nodes:
            self.require_gateway(node)
        self.require_serve()

    def require_gateway(self, node: Node) -> None:
        """Requires that each of a node's gateways answers.

        HAProxy picks the gateway with the fewest connections, and a host's tunnel is one. So the requests go together.
        """
        with ThreadPoolExecutor(_PROBES) as pool:
            answers = set(pool.map(lambda _: self.client.chat("spot", SHARED, node)[_GATEWAY], range(_PROBES)))
        require(node.name in map(node_of_gateway, answers), f"the gateways on {node.name} get no requests")
        metrics = self.client.metrics(node)  # HAProxy keeps its connections, so one gateway may get all of those.
        for name in (gateway_name(node.name, number) for number in range(GATEWAYS_PER_NODE)):
            require(f'gateway_up{{node="{name}"}} 1' in metrics, f"the gateway {name} gives no metrics")

    def require_serve(self) -> None:
        gateways = self.ray.get_dashboard("/api/serve/applications/")["applications"]["slotbook"]["deployments"][
            "Gateway"
        ]
        states = [replica["state"] for replica in gateways["replicas"]]
        require(states == ["RUNNING"] * len(self.ray.nodes), f"Serve's gateways are {states}")

    def require_served(self, tenant: str) -> None:
        booking = self.client.call("GET", f"/bookings/{self.long_bookings[tenant]}")
        state = booking["state"]
        if state in ("failed", "cancelled", "completed"):
            self._book_long(tenant)
            if booking["id"] not in self.may_fail:
                self.add_finding(
                    f"The long {tenant} booking is {state}, though there was capacity. {booking['reason']}"
                )
        is_healthy = state == "active" and not booking["at_risk"]
        require(is_healthy, f"the {tenant} booking is {state}: {booking['at_risk']} {booking['waiting_for']}")
        tier = self.client.chat(tenant, booking["model"])["x-slotbook-tier"]
        require(tier == booking["kind"], f"the {tenant} booking is served as {tier}")

    def _book_long(self, tenant: str) -> None:
        terms = {"duration": LONG_BOOKING.total_seconds(), **_LONG_BOOKINGS[tenant]}
        self.long_bookings[tenant] = self.client.book(tenant, terms)

    def _restart_dead_workers(self) -> None:
        """Does what the recipe's systemd unit does. A raylet exits once it learns that Ray has declared it dead."""
        for node in self.workers:
            if not self.ray.is_running(node):
                node.kill()
                self.ray.start(node)
