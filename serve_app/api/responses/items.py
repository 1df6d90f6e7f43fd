"""The items of a Response's output. Each grows with the stream, and returns the events that tell of each step."""

from abc import ABC, abstractmethod
from contextlib import suppress
from io import StringIO
from typing import ClassVar, Literal, NamedTuple

import orjson

from cluster.common.chunks import Json
from serve_app.api.responses.opaque import to_opaque
from serve_app.api.responses.tools import CUSTOM_INPUT, ToolName
from serve_app.common.bodies import EncodedList


class ResponseItem(ABC):
    """One item, whose id is made of its kind's prefix, the Response's own id and its place in the output."""

    prefix: ClassVar[str]

    def __init__(self, stem: str, index: int) -> None:
        self.id = f"{self.prefix}_{stem}{index}"
        self.status = "in_progress"
        self._index = index
        self._text = StringIO()

    @abstractmethod
    def as_json(self) -> Json:
        """Returns a copy, which later deltas do not change."""

    def open(self) -> list[Json]:
        return [{"type": "response.output_item.added", "output_index": self._index, "item": self.as_json()}]

    def close(self, status: Literal["completed", "incomplete"]) -> list[Json]:
        self.status = status
        return [{"type": "response.output_item.done", "output_index": self._index, "item": self.as_json()}]

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "item_id": self.id, "output_index": self._index, **fields}


class CallItem(ResponseItem):
    """A call of a tool. Its text is the arguments of the function that the model was shown."""

    def __init__(self, stem: str, index: int, tool: ToolName, call_id: str | None) -> None:
        super().__init__(stem, index)
        self.call_id = call_id or f"call_{stem}{index}"
        self._names = {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})

    @abstractmethod
    def write(self, delta: str) -> list[Json]:
        """Takes the next piece of the arguments."""

    def _call(self, kind: str, **fields: str) -> Json:
        return {"id": self.id, "type": kind, "status": self.status, "call_id": self.call_id, **self._names, **fields}


class FunctionCallItem(CallItem):
    prefix = "fc"

    def as_json(self) -> Json:
        return self._call("function_call", arguments=self._text.getvalue())

    def write(self, delta: str) -> list[Json]:
        self._text.write(delta)
        return [self._event("function_call_arguments.delta", delta=delta)]

    def close(self, status: Literal["completed", "incomplete"]) -> list[Json]:
        # Clients parse the arguments, and some engines send none for a function that takes none.
        filler = self.write("{}") if status == "completed" and not self._text.tell() else []
        done = self._event("function_call_arguments.done", name=self._names["name"], arguments=self._text.getvalue())
        return [*filler, done, *super().close(status)]


class CustomCallItem(CallItem):
    """The input is a string inside the arguments, so it is sent in one piece once those can be parsed."""

    prefix = "ctc"
    _input = ""

    def as_json(self) -> Json:
        return self._call("custom_tool_call", input=self._input)

    def write(self, delta: str) -> list[Json]:
        self._text.write(delta)
        return []

    def close(self, status: Literal["completed", "incomplete"]) -> list[Json]:
        self._input = _custom_input(self._text.getvalue())
        delta = self._event("custom_tool_call_input.delta", delta=self._input)
        return [delta, self._event("custom_tool_call_input.done", input=self._input), *super().close(status)]


class ProseItem(ResponseItem):
    """An item with one part, which is text. It is an assistant's message, unless a subclass says otherwise."""

    prefix = "msg"
    part_type: ClassVar[str]
    text_field: ClassVar[str] = "text"

    def as_json(self) -> Json:
        return {"id": self.id, "type": "message", "role": "assistant", "status": self.status, "content": [self._part()]}

    def open(self) -> list[Json]:
        (added,) = super().open()
        part = added["item"]["content"].pop()  # An item is added empty, and its part in an event of its own.
        return [added, self._event("content_part.added", content_index=0, part=part)]

    def write(self, delta: str, logprobs: list[Json]) -> list[Json]:
        self._text.write(delta)
        return [self._event(f"{self.part_type}.delta", content_index=0, delta=delta)]

    def close(self, status: Literal["completed", "incomplete"]) -> list[Json]:
        return [
            self._event(f"{self.part_type}.done", content_index=0, **self._whole()),
            self._event("content_part.done", content_index=0, part=self._part()),
            *super().close(status),
        ]

    def _whole(self) -> Json:
        return {self.text_field: self._text.getvalue()}

    def _part(self) -> Json:
        return {"type": self.part_type, **self._whole()}


class MessageItem(ProseItem):
    part_type = "output_text"

    def __init__(self, stem: str, index: int) -> None:
        super().__init__(stem, index)
        self._logprobs = EncodedList()

    def write(self, delta: str, logprobs: list[Json]) -> list[Json]:
        tokens = [
            _token(token) | {"top_logprobs": [*map(_token, token.get("top_logprobs") or ())]} for token in logprobs
        ]
        (event,) = super().write(delta, logprobs)
        self._logprobs += EncodedList.of(tokens)
        return [event | {"logprobs": tokens}]

    def _whole(self) -> Json:
        return super()._whole() | {"logprobs": EncodedList(self._logprobs)}

    def _part(self) -> Json:
        return super()._part() | {"annotations": []}


class RefusalItem(ProseItem):
    """The model's own refusal to answer."""

    part_type = text_field = "refusal"


class ReasoningForm(NamedTuple):
    """The ways in which a client gets the reasoning, besides the item's content."""

    has_text_events: bool
    """OpenAI and Open Responses name these events differently, and strict clients of each refuse the other's."""
    has_summary: bool
    """Some clients show only a summary. Open models write none, so the whole reasoning stands in for it."""
    has_opaque_copy: bool


class ReasoningItem(ProseItem):
    prefix = "rs"
    part_type = "reasoning_text"

    def __init__(self, stem: str, index: int, form: ReasoningForm) -> None:
        super().__init__(stem, index)
        self._form = form

    def as_json(self) -> Json:
        summary = [self._summary()] if self._form.has_summary and self._text.tell() else []
        item = {
            "id": self.id,
            "type": "reasoning",
            "status": self.status,
            "summary": summary,
            "content": [self._part()],
        }
        if self._form.has_opaque_copy and self.status != "in_progress":
            item["encrypted_content"] = to_opaque(self._text.getvalue())
        return item

    def open(self) -> list[Json]:
        return super().open() + self._summary_events("part.added", part=self._summary())

    def write(self, delta: str, logprobs: list[Json]) -> list[Json]:
        events = super().write(delta, logprobs)
        return (events if self._form.has_text_events else []) + self._summary_events("text.delta", delta=delta)

    def close(self, status: Literal["completed", "incomplete"]) -> list[Json]:
        text_done, part_done, item_done = super().close(status)
        return [
            *([text_done] if self._form.has_text_events else []),
            part_done,
            *self._summary_events("text.done", text=self._text.getvalue()),
            *self._summary_events("part.done", part=self._summary()),
            item_done,
        ]

    def _summary(self) -> Json:
        return {"type": "summary_text", "text": self._text.getvalue()}

    def _summary_events(self, kind: str, **fields: object) -> list[Json]:
        return [self._event(f"reasoning_summary_{kind}", summary_index=0, **fields)] if self._form.has_summary else []


def _custom_input(arguments: str) -> str:
    """A model may misname the one parameter, or write the input bare. The tool then judges what the model wrote."""
    with suppress(orjson.JSONDecodeError):
        if isinstance(given := orjson.loads(arguments), dict):
            given = next(iter(given.values())) if len(given) == 1 else given.get(CUSTOM_INPUT)
        if isinstance(given, str):
            return given
    return arguments


def _token(token: Json) -> Json:
    """Converts one token's log probability. A chat may leave out its bytes, and a Response may not."""
    text = token["token"]
    return {"token": text, "logprob": token["logprob"], "bytes": token.get("bytes") or list(text.encode())}
