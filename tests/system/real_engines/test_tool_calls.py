"""A real engine returns a real tool call through each protocol, whole and streamed, to the protocol's official client.

The model is far too small to call tools unasked, so the request forces a call, which the engine holds to the function's
schema by a grammar. Which city it names is the model's own choice. The earlier turn shows it how, and takes a call and
its result through the protocol and the template.
"""

import json

import anthropic
import pytest

from tests.support.clients import SHAPE
from tests.support.locations import FIXTURES
from tests.support.smol import SMOL
from tests.support.waiting import DOWNLOAD_PATIENCE_S, PATIENCE_S, until
from tests.system.real_engines.conftest import needs_vllm

NAME = "get_weather"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo", "Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
EARLIER, QUESTION = ({"role": "user", "content": f"What is the weather in {city}?"} for city in ("Oslo", "Rome"))
OSLO, RESULT, LIMIT = {"city": "Oslo"}, "Snow", 60

TEMPLATE = str(FIXTURES / "tools.jinja")
SETTINGS = {
    "llamacpp": {"engine_args": ["--chat-template-file", TEMPLATE]},
    "vllm": {
        "engine_args": ["--chat-template", TEMPLATE, "--dtype=float32", "--enforce-eager"],
        "tool_parser": "hermes",
    },
}


@pytest.fixture(scope="module", params=["llamacpp", pytest.param("vllm", marks=needs_vllm)])
def model(server, request):
    keys = {"name": "tools", "source": SMOL, "engine": request.param, **SHAPE, **SETTINGS[request.param]}
    server.api.post("/api/v1/models", json=keys).raise_for_status()
    until(lambda: server.engines("tools"), DOWNLOAD_PATIENCE_S)
    yield "tools"
    server.api.delete("/api/v1/models/tools").raise_for_status()
    until(lambda: not server.processes(TEMPLATE))


def chat(tenant, model, stream):
    call = {"id": "call_1", "type": "function", "function": {"name": NAME, "arguments": json.dumps(OSLO)}}
    turn = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "call_1", "content": RESULT}]
    request = {
        "model": model,
        "messages": [EARLIER, *turn, QUESTION],
        "tools": [{"type": "function", "function": {"name": NAME, "parameters": SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": NAME}},
        "parallel_tool_calls": False,
        "temperature": 0,
        "max_tokens": LIMIT,
    }
    if stream:
        with tenant.openai.chat.completions.stream(**request) as events:
            (choice,) = events.get_final_completion().choices
    else:
        (choice,) = tenant.openai.chat.completions.create(**request).choices
    return [(call.id, call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]


def responses(tenant, model, stream):
    call = {"type": "function_call", "call_id": "call_1", "name": NAME, "arguments": json.dumps(OSLO)}
    request = {
        "model": model,
        "input": [EARLIER, call, {"type": "function_call_output", "call_id": "call_1", "output": RESULT}, QUESTION],
        "tools": [{"type": "function", "name": NAME, "parameters": SCHEMA}],
        "tool_choice": {"type": "function", "name": NAME},
        "parallel_tool_calls": False,
        "temperature": 0,
        "max_output_tokens": LIMIT,
    }
    if stream:
        with tenant.openai.responses.stream(**request) as events:
            response = events.get_final_response()
    else:
        response = tenant.openai.responses.create(**request)
    assert response.status == "completed"
    return [(it.call_id, it.name, json.loads(it.arguments)) for it in response.output if it.type == "function_call"]


def messages(tenant, model, stream):
    url = str(tenant.http.base_url)
    client = anthropic.Anthropic(base_url=url, api_key=tenant.key, max_retries=0, timeout=PATIENCE_S)
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "call_1", "name": NAME, "input": OSLO}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call_1", "content": RESULT}]}
    request = {
        "model": model,
        "messages": [EARLIER, call, result, QUESTION],
        "tools": [{"name": NAME, "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": NAME, "disable_parallel_tool_use": True},
        "max_tokens": LIMIT,
        "extra_body": {"temperature": 0},
    }
    if stream:
        with client.messages.stream(**request) as events:
            message = events.get_final_message()
    else:
        message = client.messages.create(**request)
    assert message.stop_reason == "tool_use"
    return [(block.id, block.name, block.input) for block in message.content if block.type == "tool_use"]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("protocol", [chat, responses, messages])
def test_the_model_calls_the_function(tenant, model, protocol, stream):
    ((call_id, name, arguments),) = protocol(tenant, model, stream)
    assert (name, arguments) == (NAME, {"city": "Rome"})
    assert call_id not in ("", None, "call_1")
