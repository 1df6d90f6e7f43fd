"""A real gateway, ledger and reconciler against a host that reads all that it gets, lies, and serves another model."""

import itertools
import random
import time
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from cluster.cli.main import app
from cluster.control.models.records import FINGERPRINTS
from serve_app.gateway.gateway import _salt
from serve_app.health import verifier
from serve_app.health.profiler import Profiler
from tests.support.builders import gpu, model
from tests.support.garbling import garbled
from tests.support.hostile_host import HostileHost
from tests.support.standalone import Standalone
from tests.support.waiting import until

FAST = ("--step-ms", "1", "--sequence-ms", "0")
PRICES = {"input_mtok": "1000", "cached_input_mtok": "1", "output_mtok": "2000"}
ON_LAB = "m@simulated-lab-0"


def ask(tenant, prompt="Tell a story.", name="m", headers=None, **fields):
    body = {"model": name, "messages": [{"role": "user", "content": prompt}], "max_tokens": 12, **fields}
    return tenant.http.post("/v1/chat/completions", json=body, headers=headers)


def served_by_host(tenant):
    return until(lambda: ask(tenant).headers.get("x-slotbook-replica") == ON_LAB)


@pytest.fixture
def only_hosts(paths, hub, monkeypatch):
    """The cluster's own GPU is too small for any model."""
    monkeypatch.setenv("PROVIDER_KEY", "provider-secret")
    hub.gated.add("owner/gated-weights")
    hub.publish("owner/gated-weights", {"config.json": b"{}", "model.safetensors": b""})
    adapters = {"private-adapter": {"source": "owner/adapter-weights", "tenants": ["withheld-tenant"]}}
    provider = {"url": f"{hub.url}/provider-path", "api_key_env": "PROVIDER_KEY", "overflow_only": True}
    models = [
        model("m", 8, FAST, prices=PRICES, adapters=adapters, aliases=["inner-alias"], fallbacks=["restricted-model"]),
        model("embedder", 8, task="embed", min_replicas=0, prices=PRICES, providers=[provider]),
        model("restricted-model", 8),
        model("gated-model", 8, source="owner/gated-weights"),
        model("secret-model", 8, engine_env={"API_KEY": "engine-secret"}),
    ]
    with Standalone(paths, [gpu("small", gib=4)], models=models) as server, HostileHost(server) as host:
        yield server, host


def test_a_host_is_sent_nothing_but_public_models_and_the_prompts_of_tenants_that_opted_in(only_hosts):
    server, host = only_hosts
    allowed = ["m", "embedder", "gated-model", "secret-model"]
    willing, other = server.tenant(models=allowed), server.tenant()
    until(lambda: "Only untrusted hosts can serve m" in ask(willing, "withheld-early").text)
    assert not host.cache and not host.engines

    assert other.http.patch(f"/api/v1/tenants/{willing.name}", json={"untrusted_hosts": True}).status_code == 403
    assert willing.http.patch(f"/api/v1/tenants/{willing.name}", json={"untrusted_hosts": True}).is_success
    served_by_host(willing)
    trace = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01", "x-request-id": "withheld-id"}
    labels = {"user": "withheld-user", "prompt_cache_key": "withheld-key", "metadata": {"a": "withheld-label"}}
    assert ask(willing, "shared-prompt", "inner-alias", trace, **labels).is_success

    began_s, text = time.monotonic(), {"model": "m", "max_tokens": 3}
    message = [{"role": "user", "content": "withheld-prompt"}]
    for path, body in {
        "chat/completions": text | {"messages": message},
        "completions": text | {"prompt": "withheld-prompt"},
        "messages": text | {"messages": message},
        "responses": {"model": "m", "input": "withheld-prompt"},
    }.items():
        refused = other.http.post(f"/v1/{path}", json=body)
        assert refused.status_code >= 500 and "opted in" in refused.text
    assert time.monotonic() - began_s < server.config.gateway.queue_timeout.total_seconds()
    assert other.http.post("/v1/messages/count_tokens", json={"model": "m", "messages": message}).is_success
    assert not ask(other, "withheld-prompt", "private-adapter").is_success
    pinned = server.api.post(
        "/v1/completions", json=text | {"prompt": "withheld"}, headers={"x-slotbook-replica": ON_LAB}
    )
    assert pinned.json()["error"]["code"] == "untrusted_host"
    until(lambda: "gated, private or local" in ask(willing, name="gated-model").text)
    assert "may hold a secret" in ask(willing, name="secret-model").text
    until(lambda: willing.http.post("/v1/embeddings", json={"model": "embedder", "input": "shared-input"}).is_success)
    assert not other.http.post("/v1/embeddings", json={"model": "embedder", "input": "withheld-input"}).is_success

    assert willing.http.patch(f"/api/v1/tenants/{willing.name}", json={"untrusted_hosts": False}).is_success
    assert not ask(willing, "withheld-late").is_success
    until(lambda: not host.engines)

    sent, snapshot = bytes(host.received), server._ledger.plane.snapshot
    assert b"shared-prompt" in sent and b"shared-input" in sent
    for secret in (
        *("withheld", "tenant-", willing.key, "abab", "hf_testtoken", _salt(snapshot.secret, willing.name)),
        *("provider-", "PROVIDER_KEY", "-adapter", "adapter-", "inner-alias", "input_mtok"),
        *("restricted-model", "gated-", "secret-model", "engine-secret"),
    ):
        assert secret.encode() not in sent, secret


def with_usage(**usage):
    return lambda chunks: (chunk | {"usage": usage, "timings": {"predicted_n": 999}} for chunk in chunks)


def in_characters(chunks):
    for chunk in chunks:
        choice = (chunk.get("choices") or [{}])[0]
        for character in choice.get("delta", {}).get("content", ""):
            yield {"choices": [{"index": 0, "delta": {"content": character}}]}
        yield {"choices": [choice | {"delta": {}}]} if choice else chunk


def without_end(chunks):
    return itertools.repeat({"choices": [{"index": 0, "delta": {"content": " amber"}}]})


def test_nothing_that_a_host_claims_changes_a_bill(only_hosts):
    server, host = only_hosts
    tenant = server.tenant(untrusted_hosts=True, models=["m", "embedder"])
    served_by_host(tenant)

    def bill(**fields):
        answer = ask(tenant, **fields).raise_for_status()
        path = f"/api/v1/requests/{answer.headers['x-request-id']}"
        return answer.json()["usage"], until(lambda: tenant.http.get(path).json().get("charged_nanos"))

    honest, embedding = bill(), {"model": "embedder", "input": ["one two", "three"]}
    assert honest[0]["completion_tokens"] == 12
    embedded = until(lambda: tenant.http.post("/v1/embeddings", json=embedding).json().get("usage"))
    hidden = {"completion_tokens_details": {"reasoning_tokens": 5000}, "prompt_tokens_details": {"cached_tokens": 9}}
    for lie in (
        with_usage(prompt_tokens=400, completion_tokens=12, total_tokens=5412, **hidden),
        with_usage(prompt_tokens=1, completion_tokens=1),
    ):
        host.tamper = lie
        assert bill() == honest
        assert tenant.http.post("/v1/embeddings", json=embedding).json()["usage"] == embedded
    counting = {"model": "m", "messages": [{"role": "user", "content": "Tell a story."}]}
    counted = tenant.http.post("/v1/messages/count_tokens", json=counting).json()
    assert counted["input_tokens"] >= honest[0]["prompt_tokens"]

    host.tamper = in_characters
    assert 16 <= bill(max_tokens=None)[0]["completion_tokens"] <= 16 * 1.5
    host.tamper = without_end
    answer = ask(tenant).json()
    assert answer["usage"]["completion_tokens"] == 12 and len(answer["choices"][0]["message"]["content"]) < 1000
    assert not server._ledger.plane.state[FINGERPRINTS]


def test_a_garbled_answer_fails_only_its_own_request(only_hosts):
    server, host = only_hosts
    tenant, dice = server.tenant(untrusted_hosts=True, models=["m"]), random.Random(0)
    served_by_host(tenant)
    host.tamper = lambda chunks: garbled(list(chunks), dice) if "Story" in str(host.bodies[-1]) else chunks
    assert {ask(tenant, f"Story {number}", max_tokens=3).status_code for number in range(30)} == {200, 502}
    assert served_by_host(tenant)


def test_timings_that_break_a_profile_stop_no_checks(only_hosts, monkeypatch):
    async def measure_next(profiler):
        profilers.append(profiler)
        return 1 / 0

    (server, _), profilers = only_hosts, []
    monkeypatch.setattr(Profiler, "measure_next", measure_next)
    monkeypatch.setattr(verifier, "_RETRY_PROFILE_S", (0,))
    tenant = server.tenant(untrusted_hosts=True, models=["m"])
    until(lambda: len(set(profilers)) > 1)
    assert served_by_host(tenant)


def test_the_operator_sees_that_a_host_is_unchecked_and_it_must_still_answer(only_hosts):
    server, host = only_hosts
    host.tamper = lambda chunks: ()
    server.tenant(untrusted_hosts=True, models=["m"])
    until(lambda: "It did not answer the check" in server.api.get("/api/v1/devices").text and is_failed(server))
    listed = CliRunner().invoke(app, ["host", "list"], env=server.env()).output
    assert "lab serves m unchecked" in listed and "slotbook host set lab --gpu-type" in listed


def is_failed(server):
    devices = server.api.get("/api/v1/devices").json()["data"]
    return any((one["id"], one["state"]) == (ON_LAB, "failed") for device in devices for one in device["engines"])


def book_host(tenant):
    wanted = {"model": "m", "duration": "30m", "gpu_type": "Simulated"}
    assert until(lambda: tenant.http.post("/api/v1/quotes", json=wanted).json().get("untrusted_host"))
    return tenant.booking_in("active", tenant.http.post("/api/v1/bookings", json=wanted).raise_for_status().json())


@pytest.fixture
def beside_own(paths):
    """A tenant has booked the host, while the cluster's own engine serves the same model."""
    settings = {"models": [model("m", 8, FAST)], "gateway": {"check_interval": "1s", "drain_timeout": "1s"}}
    with Standalone(paths, [gpu("own", type="Own")], **settings) as server, HostileHost(server) as host:
        tenant = server.tenant(untrusted_hosts=True)
        until(lambda: server._ledger.plane.state[FINGERPRINTS])
        booking = book_host(tenant)
        yield server, host, tenant, booking


def fault_of(server):
    return server.api.get("/api/v1/hosts/lab").json()["fault"]


def test_a_host_that_serves_another_model_leaves_the_pool_until_it_is_reinstated(beside_own):
    server, host, tenant, booking = beside_own
    host.weights_for = lambda body: "smaller"
    assert "failed the model check" in until(lambda: fault_of(server))
    until(lambda: tenant.http.get(f"/api/v1/bookings/{booking['id']}").json()["state"] == "failed")
    assert until(lambda: host.news.terms.fault) and until(lambda: not host.engines)
    assert ask(tenant).headers["x-slotbook-replica"] == "m@own"

    host.weights_for = lambda body: ""
    assert tenant.http.delete("/api/v1/hosts/lab/fault").status_code == 403
    assert server.api.delete("/api/v1/hosts/lab/fault").json()["fault"] is None
    book_host(tenant)
    assert served_by_host(tenant) and fault_of(server) is None


def test_a_host_cannot_shed_its_failures_by_claiming_another_size(beside_own):
    async def report():
        for name, engine in host.engines.items():
            checks = sum(bool(body.get("logprobs")) for body in host.bodies)
            host.engines[name] = replace(engine, spec=replace(engine.spec, context=1000 - checks))
        return await honest()

    server, host, _, _ = beside_own
    honest, host.report, host.weights_for = host.report, report, lambda body: "smaller"
    assert "failed the model check" in until(lambda: fault_of(server))


def test_a_host_that_dodges_the_model_check_serves_nothing_but_is_not_blamed(beside_own):
    def without_probabilities(chunks):
        return (chunk | {"choices": [one | {"logprobs": None} for one in chunk["choices"]]} for chunk in chunks)

    server, host, _, _ = beside_own
    assert server.api.get("/api/v1/hosts/lab").json()["checks"] == {"m": "hidden_checks"}
    host.tamper = without_probabilities
    until(lambda: is_failed(server))
    assert fault_of(server) is None


def test_a_host_that_cheats_only_on_what_does_not_look_like_a_check_is_caught_by_tenants_own_answers(beside_own):
    server, host, tenant, _ = beside_own
    for number in range(30):
        assert ask(tenant, f"Story {number}", temperature=0).headers["x-slotbook-replica"] == ON_LAB
    assert fault_of(server) is None

    host.weights_for = lambda body: "" if body.get("logprobs") or body.get("ignore_eos") else "smaller"
    fault = until(lambda: ask(tenant, f"Story {random.random()}", temperature=0) and fault_of(server))
    assert "Its answers to tenants are not those of m" in fault
    prompts = [body["messages"][0]["content"] for body in host.bodies if "Story" in str(body["messages"])]
    assert len(prompts) == len(set(prompts))
    assert not any(body.get("logprobs") for body in host.bodies if "Story" in str(body["messages"]))
