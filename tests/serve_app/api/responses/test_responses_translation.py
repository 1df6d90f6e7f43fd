import orjson
import pytest
from openai.types import responses as types

from cluster.common.errors import Invalid
from serve_app.api.responses.translation import translate
from serve_app.common.bodies import parse_object
from serve_app.pipeline.request import parse_request
from tests.support.responses import CLOCK, FILES, PATCH, WEATHER, begun, builder_for, check, translated

IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AA==", "detail": "low"}
SCHEMA = {"name": "city", "schema": {"type": "object", "default": None}, "strict": True}


def said(*parts, role="user"):
    return [{"role": role, "content": list(parts)}]


CHAT_WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}, "strict": True}}
CHAT_CLOCK = {
    "type": "function",
    "function": {"name": "clock", "description": "The time.", "parameters": {"type": "object", "properties": {}}},
}
CHAT_IMAGE = {"type": "image_url", "image_url": {"url": IMAGE["image_url"], "detail": "low"}}
PICK_CLOCK = {"type": "function", "name": "clock"}
CHAT_FILES_CLOCK = {
    "type": "function",
    "function": CHAT_CLOCK["function"] | {"name": "files__clock", "description": "files: On disk.\n\nThe time."},
}
PATCH_INPUT = "The tool's whole input, as plain text. It must match this lark grammar:\nstart: /.+/"
CHAT_PATCH = {
    "type": "function",
    "function": {
        "name": "patch",
        "parameters": {
            "type": "object",
            "properties": {"input": {"type": "string", "description": PATCH_INPUT}},
            "required": ["input"],
            "additionalProperties": False,
        },
    },
}
THOUGHT = [{"role": "assistant", "content": "", "reasoning_content": "Hm."}]
CALL = {"type": "function_call", "call_id": "a", "name": "f", "arguments": '{"cut'}
CHAT_CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"cut'}}
OUTPUT = {"type": "function_call_output", "output": "b"}
SETTINGS = [
    (
        {"input": [CALL, OUTPUT | {"name": "goal", "namespace": "agent"}, OUTPUT | {"call_id": "a"}]},
        {
            "messages": [
                {"role": "assistant", "content": None, "tool_calls": [CHAT_CALL]},
                {"role": "tool", "tool_call_id": "a", "content": "b"},
                {"role": "user", "content": "Output of the tool agent__goal:\nb"},
            ]
        },
    ),
    ({"reasoning": {"summary": "none"}}, {}),
    ({"tools": [{"type": "web_search"}, WEATHER]}, {"tools": [CHAT_WEATHER]}),
    ({"tools": [{"type": "web_search"}], "tool_choice": "auto"}, {}),
    (
        {"tools": [FILES], "tool_choice": PICK_CLOCK},
        {"tools": [CHAT_FILES_CLOCK], "tool_choice": {"type": "function", "function": {"name": "files__clock"}}},
    ),
    (
        {"tools": [PATCH], "tool_choice": {"type": "custom", "name": "patch"}},
        {"tools": [CHAT_PATCH], "tool_choice": {"type": "function", "function": {"name": "patch"}}},
    ),
    (
        {
            "tools": [WEATHER, FILES, {"type": "web_search"}],
            "tool_choice": {
                "type": "allowed_tools",
                "tools": [{"type": "web_search"}, {"type": "namespace", "name": "files"}],
            },
        },
        {"tools": [CHAT_FILES_CLOCK], "tool_choice": "auto"},
    ),
    (
        {"input": [{"type": "additional_tools", "tools": [CLOCK]}, {"role": "user", "content": "Hi"}]},
        {"tools": [CHAT_CLOCK]},
    ),
    ({"input": [{"type": "agent_message", "author": "/root", "content": [{"type": "input_text", "text": "Hi"}]}]}, {}),
    (
        {"input": [{"type": "reasoning", "content": [{"text": "Hm."}], "summary": [{"text": "H"}]}]},
        {"messages": THOUGHT},
    ),
    (
        {"input": [{"type": "reasoning", "encrypted_content": "gAA", "summary": [{"text": "Hm."}]}]},
        {"messages": THOUGHT},
    ),
    ({"prompt_cache_key": "k", "presence_penalty": 1}, {"prompt_cache_key": "k", "presence_penalty": 1}),
    (
        {"max_output_tokens": 5, "temperature": 0, "top_p": 1},
        {"max_completion_tokens": 5, "temperature": 0, "top_p": 1},
    ),
    ({"reasoning": {"effort": "low", "summary": "auto"}}, {"reasoning_effort": "low"}),
    ({"text": {"format": {"type": "text"}, "verbosity": "low"}}, {"verbosity": "low"}),
    ({"text": {"format": {"type": "json_object"}}}, {"response_format": {"type": "json_object"}}),
    (
        {"text": {"format": {"type": "json_schema", **SCHEMA}}},
        {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
    ),
    ({"include": ["message.output_text.logprobs"]}, {"logprobs": True}),
    ({"top_logprobs": 2}, {"logprobs": True, "top_logprobs": 2}),
    ({"top_k": 3, "seed": 0, "ignore_eos": True, "priority": 1}, {"top_k": 3, "seed": 0, "ignore_eos": True}),
    ({"user": "u", "service_tier": "flex", "truncation": "disabled", "store": False, "conversation": None}, {}),
    ({"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}, {}),
    ({"tools": [WEATHER], "parallel_tool_calls": False}, {"tools": [CHAT_WEATHER], "parallel_tool_calls": False}),
    (
        {"tools": [CLOCK], "tool_choice": PICK_CLOCK},
        {"tools": [CHAT_CLOCK], "tool_choice": {"type": "function", "function": {"name": "clock"}}},
    ),
    (
        {
            "tools": [WEATHER, CLOCK],
            "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [PICK_CLOCK]},
        },
        {"tools": [CHAT_CLOCK], "tool_choice": "required"},
    ),
    (
        {"instructions": "a", "input": said({"type": "input_text", "text": "b"}, role="developer")},
        {"messages": [{"role": "system", "content": "a\n\nb"}]},
    ),
    (
        {"input": said({"type": "output_text", "text": "a"}, {"type": "refusal", "refusal": "b"}, role="assistant")},
        {"messages": [{"role": "assistant", "content": "a\nb"}]},
    ),
    (
        {"input": said({"type": "input_text", "text": "a"}, IMAGE)},
        {"messages": said({"type": "text", "text": "a"}, CHAT_IMAGE)},
    ),
    (
        {"input": [{"type": "function_call_output", "call_id": "a", "output": [IMAGE]}]},
        {"messages": [{"role": "tool", "tool_call_id": "a", "content": [CHAT_IMAGE]}]},
    ),
]


@pytest.mark.parametrize(("fields", "chat"), SETTINGS)
def test_settings_reach_chat_and_are_echoed(fields, chat):
    assert translated(**fields).chat == {"model": "m", "messages": [{"role": "user", "content": "Hi"}]} | chat
    check(begun(**fields)[1])


def test_an_image_by_url_is_left_where_chat_refuses_it():
    chat = translated(input=said(IMAGE | {"image_url": "http://127.0.0.1/x"})).chat
    with pytest.raises(Invalid, match="data: URL"):
        parse_request("chat/completions", orjson.dumps(chat))


UNSUPPORTED = [
    ({"conversation": {"id": "c"}}, "conversation"),
    ({"prompt": {"id": "p"}, "input": None}, "prompt"),
    ({"truncation": "auto"}, "truncation"),
    ({"max_tokens": 5}, "max_tokens"),
    ({"n": 4}, "n"),
    ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
    ({"tools": [WEATHER, {"type": "web\r\nsearch"}]}, "tools[1].type"),
    ({"tools": [{"type": f"kind{number}"} for number in range(40)]}, "tools[32].type"),
    ({"tools": [FILES | {"tools": [FILES]}]}, "tools[0].tools[0].type"),
    ({"tool_choice": {"type": "file_search"}}, "tool_choice.type"),
    ({"input": [{"type": "web_search_call"}]}, "input[0].type"),
    ({"input": said({"type": "input_file", "file_id": "f"})}, "input[0].content[0].type"),
    ({"input": said({"type": "input_image", "file_id": "f"})}, "input[0].content[0].file_id"),
]
INVALID = [
    ({"model": None}, "model"),
    ({"input": None}, "input"),
    ({"input": [{"type": "reasoning"}]}, "input"),
    ({"input": ["Hi"]}, "input[0]"),
    ({"input": [{"role": "tool", "content": "a"}]}, "input[0].role"),
    ({"input": [{"role": "user"}]}, "input[0].content"),
    ({"input": said({"type": "input_text", "text": 1})}, "input[0].content[0].text"),
    ({"input": said(IMAGE, role="system")}, "input[0].content"),
    ({"input": [{"type": "function_call", "name": "f", "arguments": ""}]}, "input[0].call_id"),
    ({"tools": [CHAT_WEATHER]}, "tools[0].name"),
    ({"tools": [FILES, CLOCK | {"name": "files__clock"}]}, "tools[1].name"),
    ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
    ({"input": [OUTPUT]}, "input[0].call_id"),
    ({"tool_choice": "always"}, "tool_choice"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tools": [WEATHER], "tool_choice": PICK_CLOCK}, "tool_choice.name"),
    ({"text": {"format": {"type": "json_schema", "name": "n"}}}, "text.format.schema"),
    ({"reasoning": {"effort": "huge"}}, "reasoning.effort"),
    ({"max_output_tokens": 0}, "max_output_tokens"),
    ({"background": True, "store": False}, "store"),
    ({"metadata": dict.fromkeys("abcdefghijklmnopq", "")}, "metadata"),
    ({"metadata": {"k" * 65: ""}}, "metadata"),
    ({"metadata": {"k": "v" * 513}}, "metadata"),
]


@pytest.mark.parametrize(
    ("code", "fields", "param"),
    [*(("unsupported_parameter", *row) for row in UNSUPPORTED), *(("invalid_value", *row) for row in INVALID)],
)
def test_a_refusal_names_the_field(code, fields, param):
    with pytest.raises(Invalid) as raised:
        translated(**fields)
    assert (raised.value.code, raised.value.param) == (code, param)


@pytest.mark.parametrize("depth", [252, 300, 900])
def test_a_schema_too_deep_to_echo_is_refused(depth):
    schema = b'{"a":' * depth + b"1" + b"}" * depth
    tool = b'"tools": [{"type": "function", "name": "f", "parameters": %b}]' % schema
    text = b'"text": {"format": {"type": "json_schema", "name": "n", "schema": %b}}' % schema
    for field in (tool, text):
        with pytest.raises(Invalid, match="nested too deeply"):
            translate(parse_object(b'{"model": "m", "input": "Hi", %b}' % field))


def spoiled(value):
    """Every copy of `value` with one place in it replaced by something else."""
    yield from (None, True, -1, "", "x", [], [[]], {}, {"type": []})
    if isinstance(value, dict):
        yield from (value | {key: wrong} for key in value for wrong in spoiled(value[key]))
    elif isinstance(value, list):
        yield from ([*value[:at], wrong, *value[at + 1 :]] for at in range(len(value)) for wrong in spoiled(value[at]))


def test_any_spoiled_body_is_refused_or_gives_a_valid_response():
    for body in (wrong for fields, _ in SETTINGS for wrong in spoiled({"model": "m", "input": "Hi"} | fields)):
        try:
            asked = translate(parse_object(orjson.dumps(body)))
        except Invalid as refusal:
            assert refusal.param or refusal.code == "invalid_json"
        else:
            types.Response.model_validate(builder_for(asked).response, strict=True)


def test_chats_fields_keep_their_order_so_that_every_gateway_knows_a_poisoned_request_by_the_same_digest():
    fields = {"seed": 1, "top_k": 5, "min_p": 0.1, "stop": "a", "repetition_penalty": 1, "min_tokens": 2}
    for names in (list(fields), list(fields)[::-1]):
        chat = translated(**{name: fields[name] for name in names}).chat
        assert [name for name in chat if name in fields] == names
