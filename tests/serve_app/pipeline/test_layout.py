"""Messages in any order reach a template in one that it takes, with their text, and begin as they did a turn ago."""

import json
import random
import re
from copy import deepcopy
from itertools import pairwise

import pytest

from cluster.protocol.snapshot import Replica
from serve_app.common.bodies import dump
from serve_app.pipeline import layout
from serve_app.pipeline.request import request_of

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(id, arguments="{}"):
    return {"id": id, "type": "function", "function": {"name": "f", "arguments": arguments}}


def sent(messages, dialect="openai", **fields):
    request = request_of("chat/completions", {"model": "m", "messages": deepcopy(messages), **fields})
    return json.loads(dump(request.body_for(Replica("r", 1, dialect, "m"), "salt")))


def conversation(rng):
    messages, words = [], (f"w{number}w" for number in range(10_000))

    def instructions():
        for _ in range(rng.choice((0, 0, 1, 2))):
            text = next(words)
            content = rng.choice((text, [{"type": "text", "text": text}]))
            messages.append(say(rng.choice(("system", "developer")), content))

    for _ in range(rng.randint(1, 8)):
        instructions()
        if (role := rng.choice(("user", "user", "assistant", "calls"))) == "calls":
            ids = [f"call_{len(messages)}_{number}" for number in range(rng.randint(1, 3))]
            messages.append(say("assistant", next(words), tool_calls=list(map(call, ids))))
            for id in ids:
                instructions()
                messages.append(say("tool", next(words), tool_call_id=id))
        else:
            text = next(words)
            messages.append(say(role, [{"type": "text", "text": text}, IMAGE] if rng.random() < 0.2 else text))
    instructions()
    return messages


def strictest(messages):
    messages = layout.with_one_call_per_turn(layout.with_short_call_ids(sent(messages)["messages"]))
    return layout.without_system_message(layout.with_alternating_roles(messages))


def said(messages):
    return re.findall(r"w\d+w|base64", json.dumps(messages))


def test_any_conversation_keeps_its_text_in_order_and_its_results_after_their_calls():
    for seed in range(300):
        given = conversation(random.Random(seed))
        standard, strict = sent(given)["messages"], strictest(given)
        assert said(standard) == said(strict) == said(given), seed
        assert standard[0]["role"] != "developer", seed
        assert not {"system", "developer"} & {message["role"] for message in standard[1:]}, seed
        for before, after in pairwise(standard):
            assert after["role"] != "tool" or before["role"] == "tool" or before.get("tool_calls"), seed
        assert re.fullmatch("u(a(ta)*u)*(a(ta)*t?)?", "".join(message["role"][0] for message in strict)), seed
        for before, after in pairwise(strict):
            assert after["role"] != "tool" or [one["id"] for one in before["tool_calls"]] == [after["tool_call_id"]]


@pytest.mark.parametrize("lay_out", [lambda messages: sent(messages)["messages"], strictest])
def test_a_conversation_that_has_grown_begins_as_it_did_when_it_was_answered(lay_out):
    for seed in range(150):
        given = conversation(random.Random(seed))
        whole = lay_out(given)
        for place, (before, message) in enumerate(pairwise(given), 1):
            if message["role"] == "assistant" != before["role"] and any(one["role"] == "user" for one in given[:place]):
                earlier = lay_out(given[:place])
                assert whole[: len(earlier)] == earlier, seed


def test_later_instructions_are_marked_in_the_users_turn():
    given = [say("developer", "A"), say("user", "B"), say("assistant", "C"), say("developer", "D"), say("user", "E")]
    assert sent(given)["messages"] == [say("system", "A"), *given[1:3], say("user", "<system>\nD\n</system>\n\nE")]


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ([], [say("user", [IMAGE, IMAGE])]),
        ([say("assistant", "B")], [say("user", [IMAGE, IMAGE]), say("assistant", "B")]),
        ([say("user", "B")], [say("user", [IMAGE, IMAGE, {"type": "text", "text": "B"}])]),
    ],
)
def test_the_images_of_tools_come_in_the_users_turn_after_all_results(after, expected):
    calling = say("assistant", None, tool_calls=[call("1"), call("2"), call("3")])
    given = [[{"type": "text", "text": "A"}, IMAGE], "None", [IMAGE]]
    told = ["A\n\n[An image, which follows.]", "None", "[An image, which follows.]"]
    given, told = ([say("tool", one, tool_call_id=str(n)) for n, one in enumerate(all, 1)] for all in (given, told))
    assert sent([calling, *given, *after])["messages"] == [calling, *told, *expected]


def test_a_usual_conversation_is_sent_as_it_came():
    given = [say("system", [{"type": "text", "text": "A"}]), say("user", "B", name="ann"), say("user", "C")]
    given += [say("assistant", None, tool_calls=[call("1")]), say("tool", "", tool_call_id="1")]
    assert sent(given)["messages"] == given


@pytest.mark.parametrize("given", [["reasoning"], ["reasoning_content"], ["reasoning", "reasoning_content"]])
@pytest.mark.parametrize(("dialect", "name"), [("vllm", "reasoning"), ("llamacpp", "reasoning_content")])
def test_an_answer_that_is_sent_back_has_its_reasoning_by_the_engines_name_and_no_empty_fields(given, dialect, name):
    text = 'It has ,"reasoning_content": in it'
    answer = dict.fromkeys(given, "Hm") | say("assistant", text, refusal=None, annotations=[], tool_calls=[])
    assert sent([say("user", "Hi"), answer], dialect)["messages"][1] == say("assistant", text, **{name: "Hm"})


@pytest.mark.parametrize(
    ("given", "arguments"), [("", "{}"), (None, "{}"), ({"a": 1}, '{"a":1}'), ("[1", '{"invalid_json":"[1"}')]
)
def test_a_call_has_a_type_and_an_object_as_text_for_arguments(given, arguments):
    untyped = {"id": "1", "function": {"name": "f", "arguments": given}}
    assert sent([say("assistant", "", tool_calls=[untyped])])["messages"][0]["tool_calls"] == [call("1", arguments)]


def test_fields_that_ask_for_nothing_and_that_servers_refuse_are_left_out():
    body = sent([say("user", "Hi")], tools=[], tool_choice="auto", parallel_tool_calls=True, max_tokens=-1)
    assert body.keys() == {"model", "messages", "stream", "stream_options"}
