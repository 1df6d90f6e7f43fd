"""Serves a gateway's application over TLS, on a port of its own.

Ray Serve's HAProxy has no TLS, and its other proxy cannot serve both schemes, change a certificate, or choose one by
name. So each gateway listens itself, which also costs plain requests nothing.
"""

import asyncio
import socket
import ssl
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
from starlette.types import ASGIApp
from yarl import URL

from cluster.common import files
from cluster.common.certificates import Certificate
from cluster.common.clock import utc_now
from cluster.common.errors import Refusal, explain
from cluster.control.plane.certificates import TlsSettings
from cluster.deploy.proxy_limits import HEADERS_WITHIN_S
from cluster.protocol.callers import sha256
from cluster.protocol.hosts import PINNED_NAME
from serve_app.api.listener import Listener
from serve_app.gateway.gateway import Gateway

ASK_EVERY_S = 5.0


class TlsListener:
    """Follows the ledger's settings, so that a reload or a renewed certificate takes effect and cuts no connection."""

    def __init__(self, gateway: Gateway, app: ASGIApp) -> None:
        self._gateway, self._listener = gateway, Listener(app)
        self._applied: tuple[TlsSettings, int] | None = None
        self._address: tuple[str, int] | None = None
        self._is_stopped = False
        gateway.run_housekeeping(self._follow)

    def stop(self) -> bool:
        """Takes no further requests, and says whether all that it took have been answered. WebSockets stay open."""
        self._is_stopped = True
        self._close()
        return self._listener.stop()

    async def _follow(self) -> None:
        await self._gateway.until_acquainted()
        try:
            self._apply(await self._gateway.ledger.certificates.settings())
            self._gateway.tls_fault = None
        except (Refusal, OSError) as error:  # What listens already goes on, as all serving does without the ledger.
            self._gateway.tls_fault = None if self._address else f"A gateway cannot serve TLS. {explain(error)}"
        await asyncio.sleep(ASK_EVERY_S)

    def _apply(self, settings: TlsSettings | None) -> None:
        if not settings or self._is_stopped:
            return self._close()
        if (wanted := (settings, utc_now().month)) != self._applied:  # An issued certificate is renewed monthly.
            served = settings.operators or _issued_for_node(settings, self._gateway.paths.run)
            self._for_hosts, self._for_clients = settings.made.server_context(), served.server_context()
            self._applied = wanted
        if (address := (settings.config.host, settings.config.port)) != self._address:
            self._close()
            (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).sni_callback = self._choose_certificate
            # A gateway shares the port with its siblings, and with its successor so that an upgrade refuses nobody.
            family = socket.AF_INET6 if ":" in settings.config.host else socket.AF_INET
            port = socket.create_server(address, family=family, reuse_port=True)
            self._listener.listen(port, ssl=context, ssl_handshake_timeout=HEADERS_WITHIN_S)
            self._address = address
        return None

    def _choose_certificate(self, connection: ssl.SSLObject | ssl.SSLSocket, name: str | None, _: object) -> None:
        connection.context = self._for_hosts if name == PINNED_NAME else self._for_clients

    def _close(self) -> None:
        self._listener.close()
        self._address = None


def _issued_for_node(settings: TlsSettings, run_folder: Path) -> Certificate:
    """A node's gateways all show the same one, since a browser that has been told to accept one refuses any other."""
    terms = f"{settings.made.sha256} {settings.config.names} {settings.public_url} {utc_now():%Y-%m}"
    if not (file := run_folder / f"issued-{sha256(terms)[:16]}.pem").exists():
        issued = settings.made.issue(_own_names(settings), utc_now())
        with suppress(FileExistsError):  # A sibling was quicker.
            files.create(file, issued.chain + issued.key)
    return Certificate.parse(content := file.read_bytes(), content, str(file), str(file))


def _own_names(settings: TlsSettings) -> Iterator[str]:
    """Yields every name and address by which a client may know this node. None is looked up."""
    yield from (*settings.config.names, "localhost", socket.gethostname())
    yield from filter(None, [URL(settings.public_url or "").host])
    for addresses in psutil.net_if_addrs().values():
        yield from (one.address.partition("%")[0] for one in addresses if one.family.name.startswith("AF_INET"))
