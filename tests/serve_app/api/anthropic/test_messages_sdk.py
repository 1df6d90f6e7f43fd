"""Anthropic's own client against a real gateway, with a provider in each dialect. It validates every answer."""

import json
from contextlib import closing
from datetime import UTC
from uuid import UUID

import anthropic
import pytest
from pydantic import BaseModel

from cluster.common.paths import Paths
from tests.support.builders import gpu
from tests.support.fake_provider import HELLO, USAGE, FakeProvider, chunk
from tests.support.server import HI
from tests.support.standalone import Standalone
from tests.support.waiting import PATIENCE_S, until

CONTEXT = 4096
ASK = {"model": "vllm", "max_tokens": 100, "messages": HI}
WEATHER = {"name": "weather", "description": "Tells the weather.", "input_schema": {"type": "object"}}
BOTH_WAYS = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("messages")
    with closing(FakeProvider()) as provider:
        shape = {"context": CONTEXT, "prices": {"input_mtok": "1", "output_mtok": "2"}}
        models = [
            {"name": dialect, "providers": [{"url": provider.url, "dialect": dialect}], **shape}
            for dialect in ("openai", "vllm", "llamacpp")
        ]
        with Standalone(Paths(folder, folder / "cache"), [gpu("gpu-a")], models=models) as server:
            yield server, provider


@pytest.fixture
def server(served):
    return served[0]


@pytest.fixture
def provider(served):
    served[1].reset()
    return served[1]


@pytest.fixture
def tenant(server, provider):
    return server.tenant()


@pytest.fixture
def client(server, tenant):
    return client_of(server, tenant.key)


def client_of(server, key):
    http = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
    options = {"max_retries": 0, "timeout": PATIENCE_S, "http_client": http, "_strict_response_validation": True}
    return anthropic.Anthropic(base_url=server.url, api_key=key, **options)


def key_of(server, tenant, **limits):
    return server.api.post(f"/api/v1/tenants/{tenant.name}/keys", json=limits).raise_for_status().json()["key"]


def ask(client, stream=False, **fields):
    if not stream:
        return client.messages.create(**ASK | fields)
    with client.messages.stream(**ASK | fields) as events:
        return events.get_final_message()


def refusal(client, stream=False, **fields):
    with pytest.raises(anthropic.APIStatusError) as raised:
        ask(client, stream, **fields)
    error = raised.value
    assert (error.body["type"], error.body["request_id"]) == ("error", error.request_id)
    return error


def answer(provider, *chunks, **usage):
    provider.events = [*chunks, USAGE | {"usage": USAGE["usage"] | usage}, "[DONE]"]


def call(arguments, **first):
    function = {"arguments": arguments} | ({"name": "weather"} if first else {})
    return chunk({"tool_calls": [{"index": 0, "function": function, **first}]})


def sent(provider):
    return provider.received[-1][1]


@BOTH_WAYS
def test_a_message_is_answered_and_billed_as_a_chat_is(client, provider, tenant, stream):
    message = ask(client, stream, system="Be brief.")
    assert [(block.type, block.text) for block in message.content] == [("text", "Hello")]
    assert (message.model, message.stop_reason, message.stop_sequence) == ("vllm", "end_turn", None)
    assert (message.usage.input_tokens, message.usage.output_tokens) == (7, 2)
    assert sent(provider)["messages"] == [{"role": "system", "content": "Be brief."}, *HI]
    assert until(lambda: tenant.usage()["charged_nanos"]) == 11_000


@BOTH_WAYS
def test_the_parts_of_the_usage_add_up_to_the_prompt(client, provider, stream):
    answer(provider, *HELLO[:2], prompt_tokens_details={"cached_tokens": 4})
    usage = ask(client, stream).usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.cache_creation_input_tokens) == (3, 4, 0)


@BOTH_WAYS
@pytest.mark.parametrize(("display", "shown"), [("summarized", "Rain? ☔"), ("omitted", "")])
def test_thinking_and_a_call_reach_the_model_again_in_the_next_turn(client, provider, stream, display, shown):
    fields = {"tools": [WEATHER], "thinking": {"type": "adaptive", "display": display}}
    thought = [chunk({"reasoning_content": "Rain? "}), chunk({"reasoning_content": "☔"}), chunk({"content": "\n\n"})]
    answer(provider, *thought, call('{"city":', id="call_0"), call('"Oslo"}'), chunk({}, "tool_calls"))
    first, again = ask(client, stream, **fields), ask(client, stream, **fields)
    thinking, use = first.content
    assert (thinking.thinking, first.stop_reason) == (shown, "tool_use")
    assert (use.name, use.input, use.id != again.content[1].id) == ("weather", {"city": "Oslo"}, True)

    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use.id, "content": "Wet"}]}
    ask(client, stream, messages=[*HI, first.to_param(), result], **fields)
    _, turn, told = sent(provider)["messages"]
    function = {"name": "weather", "arguments": '{"city":"Oslo"}'}
    assert turn["tool_calls"] == [{"id": "call_0", "type": "function", "function": function}]
    assert (turn.get("reasoning") or turn["reasoning_content"]) == "Rain? ☔"
    assert told == {"role": "tool", "tool_call_id": "call_0", "content": "Wet"}


def test_each_dialect_is_asked_to_think_in_the_way_that_it_knows(client, provider):
    def asked(model, **fields):
        ask(client, model=model, max_tokens=3000, **fields)
        body = sent(provider)
        budget = body.get("thinking_token_budget") or body.get("thinking_budget_tokens")
        return body.get("chat_template_kwargs", {}).get("enable_thinking"), budget, body.get("reasoning_effort")

    within = {"type": "enabled", "budget_tokens": 1024}
    assert asked("vllm", thinking=within) == asked("llamacpp", thinking=within) == (True, 1024, None)
    assert asked("openai", thinking=within) == (None, None, "low")
    assert asked("vllm", thinking={"type": "enabled", "budget_tokens": 2999}) == (True, None, None)
    assert asked("vllm", thinking={"type": "adaptive"}, output_config={"effort": "max"}) == (True, None, "high")
    assert asked("vllm") == asked("llamacpp", thinking={"type": "disabled"}) == (False, None, None)
    assert asked("openai") == asked("openai", thinking={"type": "adaptive"}) == (None, None, None)


def test_an_answer_is_parsed_into_the_type_that_was_asked_for(client, provider):
    class City(BaseModel):
        name: str

    answer(provider, chunk({"reasoning_content": "Nobody asked for this."}), chunk({"content": '{"name":"A"}'}, "stop"))
    message = client.messages.parse(**ASK, output_format=City)
    assert (message.parsed_output, len(message.content)) == (City(name="A"), 1)
    assert sent(provider)["response_format"]["json_schema"]["schema"]["required"] == ["name"]


@BOTH_WAYS
def test_a_tool_of_anthropics_is_left_out_and_named_in_a_header(client, provider, stream):
    tools = [{"type": "web_search_20250305", "name": "web_search"}, WEATHER, {"type": "bash_20250124", "name": "bash"}]
    with client.messages.with_streaming_response.create(**ASK, tools=tools, stream=stream) as raw:
        assert raw.headers["x-slotbook-dropped-tools"] == "bash_20250124, web_search_20250305"
        assert (raw.headers["x-slotbook-tier"], UUID(raw.request_id).version) == ("spot", 4)
        raw.read()
    assert [tool["function"]["name"] for tool in sent(provider)["tools"]] == ["weather"]


def test_a_prefill_is_continued_or_else_refused(client, provider):
    messages = [*HI, {"role": "assistant", "content": "Well,"}]
    assert ask(client, messages=messages).content[0].text == "Hello"
    assert (sent(provider)["continue_final_message"], sent(provider)["add_generation_prompt"]) == (True, False)
    assert "prefill" in refusal(client, model="openai", messages=messages).message


@BOTH_WAYS
def test_an_overlong_prompt_is_refused_in_anthropics_words(client, provider, stream):
    provider.status, provider.events = 400, {"error": {"message": "The request exceeds the available context size."}}
    error = refusal(client, stream, messages=[{"role": "user", "content": "word " * 5000}]).body["error"]
    *words, tokens, _, _, most, _ = error["message"].split()
    assert (error["type"], " ".join(words)) == ("invalid_request_error", "prompt is too long:")
    assert (4500 < int(tokens) < 6000, int(most)) == (True, CONTEXT)


def test_a_silent_stream_is_pinged_and_then_refused_in_the_same_words(tenant, provider, monkeypatch):
    monkeypatch.setattr("serve_app.pipeline.run.KEEP_ALIVE_S", 0.01)
    provider.pause_s, provider.events = 0.3, [{"error": {"code": 400, "message": "It exceeds the context size."}}]
    lines = tenant.http.post("/v1/messages", json=ASK | {"stream": True}).text.splitlines()
    first, *pings, last = [json.loads(line[5:]) for line in lines if line.startswith("data:")]
    assert (first["type"], {ping["type"] for ping in pings}) == ("message_start", {"ping"})
    assert last["error"]["message"] == f"prompt is too long: {CONTEXT + 1} tokens > {CONTEXT} maximum"


def test_each_refusal_has_anthropics_status_and_type(server, tenant, client, provider):
    def refused(client, **fields):
        error = refusal(client, **fields)
        return error.status_code, error.body["error"]["type"], error.body["error"]["code"]

    assert refused(client, max_tokens=0) == (400, "invalid_request_error", "invalid_value")
    assert refused(client_of(server, "wrong")) == (401, "authentication_error", "invalid_api_key")
    assert refused(client, model="claude-haiku-4-5") == (404, "not_found_error", "model_not_found")
    poor = client_of(server, server.tenant(credit="0.000001").key)
    assert refused(poor) == (402, "billing_error", "insufficient_quota")
    assert refusal(poor).response.headers["x-should-retry"] == "false"
    limited = client_of(server, key_of(server, tenant, models=["vllm"], requests_per_minute=1))
    assert refused(limited, model="openai") == (403, "permission_error", "model_not_allowed")
    ask(limited)
    assert refused(limited) == (429, "rate_limit_error", "rate_limit_exceeded")
    provider.status, provider.events = 429, {}
    assert refused(client) == (529, "overloaded_error", "provider_busy")
    assert refusal(client).response.headers["retry-after"] == "1"
    provider.status = 500
    assert refused(client) == (502, "api_error", "replica_failed")


def test_a_stream_that_breaks_off_raises(client, provider):
    provider.events = HELLO[:1]
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        ask(client, stream=True, model="openai")


def test_tokens_are_counted_past_the_context_for_nothing(client, provider, tenant):
    def count(words, **fields):
        messages = [{"role": "user", "content": "word " * words}]
        return client.messages.count_tokens(model="vllm", messages=messages, **fields).input_tokens

    assert 90 < count(100) < count(100, system="Be brief.") < count(100, system="Be brief.", tools=[WEATHER]) < 250
    assert 9000 < count(10_000) < 12_000
    assert (provider.received, tenant.usage()["charged_nanos"]) == ([], 0)


def test_counting_is_held_to_a_keys_limits_and_leaves_its_requests_alone(server, tenant):
    client = client_of(server, key_of(server, tenant, models=["vllm"], requests_per_minute=1, tokens_per_minute=200))
    with pytest.raises(anthropic.PermissionDeniedError):
        client.messages.count_tokens(model="openai", messages=HI)
    client.messages.count_tokens(model="vllm", messages=HI, system="word " * 500)
    with pytest.raises(anthropic.RateLimitError):
        client.messages.count_tokens(model="vllm", messages=HI)
    assert ask(client).stop_reason == "end_turn"


def test_models_are_listed(client):
    listed = {model.id: model for model in client.models.list()}
    assert listed.keys() == {"openai", "vllm", "llamacpp"}
    model = client.models.retrieve("vllm")
    assert (model, model.max_input_tokens, model.created_at.tzinfo) == (listed["vllm"], CONTEXT, UTC)


@pytest.mark.parametrize(
    ("complaint", "words"),
    [
        ("image input is not supported - hint: you may need to provide the mmproj", "Could not process image: "),
        ("m is not a multimodal model", "Could not process image: "),
        ("Unrecognized request argument supplied: reasoning_effort", "This model does not support the effort"),
        ("The schema is wrong", "The schema"),
    ],
)
def test_a_refusal_that_claude_code_can_mend_is_in_the_words_that_it_knows(client, provider, complaint, words):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    provider.status, provider.events = 400, {"error": {"message": complaint}}
    error = refusal(client, messages=[{"role": "user", "content": [image]}], output_config={"effort": "low"})
    message = error.body["error"]["message"]
    assert (error.status_code, message.startswith(words), message.endswith(complaint)) == (400, True, True)


def test_a_long_conversation_is_parsed_off_the_event_loop_and_arrives_whole(client, provider):
    messages = [{"role": ("user", "assistant")[number % 2], "content": str(number)} for number in range(2001)]
    assert client.messages.count_tokens(model="vllm", messages=messages).input_tokens > 2001
    assert "messages[2001]" in refusal(client, messages=[*messages, {"role": "robot"}]).message
    assert ask(client, messages=messages, system="Be brief.").stop_reason == "end_turn"
    assert sent(provider)["messages"][1:] == messages


@BOTH_WAYS
@pytest.mark.parametrize("model", ["vllm", "llamacpp"])
def test_the_stop_sequence_that_was_met_is_named(client, provider, model, stream):
    answer(provider, *(chunk({"content": text}) for text in ("a</", "b", ">c")), chunk({}, "stop"))
    message = ask(client, stream, model=model, stop_sequences=["</a>", "</b>"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("a", "stop_sequence", "</b>")
    assert ("stop" in sent(provider)) == (model == "vllm")


def test_an_answer_that_cannot_be_continued_is_not_because_its_stops_are_matched(client, provider):
    provider.events = HELLO[:1]
    messages = [*HI, {"role": "assistant", "content": "Well,"}]
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        ask(client, stream=True, model="llamacpp", messages=messages, stop_sequences=["x"])
    assert len(provider.received) == 1
