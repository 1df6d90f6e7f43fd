"""The operator manages tenants and keys, sees the cluster, and finds only the documented ports open."""

from contextlib import suppress

import httpx
import psutil
import pytest

from cluster.common.paths import Paths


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
    assert "<title>Ray Dashboard" in httpx.get(dashboard, trust_env=False).text
    assert httpx.get(f"{dashboard}/api/v0/actors", trust_env=False).status_code == 401
    actors = httpx.get(f"{dashboard}/api/v0/actors", headers=token, timeout=60, trust_env=False).json()
    names = {(actor["class_name"], actor["name"]) for actor in actors["data"]["result"]["result"]}
    node = server.devices()[0]["node"]
    owner = ("RuntimeOwner", f"owner:{node}:cpu-{node}")
    assert {("Ledger", "ledger"), ("ModelCache", f"model-cache:{node}"), owner} <= names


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
