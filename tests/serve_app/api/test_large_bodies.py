"""Large requests through a real gateway and its worker processes."""

import asyncio
import json
from contextlib import closing

import orjson

from tests.support.scripted_provider import ScriptedProvider
from tests.support.waiting import eventually

MIB = 1 << 20


def saying(size):
    return [{"role": "user", "content": "x" * size}]


async def test_a_large_body_is_never_parsed_in_the_gateway_and_arrives_whole_or_is_refused_by_name(nodes, monkeypatch):
    def loads(content, loads=orjson.loads):
        assert len(content) < MIB
        return loads(content)

    async def post(path, content):
        return await n.call("head", "POST", path, key, content=content)

    monkeypatch.setattr(orjson, "loads", loads)
    turn = [{"role": "user", "content": 'Read {"a": [1, 2]} 😀 ' * 40}, {"role": "assistant", "content": "Done."}]
    with closing(ScriptedProvider()) as provider:
        async with nodes({"name": "m", "providers": [{"url": provider.url}]}) as n:
            key, talk = await n.key("acme"), turn * 2500
            for path, field in (("/v1/chat/completions", "messages"), ("/v1/responses", "input")):
                (await post(path, json.dumps({"model": "m", field: talk}))).raise_for_status()
                assert provider.asked.pop()["messages"] == talk
            for times, status, said in ((900_000, 400, "messages[0]"), (4_000_000, 413, "1000000 values")):
                refusal = await post("/v1/chat/completions", b'{"model": "m", "messages": [%b1]}' % (b"1," * times))
                assert (refusal.status_code, said in refusal.json()["error"]["message"]) == (status, True)
            refusal = await post("/api/v1/quotes", b'{"keys": [%b1]}' % (b"1," * 30_000))
            assert (refusal.status_code, "4096 values" in refusal.text) == (413, True)


async def test_pending_bytes_are_bounded_for_each_tenant_and_in_all_and_come_back(nodes):
    async def outcome(key, size=MIB):
        answer = await n.chat("head", key, messages=saying(size))
        return answer.json()["error"]["message"][:12] if answer.status_code == 429 else answer.status_code

    async def start(key):
        body = {"model": "stuck", "input": saying(MIB), "background": True}
        return (await n.call("head", "POST", "/v1/responses", key, json=body)).raise_for_status().json()["id"]

    limits = {"max_body": 2 * MIB, "tenant_pending_bytes": 2.5 * MIB, "pending_bytes": 3.5 * MIB}
    with closing(ScriptedProvider()) as provider, closing(ScriptedProvider()) as stuck:
        stuck.answer, stuck.ending = stuck.answer[:1], "hold"
        models = [{"name": name, "providers": [{"url": one.url}]} for name, one in (("m", provider), ("stuck", stuck))]
        async with nodes(*models, gateway=limits) as n:
            acme, rival = await n.key("acme"), await n.key("rival")
            runs = await asyncio.gather(start(acme), start(acme))
            assert [await outcome(acme), await outcome(acme, 100), await outcome(rival)] == ["Your tenant'", 200, 200]
            await start(rival)
            assert [await outcome(rival), await outcome(rival, 100)] == ["All tenants'", 200]
            await n.call("head", "POST", f"/v1/responses/{runs[0]}/cancel", acme)

            async def is_taken():
                return await outcome(acme) == 200

            await eventually(is_taken)
