"""The Message that a chat's chunks become, as Anthropic's client puts it together from the events."""

import json
import random
import re

import pytest
from anthropic.lib.streaming._messages import accumulate_event
from anthropic.types import RawMessageStreamEvent
from pydantic import TypeAdapter

from serve_app.api.anthropic.output import MessageBuilder, reasoning_in
from tests.support.fake_provider import chunk

EVENT = TypeAdapter(RawMessageStreamEvent)
USAGE = {"prompt_tokens": 7, "completion_tokens": 2, "total_tokens": 9}


def said(text):
    return chunk({"content": text})


def call(index, arguments, name=None):
    return chunk({"tool_calls": [{"index": index, "function": {"name": name, "arguments": arguments}}]})


def ended(reason, **fields):
    (last := chunk({}, reason))["choices"][0] |= fields
    return last


def summary(message):
    blocks = [
        block.get("text") or block.get("thinking") or (block["name"], block["input"]) for block in message["content"]
    ]
    return blocks, message["stop_reason"], message["stop_sequence"]


def built(*chunks, max_tokens=100, context=100):
    """Returns the summary of the whole Message, having checked that the stream is in order and adds up to the same."""
    whole, streamed = (MessageBuilder("m", "shown", max_tokens, context) for _ in range(2))
    whole.add([said("An attempt that broke off"), call(0, "{", "lost")])
    whole.reset()
    whole.add(list(chunks))
    events = [streamed.opening(5), *(event for one in chunks for event in streamed.add([one])), *streamed.finish(USAGE)]
    order = " ".join(f"{event['type']}{event.get('index', '')}" for event in events)
    block = r"( content_block_start(\d+)( content_block_delta\2)+ content_block_stop\2)"
    assert re.fullmatch(f"message_start{block}* message_delta message_stop", order)
    message, buffers = None, {}
    for event in events:
        message = accumulate_event(event=EVENT.validate_python(event), current_snapshot=message, json_bufs=buffers)
    expected = summary(whole.whole(USAGE))
    assert summary(message.to_dict()) == expected
    return expected


@pytest.mark.parametrize("seed", range(30))
def test_calls_come_out_whole_and_in_order_however_their_pieces_alternate(seed):
    rng = random.Random(seed)
    inputs = [{"text": 'a "}{ ü' * rng.randrange(3), "nested": {"n": n}} for n in range(rng.randrange(1, 4))]
    unsent, chunks = dict(enumerate(map(json.dumps, inputs))), [chunk({"reasoning_content": "Hm"}), said("So")]
    while unsent:
        index, size = rng.choice(list(unsent)) if seed % 2 else min(unsent), rng.choice([1, 3, 99])
        chunks.append(call(index, unsent[index][:size], f"f{index}"))
        unsent = {key: rest for key, text in unsent.items() if (rest := text[size:] if key == index else text)}
    begun = dict.fromkeys(one["choices"][0]["delta"]["tool_calls"][0]["index"] for one in chunks[2:])
    calls = [(f"f{index}", inputs[index]) for index in begun]
    assert built(*chunks, ended("stop")) == (["Hm", "So", *calls], "tool_use", None)


def test_white_space_makes_no_block_around_a_call_and_is_kept_elsewhere():
    assert built(said("\n"), call(0, "", "f"), said("\n"), ended("tool_calls"))[0] == [("f", {})]
    assert built(said(" "), said("a"), said(" "), ended("stop"))[0] == [" a "]
    assert built(said(" "), ended("stop"))[0] == [" "]
    assert built(call(0, "{}", "f"), said("After"), ended("tool_calls"))[0] == [("f", {}), "After"]


@pytest.mark.parametrize("arguments", ['{"path": "a', "[1]", "[" * 5000])
def test_arguments_that_are_no_object_do_not_pass_for_an_input(arguments):
    assert built(call(0, arguments, "f"), ended("length")) == ([("f", {"INVALID_JSON": arguments})], "max_tokens", None)


def test_each_way_of_ending_has_its_stop_reason():
    def ending(last, **limits):
        return built(said("a"), last, **limits)[1:]

    assert ending(ended("stop")) == ending(ended("stop", stop_reason=128009)) == ("end_turn", None)
    assert ending(ended("stop", stop_reason="</a>")) == ("stop_sequence", "</a>")
    assert ending(ended("content_filter")) == ("refusal", None)
    assert ending(ended("length")) == ending(ended("length"), max_tokens=2, context=9) == ("max_tokens", None)
    assert ending(ended("length"), context=9) == ("model_context_window_exceeded", None)


@pytest.mark.parametrize("signature", ["", "EqQBCgIYAhIM", "slotbook:", "slotbook:A", "slotbook:/w==", "slotbook:ü"])
def test_a_signature_that_holds_no_reasoning_gives_none(signature):
    assert reasoning_in(signature) == ""
