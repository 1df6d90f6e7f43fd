"""The operator manages tenants and keys, sees the cluster, and finds only the documented ports open."""

import os
import subprocess
import sys
from contextlib import suppress

import httpx
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from cluster.common.paths import Paths
from cluster.deploy.ray_internals import ray_environment
from loadtest.ray_cluster import BIN
from tests.console.browser import launch
from tests.support.waiting import PATIENCE_S


def test_a_revoked_key_stops_at_once(tenant):
    (key,) = tenant.http.get("/api/v1/keys").json()["data"]
    assert "key" not in key
    tenant.http.delete(f"/api/v1/keys/{key['id']}").raise_for_status()
    assert tenant.chat("sim").status_code == 401


def test_a_replayed_key_creation_gives_the_id_without_the_secret(server, tenant):
    def create(**body):
        return server.api.post(f"/api/v1/tenants/{tenant.name}/keys", json=body, headers={"idempotency-key": "once"})

    first, again = create().json(), create().json()
    assert (again["id"], "key" in first, "key" in again, create(name="other").status_code) == (
        first["id"],
        True,
        False,
        409,
    )


@pytest.mark.parametrize(
    "body", [{"name": ""}, {"name": "a/b"}, {"name": "x" * 65}, {"name": "ok", "credit": "-1"}, {"nmae": "ok"}]
)
def test_a_tenant_that_cannot_be_made(server, body):
    assert server.api.post("/api/v1/tenants", json=body).status_code == 400


def test_the_cli_for_people_and_for_scripts(server):
    assert server.cli("tenant", "create", "cli.team", "--credit", "10", "--json")["balance_nanos"] == 10**10
    assert "12.50" in server.cli("tenant", "credit", "cli.team", "2.5")
    assert "exists already" in server.cli("tenant", "create", "cli.team", check=False)
    key = server.cli("key", "create", "cli.team", "--name", "[red]laptop", "--json")
    assert "[red]laptop" in server.cli("key", "list", "cli.team")
    assert "say which" in server.cli("book", "sim", "--duration", "1h", check=False)
    booking = server.cli("book", "sim", "--duration", "1 hour", "--json", key=key["key"])
    assert booking["state"] == "active"
    assert booking["id"] in server.cli("bookings", "--tenant", "cli.team")
    assert "cancelled" in server.cli("cancel", booking["id"], key=key["key"])
    assert "Balance: 12.4" in server.cli("usage", key=key["key"])
    server.cli("key", "revoke", key["id"])
    assert "revoked" in server.cli("usage", key=key["key"], check=False)


def test_status_labels_what_is_simulated_and_says_what_does_not_fit(server):
    assert [(d["kind"], d["simulated"], d["bookable"]) for d in server.devices()] == [
        ("simulated", True, True),
        ("simulated", True, True),
        ("cpu", False, False),
    ]
    status = server.cli("status")
    assert status.count("Simulated GPU") == 2
    assert "Model huge does not fit: it needs 30.0 GiB" in status


def test_the_dashboard_shows_the_actors_by_name_to_those_with_its_token(server):
    dashboard = server.output.split("Ray dashboard")[1].split()[0]
    token = {"authorization": f"Bearer {Paths.find(server.state).ray_token.read_text()}"}
    assert "<title>Ray Dashboard" in httpx.get(dashboard, timeout=60, trust_env=False).text
    assert httpx.get(f"{dashboard}/api/v0/actors", trust_env=False).status_code == 401
    actors = httpx.get(f"{dashboard}/api/v0/actors", headers=token, timeout=60, trust_env=False).json()
    names = {(actor["class_name"], actor["name"]) for actor in actors["data"]["result"]["result"]}
    node = server.devices()[0]["node"]
    owner = ("RuntimeOwner", f"owner:{node}:cpu-{node}")
    assert {("Ledger", "ledger"), ("ModelCache", f"model-cache:{node}"), owner} <= names


def test_a_job_can_be_submitted_and_the_dashboards_pages_show_the_cluster(server):
    dashboard, token = server.output.split("Ray dashboard")[1].split()[0], Paths.find(server.state).ray_token
    environment = os.environ | ray_environment(Paths.find(server.state)) | {"RAY_API_SERVER_ADDRESS": dashboard}
    job = "import ray, time; ray.get(ray.remote(num_cpus=0)(lambda: print('in a', 'task')).remote()); time.sleep(3)"
    command = [BIN / "ray", "job", "submit", "--submission-id=mine", "--", sys.executable, "-c", job]
    assert "in a task" in subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout

    shown = {"jobs": "mine", "actors": "RuntimeOwner", "serve": "Gateway", "cluster": "ALIVE", "logs": "127.0.0.1"}
    with sync_playwright() as playwright:
        page = launch(playwright).new_page(extra_http_headers={"authorization": f"Bearer {token.read_text()}"})
        for name, text in shown.items():
            page.goto(f"{dashboard}/#/{name}")
            expect(page.locator("body")).to_contain_text(text, timeout=1000 * PATIENCE_S)


def test_only_one_listener_of_rays_leaves_loopback_and_no_connection_does(server):
    def is_loopback(address):
        return address.ip.removeprefix("::ffff:") in ("127.0.0.1", "::1")

    sockets = []
    for process in server.processes():
        with suppress(psutil.NoSuchProcess):
            sockets += [(process.name(), c) for c in process.net_connections() if c.laddr]
    exposed = [
        name.split(":")[2]
        for name, c in sockets
        if not is_loopback(c.laddr) and c.status in (psutil.CONN_LISTEN, psutil.CONN_NONE)
    ]
    assert sorted(exposed) == ["ServeReplica"]
    assert [c for _, c in sockets if c.raddr and not is_loopback(c.raddr)] == []
