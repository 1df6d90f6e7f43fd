"""Describes hosts, which are machines that join by dialling out and are not Ray nodes.

A host is a node of the calendar, under its own name. The gateway at which its tunnel ends schedules its replicas.
"""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from cluster.common.errors import Invalid
from cluster.protocol.earnings import HostStatement
from cluster.protocol.engines import DeviceStatus
from cluster.protocol.host_offer import HostBooking, HostOffer
from cluster.protocol.models import CacheStatus

TUNNEL_PATH = "/api/v1/tunnel"
PINNED_NAME = "hosts.slotbook.invalid"
"""A client that asks TLS for this name is shown the certificate whose hash is in hosts' tokens."""
HOST_NAME = r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}"
MACHINE_HEADER = "x-slotbook-machine"
"""A host sends a lasting random secret of its own in this header, which tells it from another with the same token."""

_TOKEN = re.compile(rf"sbh_({HOST_NAME})_([0-9a-f]{{48}})(?:_([0-9a-f]{{64}}))?")


@dataclass(frozen=True)
class HostToken:
    """All that a machine needs in order to join, beside the endpoint's URL."""

    name: str
    secret: str = field(repr=False)
    certificate: str | None = None
    """The hexadecimal SHA-256 of the certificate by which the host can know the endpoint."""

    @classmethod
    def new(cls, name: str, certificate: str | None = None) -> "HostToken":
        return cls(name, secrets.token_hex(24), certificate)

    @classmethod
    def parse(cls, text: str) -> "HostToken":
        """Reads a token as people paste it, which may be in quotes or broken across lines."""
        if not (match := _TOKEN.fullmatch(re.sub(r"[^\w-]", "", text, flags=re.ASCII))):
            message = "That is not a whole host token. One begins with sbh_, and `slotbook host add` prints it."
            raise Invalid("invalid_host_token", message)
        return cls(*match.groups())

    def __str__(self) -> str:
        return "_".join(filter(None, ("sbh", self.name, self.secret, self.certificate)))


@dataclass(frozen=True)
class HostTerms:
    """What the operator has settled for a host."""

    name: str
    trusted: bool = False
    """It may serve every tenant. Otherwise it serves only those that have opted in."""
    fault: str | None = None
    """Says why it has failed a check. It is out of the pool until the operator reinstates it."""
    gpu_type: str = ""
    """The operator knows its GPUs to be of this type. An untrusted host's own word cannot raise their price."""


@dataclass(frozen=True)
class HostReport:
    """All that a host says of itself. None of it is proven."""

    devices: tuple[DeviceStatus, ...] = ()
    cache: Mapping[str, CacheStatus] = field(default_factory=dict)
    offer: HostOffer = field(default_factory=HostOffer)


@dataclass(frozen=True)
class HostCall:
    """A call to a method of a host's cache, or of the owner of one of its devices. Each is safe to repeat."""

    id: str
    host: str
    device: str | None
    method: str
    arguments: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Admission:
    """The ledger has admitted a tunnel, and knows it by this id."""

    tunnel: str
    terms: HostTerms
    now: datetime


@dataclass(frozen=True)
class TunnelNews:
    """The answer to a gateway's long poll for one tunnel."""

    calls: tuple[HostCall, ...]
    terms: HostTerms
    now: datetime
    bookings: tuple[HostBooking, ...] = ()
    """The soonest bookings of the host's devices, which it ends by its own timers while it is cut off."""
    statement: HostStatement | None = None
    """The host's recent earnings and payouts. It is None if they are as they were last sent."""
