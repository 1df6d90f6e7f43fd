"""Keeps the certificate that Slotbook makes, and hands it to the gateways together with the operator's.

Hosts pin the made certificate, and are shown it even if the operator has one, so no renewal can lock them out. It lies
beside the log, where a new head finds it, and not in the log, whose backups must open nothing.
"""

import asyncio
import socket
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from pydantic import BaseModel, Field
from yarl import URL

from cluster.common.certificates import Certificate
from cluster.common.clock import utc_now
from cluster.common.errors import Forbidden, SlotbookError, Unavailable, explain
from cluster.common.paths import Paths
from cluster.config.schema import Config
from cluster.config.tls import TlsConfig, with_port
from cluster.ledger.stores import Folder, open_beside_log
from cluster.protocol.callers import BootInfo
from cluster.protocol.snapshot import READ_ONLY, Snapshot

_FILE = "slotbook.pem"


@dataclass(frozen=True)
class TlsSettings:
    """All that a gateway needs to serve TLS."""

    config: TlsConfig
    public_url: str | None
    made: Certificate
    operators: Certificate | None


class TlsView(BaseModel):
    url: str | None = Field(description="Where other machines reach Slotbook over TLS, if they can")
    certificate: str = Field(description="The certificate that Slotbook made, in PEM, for clients to trust")
    sha256: str = Field(description="Its hash, which hosts' tokens hold")


class _Plane(Protocol):
    config: Config
    boot: BootInfo

    @property
    def snapshot(self) -> Snapshot: ...


class Certificates:
    def __init__(self, plane: _Plane, paths: Paths) -> None:
        self._plane, self._paths = plane, paths
        self._made: Certificate | None = None
        self._operators: Certificate | None = None
        self.fault: str | None = None

    async def view(self) -> TlsView:
        """Makes the certificate even while TLS is off, so that a host's token stays good once it is turned on."""
        made, config = await self._kept(), self._plane.config
        url = tls_url(with_port(config.tls, self._plane.boot.tls_port), config.gateway.public_url)
        return TlsView(url=url, certificate=made.chain.decode(), sha256=made.sha256)

    async def sha256(self) -> str:
        return (await self._kept()).sha256

    async def settings(self) -> TlsSettings | None:
        """Reads the operator's files again, to find a renewal. While they are unusable, the last good ones serve."""
        if not (config := with_port(self._plane.config.tls, self._plane.boot.tls_port)):
            self.fault = None
            return None
        try:
            self._operators, self.fault = await asyncio.to_thread(config.read_certificate, utc_now()), None
        except SlotbookError as error:
            self.fault = str(error)
        return TlsSettings(config, self._plane.config.gateway.public_url, await self._kept(), self._operators)

    async def _kept(self) -> Certificate:
        try:
            self._made = self._made or await asyncio.to_thread(self._read_or_make)
        except OSError as error:
            raise Unavailable("ledger_unwritable", explain(error)) from None
        return self._made

    def _read_or_make(self) -> Certificate:
        store = open_beside_log(self._plane.config.ledger, self._paths.tls)
        while (content := store.read(_FILE)) is None:
            if self._plane.snapshot.read_only:
                raise Forbidden(*READ_ONLY)
            new = Certificate.new_authority(utc_now())
            with suppress(FileExistsError):  # A log that has moved into a bucket takes its certificate along.
                store.create(_FILE, Folder(self._paths.tls).read(_FILE) or new.chain + new.key)
        try:
            return Certificate.parse(content, content, "", "")
        except SlotbookError:
            cure = "Put back a copy, or else move it away and give every host a new token."
            raise Unavailable("certificate_damaged", f"{store}/{_FILE} is damaged. {cure}") from None


def tls_url(config: TlsConfig | None, public_url: str | None) -> str | None:
    """Returns the best guess at where other machines reach Slotbook over TLS."""
    if public_url and public_url.startswith("https:"):
        return public_url
    if not config:
        return None
    names = (*config.names, public_url and URL(public_url).host, config.host, socket.gethostname())
    host = next(name for name in names if name and name not in ("0.0.0.0", "::") and "*" not in name)
    return str(URL.build(scheme="https", host=host, port=config.port))
