"""The replies for a client that waits for its Response: event by event, or all at once."""

import time

from starlette.types import Send

from cluster.common.chunks import Json
from cluster.common.errors import Refusal
from serve_app.api.responses.output import ResponseBuilder, encode_events
from serve_app.common.bodies import begin_stream, send_body, send_json, send_keep_alive
from serve_app.pipeline.handler import Reply


class StreamedResponse(Reply):
    """Sends the events that each chunk causes. The status waits for the first, so that it can still be a refusal."""

    def __init__(self, send: Send, builder: ResponseBuilder) -> None:
        self._send = send
        self._builder = builder

    async def add(self, chunks: list[Json]) -> None:
        if not self.has_delivered:
            self.has_delivered = True
            await begin_stream(self._send, self.headers)
            await send_body(self._send, encode_events(self._builder.opening()), more=True)
        if events := self._builder.add(chunks):
            await send_body(self._send, encode_events(events), more=True)

    async def finish(self, usage: Json) -> None:
        await send_body(self._send, encode_events(self._builder.finish(usage, int(time.time()))))

    async def keep_alive(self) -> None:
        if self.has_delivered:
            await send_keep_alive(self._send)

    async def fail(self, refusal: Refusal) -> None:
        if not self.has_delivered:
            raise refusal
        await send_body(self._send, encode_events(self._builder.fail(refusal, None)))


class WholeResponse(Reply):
    """Sends the Response once it is whole."""

    def __init__(self, send: Send, builder: ResponseBuilder) -> None:
        self._send = send
        self._builder = builder

    async def add(self, chunks: list[Json]) -> None:
        self._builder.add(chunks)

    async def finish(self, usage: Json) -> None:
        self._builder.finish(usage, int(time.time()))
        await send_json(self._send, self._builder.response, self.headers)

    def reset(self) -> bool:
        self._builder.reset()
        return True
