"""Reads, parses and writes bodies and streams, so that one tenant's large ones cost the others no time or memory.

All requests of a gateway share one event loop. So a large body is parsed in a worker process, its large parts stay
encoded as bytes from then on, and a large answer is written in parts with other requests' turns between them.
"""

import asyncio
import codecs
import gc
import re
import time
import types
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from io import BytesIO
from itertools import accumulate
from typing import Any, NamedTuple, Self, TypeVar, cast

import orjson
from anyio import CapacityLimiter, to_process
from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Send
from uvicorn.protocols.http.flow_control import FlowControl

from cluster.common.chunks import Json
from cluster.common.errors import Busy, Invalid, Refusal, TooLarge
from cluster.common.units import MIB
from cluster.config.schema import GatewayConfig
from serve_app.common.compression import expand
from serve_app.common.errors import invalid_field, invalid_json, invalid_value
from serve_app.common.reply import AddTexts, ChunkOf, ClientReply

SMALL_BYTES = 64 * 1024
"""A body up to this size is never refused for memory, since the limit on connections bounds those."""
_READ_WITHIN_S = 120
_INLINE_BYTES, _INLINE_VALUES = 256 * 1024, 4096
"""A body within both is parsed in a few milliseconds, whatever it holds."""
_NOT_BEFORE_A_VALUE = bytes(set(range(256)) - set(b",[{"))
_WORKERS = 2

_MOST_VALUES = 1_000_000
"""The limit is so high because a prompt may be a whole context of token ids."""
_MOST_CONTAINERS, _MOST_DEPTH = 100_000, 128
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'",[]{}'))
_ESCAPED, _STRING = re.compile(rb'\\[\\"]'), re.compile(rb'"[^"]*"')
_BRACKETS = bytes.maketrans(b"{}", b"[]")

_WRITE_BYTES = MIB // 4
GAP = orjson.Fragment(b"\0")
"""A gap marks where an encoded part belongs. JSON never holds this byte."""
PAUSED = b": paused\n\n"
"""It is a comment, which clients of server-sent events ignore."""
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # An nginx in front would otherwise hold tokens back.
}


class StrictModel(BaseModel):
    model_config = ConfigDict(strict=True)


Validated = TypeVar("Validated", bound=StrictModel)
Parsed = TypeVar("Parsed")
Result = TypeVar("Result")

# Waiting for a client


async def within_if_waiting(seconds: float, work: Coroutine[Any, Any, Result]) -> Result:
    """Awaits `work`, or raises TimeoutError after `seconds`.

    Most bodies come and go without a wait, and a timer would cost more than they do. So it is set only at the first.
    """
    try:
        awaited = work.send(None)
    except StopIteration as ended:
        return cast(Result, ended.value)
    async with asyncio.timeout(seconds):
        return await _rest_of(work, awaited)


@types.coroutine
def _rest_of(work: Coroutine[Any, Any, Result], awaited: object) -> Generator[object, None, Result]:
    """Does what `await` does, for a coroutine that has already begun."""
    try:
        while True:
            try:
                yield awaited
            except BaseException as error:
                awaited = work.throw(error)
            else:
                awaited = work.send(None)
    except StopIteration as ended:
        return cast(Result, ended.value)


# Reading


async def read_body(
    receive: Receive, encoding: str, limit_bytes: int, on_growth: Callable[[int], None] = lambda size: None
) -> bytes:
    """Returns the body, expanded if it has a Content-Encoding. The limit applies both before that and after it."""
    return await within_if_waiting(_READ_WITHIN_S, _read_body(receive, encoding, limit_bytes, on_growth))


async def _read_body(receive: Receive, encoding: str, limit_bytes: int, on_growth: Callable[[int], None]) -> bytes:
    def add(piece: bytes) -> None:
        body.write(piece)
        if body.tell() > limit_bytes:
            raise TooLarge("body_too_large", f"The body is larger than the limit of {limit_bytes} bytes.")
        on_growth(body.tell())

    body, has_more = BytesIO(), True  # Unlike a bytearray, it gives its bytes without copying them.
    while has_more:
        if (message := await receive())["type"] == "http.disconnect":
            raise ClientDisconnect
        add(message.get("body", b""))
        has_more = message.get("more_body", False)
    if encoding not in ("", "identity") and (compressed := body.getvalue()):
        body = BytesIO()
        async for piece in expand(compressed, encoding):
            add(piece)
    return body.getvalue()


class BodyLimiter:
    """What the bodies of one gateway's runs share: a bound on their bytes, and the processes that parse large ones."""

    def __init__(self) -> None:
        self.workers = CapacityLimiter(_WORKERS)
        self.worker_turns: defaultdict[str | None, asyncio.Lock] = defaultdict(asyncio.Lock)
        """Each tenant has one body parsed at a time, so that none can keep every worker busy."""
        self._bytes_by_tenant: Counter[str | None] = Counter()

    def reserve(self, tenant: str | None, size: int, config: GatewayConfig) -> None:
        for whose, pending, limit in (
            ("Your tenant's", self._bytes_by_tenant[tenant], config.tenant_pending_bytes),
            ("All tenants'", self._bytes_by_tenant.total(), config.pending_bytes),
        ):
            if pending + size > (limit := max(limit, config.max_body)):
                raise Busy(
                    "too_many_pending_bytes",
                    f"{whose} waiting and running requests would pass the limit of {limit} bytes. "
                    "Try again when some have ended.",
                )
        self._bytes_by_tenant[tenant] += size

    def release(self, tenant: str | None, size: int) -> None:
        self._bytes_by_tenant -= Counter({tenant: size})


@dataclass
class RunBody:
    """The body of one run, which counts among its tenant's pending bytes until it is released."""

    _limiter: BodyLimiter
    _tenant: str | None
    _config: GatewayConfig
    _receive: Receive
    _declared_size: int
    _encoding: str
    _reserved = 0

    async def read(self) -> bytes:
        self._grow_to(min(self._declared_size, self._config.max_body))
        return await read_body(self._receive, self._encoding, self._config.max_body, self._grow_to)

    async def parse(self, parser: Callable[[bytes], Parsed], content: bytes) -> Parsed:
        """Does as `parse_aside`, with the tenants taking turns."""
        if _is_small(content):
            return parser(content)
        async with self._limiter.worker_turns[self._tenant]:
            return await to_process.run_sync(parser, content, limiter=self._limiter.workers)

    def count_as(self, size: int) -> None:
        """Applies the limits to the size that the body has with the stored text that it refers to."""
        if size > (limit := self._config.max_body):
            raise TooLarge("body_too_large", f"With what it refers to, the body passes the limit of {limit} bytes.")
        self._grow_to(size)

    def release(self) -> None:
        if self._reserved:
            self._limiter.release(self._tenant, self._reserved)

    def keep_until(self, task: asyncio.Task[None]) -> None:
        """Puts off the release, for a run that goes on after its request has been answered."""
        size, self._reserved = self._reserved, 0
        task.add_done_callback(lambda _: self._limiter.release(self._tenant, size))

    def _grow_to(self, size: int) -> None:
        if size > max(self._reserved, SMALL_BYTES):
            self._limiter.reserve(self._tenant, size - self._reserved, self._config)
            self._reserved = size


# Parsing


async def parse_aside(parser: Callable[[bytes], Parsed], content: bytes) -> Parsed:
    """Calls `parser`, in a worker process if the body is large. A thread would not do: parsing holds the GIL.

    The parser must return bytes in place of large values, or receiving them would cost as much as parsing.
    """
    return parser(content) if _is_small(content) else await to_process.run_sync(parser, content)


def _is_small(content: bytes) -> bool:
    return len(content) <= _INLINE_BYTES and len(content.translate(None, _NOT_BEFORE_A_VALUE)) <= _INLINE_VALUES


def parse_object(content: bytes) -> Json:
    if len(content) > 2 * _MOST_CONTAINERS:  # A smaller one cannot have too many values, and is quick to parse.
        require_within_limits(content)
    try:
        body = orjson.loads(content.removeprefix(codecs.BOM_UTF8))  # PowerShell and .NET may write one.
    except orjson.JSONDecodeError as error:
        require_within_limits(content)
        raise invalid_json(error) from None
    if not isinstance(body, dict):
        raise Invalid("invalid_json", "The body must be a JSON object.")
    if len(content) > 2 * _MOST_DEPTH and _may_be_too_deep(body):
        require_within_limits(content)
    return body


def _may_be_too_deep(body: Json) -> bool:
    """Goes down a level at a time. The garbage collector lists what containers hold far quicker than a loop could."""
    level: list[object] = [body]
    return all(level := gc.get_referents(*level) for _ in range(_MOST_DEPTH))


def validate(value: object, model: type[Validated], *at: str) -> Validated:
    """Checks a body, or the object `at` one place in it, which a refusal then names: input[2].content[0]."""
    if at and not isinstance(value, dict):
        raise invalid_value(at[0], "give an object.")
    try:
        return model.model_validate(value)
    except ValidationError as error:
        problem = error.errors()[0]
        raise invalid_field(problem, (*at, *problem["loc"])) from None


def require_within_limits(content: bytes, most_values: int = _MOST_VALUES) -> None:
    """Bounds a body's values and depth by its punctuation, because parsing it first could already take a gigabyte."""
    if len(content) <= min(most_values, _MOST_DEPTH):
        return
    unescaped = _ESCAPED.sub(b"", content)
    punctuation = _STRING.sub(b"", unescaped.translate(_BRACKETS, _NOT_PUNCTUATION).replace(b'""', b""))
    containers = punctuation.count(b"[")
    if containers > _MOST_CONTAINERS:
        raise TooLarge("body_too_large", f"The body has more than the limit of {_MOST_CONTAINERS} objects and lists.")
    if containers > _MOST_DEPTH:
        steps = (1 if bracket == ord("[") else -1 for bracket in punctuation.translate(None, b',"'))
        if max(accumulate(steps)) > _MOST_DEPTH:
            raise Invalid("invalid_json", f"The body is nested too deeply. The limit is {_MOST_DEPTH} levels.")
    if containers + punctuation.count(b",") > most_values:
        raise TooLarge("body_too_large", f"The body has more than the limit of {most_values} values.")


# Encoding


class EncodedList(list[bytes]):
    """A JSON array that was encoded as it grew. Each entry holds one or more of its items."""

    @classmethod
    def of(cls, items: list[Any]) -> Self:
        return cls([orjson.dumps(items)[1:-1]] if items else [])


def encode(value: object) -> bytes:
    """Encodes JSON that is to be kept. orjson's own result may take several times its length in memory."""
    return bytes(memoryview(orjson.dumps(value)))


def dump(value: object) -> bytes:
    """Encodes a value in which any `bytes` are taken to be JSON already."""
    return b"".join(dump_in_parts(value))


def dump_in_parts(value: object) -> list[bytes]:
    """Gives the same bytes as `dump`, without copying what was already encoded."""
    fillings: list[list[bytes]] = []

    def leave_gap(encoded: object) -> orjson.Fragment:
        if isinstance(encoded, bytes):
            fillings.append([encoded])
        elif isinstance(encoded, EncodedList):
            separated = [b","] * (2 * len(encoded) - 1)
            separated[::2] = encoded
            fillings.append([b"[", *separated, b"]"])
        else:
            raise TypeError
        return GAP

    first, *rest = orjson.dumps(value, leave_gap, orjson.OPT_PASSTHROUGH_SUBCLASS | orjson.OPT_UTC_Z).split(b"\0")
    parts = [first]
    for filling, after in zip(fillings, rest, strict=True):
        parts += filling
        parts.append(after)
    return parts


# Writing


async def send_json(send: Send, value: Json, headers: Mapping[str, str]) -> None:
    await send_body(send, await _begin_json(send, value, headers))


async def _begin_json(send: Send, value: Json, headers: Mapping[str, str]) -> list[bytes]:
    """Sends the status, and returns the parts of the body."""
    parts = dump_in_parts(value)
    size = sum(map(len, parts))
    await _send_status(send, {"content-type": "application/json", "content-length": str(size), **headers})
    return parts


class BodyWriter(NamedTuple):
    """Writes to a stream that has begun, and whose body uvicorn sends in chunks. Unlike `send`, it needs no task."""

    transport: asyncio.Transport
    flow: FlowControl

    def has_room(self) -> bool:
        """Says whether the client is there, and has read enough of what it was sent."""
        return not (self.flow.write_paused or self.transport.is_closing())

    def write(self, data: bytes) -> None:
        self.transport.write(b"%x\r\n%b\r\n" % (len(data), data))


class GatheredReply(ClientReply):
    """A reply that sends nothing until the answer is whole."""

    @abstractmethod
    def gather(self, chunks: list[Json]) -> None:
        """Takes the next chunks of the answer."""

    async def add(self, chunks: list[Json]) -> None:
        self.gather(chunks)

    def text_adder(self, chunk_of: ChunkOf) -> AddTexts:
        return lambda texts: self.gather([chunk_of("".join(texts))])


class JsonReply(GatheredReply):
    """A reply whose status cannot change once the answer is whole, and so goes ahead of the body."""

    _body: list[bytes] | None = None

    @abstractmethod
    def whole(self, usage: Json) -> Json:
        """Returns the body. It is called once."""

    async def announce(self, usage: Json) -> None:
        """Sends the status, which the client can read while the run is settled."""
        self._body = await _begin_json(self.send, self.whole(usage), {**self.headers, **self.own_headers})

    async def finish(self, usage: Json) -> None:
        if not self._body:
            await self.announce(usage)
        await send_body(self.send, self._body or ())


@dataclass
class EventStream(ClientReply):
    """A reply of server-sent events. A protocol says what its events are, each as a list of bytes to be joined.

    The status waits for the first chunk, so that it can still be a refusal, unless the stream must be kept alive.
    """

    writer: BodyWriter | None = field(default=None, kw_only=True)
    """Only the gateway's own server has one, and only for HTTP/1.1."""
    has_begun: bool = field(default=False, init=False)
    """The status has been sent, so a refusal can only be an event."""
    _has_ended: bool = field(default=False, init=False)
    _lock: asyncio.Lock = field(default_factory=asyncio.Lock, init=False)
    """A large event takes several writes, and a ping must not come between them."""
    _unwritten: int = field(default=0, init=False)
    """This many calls of `_write` are under way, and no later event may pass them."""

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

    def text_encoder(self, chunk_of: ChunkOf) -> Callable[[list[str]], list[bytes]]:
        """Returns what gives the `events` of such a chunk for each text. A protocol may have a quicker way."""
        return lambda texts: self.events(list(map(chunk_of, texts)))

    def text_adder(self, chunk_of: ChunkOf) -> AddTexts | None:
        if not (writer := self.writer):
            return None
        events_of = self.text_encoder(chunk_of)

        def add(texts: list[str]) -> None:
            if data := b"".join(events_of(texts)):
                writer.write(data)
                self.written_s = time.monotonic()

        return add

    def has_room(self) -> bool:
        return not self._unwritten and self.writer is not None and self.writer.has_room()

    async def keep_alive(self) -> None:
        async def write_ping() -> None:
            if not self._has_ended:  # Events may be numbered, so it is made only as it takes its place among them.
                await self._write(self.ping())

        if not self.has_begun:
            await self._begin()
        await asyncio.shield(write_ping())  # The run's end must not cut a ping in half.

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
        self._unwritten += 1
        try:
            async with self._lock:
                if not self._has_ended:  # A ping may have waited behind the last event.
                    self._has_ended = not more
                    await send_body(self.send, events, more=more)
        finally:
            self._unwritten -= 1
        self.written_s = time.monotonic()


async def begin_stream(send: Send, headers: Mapping[str, str]) -> None:
    await _send_status(send, {**_STREAM_HEADERS, **headers})


async def send_body(send: Send, parts: Sequence[bytes], *, more: bool = False) -> None:
    """Lets other requests run between the writes of a large body. Unless there is `more`, this ends the answer."""
    if sum(map(len, parts)) > _WRITE_BYTES:
        parts = [await _send_all_but_last(send, parts)]
    await send({"type": "http.response.body", "body": b"".join(parts), "more_body": more})


async def _send_all_but_last(send: Send, parts: Iterable[bytes]) -> bytes:
    unsent = bytearray()
    for part in parts:
        for start in range(0, len(part), _WRITE_BYTES):
            if len(unsent) >= _WRITE_BYTES:
                await send({"type": "http.response.body", "body": bytes(unsent), "more_body": True})
                unsent.clear()
                await asyncio.sleep(0)
            unsent += part[start : start + _WRITE_BYTES]
    return bytes(unsent)


async def _send_status(send: Send, headers: Mapping[str, str]) -> None:
    encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": encoded})
