"""Cached input is cheaper, and is counted wherever tokens are, but only if the cache is the tenant's own."""

import asyncio
import csv
from contextlib import closing
from itertools import cycle

import pytest

from cluster.config.models import ModelConfig, ModelPrices
from cluster.protocol.snapshot import TokenPrices
from tests.support.builders import model
from tests.support.chats import book, chat, client
from tests.support.crashes import kill_engine, running
from tests.support.fake_provider import HELLO, USAGE
from tests.support.nodes import NODES
from tests.support.scheduled import record_scheduled
from tests.support.scripted_provider import ScriptedProvider
from tests.support.waiting import eventually

PRICES = {"input_mtok": "1", "cached_input_mtok": "0.1", "output_mtok": "2"}
SIMULATED = model(args=["--step-ms", "4", "--sequence-ms", "0", "--prefill-ms", "0"], context=10_000, prices=PRICES)
DOCUMENT = [{"role": "user", "content": " ".join(f"w{number:04x}" for number in range(1000))}]


def price(usage):
    cached = usage.prompt_tokens_details.cached_tokens
    return 1000 * (usage.prompt_tokens - cached) + 100 * cached + 2000 * usage.completion_tokens


async def billed(n, tenant, requests):
    async def recorded():
        return (report := await n.usage(tenant))["requests"] == requests and report

    return await eventually(recorded)


@pytest.mark.parametrize(("given", "nanos"), [({}, 10_000), ({"cached_input_mtok": 0}, 2000)])
def test_cached_input_has_the_input_price_unless_it_is_given_one(given, nanos):
    assert TokenPrices.of(ModelPrices(input_mtok=1, **given)).charge(10, 0, 8) == nanos


async def test_a_tenants_own_hit_is_shown_billed_and_reported(nodes):
    async with nodes(SIMULATED) as n:
        key = await n.key("acme", "10")
        acme, rival = client(n, key), client(n, await n.key("rival"))
        first, again, other = [(await chat(one, messages=DOCUMENT, max_tokens=3)).usage for one in (acme, acme, rival)]
        cached = again.prompt_tokens_details.cached_tokens
        assert (cached > 980, first.prompt_tokens_details.cached_tokens, other) == (True, 0, first)

        report = await billed(n, "acme", 2)
        assert (report["cached_input_tokens"], report["charged_nanos"]) == (cached, price(first) + price(again))
        assert report["balance_nanos"] == 10**10 - report["charged_nanos"]
        assert n.metric("cached_input_tokens_total") == cached
        for name in ("usage", "earnings"):
            rows = csv.DictReader((await n.call("head", "GET", f"/api/v1/{name}?format=csv")).text.splitlines())
            assert sum(int(row["cached_input_tokens"]) for row in rows) == cached
            later = rows.fieldnames[rows.fieldnames.index("cached_input_tokens") + 1 :]  # New columns only go last.
            costs = ["provider_charged", "provider_cost", "rent", "host_share"] if name == "earnings" else []
            assert later == [f"{cost}{unit}" for cost in costs for unit in ("_nanos", "")]

        path = await book(n, key)
        booked = [(await chat(acme, messages=DOCUMENT, max_tokens=3)).usage for _ in range(2)]
        cached = sum(usage.prompt_tokens_details.cached_tokens for usage in booked)
        await billed(n, "acme", 4)
        statement = (await n.call("head", "GET", f"{path}/statement")).json()
        assert statement["delivered"]["cached_input_tokens"] == cached > 980
        assert f"{cached:,} of the {2 * first.prompt_tokens:,} input tokens were cached." in statement["summary"]


async def test_a_hit_in_a_cache_that_tenants_share_is_neither_shown_nor_cheaper(nodes):
    with closing(ScriptedProvider()) as provider:
        hit = USAGE | {"usage": USAGE["usage"] | {"prompt_tokens_details": {"cached_tokens": 4}}}
        provider.answer = [hit if event == USAGE else event for event in HELLO]
        async with nodes(ModelConfig(name="m", providers=[{"url": provider.url}], prices=PRICES)) as n:
            usage = (await chat(client(n, await n.key("acme")))).usage
            report = await billed(n, "acme", 1)
            assert not (usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens)
            assert (report["cached_input_tokens"], report["charged_nanos"]) == (0, 7 * 1000 + 2 * 2000)


@pytest.mark.parametrize("node", ["head", "one"])
async def test_a_continued_answer_keeps_the_hit_of_its_first_attempt(nodes, node):
    async with nodes(SIMULATED) as n:
        acme = client(n, await n.key("acme"), node)
        usages = [(await chat(acme, messages=DOCUMENT, max_tokens=3)).usage for _ in range(2)]
        continued = asyncio.create_task(chat(acme, messages=DOCUMENT, max_tokens=300))
        await kill_engine(n)
        usages.append((await continued).usage)
        assert (
            0.8 < usages[-1].prompt_tokens_details.cached_tokens / usages[1].prompt_tokens_details.cached_tokens < 1.1
        )
        assert (await billed(n, "acme", 3))["charged_nanos"] == sum(map(price, usages))


@pytest.mark.parametrize("choices", [1, 2], ids=["continued", "begun again"])
async def test_a_hit_on_what_an_earlier_attempt_read_is_not_the_tenants(nodes, monkeypatch, choices):
    async with nodes(SIMULATED) as n:
        acme, scheduled = client(n, await n.key("acme")), record_scheduled(monkeypatch)
        continued = asyncio.create_task(chat(acme, messages=DOCUMENT, max_tokens=300, n=choices))
        (request,) = await eventually(lambda: [one for one in running(n) if one.progress.tokens >= 5])
        n.gateways[request.replica.node].dispatcher.preempt(request, "lending")
        usage = (await continued).usage
        assert scheduled[-1].cached_tokens > 980
        assert (usage.prompt_tokens_details.cached_tokens, (await billed(n, "acme", 1))["cached_input_tokens"]) == (
            0,
            0,
        )


async def test_through_any_gateway_a_conversation_finds_its_prefix_and_a_key_its_replica(nodes):
    async with nodes(SIMULATED.model_copy(update={"min_replicas": 2, "max_replicas": 2})) as n:
        key = await n.key("acme")

        async def replicas_of(*requests):
            answers = [await n.chat(node, key, **fields) for node, fields in zip(cycle(NODES), requests)]
            return {answer.raise_for_status().headers["x-slotbook-replica"] for answer in answers}

        async def are_both_used():
            return len(await replicas_of(*questions)) == 2

        questions = [{"messages": [{"role": "user", "content": f"Question {number}"}]} for number in range(24)]
        await eventually(are_both_used)
        assert len(await replicas_of(*(one | {"prompt_cache_key": "mine"} for one in questions))) == 1
        turn = [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "And?"}]
        assert len(await replicas_of(*({"messages": DOCUMENT + turn * number} for number in range(6)))) == 1
