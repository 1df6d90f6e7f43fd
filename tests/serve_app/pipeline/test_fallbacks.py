"""Another model answers for one that is down, full or too short, and a tenant's bounds hold on every path."""

import asyncio
import json
import re
from contextlib import ExitStack, closing

import pytest

from cluster.common.errors import Forbidden
from cluster.config.models import ModelConfig
from cluster.config.names import fallback_order, index_names
from cluster.config.schema import Config
from cluster.protocol.booking import Seat
from cluster.protocol.callers import Caller
from cluster.protocol.snapshot import PublishedBooking, Replica, Route
from serve_app.pipeline.authorise import _require_bookings_inside
from tests.serve_app.pipeline.test_provider_cost import costs
from tests.support.builders import gpu, model
from tests.support.fake_provider import HELLO, FakeProvider
from tests.support.server import HI
from tests.support.standalone import Standalone
from tests.support.waiting import eventually, until
from tests.support.world import AS_OPERATOR

PROTOCOLS = {
    "chat/completions": {"messages": HI},
    "messages": {"messages": HI, "max_tokens": 9000},
    "responses": {"input": "Hi"},
}
TOO_LONG = {"error": {"message": "This model's maximum context length is 1000 tokens."}}
BROKEN_OFF = [HELLO[0], {"error": {"message": "It broke."}}]


def hosted(name, provider, price=0, keys=None, **settings):
    prices = {"input_mtok": price, "output_mtok": price}
    return ModelConfig(name=name, providers=[{"url": provider.url, **(keys or {})}], prices=prices, **settings)


@pytest.fixture
def providers():
    with ExitStack() as stack:
        yield [stack.enter_context(closing(FakeProvider())) for _ in range(3)]


@pytest.fixture
def server(paths, providers):
    models = [
        hosted("a", providers[0], 1, {"in_cluster": True}, context=1000, aliases="old", fallbacks="b, c"),
        hosted("b", providers[1], 10, context=500, fallbacks="old"),
        hosted("c", providers[2], 100, {"in_cluster": True}, context=20_000),
    ]
    with Standalone(paths, [gpu("gpu-0")], models=models) as running:
        yield running


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("serve_app.pipeline.fallback.PATIENCE_S", 0.01)


def named(answer):
    return set(re.findall(r'"model":"(\w+)"', answer.raise_for_status().text))


def billed(tenant):
    groups = tenant.http.get("/api/v1/usage", params={"group_by": "model"}).json()["groups"]
    return {group["group"]["model"]: (group["requests"], group["charged_nanos"]) for group in groups}


def test_every_protocol_names_and_bills_the_model_that_answered(server, providers):
    tenant, providers[0].status = server.tenant(credit="10"), 500
    for path, body in PROTOCOLS.items():
        for stream in (False, True):
            answer = tenant.http.post(f"/v1/{path}", json=body | {"model": "old", "stream": stream})
            assert (named(answer), answer.headers["x-slotbook-fallback"]) == ({"b"}, "down")
    queued = tenant.http.post("/v1/responses", json={"model": "a", "input": "Hi", "background": True}).json()
    until(lambda: tenant.http.get(f"/v1/responses/{queued['id']}").json()["status"] == "completed")
    assert tenant.http.get(f"/v1/responses/{queued['id']}").json()["model"] == "b"
    assert billed(tenant) == {"b": (7, 7 * 9 * 10_000)}
    assert re.search(r'fallbacks_total{model="a",.*reason="down"} 7', server.api.get("/metrics").text)


def test_only_a_failure_of_the_model_falls_back_and_no_model_is_asked_twice(server, providers):
    (a, b, c), tenant = providers, server.tenant()
    a.status, a.events = 400, {"error": {"message": "No such role."}}
    assert tenant.chat("a").status_code == 400
    a.events = TOO_LONG
    answer = tenant.chat("a", 5000)
    assert (named(answer), answer.headers["x-slotbook-fallback"]) == ({"c"}, "context")
    assert c.received[0][1]["max_tokens"] == 5000  # The first model's context does not cut it.
    a.status, a.events = 200, BROKEN_OFF
    assert tenant.chat("a", logit_bias={"7": 1}).status_code == 502
    assert '"error"' in tenant.chat("a", stream=True).text
    assert len(c.received) == 1

    assert not b.received
    whole = tenant.chat("a")  # Its client has seen nothing, so the answer begins again.
    assert (named(whole), whole.json()["choices"][0]["message"]["content"]) == ({"b"}, "Hello")

    for provider, status in zip(providers, (500, 429, 400), strict=True):
        provider.reset()
        provider.status, provider.events = status, {}
    failed = tenant.chat("a")
    assert (failed.status_code, [len(one.received) for one in providers]) == (502, [1, 1, 1])
    assert failed.json()["error"]["message"].endswith("failed too: b (provider_busy), c (invalid_request).")


def test_a_fallback_that_the_caller_may_not_use_or_afford_is_passed_over(server, providers):
    providers[0].status = 500
    for tenant in (server.tenant(models=["old", "c"]), server.tenant(keep_in_cluster=True)):
        assert named(tenant.chat("a")) == {"c"}
        assert [one["id"] for one in tenant.http.get("/v1/models").json()["data"]] == ["a", "c", "old"]
        assert tenant.chat("nothing").json()["error"]["message"].endswith("Models here: a, c, old.")
        assert tenant.http.post(f"/api/v1/tenants/{tenant.name}/keys", json={"models": ["b"]}).status_code == 403
        booking = {"tenant": tenant.name, "model": "b", "duration": "1h", "kind": "seat", "tokens_per_s": 1}
        assert server.api.post("/api/v1/bookings", json=booking).status_code == 403
    assert tenant.chat("b").json()["error"]["code"] == "outside_cluster"
    assert server.tenant(models=["a"]).chat("a").status_code == 502
    poor = server.tenant(credit="0.0001").chat("a")
    assert poor.json()["error"]["message"].endswith("b (insufficient_quota), c (insufficient_quota).")
    assert not providers[1].received


async def test_a_waiting_request_moves_to_a_model_with_room_and_back_if_that_fails(nodes, providers, impatient):
    spare = providers[0]
    async with nodes(model(slots=1, fallbacks="spare"), hosted("spare", spare)) as n:
        key = await n.key("acme", "10")
        running = await n.chat("head", await n.key("other", models=["m"]), 3000, stream=True)
        for node in n.gateways:
            answer = await n.chat(node, key)
            assert (named(answer), answer.headers["x-slotbook-fallback"]) == ({"spare"}, "full")

        spare.reset()
        spare.status = 500
        waiting = asyncio.create_task(n.chat("head", key))
        await eventually(lambda: spare.received)
        await running.aclose()
        assert named(answer := await waiting) == {"m"}
        assert "x-slotbook-fallback" not in answer.headers
        await eventually(lambda: not any(n.slots_in_use().values()))
        assert not any(sum(gateway.lease_pool._reserved.values()) for gateway in n.gateways.values())


async def test_a_kept_tenant_waits_for_the_engine_at_every_gateway_while_others_overflow(nodes, providers):
    outside = providers[0]
    overflow = [{"url": outside.url, "overflow_only": True, "dialect": "vllm"}]
    async with nodes(model(slots=1, providers=overflow), gateway={"queue_timeout": "1s"}) as n:
        key = await n.key("acme")
        await n.call("head", "PATCH", "/api/v1/tenants/acme", json={"keep_in_cluster": True})
        await eventually(lambda: n.gateways["head"].router.routes["m"].replicas[0].state == "ready")
        await eventually(lambda: any(g.dispatcher.capacities() for node, g in n.gateways.items() if node != "head"))
        running = await n.chat("one", key, 3000, stream=True)
        refused = await asyncio.gather(*(n.chat(node, key) for node in n.gateways))
        assert ({one.json()["error"]["code"] for one in refused}, outside.received) == ({"queue_timeout"}, [])
        assert (await n.chat("two", await n.key("other"))).json()["choices"][0]["message"]["content"] == "Hello"
        await running.aclose()


def test_a_tenant_that_is_kept_while_its_request_runs_is_not_tried_again_outside(paths, providers):
    def fail(request):
        if request.command == "POST":
            server.api.patch(f"/api/v1/tenants/{tenant.name}", json={"keep_in_cluster": True}).raise_for_status()
        FakeProvider.handle(own, request)

    own, overflow, spare = providers
    own.status, own.handle = 500, fail
    servers = [{"url": own.url, "in_cluster": True}, {"url": overflow.url, "overflow_only": True}]
    m = ModelConfig(name="m", providers=servers, fallbacks="spare")
    with Standalone(paths, [gpu("gpu-0")], models=[m, hosted("spare", spare)]) as server:
        tenant = server.tenant()
        assert (tenant.chat("m").status_code, overflow.received, spare.received) == (502, [], [])


async def test_a_kept_tenant_gets_no_seat_outside_and_is_told_to_cancel_an_earlier_one(world):
    w = await world("a", [model(providers=[{"url": "http://127.0.0.1:1", "exclusive": True}])])
    await w.services.tenants.change(AS_OPERATOR, "acme", keep_in_cluster=True)
    with pytest.raises(Forbidden, match="Only outside providers have such seats"):
        await w.book(seat=Seat(5, 1), gpu_type="provider")
    booked = Replica("p", 1, "openai", "m", is_outside=True, bookings=(PublishedBooking("bk", "acme", True),))
    with pytest.raises(Forbidden, match="Cancel the booking bk"):
        _require_bookings_inside(Caller("k", "acme"), Route("m", 16, 1, replicas=(booked,)))


def test_a_message_that_was_kept_alive_still_begins_with_the_model_that_answers(server, providers, monkeypatch):
    monkeypatch.setattr("serve_app.pipeline.run.KEEP_ALIVE_S", 0.01)
    providers[0].events, providers[0].pause_s = BROKEN_OFF[1:], 0.3
    answer = server.tenant().http.post("/v1/messages", json=PROTOCOLS["messages"] | {"model": "a", "stream": True})
    events = re.findall(r"^event: (\w+)", answer.text, re.MULTILINE)
    assert (events[0], events.count("message_start"), events[-1], named(answer)) == ("ping", 1, "message_stop", {"b"})


def test_a_model_is_not_removed_from_under_one_that_falls_back_to_it(server):
    assert "a cannot fall back to 'c'" in server.api.delete("/api/v1/models/c").json()["error"]["message"]


def test_a_booked_request_waits_for_its_booking(paths, providers, impatient):
    models = [model(slots=1, fallbacks="spare"), hosted("spare", providers[0])]
    with Standalone(paths, [gpu("gpu-0")], models=models, gateway={"queue_timeout": "1s"}) as server:
        tenant = server.tenant()
        tenant.booking_in("active", tenant.book("m"))
        with tenant.stream("m"):
            assert tenant.chat("m").json()["error"]["code"] == "queue_timeout"
            assert named(server.tenant().chat("m")) == {"spare"}
        assert len(providers[0].received) == 1


def test_a_long_prompt_loads_only_the_fallback_that_can_hold_it(paths):
    cold = [model("short", context=64, min_replicas=0), model("long", context=4096, min_replicas=0)]
    with Standalone(paths, [gpu("gpu-0")], models=[model(context=64, fallbacks="short long"), *cold]) as server:
        body = {"model": "m", "prompt": "word " * 200, "stream": True}
        assert named(server.tenant().http.post("/v1/completions", json=body)) == {"long"}
        assert not server.model("short")["engines"]


@pytest.mark.parametrize(
    ("task", "path", "asked", "answer"),
    [
        ("embed", "embeddings", {"input": "Hi"}, {"data": [{"embedding": [1.0]}]}),
        ("rerank", "rerank", {"query": "Hi", "documents": ["Ho"]}, {"results": [{"index": 0, "relevance_score": 1}]}),
    ],
)
def test_embeddings_and_rankings_fall_back_at_the_fallbacks_price_and_cost(paths, providers, task, path, asked, answer):
    body, providers[0].status = json.dumps(answer | {"usage": {"total_tokens": 3}}).encode(), 500
    providers[1].handle = lambda request: request.answer(200, body)
    first, second = ({"served_name": "e5", "cost": {"input_mtok": cost}} for cost in (1, 2))
    models = [
        hosted("a", providers[0], 5, first, task=task, fallbacks="b"),
        hosted("b", providers[1], 7, second, task=task),
    ]
    with Standalone(paths, [gpu("gpu-0")], models=models) as server:
        tenant = server.tenant()
        assert named(tenant.http.post(f"/v1/{path}", json={"model": "a", **asked})) == {"b"}
        assert (billed(tenant), costs(server)) == ({"b": (1, 3 * 7000)}, [(3 * 7000, 3 * 2000)])


def test_a_model_that_broke_off_has_its_cost_though_only_its_fallback_is_billed(paths, providers):
    providers[0].events = [HELLO[0] | {"usage": {"prompt_tokens": 7, "completion_tokens": 1}}, *BROKEN_OFF[1:]]
    first, second = ({"cost": {"input_mtok": cost, "output_mtok": cost}} for cost in (1, 2))
    models = [hosted("a", providers[0], 5, first, fallbacks="b"), hosted("b", providers[1], 7, second)]
    with Standalone(paths, [gpu("gpu-0")], models=models) as server:
        assert named((tenant := server.tenant()).chat("a")) == {"b"}
        assert billed(tenant) == {"b": (1, 9 * 7000)}
        assert costs(server) == [(0, len(providers[0].received) * 8 * 1000), (9 * 7000, 9 * 2000)]


@pytest.mark.parametrize(
    ("fallback", "cause"),
    [("gone", "no such model"), ("old", "itself"), ("m", "whose task is generate"), ("bge", "vectors would not match")],
)
def test_a_fallback_that_cannot_stand_in_is_refused(fallback, cause):
    e5 = ModelConfig(name="e5", source="a/e5", task="embed", aliases="old", fallbacks=fallback)
    with pytest.raises(ValueError, match=cause):
        Config(models=[model(), e5, ModelConfig(name="bge", source="a/bge", task="embed")])


def test_fallbacks_of_fallbacks_come_later_and_a_circle_ends():
    ring = [model("a", fallbacks="b c"), model("b", fallbacks="a d"), model("c"), model("d", fallbacks="b")]
    assert fallback_order(ring[0], {one.name: one for one in ring}, index_names(ring)) == ("b", "c", "d")


def test_an_adapter_is_refused_as_a_fallback():
    with pytest.raises(ValueError, match="'sql', which is an adapter"):
        Config(models=[model(fallbacks="sql"), model("base", adapters={"sql": {"source": "acme/sql"}})])
