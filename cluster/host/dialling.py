"""Keeps a host's tunnel open: it finds the proxy, knows the cluster by its certificate, and dials again after a cut."""

import random
from asyncio import sleep
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import NoReturn

import aiohttp
from yarl import URL

from cluster.common.errors import Forbidden, Refusal, SlotbookError, Unauthenticated, Unavailable
from cluster.common.proxies import proxy_for
from cluster.protocol.hosts import PINNED_NAME, HostToken
from cluster.tunnel.host_end import HostedNode, serve_tunnel
from cluster.tunnel.messages import TUNNEL_MOVED

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1, 15
_PAUSE_SHARE = 1 / 8
"""A pause takes at most this part of the cut so far, since a host that is back within 30 s keeps its bookings."""
_CONNECT = aiohttp.ClientTimeout(sock_connect=5)
"""The system would go on with one attempt, and wait ever longer between its packets."""
_STEADY_AFTER_S = 30


class WrongEndpoint(SlotbookError):
    """Whatever answers at the URL is not known to be the cluster. It may be a hotel's sign-in page, which passes."""


async def stay_joined(
    url: str, token: HostToken, machine: str, host: HostedNode, on_cut: Callable[[SlotbookError], None]
) -> NoReturn:
    """Serves one tunnel after another. It raises what dialling again cannot cure, and whatever `on_cut` raises."""
    cut_s = monotonic()
    fresh = aiohttp.TCPConnector(force_close=True, use_dns_cache=False)  # Each dial may reach another gateway.
    async with aiohttp.ClientSession(connector=fresh, timeout=_CONNECT, middlewares=[_refuse_redirects]) as session:
        while True:
            began_s = monotonic()
            try:
                await _dial(session, url, token, machine, host)
            except (Unauthenticated, Forbidden):
                raise
            except (Refusal, WrongEndpoint) as error:
                on_cut(error)
                if monotonic() - began_s > _STEADY_AFTER_S or getattr(error, "code", None) == TUNNEL_MOVED:
                    cut_s = monotonic()
            longest_s = min(max(_FIRST_PAUSE_S, _PAUSE_SHARE * (monotonic() - cut_s)), _LONGEST_PAUSE_S)
            await sleep(random.uniform(longest_s / 4, longest_s))


async def _dial(session: aiohttp.ClientSession, url: str, token: HostToken, machine: str, host: HostedNode) -> NoReturn:
    """The token goes only to a server that the system's authorities vouch for, or that has the token's certificate."""
    proxy = _proxy(url)
    serve = partial(serve_tunnel, session, url, token, machine, host, proxy=proxy)
    try:
        try:
            await serve()
        except aiohttp.ClientConnectorCertificateError:
            if not token.certificate:
                raise
        await serve(ssl=aiohttp.Fingerprint(bytes.fromhex(token.certificate)), server_hostname=PINNED_NAME)
    except (aiohttp.ClientConnectorCertificateError, aiohttp.ServerFingerprintMismatch):
        raise WrongEndpoint(
            f"The certificate of {url} is neither the one in the token nor one that this machine trusts, so the "
            "token was not sent. Check the URL, and that the token is of that cluster."
        ) from None
    except aiohttp.ClientSSLError:
        raise WrongEndpoint(f"{url} does not speak TLS. Use the cluster's --tls-port, not its --port.") from None
    except Unavailable as error:
        through = f" The proxy in between is {proxy.origin()}." if proxy else ""
        raise Unavailable(error.code, f"{error}{through}") from None


def _proxy(url: str) -> URL | None:
    """Either variable's proxy carries TLS. An error must not quote it, since it may hold a password."""
    if not (text := proxy_for(url) or proxy_for(url.replace("https:", "http:", 1))):
        return None
    with suppress(ValueError):
        if (proxy := URL(text.strip())).scheme in ("http", "https") and proxy.host:
            return proxy
    raise WrongEndpoint("HTTPS_PROXY or HTTP_PROXY names no HTTP proxy. Write it as http://user:password@proxy:3128.")


async def _refuse_redirects(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    answer = await send(request)
    if answer.status in range(300, 400):
        answer.close()
        raise WrongEndpoint(
            f"{request.url.origin()} redirects elsewhere, where the token must not go. Give the final URL."
        )
    return answer
