import copy

import httpx2
import openai
import orjson
import pytest
from openai.types import responses as types
from pydantic import BaseModel

from cluster.common.errors import Busy, Invalid, OutOfFunds, RateLimited, ReplicaFailed
from serve_app.api.responses.output import encode_events
from serve_app.api.responses.translation import translate
from serve_app.common.bodies import dump
from serve_app.common.replica_errors import FORMAT_ERRORS
from serve_app.pipeline.request import parse_request
from tests.support.fake_provider import chunk
from tests.support.responses import CLOCK, FILES, PATCH, WEATHER, begun, builder_for, check, translated

USAGE = {"prompt_tokens": 7, "completion_tokens": 2, "total_tokens": 9}
BROKEN = ReplicaFailed("replica_failed", "It broke.")
STOP = chunk({}, "stop")


def text(said, **logprobs):
    made = chunk({"content": said})
    made["choices"][0]["logprobs"] = logprobs or None
    return made


def call(index, id=None, **function):
    return chunk({"tool_calls": [{"index": index, "id": id, "function": function}]})


def summary(response):
    """Each item's type, status and text."""
    rows = []
    for item in response["output"]:
        if item["type"] == "function_call":
            rows.append((item["name"], item["status"], item["arguments"]))
        else:
            (part,) = item["content"]
            rows.append((part["type"], item["status"], part.get("text", part.get("refusal"))))
    return rows


class Server:
    """Answers OpenAI's client with the chunks in `script`, which may end with a refusal."""

    def __init__(self):
        transport = httpx2.MockTransport(self._answer)
        client = openai.OpenAI(api_key="k", base_url="http://test/v1", http_client=httpx2.Client(transport=transport))
        self.responses = client.responses
        self.script = []

    def _answer(self, request):
        asked = translate(orjson.loads(request.content), is_openai_sdk="x-stainless-lang" in request.headers)
        self.chat = asked.chat
        parse_request("chat/completions", orjson.dumps(asked.chat))
        output = builder_for(asked)
        events = output.opening()
        for step in self.script:
            events += output.add([step]) if isinstance(step, dict) else output.fail(step, USAGE)
        self.events = events + output.finish(USAGE, 101)
        self.response = orjson.loads(dump(output.response))
        check(self.events)
        if not asked.chat.get("stream"):
            return httpx2.Response(200, json=self.response)
        content = b"".join(encode_events(self.events))
        return httpx2.Response(200, content=content, headers={"content-type": "text/event-stream"})


@pytest.fixture
def server():
    return Server()


def test_a_whole_answer(server):
    server.script = [chunk({"role": "assistant", "content": ""}), text("Hel"), text("lo"), STOP]
    response = server.responses.create(model="m", input="Hi", instructions="Be brief.", metadata={"a": "b"}, store=True)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert server.chat == {"model": "m", "messages": messages}
    assert (response.output_text, response.status, response.completed_at) == ("Hello", "completed", 101)
    assert (response.instructions, response.metadata, response.store) == ("Be brief.", {"a": "b"}, True)
    assert (response.usage.input_tokens, response.usage.output_tokens, response.usage.total_tokens) == (7, 2, 9)


def test_a_streamed_answer(server):
    server.script = [text("Hel"), text("lo"), STOP]
    events = list(server.responses.create(model="m", input="Hi", stream=True))
    assert [event.type.removeprefix("response.") for event in events] == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.delta", "output_text.done", "content_part.done", "output_item.done", "completed"),
    ]
    assert (events[2].item.content, events[3].part.text, events[-1].response.output_text) == ([], "", "Hello")


def test_an_answer_parsed_into_a_model(server):
    class City(BaseModel):
        name: str

    server.script = [chunk({"reasoning": "Hm."}), text('{"name":'), text(' "Oslo"}'), STOP]
    assert server.responses.parse(model="m", input="Hi", text_format=City).output_parsed == City(name="Oslo")
    assert server.chat["response_format"]["json_schema"]["schema"]["required"] == ["name"]
    with server.responses.stream(model="m", input="Hi", text_format=City) as stream:
        assert stream.get_final_response().output_parsed == City(name="Oslo")


@pytest.mark.parametrize("kept_as", [lambda item: item, lambda item: item.model_dump()], ids=["objects", "dumps"])
def test_output_goes_back_in_as_input(server, kept_as):
    server.script = [chunk({"reasoning": "Hm."}), text("Wait."), call(0, "a", name="weather", arguments='{"in": 1}')]
    server.script += [call(1, "b", name="clock"), chunk({}, "tool_calls")]
    items = [{"role": "user", "content": "Hi"}]
    output = server.responses.create(model="m", input=items, tools=[WEATHER, CLOCK]).output
    items += map(kept_as, output)
    items += [{"type": "function_call_output", "call_id": item.call_id, "output": item.name} for item in output[2:]]

    server.script = [text("Rain."), STOP]
    assert server.responses.create(model="m", input=items, tools=[WEATHER, CLOCK]).output_text == "Rain."
    calls = [
        {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"in": 1}'}},
        {"id": "b", "type": "function", "function": {"name": "clock", "arguments": "{}"}},
    ]
    assert server.chat["messages"][1:] == [
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "weather"},
        {"role": "tool", "tool_call_id": "b", "content": "clock"},
    ]


@pytest.mark.parametrize("name", ["files__clock", "clock"])
def test_a_call_comes_back_with_its_namespace_and_goes_in_again_under_the_name_that_the_model_saw(server, name):
    server.script = [call(0, "a", name=name), STOP]
    (made,) = server.responses.create(model="m", input="Hi", tools=[FILES]).output
    assert (made.type, made.namespace, made.name) == ("function_call", "files", "clock")
    server.responses.create(model="m", input=[made], tools=[FILES])
    assert server.chat["messages"][0]["tool_calls"][0]["function"]["name"] == "files__clock"


def test_namespaces_keep_tools_of_one_name_apart_within_the_length_that_providers_take(server):
    tools = [FILES | {"name": f"{letter}{'x' * 70}"} for letter in "ab"] + [CLOCK]
    names = [tool["function"]["name"] for tool in translated(tools=tools).chat["tools"]]
    assert all(len(name) <= 64 and name.endswith("clock") for name in names)
    server.script = [*(call(index, name=name) for index, name in enumerate(names)), STOP]
    output = server.responses.create(model="m", input="Hi", tools=tools).output
    assert [made.namespace for made in output] == [tools[0]["name"], tools[1]["name"], None]


@pytest.mark.parametrize("pieces", [['{"input": "+a\\', 'nb"}'], ['{"patch": "+a\\nb"}'], ["+a\nb"]])
def test_a_custom_tools_call_comes_back_as_plain_text(server, pieces):
    server.script = [call(0, "a", name="patch"), *(call(0, arguments=piece) for piece in pieces), STOP]
    with server.responses.stream(model="m", input="Hi", tools=[PATCH]) as stream:
        streamed = [event.delta for event in stream if event.type == "response.custom_tool_call_input.delta"]
        (made,) = stream.get_final_response().output
    assert (made.type, made.name, made.input, streamed) == ("custom_tool_call", "patch", "+a\nb", ["+a\nb"])
    result = {"type": "custom_tool_call_output", "call_id": "a", "output": "Done."}
    server.responses.create(model="m", input=[made, result], tools=[PATCH])
    called, answered = server.chat["messages"]
    assert called["tool_calls"][0]["function"] == {"name": "patch", "arguments": '{"input":"+a\\nb"}'}
    assert answered == {"role": "tool", "tool_call_id": "a", "content": "Done."}


@pytest.mark.parametrize("kept", ["content", "encrypted_content", "summary"])
@pytest.mark.parametrize("asking", [{"store": False}, {"include": ["reasoning.encrypted_content"]}])
def test_reasoning_returns_to_the_template_through_any_one_of_its_fields(server, asking, kept):
    server.script = [chunk({"reasoning_content": "Hé"}), chunk({"reasoning_content": "!"}), call(0, name="f"), STOP]
    with server.responses.stream(model="m", input="Hi", reasoning={"summary": "auto"}, **asking) as stream:
        events = list(stream)
    assert [event.delta for event in events if event.type == "response.reasoning_summary_text.delta"] == ["Hé", "!"]
    thought, made = (event.item.to_dict() for event in events if event.type == "response.output_item.done")
    server.responses.create(model="m", input=[{"type": "reasoning", kept: thought[kept]}, made])
    (turn,) = server.chat["messages"]
    assert (turn["reasoning_content"], len(turn["tool_calls"])) == ("Hé!", 1)


ANSWERS = {
    "empty": ([], [("output_text", "")]),
    "refusal": ([chunk({"refusal": "N"}), chunk({"refusal": "o"})], [("refusal", "No")]),
    "reasoning under either name": (
        [chunk({"reasoning": "H", "reasoning_content": "H"}), chunk({"reasoning_content": "m", "content": "a"})],
        [("reasoning_text", "Hm"), ("output_text", "a")],
    ),
    "interleaved calls": (
        [call(0, "a", name="f"), call(1, "b", name="g", arguments="["), call(0, arguments="1"), call(1, arguments="]")],
        [("f", "1"), ("g", "[]")],
    ),
    "text around a call": (
        [text("a"), call(0, "a", name="f", arguments="["), text("b"), call(0, arguments="]"), text("c")],
        [("output_text", "a"), ("f", "[]"), ("output_text", "bc")],
    ),
    "ids missing, late and repeated": (
        [call(0, name="f"), call(1, name="g"), call(1, "late"), call(2, "x", name="h"), call(3, "x", name="i")],
        [("f", "{}"), ("g", "{}"), ("h", "{}"), ("i", "{}")],
    ),
    "a late name": ([call(0, "a", arguments="["), call(0, name="f", arguments="]")], [("f", "[]")]),
    "no name": ([call(0, "a", arguments="1")], [("", "1")]),
}


@pytest.mark.parametrize(("chunks", "expected"), ANSWERS.values(), ids=ANSWERS)
def test_the_events_add_up_to_the_response(server, chunks, expected):
    server.script = [*chunks, STOP]
    with server.responses.stream(model="m", input="Hi") as stream:
        deltas = [event for event in stream if event.type.endswith(".delta")]
        output = stream.get_final_response().output
    assert summary(server.response) == [(kind, "completed", whole) for kind, whole in expected]
    streamed = ["".join(event.delta for event in deltas if event.item_id == item.id) for item in output]
    assert streamed == [whole for _, whole in expected]
    call_ids = [item.call_id for item in output if item.type == "function_call"]
    assert all(call_ids) and len(set(call_ids)) == len(call_ids)


def test_logprobs_follow_the_text(server):
    def token(name):
        return {"token": name, "logprob": -0.5, "bytes": None, "top_logprobs": [{"token": "z", "logprob": -1.0}]}

    thought = text(None, content=[token("hm")])
    thought["choices"][0]["delta"]["reasoning"] = "hm"
    server.script = [thought, text("", content=[token("a")]), text("é", content=[token("b")]), STOP]
    (part,) = server.responses.create(model="m", input="Hi", top_logprobs=1).output[1].content
    assert [(each.token, each.bytes, each.top_logprobs[0].token) for each in part.logprobs] == [
        ("a", [97], "z"),
        ("b", [98], "z"),
    ]


@pytest.mark.parametrize(("finish", "reason"), [("length", "max_output_tokens"), ("content_filter", "content_filter")])
def test_an_answer_cut_short_is_incomplete(server, finish, reason):
    server.script = [text("a"), call(0, "a", name="f"), chunk({}, finish)]
    *_, last = server.responses.create(model="m", input="Hi", stream=True)
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", reason)
    assert summary(server.response) == [("output_text", "completed", "a"), ("f", "incomplete", "")]


@pytest.mark.parametrize("ending", [[BROKEN], []], ids=["broken", "unfinished"])
def test_a_broken_stream_raises_in_the_client(server, ending):
    server.script = [text("Hel"), *ending]
    seen = []
    with pytest.raises(openai.APIError) as raised:
        for event in server.responses.create(model="m", input="Hi", stream=True):
            seen.append(event.type)
    assert (raised.value.code, seen[-1]) == ("replica_failed", "response.output_text.delta")
    assert [event["type"] for event in server.events[-2:]] == ["error", "response.failed"]
    assert summary(server.response) == [("output_text", "incomplete", "Hel")]
    with pytest.raises(openai.APIError), server.responses.stream(model="m", input="Hi") as stream:
        stream.get_final_response()


@pytest.mark.parametrize("bad", [text(5), text("b", content=[{}]), call(0, name="f", arguments={"a": 1}), {}])
def test_a_malformed_chunk_leaves_an_output_that_can_fail(bad):
    output, events = begun()
    with pytest.raises(FORMAT_ERRORS):
        output.add([text("a"), bad])
    check(events + output.fail(BROKEN, None))
    assert summary(output.response)[0][2] == "a"


def test_a_background_run_is_queued_until_its_first_chunk():
    output = builder_for(translated(background=True))
    events = output.opening()
    assert [event["type"] for event in events] == ["response.created", "response.queued"]
    assert (output.response["status"], output.response["store"]) == ("queued", True)
    check(events + output.add([text("a")]))
    assert (output.response["status"], summary(output.response)) == (
        "in_progress",
        [("output_text", "in_progress", "a")],
    )


def test_a_failure_keeps_slotbooks_code():
    output = builder_for(translated(background=True))
    check(output.opening() + output.fail(Busy("queue_full", "Wait."), None))
    error = {"code": "rate_limit_exceeded", "slotbook_code": "queue_full", "message": "Wait.", "param": None}
    assert (output.response["status"], output.response["error"], output.response["usage"]) == ("failed", error, None)


@pytest.mark.parametrize(
    ("refusal", "code", "message"),
    [
        (Invalid("context_length_exceeded", "No."), "context_length_exceeded", "No."),
        (Invalid("invalid_value", "No."), "invalid_prompt", "No."),
        (OutOfFunds("insufficient_quota", "No."), "insufficient_quota", "No."),
        (RateLimited("slow", "No.", headers={"retry-after": "7"}), "rate_limit_exceeded", "No. Try again in 7s."),
        (BROKEN, "server_error", "It broke."),
    ],
)
def test_a_failure_in_a_stream_has_the_code_and_the_words_that_codex_acts_on(refusal, code, message):
    error = begun()[0].fail(refusal, None)[-1]["response"]["error"]
    assert (error["code"], error["message"]) == (code, message)


def test_cancelling_keeps_the_partial_output():
    output, _ = begun(text("Hel"))
    output.cancel(USAGE | {"prompt_tokens_details": {"cached_tokens": 4}, "completion_tokens_details": "nonsense"})
    response = types.Response.model_validate(output.response, strict=True)
    assert (response.status, response.output_text, response.output[0].status) == ("cancelled", "Hel", "incomplete")
    assert response.usage.input_tokens_details.cached_tokens == 4


@pytest.mark.parametrize(
    "end", [lambda it: it.finish(USAGE, 101), lambda it: it.fail(BROKEN, None), lambda it: it.cancel(None)]
)
def test_the_first_ending_stands(end):
    output, _ = begun(text("a"), STOP)
    end(output)
    ended = copy.deepcopy(output.response)
    output.cancel(USAGE)
    assert output.add([text("b")]) + output.finish(USAGE, 102) + output.fail(BROKEN, USAGE) == []
    assert output.response == ended


def test_what_was_handed_out_never_changes():
    chunks = [call(0, "a", name="f", arguments="1"), text("a", content=[{"token": "a", "logprob": 0.0}])]
    output, events = begun(*chunks)
    handed_out = [events, output.response]
    before = copy.deepcopy(handed_out)
    output.add([*chunks, STOP])
    output.finish(USAGE, 101)
    assert handed_out == before
