"""What a protocol is: some routes, and a translation between their requests and answers and the pipeline's."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from fastapi import APIRouter
from pydantic import BaseModel
from starlette.responses import Response
from starlette.types import Receive, Send

from cluster.common.chunks import Json
from cluster.common.errors import Refusal
from cluster.ledger.stores import Store
from cluster.protocol.callers import Caller
from serve_app.common.bodies import PAUSED, RunBody, begin_stream, send_body, send_json
from serve_app.common.errors import error_response
from serve_app.gateway.gateway import Gateway
from serve_app.pipeline.context import RunOptions
from serve_app.pipeline.handler import Reply


class RunRoute(NamedTuple):
    """A path to which a POST starts a run. FastAPI never sees those, so this describes one for /openapi.json."""

    path: str
    operation_id: str
    request: type[BaseModel]
    example: Json
    answer: type[BaseModel]
    event: type[BaseModel] | None = None
    """One event of the stream that can be asked for in place of the answer."""
    error: type[BaseModel] | None = None
    """The body of a refusal, if that is not OpenAI's."""
    own_refusals: Mapping[int, str] = {}
    """The statuses that OpenAI's routes lack, with their meanings."""


class ClientCall(NamedTuple):
    """A POST to a `RunRoute`, whose key and headers have been checked and whose body has not yet been read."""

    path: str
    caller: Caller
    options: RunOptions
    body: RunBody
    receive: Receive
    """Once the body has been read, this returns when the client leaves."""
    send: Send


@dataclass
class ClientReply(Reply):
    """A reply to a client that waits for it on its connection. Each protocol derives its replies from this."""

    send: Send
    own_headers: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    """The protocol's own headers, which go out beside the pipeline's."""


class PoolingReply(ClientReply):
    """Keeps the one chunk that holds all vectors or scores, and sends it at the end."""

    answer: Json

    async def add(self, chunks: list[Json]) -> None:
        (self.answer,) = chunks

    async def finish(self, usage: Json) -> None:
        await send_json(self.send, self.answer | {"usage": usage}, self.headers)


@dataclass
class EventStream(ClientReply):
    """A reply of server-sent events. A protocol says what its events are, each as a list of bytes to be joined.

    The status waits for the first chunk, so that it can still be a refusal, unless the stream must be kept alive.
    """

    has_begun: bool = field(default=False, init=False)
    """The status has been sent, so a refusal can only be an event."""
    _lock: asyncio.Lock = field(default_factory=asyncio.Lock, init=False)
    """A large event takes several writes, and a ping must not come between them."""

    def opening(self) -> list[bytes]:
        """Returns the events that follow the status. No chunk may have come yet."""
        return []

    @abstractmethod
    def events(self, chunks: list[Json]) -> list[bytes]:
        """Returns the events that these chunks cause, if any."""

    @abstractmethod
    def ping(self) -> list[bytes]:
        """Returns an event that adds nothing to the answer, and that the protocol's clients count as life."""

    @abstractmethod
    def closing(self, usage: Json) -> list[bytes]:
        """Returns the events that end a whole answer."""

    @abstractmethod
    def failure(self, refusal: Refusal) -> list[bytes]:
        """Returns the events that make a client raise the refusal."""

    async def add(self, chunks: list[Json]) -> None:
        self.has_delivered = True
        if not self.has_begun:
            await self._begin()
        if events := self.events(chunks):
            await self._write(events)

    async def keep_alive(self) -> None:
        if not self.has_begun:
            await self._begin()
        await self._write(self.ping())

    async def note_pause(self) -> None:
        if self.has_begun:
            await self._write([PAUSED])

    async def finish(self, usage: Json) -> None:
        if not self.has_begun:
            await self._begin()
        await self._write(self.closing(usage), more=False)

    async def fail(self, refusal: Refusal) -> None:
        if not self.has_begun:
            raise refusal
        await self._write(self.failure(refusal), more=False)

    async def _begin(self) -> None:
        self.has_begun, opening = True, self.opening()
        async with self._lock:
            await begin_stream(self.send, {**self.headers, **self.own_headers})
            if opening:
                await send_body(self.send, opening, more=True)

    async def _write(self, events: list[bytes], *, more: bool = True) -> None:
        async with self._lock:
            await send_body(self.send, events, more=more)
        self.written_s = time.monotonic()


class ApiProtocol(ABC):
    """Each gateway has one instance of each protocol. Routes find it in `request.app.state.protocols`, by its class."""

    run_routes: ClassVar[Sequence[RunRoute]]
    router: ClassVar[APIRouter]
    """The protocol's other routes, which FastAPI serves."""

    def __init__(self, gateway: Gateway, run_store: Store) -> None:
        self.gateway = gateway

    @abstractmethod
    async def serve(self, call: ClientCall) -> None:
        """Parses the body, and gives a `Run` a handler for it, with a `ClientReply` that answers in this protocol."""

    def error_response(self, refusal: Refusal) -> Response:
        """Answers a request to a run route that was refused before any of its answer was sent."""
        return error_response(refusal)
