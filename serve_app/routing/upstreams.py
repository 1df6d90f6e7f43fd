"""The HTTP connections to engines and providers: how they are opened, aborted and read in batches."""

import asyncio
import os
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    nullcontext,
    suppress,
)
from functools import cache
from io import BytesIO
from typing import Any

import aiohttp
import orjson

from cluster.common.errors import Invalid
from cluster.common.logs import TRACEPARENT
from cluster.common.proxies import proxy_for
from cluster.common.units import MIB
from cluster.config.models import AZURE_DEPLOYMENTS
from cluster.engines.dialects.kv_metrics import KvReading, parse_kv_metrics
from cluster.engines.dialects.model_lists import context_in, find_model
from cluster.engines.dialects.prompt_caches import PromptCaches, SlotPlacement
from cluster.engines.dialects.registry import DIALECT_ADAPTERS
from cluster.protocol.snapshot import Replica
from serve_app.common.replica_errors import CONNECTION_ERRORS, FORMAT_ERRORS
from serve_app.scheduler.request import INTERNAL_TENANT, ScheduledRequest

PendingResponse = AbstractAsyncContextManager[aiohttp.ClientResponse]
"""Entering this sends a request and waits for its status."""

_KEEP_ALIVE_S = 2
"""An idle connection is closed well within the 5 s after which vLLM would close it."""
_CONNECT_WITHIN_S = 5
_PROBE_WITHIN_S = 5
_METRICS_WITHIN_S = 2
_KEY_REFUSED = (401, 403)
_LARGE_BODY_BYTES = MIB
_MOST_READ_BYTES = 4 * MIB
_MOST_PROBED_BYTES = 64 * 1024
"""A probe needs only the status, and some providers list hundreds of models."""


class Upstreams:
    """Keeps a client session for each engine's socket, and one, under None, for all providers.

    An engine's socket has its generation in its name, so nothing meant for an earlier engine can reach it.
    """

    def __init__(self) -> None:
        self._sessions: dict[str | None, aiohttp.ClientSession] = {}
        self._in_flight: Counter[str | None] = Counter()
        self._prompt_caches: dict[str | None, PromptCaches] = {}
        self._proxy_for = cache(proxy_for)
        self.refusals: dict[tuple[str, str], dict[str, Invalid]] = {}
        """For each replica's `address`, the fields that it is known to refuse, and how it does. The latest is last."""

    @asynccontextmanager
    async def post(
        self, replica: Replica, path: str, body: bytes, request: ScheduledRequest | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Sends a JSON body to the replica. Without a `request`, it is one of Slotbook's own."""
        headers = {"content-type": "application/json", **DIALECT_ADAPTERS[replica.dialect].headers}
        if (traceparent := TRACEPARENT.get()) and not replica.is_outside:
            headers["traceparent"] = traceparent
        self._in_flight[replica.socket] += 1
        try:
            with self._place(replica, request) as placement:
                priority = {"priority": engine_priority(request)} if request and replica.has_priorities else {}
                if fields := {**placement.fields, **priority}:
                    body = b"%b,%b" % (body[:-1], orjson.dumps(fields)[1:])
                # aiohttp writes a file in parts, but bytes all at once, which would stall other streams.
                data = BytesIO(body) if len(body) > _LARGE_BODY_BYTES else body
                async with self._request(replica, "POST", f"{replica.url}/{path}", headers, data=data) as answer:
                    placement.is_answered = answer.ok
                    yield answer
        finally:
            self._in_flight[replica.socket] -= 1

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
            proxy = ", and the proxy that the environment sets" if self._proxy_for(url) and not replica.socket else ""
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
        """Closes the sessions of engines that have gone."""
        for socket in self._sessions.keys() - {None, *(replica.socket for replica in replicas)}:
            # aiohttp would not tell the readers of answers that are in flight, and they would wait for ever.
            if not self._in_flight[socket]:
                del self._in_flight[socket]
                self._prompt_caches.pop(socket, None)
                await self._sessions.pop(socket).close()

    async def close(self) -> None:
        while self._sessions:
            await self._sessions.popitem()[1].close()

    def _place(self, replica: Replica, request: ScheduledRequest | None) -> AbstractContextManager[SlotPlacement]:
        """Picks the engine's own slot, for a dialect that keeps tenants' prompt caches apart in that way.

        Others may use a provider's slots, so nothing is known of what those hold.
        """
        if replica.is_provider or not (make_caches := DIALECT_ADAPTERS[replica.dialect].prompt_caches):
            return nullcontext(SlotPlacement({}))
        caches = self._prompt_caches.setdefault(replica.socket, make_caches(replica.slots))
        if request:
            # llama.cpp would reuse for the base model a prompt that it had read with an adapter.
            owner = f"{request.tenant} {request.lora}" if request.lora else request.tenant
            return caches.place(owner, request.conversation, request.slots)
        return caches.place(INTERNAL_TENANT, None, 1)

    async def _get(
        self, replica: Replica, url: str, within_s: float, most_bytes: int = _MOST_READ_BYTES
    ) -> tuple[int, bytes]:
        """Returns the status and, unless that is an error, the start of the body."""
        body = bytearray()
        async with self._request(replica, "GET", url, {}, timeout=aiohttp.ClientTimeout(within_s)) as answer:
            while answer.ok and len(body) < most_bytes and (data := await answer.content.readany()):
                body += data
        return answer.status, bytes(body)

    def _request(
        self, replica: Replica, method: str, url: str, headers: dict[str, str], **options: Any
    ) -> PendingResponse:
        if not replica.socket:
            headers, options["proxy"] = headers | _credentials(replica), self._proxy_for(replica.url)
            url += f"?api-version={replica.api_version}" if replica.api_version else ""
        return self._session(replica).request(method, url, headers=headers, allow_redirects=False, **options)

    def _session(self, replica: Replica) -> aiohttp.ClientSession:
        if replica.socket not in self._sessions:
            connector = (
                aiohttp.UnixConnector(replica.socket, limit=0, keepalive_timeout=_KEEP_ALIVE_S)
                if replica.socket
                else aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S)
            )
            self._sessions[replica.socket] = aiohttp.ClientSession(
                connector=connector,
                timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_WITHIN_S),
                cookie_jar=aiohttp.DummyCookieJar(),  # Tenants share these connections, so no cookie may be kept.
                skip_auto_headers=["Accept-Encoding"],
            )
        return self._sessions[replica.socket]


def engine_priority(request: ScheduledRequest) -> int:
    """An engine takes a lower number first, and evicts it last: booked work, a seat's overflow, spot, and batches."""
    return 3 if request.is_batch else 0 if request.booking else 1 if request.overflow else 2


def _models_url(replica: Replica) -> str:
    resource, is_deployment, _ = replica.url.partition(AZURE_DEPLOYMENTS)
    return f"{resource}/openai/models" if is_deployment else f"{replica.url}/models"


def _beside_api(replica: Replica, path: str) -> str:
    return f"{replica.url.removesuffix('/v1')}/{path}"


def _credentials(provider: Replica) -> dict[str, str]:
    """Azure has a header of its own. Its newer API takes either, and has the same path as Groq's, so it gets both."""
    if provider.api_key_env is None:
        return {}
    key = provider.api_key or os.environ.get(provider.api_key_env, "").strip()
    if AZURE_DEPLOYMENTS in provider.url:
        return {"api-key": key}
    if provider.url.startswith("https://api.anthropic.com/"):  # Its list of models, which is probed, is in its own API.
        return {"x-api-key": key, "anthropic-version": "2023-06-01", "authorization": f"Bearer {key}"}
    is_like_azure = provider.api_version or provider.url.endswith("/openai/v1")
    return {"authorization": f"Bearer {key}"} | ({"api-key": key} if is_like_azure else {})


class CancelHandle:
    """Aborts an upstream request, whether it has yet to be sent, is waiting for its status, or is being read.

    It closes the connection instead of cancelling the reading task, which may be in the middle of writing to a client.
    """

    def __init__(self) -> None:
        self._is_aborted = False
        self._opening: asyncio.Timeout | None = None
        self._answer: aiohttp.ClientResponse | None = None

    @asynccontextmanager
    async def attach(self, posting: PendingResponse) -> AsyncIterator[aiohttp.ClientResponse]:
        """Enters `posting` in such a way that `abort` can end it."""
        if self._is_aborted:  # Its slots may be a booking's by now, and sending begins before any timeout could fire.
            raise aiohttp.ClientConnectionError
        try:
            async with asyncio.timeout(None) as self._opening, posting as self._answer:
                opening, self._opening = self._opening, None
                if self._is_aborted:  # The status came before the timeout could fire, which now it must not.
                    opening.reschedule(None)
                    self.abort()
                yield self._answer
        finally:
            self._opening = None

    def abort(self) -> None:
        """Gives the reader a connection error, unless the whole answer has already come."""
        self._is_aborted = True
        if self._opening and not self._opening.expired():
            self._opening.reschedule(0)
        elif self._answer and not self._answer.content.is_eof():
            self._answer.close()


class ReadBatcher:
    """Lets a busy gateway read streams a few tokens at a time, since a token mostly costs its own read and write."""

    def __init__(self) -> None:
        self._paused: list[asyncio.Transport] = []

    def pause(self, answer: aiohttp.ClientResponse, at_most_s: float) -> None:
        """Stops reading the answer until one timer resumes all the paused streams together."""
        transport = answer.connection and answer.connection.transport
        if transport and transport.is_reading():  # Otherwise aiohttp has paused it, for a client that reads slowly.
            if not self._paused:
                asyncio.get_running_loop().call_later(at_most_s, self._resume)
            transport.pause_reading()
            self._paused.append(transport)

    def _resume(self) -> None:
        paused, self._paused = self._paused, []
        for transport in paused:
            if not transport.is_closing():
                transport.resume_reading()
