"""Conversations that go on from stored responses, through real gateways."""

import json
from contextlib import asynccontextmanager, closing
from datetime import timedelta

import pytest

from cluster.ledger.stores import Folder
from tests.support.fake_provider import HELLO, USAGE, chunk
from tests.support.nodes import NODES
from tests.support.responses import CLOCK, check
from tests.support.scripted_provider import ScriptedProvider
from tests.support.waiting import eventually


class Talk:
    """One tenant's requests, each through the next gateway unless `through` names one."""

    def __init__(self, nodes, provider, key, folder):
        self.nodes, self.provider, self.key, self.folder = nodes, provider, key, folder
        self.through, self._calls = None, 0

    def request(self, method, path="", key=None, **keywords):
        self._calls += 1
        node = self.through or NODES[self._calls % len(NODES)]
        return self.nodes.request(node, method, f"/v1/responses{path}", key or self.key, **keywords)

    async def call(self, *arguments, **keywords):
        return await self.nodes.http.send(self.request(*arguments, **keywords))

    async def post(self, input="Hi", after=None, key=None, **fields):
        body = {"model": "m", "input": input, "previous_response_id": after and after["id"], **fields}
        return await self.call("POST", key=key, json=body)

    async def say(self, *arguments, **fields):
        answer = (await self.post(*arguments, **fields)).raise_for_status()
        return events_in(answer.text)[-1]["response"] if fields.get("stream") else answer.json()

    async def refusal(self, *arguments, **fields):
        answer = await self.post(*arguments, **fields)
        return answer.status_code, answer.json()["error"]["code"], answer.json()["error"]["param"]

    def heard(self):
        """Returns the texts of the last request that reached the provider."""
        return [message["content"] for message in self.provider.asked[-1]["messages"]]

    def on_disk(self):
        return b"".join(file.read_bytes() for file in self.folder.glob("resp_*"))

    def stored_ids(self):
        return {file.name.partition(".")[0] for file in self.folder.glob("resp_*")}


def events_in(text):
    return [json.loads(line.removeprefix("data: ")) for line in text.splitlines() if line.startswith("data: ")]


def reference_to(item):
    return {"type": "item_reference", "id": item["id"]}


@pytest.fixture
def talking(nodes, paths):
    @asynccontextmanager
    async def talking(**gateway):
        with closing(ScriptedProvider()) as provider:
            async with nodes({"name": "m", "providers": [{"url": provider.url}]}, gateway=gateway) as n:
                yield Talk(n, provider, await n.key("acme"), paths.background_runs)

    return talking


async def test_a_follow_up_through_another_gateway_has_all_of_the_conversation_but_its_instructions(talking):
    async with talking() as talk:
        made = {"index": 0, "id": "c1", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
        talk.provider.answer = [chunk({"reasoning_content": "Hm."}), chunk({"tool_calls": [made]}, "tool_calls"), USAGE]
        first = await talk.say("When?", instructions="Old.", tools=[CLOCK], stream=True)
        talk.provider.answer = HELLO
        result = [{"type": "function_call_output", "call_id": "c1", "output": "Noon."}]
        second = await talk.say(result, first, instructions="New.")
        call = {"id": "c1", "type": "function", "function": made["function"]}
        assert talk.provider.asked[-1]["messages"] == [
            {"role": "system", "content": "New."},
            {"role": "user", "content": "When?"},
            {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c1", "content": "Noon."},
        ]
        assert (second["previous_response_id"], (await talk.call("GET", f"/{first['id']}")).json()) == (
            first["id"],
            first,
        )

        *_, ran = events_in((await talk.post("Later.", second, background=True, stream=True)).text)
        await talk.say("And?", ran["response"])
        assert talk.heard() == ["When?", None, "Noon.", "Hello", "Later.", "Hello", "And?"]
        await talk.say("A branch.", second, store=False)
        assert talk.heard() == ["When?", None, "Noon.", "Hello", "A branch."]

        items = [{"role": "user", "content": "When?"}, *map(reference_to, first["output"]), *result]
        referring = await talk.say([*items, {"id": second["output"][0]["id"]}, {"role": "user", "content": "So?"}])
        assert talk.provider.asked[-1]["messages"][1]["reasoning_content"] == "Hm."
        for response in (first, second):
            assert (await talk.call("DELETE", f"/{response['id']}")).json()["deleted"]
        await talk.say("Well?", referring)
        assert talk.heard() == ["When?", None, "Noon.", "Hello", "So?", "Hello", "Well?"]


async def test_only_its_tenant_can_use_a_response_and_only_until_it_is_deleted(talking):
    no_previous, no_item = (
        (400, "previous_response_not_found", "previous_response_id"),
        (404, "item_not_found", "input[0]"),
    )
    async with talking() as talk:
        rival, student = await talk.nodes.key("rival"), await talk.nodes.key("acme", concurrency=1)
        await talk.say("unkept-secret", store=False)
        assert talk.on_disk() == b""
        response = await talk.say("kept-secret")
        items = [reference_to(response["output"][0])]
        for key, refusals in ((rival, [no_previous, no_item]), (student, [(403, "wrong_key", None)] * 2)):
            assert [await talk.refusal(after=response, key=key), await talk.refusal(items, key=key)] == refusals
        assert await talk.refusal(items * 2) == (400, "invalid_value", "input[1]")
        for unknown in (items[0]["id"] + "1", "msg_openai", "../x"):
            assert await talk.refusal([{"id": unknown}]) == no_item
        assert await talk.refusal(after={"id": "../ledger/x"}) == no_previous

        assert b"kept-secret" in talk.on_disk()
        await talk.call("DELETE", f"/{response['id']}")
        assert [await talk.refusal(after=response), await talk.refusal(items), talk.on_disk()] == [
            no_previous,
            no_item,
            b"",
        ]


async def test_the_operator_can_turn_storage_off(talking):
    async with talking() as talk:
        await talk.say()
        assert talk.on_disk()
    async with talking(stored_responses=0) as talk:
        await eventually(lambda: not talk.stored_ids())
        response = await talk.say(store=True)
        assert (response["store"], talk.on_disk()) == (False, b"")
        assert "Only background runs are kept" in (await talk.post(after=response)).text


async def test_a_long_chain_takes_little_space_and_few_reads(talking, monkeypatch):
    reads, read = [], Folder.read
    monkeypatch.setattr(Folder, "read", lambda self, name: reads.append(name) or read(self, name))
    async with talking() as talk:
        response, said = None, []
        for turn in range(32):
            reads.clear()
            response = await talk.say(text := f"turn-{turn}.", response)
            assert talk.heard() == [*said, text]
            assert sum(name.startswith("resp_") for name in reads) <= 6
            said += [text, "Hello"]
        assert talk.on_disk().count(b"turn-") <= 32 * 5  # Whole copies would hold 528.


async def test_a_conversation_goes_on_in_a_full_store_and_outlives_its_start(talking, monkeypatch):
    async with talking(stored_responses=5) as talk:
        talk.through, response = "head", None
        quiet = await talk.say(key=await talk.nodes.key("acme"))
        for turn in range(12):
            response = await talk.say(str(turn), response)
        assert (talk.heard()[::2], response["store"]) == (list(map(str, range(12))), True)
        await eventually(lambda: len(talk.stored_ids()) == 5)
        assert quiet["id"] in talk.stored_ids()

    async with talking() as talk:
        talk.through, response, gateway = "head", None, talk.nodes.gateways["head"]
        now = type(gateway.clock).__call__
        for turn in range(8):
            ahead = timedelta(hours=22 * turn)
            monkeypatch.setattr(
                type(gateway.clock), "__call__", lambda self, ahead=ahead: now(self) + ahead * (self is gateway.clock)
            )
            response = await talk.say(str(turn), response)
        assert talk.heard()[::2] == list(map(str, range(8)))


async def test_what_a_request_refers_to_counts_toward_the_limit_on_its_body(talking):
    async with talking(max_body=4096) as talk:
        response = await talk.say("x" * 3000)
        assert await talk.refusal("x" * 3000, response) == (413, "body_too_large", None)


@pytest.mark.parametrize("stream", [False, True])
async def test_an_answer_that_cannot_be_stored_is_still_given_and_says_so(talking, stream):
    async with talking() as talk:
        talk.folder.write_text("A file is in the folder's way.")
        response = await talk.say(stream=stream)
        assert (response["status"], response["store"]) == ("completed", False)


@pytest.mark.parametrize("is_cancelled", [False, True], ids=["it disconnects", "Serve cancels its task"])
async def test_the_part_of_an_answer_that_was_shown_before_its_client_left_can_be_referred_to(talking, is_cancelled):
    async with talking() as talk:
        talk.through = "head"
        talk.provider.answer, talk.provider.ending = HELLO[:1], "hold"
        request = talk.request("POST", json={"model": "m", "input": "Hi", "stream": True})
        stream = await talk.nodes.http.send(request, stream=True)
        async for line in stream.aiter_lines():
            if '"response.output_text.delta"' in line:
                for task in talk.nodes.servers["head"][0].server_state.tasks if is_cancelled else ():
                    task.cancel()
                break
        await stream.aclose()
        await eventually(lambda: list(talk.folder.glob("*.result")))
        talk.provider.answer, talk.provider.ending = HELLO, "close"
        await talk.say([{"id": events_in(line)[0]["item_id"]}, {"role": "user", "content": "Go on."}])
        assert talk.heard() == ["Hel", "Go on."]


async def test_a_compaction_stands_in_for_its_conversation_and_keeps_the_developers_words(talking):
    async def compact(**fields):
        return await talk.call("POST", "/compact", json={"model": "m", **fields})

    async with talking() as talk:
        response = await talk.say([{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Hi"}])
        talk.provider.answer = [chunk({"reasoning_content": "Hm."}), chunk({"content": "We met."}, "stop"), USAGE]
        compacted = (await compact(previous_response_id=response["id"])).json()
        assert (talk.heard()[:3], talk.stored_ids()) == (["Be brief.", "Hi", "Hello"], {response["id"]})
        assert (compacted["object"], compacted["usage"]["total_tokens"]) == ("response.compaction", 9)
        await talk.say(compacted["output"])
        assert talk.heard() == ["Be brief.", "This is a summary of the conversation so far:\n\nWe met."]

        for said, finish, code in (("We", "length", "context_length_exceeded"), ("", "stop", "replica_failed")):
            talk.provider.answer = [chunk({"content": said}, finish), USAGE]
            assert (await compact(input="Hi")).json()["error"]["code"] == code
        assert (await compact()).json()["error"]["param"] == "input"
        assert await talk.refusal([{"type": "compaction", "encrypted_content": "gAA"}]) == (
            400,
            "invalid_value",
            "input[0]",
        )


async def test_reasoning_has_events_that_only_openai_defines_only_for_its_sdks_or_when_asked_for(talking):
    async def deltas(**fields):
        answer = await talk.post(stream=True, **fields)
        check(events := events_in(answer.text))
        assert events[-1]["response"]["output"][0]["content"][0]["text"] == "Hm."
        return [event["type"].split(".")[1] for event in events if event.get("delta") == "Hm."]

    async with talking() as talk:
        talk.provider.answer = [chunk({"reasoning_content": "Hm."}), *HELLO]
        assert await deltas() == []
        assert await deltas(reasoning={"effort": "low"}) == ["reasoning_text"]
        assert await deltas(reasoning={"summary": "auto"}) == ["reasoning_summary_text"]
        talk.nodes.http.headers["x-stainless-lang"] = "python"
        assert await deltas() == ["reasoning_text"]


async def test_a_refusal_of_the_chat_names_the_field_that_the_client_sent(talking):
    image = {"type": "input_image", "image_url": "http://127.0.0.1/x.png"}
    async with talking() as talk:
        assert await talk.refusal([{"role": "user", "content": [image]}]) == (400, "media_url_refused", "input")


async def test_hosted_tools_are_named_in_a_header(talking):
    tools = [{"type": "web_search"}, CLOCK, {"type": "mcp", "server_label": "a"}, {"type": "mcp", "server_label": "b"}]
    async with talking() as talk:
        for how in ({}, {"stream": True}, {"background": True}):
            assert (await talk.post(tools=tools, **how)).headers["x-slotbook-dropped-tools"] == "mcp, web_search"
        assert [tool["function"]["name"] for tool in talk.provider.asked[0]["tools"]] == ["clock"]
        assert "x-slotbook-dropped-tools" not in (await talk.post(tools=[CLOCK])).headers


@pytest.mark.parametrize("background", [False, True])
async def test_a_silent_stream_repeats_its_status_as_an_event(talking, monkeypatch, background):
    monkeypatch.setattr("serve_app.pipeline.run.KEEP_ALIVE_S", 0.02)
    async with talking() as talk:
        talk.provider.answer, talk.provider.ending = HELLO[:1], "hold"
        request = talk.request("POST", json={"model": "m", "input": "Hi", "stream": True, "background": background})
        stream, events = await talk.nodes.http.send(request, stream=True), []
        async for line in stream.aiter_lines():
            events += events_in(line)
            if sum(bool(event.get("response", {}).get("output")) for event in events) == 2:
                break
        await stream.aclose()
        check(events)
        assert [event["type"] for event in events[-2:]] == ["response.in_progress"] * 2
