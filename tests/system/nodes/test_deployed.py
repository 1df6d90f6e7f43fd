"""A deployment serves from every node, and outlives the loss of its driver, its actors and a worker."""

import json
import ssl

import httpx
import psutil

from tests.support.local_http import free_port
from tests.support.waiting import until
from tests.system.nodes.conftest import CONFIG, SIM

ENDLESS = 90_000
KILL_FOR_GOOD = """
import ray, sys
from ray import serve
ray.init("auto", namespace="slotbook")
(node,) = (node["NodeID"] for node in ray.nodes() if node["Labels"]["slotbook/node"] == sys.argv[1])
for name in (f"model-cache:{node}", f"owner:{node}:gpu-0"):
    ray.kill(ray.get_actor(name))
serve.delete("slotbook", _blocking=False)
"""
STORED_BYTES = """
import ray
from ray._private.state import available_resources_per_node
ray.init("auto")
free, key = available_resources_per_node(), "object_store_memory"
workers = [node for node in ray.nodes() if node["Labels"]["slotbook/node"] != "head"]
print([int(node["Resources"][key] - free[node["NodeID"]][key]) for node in workers])
"""


def stream_through(tenant, is_entry):
    """HAProxy picks the gateway, so this asks until it picks the one that is wanted."""

    def attempt():
        stream = tenant.stream("sim", ENDLESS)
        return stream if is_entry(stream.response.headers["x-slotbook-gateway"]) else stream.close()

    return until(attempt)


def booked_node(deployed, booking):
    (device,) = deployed.api.get(f"/api/v1/bookings/{booking['id']}").json()["devices"]
    return device.split("-")[1]


def test_it_takes_only_the_gpus_allowed_and_a_request_reaches_its_replica_from_any_node(deployed, tenant, booking):
    assert [device["node"] for device in deployed.devices() if device["bookable"]] == ["one", "two"]
    assert "Start Ray with" not in deployed.ray.output(deployed.job)
    booked = booked_node(deployed, booking)
    for node in deployed.ray.nodes:
        with stream_through(tenant, node.name.__eq__) as stream:
            assert stream.response.headers["x-slotbook-tier"] == "gpu"
            assert booked in stream.response.headers["x-slotbook-replica"]
            assert next(stream).model == "sim"
    until(lambda: deployed.engines("sim")[0]["slots_in_use"] == 0)


def test_no_object_is_stored_on_a_worker_where_it_would_keep_the_autoscaler_from_ending_it(deployed):
    assert json.loads(deployed.ray.run("python", "-c", STORED_BYTES).splitlines()[-1]) == [0, 0]


def test_a_new_driver_takes_over_and_cuts_no_stream_and_a_bad_one_changes_nothing(deployed, tenant, booking):
    first = deployed.job
    with stream_through(tenant, "head".__eq__) as stream:
        assert "cannot be removed under booking" in deployed.deploy(CONFIG | {"models": []})
        assert not deployed.said("A newer driver", first)
        assert "Slotbook is ready" in deployed.deploy(CONFIG | {"models": [SIM, SIM | {"name": "new"}]})
        until(lambda: deployed.said("A newer driver has taken over", first))
        assert tenant.chat("new").status_code == 200
        assert deployed.engines("sim")[0]["slots_in_use"] == 1
        assert next(stream).model == "sim"


def test_the_last_drivers_file_is_reloaded_on_every_node(deployed, tenant, booking):
    def price_at(node):
        return tenant.http.get(f"{node.url}/v1/models/sim").json()["prices"]["input_mtok"]

    for price in ("7", "1"):
        models = [SIM | {"prices": SIM["prices"] | {"input_mtok": price}}, SIM | {"name": "new"}]
        deployed.ray.config_file(deployed.job, CONFIG | {"models": models})
        done = deployed.api.post("/api/v1/config/reload").raise_for_status().json()
        assert ([change["key"] for change in done["changes"]], done["needs_restart"]) == (
            ["models.sim.prices.input_mtok"],
            [],
        )
        until(lambda: {price_at(node) for node in deployed.ray.nodes} == {price})  # noqa: B023
    assert tenant.chat("sim").headers["x-slotbook-tier"] == "gpu"


def test_a_reload_turns_tls_on_and_off_on_every_node(deployed, tenant, booking):
    """The nodes share this machine, and so the port."""

    def reload(**more):
        deployed.ray.config_file(deployed.job, CONFIG | {"models": [SIM, SIM | {"name": "new"}], **more})
        deployed.api.post("/api/v1/config/reload").raise_for_status()

    def listeners():
        return sum(one.status == "LISTEN" and one.laddr.port == port for one in psutil.net_connections())

    reload(tls={"host": "127.0.0.1", "port": (port := free_port())})
    until(lambda: listeners() == len(deployed.ray.nodes))
    trusting = ssl.create_default_context(cadata=deployed.api.get("/api/v1/tls").json()["certificate"])
    for _ in range(12):
        options = {"headers": tenant.http.headers, "verify": trusting, "trust_env": False}
        assert httpx.get(f"https://127.0.0.1:{port}/v1/models", **options).is_success
    reload()
    until(lambda: not listeners())


def test_the_driver_replaces_what_ray_will_not_restart(deployed, tenant, booking):
    booked = booked_node(deployed, booking)
    titles = ("ray::ModelCache", "ray::RuntimeOwner", "ray::ServeReplica")

    def actors():
        return {process for title in titles for process in deployed.node(booked).processes(title)}

    before = actors()
    deployed.ray.run("python", "-c", KILL_FOR_GOOD, booked)
    until(lambda: len(now := actors()) == len(before) and len(now - before) == len(titles))
    until(lambda: deployed.gateway_states() == ["RUNNING"] * 3 and deployed.faults() == "")
    until(lambda: tenant.chat("sim").headers.get("x-slotbook-tier") == "gpu")
    until(lambda: not tenant.booking_in("active", booking)["at_risk"])
    assert booked_node(deployed, booking) == booked


def test_when_a_worker_dies_its_booking_and_its_stream_move_and_the_gap_is_credited(deployed, tenant, booking):
    def statement():
        return tenant.http.get(f"/api/v1/bookings/{booking['id']}/statement").json()

    def downtime():
        return [line["nanos"] for line in statement()["lines"] if line["item"] == "downtime"]

    booked, earlier = booked_node(deployed, booking), downtime()
    with stream_through(tenant, "head".__eq__) as stream:
        # Its raylet alone, so that it is the node's reaper that must end the engine.
        deployed.node(booked).processes("raylet/raylet ").pop().kill()
        until(lambda: not deployed.node(booked).processes("cluster.engines.simulator"))
        deployed.node(booked).kill()
        until(lambda: deployed.gateway_states().count("RUNNING") == 2)

        until(lambda: booked_node(deployed, booking) != booked and not tenant.booking_in("active", booking)["at_risk"])
        until(lambda: [e["slots_in_use"] for e in deployed.engines("sim") if booked not in e["id"]] == [1])
        assert next(stream).model == "sim"
    until(lambda: statement()["delivered"]["interrupted_requests"] == 1)
    assert tenant.chat("sim").headers["x-slotbook-tier"] == "gpu"
    assert [nanos < 0 for nanos in downtime()[len(earlier) :]] == [True]
    assert deployed.nodes()[booked] == "lost"
    assert deployed.engines("new") == []
    until(lambda: deployed.gateway_states() == ["RUNNING"] * 2)  # a third, waiting for a node, is demand for one


def test_serving_outlives_the_driver_and_the_ledger(deployed, tenant, booking):
    deployed.ray.run("ray", "job", "stop", deployed.job)
    requests = tenant.usage()["requests"]
    deployed.ray.head.processes("ray::Ledger").pop().kill()
    assert [tenant.chat("sim").status_code for _ in range(5)] == [200] * 5
    until(lambda: "No driver is running" in deployed.faults())
    assert "No driver is running" in deployed.cli("status")
    assert [model.id for model in tenant.openai.models.list()] == ["sim", "new"]
    assert tenant.usage()["requests"] == requests + 5
    assert deployed.tenant().http.get("/v1/models").status_code == 200


def test_undeploy_removes_everything_and_leaves_the_log_whole(deployed):
    job = deployed.ray.submit("undeploy", CONFIG)
    until(lambda: deployed.said("Slotbook is removed", job))
    ours = ("ray::Ledger", "ray::RuntimeOwner", "ray::ModelCache", "ray::Serve", "haproxy", "cluster.")
    until(lambda: not any(node.processes(title) for node in deployed.ray.nodes for title in ours))
    groups = json.loads(deployed.ray.run("ray", "list", "placement-groups", "--format=json"))
    assert {group["state"] for group in groups} == {"REMOVED"}
    assert "is whole" in deployed.cli("ledger", "verify", "--state-dir", deployed.ray.state)
