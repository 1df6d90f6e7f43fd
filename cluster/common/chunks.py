"""Mends and encodes OpenAI's streamed chunks, and joins them into the response that they add up to."""

import re
from typing import Any

import orjson

Json = dict[str, Any]

DONE = b"data: [DONE]\n\n"

FINISH_REASONS = (None, "stop", "length", "tool_calls", "content_filter")
_OTHER_FINISH_REASONS = {
    "content_filter": "filter|safety|sensitive|refusal|recitation|block|prohibited|guardrail",
    "tool_calls": "^(tool|function)_?(calls?|use)$",
    "length": "length|max_|limit|context|repetition",
}
"""The words in other servers' finish reasons. Any that has none of them, such as `eos` or `end_turn`, is a stop."""

_APPENDED_FIELDS = {"text", "content", "refusal", "reasoning", "reasoning_content", "arguments"}
"""Each chunk adds to the text of these fields. For any other text, the last value that is not empty wins."""


def mend_choice(choice: Json) -> None:
    """Gives a choice one of OpenAI's finish reasons, and content that is text. Mistral's is a list of parts."""
    if (reason := choice.get("finish_reason")) not in FINISH_REASONS:
        known = (name for name, words in _OTHER_FINISH_REASONS.items() if re.search(words, str(reason).lower()))
        choice["finish_reason"] = next(known, "stop") if reason else None
        if reason:
            choice["native_finish_reason"] = reason
    if isinstance(parts := (delta := choice.get("delta") or {}).get("content"), list):
        delta["content"] = _text_of(parts) or None
        if reasoning := "".join([_text_of(part.get("thinking") or "") for part in parts]):
            delta["reasoning_content"] = reasoning


def _text_of(parts: str | list[Json]) -> str:
    return parts if isinstance(parts, str) else "".join([part.get("text") or "" for part in parts])


def sse_event(chunk: Json) -> bytes:
    """Encodes one chunk as a server-sent event."""
    return b"data: %b\n\n" % orjson.dumps(chunk)


class ChunkAssembler:
    """Builds the response that a request without `stream` expects from the chunks of a streamed one."""

    def __init__(self) -> None:
        self._whole: Json = {"choices": []}

    def add(self, chunk: Json) -> None:
        _merge(self._whole, chunk)

    def answer(self, usage: Json) -> Json:
        """Returns the whole response. Call it once, after the last chunk."""
        whole: Json = self._whole | {"usage": usage}
        whole.pop("obfuscation", None)  # OpenAI pads chunks with this field. A whole answer has none.
        whole["choices"].sort(key=lambda choice: choice["index"])
        for choice in whole["choices"]:
            choice.setdefault("logprobs", None)
            if "delta" in choice:
                whole["object"] = "chat.completion"
                choice["message"] = _message(choice.pop("delta"))
        return whole


def _message(delta: Json) -> Json:
    """Turns the merged deltas of one choice into a chat message."""
    calls = delta.pop("tool_calls", None) or []
    for call in calls:
        del call["index"]
    content = delta.get("content") or (None if calls else "")
    message: Json = {"refusal": None, "annotations": []} | delta | {"role": "assistant", "content": content}
    return message | ({"tool_calls": calls} if calls else {})


def _merge(whole: Json, part: Json) -> None:
    """Merges a chunk, or a nested part of one, into `whole` in place."""
    for key, value in part.items():
        known = whole.get(key)
        if key in ("choices", "tool_calls") and value:
            whole[key] = _merge_by_index(known or [], value)
        elif isinstance(value, dict):
            whole[key] = known or {}
            _merge(whole[key], value)
        elif known is None:
            whole[key] = value
        elif isinstance(value, list) or (key in _APPENDED_FIELDS and value):
            whole[key] += value
        elif value:
            whole[key] = value


def _merge_by_index(known: list[Json], parts: list[Json]) -> list[Json]:
    """Merges choices or tool calls, whose fragments say by their `index` which one they belong to."""
    for part in parts:
        index = part.get("index", len(known))
        for whole in known:
            if whole["index"] == index:
                break
        else:
            known.append(whole := {"index": index})
        _merge(whole, part)
    return known
