"""Passes a replica's answer on to another gateway unchanged, and tells the scheduler how fast its tokens come."""

import re
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cached_property
from typing import Protocol

from cluster.common.errors import Refusal
from cluster.engines.dialects.registry import DIALECT_ADAPTERS
from serve_app.common.host_counts import counter_for
from serve_app.common.replica_errors import CONNECTION_ERRORS, FORMAT_ERRORS
from serve_app.common.streams import EventReader, TokenBounds, TokenCounter
from serve_app.common.upstream_response import HasShortcut, UpstreamResponse
from serve_app.scheduler.request import ScheduledRequest

_NUMBER = re.compile(rb" ?(\d{1,9})[,}]")
_FINISHED = b'"finish_reason":"'

AfterWrite = Callable[[ScheduledRequest, UpstreamResponse], None]


class AnswerSink(Protocol):
    """Where an answer goes. It returns something to wait for if it has no room, or cannot write at once."""

    @property
    def has_room(self) -> bool: ...

    def begin_answer(self, answer: UpstreamResponse) -> Awaitable[object] | None: ...

    def send_body(self, data: bytes, *, more: bool = False) -> Awaitable[object] | None: ...


class AnswerCopy:
    def __init__(
        self, answer: UpstreamResponse, request: ScheduledRequest, sink: AnswerSink, after_write: AfterWrite
    ) -> None:
        self._answer, self._request, self._sink, self._after_write = answer, request, sink, after_write
        self._is_stream = answer.headers.get("content-type", "").startswith("text/event-stream")
        replica, self._last = request.granted_replica, b""
        fields = DIALECT_ADAPTERS[replica.dialect].running_count_fields
        is_believed = fields and request.slots == 1 and not replica.is_untrusted
        self._key = f'"{fields[1]}":'.encode() if is_believed else b""

    async def run(self) -> None:
        answer, request = self._answer, self._request
        reader = answer if isinstance(answer, HasShortcut) else HasShortcut()
        if waiting := self._sink.begin_answer(answer):
            await self._wait_for_reader(waiting)
        reader.shortcut = self._take
        try:
            while data := await answer.read():
                if waiting := self._pass_on(data):
                    await self._wait_for_reader(waiting)
                self._expect_more()
        except CONNECTION_ERRORS:
            if not self._last.rstrip().endswith(b"[DONE]"):  # A replica may close its connection once it has said that.
                raise
        finally:
            reader.shortcut = None
        request.stall_detector.note_output(request, time.monotonic())
        request.progress.finish(request.progress.tokens)

    def _take(self, data: bytes) -> bytes:
        if not (data and self._sink.has_room):
            return data
        self._pass_on(data)
        self._expect_more()
        return b""

    def _pass_on(self, data: bytes) -> Awaitable[object] | None:
        """What comes before the first token or with the last is not worth waking the other gateway by itself."""
        tokens, self._last = self._tokens_after(data), data
        more = tokens <= self._request.progress.tokens or _FINISHED in data or self._answer.is_whole
        self._request.note_output(tokens, time.monotonic())
        return self._sink.send_body(data, more=more)

    def _expect_more(self) -> None:
        self._request.stall_detector.expect_output(self._request, time.monotonic())
        self._after_write(self._request, self._answer)

    async def _wait_for_reader(self, waiting: Awaitable[object]) -> None:
        """The wait does not count against the replica's speed."""
        self._request.progress.writing_since_s = time.monotonic()
        await waiting
        self._request.progress.written(time.monotonic())

    def _tokens_after(self, data: bytes) -> int:
        """Returns the tokens of the longest choice, or fewer if `data` does not show them.

        The other gateway parses every event, so this one only looks for the last running count, if there is one. A
        model's text cannot pass for that, since JSON escapes its quotes.
        """
        if not self._is_stream:
            return 0
        at = data.rfind(self._key) if self._key else -1
        found = _NUMBER.match(data, at + len(self._key)) if at >= 0 else None
        if found and ((tokens := int(found[1])) or not self._last):  # Only the first event may count none.
            return min(tokens, self._request.max_tokens or sys.maxsize)
        if data.startswith(b"data: [DONE]"):
            return 0
        events, counter = self._parser
        with suppress(*FORMAT_ERRORS, Refusal):  # The other gateway refuses a malformed answer.
            for chunk in events.parse(data):
                counter.read(chunk)
        return counter.longest

    @cached_property
    def _parser(self) -> tuple[EventReader, TokenCounter]:
        request = self._request
        bounds = TokenBounds(request.slots, request.slots, request.input_tokens, max_tokens=request.max_tokens)
        return EventReader(self._answer), counter_for(bounds, request.granted_replica)
