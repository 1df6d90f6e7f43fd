"""The operator adds and removes models, and engines that misbehave are restarted or quarantined."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from cluster.common.paths import Paths
from tests.support.local_http import free_port
from tests.support.waiting import until


@pytest.fixture
def add(server):
    def add(**keys):
        config = {"name": "new", "engine": "simulated", "context": 100_000} | keys
        server.api.post("/api/v1/models", json=config).raise_for_status()
        return config["min_replicas"] if "min_replicas" in config else until(lambda: server.engines("new"))[0]

    yield add
    server.api.delete("/api/v1/models/new")
    until(lambda: all(e["model"] != "new" for device in server.devices() for e in device["engines"]))


def test_a_model_is_added_unloaded_loaded_and_removed_without_a_restart(server, tenant):
    name = "team/added:1"
    assert "Did you mean slots?" in server.cli("model", "add", name, "--set", "slot=2", check=False)
    too_big = ("--set", "engine=simulated", "--set", "engine_args={memory-gib: 40}")
    assert "needs 40.0 GiB" in server.cli("model", "add", name, *too_big, check=False)
    assert server.cli("model", "add", name, "--set", "engine=simulated", "--json")["state"] == "ready"
    assert server.cli("model", "unload", name, "--json")["engines"] == []
    assert tenant.chat(name).headers["x-slotbook-queue-reason"] == "loading"
    assert server.cli("model", "load", name, "--json")["min_replicas"] == 1
    until(lambda: server.engines(name)[0]["profile"])
    assert "TOKENS/S EACH" in server.cli("model")
    server.cli("model", "remove", name)
    assert (tenant.chat(name).status_code, name in [model.id for model in tenant.openai.models.list()]) == (404, False)
    until(lambda: all(e["model"] != name for device in server.devices() for e in device["engines"]))


@pytest.mark.without_ray
def test_concurrent_cold_requests_share_one_start_and_the_engine_stops_when_idle(server, tenant):
    def starts():
        return sum(int(path.read_text()) for path in (server.state / "devices").glob("*.generation"))

    before = starts()
    with ThreadPoolExecutor(6) as pool:
        assert {answer.status_code for answer in pool.map(lambda _: tenant.chat("cold"), range(6))} == {200}
    assert starts() == before + 1
    until(lambda: not server.engines("cold", None))


@pytest.mark.without_ray
def test_replicas_grow_with_the_queue_and_shrink_when_idle(server, tenant, add):
    add(slots=1, max_replicas=2, idle_timeout="1s")
    with tenant.stream("new", 90_000) as first:
        second = tenant.chat("new")
        assert second.headers["x-slotbook-replica"] != first.response.headers["x-slotbook-replica"]
        until(lambda: [e["id"] for e in server.engines("new", None)] == [first.response.headers["x-slotbook-replica"]])


@pytest.mark.without_ray
def test_an_idle_model_gives_way_and_a_busy_one_does_not(server, tenant, add):
    add(min_replicas=0, engine_args={"memory-gib": 23})
    server.api.post(
        "/api/v1/models",
        json={"name": "other", "engine": "simulated", "min_replicas": 0, "engine_args": {"memory-gib": 23}},
    )
    with ThreadPoolExecutor() as pool:
        with tenant.stream("new", 90_000) as busy:
            waiting = pool.submit(tenant.chat, "other")
            assert len([chunk for chunk, _ in zip(busy, range(200), strict=False)]) == 200
            assert not waiting.done()
        assert (waiting.result().status_code, server.engines("new")) == (200, [])
    server.api.delete("/api/v1/models/other")
    until(lambda: all(e["model"] != "other" for device in server.devices() for e in device["engines"]))


@pytest.mark.without_ray
def test_an_engine_that_keeps_crashing_fails_with_its_last_lines(server, tenant, add):
    engine = add()
    for _ in range(5):
        psutil.Process(killed := engine["pid"]).kill()
        assert tenant.chat("new").status_code == 200
        (engine,) = until(lambda killed=killed: [e for e in server.engines("new") if e["pid"] != killed])
    for other in (device for device in server.devices() if device["id"] not in engine["devices"]):
        assert "new" not in [e["model"] for e in other["engines"]]
    psutil.Process(engine["pid"]).kill()
    assert until(lambda: server.engines("new", "failed"))[0]["last_lines"] == ["Serving new"]
    assert "Its last lines were:\n    Serving new" in server.cli("status")


def test_an_engine_that_is_healthy_but_generates_nothing_counts_as_crashed(server, tenant, add):
    engine = add(stall_timeout="2s")
    with tenant.stream("new", 600) as stream:
        psutil.Process(engine["pid"]).send_signal(signal.SIGUSR1)
        assert list(stream)[-1].choices[0].finish_reason == "length"
    until(lambda: [e for e in server.engines("new") if e["generation"] > engine["generation"]])


def test_a_stream_outlives_its_owner_who_then_adopts_the_engine(server, tenant):
    (engine,) = server.engines("sim")
    with tenant.stream("sim", 90_000) as stream:
        owners = server.processes("ray::RuntimeOwner")
        for owner in owners:
            owner.kill()
        until(lambda: len(server.processes("ray::RuntimeOwner") - owners) == 3)
        assert tenant.chat("cold").status_code == 200  # so the owners work again
        assert len([chunk for chunk, _ in zip(stream, range(50), strict=False)]) == 50
    until(lambda: {device["state"] for device in server.devices()} == {"ready"})
    assert [(e["pid"], e["generation"]) for e in server.engines("sim")] == [(engine["pid"], engine["generation"])]


def test_a_leak_quarantines_the_device_until_the_operator_clears_it(server, tenant, add):
    (device,) = add(engine_args=["--leak"])["devices"]
    server.api.delete("/api/v1/models/new")
    until(lambda: "restart_required" in [d["state"] for d in server.devices()])
    assert "2.0 GiB of its memory stayed taken" in server.cli("status")
    assert device not in tenant.ask_to_book("sim").json()["devices"]
    assert tenant.ask_to_book("sim").status_code == 409
    assert "still taken" in server.cli("device", "clear", device, check=False)

    next(Paths.find(server.state).run.glob("memory/*/*.leaked")).unlink()
    server.cli("device", "clear", device)
    until(lambda: {d["state"] for d in server.devices()} == {"ready"})


@pytest.mark.without_ray
def test_an_exclusive_provider_is_profiled_and_no_other_is_sent_anything(server, add, provider):
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "cluster.engines.simulator",
        f"--port={port}",
        "--sequence-ms=10",
        "--max-num-seqs=3",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as simulator:
        try:
            simulator.stdout.readline()
            attached = {"url": f"http://127.0.0.1:{port}", "served_name": "simulated", "slots": 3, "exclusive": True}
            add(engine="auto", min_replicas=0, context=4096, providers=[attached])
            profile = until(lambda: server.model("new")["providers"][0]["profile"])
        finally:
            simulator.kill()
    assert list(profile["decode_tokens_per_s"]) == ["1", "2", "3"]
    assert json.dumps(profile["prefill_tokens_per_s"]) in "".join(
        p.read_text() for p in server.state.glob("ledger/*.record")
    )
    assert provider.received == []
