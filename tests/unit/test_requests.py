import json

import pytest

from cluster.chunks import Assembly
from cluster.errors import Invalid
from cluster.ledger.messages import Replica
from serve_app.inference.dialects import upstream_body
from serve_app.inference.meter import Meter
from serve_app.inference.request import parse_request
from tests.support.fake_provider import chunk


def chat(**fields):
    return parse_request(
        "chat/completions", json.dumps({"model": "m", "messages": [{"role": "user"}]} | fields).encode()
    )


def sent(request, dialect):
    return json.loads(upstream_body(request, Replica("r", 4, dialect, "theirs"), "salt"))


@pytest.mark.parametrize("dialect", ["vllm", "llamacpp", "openai"])
def test_no_field_escapes_slots_budget_or_cache(dialect):
    escapes = "priority cache_salt request_id stream_interval chat_template kv_transfer_params vllm_xargs"
    fields = dict.fromkeys(f"{escapes} n_predict id_slot n_cmpl lora best_of use_beam_search prompt".split(), "evil")
    body = sent(chat(**fields, chat_template_kwargs={"chat_template": "evil"}, max_tokens=5), dialect)
    assert "evil" not in json.dumps(body)
    assert (body["model"], body["max_tokens"], body["stream"]) == ("theirs", 5, True)


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": "http://127.0.0.1/x"}},
        {"image_url": "file:///etc/passwd"},
        {"type": "video_url", "video_url": {"url": " data:"}},
    ],
)
def test_media_by_url_is_refused(part):
    with pytest.raises(Invalid, match="data: URL"):
        chat(messages=[{"role": "user", "content": [part]}])


@pytest.mark.parametrize(("prompt", "sequences"), [("a", 2), ([1, 2, 3], 2), (["a", "b"], 4), ([[1], [2], [3]], 6)])
def test_every_choice_of_every_prompt_is_a_slot(prompt, sequences):
    body = json.dumps({"model": "m", "prompt": prompt, "n": 2}).encode()
    assert parse_request("completions", body).sequences == sequences


def test_tool_calls_and_logprobs_add_up_across_chunks():
    def call(index, **function):
        first = {"id": f"call-{index}", "type": "function"} if "name" in function else {}
        return chunk({"tool_calls": [{"index": index, **first, "function": function}]})

    whole = Assembly()
    pieces = [chunk({"role": "assistant", "content": "", "reasoning": "Hm"}), chunk({"reasoning": "m."})]
    pieces += [call(0, name="f", arguments=""), call(1, name="g", arguments="{}"), call(0, arguments='{"a"')]
    for number, piece in enumerate([*pieces, call(0, arguments=": 1}"), chunk({}, "tool_calls")]):
        piece["choices"][0]["logprobs"] = {"content": [number]} if number < 2 else None
        whole.add(piece)
    calls = [
        {"id": "call-0", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}},
        {"id": "call-1", "type": "function", "function": {"name": "g", "arguments": "{}"}},
    ]
    message = {"role": "assistant", "content": None, "reasoning": "Hmm.", "tool_calls": calls}
    choice = {"index": 0, "finish_reason": "tool_calls", "logprobs": {"content": [0, 1]}, "message": message}
    assert whole.answer({}) == chunk({}) | {"object": "chat.completion", "choices": [choice], "usage": {}}


def test_a_provider_that_gives_no_counts_is_metered_by_estimate():
    meter = Meter(request := chat(), "openai")
    for piece in (chunk({"content": "a"}), chunk({"content": "b"}), chunk({}, "stop")):
        meter.read(piece)
    assert (meter.is_estimate, meter.tokens()) == (True, (request.size_bytes // 4, 2))


def test_a_providers_nonsense_never_becomes_a_credit():
    meter = Meter(chat(), "openai")
    meter.read({"choices": [], "usage": {"prompt_tokens": -5, "completion_tokens": "many"}})
    assert meter.tokens() == (0, 0)


@pytest.mark.parametrize("prompt", ["", [], [""], ["a", ""], [[]], None, [True]])
def test_an_empty_prompt_is_refused(prompt):
    with pytest.raises(Invalid, match="none empty"):
        parse_request("completions", json.dumps({"model": "m", "prompt": prompt}).encode())
