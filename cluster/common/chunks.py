"""OpenAI's streamed chunks: as server-sent events, and joined into the answer that they add up to."""

from typing import Any

import orjson

Json = dict[str, Any]

DONE = b"data: [DONE]\n\n"

_GROWING_TEXT = {"text", "content", "refusal", "reasoning", "reasoning_content", "arguments"}


def event(chunk: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(chunk)


class ChunkAssembler:
    def __init__(self) -> None:
        self._whole: Json = {"choices": []}

    def add(self, chunk: Json) -> None:
        _merge(self._whole, chunk)

    def answer(self, usage: Json) -> Json:
        whole: Json = self._whole | {"usage": usage}
        whole.pop("obfuscation", None)  # OpenAI's padding, which only chunks have
        whole["choices"].sort(key=lambda choice: choice["index"])
        for choice in whole["choices"]:
            choice.setdefault("logprobs", None)
            if "delta" in choice:
                whole["object"] = "chat.completion"
                choice["message"] = _message(choice.pop("delta"))
        return whole


def _message(delta: Json) -> Json:
    calls = delta.pop("tool_calls", None) or []
    for call in calls:
        del call["index"]
    content = delta.get("content") or (None if calls else "")
    return delta | {"role": "assistant", "content": content} | ({"tool_calls": calls} if calls else {})


def _merge(whole: Json, part: Json) -> None:
    for key, value in part.items():
        known = whole.get(key)
        if key in ("choices", "tool_calls") and value:
            whole[key] = _merge_by_index(known or [], value)
        elif isinstance(value, dict):
            whole[key] = known or {}
            _merge(whole[key], value)
        elif known is None:
            whole[key] = value
        elif isinstance(value, list) or (key in _GROWING_TEXT and value):
            whole[key] += value
        elif value:
            whole[key] = value


def _merge_by_index(known: list[Json], parts: list[Json]) -> list[Json]:
    for part in parts:
        index = part.get("index", len(known))
        whole = next((item for item in known if item["index"] == index), None)
        if whole is None:
            known.append(whole := {"index": index})
        _merge(whole, part)
    return known
