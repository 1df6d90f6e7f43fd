"""A provider that refuses what a real engine refuses, and whose model is a function that a test writes."""

import json
import re
import threading
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from tests.support.fake_provider import chunk
from tests.support.local_http import LocalHttp


class Turn(NamedTuple):
    """What the model answers. Each call is a function's name and its arguments."""

    text: str = ""
    calls: tuple[tuple[str, dict], ...] = ()
    reasoning: str = ""
    after_s: float = 0
    """The provider sends nothing for this long, not even its status."""


class Answered(NamedTuple):
    request: dict
    turn: Turn
    input_tokens: int
    output_tokens: int


class Refused(Exception):
    """A request that the provider answers with 400."""


@dataclass
class StrictProvider(LocalHttp):
    """Streams `model(request)` in pieces. A token is four characters, and `max_tokens` counts toward the context."""

    model: object
    context: int

    def __post_init__(self):
        self.answered, self.refused = [], []
        self._call_numbers, self._closed = count(), threading.Event()
        super().__init__()

    def handle(self, request):
        if request.command == "GET":
            return request.answer(200, b'{"data": []}')
        body = json.loads(request.rfile.read(int(request.headers["content-length"])))
        try:
            input_tokens, limit = self._admit(body)
            turn = self.model(body)
        except Refused as refusal:
            self.refused.append(str(refusal))
            error = {"message": str(refusal), "type": "BadRequestError", "param": None, "code": 400}
            return request.answer(400, json.dumps({"error": error}).encode(), content_type="application/json")
        self._closed.wait(turn.after_s)
        deltas = list(self._deltas(turn))
        ending = "length" if len(deltas) > limit else "tool_calls" if turn.calls else "stop"
        output_tokens = min(len(deltas), limit)
        usage = {
            "prompt_tokens": input_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": input_tokens + output_tokens,
            "completion_tokens_details": {"reasoning_tokens": min(len(_tokens(turn.reasoning)), limit)},
        }
        chunks = [chunk({"role": "assistant", "content": ""}), *map(chunk, deltas[:limit]), chunk({}, ending)]
        events = [*map(json.dumps, chunks), json.dumps(chunk({}) | {"choices": [], "usage": usage}), "[DONE]"]
        self.answered.append(Answered(body, turn, input_tokens, output_tokens))
        stream = "".join(f"data: {event}\n\n" for event in events)
        return request.answer(200, stream.encode(), content_type="text/event-stream")

    def close(self):
        self._closed.set()
        super().close()

    def _admit(self, body):
        """Returns the prompt's tokens, and the most that the answer may have."""
        _check_tools(body)
        _check_conversation(body["messages"])
        texts = [text_of(message) + json.dumps(message.get("tool_calls", "")) for message in body["messages"]]
        input_tokens = len(_tokens("".join(texts) + json.dumps(body.get("tools", ""))))
        asked = body.get("max_completion_tokens") or body.get("max_tokens") or 0
        if input_tokens + (asked or 1) > self.context:
            raise Refused(
                f"This model's maximum context length is {self.context} tokens. However, you requested "
                f"{input_tokens + asked} tokens ({input_tokens} in the messages, {asked} in the completion)."
            )
        return input_tokens, asked or self.context - input_tokens

    def _deltas(self, turn):
        yield from ({"reasoning": token} for token in _tokens(turn.reasoning))
        yield from ({"content": token} for token in _tokens(turn.text))
        for index, (name, arguments) in enumerate(turn.calls):
            opening = {"id": f"call_{next(self._call_numbers)}", "type": "function", "function": {"name": name}}
            pieces = ({"function": {"arguments": token}} for token in _tokens(json.dumps(arguments)))
            yield from ({"tool_calls": [{"index": index, **piece}]} for piece in (opening, *pieces))


def text_of(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _tokens(text):
    return re.findall(r".{1,4}", text, re.DOTALL)


def _require(condition, message):
    if not condition:
        raise Refused(message)


def _check_tools(body):
    tools = body.get("tools")
    _require(tools or not {"tools", "tool_choice"} & body.keys(), "tools and tool_choice need at least one tool.")
    _require(all(tool["type"] == "function" for tool in tools or ()), "Only functions can be tools.")
    names = [tool["function"]["name"] for tool in tools or ()]
    _require(len(set(names)) == len(names), "Two tools have one name.")
    _require(all(re.fullmatch(r"[\w-]{1,64}", name, re.ASCII) for name in names), f"A name in {names} is invalid.")


def _check_conversation(messages):
    """Takes a system message only at the start, and needs each tool call to be answered before anything else."""
    unanswered = set()
    for position, message in enumerate(messages):
        role, content = message["role"], message.get("content")
        _require(role in ("system", "user", "assistant", "tool"), f"Unexpected message role: {role}.")
        _require(role != "system" or position == 0, "System message must be at the beginning.")
        kinds = {part["type"] for part in content} if isinstance(content, list) else set()
        _require(kinds <= ({"text", "image_url"} if role == "user" else {"text"}), f"A {role} message has {kinds}.")
        if role == "tool":
            _require(message["tool_call_id"] in unanswered, "A tool message answers no call before it.")
            unanswered.remove(message["tool_call_id"])
            continue
        _require(not unanswered, f"The calls {unanswered} have no results.")
        for call in message.get("tool_calls", ()):
            _require(isinstance(json.loads(call["function"]["arguments"]), dict), "Arguments must be an object.")
            unanswered.add(call["id"])
    _require(not unanswered and role != "system", "The conversation leaves the model nothing to answer.")
