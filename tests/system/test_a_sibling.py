"""A client of `slotbook up` can do everything through a sibling, whichever gateway schedules its engine."""

import json
import re
import ssl
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import psutil
import pytest

from cluster.common.paths import Paths
from cluster.control.registry import SCHEMA
from cluster.ledger.log import Log
from cluster.ledger.stores import Folder
from cluster.protocol.records import UsageShipped
from tests.support.joined import Joined, add_host
from tests.support.local_http import free_port
from tests.support.server import HI, Server
from tests.support.waiting import PATIENCE_S, until
from tests.system.nodes.conftest import SIM

MODEL = SIM | {"min_replicas": 2, "slots": 2, "context": 4096, "engine_args": "--step-ms 5 --prefill-ms 0"}
HOSTED = SIM | {"name": "hosted", "context": 4096, "engine_args": "--step-ms 5"}
CONFIG = {"models": [MODEL], "gateway": {"per_node": 2}, "prices": {"gpu_hour": "3.60"}}
CHAT = {"model": "sim", "messages": HI, "max_tokens": 3}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    tls_port = free_port()
    with Server(tmp_path_factory.mktemp("up"), CONFIG, "--simulate", "2", "--tls-port", str(tls_port)) as server:
        server.tls_url = f"https://127.0.0.1:{tls_port}"
        server.start()
        until(lambda: [bool(engine["profile"]) for engine in server.engines("sim")] == [True, True])
        yield server


def through(server, key, *, sibling):
    """Returns a client whose one connection is to that gateway, since the other is paused while it connects."""
    http = server.http(key, limits=httpx.Limits(max_connections=1, keepalive_expiry=None))
    (other := server.actor("ServeReplica" if sibling else "GatewayProcess")).suspend()
    try:
        until(lambda: other.status() == psutil.STATUS_STOPPED)
        http.get("/healthz").raise_for_status()
    finally:
        other.resume()
    return http


def is_sibling(answer):
    return "+" in answer.raise_for_status().headers["x-slotbook-gateway"]


@pytest.fixture
def tenant(server):
    tenant = server.tenant(credit="100")
    tenant.first, tenant.http = (through(server, tenant.key, sibling=sibling) for sibling in (False, True))
    return tenant


@pytest.fixture
def bookings():
    """Cancels the bookings that a test leaves here with their tenants, even if it fails."""
    yield (made := {})
    for tenant, booking in made.items():
        tenant.cancel(booking)


def test_a_seat_on_each_engine_is_served_judged_and_given_back_what_it_lent(server, tenant, bookings):
    seat = {"kind": "seat", "tokens_per_s": 1, "streams": 2}
    for one in (tenant, server.tenant(credit="100")):
        bookings[one] = one.booking_in("active", one.ask_to_book("sim", **seat).raise_for_status().json())
    spot = server.tenant(credit="100")
    with ThreadPoolExecutor() as pool:
        borrowing = [pool.submit(spot.chat, "sim", 600) for _ in range(4)]
        until(lambda: [engine["slots_in_use"] for engine in server.engines("sim")] == [2, 2])
        for one in bookings:
            for sibling in (False, True):
                answer = through(server, one.key, sibling=sibling).post("/v1/chat/completions", json=CHAT)
                assert (answer.headers["x-slotbook-tier"], is_sibling(answer)) == ("seat", sibling)
        usages = [answer.result().raise_for_status().json()["usage"] for answer in borrowing]

    assert [usage["completion_tokens"] for usage in usages] == [600] * 4
    assert spot.usage()["charged_nanos"] == sum(1000 * usage["prompt_tokens"] + 2000 * 600 for usage in usages)
    assert re.search(r"(?m)^slotbook_interruptions_total\{.*lending.*\} [1-9]", server.api.get("/metrics").text)
    for one, booking in bookings.items():
        assert one.http.get(f"/api/v1/bookings/{booking['id']}/statement").json()["delivered"]["requests"] == 2


def test_a_batch_and_its_files_are_the_same_at_both(tenant):
    line = {"method": "POST", "url": "/v1/chat/completions", "body": CHAT}
    lines = "\n".join(json.dumps(line | {"custom_id": str(number)}) for number in range(200))
    earlier = tenant.usage()["requests"]
    file = tenant.http.post("/v1/files", data={"purpose": "batch"}, files={"file": ("in.jsonl", lines)}).json()
    asked = {"input_file_id": file["id"], "endpoint": line["url"], "completion_window": "24h"}
    path = f"/v1/batches/{tenant.first.post('/v1/batches', json=asked).raise_for_status().json()['id']}"
    batch = until(lambda: (found := tenant.http.get(path).json())["status"] == "completed" and found)
    for http in (tenant.first, tenant.http):
        results = http.get(f"/v1/files/{batch['output_file_id']}/content").text.splitlines()
        assert sorted(int(json.loads(result)["custom_id"]) for result in results) == list(range(200))
    assert tenant.usage()["requests"] == earlier + 200


def test_a_response_is_continued_and_cancelled_at_the_other(tenant):
    asked = {"model": "sim", "input": "Hi", "max_output_tokens": 16}
    for one, other in ((tenant.first, tenant.http), (tenant.http, tenant.first)):
        first = one.post("/v1/responses", json=asked).raise_for_status().json()
        second = other.post("/v1/responses", json=asked | {"previous_response_id": first["id"]}).json()
        assert second["usage"]["input_tokens"] > first["usage"]["input_tokens"]
        running = one.post("/v1/responses", json=asked | {"max_output_tokens": 4000, "background": True}).json()
        assert other.post(f"/v1/responses/{running['id']}/cancel").json()["status"] == "cancelled"


def test_a_sign_in_and_its_end_hold_at_once_at_the_other(tenant):
    for http in (tenant.first, tenant.http):
        del http.headers["authorization"]
        http.headers["x-slotbook-console"] = "1"
    tenant.first.cookies = tenant.http.post("/api/v1/sign-in", json={"key": tenant.key}).raise_for_status().cookies
    assert tenant.first.get("/api/v1/sign-in").json()["caller"]["tenant"] == tenant.name
    tenant.first.delete("/api/v1/sign-in").raise_for_status()
    assert tenant.http.get("/api/v1/usage").status_code == 401


def test_both_serve_tls_and_give_the_same_totals_and_records(server):
    trusting = ssl.create_default_context(cadata=server.api.get("/api/v1/tls").json()["certificate"])
    tenant = server.tenant(credit="100")

    def connect():
        """The system spreads connections to this port, whether or not a gateway is paused."""
        http = httpx.Client(
            base_url=server.tls_url, headers=tenant.http.headers, verify=trusting, trust_env=False, timeout=PATIENCE_S
        )
        by_gateway[is_sibling(http.post("/v1/chat/completions", json=CHAT))] = http
        return len(by_gateway) == 2

    by_gateway = {}
    until(connect)
    clients = list(by_gateway.values())

    def total():
        metrics = server.api.get("/metrics").text
        return sum(map(float, re.findall(r"(?m)^slotbook_requests_total\{.*\} (\S+)", metrics)))

    tenant.usage()  # By its answer, the last request has been counted.
    earlier = total()
    ids = [http.post("/v1/chat/completions", json=CHAT).headers["x-request-id"] for http in clients * 3]
    until(lambda: total() >= earlier + 6)
    assert {total() for _ in range(6)} == {earlier + 6}
    for http in clients:
        listed = [record["id"] for record in http.get("/api/v1/requests").json()["data"]]
        assert (listed[:6], len(listed)) == (ids[::-1], tenant.usage()["requests"])


def test_after_a_reload_and_a_drain_a_host_serves_through_both_wherever_its_tunnel_ends(server, tenant, tmp_path):
    (server.folder / "slotbook.yaml").write_text(json.dumps(CONFIG | {"models": [MODEL, HOSTED]}))
    server.api.post("/api/v1/config/reload").raise_for_status()
    node = server.devices()[0]["node"]
    server.api.post(f"/api/v1/nodes/{node}/drain").raise_for_status()
    token, ends = add_host(server), set()

    def ask_host(http):
        return (answer := http.post("/v1/chat/completions", json=CHAT | {"model": "hosted"})).is_success and answer

    with Joined(tmp_path) as host:
        while len(ends) < 2:
            through(server, tenant.key, sibling=node in ends)  # The gateway that accepted last is woken first.
            host.join(server.url, "--simulate", "1", token=token).until_said("Joined")
            for http in (tenant.first, tenant.http):
                answer = until(partial(ask_host, http))
                assert "home" in answer.headers["x-slotbook-replica"]
            ends.add(server.api.get("/api/v1/hosts").json()["data"][0]["gateway"])
            host.stop()
    assert ends == {node, f"{node}+1"}
    server.api.delete(f"/api/v1/nodes/{node}/drain").raise_for_status()
    until(lambda: len(server.engines("sim")) == 2)


def test_ctrl_c_lets_answers_finish_at_both_and_loses_no_usage(server, tenant):
    with ThreadPoolExecutor() as pool:
        body = CHAT | {"max_tokens": 500}
        running = [pool.submit(http.post, "/v1/chat/completions", json=body) for http in (tenant.first, tenant.http)]
        until(lambda: sum(engine["slots_in_use"] for engine in server.engines("sim")) == 2)
        assert server.stop() == 0
        assert [answer.result().json()["usage"]["completion_tokens"] for answer in running] == [500, 500]
    assert (server.processes(), "Traceback" in server.output) == (set(), False)
    log = Log(Folder(Paths.find(server.state).ledger), SCHEMA).replay()
    events = (event for record in log for change in record.changes for event in change.events)
    runs = (run for event in events if isinstance(event, UsageShipped) for run in event.runs)
    assert [run.output_tokens for run in runs if run.tenant == tenant.name] == [500, 500]
