"""A service is the part of a feature that can wait. It reaches the rest of the ledger only through a `ServiceContext`.

The context is a protocol, which `ControlPlane` implements. So a feature imports no event loop, clock or writer, and its
decisions stay pure even when they share a module with its service.
"""

import sqlite3
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from datetime import datetime
from typing import Generic, Protocol, TypeVar

from cluster.booking.offers import OfferCatalog
from cluster.common.errors import Refusal, Unavailable
from cluster.common.sealing import Sealer
from cluster.config.models import ModelConfig
from cluster.config.schema import Config
from cluster.control.common.confirmations import Plan, Shown, rehearse
from cluster.control.common.gateways import GatewayRegistry
from cluster.ledger.state import Decide, LedgerState
from cluster.protocol.actual_state import ActualState
from cluster.protocol.callers import BootInfo, Caller, ChangeContext
from cluster.protocol.reconcile import ReconcileStatus, TargetState
from cluster.protocol.snapshot import Snapshot

T = TypeVar("T")

LEDGER = "ledger"
"""A change that nobody asked for is recorded under this author."""


@dataclass(frozen=True)
class RentStatus:
    """What the renter has to tell the operator."""

    faults: tuple[str, ...] = ()
    unmet: Mapping[str, str] = field(default_factory=dict)
    """Maps each need for which nothing is rented to the reason."""
    adrift: frozenset[str] = frozenset()
    """No launcher is configured that could stop these machines."""


@dataclass
class ClusterState:
    """The ledger keeps what it knows of the running cluster in memory only, and none of it is in the log."""

    actual: ActualState | None = None
    """The reconciler last saw this state. It is None before the first observation."""
    status: ReconcileStatus = field(default_factory=ReconcileStatus)
    draining: bool = False
    """Slotbook is stopping, so it admits and sells nothing new."""
    withheld: frozenset[str] = frozenset()
    """These devices are being given back to Ray, and are off sale."""
    to_profile: dict[str, tuple[str, datetime]] = field(default_factory=dict)
    """Each model that needs a profile to sell a seat has the type of device, and the time at which to give up."""
    rent: RentStatus = field(default_factory=RentStatus)

    def require_actual(self) -> ActualState:
        if self.actual is None:
            raise Unavailable("starting", "Slotbook is starting. Try again shortly.")
        return self.actual


class LeaseControl(Protocol):
    """Gateways hold leases on tenants' money, which a service must allow for before it spends or limits that money."""

    async def until_known(self) -> bool:
        """Waits until the ledger has heard what every gateway holds, and returns False if that takes too long."""

    def recalled(self, *tenants: str) -> AbstractAsyncContextManager[None]:
        """Has the gateways give back their idle leases of these tenants' money, for the length of the block."""


class WaitlistControl(Protocol):
    """Room that appears is the waitlist's first, which a service must allow for before it sells any."""

    def require_tried(self, now: datetime) -> None:
        """Refuses a sale while some entry has yet to be tried on the present calendar."""

    async def after_entries(self, sell: Callable[[], Awaitable[T]]) -> T:
        """Calls `sell`, and whenever `require_tried` refuses that, tries some entries and calls it again."""

    def hindrance(self, entry_id: str) -> Refusal | None:
        """Returns why a waiting entry was last refused, unless that was for a lack of room."""


class CertificateSource(Protocol):
    async def sha256(self) -> str:
        """Returns the hash of the certificate by which hosts know Slotbook."""


class ServiceContext(Protocol):
    """The context lists everything that a service may use."""

    state: LedgerState
    config: Config
    boot: BootInfo
    clock: Callable[[], datetime]
    cluster: ClusterState
    gateways: GatewayRegistry
    sealer: Sealer

    @property
    def certificates(self) -> CertificateSource: ...

    @property
    def leases(self) -> LeaseControl: ...

    @property
    def waitlist(self) -> WaitlistControl: ...

    @property
    def db(self) -> sqlite3.Connection:
        """Returns the projection's database. Do not keep it, since it is replaced if its disk fails."""

    @property
    def snapshot(self) -> Snapshot:
        """Returns the snapshot that was last published to the gateways."""

    @property
    def models(self) -> Mapping[str, ModelConfig]:
        """Returns the models on offer, by name."""

    @property
    def model_names(self) -> Mapping[str, str]:
        """Maps every name that clients may send to its model's own name."""

    @property
    def provider_keys(self) -> Mapping[str, str]:
        """Returns the stored keys of providers that could be opened, by name."""

    def callers(self) -> Mapping[str, Caller]:
        """Returns the keys that work, by the SHA-256 of their secrets."""

    def offers(self) -> OfferCatalog:
        """Returns what can be booked now, and at what price."""

    def target_state(self) -> TargetState:
        """Returns the target state, as the reconciler is told it."""

    def gateways_serve(self, booking_id: str) -> bool:
        """Says whether every live gateway knows that this booking is active."""

    async def commit(self, author: str, decide: Decide) -> None:
        """Runs a decision, and returns once its events are durable."""

    async def change(self, origin: ChangeContext, subject: str, decide: Decide) -> str:
        """Commits a caller's decision, and returns once the gateways know of it.

        `subject` is the id of what the decision makes or changes, and is returned. A request that repeats an
        `Idempotency-Key` decides nothing, and gets the subject of the first request instead.
        """

    async def until_observed(self) -> None:
        """Waits until the reconciler has looked at the cluster again, so that the views show a change's effect."""


class Service:
    """Every feature's service derives from this class. Routes may call any of its public async methods."""

    def __init__(self, context: ServiceContext) -> None:
        self.context = context
        self.state = context.state

    def _preview(self, caller: Caller, plan: Plan[Shown]) -> Shown:
        """Returns what a plan would do, and records nothing."""
        return rehearse(plan, self.state, self.context.clock(), caller.key)


class Cached(Generic[T]):
    """A cached value is computed again only when its basis changes."""

    _basis: object = None

    def get(self, basis: tuple[object, ...], compute: Callable[[], T]) -> T:
        """Returns the value. The basis must hold all that the value depends on, such as the versions of tables."""
        if basis != self._basis:
            self._value = compute()
        self._basis = basis
        return self._value
