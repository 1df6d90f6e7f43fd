"""What the model is sent for a request to /v1/messages."""

import json

import pytest

from cluster.common.errors import Invalid
from serve_app.api.anthropic.translation import translate
from serve_app.pipeline.request import request_of
from tests.support.server import HI

PNG = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PNG_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def chat(**fields):
    translated = translate(json.dumps({"model": "m", "max_tokens": 9, "messages": HI} | fields).encode())
    request_of("chat/completions", dict(translated.chat), substitutes=translated.substitutes)
    return translated.chat


def text(said, **more):
    return {"type": "text", "text": said, **more}


def turn(role, *blocks, **more):
    return {"role": role, "content": list(blocks), **more}


def tool(name, **more):
    return {"name": name, "input_schema": {"type": "object"}, **more}


def use(id):
    return {"type": "tool_use", "id": id, "name": "read", "input": {}}


def result(id, *blocks, **more):
    return {"type": "tool_result", "tool_use_id": id, "content": list(blocks), **more}


def names(chat):
    return [one["function"]["name"] for one in chat.get("tools", ())]


def test_what_varies_between_claude_codes_requests_leaves_the_prefix_alone():
    def attribution(number):
        return text(f"x-anthropic-billing-header: cc_version=2.1.358.{number}; cc_entrypoint=cli;")

    marked = {"cache_control": {"type": "ephemeral"}}
    first = chat(system=[attribution(1), text("A"), text("B", **marked)], messages=[turn("user", text("Hi", **marked))])
    second = chat(system=[attribution(2), text("A"), text("B")], messages=[{"role": "user", "content": "Hi"}])
    assert first == second
    assert first["messages"] == [{"role": "system", "content": "A\n\nB"}, {"role": "user", "content": "Hi"}]


def test_neighbouring_turns_are_joined_and_a_system_turn_keeps_its_place():
    once = {"clear_at": "next_user_message"}
    turns = [
        *(turn("user", text("a")), turn("user", text("b")), turn("system", text("gone"), **once)),
        *(turn("assistant", text("c")), turn("assistant", {"type": "redacted_thinking", "data": "x"}, text("d"))),
        *(turn("user", text("e")), turn("system", text("f"), **once), turn("system", output_config={"effort": "low"})),
    ]
    asked = chat(messages=turns, output_config={"effort": "high"})
    said = [tuple(message.values()) for message in asked["messages"]]
    assert said == [("user", "a\n\nb"), ("assistant", "cd"), ("user", "e"), ("system", "f")]
    assert asked["reasoning_effort"] == "low"


def test_results_follow_their_calls_and_the_users_own_words_come_after():
    results = turn("user", text("Go on"), result("a", text("Seen"), PNG), result("b", text("No file"), is_error=True))
    assert chat(messages=[*HI, turn("assistant", use("a"), use("b")), results])["messages"][2:] == [
        {"role": "tool", "tool_call_id": "a", "content": [text("Seen"), PNG_PART]},
        {"role": "tool", "tool_call_id": "b", "content": "Error: No file"},
        {"role": "user", "content": "Go on"},
    ]


def test_documents_and_search_results_reach_the_model_with_their_titles():
    plain = {"type": "document", "source": {"type": "text", "data": "Body"}, "title": "T", "context": "C"}
    found = {"type": "search_result", "source": "S", "title": "U", "content": [text("Found")]}
    (message,) = chat(messages=[turn("user", plain, found)])["messages"]
    assert message["content"].split() == [
        *("<document>", "<title>T</title>", "<context>C</context>", "Body", "</document>"),
        *("<search_result>", "<title>U</title>", "<source>S</source>", "Found", "</search_result>"),
    ]
    pictured = {"type": "document", "source": {"type": "content", "content": [PNG]}}
    assert PNG_PART in chat(messages=[turn("user", pictured)])["messages"][0]["content"]


@pytest.mark.parametrize(
    ("choice", "expected", "parallel"),
    [
        ({"type": "auto"}, "auto", None),
        ({"type": "none"}, "none", None),
        ({"type": "any", "disable_parallel_tool_use": True}, "required", False),
        ({"type": "tool", "name": "a"}, {"type": "function", "function": {"name": "a"}}, None),
    ],
)
def test_the_choice_of_tool_is_a_chats(choice, expected, parallel):
    asked = chat(tools=[tool("a", strict=True)], tool_choice=choice)
    assert (asked["tool_choice"], asked.get("parallel_tool_calls")) == (expected, parallel)
    function = {"name": "a", "description": "", "parameters": {"type": "object"}, "strict": True}
    assert asked["tools"] == [{"type": "function", "function": function}]


def test_a_deferred_tool_is_shown_once_it_is_loaded():
    tools = [tool("a"), tool("b", defer_loading=True), tool("c", defer_loading=True)]
    loaded = [*HI, turn("assistant", use("1")), turn("user", result("1", {"type": "tool_reference", "tool_name": "b"}))]
    changes = [("tool_addition", "c"), ("tool_removal", "a")]
    changed = turn("system", *({"type": kind, "tool": {"type": "tool_reference", "name": n}} for kind, n in changes))
    assert names(chat(tools=tools)) == ["a"]
    assert names(chat(tools=tools, messages=loaded)) == ["a", "b"]
    assert names(chat(tools=tools, messages=[*loaded, changed])) == ["b", "c"]
    assert names(chat(tools=[*tools, {"type": "tool_search_tool_bm25_20251119", "name": "s"}])) == ["a", "b", "c"]


def test_a_model_that_is_left_with_no_tool_is_told_so():
    alone = chat(tools=[SEARCH], tool_choice={"type": "auto"})
    assert not {"tools", "tool_choice"} & alone.keys()
    assert "not available here: web_search_20250305" in alone["messages"][0]["content"]
    assert chat(tools=[SEARCH, tool("a")])["messages"] == chat()["messages"] == HI


def test_sampling_and_the_session_are_passed_on():
    asked = chat(temperature=0, top_p=0.5, top_k=3, stop_sequences=["x"], metadata={"user_id": "session"})
    fields = ("temperature", "top_p", "top_k", "stop", "prompt_cache_key", "max_completion_tokens")
    assert list(map(asked.get, fields)) == [0, 0.5, 3, ["x"], "session", 9]


def test_an_empty_prefill_is_none():
    assert chat(messages=[*HI, {"role": "assistant", "content": ""}]) == chat()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": [turn("user")]}, "at least one message"),
        ({"messages": [turn("tool", text("a"))]}, r"messages\[0\]"),
        ({"messages": [turn("user", use("a"))]}, "'tool_use'"),
        ({"messages": [turn("user", PDF)]}, "^Could not process PDF"),
        ({"messages": [turn("user", PNG | {"source": {"type": "file", "file_id": "f"}})]}, "'file'"),
        ({"messages": [turn("user", PNG | {"source": {"type": "url", "url": "http://127.0.0.1/a"}})]}, "inline"),
        ({"messages": [*HI, turn("assistant", use("a"))]}, "tool_result"),
        ({"tools": [{"name": "a"}]}, "input_schema"),
        ({"tools": [{"type": "a\r\nx-evil: 1"}]}, r"tools\[0\].type"),
        ({"tools": [{"type": "a\n"}]}, r"tools\[0\].type"),
        ({"tools": [{"type": "搜索"}]}, r"tools\[0\].type"),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "a call is required"),
        ({"tools": [SEARCH, tool("a")], "tool_choice": {"type": "tool", "name": "web_search"}}, "runs no tools"),
        ({"thread": {"type": "continue", "previous_message_id": "m"}}, "keeps no threads"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(fields, words):
    with pytest.raises(Invalid, match=words):
        chat(**fields)
