"""Describes hosts, which are machines that join by dialling out and are not Ray nodes.

A host is a node of the calendar, under its own name. The gateway at which its tunnel ends schedules its replicas.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from cluster.protocol.engines import DeviceStatus
from cluster.protocol.models import CacheStatus

TUNNEL_PATH = "/api/v1/tunnel"
PINNED_NAME = "hosts.slotbook.invalid"
"""A client that asks TLS for this name is shown the certificate whose hash is in hosts' tokens."""


@dataclass(frozen=True)
class HostTerms:
    """What the operator has settled for a host."""

    name: str
    trusted: bool = False
    """It may serve every tenant. Otherwise it serves only those that have opted in."""


@dataclass(frozen=True)
class HostReport:
    """All that a host says of itself. None of it is proven."""

    devices: tuple[DeviceStatus, ...] = ()
    cache: Mapping[str, CacheStatus] = field(default_factory=dict)
