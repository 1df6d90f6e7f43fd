"""These tests follow one deployment, in order, from a head with no workers."""

import os

import pytest

from loadtest.ray_cluster import Node
from tests.support.local_http import free_port
from tests.support.waiting import until
from tests.system.autoscaled.cloud import AutoscaledCluster
from tests.system.nodes.conftest import SIM, Deployed

pytestmark = pytest.mark.skipif(not os.environ.get("SLOTBOOK_TEST_AUTOSCALER"), reason="`make test-autoscaler` runs it")

CONFIG = {
    "cluster": {"autoscale": {"min_gpus": 1, "queued_for": "3s", "idle_for": "10s"}},
    "gateway": {"queue_timeout": "5m"},
    "models": [SIM | {"min_replicas": 1, "max_replicas": 2, "slots": 1, "idle_timeout": "5s"}],
}
ENDLESS = 90_000
PATIENCE_S = 300


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("autoscaled")
    nodes = [Node("head", 0, free_port()), *(Node(f"w{number}", 1, free_port()) for number in range(1, 8))]
    with AutoscaledCluster(folder, nodes, [free_port(), free_port()], {"SLOTBOOK_ADMIN_KEY": "operator-secret"}) as ray:
        ray.start(ray.head)
        deployed = Deployed(folder, ray)
        assert "Slotbook is ready" in (output := deployed.deploy(CONFIG)), output
        yield deployed
        print(ray.output(deployed.job))


def workers(deployed):
    return [node for node in deployed.ray.nodes[1:] if node.processes("raylet")]


def serving_nodes(deployed):
    return {node.name for node in workers(deployed) for e in deployed.engines("sim") if f"-{node.name}-" in e["id"]}


def test_min_gpus_are_asked_for(deployed):
    assert until(lambda: serving_nodes(deployed), PATIENCE_S) == {"w1"}


def test_a_queue_adds_a_node_a_dead_one_is_replaced_and_an_idle_one_is_ended(deployed):
    tenant = deployed.tenant(credit="100")
    body = {"model": "sim", "input": "Hi", "max_output_tokens": ENDLESS, "background": True}

    def queue_up():
        return [tenant.http.post("/v1/responses", json=body).raise_for_status().json()["id"] for _ in range(6)]

    runs = queue_up()
    until(lambda: len(serving_nodes(deployed)) == 2, PATIENCE_S)
    deployed.node("w1").kill()
    until(lambda: deployed.nodes().get("w1") != "ready", PATIENCE_S)
    runs += queue_up()  # the dead node's gateway may have held all the others
    until(lambda: len(serving_nodes(deployed)) == 2, PATIENCE_S)
    for run in runs:
        tenant.http.post(f"/v1/responses/{run}/cancel")
    until(lambda: len(workers(deployed)) == 1, PATIENCE_S)
    assert tenant.chat("sim").status_code == 200
