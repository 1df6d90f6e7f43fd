import asyncio

import httpx
import psutil

from cluster.common.clock import utc_now
from cluster.protocol.heartbeat import LEASE_S
from serve_app.peers.messages import peer_password
from tests.support.builders import model
from tests.support.fake_provider import FakeProvider
from tests.support.nodes import NODES
from tests.support.waiting import eventually

PRICES = {"input_mtok": "1", "output_mtok": "2", "seat_tok_s_hour": "0.01"}
ENDLESS = 90_000


def simulated(name="m", **keys):
    return model(name, args=["--step-ms", "2"], context=100_000, prices=PRICES, **keys)


def node_of(answer):
    return answer.raise_for_status().headers["x-slotbook-replica"].removeprefix("m@gpu-")


async def last_event(stream):
    return [line async for line in stream.aiter_lines() if line][-1]


async def test_slots_and_money_are_exact_whichever_gateway_a_request_comes_through(nodes):
    async with nodes(simulated(slots=2, min_replicas=2)) as n:
        key = await n.key("acme", "1")
        running = [await n.chat(node, key, ENDLESS, stream=True) for node in (*NODES, "head")]
        assert sorted(map(node_of, running)) == ["one", "one", "two", "two"]
        assert [answer.headers["x-slotbook-gateway"] for answer in running] == [*NODES, "head"]

        waiting = [asyncio.create_task(n.chat(node, key)) for node in NODES * 3]
        pools = [gateway.dispatcher.pools["m"] for gateway in n.gateways.values()]
        # The profiler's requests may be waiting too.
        await eventually(lambda: sum(one.tenant == "acme" for pool in pools for one in pool.waiting()) == 9)
        assert n.slots_in_use() == {"head": 0, "one": 2, "two": 2}
        await running[0].aclose()
        answers = await asyncio.gather(*waiting)  # Some of them waited at the node which is still full.
        assert {(a.status_code, node_of(a), a.headers["x-slotbook-queue-reason"]) for a in answers} == {
            (200, node_of(running[0]), "slots")
        }

        for answer in running:
            await answer.aclose()
        await eventually(
            lambda: not any(n.slots_in_use().values()) and not any(g.runs_in_flight for g in n.gateways.values())
        )
        usage = await n.usage("acme", group_by="day")
        assert (usage["requests"], [row["group"]["day"] for row in usage["groups"]]) == (13, [str(utc_now().date())])
        assert usage["charged_nanos"] == 1000 * usage["input_tokens"] + 2000 * usage["output_tokens"]
        assert usage["balance_nanos"] == 10**9 - usage["charged_nanos"]

        poor = await n.key("poor", "0.0003")

        async def spend(node):
            while (answer := await n.chat(node, poor)).is_success or answer.headers["x-should-retry"] == "true":
                pass

        await asyncio.gather(*map(spend, NODES * 2))
        await spend("head")
        assert 0 <= (await n.usage("poor"))["balance_nanos"] < 100_000


async def test_a_seat_a_keys_limits_and_a_background_run_are_the_same_from_every_node(nodes):
    async with nodes(simulated(slots=4)) as n:
        key = await n.key("acme")
        seat = {"kind": "seat", "model": "m", "duration": "10m", "tokens_per_s": 1}

        async def book():
            return (await n.call("two", "POST", "/api/v1/bookings", key, json=seat)).json().get("id")

        async def is_active():
            return (await n.call("one", "GET", f"/api/v1/bookings/{booking}", key)).json()["state"] == "active"

        booking = await eventually(book)
        await eventually(is_active)
        assert {(await n.chat(node, key)).headers["x-slotbook-tier"] for node in NODES * 3} == {"seat"}
        both = [await n.chat(node, key, ENDLESS, stream=True) for node in ("head", "two")]
        assert [answer.headers["x-slotbook-tier"] for answer in both] == ["seat", "spot"]
        for answer in both:
            await answer.aclose()

        limited = await n.key("limited", concurrency=1, requests_per_minute=7)
        assert [(await n.chat(node, limited)).status_code for node in NODES * 2] == [200] * 6
        only = await n.chat("one", limited, ENDLESS, stream=True)
        assert ["at once" in (await n.chat(node, limited)).text for node in NODES] == [True] * 3
        await only.aclose()

        asked = {"model": "m", "input": "Hi", "max_output_tokens": ENDLESS, "background": True}
        path = "/v1/responses/" + (await n.call("head", "POST", "/v1/responses", key, json=asked)).json()["id"]
        assert {(await n.call(node, "GET", path, key)).json()["status"] for node in NODES} <= {"queued", "in_progress"}
        assert (await n.call("two", "POST", f"{path}/cancel", key)).json()["status"] == "cancelled"
        assert (await n.call("one", "DELETE", path, key)).json()["deleted"]
        assert {(await n.call(node, "GET", path, key)).status_code for node in NODES} == {404}


async def test_a_request_follows_a_model_that_loads_elsewhere_and_providers_are_held_on_the_head(nodes):
    provider = FakeProvider()
    attached = {"name": "theirs", "providers": [{"url": provider.url, "slots": 2}]}
    try:
        async with nodes(simulated(min_replicas=0), attached) as n:
            key = await n.key("acme")
            answer = await n.chat("head", key)
            assert (answer.status_code, answer.headers["x-slotbook-queue-reason"]) == (200, "loading")
            assert [(await n.chat(node, key, model="theirs")).status_code for node in NODES] == [200] * 3
            assert [node for node, g in n.gateways.items() if "theirs" in g.dispatcher.capacities()] == ["head"]
    finally:
        provider.close()


async def test_what_dies_on_its_node_ends_a_seeded_stream_with_an_error_and_the_next_request_waits(nodes):
    async with nodes(simulated()) as n:
        key = await n.key("acme")
        stream = await n.chat("head", key, ENDLESS, stream=True, seed=1)
        (engine,) = (await n.ledger.plane.services.devices.actual_state()).engines
        psutil.Process(engine.pid).kill()
        assert "replica_failed" in await last_event(stream)

        stream = await n.chat("head", key, ENDLESS, stream=True, seed=1)
        earlier = n.gateways[engine_node := node_of(stream)]
        await n.stop(engine_node)
        assert "replica_failed" in await last_event(stream)
        waiting = asyncio.create_task(n.chat("head", key))
        n.start(engine_node)
        assert (await waiting).status_code == 200
        assert (await n.usage("acme"))["requests"] == 3

        url = n.gateways["head"].directory.peers[engine_node].url
        for given in ("", "Bearer é", peer_password(earlier.snapshot.secret, earlier.id)):
            answer = await n.http.post(f"{url}/methods/flush", headers=httpx.Headers({"authorization": given.encode()}))
            assert answer.status_code == 401


async def test_a_gateway_that_is_cut_off_stops_admitting_when_its_lease_expires(nodes, monkeypatch):
    async with nodes(simulated(min_replicas=2)) as n:
        key = await n.key("acme", "1")
        assert (await n.chat("one", key)).is_success
        (cut := n.gateways["one"]).ledger.is_cut = True
        assert (await n.chat("one", key)).is_success

        monkeypatch.setattr(cut.link, "answered_s", cut.link.answered_s - LEASE_S)
        assert (await n.chat("one", key)).json()["error"]["code"] == "ledger_unavailable"
        assert (await n.call("one", "GET", "/readyz")).status_code == 503
        assert {node_of(await n.chat("head", key)) for _ in range(4)} == {"two"}

        cut.ledger.is_cut = False
        await n.until_acquainted()
        assert (await n.usage("acme"))["requests"] == 6


async def test_a_gateway_that_only_the_ledger_cannot_hear_keeps_its_engine_and_its_background_runs(nodes):
    async with nodes(simulated(slots=2)) as n:
        key = await n.key("acme")
        engine_node = node_of(await n.chat("head", key))
        asked = {"model": "m", "input": "Hi", "max_output_tokens": ENDLESS, "background": True}
        path = "/v1/responses/" + (await n.call(engine_node, "POST", "/v1/responses", key, json=asked)).json()["id"]

        n.gateways[engine_node].ledger.is_cut = True
        await eventually(lambda: n.gateways["head"].directory.peers[engine_node].overdue)
        assert node_of(await n.chat("head", key)) == engine_node
        assert (await n.call("head", "GET", path, key)).json()["status"] == "in_progress"

        (head := n.gateways["head"]).ledger.is_cut = True
        await eventually(lambda: not head.link.in_contact)
        head.directory.knows_peers = False  # A gateway that has just started is in this state.
        assert (await n.call("head", "GET", path, key)).status_code == 503
        assert (await n.call(engine_node, "POST", f"{path}/cancel", key)).json()["status"] == "cancelled"
