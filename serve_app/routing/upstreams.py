"""Connections to engines and providers."""

import os
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from io import BytesIO

import aiohttp
import orjson

from cluster.common.units import MIB
from cluster.engines.dialects.prompt_caches import PromptCaches, SlotPlacement
from cluster.protocol.snapshot import Replica
from serve_app.scheduler.request import INTERNAL_TENANT, ScheduledRequest

_KEEP_ALIVE_S = 2
"""vLLM closes an idle connection after 5 s."""
_CONNECT_WITHIN_S = 5
_PROBE_WITHIN_S = 5
_LARGE_BYTES = MIB


class Upstreams:
    def __init__(self) -> None:
        self._sessions: dict[str | None, aiohttp.ClientSession] = {}
        self._answers: Counter[str | None] = Counter()
        """Under way, by socket."""
        self._prompt_caches: dict[str | None, PromptCaches] = {}

    @asynccontextmanager
    async def post(
        self, replica: Replica, path: str, body: bytes, request: ScheduledRequest | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Without a ticket it is one of Slotbook's own requests."""
        headers = {"content-type": "application/json", **_credentials(replica)}
        if replica.dialect == "llamacpp":  # it closes the connection after a stream, without saying so
            headers["connection"] = "close"
        session, url = self._session(replica), f"{replica.url}/{path}"
        self._answers[replica.socket] += 1
        try:
            with self._place(replica, request) as placement:
                if placement.fields:
                    body = b"%b,%b" % (body[:-1], orjson.dumps(placement.fields)[1:])
                # aiohttp writes a file in parts, and bytes all at once.
                data = BytesIO(body) if len(body) > _LARGE_BYTES else body
                async with session.post(url, data=data, headers=headers, allow_redirects=False) as answer:
                    placement.is_answered = answer.ok
                    yield answer
        finally:
            self._answers[replica.socket] -= 1

    async def fault(self, replica: Replica) -> str | None:
        """Why it cannot serve, if it cannot."""
        try:
            async with self._session(replica).get(
                f"{replica.url}/models",
                headers=_credentials(replica),
                timeout=aiohttp.ClientTimeout(_PROBE_WITHIN_S),
                allow_redirects=False,
            ) as answer:
                await answer.read()
        except (aiohttp.ClientError, OSError) as error:
            return f"{replica.url} does not answer ({type(error).__name__}). Check that it runs, and its url."
        if answer.status == 200:
            return None
        cure = "api_key_env" if answer.status in (401, 403) else "url"
        return f"{replica.url}/models answers HTTP {answer.status}. Check the provider and its {cure}."

    async def keep_only(self, replicas: Iterable[Replica]) -> None:
        """Closes the connections to engines that have gone."""
        for socket in self._sessions.keys() - {None, *(replica.socket for replica in replicas)}:
            if not self._answers[socket]:  # aiohttp would not tell their readers, who would wait for ever
                del self._answers[socket]
                self._prompt_caches.pop(socket, None)
                await self._sessions.pop(socket).close()

    async def close(self) -> None:
        while self._sessions:
            await self._sessions.popitem()[1].close()

    def _place(self, replica: Replica, request: ScheduledRequest | None) -> AbstractContextManager[SlotPlacement]:
        """Others may use a provider's slots, so nothing is known of what those hold."""
        if replica.dialect != "llamacpp" or replica.is_provider:
            return nullcontext(SlotPlacement({}))
        caches = self._prompt_caches.setdefault(replica.socket, PromptCaches(replica.slots))
        return caches.place(
            *(request.tenant, request.conversation, request.slots) if request else (INTERNAL_TENANT, None, 1)
        )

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
                cookie_jar=aiohttp.DummyCookieJar(),  # tenants share these connections
                skip_auto_headers=["Accept-Encoding"],
            )
        return self._sessions[replica.socket]


def _credentials(replica: Replica) -> dict[str, str]:
    if replica.api_key_env is None:
        return {}
    return {"authorization": f"Bearer {os.environ.get(replica.api_key_env, '').strip()}"}
