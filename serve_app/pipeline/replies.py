"""The two ways to answer a client: chunk by chunk, or all at once."""

from typing import Protocol

from starlette.types import Send

from cluster.common.chunks import DONE, ChunkAssembler, Json, sse_event
from cluster.common.errors import Refusal
from serve_app.common.errors import error_body
from serve_app.common.json_output import EncodedList, dump_in_parts, send_body
from serve_app.pipeline.exchange import Headers

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for an nginx in front
]


class Reply(Protocol):
    headers: Headers
    has_delivered: bool
    """Some of the answer has gone to the client."""

    async def add(self, chunks: list[Json]) -> None: ...

    def forget(self) -> bool:
        """All that was added, so that the answer can begin again. False if it is too late."""

    async def keep_alive(self) -> None: ...

    async def finish(self, usage: Json) -> None: ...

    async def break_off(self, refusal: Refusal) -> None:
        """Raises the refusal if it can still be the answer's status."""


async def begin_stream(send: Send, headers: Headers) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS, *headers]})


async def send_comment(send: Send) -> None:
    await send({"type": "http.response.body", "body": b": paused\n\n", "more_body": True})


async def send_json(send: Send, value: Json, headers: Headers) -> None:
    parts = dump_in_parts(value)
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % sum(map(len, parts))), *headers]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send_body(send, parts)


class StreamedReply:
    def __init__(self, send: Send, *, wants_usage: bool) -> None:
        self.headers: Headers = []
        self.has_delivered = False
        self._send = send
        self._wants_usage = wants_usage
        self._last: Json = {}

    async def add(self, chunks: list[Json]) -> None:
        if not self.has_delivered:
            self.has_delivered = True
            await begin_stream(self._send, self.headers)
        self._last = chunks[-1]
        await self._send({"type": "http.response.body", "body": b"".join(map(sse_event, chunks)), "more_body": True})

    def forget(self) -> bool:
        return not self.has_delivered

    async def keep_alive(self) -> None:
        if self.has_delivered:
            await send_comment(self._send)

    async def finish(self, usage: Json) -> None:
        closing = sse_event(self._last | {"choices": [], "usage": usage}) if self._wants_usage else b""
        await self._send({"type": "http.response.body", "body": closing + DONE})

    async def break_off(self, refusal: Refusal) -> None:
        if not self.has_delivered:
            raise refusal
        await self._send({"type": "http.response.body", "body": sse_event(error_body(refusal))})


class WholeReply:
    def __init__(self, send: Send) -> None:
        self.headers: Headers = []
        self.has_delivered = False
        self._send = send
        self._assembly = ChunkAssembler()

    async def add(self, chunks: list[Json]) -> None:
        for chunk in chunks:
            # Log probabilities are a hundred times the text, so they are encoded as they come and not at the end.
            for logprobs in filter(None, (choice.get("logprobs") for choice in chunk["choices"])):
                for name in [name for name, steps in logprobs.items() if isinstance(steps, list)]:
                    logprobs[name] = EncodedList.of(logprobs[name])
            self._assembly.add(chunk)

    def forget(self) -> bool:
        self._assembly = ChunkAssembler()
        return True

    async def keep_alive(self) -> None:
        """Nothing can be sent before the status."""

    async def finish(self, usage: Json) -> None:
        await send_json(self._send, self._assembly.answer(usage), self.headers)

    async def break_off(self, refusal: Refusal) -> None:
        raise refusal
