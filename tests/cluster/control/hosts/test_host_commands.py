"""An operator whose head has only a CPU adds a real host, which then serves every kind of work."""

import shlex

import pytest
from typer.testing import CliRunner

from cluster.cli.main import app
from cluster.devices.node import cpu_of
from tests.support.batch_files import has_ended, jsonl, request_line, submit
from tests.support.builders import model
from tests.support.joined import Joined
from tests.support.standalone import Standalone
from tests.support.waiting import until


@pytest.fixture
def server(paths):
    models = [model("m", args=("--step-ms", "1", "--sequence-ms", "0", "--prefill-ms", "0.01"))]
    with Standalone(paths, [cpu_of("head", bookable=False)], models=models) as server:
        yield server


def host_command(server, *arguments):
    done = CliRunner().invoke(app, ["host", *arguments], env=server.env())
    assert done.exit_code == 0, (done.output, done.exception)
    return done


def test_the_printed_command_joins_a_host_that_serves_spot_work_batches_and_seats(server, tmp_path):
    tenant, later = server.tenant(), {"name": "later", "engine": "simulated", "min_replicas": 0}
    assert server.api.post("/api/v1/models", json=later).json()["error"]["code"] == "does_not_fit"
    variable, _, _, url = shlex.split(host_command(server, "add", "lab", "--trusted").stdout)
    token = variable.removeprefix("SLOTBOOK_JOIN_TOKEN=")
    until(lambda: server.api.post("/api/v1/models", json=later).is_success)
    assert {server.http(token).get(path).status_code for path in ("/v1/models", "/api/v1/hosts", "/metrics")} == {401}

    with Joined(tmp_path / "host") as host:
        host.join(url, "--simulate", "1", token=token)
        until(lambda: tenant.chat("m").is_success)
        assert host_command(server, "list").stdout.splitlines()[1].split()[:4] == ["lab", "connected", "yes", "70%"]
        metrics = server.api.get("/metrics").text
        assert 'slotbook_hosts{state="connected"} 1' in metrics
        assert 'slotbook_nodes{state="ready"} 1' in metrics

        batch = submit(tenant.openai, jsonl([request_line("a", max_tokens=2)]))
        until(lambda: has_ended(tenant.openai.batches.retrieve(batch.id)))
        assert tenant.openai.batches.retrieve(batch.id).request_counts.completed == 1

        seat = {"kind": "seat", "tokens_per_s": 1, "prompt_tokens": 100}
        booking = until(lambda: (asked := tenant.ask_to_book("m", **seat)).is_success and asked.json())
        tenant.booking_in("active", booking)
        assert tenant.chat("m").headers["x-slotbook-tier"] == "seat"

        assert f"Booking {booking['id']}" in (removal := host_command(server, "remove", "lab")).stderr
        assert "ends now" in removal.stderr
        tenant.booking_in("failed", booking)
    audited = server.api.get("/api/v1/audit").text
    assert ("Added the trusted host lab" in audited, "Removed the host lab" in audited) == (True, True)


def test_bad_terms_are_refused_by_name_and_change_nothing(server):
    for param, value in [("share_percent", 101), ("share_percent", -1), ("share_percent", True), ("trusted", "no")]:
        refusal = server.api.post("/api/v1/hosts", json={"name": "lab", param: value})
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, param)
    assert server.api.patch("/api/v1/hosts/lab", json={"trusted": True}).json()["error"]["code"] == "host_not_found"
    assert server.api.get("/api/v1/hosts").json()["data"] == []
