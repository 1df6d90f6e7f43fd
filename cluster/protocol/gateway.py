"""What the ledger and the gateways tell each other."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

from cluster.common.units import to_nanos
from cluster.config.engines import Dialect
from cluster.config.schema import GatewayConfig, ModelPrices, OidcConfig, Task
from cluster.protocol.booking import Seat
from cluster.protocol.callers import Caller, QuotaKey, SignIn
from cluster.protocol.engines import EngineState
from cluster.protocol.reconcile import ReplicaLoad
from cluster.protocol.records import FingerprintRecorded, ProfileMeasured, UsageShipped
from cluster.protocol.verification import Profile, VerificationSpec

VerificationRecord = FingerprintRecorded | ProfileMeasured

LEASE_S = 60
"""How long a gateway may work from what it has in hand, without contact."""

ANY_WEIGHTS = "any"
"""A provider is taken to have the weights of the model that it is attached to."""

READ_ONLY = ("read_only", "This Slotbook was started with --read-only, so it serves reports and nothing else.")


@dataclass(frozen=True)
class TokenPrices:
    input_mtok_nanos: int = 0
    output_mtok_nanos: int = 0

    @classmethod
    def of(cls, prices: ModelPrices) -> "TokenPrices":
        return cls(to_nanos(prices.input_mtok), to_nanos(prices.output_mtok))

    def charge(self, input_tokens: int, output_tokens: int) -> int:
        """Rounded up, so that many tiny requests are not free."""
        millionths = input_tokens * self.input_mtok_nanos + output_tokens * self.output_mtok_nanos
        return -(-millionths // 1_000_000)

    def for_an_hour(self, input_tokens_per_s: float, output_tokens_per_s: float) -> int:
        return self.charge(round(3600 * input_tokens_per_s), round(3600 * output_tokens_per_s))

    def output_within(self, nanos: int, input_tokens: int) -> int:
        """The most output tokens that so much pays for, beside the input. They must have a price."""
        return (nanos * 1_000_000 - input_tokens * self.input_mtok_nanos) // self.output_mtok_nanos


class SnapshotVersion(NamedTuple):
    epoch: str
    """Differs after each restart of the ledger."""
    number: int

    def covers(self, other: "SnapshotVersion") -> bool:
        return self.epoch == other.epoch and self.number >= other.number


@dataclass(frozen=True)
class BookingHold:
    """A booking's claim on a replica."""

    booking: str
    tenant: str
    active: bool
    keys: frozenset[str] = frozenset()
    seat: Seat | None = None
    lends: bool = False
    """Spot work that can be paused may use its room while it is idle."""

    def is_for(self, tenant: str, key: str) -> bool:
        return tenant == self.tenant and (not self.keys or key in self.keys)


@dataclass(frozen=True)
class Replica:
    id: str
    slots: int
    dialect: Dialect
    served_name: str
    node: str | None = None
    """Whose gateway holds it: an engine's own. Providers are all held on the ledger's node."""
    state: EngineState = "ready"
    generation: int = 0
    url: str = "http://engine/v1"
    socket: str | None = None
    is_provider: bool = False
    api_key_env: str | None = None
    overflow_only: bool = False
    context: int | None = None
    """An engine's, which may be less than its route's. A provider's is known to itself alone."""
    kv_tokens: int | None = None
    """The tokens of context that it holds for all its slots, if that is less than a full one for each."""
    profile: Profile | None = None
    holds: tuple[BookingHold, ...] = ()
    spot_slots: int | None = None
    """What its bookings leave to spot work, if it has any."""
    spot_kept: int | None = None
    """Spot work that runs beyond this many slots has had its time, and is cut off."""
    devices: frozenset[str] = frozenset()
    verification: VerificationSpec | None = None
    """None for a replica that is neither checked nor profiled."""
    weights: str | None = None
    """The same for replicas that can continue each other's answers. None if it cannot continue any."""

    def continues(self, weights: str) -> bool:
        return self.weights is not None and (self.weights == weights or ANY_WEIGHTS in (self.weights, weights))

    @property
    def is_changing(self) -> bool:
        """It is loading, or a booking is about to begin on it."""
        return self.state in ("loading", "restarting") or not all(hold.active for hold in self.holds)


class RouteOutage(NamedTuple):
    """Why a booking or a model has no replica, when the cause is not that one is loading."""

    reason: str
    """A sentence that is fit for tenants to read."""
    wait_s: float = 0
    """How long a request waits for the outage to end. It is 0 if the end is not expected soon."""


@dataclass(frozen=True)
class Route:
    model: str
    context: int
    slots: int
    """Of its largest replica."""
    task: Task = "generate"
    prices: TokenPrices = field(default_factory=TokenPrices)
    long_input: int | None = None
    """A request with more input tokens is of the long-context class."""
    long_slots: int | None = None
    pace_seats: bool = False
    stall_s: float = 300
    replicas: tuple[Replica, ...] = ()
    holds: tuple[BookingHold, ...] = ()
    """Of the bookings that are active or about to be, whether or not they have a replica now."""
    covered: frozenset[str] = frozenset()
    """The bookings whose running requests cost nothing: those, and those that have just run their course."""
    problem: str | None = None
    """Why no engine will serve spot requests, so that they need not wait for one."""
    outages: Mapping[str, RouteOutage] = field(default_factory=dict)
    """By booking, and under the model's name for spot requests."""
    removed: bool = False


class SlotCapacity(NamedTuple):
    """What one gateway's replicas have left, for spot work or under one booking."""

    free: int
    """Below zero by the slots that are waited for."""
    slots: int
    overflow: int = 0
    """Free on providers that are for overflow only, or lent by idle bookings."""

    @property
    def fullness(self) -> float:
        return 1 - self.free / max(self.slots, 1)


@dataclass(frozen=True)
class Peer:
    """A gateway as the others know it."""

    gateway: str
    node: str
    url: str
    capacities: Mapping[str, SlotCapacity] = field(default_factory=dict)
    overdue: bool = False
    """The ledger has not heard from it lately. It may be dead, or be serving within its leases."""


@dataclass(frozen=True)
class Snapshot:
    version: SnapshotVersion
    callers: Mapping[str, Caller]
    """By the SHA-256 of the key."""
    routes: Mapping[str, Route]
    limits: GatewayConfig
    secret: bytes = field(default=b"", repr=False)
    """Shared by the gateways, for their peer ports and for tenants' cache salts."""
    ledger_node: str | None = None
    nodes: frozenset[str] = frozenset()
    """Those that Slotbook uses."""
    recalled: frozenset[str] = frozenset()
    """Tenants whose idle leases are wanted back."""
    settled: bool = False
    draining: bool = False
    """No new request is admitted."""
    stopping: bool = False
    """Running requests have had their grace."""
    read_only: bool = False
    handovers: int = 0
    """It only makes for a new version, by which the ledger tells a node's gateway from the one before."""
    sign_ins: Mapping[str, SignIn] = field(default_factory=dict)
    """By the SHA-256 of the cookie."""
    feeds: Mapping[str, str] = field(default_factory=dict)
    """Their tenants, by the SHA-256 of the secret."""
    oidc: OidcConfig | None = None

    def __reduce__(self) -> tuple[object, tuple[bytes]]:
        """Every gateway is sent the same one, so it is pickled only once."""
        return _unpack, (self._packed,)

    @cached_property
    def _packed(self) -> bytes:
        return pickle.dumps([getattr(self, part.name) for part in fields(self)])


def _unpack(packed: bytes) -> Snapshot:
    return Snapshot(*pickle.loads(packed))


@dataclass(frozen=True)
class Heartbeat:
    gateway: str
    version: SnapshotVersion | None = None
    """Of the snapshot that it works from."""
    number: int = 0
    """Rises with each report, so that one that comes late is known."""
    node: str | None = None
    peer: Peer | None = None
    usage: UsageShipped | None = None
    verification_records: tuple[VerificationRecord, ...] = ()
    leased: Mapping[QuotaKey, int] = field(default_factory=dict)
    """Of each balance and budget: all the nanos that it holds or has spent, and that the ledger has not booked."""
    unspent: Mapping[QuotaKey, int] = field(default_factory=dict)
    """The part of that which may yet come back."""
    wanted: Mapping[QuotaKey, int] = field(default_factory=dict)
    loads: Mapping[str, ReplicaLoad] = field(default_factory=dict)
    waiting_s: Mapping[str, float] = field(default_factory=dict)
    provider_faults: Mapping[str, str] = field(default_factory=dict)
    unfinished: int = 0
    """Requests under way, and runs not yet shipped."""
    ready: bool = False
    faults: tuple[str, ...] = ()
    """What is wrong with the gateway itself, or with its journal."""


class HeartbeatReply(NamedTuple):
    booked: bool
    """The report's usage and findings are now recorded."""
    granted: Mapping[QuotaKey, int]
    is_stalled: bool = False
    """The ledger cannot write, or has yet to hear what others hold, and so grants nothing."""
    peers: Mapping[str, Peer] | None = None
    """By node. None until it has heard from them all."""
    now: datetime | None = None
    elsewhere: Mapping[QuotaKey, int] = {}
    """Of each that was wanted: the nanos that other gateways hold and have not spent."""
