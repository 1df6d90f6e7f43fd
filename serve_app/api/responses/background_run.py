"""One run that no client waits for. Its result is published first, and only then is the run charged."""

import asyncio
import hashlib
import time

from cluster.common.chunks import Json
from cluster.common.errors import Abandoned, Refusal
from cluster.protocol.callers import Caller
from serve_app.api.responses.output import ResponseBuilder, encode_events
from serve_app.api.responses.store import RunKey, RunStore, run_lost, store_failed
from serve_app.common.bodies import dump_in_parts
from serve_app.gateway.gateway import Gateway
from serve_app.pipeline.context import RunOptions
from serve_app.pipeline.generation import GenerationHandler
from serve_app.pipeline.handler import Reply
from serve_app.pipeline.request import GenerationRequest
from serve_app.pipeline.run import Run

EventQueue = asyncio.Queue[list[bytes] | None]
"""It holds encoded events, which are no burden on the garbage collector. [] is a keep-alive, and None is the end."""

_CANCELLED = "cancelled"


class BackgroundRun(Reply):
    """Executes a run, and is its reply too: it builds the Response in memory, and stores it at the end."""

    def __init__(
        self,
        gateway: Gateway,
        caller: Caller,
        request: GenerationRequest,
        options: RunOptions,
        builder: ResponseBuilder,
    ) -> None:
        self.builder = builder
        self._handler = GenerationHandler(request, gateway.cache_salt(caller), self)
        self._run = Run(gateway, caller, self._handler, options)
        self._closing_events: list[Json] = []
        """These are held back until the result is stored."""
        self.context = self._run.authorise()
        self.listener = EventQueue() if request.stream else None
        """The stream of the client that started the run, for as long as it stays."""
        self.has_streamed_the_end = False
        self.accepted: asyncio.Future[Refusal | None] = asyncio.get_running_loop().create_future()
        """This is done once the run is stored and queued, or else with the reason why it is not."""

    @property
    def response_so_far(self) -> Json | None:
        """This is None from the run's end on, when only the published result counts."""
        response = self.builder.response
        return response if response["status"] in ("queued", "in_progress") else None

    def cancel(self) -> None:
        self._run.interrupt(Abandoned(_CANCELLED, "The run was cancelled."))

    async def execute(self, store: RunStore, key: RunKey, request: bytes) -> None:
        """Stores the request and runs it. Nothing is kept of a run that is refused before it has a place in a queue."""
        try:
            await asyncio.to_thread(store.accept, key, request, self.builder.response)
        except OSError as error:
            return self.accepted.set_result(store_failed(error))
        try:
            await self._run.execute(self._accept, lambda: self._conclude(store, key))
        finally:
            self._stream(None)
        if not self.accepted.done():
            try:
                await asyncio.to_thread(store.delete, key)
            finally:
                self.accepted.set_result(self._run.refusal)
        return None

    async def add(self, chunks: list[Json]) -> None:
        self._stream(self.builder.add(chunks))

    async def finish(self, usage: Json) -> None:
        self._closing_events = self.builder.finish(usage, int(time.time()))

    def reset(self) -> bool:
        if self.listener is None:
            self.builder.reset()
        return self.listener is None

    async def keep_alive(self) -> None:
        if self.listener:
            self.listener.put_nowait([])

    async def fail(self, refusal: Refusal) -> None:
        if refusal.code == _CANCELLED:
            self.builder.cancel(self._handler.usage())
        else:
            self._closing_events = self.builder.fail(refusal, self._handler.usage())

    def _accept(self) -> None:
        if not self.accepted.done():
            self.accepted.set_result(None)
            self._stream(self.builder.opening())

    async def _conclude(self, store: RunStore, key: RunKey) -> None:
        """Ends the Response and publishes it, once the answer has ended and before the run is charged."""
        try:
            if not self._run.refusal:
                await self.finish(self._handler.usage())
        except Exception as error:
            self._run.fail(error)
        if self._run.refusal:
            await self.fail(self._run.refusal)
        if self.accepted.done():
            await self._publish(store, key)

    async def _publish(self, store: RunStore, key: RunKey) -> None:
        # Joining and hashing let go of the GIL, and a result may be tens of megabytes.
        result = await asyncio.to_thread(b"".join, dump_in_parts(self.builder.response))
        digest = await asyncio.to_thread(hashlib.sha256, result)
        try:
            published = await asyncio.to_thread(store.publish, key, result)
        except OSError as error:
            return self._run.fail(store_failed(error))
        if published != result:  # Another gateway took the run for lost, and published that first.
            return self._run.fail(run_lost())
        self._stream(self._closing_events)
        self.has_streamed_the_end = bool(self._closing_events)
        self.has_delivered = bool(self.builder.response["output"])  # What can be read is paid for.
        self.context.result_sha256 = digest.hexdigest()
        return None

    def _stream(self, events: list[Json] | None) -> None:
        if self.listener and events != []:
            self.listener.put_nowait(None if events is None else encode_events(events))
