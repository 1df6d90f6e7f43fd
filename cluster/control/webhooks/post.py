"""One attempt at a delivery. The client's errors quote the URL, so none of their text is passed on."""

import asyncio
import ipaddress
import socket
import urllib.request
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult

_TIMEOUT_S = 10


class Resolver(AbstractResolver):
    """On a thread of its own. aiohttp's uses the loop's, where a name that hangs would hold up the ledger's writes."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "webhook")

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        found = await asyncio.wrap_future(
            self._thread.submit(socket.getaddrinfo, host, port, family, socket.SOCK_STREAM)
        )
        return [
            ResolveResult(hostname=host, host=str(at[0]), port=port, family=kind, proto=proto, flags=0)
            for kind, _, proto, _, at in found
        ]

    async def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


async def post(url: str, headers: Mapping[str, str], body: bytes, resolver: Resolver) -> str | None:
    """Why it failed, if it did. The answer's body is never read."""
    try:
        async with (
            asyncio.timeout(_TIMEOUT_S),
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(resolver=resolver), auto_decompress=False) as session,
            session.post(url, data=body, headers=headers, allow_redirects=False, proxy=proxy_for(url)) as answer,
        ):
            if 300 <= answer.status < 400:
                return f"it answered {answer.status}, and redirects are not followed"
            return None if 200 <= answer.status < 300 else f"it answered {answer.status}"
    except TimeoutError:
        return f"it did not answer within {_TIMEOUT_S} s"
    except aiohttp.ClientSSLError:
        return "its TLS or its certificate was not accepted"
    except aiohttp.ClientConnectorDNSError:
        return "its name was not found"
    except aiohttp.ClientConnectorError:
        return "no connection could be made"
    except Exception as error:
        return f"the request failed with {type(error).__name__}"


def proxy_for(url: str) -> str | None:
    """Not aiohttp's `trust_env`, which would also send what is in ~/.netrc."""
    parts = urlsplit(url)
    if _is_loopback(parts.hostname or "") or not (proxy := urllib.request.getproxies_environment().get(parts.scheme)):
        return None
    return None if urllib.request.proxy_bypass(parts.netloc) else proxy if "://" in proxy else f"http://{proxy}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
