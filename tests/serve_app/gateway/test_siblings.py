"""A node's gateways are replaced by another number of them while their engines are full, without Ray."""

import asyncio

import pytest

from serve_app.gateway.node_share import NodeShare
from tests.serve_app.gateway.test_node_lock import ENDLESS, PRICES
from tests.support.builders import model
from tests.support.waiting import eventually

TWO_ENGINES = model(args=["--step-ms", "20"], context=100_000, prices=PRICES, slots=1, min_replicas=2)


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1)])
async def test_an_engine_that_changes_gateways_has_no_slot_granted_twice(nodes, before, after):
    async with nodes(TWO_ENGINES, with_gpus=("one", "one")) as n:

        async def replace_gateways(count, old_name):
            for name in [name for name in n.gateways if name.startswith("one")]:
                await n.gateways[name].retire()
                for table in (n.gateways, n.urls, n.servers):
                    table[f"{old_name} {name}"] = table.pop(name)
            started = [n.start("one", NodeShare(n.paths["one"].run, number, count)) for number in range(count)]
            await eventually(lambda: all(gateway.is_ready for gateway in started))
            return started

        def sum_of(gateways, measure):
            return sum(measure(gateway.dispatcher.pools["m"]) for gateway in gateways)

        key = await n.key("acme", "1")
        await replace_gateways(before, "first")
        running = [await n.chat(entry, key, ENDLESS, stream=True) for entry in ("head", "one")]
        assert len({answer.headers["x-slotbook-replica"] for answer in running}) == 2

        successors = await replace_gateways(after, "second")
        queued = [asyncio.create_task(n.chat(entry, key)) for entry in n.gateways]
        await eventually(
            lambda: sum_of(successors, lambda pool: sum(one.tenant == "acme" for one in pool.waiting())) == len(queued)
        )
        assert sum_of(successors, lambda pool: len(list(pool.replicas))) == 2
        assert not any(request.done() for request in queued)

        await running[0].aclose()
        answers = [answer.raise_for_status() for answer in await asyncio.gather(*queued)]
        assert {answer.headers["x-slotbook-replica"] for answer in answers} == {
            running[0].headers["x-slotbook-replica"]
        }
        await running[1].aclose()
        await eventually(lambda: not any(gateway.runs_in_flight for gateway in n.gateways.values()))
        usage = await n.usage("acme")
        assert usage["requests"] == 2 + len(queued)
        assert usage["balance_nanos"] == 10**9 - 1000 * usage["input_tokens"] - 2000 * usage["output_tokens"]


async def test_a_sibling_that_does_not_run_is_down_in_every_gateways_metrics(nodes):
    async with nodes() as n:
        await n.stop("one")
        n.start("one", NodeShare(n.paths["one"].run, 0, 2))

        async def all_say_so():
            scrapes = [(await n.call(name, "GET", "/metrics")).text for name in n.gateways]
            return all(
                f'gateway_up{{node="{name}"}} {up}' in text
                for text in scrapes
                for name, up in (("one", 1), ("one+1", 0))
            )

        await eventually(all_say_so)
