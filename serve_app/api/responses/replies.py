"""A Response for a client that waits for it: event by event, or all at once."""

import time

from starlette.types import Send

from cluster.common.chunks import Json
from cluster.common.errors import Refusal
from serve_app.api.responses.output import Output, sse
from serve_app.common.json_output import send_body
from serve_app.pipeline.exchange import Headers
from serve_app.pipeline.replies import begin_stream, send_comment, send_json


async def send_events(send: Send, events: list[Json], *, more: bool) -> None:
    await send_body(send, sse(events), more=more)


class StreamedResponse:
    def __init__(self, send: Send, output: Output) -> None:
        self.headers: Headers = []
        self.has_delivered = False
        self._send = send
        self._output = output

    async def add(self, chunks: list[Json]) -> None:
        if not self.has_delivered:
            self.has_delivered = True
            await begin_stream(self._send, self.headers)
            await send_events(self._send, self._output.opening(), more=True)
        if events := self._output.add(chunks):
            await send_events(self._send, events, more=True)

    def forget(self) -> bool:
        return not self.has_delivered

    async def keep_alive(self) -> None:
        if self.has_delivered:
            await send_comment(self._send)

    async def finish(self, usage: Json) -> None:
        await send_events(self._send, self._output.finish(usage, int(time.time())), more=False)

    async def break_off(self, refusal: Refusal) -> None:
        if not self.has_delivered:
            raise refusal
        await send_events(self._send, self._output.fail(refusal, None), more=False)


class WholeResponse:
    def __init__(self, send: Send, output: Output) -> None:
        self.headers: Headers = []
        self.has_delivered = False
        self._send = send
        self._output = output

    async def add(self, chunks: list[Json]) -> None:
        self._output.add(chunks)

    def forget(self) -> bool:
        self._output.forget()
        return True

    async def keep_alive(self) -> None:
        """Nothing can be sent before the status."""

    async def finish(self, usage: Json) -> None:
        self._output.finish(usage, int(time.time()))
        await send_json(self._send, self._output.response, self.headers)

    async def break_off(self, refusal: Refusal) -> None:
        raise refusal
