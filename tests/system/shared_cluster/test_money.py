"""Budgets and keys' limits bind, and the reports show what was charged."""

import csv
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.server import Server, Tenant
from tests.support.waiting import until


def with_key(server, tenant, **limits):
    made = server.api.post(f"/api/v1/tenants/{tenant.name}/keys", json=limits).raise_for_status().json()
    return made["id"], Tenant(server, tenant.name, made["key"])


@pytest.mark.parametrize("whose", ["tenant", "key"])
def test_racing_requests_never_pass_a_budget(server, whose):
    budget = {"monthly_budget": "0.0002"}
    tenant = server.tenant(**budget if whose == "tenant" else {})
    _, client = with_key(server, tenant, **budget if whose == "key" else {})
    body = {"model": "sim", "prompt": "Hi", "max_tokens": 4}
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda _: client.http.post("/v1/completions", json=body), range(40)))
    assert {answer.json()["error"]["code"] for answer in answers if answer.is_error} == {"insufficient_quota"}
    usage = [answer.json()["usage"] for answer in answers if answer.is_success]
    cost = sum(1000 * used["prompt_tokens"] + 2000 * used["completion_tokens"] for used in usage)
    assert 0 < cost == tenant.usage()["charged_nanos"] <= 200_000


def test_a_lowered_budget_binds_at_once(server):
    tenant = server.tenant(monthly_budget="100")
    tenant.chat("sim").raise_for_status()
    assert server.cli("tenant", "budget", tenant.name, "0", "--json")["month_nanos"] == 10_000
    assert f"the budget of {tenant.name} for" in tenant.chat("sim").text
    server.cli("tenant", "budget", tenant.name, "none")
    assert tenant.chat("sim").is_success


@pytest.mark.without_ray
def test_a_key_is_limited_to_its_models_until_it_expires(server, tenant):
    key, client = with_key(server, tenant, models=["sim"])
    assert [model.id for model in client.openai.models.list()] == ["sim"]
    assert [client.chat(model).status_code for model in ("sim", "cold")] == [200, 403]
    assert server.cli("key", "limit", key, "--expires", "in 30 days", "--model", "none", "--json")["models"] is None

    def expire_soon():
        soon = datetime.now(UTC) + timedelta(seconds=0.5)
        return server.api.patch(f"/api/v1/keys/{key}", json={"expires_at": soon.isoformat()}).is_success

    until(expire_soon)
    until(lambda: client.http.get("/v1/models").json().get("error", {}).get("code") == "expired_api_key")


def test_usage_and_earnings_export_as_csv(server, tenant):
    key, client = with_key(server, tenant, name="=HYPERLINK(1)")
    replica = client.chat("sim", 50).headers["x-slotbook-replica"]
    (row,) = csv.DictReader(server.cli("usage", "--by", "key,day", "--csv", key=tenant.key).splitlines())
    assert (row["key"], row["key_name"], row["charged"]) == (key, "'=HYPERLINK(1)", "0.000104000")
    assert len(tenant.http.get("/api/v1/usage?group_by=key,model").json()["groups"][0]["group"]) == 2
    devices = {row["device"]: row for row in csv.DictReader(server.cli("earnings", "--csv").splitlines())}
    assert min(float(devices[replica.removeprefix("sim@")][name]) for name in ("spot_nanos", "busy_s")) > 0


@pytest.mark.without_ray
def test_a_read_only_server_follows_the_log_and_changes_nothing(server, tenant, tmp_path):
    with Server(tmp_path, None, "--read-only", state=server.state, env={"SLOTBOOK_ADMIN_KEY": "only-here"}) as follower:
        client = Tenant(follower.start(), tenant.name, tenant.key)
        tenant.chat("sim").raise_for_status()
        usage = tenant.usage()
        until(lambda: client.usage() == usage)
        refused = [
            client.chat("sim"),
            client.ask_to_book("sim"),
            follower.api.post("/api/v1/tenants", json={"name": "x"}),
        ]
        assert {answer.json()["error"]["code"] for answer in refused} == {"read_only"}
        assert tenant.name in follower.cli("accounts")
        assert (len(follower.processes()), follower.stop(), "Traceback" in follower.output) == (1, 0, False)
    assert server.http("only-here").get("/api/v1/tenants").status_code == 401
