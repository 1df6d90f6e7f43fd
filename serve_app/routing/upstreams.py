"""The HTTP connections to replicas: how they are opened, aborted and read in batches."""

import asyncio
import errno
import os
import socket
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Hashable, Iterable
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, suppress
from typing import Any, cast

import httptools
import orjson

from cluster.common.chunks import Json
from cluster.common.errors import Invalid
from cluster.common.logs import TRACEPARENT
from cluster.common.units import MIB
from cluster.config.models import AZURE_DEPLOYMENTS
from cluster.engines.dialects.kv_metrics import KvReading, parse_kv_metrics
from cluster.engines.dialects.model_lists import context_in, find_model
from cluster.engines.dialects.prompt_caches import PromptCaches, SlotPlacement
from cluster.engines.dialects.registry import DIALECT_ADAPTERS
from cluster.protocol.snapshot import Replica
from serve_app.common.replica_errors import CONNECTION_ERRORS, FORMAT_ERRORS
from serve_app.common.upstream_response import HasShortcut, PendingResponse, UpstreamResponse
from serve_app.routing.host_engines import HostEngines
from serve_app.routing.providers import CONNECT_WITHIN_S, KEEP_ALIVE_S, ProviderClient
from serve_app.scheduler.request import INTERNAL_TENANT, ScheduledRequest

_CONNECT_AGAIN_S = 0.01
_PROBE_WITHIN_S = 5
_METRICS_WITHIN_S = 2
_KEY_REFUSED = (401, 403)
_MOST_UNREAD_BYTES = MIB // 4
_POLLED_BYTES = 64 * 1024
_MOST_READ_BYTES = 4 * MIB
_MOST_PROBED_BYTES = 64 * 1024
"""A probe needs only the status, and some providers list hundreds of models."""


class Upstreams:
    """Keeps the connections to this node's engines, and to providers.

    An engine's socket has its generation in its name, so nothing meant for an earlier engine can reach it.
    """

    def __init__(self) -> None:
        self._providers = ProviderClient()
        self._idle: defaultdict[str, list[EngineConnection]] = defaultdict(list)
        self._prompt_caches: dict[Hashable, PromptCaches] = {}
        self.hosts = HostEngines()
        self.refusals: dict[tuple[str, str], dict[str, Invalid]] = {}
        """For each replica's `address`, the fields that it is known to refuse, and how it does. The latest is last."""

    def post(
        self, replica: Replica, path: str, body: bytes, request: ScheduledRequest | None = None
    ) -> PendingResponse:
        """Sends a JSON body to the replica. Without a `request`, it is one of Slotbook's own."""
        has_priority = replica.has_priorities and (request or replica.host)
        fields: Json = {"priority": engine_priority(request)} if has_priority else {}
        # Others may use a provider's slots, so nothing is known of what those hold.
        if not replica.is_provider and (make_caches := DIALECT_ADAPTERS[replica.dialect].prompt_caches):
            caches = self._prompt_caches.setdefault(_engine_of(replica), make_caches(replica.slots))
            return self._post_to_slot(replica, path, body, fields, _place(caches, request))
        return self._post(replica, path, body, fields)

    def note_refusal(self, replica: Replica, field: str, refusal: Invalid) -> None:
        """Remembers that the replica refuses the field, so that only one request has to be sent twice."""
        earlier = {name: one for name, one in self.refusals.get(replica.address, {}).items() if name != field}
        self.refusals[replica.address] = earlier | {field: Invalid(refusal.code, refusal.message)}

    async def probe(self, replica: Replica) -> str | None:
        """Asks the replica for its models, and returns a message for the operator if it cannot serve."""
        url = _models_url(replica)
        try:
            status, _ = await self._get(replica, url, _PROBE_WITHIN_S, _MOST_PROBED_BYTES)
        except CONNECTION_ERRORS as error:
            has_proxy = self._providers.proxy_for(url) and replica.is_provider
            proxy = ", and the proxy that the environment sets" if has_proxy else ""
            return f"{replica.url} does not answer ({type(error).__name__}). Check that it runs, and its url{proxy}."
        if status == 200:
            return None
        setting = "api_key_env" if status in _KEY_REFUSED else "url"
        return f"{url} answers HTTP {status}. Check the provider and its {setting}."

    async def refuses_key(self, provider: Replica) -> bool:
        """A provider that does not answer has refused nothing."""
        with suppress(*CONNECTION_ERRORS):
            return (await self._get(provider, _models_url(provider), _PROBE_WITHIN_S, 0))[0] in _KEY_REFUSED
        return False

    async def read_context(self, provider: Replica) -> int | None:
        """Returns the context that a provider reports for its model, if it reports one."""
        if AZURE_DEPLOYMENTS in provider.url:  # Azure lists what could be deployed, and not the deployments.
            return None
        with suppress(*CONNECTION_ERRORS, *FORMAT_ERRORS):
            _, listing = await self._get(provider, _models_url(provider), _PROBE_WITHIN_S)
            entry = find_model(orjson.loads(listing), provider.served_name)
            if not context_in(entry) and (provider.dialect == "llamacpp" or entry.get("owned_by") == "llamacpp"):
                _, properties = await self._get(provider, _beside_api(provider, "props"), _PROBE_WITHIN_S)
                entry = orjson.loads(properties)
            return context_in(entry)
        return None

    async def read_kv(self, replica: Replica) -> KvReading:
        """Returns what the replica reports of its KV cache, which may be nothing."""
        if DIALECT_ADAPTERS[replica.dialect].has_kv_metrics:
            with suppress(*CONNECTION_ERRORS, ValueError):
                return parse_kv_metrics(
                    (await self._get(replica, _beside_api(replica, "metrics"), _METRICS_WITHIN_S))[1]
                )
        return KvReading()

    async def keep_only(self, replicas: Iterable[Replica]) -> None:
        """Forgets the engines that have gone. Whoever still reads an answer of one will hear of its end."""
        engines = set(map(_engine_of, replicas))
        self._prompt_caches = {engine: one for engine, one in self._prompt_caches.items() if engine in engines}
        for gone in self._idle.keys() - engines:
            for connection in self._idle.pop(gone):
                connection.abort()

    async def close(self) -> None:
        await self.keep_only(())
        await self._providers.close()

    @asynccontextmanager
    async def _post_to_slot(
        self, replica: Replica, path: str, body: bytes, fields: Json, placing: AbstractContextManager[SlotPlacement]
    ) -> AsyncIterator[UpstreamResponse]:
        with placing as placement:
            async with self._post(replica, path, body, placement.fields | fields) as answer:
                placement.is_answered = answer.status == 200
                yield answer

    def _post(self, replica: Replica, path: str, body: bytes, fields: Json) -> PendingResponse:
        headers = {"content-type": "application/json", **DIALECT_ADAPTERS[replica.dialect].headers}
        if (traceparent := TRACEPARENT.get()) and not replica.is_outside:
            headers["traceparent"] = traceparent
        if fields:
            body = b",".join((memoryview(body)[:-1], orjson.dumps(fields)[1:]))
        return self._request(replica, "POST", f"{replica.url}/{path}", headers, body)

    async def _get(
        self, replica: Replica, url: str, within_s: float, most_bytes: int = _MOST_READ_BYTES
    ) -> tuple[int, bytes]:
        """Returns the status and, unless that is an error, the start of the body."""
        body = bytearray()
        async with asyncio.timeout(within_s), self._request(replica, "GET", url, {}) as answer:
            while answer.status == 200 and len(body) < most_bytes and (data := await answer.read()):
                body += data
            return answer.status, bytes(body)

    def _request(
        self, replica: Replica, method: str, url: str, headers: dict[str, str], body: bytes = b""
    ) -> PendingResponse:
        if replica.host:
            return self.hosts.request(replica, f"/{url.split('/', 3)[3]}", body)
        if replica.socket:
            return PendingEngineResponse(replica.socket, self._idle[replica.socket], method, url, headers, body)
        return self._providers.request(replica, method, url, headers, body)


class PendingEngineResponse:
    """A `PendingResponse` from an engine, on one of its `idle` connections or else a new one."""

    def __init__(
        self, address: str, idle: list["EngineConnection"], method: str, url: str, headers: dict[str, str], body: bytes
    ) -> None:
        self._address, self._idle, self._body = address, idle, body
        self._is_last = headers.get("connection") == "close"
        _, _, host, path = url.split("/", 3)
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        self._head = f"{method} /{path} HTTP/1.1\r\nhost: {host}\r\ncontent-length: {len(body)}\r\n{lines}\r\n"

    async def __aenter__(self) -> UpstreamResponse:
        while self._idle and not self._idle[-1].is_reusable:
            self._idle.pop().abort()
        self._connection = connection = self._idle.pop() if self._idle else await self._connect()
        try:
            await connection.send(self._head.encode(), self._body)
        except BaseException:
            connection.abort()
            raise
        return connection

    async def __aexit__(self, *_: object) -> None:
        if self._connection.is_reusable and not self._is_last:
            self._idle.append(self._connection)
        else:
            self._connection.abort()  # This is what stops an engine from generating the rest.

    async def _connect(self) -> "EngineConnection":
        """Waits while the engine's backlog is full, as TCP would. A Unix socket fails at once in a burst."""
        until_s = time.monotonic() + CONNECT_WITHIN_S
        with ExitStack() as unless_connected:
            (client := unless_connected.enter_context(socket.socket(socket.AF_UNIX))).setblocking(False)
            while (error := client.connect_ex(self._address)) == errno.EAGAIN and time.monotonic() < until_s:
                await asyncio.sleep(_CONNECT_AGAIN_S)
            if error:
                raise ConnectionRefusedError(os.strerror(error))
            unless_connected.pop_all()
        return (await asyncio.get_running_loop().create_unix_connection(EngineConnection, sock=client))[1]


class EngineConnection(asyncio.Protocol, HasShortcut):
    """A connection to an engine's socket, which is also the `UpstreamResponse` to the last request on it.

    An engine needs no TLS, proxy, redirect or compression, and a full client would take a fifth of a request's time.
    """

    transport: asyncio.Transport

    def __init__(self) -> None:
        self.status, self.is_whole = 0, False
        self.headers: dict[str, str] = {}
        self._unread: list[bytes] = []
        self._unread_bytes = 0
        self.on_body = self._unread.append  # The parser calls this for each token, and so runs no Python for one.
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._keeps_alive, self._ended_s = False, 0.0
        self._arrival: asyncio.Future[None] | None = None

    @property
    def is_reusable(self) -> bool:
        is_open = self._keeps_alive and not (self.transport.is_closing() or self.transport.get_write_buffer_size())
        return self.is_whole and is_open and time.monotonic() - self._ended_s < KEEP_ALIVE_S

    async def send(self, head: bytes, body: bytes) -> None:
        """Sends a request, and waits for its status."""
        self.status, self.headers, self.is_whole = 0, {}, False
        self._take_unread()
        if not self.transport.is_closing():
            self.transport.resume_reading()  # A `ReadBatcher` may have paused the last answer.
            self.transport.writelines((head, body))
        while not self.status:
            await self._next_arrival()

    async def read(self) -> bytes:
        while not (self._unread or self.is_whole):
            await self._next_arrival()
        return self._take_unread()

    def poll(self) -> None:
        """Takes in what has come while the transport was paused. The transport itself finds an end or an error."""
        try:
            data = b"" if self.transport.is_closing() else os.read(self._descriptor, _POLLED_BYTES)
        except OSError:
            return
        if data:
            self.data_received(data)

    def abort(self) -> None:
        self.transport.abort()
        self._unread.clear()  # A request that has lost its slots is given no more tokens.

    def _take_unread(self) -> bytes:
        if self._unread_bytes > _MOST_UNREAD_BYTES and not self.transport.is_closing():
            self.transport.resume_reading()
        data, self._unread_bytes = b"".join(self._unread), 0
        self._unread.clear()
        return data

    def _next_arrival(self) -> asyncio.Future[None]:
        if not self._parser:
            raise ConnectionResetError("The connection to the engine was closed.")
        self._arrival = asyncio.get_running_loop().create_future()
        return self._arrival

    def _wake_reader(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    # The event loop calls these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._descriptor: int = transport.get_extra_info("socket").fileno()

    def data_received(self, data: bytes) -> None:
        assert self._parser is not None
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.transport.abort()
        if self.shortcut and self._arrival and not self._arrival.done():
            try:
                rest = self.shortcut(self._take_unread())
            except Exception as error:
                return self._arrival.set_exception(error)
            if rest:
                self._unread.append(rest)
            elif not self.is_whole:
                return None
        self._unread_bytes += len(data)
        if self._unread_bytes > _MOST_UNREAD_BYTES and self._unread and not self.transport.is_closing():
            self.transport.pause_reading()
        return self._wake_reader()

    def connection_lost(self, error: Exception | None) -> None:
        self._parser = None
        self._wake_reader()

    # The parser calls these.

    def on_message_begin(self) -> None:
        if self.status:
            raise ValueError("Nobody asked for a second response.")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        self.status, self._keeps_alive = self._parser.get_status_code(), self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self.is_whole, self._ended_s = True, time.monotonic()


def engine_priority(request: ScheduledRequest | None) -> int:
    """An engine takes a lower number first, and evicts it last: booked work, a seat's overflow, spot, and batches.

    A request of Slotbook's own passes for spot, so that a host cannot tell it by that.
    """
    if not request:
        return 2
    return 3 if request.is_batch else 0 if request.booking else 1 if request.overflow else 2


def _place(caches: PromptCaches, request: ScheduledRequest | None) -> AbstractContextManager[SlotPlacement]:
    """Picks the engine's own slot, for a dialect that keeps tenants' prompt caches apart in that way."""
    if not request:
        return caches.place(INTERNAL_TENANT, None, 1)
    # llama.cpp would reuse for the base model a prompt that it had read with an adapter.
    owner = f"{request.tenant} {request.lora}" if request.lora else request.tenant
    return caches.place(owner, request.conversation, request.slots)


def _engine_of(replica: Replica) -> Hashable:
    """Names one generation of an engine. The gateway knows no socket of a host's."""
    return (replica.id, replica.generation) if replica.host else replica.socket


def _models_url(replica: Replica) -> str:
    resource, is_deployment, _ = replica.url.partition(AZURE_DEPLOYMENTS)
    return f"{resource}/openai/models" if is_deployment else f"{replica.url}/models"


def _beside_api(replica: Replica, path: str) -> str:
    return f"{replica.url.removesuffix('/v1')}/{path}"


class CancelHandle:
    """Aborts an upstream request, whether it has yet to be sent, is waiting for its status, or is being read.

    It closes the connection instead of cancelling the reading task, which may be in the middle of writing to a client.
    """

    _posting: PendingResponse

    def __init__(self) -> None:
        self._is_aborted = False
        self._opening: asyncio.Timeout | None = None
        self._answer: UpstreamResponse | None = None

    def attach(self, posting: PendingResponse) -> PendingResponse:
        """Returns what enters `posting` in such a way that `abort` can end it."""
        self._posting = posting
        return self

    async def __aenter__(self) -> UpstreamResponse:
        if self._is_aborted:  # Its slots may be a booking's by now, and sending begins before any timeout could fire.
            raise ConnectionAbortedError
        try:
            async with asyncio.timeout(None) as self._opening:
                self._answer = await self._posting.__aenter__()
        finally:
            self._opening = None
        if self._is_aborted:  # The status came before the timeout could fire.
            self.abort()
        return self._answer

    async def __aexit__(self, *error: Any) -> bool | None:
        self._answer = None  # The connection may be another request's next.
        return await self._posting.__aexit__(*error)

    def abort(self) -> None:
        """Gives the reader a connection error, unless the whole answer has already come."""
        self._is_aborted = True
        if self._opening and not self._opening.expired():
            self._opening.reschedule(0)
        elif self._answer and not self._answer.is_whole:
            self._answer.abort()


class ReadBatcher:
    """Lets a busy gateway read streams a few tokens at a time, since a token mostly costs its own read and write."""

    def __init__(self) -> None:
        self._paused: list[tuple[UpstreamResponse, asyncio.Transport]] = []
        self._polled: asyncio.Transport | None = None
        """This one is being read while it is paused. It is resumed afterwards, unless it is paused again meanwhile."""

    def pause(self, answer: UpstreamResponse, at_most_s: float) -> None:
        """Stops reading the answer until one timer reads all the paused streams together."""
        if not (transport := None if answer.is_whole else answer.transport):
            return
        if transport is self._polled:
            self._polled = None
        elif transport.is_reading():
            transport.pause_reading()
        else:  # It has been paused for a client that reads slowly.
            return
        if not self._paused:
            asyncio.get_running_loop().call_later(at_most_s, self._read)
        self._paused.append((answer, transport))

    def _read(self) -> None:
        """Polls where it can, since resuming a connection and pausing it again costs more than reading it."""
        paused, self._paused = self._paused, []
        for answer, transport in paused:
            self._polled = transport
            if isinstance(answer, EngineConnection):
                answer.poll()
            if self._polled and not transport.is_closing():
                transport.resume_reading()
        self._polled = None
