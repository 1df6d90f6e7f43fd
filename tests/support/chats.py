"""Chats through the `nodes` fixture, as the `openai` client sees them, and the bookings that they run under."""

import openai

from tests.support.builders import model
from tests.support.server import HI
from tests.support.waiting import PATIENCE_S, eventually

PRICES = {"input_mtok": "1", "output_mtok": "2", "seat_tok_s_hour": "0.01"}
LONG, ENDLESS = 600, 90_000
QUICK = {"lend_after": "200ms", "drain_timeout": "1s"}


def simulated(args=("--step-ms", "4", "--sequence-ms", "0"), **keys):
    return model("m", args=list(args), context=100_000, prices=PRICES, **keys)


def client(n, key, node="head", **keywords):
    url, http = f"{n.urls[node]}/v1", n.http
    return openai.AsyncOpenAI(
        base_url=url, api_key=key, max_retries=0, timeout=PATIENCE_S, http_client=http, **keywords
    )


def chat(client, **fields):
    return client.chat.completions.create(**{"model": "m", "messages": HI, "max_tokens": LONG} | fields)


async def whole(stream):
    chunks = [chunk async for chunk in stream]
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert len({(chunk.id, chunk.created, chunk.object) for chunk in chunks}) == 1
    assert [choice.delta.role for choice in choices if choice.delta.role] == ["assistant"]
    assert [bool(choice.finish_reason) for choice in choices] == [False] * (len(choices) - 1) + [True]
    assert not any("token_ids" in chunk.to_json() for chunk in chunks)
    return "".join(choice.delta.content or "" for choice in choices), [c.usage for c in chunks if c.usage]


async def book(n, key, **terms):
    async def made():
        body = {"model": "m", "duration": "10m", **terms}
        return (await n.call("head", "POST", "/api/v1/bookings", key, json=body)).json().get("id")

    async def is_active():
        return (await n.call("head", "GET", path, key)).json()["state"] == "active"

    path = f"/api/v1/bookings/{await eventually(made)}"
    await eventually(is_active)
    return path
