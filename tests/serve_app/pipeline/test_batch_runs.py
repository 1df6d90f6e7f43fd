"""Real batches through real gateways and simulators: what they cost, and how they give way."""

import json

from tests.support.batch_files import jsonl, request_line
from tests.support.chats import ENDLESS, book, chat, client, simulated
from tests.support.waiting import eventually


async def submit(tenant, *bodies):
    content = jsonl(request_line(str(number), **body) for number, body in enumerate(bodies))
    file = await tenant.files.create(file=("requests.jsonl", content), purpose="batch")
    return await tenant.batches.create(input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h")


async def answers(tenant, batch):
    async def output():
        return (await tenant.batches.retrieve(batch.id)).output_file_id

    lines = map(json.loads, (await tenant.files.content(await eventually(output))).content.splitlines())
    return [line["response"]["body"] for line in sorted(lines, key=lambda line: line["custom_id"])]


def batch_slots(n):
    return sum(load.batch_running for gateway in n.gateways.values() for load in gateway.dispatcher.loads().values())


async def by_tier(n, tenant, requests):
    async def groups():
        found = await n.usage(tenant, group_by="tier")
        return found["requests"] == requests and {one["group"]["tier"]: one for one in found["groups"]}

    return await eventually(groups)


async def test_a_batch_loads_its_model_gives_way_to_its_own_key_and_pays_half_for_each_token_once(nodes):
    async with nodes(simulated(slots=2, min_replicas=0, max_replicas=1)) as n:
        acme = client(n, await n.key("acme", "10", concurrency=1))
        batch = await submit(acme, {"max_tokens": 400}, {"max_tokens": 400, "logprobs": True})
        await eventually(lambda: batch_slots(n) == 2)
        earlier = n.metric("interruptions_total", "batch")
        stream = await chat(acme, stream=True, max_tokens=ENDLESS, n=2)
        assert (stream.response.headers["x-slotbook-queue-reason"], batch_slots(n)) == ("none", 0)
        await eventually(lambda: n.metric("interruptions_total", "batch") >= earlier + 2)
        await stream.close()

        usages = [answer["usage"] for answer in await answers(acme, batch)]
        assert [usage["completion_tokens"] for usage in usages] == [400, 400]
        half = sum(500 * usage["prompt_tokens"] + 1000 * usage["completion_tokens"] for usage in usages)
        assert (await by_tier(n, "acme", 3))["batch"]["charged_nanos"] == half


async def test_a_batch_is_free_on_its_tenants_device_without_any_money(nodes):
    async with nodes(simulated(slots=2), prices={"gpu_hour": "0"}) as n:
        key = await n.key("acme", "0")
        await book(n, key, kind="gpu")
        acme = client(n, key)
        assert len(await answers(acme, await submit(acme, *[{"max_tokens": 5}] * 6))) == 6
        used = (await by_tier(n, "acme", 6))["batch"]
        assert (used["requests"], used["charged_nanos"]) == (6, 0)


async def test_a_seats_statement_knows_nothing_of_its_tenants_batch(nodes):
    async with nodes(simulated(slots=4, max_replicas=1)) as n:
        key = await n.key("acme", "100")
        path, acme = await book(n, key, kind="seat", tokens_per_s=1), client(n, key)
        await answers(acme, await submit(acme, *[{"max_tokens": 20}] * 12))
        assert (await by_tier(n, "acme", 12))["batch"]["charged_nanos"] > 0
        statement = (await n.call("head", "GET", f"{path}/statement", key)).json()
        assert (statement["delivered"]["requests"], n.metric("seat_overflows_total")) == (0, 0)
