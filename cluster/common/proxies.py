"""Decides which outgoing calls go through the proxy that HTTPS_PROXY, HTTP_PROXY and NO_PROXY describe."""

import os
import urllib.request
from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def exempt_loopback() -> None:
    """Adds loopback to NO_PROXY, for the libraries and engines that read those variables themselves."""
    proxies = urllib.request.getproxies_environment()
    exempt = proxies.get("no", "").replace(",", " ").split()
    if proxies.keys() & {"http", "https", "all"} and "*" not in exempt:
        os.environ["NO_PROXY"] = os.environ["no_proxy"] = ",".join(dict.fromkeys([*exempt, *_LOOPBACK]))


def proxy_for(url: str) -> str | None:
    """Returns the proxy that the environment sets for the URL. Loopback addresses never use one.

    aiohttp's `trust_env` is not used, because it would read the environment and ~/.netrc again for every request, and
    send the credentials in that file.
    """
    parts, proxies = urlsplit(url), urllib.request.getproxies_environment()
    proxy = proxies.get(parts.scheme)
    if (
        not proxy
        or _is_exempt(parts.hostname or "", proxies.get("no", ""))
        or urllib.request.proxy_bypass(parts.netloc)
    ):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _is_exempt(host: str, no_proxy: str) -> bool:
    """Covers what urllib leaves out: loopback, and the ranges of addresses that clusters put in NO_PROXY."""
    for entry in ("127.0.0.0/8", "::1", *no_proxy.split(",")):
        with suppress(ValueError):
            if ip_address(host) in ip_network(entry.strip(), strict=False):
                return True
    return host.rstrip(".").rpartition(".")[2] == "localhost"
