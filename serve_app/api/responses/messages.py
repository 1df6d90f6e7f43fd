"""Translates a request's instructions and input items into chat messages."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, Literal

from cluster.common.chunks import Json
from serve_app.common.bodies import StrictModel, validate
from serve_app.common.errors import invalid_value, unsupported


class _TypedObject(StrictModel):
    type: str


class _InputMessage(StrictModel):
    role: Literal["user", "assistant", "system", "developer"]
    content: Any


class _InputCall(StrictModel):
    call_id: str
    name: str
    arguments: str


class _InputToolOutput(StrictModel):
    call_id: str
    output: Any


class _InputText(StrictModel):
    text: str


class _InputRefusal(StrictModel):
    refusal: str


class _InputImage(StrictModel):
    image_url: str
    detail: str | None = None


def chat_messages(instructions: str | None, items: object) -> list[Json]:
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if not isinstance(items, list):
        raise invalid_value("input", "give text or a list of items.")
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    messages += filter(None, (_message(item, f"input[{index}]") for index, item in enumerate(items)))
    if not messages:
        raise invalid_value("input", "give at least one message.")
    return list(_merge_neighbours(messages))


def type_of(value: object, at: str) -> str:
    """Returns the `type` of the object at a place in the body, cut short since refusals quote it."""
    return validate(value, _TypedObject, at).type[:64]


def _message(item: object, at: str) -> Json | None:
    match _item_type(item, at):
        case "message":
            message = validate(item, _InputMessage, at)
            role = "system" if message.role == "developer" else message.role  # Open models lack that role.
            content = _content(message.content, f"{at}.content")
            if role != "user" and not isinstance(content, str):
                raise invalid_value(f"{at}.content", "send images in a user message or a function's output.")
            return {"role": role, "content": content}
        case "function_call":
            call = validate(item, _InputCall, at)
            function = {"name": call.name, "arguments": call.arguments or "{}"}  # Templates parse the arguments.
            tool_call = {"id": call.call_id, "type": "function", "function": function}
            return {"role": "assistant", "content": None, "tool_calls": [tool_call]}
        case "function_call_output":
            result = validate(item, _InputToolOutput, at)
            return {"role": "tool", "tool_call_id": result.call_id, "content": _content(result.output, f"{at}.output")}
        case "reasoning":
            return None  # A chat has no standard place for it.
        case "item_reference":
            raise unsupported(at, "Slotbook keeps no items to refer to. Send the item itself.")
        case other:
            raise unsupported(
                f"{at}.type", f"{other!r} is not supported. Send message, function_call or function_call_output items."
            )


def _item_type(item: object, at: str) -> str:
    if isinstance(item, dict) and item.get("type") is None:  # These two kinds may leave their type out.
        return "item_reference" if item.keys() - {"type"} == {"id"} else "message"
    return type_of(item, at)


def _content(content: object, at: str) -> str | list[Json]:
    """Returns plain text where that is possible, since every template takes it."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise invalid_value(at, "give text or a list of parts.")
    parts = [_part(part, f"{at}[{index}]") for index, part in enumerate(content)]
    return "\n".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts


def _part(part: Any, at: str) -> Json:
    match type_of(part, at):
        case "input_text" | "output_text":
            return {"type": "text", "text": validate(part, _InputText, at).text}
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
    """Templates want an assistant's text and calls in one turn, and many allow only one system message."""
    for role, group in groupby(messages, key=lambda message: message["role"]):
        if role in ("user", "tool"):
            yield from group
            continue
        turn = list(group)
        text = "\n\n".join(message["content"] for message in turn if message["content"])
        calls = [call for message in turn for call in message.get("tool_calls", ())]
        yield {"role": role, "content": text or None, "tool_calls": calls} if calls else {"role": role, "content": text}
