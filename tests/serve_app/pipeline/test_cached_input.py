"""Cached input is cheaper, and is counted wherever tokens are, but only if the cache is the tenant's own."""

import csv
from contextlib import closing

import pytest

from cluster.config.models import ModelConfig, ModelPrices
from cluster.protocol.snapshot import TokenPrices
from tests.support.builders import model
from tests.support.chats import book, chat, client
from tests.support.fake_provider import HELLO, USAGE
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
            heading, *rows = csv.reader((await n.call("head", "GET", f"/api/v1/{name}?format=csv")).text.splitlines())
            assert (heading[-1], sum(int(row[-1]) for row in rows)) == ("cached_input_tokens", cached)

        path = await book(n, key)
        await chat(acme, messages=DOCUMENT, max_tokens=3)
        await billed(n, "acme", 3)
        statement = (await n.call("head", "GET", f"{path}/statement")).json()
        assert statement["delivered"]["cached_input_tokens"] == cached
        assert f"{cached} of the {again.prompt_tokens:,} input tokens were cached." in statement["summary"]


async def test_a_hit_in_a_cache_that_tenants_share_is_neither_shown_nor_cheaper(nodes):
    with closing(ScriptedProvider()) as provider:
        hit = USAGE | {"usage": USAGE["usage"] | {"prompt_tokens_details": {"cached_tokens": 4}}}
        provider.answer = [hit if event == USAGE else event for event in HELLO]
        async with nodes(ModelConfig(name="m", providers=[{"url": provider.url}], prices=PRICES)) as n:
            usage = (await chat(client(n, await n.key("acme")))).usage
            report = await billed(n, "acme", 1)
            assert not (usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens)
            assert (report["cached_input_tokens"], report["charged_nanos"]) == (0, 7 * 1000 + 2 * 2000)
