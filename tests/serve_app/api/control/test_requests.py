"""Each request leaves a record that says why it was slow or refused, to those who may see it, and holds no text."""

from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import pytest

from cluster.common.paths import Paths
from tests.support.builders import gpu, model
from tests.support.fake_provider import FakeProvider
from tests.support.server import SLOTBOOK, run_cli
from tests.support.standalone import OPERATOR_KEY, Standalone
from tests.support.waiting import until

SECRET = "xyzzy-plugh"
CHAT = {"model": "old", "messages": [{"role": "user", "content": SECRET}], "max_tokens": 4}
PRICES = {"input_mtok": "1", "output_mtok": "2"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, provider = tmp_path_factory.mktemp("requests"), FakeProvider()
    models = [
        model(aliases="old", slots=1, min_replicas=1, prices=PRICES, args=["--step-ms", "2"]),
        {"name": "theirs", "providers": [{"url": provider.url}]},
        {"name": "backed", "providers": [{"url": provider.url}], "fallbacks": "m"},
    ]
    with Standalone(Paths(folder, folder / "cache"), [gpu("gpu-0")], models=models) as server:
        server.provider = provider
        until(lambda: any(engine["profile"] for engine in server.engines("m")))
        yield server
    provider.close()


def send(http, path="chat/completions", body=CHAT, request_id=None, **changes):
    """Returns the answer and the path of its record. Serve's proxy would have made the id."""
    request_id = request_id or str(uuid4())
    answer = http.post(f"/v1/{path}", json=body | changes, headers={"x-request-id": request_id})
    return answer, f"/api/v1/requests/{request_id}"


def cli(server, *arguments, check=True):
    return run_cli(SLOTBOOK, arguments, server.env(OPERATOR_KEY), server.paths.state, check)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("chat/completions", CHAT),
        ("messages", CHAT),
        ("completions", {"model": "old", "prompt": SECRET, "max_tokens": 4}),
        ("responses", {"model": "old", "input": SECRET, "max_output_tokens": 4}),
    ],
)
def test_a_record_is_there_with_the_answer_and_agrees_with_the_bill(server, path, body, stream):
    tenant = server.tenant()
    answer, address = send(tenant.http, path, body, stream=stream)
    found, usage = tenant.http.get(address).raise_for_status().json(), tenant.usage()
    billed = ("input_tokens", "output_tokens", "charged_nanos")
    assert [found[name] for name in billed] == [usage[name] for name in billed] and usage["charged_nanos"]
    assert (found["outcome"], found["status"], found["error"]) == ("completed", 200, None)
    assert (found["requested_model"], found["model"], found["tier"]) == ("old", "m", "spot")
    assert (found["replicas"], found["endpoint"]) == ([answer.headers["x-slotbook-replica"]], f"/v1/{path}")
    assert 0 < found["queue_s"] < found["first_token_s"] < found["duration_s"]


def test_a_request_that_waits_says_why_both_meanwhile_and_afterwards(server):
    tenant, request_id = server.tenant(), str(uuid4())
    with ThreadPoolExecutor(1) as pool, tenant.stream("m") as holding:
        waiting = pool.submit(send, tenant.http, request_id=request_id)
        until(lambda: tenant.http.get(f"/api/v1/requests/{request_id}").json().get("queue_reason") == "slots")
        running = cli(server, "requests", "--tenant", tenant.name, "--status", "running", "--json")["data"]
        assert [one["replicas"] for one in running] == [[], ["m@gpu-0"]]
        holding.close()
        found = tenant.http.get(waiting.result()[1]).json()
    assert (found["outcome"], found["queue_reason"]) == ("completed", "slots")
    assert found["queue_s"] >= running[0]["queue_s"]
    assert "(slots)" in cli(server, "request", request_id)
    (left,) = until(lambda: tenant.http.get("/api/v1/requests?outcome=abandoned").json()["data"])
    assert (left["error"], left["output_tokens"] > 0) == ("disconnected", True)


def test_a_background_run_is_recorded_when_it_ends(server):
    tenant = server.tenant()
    answer, address = send(
        tenant.http, "responses", {"model": "m", "input": "Hi"}, background=True, max_output_tokens=50
    )
    found = until(lambda: (one := tenant.http.get(address).json())["outcome"] != "running" and one)
    assert (found["outcome"], found["response_id"], found["output_tokens"]) == ("completed", answer.json()["id"], 50)


def test_every_refusal_is_recorded_and_no_text_is(server):
    tenant, broke = server.tenant(), server.tenant(credit="0")
    server.provider.status, server.provider.events = 400, {"error": {"message": f"Bad {SECRET}", "param": SECRET}}
    sent = {
        ("model_not_found", 404): send(tenant.http, model="gone\x1b" + "x" * 500),
        ("invalid_value", 400): send(tenant.http, "messages", max_tokens=SECRET),
        ("wrong_endpoint", 400): send(tenant.http, "embeddings", {"model": "m", "input": SECRET}),
        ("invalid_request", 400): send(tenant.http, model="theirs"),
        ("insufficient_quota", 429): send(broke.http),
        ("invalid_api_key", 401): send(server.http("wrong")),
    }
    assert SECRET in sent["invalid_request", 400][0].text
    for (code, status), (answer, address) in sent.items():
        found = server.api.get(address).json()
        assert (found["outcome"], found["error"], found["status"], answer.status_code) == (
            "refused",
            code,
            status,
            status,
        )
        assert found["charged_nanos"] == 0 and (found["requested_model"] or "").isprintable()
    server.provider.status = 500
    found = tenant.http.get(send(tenant.http, model="theirs")[1]).json()
    assert (found["outcome"], found["error"], len(found["replicas"])) == ("failed", "replica_failed", 1)
    assert SECRET.encode() not in server.paths.requests.read_bytes()


def test_a_record_names_the_model_that_was_given_up_and_the_one_that_answered(server):
    tenant, server.provider.status = server.tenant(), 500
    found = tenant.http.get(send(tenant.http, model="backed")[1]).json()
    assert (found["requested_model"], found["model"], found["outcome"]) == ("backed", "m", "completed")
    assert found["fallbacks"] == [{"model": "backed", "error": "replica_failed"}]
    assert [attempt["model"] for attempt in found["attempts"]] == ["backed", "m"]
    assert "Given up     backed (replica_failed)" in cli(server, "request", found["id"])


def test_a_key_sees_only_what_it_may(server):
    tenant, stranger = server.tenant(), server.tenant()
    keys = f"/api/v1/tenants/{tenant.name}/keys"
    limited = server.http(server.api.post(keys, json={"requests_per_minute": 100}).json()["key"])
    made = server.http(limited.post(keys, json={}).json()["key"])
    clients = [tenant.http, limited, made, stranger.http]
    addresses = [send(client)[1] for client in clients]
    assert [[client.get(address).status_code for address in addresses] for client in clients] == [
        [200, 200, 200, 404],
        [404, 200, 200, 404],
        [404, 404, 200, 404],
        [404, 404, 404, 200],
    ]
    assert [len(client.get("/api/v1/requests").json()["data"]) for client in clients] == [3, 2, 1, 1]
    assert stranger.http.get("/api/v1/requests", params={"tenant": tenant.name}).status_code == 403


def test_a_request_is_found_by_whatever_id_its_client_chose(server):
    tenant, stranger, own = server.tenant(), server.tenant(), "Job/7 of Ann"
    for client, tokens in ((tenant.http, 1), (tenant.http, 2), (stranger.http, 3)):
        send(client, request_id=own, max_tokens=tokens)
    found = tenant.http.get(f"/api/v1/requests/{own}").json()
    assert found["output_tokens"] == 2 and tenant.http.get(f"/api/v1/requests/{found['id']}").json() == found
    assert len(server.api.get("/api/v1/requests", params={"id": own}).json()["data"]) == 3
    assert cli(server, "request", own, "--json")["tenant"] == stranger.name
    assert "no request with the id 'nothing'" in cli(server, "request", "nothing", check=False)


def test_requests_are_filtered_and_paged(server):
    tenant = server.tenant()
    for changes in ({"user": "ann"}, {"tags": ["eval"], "model": "m"}, {"model": "gone"}):
        send(tenant.http, **changes)

    def models(*flags):
        page = cli(server, "requests", "--tenant", tenant.name, *flags, "--json")
        return [one["requested_model"] for one in page["data"]]

    assert models("--since", "1h") == ["gone", "m", "old"]
    assert (
        models("--model", "m")
        == models("--first-token-after", "1ms")
        == models("--status", "Completed")
        == ["m", "old"]
    )
    assert models("--user", "ann") == models("--model", "old") == ["old"]
    assert (models("--tag", "eval"), models("--status", "404")) == (["m"], ["gone"])
    assert models("--slower-than", "1h") == models("--before", "1h ago") == models("--key", "other") == []
    first_page = cli(server, "requests", "--tenant", tenant.name, "--limit", "1")
    assert "refused: 404 model_not_found" in first_page
    assert models("--before", first_page.split()[-1]) == ["m", "old"]
    assert "Give it a unit" in cli(server, "requests", "--slower-than", "5", check=False)


async def test_any_gateway_finds_a_request_and_says_so_if_one_does_not_answer(nodes):
    async with nodes(model(min_replicas=1)) as n:
        key = await n.key("acme")
        await n.chat("one", key)
        (found,) = (await n.call("two", "GET", "/api/v1/requests", key)).json()["data"]
        address = f"/api/v1/requests/{found['id']}"
        assert (found["gateway"], (await n.call("head", "GET", address, key)).json()) == ("one", found)

        await n.stop("one")
        assert (await n.call("head", "GET", address, key)).json()["error"]["code"] == "node_unreachable"
        assert (await n.call("head", "GET", "/api/v1/requests", key)).json()["unreachable"] == ["one"]
        n.start("one")
        await n.until_acquainted()
        assert (await n.call("one", "GET", address, key)).json() == found


async def test_a_gateway_that_drains_writes_its_last_records_before_it_says_so(nodes, monkeypatch):
    monkeypatch.setattr("serve_app.metrics.request_log._WRITE_EVERY_S", 3600)
    async with nodes(model(min_replicas=1)) as n:
        await n.chat("one", await n.key("acme"))
        await n.ledger.drain(stopping=False)
        assert b'"completed"' in n.paths["one"].requests.read_bytes()
