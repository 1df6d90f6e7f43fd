"""Defines what the ledger tells the driver of hosts, which the driver cannot reach itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from cluster.protocol.engines import DeviceStatus
from cluster.protocol.hosts import HostReport, HostTerms

TunnelState = Literal["open", "silent", "closed", "lost"]
"""A tunnel is `silent` while the ledger does not hear from its gateway, and `lost` once nobody waits for its host."""


@dataclass(frozen=True)
class HostNews:
    """What the driver is told of one host."""

    terms: HostTerms
    state: TunnelState
    node: str | None = None
    """The tunnel ends at this node's gateway. A ledger that has just started may not know."""
    silent_s: float = 0
    report: HostReport | None = None
    """The ledger has checked this report. It is None if the driver has the latest, or there has been none."""
    awaited: tuple[DeviceStatus, ...] = ()
    """The host has bookings on these devices, and has not reported since the ledger started."""


@dataclass(frozen=True)
class FleetNews:
    """What the driver is told of all hosts at each step."""

    version: tuple[str, int]
    """The driver sends this back, so that it is sent only the reports that have changed since."""
    hosts: Mapping[str, HostNews] = field(default_factory=dict)
    answers: Mapping[str, str | None] = field(default_factory=dict)
    """Maps the id of each call that has ended to its error, if it had one."""
