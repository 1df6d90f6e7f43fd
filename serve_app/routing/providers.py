"""Sends requests to providers, which takes a full HTTP client: they may need TLS, a proxy and a key."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from io import BytesIO

import aiohttp

from cluster.common.proxies import proxy_for
from cluster.common.units import MIB
from cluster.config.models import AZURE_DEPLOYMENTS
from cluster.protocol.snapshot import Replica
from serve_app.common.upstream_response import AiohttpResponse, UpstreamResponse

KEEP_ALIVE_S = 2
"""An idle connection is used again only well within the 5 s after which vLLM would close it."""
CONNECT_WITHIN_S = 5
_LARGE_BODY_BYTES = MIB


class ProviderClient:
    """Keeps one session for all providers."""

    def __init__(self) -> None:
        self.proxy_for = cache(proxy_for)
        self._session: aiohttp.ClientSession | None = None

    @asynccontextmanager
    async def request(
        self, provider: Replica, method: str, url: str, headers: dict[str, str], body: bytes
    ) -> AsyncIterator[UpstreamResponse]:
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_WITHIN_S),
            cookie_jar=aiohttp.DummyCookieJar(),  # Tenants share these connections, so no cookie may be kept.
            skip_auto_headers=["Accept-Encoding"],
        )
        request = self._session.request(
            method,
            f"{url}?api-version={provider.api_version}" if provider.api_version else url,
            headers=headers | _credentials(provider),
            # aiohttp writes a file in parts, but bytes all at once, which would stall other streams.
            data=BytesIO(body) if len(body) > _LARGE_BODY_BYTES else body or None,
            proxy=self.proxy_for(provider.url),
            allow_redirects=False,
        )
        async with request as response:
            yield AiohttpResponse(response)

    async def close(self) -> None:
        if session := self._session:
            self._session = None
            await session.close()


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
