"""What is continued, what is asked for the rest, and what the client then sees and pays."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.common.errors import ReplicaFailed
from cluster.protocol.snapshot import ANY_WEIGHTS
from serve_app.api.openai.routes import OpenAiForm, StreamedReply
from serve_app.pipeline.generation import GenerationHandler
from serve_app.pipeline.handler import Attempt
from serve_app.pipeline.request import parse_request
from serve_app.pipeline.stop_strings import StopMatcher
from serve_app.scheduler.request import ScheduledRequest
from tests.support.pools import replica, route

HI = [{"role": "user", "content": "Hi"}]
VLLM = replica(weights_id="w", context=100)
LLAMACPP = replace(VLLM, dialect="llamacpp")
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def request(**fields):
    endpoint, given = ("completions", {}) if "prompt" in fields else ("chat/completions", {"messages": HI})
    return parse_request(endpoint, json.dumps({"model": "m", "stream": True, **given, **fields}).encode())


class Script:
    """A generation whose replicas say what they are told to: a token is its text, or that and its ids."""

    status, is_whole = 200, True

    def __init__(self, **fields):
        self.sent, self.asked = b"", []
        reply = StreamedReply(self._send, OpenAiForm(parsed := request(**fields)), wants_usage=False)
        self.handler = GenerationHandler(parsed, "salt", reply)
        self.handler.demand(route())

    async def attempt(self, *tokens, on=VLLM, finish=None, delta=None):
        """Returns whether the answer is whole."""
        scheduled = ScheduledRequest("acme", 1, 0, can_continue=True, replica=on)
        path, body = self.handler.upstream_request(scheduled, None)
        self.asked.append((path, json.loads(body)))
        self._events, count = [], 0
        for text, ids in (token if isinstance(token, tuple) else (token, [9]) for token in tokens):
            said = {"text": text} if path == "completions" else {"delta": {"content": text, **(delta or {})}}
            choice = {"index": 0, **said, "token_ids": ids, "finish_reason": None}
            chunk = {"id": str(len(self.asked)), "choices": [choice], "prompt_token_ids": None if count else [1, 2]}
            count += len(ids)
            chunk |= {"usage": {"prompt_tokens": 2, "completion_tokens": count}}
            self._events.append(chunk | {"timings": {"prompt_n": 2, "predicted_n": count}})
        self._events[-1]["choices"][0]["finish_reason"] = finish
        try:
            await self.handler.relay(self, Attempt(scheduled, {}, False, lambda: None, lambda: None))
        except ReplicaFailed:
            self.can_retry = self.handler.rewind(scheduled)
            return False
        return True

    async def read(self):
        return b"data: %b\n\n" % json.dumps(self._events.pop(0)).encode() if self._events else b""

    async def _send(self, message):
        self.sent += message.get("body", b"")

    @property
    def received(self):
        choices = [json.loads(line[6:])["choices"][0] for line in self.sent.split(b"\n\n") if line]
        text = "".join(
            choice["delta"].get("content", "") if "delta" in choice else choice["text"] for choice in choices
        )
        return text, [c["finish_reason"] for c in choices if c["finish_reason"]], self.handler.count().output_tokens


@pytest.mark.parametrize(
    "fields",
    [
        *({"n": 2}, {"prompt": ["a", "b"]}, {"seed": 0}, {"seed": 1, "temperature": 0.1}),
        *({"presence_penalty": 1}, {"logprobs": True}, {"prompt": "a", "logprobs": 0}, {"prompt": "a", "echo": True}),
        *({"min_tokens": 2}, {"messages": [*HI, {"role": "assistant", "content": "A"}]}),
        *({"stop": [""]}, {"bad_words": ["a"]}, {"stop": ["a"] * 17}, {"stop": "a", "stop_token_ids": [5]}),
    ],
)
def test_what_a_longer_prompt_would_change_is_not_continued(fields):
    assert not request(**fields).can_continue


@pytest.mark.parametrize(
    "fields",
    [
        *({"seed": 1, "temperature": 0}, {"temperature": 1}, {"tools": TOOLS, "tool_choice": "none"}, {"tools": []}),
        *({"presence_penalty": 0, "logprobs": False, "response_format": {"type": "text"}}, {"stop": ["\n", "a"]}),
    ],
)
def test_the_defaults_that_clients_write_out_do_not_prevent_it(fields):
    assert request(**fields).can_continue


@pytest.mark.parametrize(
    "fields",
    [
        *({"response_format": {"type": "json_object"}}, {"grammar": "x"}, {"structured_outputs": {"regex": "a"}}),
        *({"json_schema": {}}, {"prompt": "a", "guided_choice": ["a"]}, {"tools": TOOLS, "tool_choice": "required"}),
    ],
)
async def test_constrained_output_is_held_back_and_generated_again_under_its_constraint(fields):
    await (script := Script(**fields)).attempt("a", "b")
    assert (script.sent, script.can_retry) == (b"", True)
    await script.attempt("c", "d", "e", finish="stop")
    assert (script.asked[1], script.received) == (script.asked[0], ("cde", ["stop"], 3))


async def test_ids_are_used_and_the_tokens_of_an_unfinished_character_are_generated_again_and_paid_once():
    script = Script(max_tokens=10, chat_template_kwargs={"a": 1})
    await script.attempt(("a", [3]), ("", [4]))
    assert await script.attempt(("", [4]), ("é", [5]), finish="stop")
    path, rest = script.asked[1]
    assert (path, rest["prompt"], rest["max_tokens"], rest["cache_salt"]) == ("completions", [1, 2, 3], 9, "salt")
    assert (script.received, rest.keys() & {"messages", "chat_template_kwargs"}) == (("aé", ["stop"], 3), set())


async def test_with_no_limit_it_asks_for_the_rest_of_the_context_since_completions_default_to_sixteen():
    await (script := Script()).attempt("a")
    await script.attempt("b")
    assert script.asked[1][1]["max_tokens"] == 97


@pytest.mark.parametrize(("limit", "rest"), [(100, ("completions", 99)), (None, ("chat/completions", None))])
async def test_a_provider_is_not_held_to_the_context_that_its_route_was_given(limit, rest):
    script, provider = Script(max_tokens=limit), replace(VLLM, is_provider=True, context=None)
    await script.attempt("a", on=provider)
    await script.attempt("b", on=provider)
    path, body = script.asked[1]
    assert (path, body.get("max_tokens")) == rest


@pytest.mark.parametrize(
    ("tokens", "then"),
    [([("a", [3, 4])], VLLM), (["a"], LLAMACPP), (["a"], replace(VLLM, is_provider=True, weights_id=ANY_WEIGHTS))],
    ids=["the last id may be part of a character", "another dialect", "another tokenizer"],
)
async def test_else_the_final_message_is_continued(tokens, then):
    await (script := Script()).attempt(*tokens)
    await script.attempt("b", on=then, finish="stop")
    path, rest = script.asked[1]
    assert (path, rest["messages"][-1], script.received[0]) == (
        "chat/completions",
        {"role": "assistant", "content": "a"},
        "ab",
    )
    assert (rest["continue_final_message"], rest["add_generation_prompt"]) == (True, False)


@pytest.mark.parametrize(("prompt", "rest"), [("Hi", "Hia"), (["Hi"], "Hia"), ([7], [7, "a"]), ([[7]], [7, "a"])])
async def test_or_the_text_is_added_to_the_prompt(prompt, rest):
    await (script := Script(prompt=prompt)).attempt("a", on=LLAMACPP)
    await script.attempt("b", on=LLAMACPP)
    assert (script.asked[1][1]["prompt"], script.asked[1][1]["max_tokens"]) == (rest, 15)


@pytest.mark.parametrize(
    ("rest", "received"),
    [
        ((" ", "\n", "b"), ("a \nb", ["stop"], 4)),
        ((" \n\n", "b"), ("a \n\nb", ["stop"], 5)),
        (("b", " "), ("a \nb ", ["stop"], 5)),
    ],
)
async def test_white_space_before_the_seam_is_said_and_paid_for_once_whatever_the_template_trims(rest, received):
    await (script := Script()).attempt("a", (" \n", [3, 4]))
    await script.attempt(*rest, finish="stop")
    assert (script.asked[1][1]["messages"][-1]["content"], script.received) == ("a", received)


async def test_tokens_that_llama_cpp_held_back_for_a_stop_string_are_paid_for_once():
    await (script := Script(prompt="Hi", stop="bx")).attempt("a", "", on=LLAMACPP)
    await script.attempt("", "bc", on=LLAMACPP, finish="stop")
    assert script.received == ("abc", ["stop"], 3)


async def test_a_stop_string_that_spans_the_seam_ends_the_answer():
    await (script := Script(stop="END")).attempt("a", "E")
    assert await script.attempt("N", "Db", "c", "d")
    assert (script.received, script.asked[0][1]["include_stop_str_in_output"]) == (("a", ["stop"], 4), True)
    assert b'"stop_reason":"END"' in script.sent


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=3))
def test_stops_show_the_text_up_to_the_first_however_it_is_cut(texts, stops):
    matcher, shown, read = StopMatcher(stops), "", ""
    for number, text in enumerate(texts, 1):
        if not matcher.met:
            read += text
            shown += matcher.read(text, is_last=number == len(texts))
    assert shown == min((read.partition(stop)[0] for stop in stops), key=len)


async def test_an_answer_with_all_its_tokens_needs_no_other_attempt():
    assert await (script := Script(max_tokens=2, stop="b!")).attempt("a", "b", on=LLAMACPP)
    assert script.received == ("ab", ["length"], 2)


async def test_an_engine_that_drops_a_request_has_not_finished_it():
    assert not await (script := Script()).attempt("a", finish="abort")
    assert (script.can_retry, script.received) == (True, ("a", [], 1))


async def test_what_is_neither_text_nor_reasoning_cannot_be_continued_once_it_was_sent():
    await (script := Script()).attempt("", delta={"refusal": "No"})
    assert not script.can_retry


def test_only_the_same_weights_continue_an_answer_and_a_provider_is_taken_at_its_word():
    scheduled = ScheduledRequest("acme", 1, 0, weights_id="w")
    assert [scheduled.may_use(replica(weights_id=w)) for w in ("w", ANY_WEIGHTS, "other", None)] == [
        True,
        True,
        False,
        False,
    ]
