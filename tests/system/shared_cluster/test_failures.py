"""Answers and usage outlive the death of an engine, the ledger or the gateway."""

import json

import openai
import psutil
import pytest

from cluster.common.paths import Paths
from tests.support.waiting import until


@pytest.mark.without_ray
def test_a_stream_outlives_its_engine_unless_it_cannot_be_continued(server, tenant):
    with tenant.stream("sim", 600) as stream, tenant.stream("sim", 90_000, seed=1) as seeded:
        before = next(e for e in server.engines("sim") if e["id"] == stream.response.headers["x-slotbook-replica"])
        psutil.Process(before["pid"]).kill()
        with pytest.raises(openai.APIError, match="broke off"):
            list(seeded)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
    assert text == tenant.chat("sim", 600).json()["choices"][0]["message"]["content"]
    until(
        lambda: [e for e in server.engines("sim") if e["id"] == before["id"] and e["generation"] > before["generation"]]
    )


def test_warm_requests_need_no_ledger_and_are_billed_once_it_is_back(server):
    tenant = server.tenant(credit="1")
    tenant.chat("sim").raise_for_status()
    ledger = server.actor("Ledger")
    ledger.suspend()
    try:
        assert [tenant.chat("sim").status_code for _ in range(5)] == [200] * 5
    finally:
        ledger.kill()
    until(lambda: tenant.http.get("/api/v1/usage").json().get("requests") == 6)
    assert tenant.usage()["balance_nanos"] == 10**9 - 6 * 10_000
    until(lambda: server.api.get("/api/v1/devices").is_success)


def test_a_reload_and_a_stored_key_outlive_the_ledger_and_the_key_reaches_no_file(server, tenant, provider):
    config = json.loads((server.folder / "slotbook.yaml").read_text())

    def reload(**more):
        (server.folder / "slotbook.yaml").write_text(json.dumps(config | more))
        return server.cli("reload", "--json")["changes"]

    assert reload(prices={"gpu_hour": "9"}) == [{"key": "prices.gpu_hour.default", "old": "3.60", "new": "9"}]
    server.api.post("/api/v1/provider-keys/THEIR_KEY", json={"key": "rotated-secret"}).raise_for_status()
    server.actor("Ledger").kill()
    until(lambda: server.api.get("/api/v1/devices").is_success)
    assert reload() == [{"key": "prices.gpu_hour.default", "old": "9", "new": "3.60"}]
    tenant.chat("team/big:1.5").raise_for_status()
    assert provider.received[-1][0]["authorization"] == "Bearer rotated-secret"
    files = [file for folder in (server.folder, Paths.find(server.state).run) for file in folder.rglob("*")]
    assert [file for file in files if file.is_file() and b"rotated-secret" in file.read_bytes()] == []
    server.cli("provider-key", "remove", "THEIR_KEY")


def test_usage_and_results_outlive_their_gateway_and_its_background_runs_read_failed(server, tenant):
    responses = tenant.openai.responses
    done, lost = (responses.create(model="sim", input="Hi", max_output_tokens=n, background=True) for n in (3, 90_000))
    done = until(lambda: (found := responses.retrieve(done.id)).usage and found)
    (gateway := server.actor("ServeReplica")).kill()
    until(lambda: not gateway.is_running())
    assert tenant.http.get("/v1/models").is_success  # It waits for the next gateway, and is not refused.
    until(lambda: tenant.http.get("/readyz").is_success)
    assert tenant.usage()["requests"] == 1
    assert (responses.retrieve(done.id), responses.retrieve(lost.id).error.slotbook_code) == (done, "run_lost")
