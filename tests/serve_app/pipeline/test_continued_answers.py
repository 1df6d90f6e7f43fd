"""Answers that are preempted or broken off, as the `openai` client sees them."""

import asyncio

import openai
import pytest

from tests.support.chats import ENDLESS, LONG, QUICK, book, chat, client, simulated, whole
from tests.support.crashes import kill, kill_engine, running
from tests.support.nodes import NODES
from tests.support.waiting import eventually


@pytest.mark.parametrize("replicas", [1, 2])
async def test_a_stream_outlives_its_engine_twice_and_is_billed_once(nodes, replicas):
    async with nodes(simulated(min_replicas=replicas)) as n:
        acme = client(n, await n.key("acme", "1"))
        reading = asyncio.create_task(whole(await chat(acme, stream=True, stream_options={"include_usage": True})))
        for _ in range(2):
            await kill_engine(n)
        text, (usage,) = await reading
        billed = await n.usage("acme")
        plain = await chat(acme)

        assert (text, usage) == (plain.choices[0].message.content, plain.usage)
        assert (billed["requests"], billed["charged_nanos"]) == (1, 1000 * usage.prompt_tokens + 2000 * LONG)
        assert n.metric("interruptions_total", "failure") == 2
        assert n.metric("repeated_prefill_tokens_total") >= 2 * usage.prompt_tokens + 15
        assert not running(n)


async def test_so_do_whole_answers_completions_responses_and_background_runs(nodes):
    async with nodes(simulated(slots=8)) as n:
        acme = client(n, await n.key("acme"))
        respond = {"model": "m", "input": "Hi", "max_output_tokens": LONG}

        async def whole_chat(**fields):
            return [choice.message.content for choice in (await chat(acme, **fields)).choices]

        async def completion():
            return (await acme.completions.create(model="m", prompt="Hi", max_tokens=LONG)).choices[0].text

        async def streamed_response():
            events = [event async for event in await acme.responses.create(**respond, stream=True)]
            assert [event.sequence_number for event in events] == list(range(len(events)))
            return [event.delta for event in events if event.type == "response.output_text.delta"]

        async def in_background(**fields):
            async def result():
                response = await acme.responses.retrieve(queued.id)
                return response.status == "incomplete" and (response.output_text, response.usage.output_tokens)

            queued = await acme.responses.create(**respond, background=True, **fields)
            return await eventually(result)

        def ask_all():
            from_the_start = whole_chat(n=2), in_background(extra_headers={"x-slotbook-continuation": "off"})
            return asyncio.gather(whole_chat(), completion(), streamed_response(), in_background(), *from_the_start)

        interrupted = ask_all()
        await kill_engine(n, requests=6)
        assert await interrupted == await ask_all()
        assert (await n.usage("acme"))["output_tokens"] == 14 * LONG


async def test_a_stream_that_cannot_be_continued_ends_with_an_error(nodes):
    async with nodes(simulated(min_replicas=2)) as n:
        acme = client(n, await n.key("acme"))
        for fields in ({"seed": 1}, {"extra_headers": {"x-slotbook-continuation": "Off"}}):
            stream = await chat(acme, max_tokens=ENDLESS, stream=True, **fields)
            await kill_engine(n)
            with pytest.raises(openai.APIError, match="broke off"):
                await whole(stream)


async def test_comments_hold_the_connection_until_the_replicas_gateway_is_back_or_the_wait_is_over(nodes):
    async with nodes(simulated(), gateway={"resume_timeout": "6s"}) as n:
        key = await n.key("acme")
        stream = await n.chat("head", key, ENDLESS, stream=True)
        node, lines = stream.headers["x-slotbook-replica"].removeprefix("m@gpu-"), stream.aiter_lines()

        async def until(start):
            return await anext(line async for line in lines if line.startswith(start))

        await n.stop(node)
        await until(": paused")
        n.start(node)
        assert "content" in await until("data")
        await n.stop(node)
        assert "resume_timeout" in await until('data: {"error')
        assert (await n.usage("acme"))["requests"] == 1


async def test_a_request_that_keeps_crashing_engines_is_failed_and_then_refused_by_every_gateway(nodes):
    async with nodes(simulated()) as n:
        acme = client(n, key := await n.key("acme"))
        poison = asyncio.create_task(chat(acme, max_tokens=ENDLESS))
        for _ in range(4):
            await kill_engine(n)
        for attempt in (poison, *(chat(client(n, key, node), max_tokens=ENDLESS) for node in NODES)):
            with pytest.raises(openai.InternalServerError) as refused:
                await attempt
            assert (refused.value.code, refused.value.response.headers["x-should-retry"]) == (
                "request_suspected",
                "false",
            )
        assert (await chat(acme, max_tokens=3)).usage.completion_tokens == 3
        assert (await n.usage("acme"))["charged_nanos"] < 20_000


async def test_time_lost_under_a_booking_is_on_its_statement(nodes):
    async with nodes(simulated()) as n:
        booking = await book(n, key := await n.key("acme"))
        stream = await chat(client(n, key), stream=True)
        await kill(n, stream.response.headers["x-slotbook-replica"])
        assert len((await whole(stream))[0].split()) == LONG
        statement = (await n.call("head", "GET", f"{booking}/statement", key)).json()
        delivered = statement["delivered"]
        assert (delivered["interrupted_requests"], delivered["output_tokens"], statement["overrun_nanos"]) == (
            1,
            LONG,
            0,
        )
        assert delivered["interrupted_s"] >= 0.5  # A restart takes at least this long.


@pytest.mark.parametrize(
    ("terms", "preempted"), [({"kind": "seat", "tokens_per_s": 1, "streams": 2}, 2), ({"lend": True}, 3)]
)
async def test_an_idle_booking_is_lent_and_has_its_capacity_back_at_once(nodes, terms, preempted):
    async with nodes(simulated(slots=3), gateway=QUICK) as n:
        await n.call("head", "POST", "/api/v1/nodes/two/drain", json={})
        await book(n, owner := await n.key("owner"), **terms)
        key = await n.key("acme")
        borrowed = [await chat(client(n, key, node), stream=True) for node in NODES]
        reading = asyncio.gather(*map(whole, borrowed))

        answer = await n.chat("head", owner)
        assert (answer.headers["x-slotbook-tier"] != "spot", answer.headers["x-slotbook-queue-reason"]) == (
            True,
            "none",
        )
        texts = {text for text, _ in await reading}
        assert (await n.usage("acme"))["output_tokens"] == 3 * LONG
        assert texts == {(await chat(client(n, key))).choices[0].message.content}
        assert n.metric("interruptions_total", "lending") == preempted


async def streams_on_two_replicas(n, key):
    """Returns None if both went to one replica, as they do while the other is still loading."""
    streams = [await n.chat("head", key, ENDLESS, stream=True) for _ in range(2)]
    if len({stream.headers["x-slotbook-replica"] for stream in streams}) == 2:
        return streams
    for stream in streams:
        await stream.aclose()
    await eventually(lambda: not running(n))
    return None


@pytest.mark.parametrize("cause", ["booking", "drain"])
async def test_streams_move_off_a_device_that_is_being_cleared(nodes, cause):
    async with nodes(simulated(slots=2, min_replicas=2), gateway=QUICK) as n:
        key = await n.key("acme")
        streams = await eventually(lambda: streams_on_two_replicas(n, key))

        async def read(stream):
            return [line async for line in stream.aiter_lines() if "error" in line]

        readers = [asyncio.create_task(read(stream)) for stream in streams]
        if cause == "booking":
            await book(n, await n.key("owner"))
        else:
            (await n.call("head", "POST", "/api/v1/nodes/two/drain", json={})).raise_for_status()
        await eventually(lambda: [t for t in running(n) if t.is_resumed and t.progress.tokens])
        assert (len(running(n)), len({request.replica.id for request in running(n)})) == (2, 1)
        assert ([reader.done() for reader in readers], n.metric("interruptions_total", cause)) == (
            [False] * 2,
            1,
        )
        for reader, stream in zip(readers, streams, strict=True):
            reader.cancel()
            await stream.aclose()


async def test_a_stream_that_outlasts_a_drain_waits_for_the_next_replica_and_has_crashed_nothing(nodes):
    async with nodes(simulated(), gateway=QUICK) as n:
        await n.call("head", "POST", "/api/v1/nodes/two/drain", json={})
        reader = asyncio.create_task(chat(client(n, await n.key("acme")), max_tokens=ENDLESS))
        await eventually(lambda: [request for request in running(n) if request.progress.tokens])
        (await n.call("head", "POST", "/api/v1/models/m/unload")).raise_for_status()
        await eventually(lambda: [t for t in running(n) if t.is_resumed and t.progress.tokens])
        assert [n.metric("interruptions_total", cause) for cause in ("drain", "failure")] == [1, 0]
        reader.cancel()


AGENT = {"tools": [{"type": "function", "function": {"name": "write"}}], "max_tokens": ENDLESS}


def agent_model(**keys):
    """Its reasoning, its text and each call take 100 to 300 tokens."""
    args = ["--step-ms", "2", "--sequence-ms", "0", "--part-tokens", "200"]
    return simulated(args=args, reasoning_parser="qwen3", tool_parser="hermes", **keys)


async def agent_turn(stream):
    deltas = [choice.delta.to_dict() for chunk in [chunk async for chunk in stream] for choice in chunk.choices]
    said = ["".join(delta.get(name) or "" for delta in deltas) for name in ("reasoning_content", "content")]
    return *said, [call["function"] for delta in deltas for call in delta.get("tool_calls") or ()]


async def test_an_agents_turn_outlives_a_crash_and_a_preemption_and_is_billed_once(nodes):
    async with nodes(agent_model(slots=1), gateway=QUICK) as n:
        await n.call("head", "POST", "/api/v1/nodes/two/drain", json={})
        plain = await agent_turn(await chat(client(n, await n.key("plain")), stream=True, **AGENT))
        before_call = len(f"{plain[0]} {plain[1]}".split())
        acme = client(n, await n.key("acme"))
        crashed = asyncio.create_task(agent_turn(await chat(acme, stream=True, **AGENT)))
        await kill_engine(n)
        assert await crashed == plain

        await book(n, owner := await n.key("owner"), lend=True)
        borrowed = asyncio.create_task(agent_turn(await chat(acme, stream=True, **AGENT)))
        await eventually(lambda: [request for request in running(n) if request.progress.tokens > before_call + 5])
        await n.chat("head", owner)
        assert (await borrowed, n.metric("interruptions_total", "lending")) == (plain, 1)
        once, twice = await n.usage("plain"), await n.usage("acme")
        assert (bool(plain[2]), twice["output_tokens"]) == (True, 2 * once["output_tokens"])


async def test_a_run_that_fails_is_not_charged_for_the_call_that_its_client_never_got(nodes):
    args = ["--step-ms", "4", "--part-tokens", "50000"]
    async with nodes(simulated(args=args, tool_parser="hermes"), gateway={"run_timeout": "4s"}) as n:
        acme = client(n, await n.key("acme", "1"))
        await chat(acme, max_tokens=1)  # The model is then loaded.
        before = await n.usage("acme")
        with pytest.raises(openai.APIError, match="time limit"):
            await agent_turn(await chat(acme, stream=True, tool_choice="required", **AGENT))
        after = await n.usage("acme")
        assert [after[name] - before[name] for name in ("requests", "output_tokens", "charged_nanos")] == [1, 0, 0]
