"""The tests in this folder follow one deployment, in order, on three real Ray nodes: a head and two workers."""

import json
from contextlib import suppress

import httpx
import pytest

from loadtest.ray_cluster import Node, RayCluster
from tests.support.local_http import free_port
from tests.support.server import Server
from tests.support.waiting import until

PRICES = {"input_mtok": "1", "output_mtok": "2", "seat_tok_s_hour": "0.01"}
SIM = {"name": "sim", "engine": "simulated", "context": 100_000, "prices": PRICES, "min_replicas": 0}
CONFIG = {
    "prices": {"gpu_hour": "3.60"},
    "capacity": {"gpus_at_once": 1000},
    "cluster": {"gpus_per_node": 1},
    "models": [SIM],
}


class _ReadsAgain(httpx.HTTPTransport):
    """HAProxy hangs up on a request that it gave to a gateway that has died, and expects the client to ask again."""

    def handle_request(self, request):
        for _ in range(3 if request.method == "GET" else 0):
            with suppress(httpx.RemoteProtocolError, httpx.ReadError):
                return super().handle_request(request)
        return super().handle_request(request)


class Deployed(Server):
    """Gives Slotbook on an existing Ray cluster the methods that tests use on `slotbook up`."""

    def __init__(self, folder, ray):
        super().__init__(folder)
        self.ray, self.url = ray, ray.head.url
        self.api = self.http("operator-secret")

    def http(self, key):
        return super().http(key, transport=_ReadsAgain())

    def deploy(self, config):
        self.job = self.ray.submit("deploy", config)
        return until(lambda: self.said("Slotbook is ready") or self.said("Error"), 300)

    def said(self, text, job=None):
        return text in (output := self.ray.output(job or self.job)) and output

    def nodes(self):
        return {node["name"]: node["state"] for node in self.api.get("/api/v1/nodes").json().get("data", ())}

    def node(self, name):
        return next(node for node in self.ray.nodes if node.name == name)

    def gateway_states(self):
        deployments = self.ray.get_dashboard("/api/serve/applications/")["applications"]["slotbook"]["deployments"]
        return [replica["state"] for found in deployments.values() for replica in found["replicas"]]

    def faults(self):
        try:
            return " ".join(self.api.get("/api/v1/faults").json().get("data", ["restarting"]))
        except (httpx.TransportError, json.JSONDecodeError):  # the latter from HAProxy, with no gateway behind it
            return "restarting"


@pytest.fixture(scope="package")
def deployed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    nodes = [Node(name, gpus, free_port()) for name, gpus in (("head", 0), ("one", 1), ("two", 2))]
    env = {"SLOTBOOK_ADMIN_KEY": "operator-secret", "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "1"}
    with RayCluster(folder, nodes, [free_port(), free_port()], env) as ray:
        for node in nodes:
            ray.start(node)
        deployed = Deployed(folder, ray)
        assert "Slotbook is ready" in (output := deployed.deploy(CONFIG)), output
        yield deployed
        print(*(ray.output(f"job-{number}") for number in range(1, 9)), sep="\n")


@pytest.fixture(scope="package")
def tenant(deployed):
    return deployed.tenant(credit="100")


@pytest.fixture(scope="package")
def booking(tenant):
    return tenant.book("sim")
