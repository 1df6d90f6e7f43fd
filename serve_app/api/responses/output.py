"""Turns a chat completion's chunks into a Response, and into the events that stream it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Literal, NamedTuple

from cluster.common.chunks import Json
from cluster.common.errors import Busy, Invalid, OutOfFunds, RateLimited, Refusal, ReplicaFailed, TooLarge
from serve_app.api.responses.items import (
    CallItem,
    CustomCallItem,
    FunctionCallItem,
    MessageItem,
    ProseItem,
    ReasoningForm,
    ReasoningItem,
    RefusalItem,
    ResponseItem,
)
from serve_app.api.responses.tools import ToolName
from serve_app.common.bodies import dump_in_parts
from serve_app.common.errors import error_body
from serve_app.common.streams import as_count

_CUT_SHORT = {"length": "max_output_tokens", "content_filter": "content_filter"}
"""A Response's reason for being incomplete, for each finish reason of a chat that gives one."""
_ERROR_CODES: dict[type[Refusal], str] = {
    Invalid: "invalid_prompt",
    TooLarge: "invalid_prompt",
    Busy: "rate_limit_exceeded",
    RateLimited: "rate_limit_exceeded",
    OutOfFunds: "insufficient_quota",
}


class OutputForm(NamedTuple):
    """What a request decides about the items of its answer."""

    tools: Mapping[str, ToolName]
    """The tool for each name that the model may call."""
    reasoning: ReasoningForm


def encode_events(events: list[Json]) -> list[bytes]:
    """Encodes server-sent events in parts, without copying what is already encoded."""
    parts: list[bytes] = []
    for event in events:
        first, *rest = dump_in_parts(event)
        parts += [b"event: %b\ndata: %b" % (event["type"].encode(), first), *rest, b"\n\n"]
    return parts


def response_error(refusal: Refusal) -> Json:
    """Clients act on OpenAI's codes, so Slotbook's own goes beside the nearest of those."""
    is_overlong = refusal.code == "context_length_exceeded"  # Codex then compacts its conversation.
    code = refusal.code if is_overlong else _ERROR_CODES.get(type(refusal), "server_error")
    # A stream has no more headers, and Codex looks for these words instead.
    wait = f" Try again in {seconds}s." if (seconds := refusal.headers.get("retry-after")) else ""
    return {"code": code, "message": refusal.message + wait, "param": refusal.param, "slotbook_code": refusal.code}


@dataclass
class _PendingCall:
    """A tool call. It becomes an item once it has a name, since clients let neither name nor id change after that."""

    id: str | None = None
    unsent: list[str] = field(default_factory=list)
    item: CallItem | None = None


class ResponseBuilder:
    """Builds one Response. Each method that changes it returns the events that tell a client of the change.

    The first call of `finish`, `fail` or `cancel` ends it, and nothing changes it afterwards.
    """

    def __init__(self, response_id: str, created_at: int, echo: Json, form: OutputForm) -> None:
        self._form = form
        self._stem = response_id.removeprefix("resp_")
        self._head: Json = {
            "id": response_id,
            "object": "response",
            "created_at": created_at,
            "status": "queued" if echo.get("background") else "in_progress",
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
            **echo,
        }
        self.reset()
        self._has_begun = False
        self.has_ended = False
        # Events wait here, so that those before a malformed chunk still go out with the failure.
        self._outbox: list[Json] = []
        self._sequence_numbers = count()

    @property
    def response(self) -> Json:
        return self._head | {"output": [item.as_json() for item in self._items]}

    def reset(self) -> None:
        """Forgets what the model has said, so that the answer can begin again."""
        self._items: list[ResponseItem] = []
        self._prose: ProseItem | None = None
        self._calls: dict[int, _PendingCall] = {}
        self._call_ids: set[str] = set()
        self._logprobs: list[Json] = []
        self._finish_reason = ""

    def rename(self, model: str) -> None:
        self._head["model"] = model

    def opening(self) -> list[Json]:
        """Returns the events with which a stream begins."""
        self._add_status_event("created")
        if self._head["status"] == "queued":
            self._add_status_event("queued")
        return self._flush()

    def keep_alive(self) -> list[Json]:
        """Repeats the status. Codex takes no comment for life, and strict clients take no event of a new type."""
        if not self.has_ended:
            self._add_status_event(self._head["status"])
        return self._flush()

    def add(self, chunks: list[Json]) -> list[Json]:
        if self.has_ended:
            return []
        if not self._has_begun:
            self._has_begun = True
            self._head["status"] = "in_progress"
            self._add_status_event("in_progress")
        for chunk in chunks:
            for choice in chunk["choices"]:
                self._read(choice)
        return self._flush()

    def finish(self, usage: Json, now: int) -> list[Json]:
        if self.has_ended or not self._finish_reason:
            cause = ReplicaFailed("replica_failed", "The replica did not finish its answer. Send the request again.")
            return self.fail(cause, usage)
        for call in self._calls.values():
            if call.item is None:
                self._send_call(call, name="")
        if not self._items:
            self._open(MessageItem(self._stem, 0))
        reason = _CUT_SHORT.get(self._finish_reason)
        status: Literal["completed", "incomplete"] = "incomplete" if reason else "completed"
        for item in self._open_items():
            self._outbox += item.close(status)
        self._head |= {"incomplete_details": {"reason": reason}} if reason else {"completed_at": now}
        self._end(status, usage)
        self._add_status_event(status)
        return self._flush()

    def fail(self, refusal: Refusal, usage: Json | None) -> list[Json]:
        if self.has_ended:
            return []
        self._head["error"] = response_error(refusal)
        self._end("failed", usage)
        # OpenAI's client raises only at an event with an "error" key, and others read the fields beside it.
        error = error_body(refusal)["error"]
        self._outbox.append({**error, "type": "error", "error": error})
        self._add_status_event("failed")
        return self._flush()

    def cancel(self, usage: Json | None) -> None:
        if not self.has_ended:
            self._end("cancelled", usage)

    def _read(self, choice: Json) -> None:
        delta = choice.get("delta") or {}
        if logprobs := choice.get("logprobs"):  # These wait for text, as a token may be only part of a character.
            self._logprobs += logprobs.get("content") or ()
        if text := delta.get("reasoning") or delta.get("reasoning_content"):
            self._write(ReasoningItem, text)
        if text := delta.get("content"):
            self._write(MessageItem, text)
        if text := delta.get("refusal"):
            self._write(RefusalItem, text)
        for call_delta in delta.get("tool_calls") or ():
            self._read_call(call_delta)
        if reason := choice.get("finish_reason"):
            self._finish_reason = str(reason)

    def _write(self, kind: type[ProseItem], text: str) -> None:
        prose = self._prose
        if not isinstance(prose, kind):
            self._open(prose := self._new_prose(kind))
            self._prose = prose
        self._outbox += prose.write(text, self._logprobs)
        self._logprobs = []

    def _new_prose(self, kind: type[ProseItem]) -> ProseItem:
        place = self._stem, len(self._items)
        return ReasoningItem(*place, self._form.reasoning) if kind is ReasoningItem else kind(*place)

    def _read_call(self, call_delta: Json) -> None:
        function = call_delta.get("function") or {}
        name, call = function.get("name"), self._calls.setdefault(call_delta["index"], _PendingCall())
        call.id = call.id or call_delta.get("id")
        if arguments := function.get("arguments"):
            call.unsent.append(arguments)
        if call.item or name:
            self._send_call(call, name)
        self._logprobs = []

    def _send_call(self, call: _PendingCall, name: str | None) -> None:
        """Opens the call's item if it has none, and streams its arguments so far. A repeated id is replaced."""
        if call.item is None:
            call_id = None if call.id in self._call_ids else call.id
            tool = self._form.tools.get(name or "") or ToolName(name or "")
            kind = CustomCallItem if tool.is_custom else FunctionCallItem
            call.item = kind(self._stem, len(self._items), tool, call_id)
            self._call_ids.add(call.item.call_id)
            self._open(call.item)
        for arguments in call.unsent:
            self._outbox += call.item.write(arguments)
        call.unsent.clear()

    def _open(self, item: ResponseItem) -> None:
        """Prose ends where the next item begins. Calls stay open to the end, since their deltas may interleave."""
        if self._prose:
            self._outbox += self._prose.close("completed")
            self._prose = None
        self._items.append(item)
        self._outbox += item.open()

    def _open_items(self) -> list[ResponseItem]:
        return [item for item in self._items if item.status == "in_progress"]

    def _end(self, status: str, usage: Json | None) -> None:
        self.has_ended = True
        self._head |= {"status": status, "usage": _usage(usage) if usage else None}
        for item in self._open_items():
            item.status = "incomplete"  # It gets no .done event, which a client would take for the whole text.

    def _add_status_event(self, stage: str) -> None:
        self._outbox.append({"type": f"response.{stage}", "response": self.response})

    def _flush(self) -> list[Json]:
        events, self._outbox = self._outbox, []
        for event in events:
            event["sequence_number"] = next(self._sequence_numbers)
        return events


def _usage(usage: Json) -> Json:
    def details(side: str, *names: str) -> Json:
        given = usage.get(f"{side}_tokens_details")
        return {name: as_count(given.get(name)) if isinstance(given, dict) else 0 for name in names}

    return {
        "input_tokens": usage["prompt_tokens"],
        "input_tokens_details": details("prompt", "cached_tokens", "cache_write_tokens"),
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": details("completion", "reasoning_tokens"),
        "total_tokens": usage["prompt_tokens"] + usage["completion_tokens"],
    }
