"""What an engine that Slotbook started is told of each request, and what the scheduler hears of its KV cache."""

import orjson
import pytest

from serve_app.routing.upstreams import Upstreams
from tests.support.builders import model
from tests.support.chats import PRICES, QUICK, book, chat, client
from tests.support.nodes import NODES
from tests.support.waiting import eventually

SEAT = {"kind": "seat", "tokens_per_s": 1, "prompt_tokens": 100, "requests_per_minute": 10}


@pytest.fixture
def sent(monkeypatch):
    """Records the headers and the body of each request to a replica."""
    requests, send = [], Upstreams._request

    def record(upstreams, replica, method, url, headers, body=b""):
        requests.append((headers, body))
        return send(upstreams, replica, method, url, headers, body)

    monkeypatch.setattr(Upstreams, "_request", record)
    return requests


async def priorities(n, sent, key, words=1, node="head"):
    """Asks for the first place in both of vLLM's ways, and returns the tier and what the engine was told."""
    messages, asking = [{"role": "user", "content": "mine " * words}], client(n, key, node).with_raw_response
    pushy = {"extra_body": {"priority": -9}, "extra_headers": {"x-vllm-priority": "-9"}}
    answer = await chat(asking, messages=messages, max_tokens=2, **pushy)
    headers, body = next(request for request in reversed(sent) if b"mine " in request[1])
    assert "x-vllm-priority" not in map(str.lower, headers)
    assert body.count(b'"priority"') <= 1
    return answer.headers["x-slotbook-tier"], orjson.loads(body).get("priority")


async def test_an_engine_takes_seats_then_their_overflow_then_spot_whatever_the_client_asks(nodes, sent):
    async with nodes(model(context=2048, max_replicas=1, prices=PRICES), gateway=QUICK) as n:
        seated, other = await n.key("acme"), await n.key("other")
        await book(n, seated, **SEAT)
        for node in NODES:
            assert await priorities(n, sent, seated, node=node) == ("seat", 0)
            assert await priorities(n, sent, seated, 1000, node) == ("spot", 1)
            assert await priorities(n, sent, other, node=node) == ("spot", 2)


async def test_an_engine_without_priorities_is_sent_none(nodes, sent):
    async with nodes(model(args=["--scheduling-policy", "fcfs"]), gateway=QUICK) as n:
        assert await priorities(n, sent, await n.key("acme")) == ("spot", None)


async def test_the_scheduler_learns_that_streams_with_one_prefix_hold_it_only_once(nodes):
    async with nodes(model(context=4096, max_replicas=1, prices=PRICES), gateway=QUICK) as n:
        await book(n, await n.key("acme"), **SEAT)
        asking, messages = client(n, await n.key("other")), [{"role": "user", "content": "same " * 1000}]
        replicas = [r for g in n.gateways.values() for pool in g.dispatcher.pools.values() for r in pool.replicas]
        await chat(asking, messages=messages)  # From this the gateway learns the prompt's true length.
        streams = [await chat(asking, messages=messages, max_tokens=3000, stream=True) for _ in range(2)]
        await eventually(lambda: any(-1100 < replica.kv_correction < -900 for replica in replicas))
        for stream in streams:
            await stream.close()
