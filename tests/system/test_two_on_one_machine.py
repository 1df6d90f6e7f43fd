"""Two installations share a machine, and end in each way that `slotbook up` can, without harming each other.

Starting Ray is slow, so these tests follow three starts, in order. `first` and `second` start together. `second` is
killed, starts again as `restarted`, and is stopped by signals. Then `first` loses its raylet. Nowhere else do two
Ray clusters run at once.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import httpx
import openai
import psutil
import pytest

from cluster.common.paths import Paths
from cluster.common.ports import PortClaims
from tests.support.batch_files import jsonl, request_line, upload
from tests.support.idle_connections import assert_it_answers_beside_idle_connections_and_closes_them, slow_requests
from tests.support.seaweed import BUCKET, CREDENTIALS, seaweed
from tests.support.server import Server, Tenant
from tests.support.waiting import until

PLANTED_BUG = Path(__file__).with_name("planted_bug")


def serving(model):
    return {"models": [{"name": model, "engine": "simulated", "slots": 2, "context": 100_000}]}


def under_ulimit(flags, server):
    return "bash", "-c", f'ulimit {flags} && exec "$@"', "-", server.command, "up", *server.flags


def ports_of(server):
    ports = set()
    for process in server.processes():
        with suppress(psutil.NoSuchProcess):
            ports |= {c.laddr.port for c in process.net_connections() if c.status == psutil.CONN_LISTEN}
    return ports


def is_dashboard(process):
    """The dashboard and its two monitors start only when its port is first used."""
    with suppress(psutil.NoSuchProcess):
        return any(word.endswith(("/dashboard.py", "monitor.py")) for word in process.cmdline()[:3])


def assert_they_are_apart(servers):
    for model, server in servers.items():
        tenant = server.tenant()
        assert {tenant.chat(model).raise_for_status().json()["model"] for _ in range(10)} == {model}
        httpx.get(server.api.get("/api/v1/cluster").json()["ray_dashboard"], timeout=120, trust_env=False)
        assert len(list(filter(is_dashboard, server.processes()))) == 3
        # Ray carries on without some of its listeners, and only logs that it could not start them.
        logs = (Paths.find(server.state).run / "ray/session_latest/logs").rglob("*.*")
        assert [log.name for log in logs if log.is_file() and b"already in use" in log.read_bytes()] == []
    assert set.intersection(*map(ports_of, servers.values())) == set()


@pytest.fixture(scope="module", autouse=True)
def only_odd_metrics_ports():
    """Linux gives even ports to outgoing connections, so another test could take one before Ray listens on it."""
    with PortClaims() as claims:
        for port in range(44_218, 44_240, 2):
            claims.claim("127.0.0.1", port)
        yield


@pytest.fixture(scope="module")
def in_bucket(tmp_path_factory):
    """This is the configuration of the second installation, whose ledger is in a bucket."""
    with seaweed(tmp_path_factory.mktemp("weed")) as endpoint:
        ledger = {"url": f"s3://{BUCKET}/slotbook", "endpoint": endpoint}
        yield serving("sim") | {"ledger": ledger, "gateway": {"drain_timeout": "10m"}}


@pytest.fixture(scope="module")
def both(tmp_path_factory, in_bucket):
    folder = tmp_path_factory.mktemp("first")
    with_bug = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(PLANTED_BUG), os.environ.get("PYTHONPATH")])),
        "PLANT_BUG_IN": str(folder),
    }
    with (
        Server(folder, serving("first"), env=with_bug) as first,
        Server(tmp_path_factory.mktemp("second"), in_bucket, "--simulate", "1", env=CREDENTIALS) as second,
    ):
        first.launch()
        second.launch(*under_ulimit("-n 1024", second))
        yield first.wait_until_ready(), second.wait_until_ready()


@pytest.fixture(scope="module")
def first(both):
    return both[0]


@pytest.fixture(scope="module")
def second(both):
    return both[1]


@pytest.fixture(scope="module")
def killed(second):
    """Kills `second` under a booking that has served one request, and returns the tenant and the booking."""
    tenant = second.tenant()
    booking = tenant.book("sim")
    tenant.chat("sim").raise_for_status()
    second.process.kill()
    until(lambda: not second.processes())
    return tenant, booking


@pytest.fixture(scope="module")
def restarted(tmp_path_factory, in_bucket, second, killed):
    """It has another address, and the low limit on open files that most shells set."""
    shutil.rmtree(second.state / "projection")
    where = {"host": "127.0.0.2", "state": second.state}
    with Server(tmp_path_factory.mktemp("again"), in_bucket, "--simulate", "1", env=CREDENTIALS, **where) as server:
        yield server.start(*under_ulimit("-Sn 1024", server))


def test_started_together_each_serves_its_own(first, second):
    assert not any(map(is_dashboard, first.processes()))
    assert_they_are_apart({"first": first, "sim": second})


def test_after_sigkill_nothing_is_left_and_the_other_serves_on(first, second, killed):
    assert second.processes() == set()
    first.tenant().chat("first").raise_for_status()


def test_a_gateway_whose_loop_has_stopped_is_replaced_and_its_usage_is_billed(first):
    tenant, gateway = first.tenant(), first.actor("ServeReplica")
    tenant.chat("first").raise_for_status()
    (first.folder / str(gateway.pid)).touch()
    until(lambda: not gateway.is_running() and tenant.http.get("/readyz").is_success)
    tenant.chat("first").raise_for_status()
    assert tenant.usage()["requests"] == 2
    assert "has stopped reporting to the ledger" in (first.state / "logs/gateway.jsonl").read_text()


def test_nothing_acknowledged_before_sigkill_is_lost(killed, restarted):
    before, booking = killed
    tenant = Tenant(restarted, before.name, before.key)
    assert tenant.booking_in("active", booking)["end"] == booking["end"]
    assert (tenant.usage()["requests"], tenant.chat("sim").headers["x-slotbook-tier"]) == (1, "gpu")
    statement = tenant.http.get(f"/api/v1/bookings/{booking['id']}/statement").json()
    assert [line["text"] for line in statement["lines"][:2]] == ["Booked", "Down: Slotbook was stopped"]


@pytest.fixture(scope="module")
def unbooked(killed, restarted):
    """This is `restarted`, once its one GPU serves every tenant again."""
    restarted.api.delete(f"/api/v1/bookings/{killed[1]['id']}").raise_for_status()
    tenant = restarted.tenant()
    until(lambda: tenant.chat("sim").is_success)
    return restarted


def test_started_in_turn_each_serves_its_own(first, unbooked):
    assert_they_are_apart({"first": first, "sim": unbooked})


def test_under_a_shells_limit_on_files_it_closes_idle_connections_and_no_slow_request(unbooked):
    with slow_requests(unbooked.tenant()):
        assert_it_answers_beside_idle_connections_and_closes_them(unbooked.url)


def test_a_file_passes_into_the_bucket_and_back(unbooked):
    client, content = unbooked.tenant().openai, jsonl(request_line(str(n), "x" * 50_000) for n in range(100))
    assert client.files.content(upload(client, content).id).content == content


def test_one_signal_lets_running_requests_finish_and_a_second_cuts_them_short(first, unbooked):
    server, tenant = unbooked, unbooked.tenant()
    short, endless = tenant.stream("sim", 300), tenant.stream("sim", 90_000)
    server.process.terminate()
    until(lambda: tenant.http.get("/readyz").status_code == 503)
    assert tenant.chat("sim").json()["error"]["code"] == "draining"
    assert list(short)[-1].choices[0].finish_reason == "length"

    server.press_ctrl_c()
    with pytest.raises(openai.APIError, match="Slotbook is stopping"):
        list(endless)
    assert server.process.wait() == 0
    assert (server.processes(), "Traceback" in server.output) == (set(), False)
    assert not Paths.find(server.state).run.exists()
    first.tenant().chat("first").raise_for_status()


def test_when_its_raylet_dies_it_says_so_and_leaves_nothing(first):
    first.processes("raylet/raylet ").pop().kill()
    assert (first.process.wait(), first.processes()) == (1, set())
    assert "Error: Ray's raylet died" in first.output
