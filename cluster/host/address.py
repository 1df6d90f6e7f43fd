"""Reads the cluster's URL as people type it, and refuses one to which the token could not travel safely."""

import re
from contextlib import suppress
from ipaddress import ip_address

from yarl import URL

from cluster.common.errors import SlotbookError

_BELOW_THE_ROOT = re.compile(r"(/api/v1|/v1|/console)(/.*)?$")


def cluster_url(typed: str) -> str:
    """Returns the endpoint's root. Without a scheme it is HTTPS, except on loopback."""
    if "sbh_" in typed:
        raise SlotbookError("The token does not go on the command line, where others see it. Set SLOTBOOK_JOIN_TOKEN.")
    text = typed.strip().strip("\"'<>")
    try:
        url = URL(text if "://" in text else f"//{text}")
        host, is_typed = url.host or "", bool(url.scheme)
        if not re.fullmatch(r"[\w.:-]+", host) or url.user or url.explicit_port == 0:
            raise ValueError
        scheme = {"ws": "http", "wss": "https"}.get(url.scheme, url.scheme)
    except ValueError:
        raise SlotbookError("That is not the cluster's URL. Write one such as https://gpus.example.com:8443.") from None
    scheme = scheme if is_typed else "http" if _is_loopback(host) else "https"
    if scheme != "https" and not (scheme == "http" and _is_loopback(host)):
        raise SlotbookError(
            f"A host joins only over https://, except on loopback, since {scheme}:// would expose its token and the "
            "prompts. Use the URL that `slotbook host add` printed. The cluster serves TLS with --tls-port."
        )
    return f"{scheme}://{url.raw_authority}{_BELOW_THE_ROOT.sub('', url.raw_path).rstrip('/')}"


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"
