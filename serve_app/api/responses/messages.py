"""Translates a request's instructions and input items into chat messages."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, Literal

import orjson

from cluster.common.chunks import Json
from serve_app.api.responses.opaque import from_opaque
from serve_app.api.responses.tools import CUSTOM_INPUT, Name, function_name
from serve_app.common.bodies import StrictModel, validate
from serve_app.common.errors import invalid_value, unsupported


class _TypedObject(StrictModel):
    type: str


class _InputMessage(StrictModel):
    role: Literal["user", "assistant", "system", "developer"]
    content: Any


class _AgentMessage(StrictModel):
    content: Any


class _InputCall(StrictModel):
    call_id: str
    name: Name
    namespace: Name | None = None


class _InputFunctionCall(_InputCall):
    arguments: str


class _InputCustomCall(_InputCall):
    input: str


class _InputToolOutput(StrictModel):
    call_id: str | None = None
    name: Name | None = None
    namespace: Name | None = None
    output: Any


class _InputText(StrictModel):
    text: str


class _InputReasoning(StrictModel):
    content: list[_InputText] | None = None
    encrypted_content: str | None = None
    summary: list[_InputText] | None = None


class _InputOpaque(StrictModel):
    encrypted_content: str


class _InputRefusal(StrictModel):
    refusal: str


class _InputImage(StrictModel):
    image_url: str
    detail: str | None = None


def chat_messages(instructions: str | None, items: Iterable[tuple[str, object]]) -> list[Json]:
    """Each item comes with its place in the body, which a refusal names."""
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    messages += filter(None, (_message(item, at) for at, item in items))
    if not messages:
        raise invalid_value("input", "give at least one message.")
    return _results_first(_merge_neighbours(messages))


def item_type(item: object, at: str) -> str:
    if isinstance(item, dict) and item.get("type") is None:  # These two kinds may leave their type out.
        return "item_reference" if item.keys() - {"type"} == {"id"} else "message"
    return _type_of(item, at)


def _type_of(value: object, at: str) -> str:
    """Returns the `type` of the object at a place in the body, cut short since refusals quote it."""
    kind = value.get("type") if isinstance(value, dict) else None
    return (kind if isinstance(kind, str) else validate(value, _TypedObject, at).type)[:64]


def _message(item: object, at: str) -> Json | None:
    match item_type(item, at):
        case "message":
            message = validate(item, _InputMessage, at)
            role = "system" if message.role == "developer" else message.role  # Open models lack that role.
            content = _content(message.content, f"{at}.content")
            if role != "user" and not isinstance(content, str):
                raise invalid_value(f"{at}.content", "send images in a user message or a function's output.")
            return {"role": role, "content": content}
        case "agent_message":  # Codex's agents write to each other with these.
            return {"role": "user", "content": _content(validate(item, _AgentMessage, at).content, f"{at}.content")}
        case "function_call":
            call = validate(item, _InputFunctionCall, at)
            return _call(call, call.arguments)
        case "custom_tool_call":
            custom = validate(item, _InputCustomCall, at)
            return _call(custom, orjson.dumps({CUSTOM_INPUT: custom.input}).decode())
        case "function_call_output" | "custom_tool_call_output":
            return _result(validate(item, _InputToolOutput, at), at)
        case "reasoning":
            text = _reasoning(validate(item, _InputReasoning, at))
            return {"role": "assistant", "reasoning_content": text} if text else None
        case "compaction":
            if not (summary := from_opaque(validate(item, _InputOpaque, at).encrypted_content)):
                raise invalid_value(at, "another server made this compaction, and only that one can read it.")
            return {"role": "user", "content": summary}
        case "additional_tools":
            return None  # They are offered with the request's own tools.
        case other:
            cure = "Send messages, reasoning, and the calls and outputs of functions and custom tools."
            raise unsupported(f"{at}.type", f"{other!r} is not supported. {cure}")


def _call(call: _InputCall, arguments: str) -> Json:
    function = {"name": function_name(call.name, call.namespace), "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"id": call.call_id, "type": "function", "function": function}]}


def _result(result: _InputToolOutput, at: str) -> Json:
    content = _content(result.output, f"{at}.output")
    if result.call_id is not None:
        return {"role": "tool", "tool_call_id": result.call_id, "content": content}
    # Codex reports some things as an output that answers no call, which a chat can have only as the user's words.
    if not result.name:
        raise invalid_value(f"{at}.call_id", "give the id of the call that this answers.")
    source = f"Output of the tool {function_name(result.name, result.namespace)}:\n"
    named = source + content if isinstance(content, str) else [{"type": "text", "text": source}, *content]
    return {"role": "user", "content": named}


def _reasoning(item: _InputReasoning) -> str:
    """Clients keep different fields of the item, so this takes the fullest that is there."""
    content, summary = ("\n\n".join(part.text for part in parts or ()) for parts in (item.content, item.summary))
    return content or from_opaque(item.encrypted_content) or summary


def _content(content: object, at: str) -> str | list[Json]:
    """Returns plain text where that is possible, since every template takes it."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise invalid_value(at, "give text or a list of parts.")
    parts = [_part(part, f"{at}[{index}]") for index, part in enumerate(content)]
    return "\n".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts


def _part(part: Any, at: str) -> Json:
    match _type_of(part, at):
        case "input_text" | "output_text":
            return {"type": "text", "text": validate(part, _InputText, at).text}
        case "encrypted_content":  # It is in an agent's message, which a model here wrote in the clear.
            return {"type": "text", "text": validate(part, _InputOpaque, at).encrypted_content}
        case "refusal":
            return {"type": "text", "text": validate(part, _InputRefusal, at).refusal}
        case "input_image" if part.get("file_id"):
            raise unsupported(f"{at}.file_id", "Slotbook keeps no files. Send the image as a data: URL in image_url.")
        case "input_image":
            image = validate(part, _InputImage, at)
            detail = {"detail": image.detail} if image.detail in ("low", "high") else {}  # A chat has no other levels.
            return {"type": "image_url", "image_url": {"url": image.image_url, **detail}}
        case "input_file":
            raise unsupported(f"{at}.type", "Slotbook reads no files. Send the file's text as input_text.")
        case other:
            raise unsupported(f"{at}.type", f"{other!r} is not supported. Send input_text or input_image parts.")


def _merge_neighbours(messages: list[Json]) -> Iterator[Json]:
    """Templates want an assistant's reasoning, text and calls in one turn, and many allow one system message."""
    for role, group in groupby(messages, key=lambda message: message["role"]):
        if role in ("user", "tool"):
            yield from group
            continue
        turn = list(group)
        merged: Json = {"role": role, "content": _joined(turn, "content")}
        if reasoning := _joined(turn, "reasoning_content"):
            merged["reasoning_content"] = reasoning
        if calls := [call for message in turn for call in message.get("tool_calls", ())]:
            merged |= {"content": merged["content"] or None, "tool_calls": calls}
        yield merged


def _results_first(messages: Iterable[Json]) -> list[Json]:
    """Templates want the results of calls right after them, so a message that came between those is moved behind."""
    ordered: list[Json] = []
    for is_assistants, group in groupby(messages, key=lambda message: message["role"] == "assistant"):
        stretch = list(group)
        if not is_assistants and ordered and "tool_calls" in ordered[-1]:
            stretch.sort(key=lambda message: message["role"] != "tool")
        ordered += stretch
    return ordered


def _joined(messages: list[Json], field: str) -> str:
    return "\n\n".join(message[field] for message in messages if message.get(field))
