"""The replies to a client that waits. Each stores its Response before it sends the end, so a follow-up finds that."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from cluster.common.chunks import Json
from cluster.common.errors import Refusal
from serve_app.api.responses.output import ResponseBuilder, encode_events
from serve_app.common.bodies import EventStream, GatheredReply, send_json

Keep = Callable[[Json], Awaitable[None]]
"""Begins to store a Response. If that fails, it sets the Response's `store` to false."""


@dataclass
class StreamedResponse(EventStream):
    """Sends the events that each chunk causes.

    An answer that was cut off is stored too, since a chat whose user pressed stop refers to the part that was shown.
    """

    builder: ResponseBuilder
    keep: Keep | None
    _last_events: list[Json] = field(default_factory=list, init=False)

    def opening(self) -> list[bytes]:
        return encode_events(self.builder.opening())

    def events(self, chunks: list[Json]) -> list[bytes]:
        return encode_events(self.builder.add(chunks))

    def ping(self) -> list[bytes]:
        return encode_events(self.builder.keep_alive())

    def closing(self, usage: Json) -> list[bytes]:
        return encode_events(self._last_events)

    def failure(self, refusal: Refusal) -> list[bytes]:
        return encode_events(self._last_events)

    async def finish(self, usage: Json) -> None:
        await self._end(self.builder.finish(usage, int(time.time())))
        await super().finish(usage)

    async def fail(self, refusal: Refusal) -> None:
        if self.has_begun:
            await self._end(self.builder.fail(refusal, None))
        await super().fail(refusal)

    def rename(self, model: str, context: int) -> None:
        self.builder.rename(model)

    def note_cancelled(self) -> None:
        """Serve cancels the task of a client that has left, and neither `finish` nor `fail` is then called."""
        if self.keep and self.has_begun and not self.builder.has_ended:
            self.builder.cancel(None)
            self.keep(self.builder.response)

    async def _end(self, events: list[Json]) -> None:
        self._last_events = events
        if self.keep:
            await self.keep(events[-1]["response"])


@dataclass
class WholeResponse(GatheredReply):
    """Sends the Response once it is whole."""

    builder: ResponseBuilder
    keep: Keep | None

    def gather(self, chunks: list[Json]) -> None:
        self.builder.add(chunks)

    async def finish(self, usage: Json) -> None:
        self.builder.finish(usage, int(time.time()))
        response = self.builder.response
        if self.keep:
            await self.keep(response)
        await send_json(self.send, response, {**self.headers, **self.own_headers})

    def rename(self, model: str, context: int) -> None:
        self.builder.rename(model)

    def reset(self) -> bool:
        self.builder.reset()
        return True
