"""A gateway's background runs, and the reading, cancelling and deleting of any stored response.

All gateways share the store, but only the gateway that began a run knows its progress and can cancel it. The others
ask that one, which they know from the run's id.
"""

import asyncio
import hashlib
import time
from contextlib import suppress

import orjson

from cluster.common.chunks import Json
from cluster.common.errors import Abandoned, NotFound, Refusal
from cluster.protocol.callers import Caller
from cluster.protocol.heartbeat import Peer
from serve_app.api.responses.output import ResponseBuilder, encode_events, response_error
from serve_app.api.responses.retention import Retention
from serve_app.api.responses.store import DAMAGED, RunKey, run_lost
from serve_app.common.bodies import dump_in_parts
from serve_app.common.reply import Reply
from serve_app.gateway.gateway import Gateway
from serve_app.pipeline.context import RunOptions
from serve_app.pipeline.generation import GenerationHandler
from serve_app.pipeline.request import GenerationRequest
from serve_app.pipeline.run import Run

_PEER_WITHIN_S = 20

EventQueue = asyncio.Queue[list[bytes] | None]
"""The queue holds encoded events, which are no burden on the garbage collector. None marks their end."""

_CANCELLED = "cancelled"


class BackgroundRun(Reply):
    """One run that no client waits for. It is the run's reply too, and builds the Response in memory.

    The result is published first, and only then is the run charged.
    """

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
        """The last events are held back until the result is stored."""
        self.context = self._run.authorise()
        self.listener = EventQueue() if request.stream else None
        """The stream of the client that started the run, for as long as it stays."""
        self._has_output = self.has_streamed_the_end = False
        self.accepted: asyncio.Future[Refusal | None] = asyncio.get_running_loop().create_future()
        """The future is done once the run is stored and queued, or else with the reason why it is not."""

    def cancel(self) -> None:
        self._run.interrupt(Abandoned(_CANCELLED, "The run was cancelled."))

    async def execute(self, retention: Retention, key: RunKey, given: bytes) -> None:
        """Stores the input and runs it. Nothing is kept of a run that is refused before it has a place in a queue."""
        try:
            await retention.call(retention.store.accept, key, given, self.builder.response)
        except Refusal as refusal:
            return self.accepted.set_result(refusal)
        try:
            await self._run.execute(self._accept, lambda: self._conclude(retention, key))
        finally:
            if self.listener:
                self.listener.put_nowait(None)
        if not self.accepted.done():
            try:
                await retention.delete(key)
            finally:
                self.accepted.set_result(self._run.refusal)
        return None

    async def add(self, chunks: list[Json]) -> None:
        self._has_output = True
        self._stream(self.builder.add(chunks))

    async def finish(self, usage: Json) -> None:
        self._closing_events = self.builder.finish(usage, int(time.time()))

    @property
    def can_begin_again(self) -> bool:
        return self.listener is None or not self._has_output

    def reset(self) -> bool:
        if self.can_begin_again:
            self.builder.reset()
        return self.can_begin_again

    def rename(self, model: str, context: int) -> None:
        self.builder.rename(model)

    async def keep_alive(self) -> None:
        if self.accepted.done():
            self._stream(self.builder.keep_alive())

    async def fail(self, refusal: Refusal) -> None:
        if refusal.code == _CANCELLED:
            self.builder.cancel(self._handler.usage())
        else:
            self._closing_events = self.builder.fail(refusal, self._handler.usage())

    def _accept(self) -> None:
        if not self.accepted.done():
            self.accepted.set_result(None)
            self._stream(self.builder.opening())

    async def _conclude(self, retention: Retention, key: RunKey) -> None:
        """Ends the Response and publishes it, once the answer has ended and before the run is charged."""
        try:
            if not self._run.refusal:
                await self.finish(self._handler.usage())
        except Exception as error:
            self._run.fail(error)
        if self._run.refusal:
            await self.fail(self._run.refusal)
        if self.accepted.done():
            await self._publish(retention, key)

    async def _publish(self, retention: Retention, key: RunKey) -> None:
        # Joining and hashing let go of the GIL, and a result may be tens of megabytes.
        result = await asyncio.to_thread(b"".join, dump_in_parts(self.builder.response))
        digest = await asyncio.to_thread(hashlib.sha256, result)
        try:
            published = await retention.call(retention.store.publish, key, result)
        except Refusal as refusal:
            return self._run.fail(refusal)
        if published != result:  # Another gateway took the run for lost, and published that first.
            return self._run.fail(run_lost())
        self._stream(self._closing_events)
        self.has_streamed_the_end = bool(self._closing_events)
        self.has_delivered = bool(self.builder.response["output"])  # What can be read is paid for.
        self.context.result_sha256 = digest.hexdigest()
        return None

    def _stream(self, events: list[Json]) -> None:
        if self.listener and events:
            self.listener.put_nowait(encode_events(events))
            self.written_s = time.monotonic()


class BackgroundRuns:
    """Starts background runs, and reads, cancels and deletes responses. Those three return the JSON of their answer."""

    def __init__(self, gateway: Gateway, retention: Retention) -> None:
        self._gateway = gateway
        self._retention = retention
        self._under_way: dict[RunKey, tuple[BackgroundRun, asyncio.Task[None]]] = {}
        gateway.peer_methods["read"] = lambda key: self.read(RunKey(*orjson.loads(key)))
        gateway.peer_methods["cancel"] = lambda key: self.cancel(RunKey(*orjson.loads(key)))
        gateway.peer_methods["delete"] = lambda key: self.delete(RunKey(*orjson.loads(key)))

    def start(self, key: RunKey, run: BackgroundRun, given: bytes) -> asyncio.Task[None]:
        self._retention.begin_background_run(key, len(given))
        self._under_way[key] = run, (task := asyncio.create_task(self._execute(key, run, given)))
        return task

    async def read(self, key: RunKey) -> bytes:
        if key in self._under_way and not (builder := self._under_way[key][0].builder).has_ended:
            return await asyncio.to_thread(b"".join, dump_in_parts(builder.response))
        await self._until_ended(key)  # From the end of its answer on, only a run's published result counts.
        retention, store = self._retention, self._retention.store
        if not retention.has_expired(key):
            if result := await retention.call(store.result, key):
                return result
            if peer := self._gateway.find_peer(key.was_begun_by):
                return await self._call_peer(peer, "read", key)
            if accepted := await retention.call(store.accepted, key):  # It was accepted, and nobody is running it.
                lost = orjson.dumps(accepted | {"status": "failed", "error": response_error(run_lost())})
                with suppress(Refusal):
                    return await retention.call(store.publish, key, lost)
                return lost
        raise NotFound("response_not_found", f"There is no response {key.id[:80]!r}. {retention.terms()}")

    async def cancel(self, key: RunKey) -> bytes:
        if peer := self._gateway.find_peer(key.was_begun_by):
            return await self._call_peer(peer, "cancel", key)
        if key in self._under_way:
            self._under_way[key][0].cancel()
        await self._until_ended(key)
        return await self.read(key)

    async def delete(self, key: RunKey) -> bytes:
        if peer := self._gateway.find_peer(key.was_begun_by):
            await self._call_peer(peer, "delete", key)
        else:
            try:
                await self.cancel(key)
            except Refusal as refusal:
                if refusal.code != DAMAGED:  # A run that cannot be read can still be deleted.
                    raise
        await self._retention.delete(key)
        return orjson.dumps({"id": key.id, "object": "response", "deleted": True})

    async def _call_peer(self, peer: Peer, method: str, key: RunKey) -> bytes:
        return await self._gateway.peers.call(peer, method, orjson.dumps(list(key)), _PEER_WITHIN_S)

    async def _execute(self, key: RunKey, run: BackgroundRun, given: bytes) -> None:
        try:
            await run.execute(self._retention, key, given)
        finally:
            del self._under_way[key]
            self._retention.end_background_run(key, is_stored=not (run.accepted.done() and run.accepted.result()))

    async def _until_ended(self, key: RunKey) -> None:
        if key in self._under_way:
            await asyncio.wait([self._under_way[key][1]])
