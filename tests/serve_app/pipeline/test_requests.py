import json

import pytest

from cluster.common.chunks import ChunkAssembler
from cluster.common.errors import Invalid
from cluster.protocol.snapshot import Replica
from serve_app.common.bodies import dump
from serve_app.pipeline.request import parse_request
from tests.support.fake_provider import chunk
from tests.support.pools import replica, route


def chat(hosts=(), **fields):
    body = json.dumps({"model": "m", "messages": [{"role": "user"}]} | fields)
    return parse_request("chat/completions", body.encode(), hosts)


def showing(*parts, hosts=()):
    return chat(hosts, messages=[{"role": "user", "content": list(parts)}])


def image(url, **fields):
    return {"type": "image_url", "image_url": {"url": url}, **fields}


def sent(request, dialect):
    return json.loads(dump(request.body_for(Replica("r", 4, dialect, "theirs"), "salt")))


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": "http://127.0.0.1/x"}},
        {"image_url": "file:///etc/passwd"},
        {"type": "video_url", "video_url": {"url": " data:"}},
        {"type": "input_audio", "input_audio": {"data": "http://127.0.0.1/x"}},
    ],
)
def test_media_by_url_is_refused(part):
    with pytest.raises(Invalid, match="data: URL"):
        showing(part)


@pytest.mark.parametrize(
    "authority", ["127.0.0.1:9", "127.0.0.1@127.0.0.2", "127.0.0.1\\@127.0.0.2", "127.0.0.10", "127.0.0.1#"]
)
def test_unless_its_very_host_is_allowed(authority):
    assert showing(image("HTTP://127.0.0.1/a.png?b"), hosts=["127.0.0.1"]).media == 1
    with pytest.raises(Invalid, match=r"or from 127\.0\.0\.1"):
        showing(image(f"http://{authority}/a.png"), hosts=["127.0.0.1"])


def test_an_image_passes_intact_but_for_its_key_to_the_shared_cache_and_its_bytes_are_not_tokens():
    url = f"data:image/png;base64,{'A0' * 100_000}"
    request = showing(image(url, uuid="theirs"))
    assert sent(request, "vllm")["messages"][0]["content"] == [image(url)]
    demand = request.demand(route(context=8000), "")
    assert (1000 < demand.input_tokens < 1050, demand.most_input_tokens) == (True, 8000)


@pytest.mark.parametrize("text", ["word " * 500, "1" * 500, "漢" * 500, "abcdef" * 500])
def test_input_is_estimated_by_what_begins_a_token(text):
    assert 500 <= chat(messages=[{"role": "user", "content": text}]).input_tokens < 530


def test_later_turns_belong_to_the_same_conversation_but_not_another_question_or_tenant():
    def conversation(question, *later, salt="acme"):
        said = [("system", "Be brief"), ("user", "My project is in Python"), ("user", question)]
        said += [pair for turn in later for pair in (("assistant", "Done"), ("user", turn))]
        messages = [{"role": role, "content": content} for role, content in said]
        return chat(messages=messages).demand(route(replica("a"), replica("b")), salt).conversation

    assert conversation("a") == conversation("a", "b") not in (conversation("b"), conversation("a", salt="rival"))


def test_a_prompt_cache_key_is_a_tenants_own():
    def key(name, salt="acme"):
        return chat(prompt_cache_key=name).demand(route(replica("a")), salt).cache_key

    assert (key(None), key("")) == (None, None)
    assert key("one") == key("one") not in (None, key("two"), key("one", salt="rival"))


@pytest.mark.parametrize(("prompt", "sequences"), [("a", 2), ([1, 2, 3], 2), (["a", "b"], 4), ([[1], [2], [3]], 6)])
def test_every_choice_of_every_prompt_is_a_slot(prompt, sequences):
    body = json.dumps({"model": "m", "prompt": prompt, "n": 2}).encode()
    assert parse_request("completions", body).sequences == sequences


@pytest.mark.parametrize(("dialect", "limit"), [("vllm", None), ("llamacpp", 320)])
def test_an_engine_cannot_generate_more_than_a_limit_that_was_cut(dialect, limit):
    assert (request := chat(max_tokens=400)).demand(route(context=320), "").max_tokens is None
    assert request.body_for(Replica("r", 4, dialect, "m", context=320), "salt").get("max_tokens") == limit


def test_tool_calls_and_logprobs_add_up_across_chunks():
    def call(index, **function):
        first = {"id": f"call-{index}", "type": "function"} if "name" in function else {}
        return chunk({"tool_calls": [{"index": index, **first, "function": function}]})

    whole = ChunkAssembler()
    chunks = [chunk({"role": "assistant", "content": "", "reasoning": "Hm"}), chunk({"reasoning": "m."})]
    chunks += [call(0, name="f", arguments=""), call(1, name="g", arguments="{}"), call(0, arguments='{"a"')]
    for number, one in enumerate([*chunks, call(0, arguments=": 1}"), chunk({}, "tool_calls")]):
        one["choices"][0]["logprobs"] = {"content": [number]} if number < 2 else None
        whole.add(one)
    calls = [
        {"id": "call-0", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}},
        {"id": "call-1", "type": "function", "function": {"name": "g", "arguments": "{}"}},
    ]
    message = {"role": "assistant", "content": None, "reasoning": "Hmm.", "tool_calls": calls}
    message |= {"refusal": None, "annotations": []}
    choice = {"index": 0, "finish_reason": "tool_calls", "logprobs": {"content": [0, 1]}, "message": message}
    assert whole.answer({}) == chunk({}) | {"object": "chat.completion", "choices": [choice], "usage": {}}


@pytest.mark.parametrize("prompt", ["", [], [""], ["a", ""], [[]], None, [True]])
def test_an_empty_prompt_is_refused(prompt):
    with pytest.raises(Invalid, match="none empty"):
        parse_request("completions", json.dumps({"model": "m", "prompt": prompt}).encode())
