"""What the ledger and the gateways tell each other."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from cluster.booking.pricing import TokenPrices
from cluster.config import Dialect, GatewayConfig, Task
from cluster.evidence import Evidence
from cluster.ledger.callers import Caller
from cluster.ledger.records import FingerprintRecorded, ProfileMeasured, UsageShipped
from cluster.reconcile.state import Load
from cluster.runtime.status import EngineState

Finding = FingerprintRecorded | ProfileMeasured

LEASE_S = 60
"""How long a gateway may work from what it has in hand, without contact."""


class Version(NamedTuple):
    life: str
    """Differs after each restart of the ledger."""
    number: int

    def covers(self, other: "Version") -> bool:
        return self.life == other.life and self.number >= other.number


@dataclass(frozen=True)
class Hold:
    """A booking's claim on a replica."""

    booking: str
    tenant: str
    active: bool
    evict: bool = False
    """Other tenants' requests have had their grace."""


@dataclass(frozen=True)
class Replica:
    id: str
    slots: int
    dialect: Dialect
    served_name: str
    state: EngineState = "ready"
    generation: int = 0
    url: str = "http://engine/v1"
    socket: str | None = None
    is_provider: bool = False
    api_key_env: str | None = None
    hold: Hold | None = None
    devices: frozenset[str] = frozenset()
    evidence: Evidence | None = None
    """None for a replica that is neither checked nor profiled."""


@dataclass(frozen=True)
class Route:
    model: str
    context: int
    slots: int
    """Of its largest replica."""
    task: Task = "generate"
    prices: TokenPrices = field(default_factory=TokenPrices)
    replicas: tuple[Replica, ...] = ()
    bookers: Mapping[str, bool] = field(default_factory=dict)
    """Each tenant with a live booking, and whether one is active."""
    problem: str | None = None
    """Why no engine will serve spot requests, so that they need not wait for one."""
    removed: bool = False


@dataclass(frozen=True)
class Snapshot:
    version: Version
    callers: Mapping[str, Caller]
    """By the SHA-256 of the key."""
    routes: Mapping[str, Route]
    limits: GatewayConfig
    recalled: frozenset[str] = frozenset()
    """Tenants whose idle leases are wanted back."""
    settled: bool = False
    draining: bool = False
    """No new request is admitted."""
    stopping: bool = False
    """Running requests have had their grace."""


@dataclass(frozen=True)
class Report:
    gateway: str
    version: Version | None = None
    """Of the snapshot that it works from."""
    usage: UsageShipped | None = None
    findings: tuple[Finding, ...] = ()
    leased: Mapping[str, int] = field(default_factory=dict)
    """By tenant: all the nanos that it holds or has spent, and that the ledger has not booked."""
    wanted: Mapping[str, int] = field(default_factory=dict)
    loads: Mapping[str, Load] = field(default_factory=dict)
    waiting_s: Mapping[str, float] = field(default_factory=dict)
    provider_faults: Mapping[str, str] = field(default_factory=dict)
    unfinished: int = 0
    """Requests under way, and runs not yet shipped."""
    ready: bool = False
