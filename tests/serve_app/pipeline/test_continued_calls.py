"""Answers with reasoning, tool calls or a constraint, broken off at every token, from engines of several kinds."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest

from cluster.common.errors import ReplicaFailed
from cluster.engines.simulator.answers import SimulatedRequest, SimulatedResponse
from cluster.engines.simulator.markup import Habits
from serve_app.pipeline import held_back
from tests.support.cuts import CutChat
from tests.support.pools import replica

VLLM = replica(weights_id="w", context=4096)
OPENAI = replace(replica(is_provider=True), dialect="openai")
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("read", "write")]
AGENT = {"tools": TOOLS, "messages": [{"role": "user", "content": "Start"}]}
JSON = {"response_format": {"type": "json_object"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def simulator(*, reasons=True, weights="", ignoring=()):
    def engine(path, body):
        request = SimulatedRequest(**{name: value for name, value in body.items() if name not in ignoring})
        answer = SimulatedResponse.plan(request, 4096, weights, Habits(reasons, calls_tools=True, part_tokens=3))
        (choice,) = answer.choices
        return 200, [
            *answer.opening(),
            *(answer.next_token(choice) for _ in range(choice.length)),
            answer.closing(None),
        ]

    return engine


def changed(engine, change):
    """Returns an engine whose events from the second attempt on have been through `change`."""
    asked = []

    def later_changed(path, body):
        asked.append(body)
        status, events = engine(path, body)
        return change(body, events) if len(asked) > 1 else (status, events)

    return later_changed


async def unbroken(engine, on=VLLM, **fields):
    chat = CutChat(engine, on, **fields)
    return await chat.run(), chat.events


def events_up_to(name):
    """Counts the events of the agent's answer, up to the first that has this field."""
    _, events = simulator()("chat/completions", {"model": "m", **AGENT})
    return next(count for count, event in enumerate(events, 1) if event["choices"][0]["delta"].get(name))


IN_REASONING, IN_CONTENT, IN_CALL = map(events_up_to, ("reasoning", "content", "tool_calls"))


@pytest.mark.parametrize("reasons", [True, False])
@pytest.mark.parametrize("ignoring", [(), ("kv_transfer_params",)], ids=["today's vLLM", "an older vLLM"])
@pytest.mark.parametrize(
    "fields",
    [
        *({}, AGENT, JSON, AGENT | JSON, AGENT | {"tool_choice": "required"}, AGENT | {"stop": ["never", "zephyr"]}),
        *(AGENT | {"max_tokens": 17}, AGENT | {"messages": [{"role": "user", "content": [IMAGE]}]}),
    ],
)
async def test_wherever_it_is_cut_once_or_twice_the_client_gets_and_pays_for_the_unbroken_answer(
    reasons, ignoring, fields
):
    engine = simulator(reasons=reasons, ignoring=ignoring)
    expected, events = await unbroken(engine, **fields)
    for cut in range(events):
        for cuts in ([cut], [cut, 1 + cut % 5]):
            assert await CutChat(engine, VLLM, **fields).run(*cuts) == expected, cuts


async def test_reasoning_and_text_stream_and_calls_come_whole_at_the_end_though_their_tokens_are_timed():
    outcome = await (chat := CutChat(simulator(), VLLM, **AGENT)).run()
    deltas = [chunk["choices"][0]["delta"] for chunk in chat.reply.chunks]
    assert [delta["reasoning_content"] for delta in deltas if delta.get("reasoning_content")] == [
        f" {word}" for word in outcome.reasoning.split()
    ]
    assert [delta["content"].strip() for delta in deltas if delta.get("content")] == outcome.content.split()
    calls = [call for delta in deltas[-len(outcome.calls) - 1 :] for call in delta.get("tool_calls", ())]
    assert [(call["index"], *json.loads(call["function"]["arguments"])) for call in calls] == [(0, "text"), (1, "text")]
    assert (outcome.finish_reason, chat.attempts[0].progress.tokens) == ("tool_calls", outcome.output_tokens)


async def test_a_seat_is_judged_by_when_the_replica_gave_each_token_and_not_by_when_they_were_released():
    chat = CutChat(simulator(reasons=False), OPENAI, **AGENT, tool_choice="required")
    await chat.run(6)
    progress = chat.attempts[0].progress
    assert (progress.first_tokens, progress.tokens, progress.held_s) == (1, 4, 0)


async def test_reasoning_and_the_text_after_it_go_on_from_their_ids_in_a_chat():
    for cut in (IN_REASONING + 1, IN_CALL + 2):
        await (chat := CutChat(simulator(), VLLM, **AGENT)).run(cut)
        (_, first), (path, rest) = chat.asked
        assert (path, rest["messages"], rest["tools"]) == ("chat/completions", first["messages"], TOOLS)
        assert len(rest["kv_transfer_params"]["prompt_token_ids"]) > chat.handler.count().input_tokens


async def test_text_before_a_call_goes_back_as_text_since_its_last_token_may_have_begun_the_call():
    await (chat := CutChat(simulator(reasons=False), VLLM, **AGENT)).run(3)
    assert (chat.asked[1][1]["continue_final_message"], "kv_transfer_params" in chat.asked[1][1]) == (True, False)


async def test_a_call_that_is_generated_differently_the_second_time_is_seen_once_and_only_that_is_billed():
    engine = changed(simulator(), lambda body, _: simulator(weights="other")("chat/completions", body))
    first, _ = await unbroken(simulator(), **AGENT)
    outcome = await CutChat(engine, VLLM, **AGENT).run(IN_CALL + 9)
    assert (outcome.content, len(outcome.calls), outcome.output_tokens) == (first.content, 2, first.output_tokens)
    assert all(json.loads(arguments) for _, arguments in outcome.calls)
    assert outcome.calls != first.calls


async def test_reasoning_that_cannot_be_continued_begins_a_new_paragraph_and_only_the_second_is_billed():
    other = simulator(weights="other")
    engine = changed(simulator(), lambda body, _: other("chat/completions", body))
    (first, _), (second, _) = await unbroken(simulator(), OPENAI, **AGENT), await unbroken(other, OPENAI, **AGENT)
    outcome = await CutChat(engine, OPENAI, **AGENT).run(IN_REASONING)
    assert outcome == second._replace(reasoning=f" {first.reasoning.split()[0]}\n\n{second.reasoning}")


async def test_any_provider_outlives_a_break_until_the_client_has_content():
    forced = AGENT | {"tool_choice": "required"}
    expected, events = await unbroken(simulator(), OPENAI, **forced)
    for cut in range(events - 1):  # The last event has only the usage.
        assert await CutChat(simulator(), OPENAI, **forced).run(cut) == expected
    assert await CutChat(simulator(), OPENAI, **AGENT).run(IN_CONTENT) is None


def with_fields_swapped(body, events):
    """The parser begins in the wrong state whenever the prompt has a part of the answer."""
    if body.get("kv_transfer_params") or body.get("continue_final_message"):
        for delta in (event["choices"][0]["delta"] for event in events[1:-1]):
            delta["reasoning"], delta["content"] = delta.get("content"), delta.get("reasoning")
    return 200, events


async def test_nothing_of_a_parser_that_loses_the_thread_reaches_the_client():
    expected, _ = await unbroken(simulator(), **AGENT)
    in_reasoning = CutChat(changed(simulator(), with_fields_swapped), VLLM, **AGENT)
    assert (await in_reasoning.run(IN_REASONING + 1), len(in_reasoning.asked)) == (expected, 3)
    in_content = CutChat(changed(simulator(), with_fields_swapped), VLLM, **AGENT)
    assert (await in_content.run(IN_CONTENT), len(in_content.reply.chunks)) == (None, IN_CONTENT)


async def test_a_way_that_the_replica_refuses_is_followed_by_the_next():
    def refuse(body, events):
        return (400, [{"error": {"message": "No prefill."}}]) if body.get("continue_final_message") else (200, events)

    llamacpp = replace(VLLM, dialect="llamacpp")
    expected, _ = await unbroken(simulator(), llamacpp, **AGENT)
    chat = CutChat(changed(simulator(), refuse), llamacpp, **AGENT)
    assert (await chat.run(IN_REASONING))[:4] == expected[:4]
    assert [len(body["messages"]) for _, body in chat.asked] == [1, 2, 1]
    assert chat.is_warned


async def test_gpt_oss_is_not_asked_to_parse_from_the_middle_and_so_is_kept_from_borrowing():
    def harmony(path, body):
        status, events = simulator()(path, body)
        events[0]["prompt_token_ids"] = [*events[0]["prompt_token_ids"], 200006, 173781]
        return status, events

    expected, _ = await unbroken(harmony, **AGENT)
    chat = CutChat(harmony, VLLM, **AGENT)
    assert (await chat.run(IN_REASONING + 1), chat.asked[1], chat.is_warned) == (expected, chat.asked[0], True)
    assert await CutChat(harmony, VLLM, **AGENT).run(IN_CONTENT) is None


async def test_after_a_chunk_of_several_tokens_reasoning_goes_back_to_the_last_single_one():
    def speculating(path, body):
        status, events = simulator()(path, body)
        if "kv_transfer_params" not in body:
            earlier, later = events.pop(4)["choices"][0], events[4]["choices"][0]
            later["token_ids"][:0] = earlier["token_ids"]
            later["delta"]["reasoning"] = earlier["delta"]["reasoning"] + later["delta"].get("reasoning", "")
        return status, events

    expected, _ = await unbroken(simulator(), **AGENT)
    chat = CutChat(speculating, VLLM, **AGENT)
    assert await chat.run(5) == expected
    assert len(chat.asked[1][1]["kv_transfer_params"]["prompt_token_ids"]) == expected.input_tokens + 3


async def test_the_token_that_begins_a_call_is_generated_again_though_white_space_came_with_it():
    def spaced(path, body):
        status, events = simulator()(path, body)
        for choice, following in pairwise(event["choices"][0] for event in events[:-1]):
            if not choice["delta"] and "tool_calls" in following["delta"]:
                choice["delta"] = {"content": " "}
        return status, events

    expected, _ = await unbroken(spaced, **AGENT)
    assert await CutChat(spaced, VLLM, **AGENT).run(IN_CALL + 1) == expected


async def test_what_is_held_back_is_counted_apart_so_that_a_failed_run_does_not_pay_for_it():
    chat = CutChat(simulator(), OPENAI, **AGENT)
    assert await chat.run(IN_CALL + 2) is None
    count, deltas = chat.handler.count(), [chunk["choices"][0]["delta"] for chunk in chat.reply.chunks]
    assert not any(delta.get("tool_calls") for delta in deltas)
    shown = sum(bool(delta.get("content") or delta.get("reasoning_content")) for delta in deltas)
    assert (count.output_tokens - count.held_tokens, count.held_tokens) == (shown, 3)


def test_what_is_held_back_is_bounded(monkeypatch):
    monkeypatch.setattr(held_back, "_MOST_BYTES", 100)
    (held := held_back.HeldBack()).add({"content": "a" * 60})
    with pytest.raises(ReplicaFailed, match="longer than"):
        held.add({"content": "a" * 60})
