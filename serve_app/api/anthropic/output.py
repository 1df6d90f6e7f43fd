"""Builds a Message from a chat's chunks, as the events of Anthropic's stream or as a whole."""

import base64
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

import orjson

from cluster.common.chunks import Json
from cluster.common.errors import Refusal
from cluster.common.ids import new_id
from serve_app.common.bodies import parse_object

ThinkingDisplay = Literal["shown", "omitted", "none"]
"""Reasoning that is omitted travels in its block's signature, so that the model still sees it in the next turn."""

_SIGNATURE = "slotbook:"
_OWN_CALL_ID = re.compile(r"\Atoolu_[0-9a-f]{16}_(?=.)")
_NO_DETAILS: Json = {"stop_details": None, "container": None}


def reasoning_in(signature: str) -> str:
    """Returns the reasoning that was omitted from a block. Another server's signature holds none that can be read."""
    with suppress(ValueError):
        if signature.startswith(_SIGNATURE):
            return base64.b64decode(signature.removeprefix(_SIGNATURE)).decode()
    return ""


def replicas_call_id(tool_use_id: str) -> str:
    """Returns the id that the replica gave a call, which some models expect to see again."""
    return _OWN_CALL_ID.sub("", tool_use_id)


@dataclass
class _UnsentToolUse:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)

    def input(self) -> Json | None:
        """Returns None unless the arguments so far are a JSON object."""
        with suppress(Refusal):
            return parse_object("".join(self.arguments).encode())
        return None


class MessageBuilder:
    """Blocks follow one another, but the pieces of a chat's calls may alternate. So each call is given whole."""

    def __init__(self, model: str, thinking: ThinkingDisplay, max_tokens: int, context: int) -> None:
        self._id, self._model, self._thinking = new_id("msg"), model, thinking
        self._max_tokens, self._context = max_tokens, context
        self.reset()

    def rename(self, model: str, context: int) -> None:
        self._model, self._context = model, context

    def reset(self) -> None:
        self._content: list[Json] = []
        self._open: Literal["text", "thinking"] | None = None
        self._pieces: list[str] = []
        """What the open block has said so far."""
        self._blank = ""
        """White space opens no text block, since models put some around their calls."""
        self._calls: dict[int, _UnsentToolUse | None] = {}
        """A call is None once it has been given."""
        self._finish_reason: str | None = None
        self._stop_sequence: str | None = None

    def opening(self, input_tokens: int) -> Json:
        """The count of the input is the gateway's own, which the last event corrects."""
        return {"type": "message_start", "message": self._message(_usage({"prompt_tokens": input_tokens}))}

    def add(self, chunks: list[Json]) -> list[Json]:
        events: list[Json] = []
        for chunk in chunks:
            choice = chunk["choices"][0]
            delta = choice.get("delta") or {}
            if (reasoning := delta.get("reasoning_content")) and self._thinking != "none":
                events += self._say("thinking", reasoning)
            if text := delta.get("content") or delta.get("refusal"):
                events += self._write(text)
            for piece in delta.get("tool_calls") or ():
                events += self._add_to_call(piece)
            if reason := choice.get("finish_reason"):
                matched = choice.get("stop_reason") or choice.get("matched_stop")  # vLLM's name, and SGLang's.
                self._finish_reason, self._stop_sequence = reason, matched if isinstance(matched, str) else None
        return events

    def finish(self, usage: Json) -> list[Json]:
        events = self._say("text", "") if self._blank and not self._calls else []
        events += self._close() + self._give_calls(even_broken=True)
        ending = {"type": "message_delta", "delta": self._ending(usage), "usage": _usage(usage)}
        return [*events, ending, {"type": "message_stop"}]

    def whole(self, usage: Json) -> Json:
        self.finish(usage)
        return self._message(_usage(usage)) | self._ending(usage) | {"content": self._content}

    def _message(self, usage: Json) -> Json:
        unfinished = {"content": [], "stop_reason": None, "stop_sequence": None, **_NO_DETAILS, "usage": usage}
        return {"id": self._id, "type": "message", "role": "assistant", "model": self._model, **unfinished}

    def _ending(self, usage: Json) -> Json:
        if self._finish_reason == "length":
            is_full = usage.get("total_tokens", 0) >= self._context and usage["completion_tokens"] < self._max_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif self._finish_reason == "content_filter":
            reason = "refusal"
        else:  # Some servers say "stop" after a call.
            reason = "tool_use" if self._calls else "stop_sequence" if self._stop_sequence else "end_turn"
        sequence = self._stop_sequence if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence, **_NO_DETAILS}

    def _write(self, text: str) -> list[Json]:
        if self._open == "text" or text.strip():
            return self._say("text", text)
        self._blank += text
        return []

    def _say(self, kind: Literal["text", "thinking"], text: str) -> list[Json]:
        events = []
        if kind != self._open:
            events = [*self._close(), *self._give_calls(), self._event("start", content_block=_block(kind))]
            self._open = kind
            if kind == "text":
                text, self._blank = self._blank + text, ""
        self._pieces.append(text)
        if kind == "text" or self._thinking == "shown":
            events.append(self._event("delta", delta={"type": f"{kind}_delta", kind: text}))
        return events

    def _close(self) -> list[Json]:
        if not self._open:
            return []
        said, events = "".join(self._pieces), []
        block = _block(self._open) | {self._open: said}
        if self._open == "thinking":
            block["signature"] = _SIGNATURE
            if self._thinking == "omitted":
                block |= {"thinking": "", "signature": _SIGNATURE + base64.b64encode(said.encode()).decode()}
            events.append(self._event("delta", delta={"type": "signature_delta", "signature": block["signature"]}))
        self._open, self._pieces = None, []
        return [*events, self._end(block)]

    def _add_to_call(self, piece: Json) -> list[Json]:
        events = []
        if piece["index"] not in self._calls:
            events, self._blank = self._close() + self._give_calls(), ""
        if call := self._calls.setdefault(piece["index"], _UnsentToolUse()):
            function = piece.get("function") or {}
            call.id, call.name = call.id or piece.get("id") or "", call.name or function.get("name") or ""
            call.arguments.append(function.get("arguments") or "")
        return events

    def _give_calls(self, *, even_broken: bool = False) -> list[Json]:
        """Gives the waiting calls in their order, up to the first that is not whole."""
        events = []
        for index, call in self._calls.items():
            if not call:
                continue
            if (given := call.input()) is None:
                if not even_broken:
                    break
                # An input must be an object. An empty one could run the tool on its defaults.
                text = "".join(call.arguments)
                given = {"INVALID_JSON": text} if text.strip() else {}
            self._calls[index] = None
            # Some servers number the calls of each answer anew, and clients need an id that no earlier call had.
            tool_use_id = "_".join(filter(None, (new_id("toolu"), call.id)))
            block = {"type": "tool_use", "id": tool_use_id, "name": call.name, "caller": {"type": "direct"}}
            events += [
                self._event("start", content_block=block | {"input": {}}),
                self._event("delta", delta={"type": "input_json_delta", "partial_json": orjson.dumps(given).decode()}),
                self._end(block | {"input": given}),
            ]
        return events

    def _end(self, block: Json) -> Json:
        event = self._event("stop")
        self._content.append(block)
        return event

    def _event(self, step: str, **fields: Json) -> Json:
        return {"type": f"content_block_{step}", "index": len(self._content), **fields}


def _block(kind: str) -> Json:
    return {"type": kind, kind: ""} | ({"citations": None} if kind == "text" else {"signature": ""})


def _usage(usage: Json) -> Json:
    """Anthropic's input tokens leave out those that were read from the cache, and clients add the two."""
    cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
    thinking_tokens = usage.get("completion_tokens_details", {}).get("reasoning_tokens")
    return {
        "input_tokens": usage.get("prompt_tokens", 0) - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.get("completion_tokens", 0),
        "output_tokens_details": None if thinking_tokens is None else {"thinking_tokens": thinking_tokens},
        **dict.fromkeys(("cache_creation", "server_tool_use", "service_tier", "inference_geo")),
    }


def encode_events(events: list[Json]) -> list[bytes]:
    return [b"event: %b\ndata: %b\n\n" % (event["type"].encode(), orjson.dumps(event)) for event in events]
