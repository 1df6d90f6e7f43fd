"""A gateway's background runs: those under way, and those that are kept until they expire.

All gateways share the store, but only the gateway that began a run knows its progress and can cancel it. The others
ask that one, which they know from the run's id.
"""

import asyncio
import hashlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import orjson

from cluster.common.chunks import Json
from cluster.common.errors import Abandoned, Busy, NotFound, Refusal
from cluster.common.units import GIB, format_duration
from cluster.protocol.callers import Caller
from cluster.protocol.heartbeat import Peer
from serve_app.api.responses.output import ResponseBuilder, encode_events, response_error
from serve_app.api.responses.store import DAMAGED, RunKey, RunStore, run_lost, store_failed
from serve_app.common.bodies import KEEP_ALIVE, dump_in_parts
from serve_app.gateway.gateway import Gateway
from serve_app.pipeline.context import RunOptions
from serve_app.pipeline.generation import GenerationHandler
from serve_app.pipeline.handler import Reply
from serve_app.pipeline.request import GenerationRequest
from serve_app.pipeline.run import Run

T = TypeVar("T")

_BYTES_PER_TENANT = GIB
_SWEEP_EVERY_S = 60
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
        self.has_streamed_the_end = False
        self.accepted: asyncio.Future[Refusal | None] = asyncio.get_running_loop().create_future()
        """The future is done once the run is stored and queued, or else with the reason why it is not."""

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
            if self.listener:
                self.listener.put_nowait(None)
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
            self.listener.put_nowait([KEEP_ALIVE])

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

    def _stream(self, events: list[Json]) -> None:
        if self.listener and events:
            self.listener.put_nowait(encode_events(events))


class BackgroundRuns:
    """Starts, reads, cancels and deletes background runs. The last three return the JSON of their answer."""

    def __init__(self, gateway: Gateway, store: RunStore) -> None:
        self._gateway = gateway
        self._store = store
        self._under_way: dict[RunKey, tuple[BackgroundRun, asyncio.Task[None]]] = {}
        self._sizes: dict[str, Counter[RunKey]] = defaultdict(Counter)
        """The stored bytes of each run, grouped by the run's owner."""
        gateway.run_housekeeping(self._sweep)
        gateway.peer_methods["read"] = lambda key: self.read(RunKey(*orjson.loads(key)))
        gateway.peer_methods["cancel"] = lambda key: self.cancel(RunKey(*orjson.loads(key)))
        gateway.peer_methods["delete"] = lambda key: self.delete(RunKey(*orjson.loads(key)))

    def start(self, key: RunKey, run: BackgroundRun, request: bytes) -> asyncio.Task[None]:
        """Starts a run, and refuses it if its tenant already keeps as many runs or bytes as it may."""
        sizes, most = self._sizes[key.owner], self._gateway.dispatcher.config.background_runs
        if len(sizes) >= most or sizes.total() + len(request) > _BYTES_PER_TENANT:
            raise Busy(
                "too_many_background_runs",
                f"A tenant may keep {most} background runs, of 1 GiB in all. Delete some, or wait for them to expire.",
                headers={"x-should-retry": "false"},
            )
        sizes[key] = len(request)
        self._under_way[key] = run, (task := asyncio.create_task(self._execute(key, run, request)))
        return task

    async def read(self, key: RunKey) -> bytes:
        if key in self._under_way and not (builder := self._under_way[key][0].builder).has_ended:
            return await asyncio.to_thread(b"".join, dump_in_parts(builder.response))
        await self._until_ended(key)  # From the end of its answer on, only a run's published result counts.
        if not self._has_expired(key):
            if result := await _in_store(self._store.result, key):
                return result
            if peer := self._gateway.find_peer(key.was_begun_by):
                return await self._call_peer(peer, "read", key)
            if accepted := await _in_store(self._store.accepted, key):  # It was accepted, and nobody is running it.
                lost = orjson.dumps(accepted | {"status": "failed", "error": response_error(run_lost())})
                with suppress(OSError):
                    return await asyncio.to_thread(self._store.publish, key, lost)
                return lost
        keep = format_duration(self._gateway.dispatcher.config.keep_runs_for)
        message = f"There is no response {key.id[:80]!r}. Only background runs are kept, and for {keep}."
        raise NotFound("response_not_found", message)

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
        await self._remove(key)
        return orjson.dumps({"id": key.id, "object": "response", "deleted": True})

    async def _call_peer(self, peer: Peer, method: str, key: RunKey) -> bytes:
        return await self._gateway.peers.call(peer, method, orjson.dumps(list(key)), _PEER_WITHIN_S)

    async def _execute(self, key: RunKey, run: BackgroundRun, request: bytes) -> None:
        try:
            await run.execute(self._store, key, request)
        finally:
            del self._under_way[key]
            if run.accepted.done() and run.accepted.result():  # It was refused, so nothing of it is stored.
                self._sizes[key.owner].pop(key, None)

    async def _until_ended(self, key: RunKey) -> None:
        if key in self._under_way:
            await asyncio.wait([self._under_way[key][1]])

    async def _remove(self, key: RunKey) -> None:
        await _in_store(self._store.delete, key)
        self._sizes[key.owner].pop(key, None)

    def _has_expired(self, key: RunKey) -> bool:
        age_s = self._gateway.clock().timestamp() - key.created_at
        return age_s >= self._gateway.snapshot.config.keep_runs_for.total_seconds()

    async def _sweep(self) -> None:
        """Deletes the runs that have expired, and learns the sizes of the rest, whichever gateway began them."""
        while not self._gateway.is_ready:
            await asyncio.sleep(0.1)
        found: Counter[RunKey] = Counter()
        known = {key for sizes in self._sizes.values() for key in sizes} - self._under_way.keys()
        for key, size in await asyncio.to_thread(list, self._store.files()):
            found[key] += size
        for key, size in found.items():
            # One of this gateway's own runs that it no longer knows was deleted while the store was being listed.
            if not key.was_begun_by(self._gateway.id) or key in self._sizes[key.owner]:
                self._sizes[key.owner][key] = size
        for key in known - found.keys():  # These were deleted through another gateway.
            self._sizes[key.owner].pop(key, None)
        for key in found:
            if self._has_expired(key) and key not in self._under_way:
                await self._remove(key)
        await asyncio.sleep(min(_SWEEP_EVERY_S, self._gateway.dispatcher.config.keep_runs_for.total_seconds()))


async def _in_store(method: Callable[[RunKey], T], key: RunKey) -> T:
    try:
        return await asyncio.to_thread(method, key)
    except OSError as error:
        raise store_failed(error) from None
