"""Lays a chat's messages out so that a chat template takes them, and keeps all text but reasoning that is refused.

Every function here works from the front and moves no text backward past an answer. So a conversation that has grown
begins as it did before, and the replica's prefix cache still holds it.
"""

import hashlib
from collections.abc import Iterator
from itertools import takewhile

import orjson

from cluster.common.chunks import Json
from cluster.common.errors import Refusal
from serve_app.common.bodies import parse_object

_SYSTEM_ROLES = ("system", "developer")
_EMPTY: tuple[object, ...] = (None, [])
_FILLER = "..."
"""The text of a turn that only a template needs. Some refuse an empty one."""
_IMAGE_FOLLOWS = {"type": "text", "text": "[An image, which follows.]"}

# Every chat gets this layout.


def standard_layout(messages: list[Json]) -> list[Json]:
    """Leaves one system message, at the start. Templates refuse a later one, drop it, or move it to the start.

    A later one stays in its place, as part of what the user or a tool says there. After a tool's result it must not be
    a turn of its own, since templates forget the model's reasoning when the user speaks.
    """
    messages = list(map(_tidied, messages))
    opening = list(takewhile(lambda message: message["role"] in _SYSTEM_ROLES, messages))
    laid_out = [_joined(opening) | {"role": "system"}] if opening else []
    waiting: list[Json] = []
    for message in messages[len(opening) :]:
        if message["role"] in _SYSTEM_ROLES:
            waiting.append({"role": "user", "content": _marked(message.get("content"))})
        elif waiting and not _takes_text(laid_out[-1]) and _takes_text(message):
            laid_out.append(message | {"content": _joined([*waiting, message])["content"]})
            waiting = []
        else:
            _place(waiting, laid_out)
            laid_out.append(message)
    _place(waiting, laid_out)
    return _with_images_after_results(laid_out)


def _with_images_after_results(messages: list[Json]) -> list[Json]:
    """Many servers take only text from a tool, so its images begin the user's turn that follows the results."""
    laid_out: list[Json] = []
    shown: list[Json] = []
    for message in messages:
        parts = content if isinstance(content := message.get("content"), list) else []
        if message["role"] != "tool" and shown:
            if message["role"] == "user":
                message = _joined([*shown, message])
            else:
                laid_out.append(_joined(shown))
            shown = []
        elif message["role"] == "tool" and (images := [part for part in parts if part.get("type") == "image_url"]):
            shown.append({"role": "user", "content": images})
            parts = [_IMAGE_FOLLOWS if part.get("type") == "image_url" else part for part in parts]
            message = message | {"content": _text(parts) or parts}
        laid_out.append(message)
    return [*laid_out, _joined(shown)] if shown else laid_out


def _place(waiting: list[Json], laid_out: list[Json]) -> None:
    if waiting:
        laid_out.append(_joined([laid_out.pop(), *waiting] if _takes_text(laid_out[-1]) else waiting))
        waiting.clear()


def _takes_text(message: Json) -> bool:
    return message["role"] in ("user", "tool")


def _tidied(message: Json) -> Json:
    """Clients send an answer back as they got it, and strict servers refuse its fields that are empty."""
    tidy = {"role": message["role"]} | {name: value for name, value in message.items() if value not in _EMPTY}
    if reasoning := tidy.pop("reasoning", None):
        tidy["reasoning_content"] = tidy.get("reasoning_content") or reasoning
    for call in _calls(tidy) if "tool_calls" in tidy else ():
        call.setdefault("type", "function")
        call["function"]["arguments"] = _as_object(call["function"].get("arguments"))
    return tidy if "content" in tidy else tidy | {"content": None if "tool_calls" in tidy else tidy.get("refusal", "")}


def _as_object(given: object) -> str:
    """Engines refuse or drop arguments that are no JSON object, so one call that was cut short would end a chat."""
    arguments = (given or "{}") if isinstance(given, str | None) else orjson.dumps(given).decode()
    try:
        parse_object(arguments.encode())
    except Refusal:
        return orjson.dumps({"invalid_json": arguments}).decode()
    return arguments


def _marked(content: str | list[Json] | None) -> list[Json]:
    parts = _parts(content)
    if (text := _text(parts)) is None:
        return [*_parts("<system>"), *parts, *_parts("</system>")]
    return _parts(f"<system>\n{text}\n</system>")


# A chat gets these layouts only from a replica that has refused it without them.


def with_reasoning_renamed(messages: list[Json]) -> list[Json]:
    """Groq and Cerebras know an earlier answer's reasoning only as `reasoning`."""
    return [{name.replace("reasoning_content", "reasoning"): one[name] for name in one} for one in messages]


def without_reasoning(messages: list[Json]) -> list[Json]:
    """Some servers take an earlier answer's reasoning under neither name, and agents send it back in every turn."""
    return [{name: one[name] for name in one if name != "reasoning"} for one in messages]


def with_short_call_ids(messages: list[Json]) -> list[Json]:
    """Mistral's templates take only ids of nine letters and digits."""

    def shorten(holder: Json, name: str) -> None:
        if name in holder and not (len(given := str(holder[name])) == 9 and given.isalnum()):
            holder[name] = hashlib.sha256(given.encode()).hexdigest()[:9]

    for message in messages:
        shorten(message, "tool_call_id")
        for call in _calls(message):
            shorten(call, "id")
    return messages


def with_one_call_per_turn(messages: list[Json]) -> list[Json]:
    """Llama 3's templates take no parallel calls, so each later call moves down to just before its result."""
    laid_out: list[Json] = []
    later: dict[str, Json] = {}
    for message in messages:
        if message["role"] != "tool":
            laid_out += later.values()
            later = {}
        elif turn := later.pop(str(message.get("tool_call_id")), None):
            laid_out.append(turn)
        if len(calls := list(_calls(message))) > len({str(call.get("id")) for call in calls}):
            return messages  # Their results cannot be told apart.
        if len(calls) > 1:
            later = {str(one.get("id")): {"role": "assistant", "content": "", "tool_calls": [one]} for one in calls[1:]}
            message = message | {"tool_calls": calls[:1]}
        laid_out.append(message)
    return laid_out + list(later.values())


def with_alternating_roles(messages: list[Json]) -> list[Json]:
    """Gemma's and Mistral's templates want the user to begin, and the assistant to speak before the user does again."""
    turns: list[list[Json]] = []
    for message in messages:
        role, last = message["role"], turns[-1][-1]["role"] if turns else "system"
        if role == last and role in ("user", "assistant"):
            turns[-1].append(message)
            continue
        if (last, role) in (("system", "assistant"), ("tool", "user")):
            turns.append([{"role": "user" if role == "assistant" else "assistant", "content": _FILLER}])
        turns.append([message])
    return list(map(_joined, turns))


def without_system_message(messages: list[Json]) -> list[Json]:
    """Gemma 2's template and Mistral's first ones have no system role, so the user says its text."""
    first, *rest = messages
    if first["role"] != "system":
        return messages
    return with_alternating_roles([{"role": "user", "content": first.get("content")}, *rest])


def _joined(messages: list[Json]) -> Json:
    """Makes one message of several, with the first one's role."""
    if len(messages) == 1 and messages[0]["role"] != "user":
        return messages[0]
    parts = [part for message in messages for part in _parts(message.get("content"))]
    fields = {name: value for message in reversed(messages) for name, value in message.items()}
    if calls := [call for message in messages for call in _calls(message)]:
        fields["tool_calls"] = calls
    if thoughts := [str(thought) for message in messages if (thought := message.get("reasoning_content"))]:
        fields["reasoning_content"] = "\n\n".join(thoughts)
    return fields | {"content": parts if (text := _text(parts)) is None else text}


def _parts(content: str | list[Json] | None) -> list[Json]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}] if content else []


def _text(parts: list[Json]) -> str | None:
    """Returns the parts as one text, which every template takes, or None if some are not text."""
    is_text = all(part.get("type") == "text" and isinstance(part.get("text"), str) for part in parts)
    return "\n\n".join([part["text"] for part in parts]) if is_text else None


def _calls(message: Json) -> Iterator[Json]:
    """Yields the calls of functions. It is for the replica to refuse what is malformed."""
    calls = message.get("tool_calls")
    for call in calls if isinstance(calls, list) else ():
        if isinstance(call, dict) and isinstance(call.get("function"), dict):
            yield call
