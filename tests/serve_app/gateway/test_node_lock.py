"""A node's gateway is replaced while it serves, as in an upgrade, but without Ray."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

import pytest

from cluster.control.plane.actor import Ledger
from serve_app.gateway.node_lock import NodeLock
from tests.support.builders import model
from tests.support.fake_provider import FakeProvider
from tests.support.waiting import eventually

ENDLESS = 90_000
PRICES = {"input_mtok": "1", "output_mtok": "2"}
SIMULATED = model(args=["--step-ms", "2"], context=100_000, prices=PRICES, slots=2, min_replicas=1)


@asynccontextmanager
async def handed_over(n, node):
    """Keeps the node's gateway under the name `old`, and yields once it has retired. No successor runs yet."""
    (run := n.paths[node].run).mkdir(exist_ok=True)
    await asyncio.create_task((old_lock := NodeLock(run)).acquire())  # One task may not wait for its own lock.
    for table in (n.gateways, n.urls, n.servers):
        table["old"] = table.pop(node)
    yielding = asyncio.create_task(old_lock.yield_to_successors(n.gateways["old"]))
    await (lock := NodeLock(run)).acquire()
    try:
        yield lock
    finally:
        yielding.cancel()


def node_of(answer):
    return answer.raise_for_status().headers["x-slotbook-replica"].removeprefix("m@gpu-")


def waiting_at(gateway):
    return sum(request.tenant == "acme" for request in gateway.dispatcher.pools["m"].waiting())


async def test_a_successor_takes_the_queue_and_grants_no_slot_that_the_retired_gateway_holds(nodes):
    async with nodes(SIMULATED) as n:
        key = await n.key("acme", "1")
        node = node_of(await n.chat("head", key))
        running = [await n.chat(entry, key, ENDLESS, stream=True) for entry in (node, "head")]
        queued = [asyncio.create_task(n.chat(entry, key)) for entry in (node, "head")]
        await eventually(lambda: waiting_at(n.gateways[node]) == 2)

        async with handed_over(n, node):
            queued += [asyncio.create_task(n.chat(entry, key)) for entry in ("old", "head")]
            dispatcher, in_use = n.start(node).dispatcher, set()
            update = dispatcher.update
            dispatcher.update = lambda *snapshot: (update(*snapshot), in_use.add(n.slots_in_use()[node]))
            await eventually(lambda: n.gateways[node].is_ready and waiting_at(n.gateways[node]) == 4)
            assert {*in_use, n.slots_in_use()[node]} == {2}
            assert not any(request.done() for request in queued)
            for entry in ("old", node, "head"):
                page = (await n.call(entry, "GET", "/api/v1/requests", key)).json()
                assert Counter(one["gateway"] for one in page["data"]) == {"head": 4, node: 3}

            await running[0].aclose()
            assert [answer.status_code for answer in await asyncio.gather(*queued)] == [200] * 4
            assert await anext(running[1].aiter_lines())
            await running[1].aclose()
            await eventually(lambda: not (any(n.slots_in_use().values()) or n.gateways["old"].runs_in_flight))

            scrape = (await n.call("head", "GET", "/metrics")).text.splitlines()
            series = [line.rpartition(" ")[0] for line in scrape if not line.startswith("#")]
            assert len(series) == len(set(series))
            usage = await n.usage("acme")
            assert usage["requests"] == 7
            assert usage["balance_nanos"] == 10**9 - 1000 * usage["input_tokens"] - 2000 * usage["output_tokens"]
            await n.gateways["old"].leave()
            await eventually(lambda: not n.gateways[node].directory.predecessors)


@pytest.mark.parametrize("has_started", [False, True])
async def test_a_retired_gateway_takes_its_node_back_from_a_successor_that_dies(nodes, has_started):
    async with nodes(SIMULATED) as n:
        key = await n.key("acme")
        node = node_of(await n.chat("head", key))
        async with handed_over(n, node) as lock:
            if has_started:
                n.start(node)
                await eventually(lambda: n.gateways[node].is_ready)
                assert node_of(await n.chat(node, key)) == node
                await n.stop(node)
            asked = asyncio.gather(n.chat("head", key), n.chat("old", key))
            await lock.release()
            assert list(map(node_of, await asked)) == [node, node]
            assert (await n.usage("acme"))["requests"] == 3 + has_started


async def test_requests_for_a_provider_wait_while_the_heads_gateway_is_replaced(nodes, request):
    request.addfinalizer((provider := FakeProvider()).close)
    async with nodes({"name": "m", "providers": [{"url": provider.url}]}) as n:
        key = await n.key("acme")
        async with handed_over(n, "head"):
            await eventually(lambda: n.gateways["one"].directory.peers["head"].retired_from)
            asked = asyncio.gather(n.chat("one", key), n.chat("old", key))
            await eventually(lambda: n.gateways["one"].runs_in_flight and n.gateways["old"].runs_in_flight)
            n.start("head")
            assert [answer.status_code for answer in await asked] == [200, 200]


async def test_a_request_that_needs_a_lease_waits_for_a_ledger_that_is_being_replaced(nodes):
    async with nodes(SIMULATED) as n:
        key, gateway = await n.key("acme", "1"), n.gateways["one"]
        gateway.ledger.is_cut = True
        assert (await n.chat("one", key)).json()["error"]["code"] == "ledger_unavailable"
        gateway.ledger.is_cut = False

        n.ledger.plane.publisher.publish(is_ledger_retiring=True)
        await eventually(lambda: gateway.snapshot.is_ledger_retiring)
        gateway.ledger.is_cut = True
        asked = asyncio.create_task(n.chat("one", key))
        await eventually(gateway.lease_pool.wanted)
        await gateway.link.next_heartbeat()
        gateway.ledger.is_cut = False
        assert (await asked).status_code == 200


async def test_requests_that_need_leases_before_their_gateways_have_seen_a_new_ledger_are_served(nodes, paths):
    async with nodes(SIMULATED) as n:
        key, old = await n.key("acme", "1"), n.ledger.plane
        assert (await n.chat("one", await n.key("warm", "1"))).status_code == 200
        n.reconciling.cancel()
        await n.ledger.close()
        n.ledger = Ledger(old.config, paths, old.boot)
        new = n.ledger.plane
        new.is_deployed, new.cluster.actual, new.cluster.status = True, old.cluster.actual, old.cluster.status
        new.leases.known.clear()
        new.publish()
        for gateway in n.gateways.values():  # Their long polls stay with the old ledger until those run out.
            gateway.ledger.ledger = n.ledger
        answers = await asyncio.gather(n.chat("one", key), n.chat("two", key))
        assert [answer.status_code for answer in answers] == [200, 200]
