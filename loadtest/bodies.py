"""The requests that users bring. An agent's is about 50 KB, as Codex's and Claude Code's are."""

import json
import random
from typing import NamedTuple

from loadtest.load_client import Body

CHAT, EMBEDDINGS = "/v1/chat/completions", "/v1/embeddings"
_SOURCE = (
    *("the", "a", "file", "test", "when", "you", "must", "read", "before", "it", "changes", "never", "run", "and"),
    *("def", "return", "self.path,", "open(name)", '"utf-8"', "{}", "0.25", "README.md", "result.\n", "if", "None:\n"),
)
_TOOLS, _CALLS = 20, 8


class Shape(NamedTuple):
    path: str
    body: Body
    as_chat: Body | None = None
    """The same request for an engine, if that does not serve the path."""

    @property
    def is_engines_own(self) -> bool:
        return self.as_chat is None


HI = Shape(CHAT, {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1})


def _text(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(_SOURCE, k=words))


def shapes() -> dict[str, Shape]:
    rng = random.Random(0)
    system, task = _text(rng, 2000), _text(rng, 100)
    tools = [(f"tool_{number}", _text(rng, 100), _schema(rng)) for number in range(_TOOLS)]
    calls = [(f"call_{number}", {"path": _text(rng, 5)}, _text(rng, 270)) for number in range(_CALLS)]
    chat: Body = {"stream": True, "max_tokens": 1, "tools": [], "messages": [{"role": "system", "content": system}]}
    responses: Body = {"stream": True, "max_output_tokens": 1, "store": False, "instructions": system}
    messages: Body = {"stream": True, "max_tokens": 1, "system": [{"type": "text", "text": system}]}
    responses |= {"tools": [], "input": [{"role": "user", "content": task}]}
    messages |= {"tools": [], "messages": [{"role": "user", "content": task}]}
    chat["messages"].append({"role": "user", "content": task})
    for name, description, schema in tools:
        function = {"name": name, "description": description, "parameters": schema}
        chat["tools"].append({"type": "function", "function": function})
        responses["tools"].append({"type": "function", **function})
        messages["tools"].append({"name": name, "description": description, "input_schema": schema})
    for call, arguments, result in calls:
        function = {"name": "tool_0", "arguments": json.dumps(arguments)}
        chat["messages"] += [
            {"role": "assistant", "tool_calls": [{"id": call, "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": call, "content": result},
        ]
        responses["input"] += [
            {"type": "function_call", "call_id": call, **function},
            {"type": "function_call_output", "call_id": call, "output": result},
        ]
        messages["messages"] += [
            {"role": "assistant", "content": [{"type": "tool_use", "id": call, "name": "tool_0", "input": arguments}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call, "content": result}]},
        ]
    texts = {"input": [_text(rng, 200) for _ in range(16)], "encoding_format": "base64"}
    return {
        "agent, chat": Shape(CHAT, chat),
        "agent, Responses": Shape("/v1/responses", responses, chat),
        "agent, Messages": Shape("/v1/messages", messages, chat),
        "16 embeddings": Shape(EMBEDDINGS, texts),
    }


def _schema(rng: random.Random) -> Body:
    properties = {name: {"type": "string", "description": _text(rng, 15)} for name in ("path", "pattern", "limit")}
    return {"type": "object", "properties": properties, "required": ["path"], "additionalProperties": False}
