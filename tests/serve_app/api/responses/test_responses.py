import copy

import httpx2
import openai
import orjson
import pytest
from openai.types import responses as types
from pydantic import BaseModel

from cluster.common.errors import Busy, ReplicaFailed
from serve_app.api.responses.output import ResponseBuilder, encode_events
from serve_app.api.responses.translation import translate
from serve_app.common.bodies import dump
from serve_app.common.replica_errors import FORMAT_ERRORS
from serve_app.pipeline.request import parse_request
from tests.support.fake_provider import chunk
from tests.support.responses import CLOCK, WEATHER, begun, check, translated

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
        asked = translate(request.content)
        self.chat = asked.chat
        parse_request("chat/completions", orjson.dumps(asked.chat))
        output = ResponseBuilder("resp_1", 100, asked.echo)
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
    assert (response.instructions, response.metadata, response.store) == ("Be brief.", {"a": "b"}, False)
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
        {"role": "assistant", "content": "Wait.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "weather"},
        {"role": "tool", "tool_call_id": "b", "content": "clock"},
    ]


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
    assert (raised.value.code, seen[-2:]) == ("replica_failed", ["response.output_text.delta", "response.failed"])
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
    output = ResponseBuilder("resp_1", 100, translated(background=True).echo)
    events = output.opening()
    assert [event["type"] for event in events] == ["response.created", "response.queued"]
    assert (output.response["status"], output.response["store"]) == ("queued", True)
    check(events + output.add([text("a")]))
    assert (output.response["status"], summary(output.response)) == (
        "in_progress",
        [("output_text", "in_progress", "a")],
    )


def test_a_failure_keeps_slotbooks_code():
    output = ResponseBuilder("resp_1", 100, translated(background=True).echo)
    check(output.opening() + output.fail(Busy("queue_full", "Wait."), None))
    error = {"code": "rate_limit_exceeded", "slotbook_code": "queue_full", "message": "Wait.", "param": None}
    assert (output.response["status"], output.response["error"], output.response["usage"]) == ("failed", error, None)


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
