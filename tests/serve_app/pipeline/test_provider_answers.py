"""What a client gets and pays when a provider at its defaults answers oddly."""

import asyncio
import base64
from array import array
from contextlib import asynccontextmanager, closing

import pytest

from serve_app.api.openai.routes import WholeReply
from tests.support.fake_provider import HELLO, USAGE, chunk
from tests.support.scripted_provider import ScriptedProvider

PRICES = {"input_mtok": "1", "output_mtok": "2"}
NODES = pytest.mark.parametrize("node", ["head", "one"], ids=["its own gateway", "a peer"])


@pytest.fixture
def served(nodes):
    @asynccontextmanager
    async def serving(credit=None, **keys):
        with closing(ScriptedProvider()) as provider:
            async with nodes({"name": "m", "providers": [{"url": provider.url}], "prices": PRICES, **keys}) as n:
                yield n, await n.key("acme", credit), provider

    return serving


async def billed(n):
    usage = await n.usage("acme")
    return usage["input_tokens"], usage["output_tokens"], usage["charged_nanos"]


async def test_an_answer_that_was_given_up_is_a_failure_and_only_what_was_delivered_is_paid(served):
    async with served() as (n, key, provider):
        provider.answer = [chunk({"role": "assistant", "content": "Hel"}), chunk({}, "abort"), USAGE, "[DONE]"]
        whole = await n.chat("head", key)
        response = await n.call("head", "POST", "/v1/responses", key, json={"model": "m", "input": "Hi"})
        assert (whole.status_code, response.status_code, whole.json()["error"]["code"]) == (502, 502, "replica_failed")
        provider.answer[0] = chunk({"role": "assistant", "content": ""})
        streamed = await (await n.chat("head", key, stream=True)).aread()
        assert (b"replica_failed" in streamed, b"abort" in streamed, b"[DONE]" in streamed) == (True, False, False)
        assert (await billed(n))[2] == 0


@NODES
async def test_a_whole_answer_stands_however_its_connection_ends(served, node, monkeypatch):
    async def add_slowly(reply, chunks, add=WholeReply.add):
        await asyncio.sleep(0.1)
        await add(reply, chunks)

    monkeypatch.setattr(WholeReply, "add", add_slowly)
    monkeypatch.setattr("serve_app.common.streams._USAGE_WITHIN_S", 0.5)
    async with served() as (n, key, provider):
        for provider.answer in (HELLO, HELLO[:-1]):
            for provider.ending in ("drop", "hold"):
                answer = (await n.chat(node, key)).raise_for_status().json()
                assert (answer["choices"][0]["message"]["content"], answer["usage"]["total_tokens"]) == ("Hello", 9)
        assert (len(provider.asked), await billed(n)) == (4, (28, 8, 44_000))


async def test_the_bill_follows_the_counts_that_can_be_true_and_no_cache_shows(served):
    async def shown(**usage):
        provider.answer = [*HELLO[:2], USAGE | {"usage": usage}, "[DONE]"]
        return (await n.chat("head", key)).json()["usage"]

    async with served() as (n, key, provider):
        counted = await shown(prompt_tokens=5.0, completion_tokens=3.0, prompt_tokens_details={"cached_tokens": 4})
        assert counted == {"prompt_tokens": 5, "completion_tokens": 3, "total_tokens": 8}
        guessed = await shown(prompt_tokens=2_000_000_000, completion_tokens=None)
        assert (1 < guessed["prompt_tokens"] < 30, guessed["completion_tokens"]) == (True, 2)
        assert await billed(n) == (5 + guessed["prompt_tokens"], 5, 1000 * (15 + guessed["prompt_tokens"]))


async def test_a_prepaid_tenant_pays_in_full_for_more_than_was_held(served):
    async with served(credit="1", context=16) as (n, key, provider):
        provider.answer = [*HELLO[:2], USAGE | {"usage": {"prompt_tokens": 7, "completion_tokens": 200_000}}, "[DONE]"]
        (await n.chat("head", key, max_tokens=None)).raise_for_status()
        assert await billed(n) == (7, 200_000, 400_007_000)


async def test_a_field_that_the_provider_would_ignore_is_refused_before_it_is_asked(served):
    async with served() as (n, key, provider):
        refusal = await n.chat("head", key, guided_choice=["yes", "no"])
        assert (refusal.status_code, refusal.json()["error"]["param"], provider.asked) == (400, "guided_choice", [])


async def test_in_a_mixed_pool_it_goes_to_the_replica_that_honours_it(nodes):
    with closing(ScriptedProvider()) as plain, closing(ScriptedProvider()) as vllm:
        async with nodes({"name": "m", "providers": [{"url": plain.url}, {"url": vllm.url, "dialect": "vllm"}]}) as n:
            key = await n.key("acme")
            answers = await asyncio.gather(*(n.chat(node, key, bad_words=["a"]) for node in ("head", "one") * 5))
            assert ({answer.status_code for answer in answers}, plain.asked, len(vllm.asked)) == ({200}, [], 10)


@NODES
async def test_vectors_are_as_many_as_long_and_in_the_form_that_was_asked(served, node):
    async def embed(**fields):
        return await n.call(node, "POST", "/v1/embeddings", key, json={"model": "m", "input": ["a", "b"]} | fields)

    async with served(task="embed") as (n, key, provider):
        vectors = [[index + 0.5] * 40_000 for index in range(2)]
        data = [{"index": index, "embedding": vectors[index]} for index in (1, 0)]
        provider.answer = {"data": data, "usage": {"prompt_tokens": 2_000_000_000}}
        refusal = await embed(dimensions=128)
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "dimensions")
        assert ((await embed(input=["a", "b", "c"])).status_code, await billed(n)) == (502, (0, 0, 0))
        assert [item["embedding"] for item in (await embed(dimensions=40_000)).json()["data"]] == vectors
        packed = (await embed(encoding_format="base64")).json()["data"]
        assert [array("f", base64.b64decode(item["embedding"])).tolist() for item in packed] == vectors
        assert await billed(n) == (4, 0, 4000)


async def test_how_an_answer_ended_is_told_truly(served):
    async def ending(*events, **fields):
        provider.answer = [HELLO[0], *events, "[DONE]"]
        error = (answer := await n.chat("head", key, **fields)).json().get("error", {})
        return answer.status_code, error.get("param"), "None" in error.get("message", "")

    async with served() as (n, key, provider):
        failure = {"error": {"message": "Lost"}}
        assert await ending(chunk({}, "cancelled")) == await ending(failure) == (502, None, False)
        assert (await ending(*HELLO[1:3], n=2), (await billed(n))[2]) == ((400, "n", False), 0)
        assert (await ending(*HELLO[1:3], failure), (await billed(n))[2]) == ((200, None, False), 11_000)


async def test_tool_calls_stay_whole_and_apart_however_they_are_numbered(served):
    def delta(id, name, arguments, **index):
        return chunk({"tool_calls": [{"id": id, "function": {"name": name, "arguments": arguments}, **index}]})

    first, rest, second = ("1", "f", '{"a":'), (None, None, "{}}"), ("2", "g", "{}")
    async with served() as (n, key, provider):
        for deltas in (
            [delta(*first), delta(*rest), delta(*second)],
            [delta(*first, index=0), delta(*rest, index=0), delta(*second, index=0)],
            [delta(*first, index=1), delta(*second, index=2), delta("3", "f", "{}}", index=1)],
        ):
            provider.answer = [*deltas, chunk({}, "tool_calls"), "[DONE]"]
            calls = (await n.chat("head", key)).json()["choices"][0]["message"]["tool_calls"]
            response = await n.call("head", "POST", "/v1/responses", key, json={"model": "m", "input": "Hi"})
            for made in ([call["function"] for call in calls], response.json()["output"]):
                assert [(call["name"], call["arguments"]) for call in made] == [("f", '{"a":{}}'), ("g", "{}")]


async def test_vectors_need_no_numbers_but_none_may_be_empty_or_short(served):
    async def embed(*vectors, index=None):
        data = [{"index": index, "embedding": vector} for vector in vectors]
        provider.answer = {"data": data, "usage": {"total_tokens": 40}}
        answer = await n.call("head", "POST", "/v1/embeddings", key, json={"model": "m", "input": ["a", "b"]})
        return [item["embedding"] for item in answer.json()["data"]] if answer.is_success else answer.status_code

    async with served(task="embed") as (n, key, provider):
        assert await embed([1], [2]) == await embed([1], [2], index=0) == [[1], [2]]
        assert await embed([], []) == await embed([1, 2], [3]) == await embed([1], [2], index=1) == 502
        assert await billed(n) == (80, 0, 80_000)
