"""Requests that a replica would refuse as they come are served, and its answers reach the client in one form."""

import re
import threading

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.builders import model
from tests.support.choosy_provider import serving
from tests.support.fake_provider import USAGE, chunk
from tests.support.server import HI

LIMIT = "This model's maximum context length is 4096 tokens."
PROMPT_TOKENS = 3000

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    engine = model("engine", args=["--step-ms", "0", "--sequence-ms", "0"], context=64)
    with serving(tmp_path_factory.mktemp("ordinary"), engine, model("long", context=100_000, min_replicas=0)) as server:
        yield server


@pytest.fixture
def provider(server):
    server.provider.reset()
    return server.provider


@pytest.fixture(scope="module")
def tenant(server):
    return server.tenant()


def limits(provider):
    return [body.get("max_tokens") for body in provider.asked]


@pytest.mark.parametrize("asked", [32_000, 2000])
@pytest.mark.parametrize(
    ("refusal", "last_limit"),
    [
        (f"{LIMIT} However, you requested 9 tokens ({PROMPT_TOKENS} in the messages, 9 in the completion).", 1096),
        (f"{LIMIT} However, you requested 9 output tokens and your prompt contains at least 2097 input tokens", None),
        ("The request exceeds the context window.", None),
    ],
)
def test_max_tokens_is_cut_to_what_fits_beside_the_prompt(tenant, provider, asked, refusal, last_limit):
    provider.judge = lambda body: PROMPT_TOKENS + body.get("max_tokens", 1) > 4096 and refusal
    tenant.chat("m", asked).raise_for_status()
    first, last = limits(provider)
    assert (min(asked, 3900) <= first <= min(asked, 4096), last) == (True, last_limit)


def test_a_prompt_that_is_too_long_by_itself_is_sent_once(tenant, provider):
    provider.judge = lambda body: f"{LIMIT} However, your messages resulted in 5000 tokens."
    error = tenant.chat("m", 32_000).json()["error"]
    assert (error["code"], error["prompt_tokens"], len(provider.asked)) == ("context_length_exceeded", 5000, 1)


def test_a_provider_with_more_context_than_was_configured_gets_long_prompts_with_room_to_answer(tenant, provider):
    for asked in (32_000, 3000):
        tenant.chat("m", asked, messages=[{"role": "user", "content": "word " * 20_000}]).raise_for_status()
    assert limits(provider) == [4096, 3000]


@pytest.mark.parametrize(
    "refusal",
    [
        "max_tokens is too large: 4000. This model supports at most 1024 completion tokens, whereas you provided 4000.",
        "max_tokens: 4000 > 1024, which is the maximum allowed number of output tokens for model-2025",
        "Invalid max_tokens value, the valid range of max_tokens is [1, 1024]",
        "`max_tokens` must be less than or equal to `1024`, the maximum value for `max_tokens` is less than the "
        "`context_window` for this model",
        "max_tokens=4000 cannot be greater than max_model_len=1024. Please request fewer output tokens.",
    ],
)
def test_and_to_the_most_that_a_provider_generates(tenant, provider, refusal):
    provider.judge = lambda body: body.get("max_tokens", 0) > 1024 and refusal
    tenant.chat("m", 4000).raise_for_status()
    assert limits(provider) == [4000, 1024]


def test_a_limit_is_never_lifted_for_another_complaint_and_goes_by_the_name_that_the_provider_knows(tenant, provider):
    provider.judge = lambda body: "min_tokens must be less than or equal to max_tokens=500, got 600."
    assert (tenant.chat("m", 500).status_code, limits(provider)) == (400, [500])
    refusal = "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
    provider.judge = lambda body: "max_tokens" in body and refusal
    tenant.chat("m", 500).raise_for_status()
    assert provider.asked[-1]["max_completion_tokens"] == 500


@pytest.mark.parametrize("asked", [32_000, 63])
def test_an_engine_generates_to_the_end_of_its_context(tenant, asked):
    completion = tenant.http.post(
        "/v1/completions", json={"model": "engine", "prompt": "Hi there", "max_tokens": asked}
    )
    assert completion.json()["usage"]["total_tokens"] == 64
    assert 16 < tenant.chat("engine", asked).raise_for_status().json()["usage"]["total_tokens"] <= 64


def test_an_agents_limit_needs_neither_the_money_nor_the_rate_for_all_of_it(server, tenant, provider):
    poor = server.tenant(credit="0.1")
    poor.chat("m", 32_000).raise_for_status()
    assert 90 < limits(provider)[0] <= 100
    key = tenant.http.post(f"/api/v1/tenants/{tenant.name}/keys", json={"tokens_per_minute": 10_000}).json()["key"]
    body = {"model": "long", "prompt": "Hi", "max_tokens": 32_000}
    answer = server.http(key).post("/v1/completions", json=body, headers={"x-slotbook-timeout": "0.05"})
    assert 5000 < int(answer.headers["x-ratelimit-remaining-tokens"]) < 6000


def roles(body):
    return "".join(message["role"][0] for message in body["messages"])


def calls(body):
    return [call for message in body["messages"] for call in message.get("tool_calls", ())]


TEMPLATES = {
    "System message must be at the beginning.": lambda body: not re.fullmatch("s?[uat]*", roles(body)),
    "System role not supported": lambda body: "s" in roles(body),
    "Conversation roles must alternate user/assistant/user/assistant/...": lambda body: re.search("s|uu", roles(body)),
    "Unexpected role 'user' after role 'tool'": lambda body: "tu" in roles(body),
    "This model only supports single tool-calls at once!": lambda body: "tt" in roles(body),
    "Tool call IDs should be alphanumeric strings with length 9!": lambda body: len(calls(body)[0]["id"]) != 9,
    "Failed to parse tool call arguments as JSON": lambda body: calls(body)[1]["function"]["arguments"][-1] != "}",
    "property 'reasoning_content' is unsupported": lambda body: "reasoning_content" in str(body),
}


@pytest.mark.parametrize("rules", [*([rule] for rule in TEMPLATES), list(TEMPLATES)], ids=[*TEMPLATES, "all"])
def test_an_agents_conversation_is_served_whatever_the_template_takes(tenant, provider, rules):
    made = [{"id": id, "function": {"name": "f", "arguments": text}} for id, text in (("a", "{}"), ("b", '{"w5w'))]
    messages = [
        {"role": "developer", "content": "w0w"},
        {"role": "user", "content": "w1w"},
        {"role": "user", "content": "w2w " + "long " * 60_000 * (len(rules) > 1)},
        {"role": "assistant", "content": "w3w", "reasoning": "w4w", "tool_calls": made},
        {"role": "tool", "content": "w6w", "tool_call_id": "a"},
        {"role": "tool", "content": "w7w", "tool_call_id": "b"},
        {"role": "developer", "content": "w8w"},
        {"role": "user", "content": "w9w"},
    ]
    provider.judge = lambda body: next((rule for rule in rules if TEMPLATES[rule](body)), None)
    tenant.chat("m", messages=messages).raise_for_status()
    assert sorted(re.findall(r"w(\d)w", str(provider.asked[-1]))) == list("0123456789")


@pytest.mark.parametrize("name", ["m", "v"])
def test_a_conversation_goes_on_where_no_earlier_reasoning_is_taken(tenant, provider, name):
    def judge(body):
        extra = body["messages"][1].keys() - {"role", "content"}
        return extra and f"{{'loc': ['body', 'messages', 1, {extra.pop()!r}], 'msg': 'Extra inputs are not permitted'}}"

    provider.judge, said = judge, {"role": "assistant", "content": "Hello"}
    tenant.chat(name, messages=[*HI, said | {"reasoning_content": "Hm"}, *HI]).raise_for_status()
    assert provider.asked[-1]["messages"] == [*HI, said, *HI]


def test_what_no_layout_cures_is_refused_in_the_templates_words(tenant, provider):
    provider.judge = lambda body: "Roles must alternate."
    assert (tenant.chat("m").json()["error"]["message"], len(provider.asked)) == ("Roles must alternate.", 1)


def test_a_busy_providers_code_and_advice_are_passed_on(tenant, provider):
    provider.judge = lambda body: (429, [{"error": {"code": 429, "status": "EXHAUSTED"}}], {"retry_after": "20"})
    answer = tenant.chat("m")
    assert (answer.json()["error"]["provider_code"], answer.headers["retry-after"]) == ("EXHAUSTED", "20")


def bare(delta, **choice):
    return {"choices": [{"delta": delta, **choice}], "system_fingerprint": None, "service_tier": "on_demand"}


THINKING = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}
ANSWERS = {
    "vLLM": [chunk({"role": "assistant", "reasoning": "Hm"}), chunk({"content": "Hi"}, "stop")],
    "llama.cpp": [chunk({"content": None, "reasoning_content": "Hm"}), chunk({"content": "Hi"}), chunk({}, "stop")],
    "both names, nulls and a role in each": [
        bare({"role": "assistant", "reasoning": "Hm", "reasoning_content": "Hm", "tool_calls": None}, finish_reason=""),
        bare({"role": "assistant", "content": "Hi", "reasoning": None}, logprobs={"content": None}),
        bare(None, finish_reason="eos_token"),
    ],
    "parts": [bare({"content": [THINKING]}), bare({"content": [{"type": "text", "text": "Hi"}]}, finish_reason="STOP")],
}


@pytest.mark.parametrize("name", ["m", "v"])
@pytest.mark.parametrize("answer", ANSWERS)
def test_any_answer_comes_in_one_form(tenant, provider, answer, name):
    provider.answer = [*ANSWERS[answer], USAGE, "[DONE]"]
    whole = ChatCompletion.model_validate(sent := tenant.chat(name).json(), strict=True)
    said = {"role": "assistant", "content": "Hi", "reasoning": "Hm", "reasoning_content": "Hm"}
    assert sent["choices"][0]["message"] == said | {"refusal": None, "annotations": []}
    assert (whole.id[:9], whole.model, whole.choices[0].finish_reason) == ("chatcmpl-", name, "stop")
    assert None not in sent.values()

    events = re.findall("data: ({.*)", tenant.chat(name, stream=True, stream_options={"include_usage": True}).text)
    chunks = [ChatCompletionChunk.model_validate_json(event, strict=True).to_dict() for event in events]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    assert [pair for choice in choices for pair in sorted(choice["delta"].items()) if not pair[1]] == []
    assert sorted(pair for choice in choices for pair in choice["delta"].items()) == sorted(said.items())
    assert [choice["finish_reason"] for choice in choices] == [*[None] * (len(choices) - 1), "stop"]
    assert len({(chunk["id"], chunk["created"]) for chunk in chunks}) == 1


@pytest.mark.parametrize(("theirs", "ours"), [("MAX_TOKENS", "length"), ("SAFETY", "content_filter"), ("eos", "stop")])
def test_a_completion_too_has_a_finish_reason_of_openais(tenant, provider, theirs, ours):
    provider.answer = [{"choices": [{"text": "Hi"}]}, {"choices": [{"finish_reason": theirs}]}, "[DONE]"]
    answer = tenant.http.post("/v1/completions", json={"model": "m", "prompt": "Hi"}).json()
    (choice,) = Completion.model_validate(answer, strict=True).choices
    assert (choice.text, choice.finish_reason, choice.native_finish_reason) == ("Hi", ours, theirs)


@pytest.mark.parametrize("continuation", ["on", "off"])
def test_tool_calls_are_well_formed_however_they_come(tenant, provider, continuation):
    def delta(index, name, arguments, **fields):
        return chunk({"tool_calls": [{"index": index, "function": {"name": name, "arguments": arguments}, **fields}]})

    provider.answer = [delta(0, "f", '{"a"', id="1"), delta(0, "f", ":1}", id="1", type="function")]
    provider.answer += [delta(1, "g", {"b": 2}, id="1"), delta(2, "h", None), chunk({}, "stop"), "[DONE]"]
    headers = {"x-slotbook-continuation": continuation}
    with tenant.openai.chat.completions.stream(model="m", messages=HI, extra_headers=headers) as stream:
        streamed = stream.get_final_completion()
    whole = tenant.http.post("/v1/chat/completions", json={"model": "m", "messages": HI}, headers=headers)
    for (choice,) in (streamed.choices, ChatCompletion.model_validate_json(whole.text, strict=True).choices):
        made = choice.message.tool_calls
        assert [call.function.name + call.function.arguments for call in made] == ['f{"a":1}', 'g{"b":2}', "h{}"]
        assert (choice.finish_reason, made[0].id, len({call.id for call in made} - {None})) == ("tool_calls", "1", 3)
        assert {call.type for call in made} == {"function"}
    provider.answer = [chunk({"content": "No call"}, "tool_calls"), "[DONE]"]
    assert tenant.chat("m").json()["choices"][0]["finish_reason"] == "stop"


def call_chunk(given_id=None, name=None, arguments=""):
    return chunk({"tool_calls": [{"index": 0, "id": given_id, "function": {"name": name, "arguments": arguments}}]})


def test_calls_stay_apart_although_a_server_gives_them_one_index_and_ids_of_an_earlier_turn(tenant, provider):
    calls = [call_chunk("call_0", "read"), call_chunk("call_1", "write"), call_chunk(arguments='{"p": 2}')]
    provider.answer = [*calls, chunk({}, "tool_calls"), USAGE, "[DONE]"]
    earlier = {"id": "call_0", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    turn = [{"role": "assistant", "tool_calls": [earlier]}, {"role": "tool", "tool_call_id": "call_0", "content": "a"}]
    first, second = tenant.chat("m", messages=[*HI, *turn]).json()["choices"][0]["message"]["tool_calls"]
    assert [first["function"], second["function"]] == [earlier["function"], {"name": "write", "arguments": '{"p": 2}'}]
    assert (first["id"] != "call_0", second["id"]) == (True, "call_1")


def test_a_client_whose_deadline_passes_gets_the_text_that_was_held_back(tenant, provider):
    provider.answer = [chunk({"content": '{"a": '}), chunk({"content": "1, "}), ended := threading.Event()]
    body = {"model": "v", "messages": HI, "stream": True, "response_format": {"type": "json_object"}}
    answer = tenant.http.post("/v1/chat/completions", json=body, headers={"x-slotbook-timeout": "2"})
    ended.set()
    assert re.search(r'"content":"{\\"a\\": 1, ".*deadline_exceeded', answer.text, re.DOTALL)


def test_a_refusal_that_quotes_the_prompt_keeps_its_cause(tenant, provider):
    provider.judge = lambda body: "[{'msg': 'Field required', 'input': 'Mind your context window.'}]"
    error = tenant.chat("m").json()["error"]
    assert (error["code"], "Field required" in error["message"]) == ("invalid_request", True)


def test_a_response_goes_on_from_another_although_its_body_begins_with_a_byte_order_mark(tenant, provider):
    previous = tenant.http.post("/v1/responses", json={"model": "m", "input": "Hi"}).json()["id"]
    body = f'{{"model": "m", "input": "And?", "previous_response_id": "{previous}"}}'.encode("utf-8-sig")
    tenant.http.post("/v1/responses", content=body).raise_for_status()
    assert len(provider.asked[-1]["messages"]) == 3


def test_the_limit_that_a_balance_sets_is_cut_to_what_fits_too(server, provider):
    refusal = f"{LIMIT} However, you requested 9 tokens ({PROMPT_TOKENS} in the messages, 9 in the completion)."
    provider.judge = lambda body: PROMPT_TOKENS + body["max_tokens"] > 4096 and refusal
    server.tenant(credit="2.0005").chat("m", None).raise_for_status()
    assert limits(provider) == [2000, 1096]


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_is_too_long_for_an_engine_is_refused_and_costs_nothing(server, stream):
    tenant = server.tenant()
    answer = tenant.chat("engine", stream=stream, messages=[{"role": "user", "content": "a " * 100}])
    code = answer.json()["error"]["code"]
    assert (answer.status_code, code, tenant.usage()["requests"]) == (400, "context_length_exceeded", 0)
