"""Defines the state that the reconciler works toward, and the status that it reports of that work.

The ledger works out the `TargetState` from the configuration and the calendar. The driver collects the `ActualState`
from the runtime owners and model caches, and sends it to the ledger along with a `ReconcileStatus`.
"""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property

from cluster.config.models import ModelConfig
from cluster.protocol.actual_state import ActualState
from cluster.protocol.agenda import Agenda, BookingGroup, Place
from cluster.protocol.booking import Booking, DeviceSet, EngineSize
from cluster.protocol.engines import EngineStatus
from cluster.protocol.hosts import HostTerms
from cluster.protocol.verification import CheckResults, provider_device, provider_replica
from cluster.protocol.workspaces import WorkspaceSpec

AWAITED_FOR_S = 300
"""After a start, nodes and hosts have this long to join before their bookings move or fail."""


@dataclass(frozen=True)
class ReplicaLoad:
    """The load on a replica, as the gateway that schedules it reports it. A plan gets it through a `LoadFilter`."""

    generation: int
    """The report applies to this generation of the engine, and to no later one."""
    running: int = 0
    """The number of slots that are in use, but for those of batch work, which leaves at once for any reason."""
    closed: bool = False
    """The gateway sends the replica no new requests."""
    down: bool = False
    """The replica does not answer."""
    cleared_for: frozenset[str] = frozenset()
    """The gateway knows of these bookings, and nobody else's request is using their capacity."""
    gateway: str = ""
    idle_s: float = 0
    silent_s: float = 0
    """Requests have waited on the replica for this many seconds since its last token."""
    checks: CheckResults = field(default_factory=CheckResults)
    batch_running: int = 0


@dataclass(frozen=True)
class TargetState:
    """What should be running, and all else that the reconciler needs to know from the ledger."""

    models: Mapping[str, ModelConfig]
    bookings: tuple[Booking, ...] = ()
    """The bookings that have taken their devices. `bookings_at` has them in groups, and the earliest first."""
    upcoming: frozenset[tuple[str, str]] = frozenset()
    """Bookings will soon take their devices for these pairs of a model and a device."""
    sold: Mapping[tuple[str, DeviceSet], EngineSize] = field(default_factory=dict)
    """Maps a model and its devices to what the bookings there need of its engine, now or later."""
    blocked: frozenset[str] = frozenset()
    """Nothing may run on these devices: they are under maintenance, or drained and without an active booking."""
    drained: frozenset[str] = frozenset()
    """The devices that are being emptied until further notice, by the operator or to give their node back to Ray."""
    to_profile: Mapping[str, str] = field(default_factory=dict)
    """Maps a model to the type of device, or the untrusted host, on which a booking needs a profile."""
    starts_refusal: str | None = None
    """Says why no engine may start on demand now, or is None if engines may."""
    draining: bool = False
    autoscales: bool = False
    has_driver: bool = True
    """Without a driver no engine starts, and the last actual state grows stale."""
    loads: Mapping[str, ReplicaLoad] = field(default_factory=dict)
    """Maps each replica's id to its load."""
    waiting_s: Mapping[str, float] = field(default_factory=dict)
    """Maps each model to how long its oldest spot request has waited for a slot."""
    unloaded_at: Mapping[str, datetime] = field(default_factory=dict)
    """Maps a model to the time at which it was unloaded. Its engines from before then are to stop."""
    changed_at: Mapping[str, datetime] = field(default_factory=dict)
    """Maps a model to the time of the operator's last command about it."""
    faults: tuple[str, ...] = ()
    """Messages that say what is wrong with the ledger or with providers, for the operator to hear of."""
    fatal: str | None = None
    """Says why Slotbook must stop, if it must."""
    drain_timeout: timedelta = timedelta(seconds=30)
    now: datetime | None = None
    """The time by the ledger's clock."""
    sleep_memory: int | None = None
    """Sleeping engines may take this many bytes of each node's memory. With None they may take half."""
    counted_on: frozenset[tuple[str, str]] = frozenset()
    """Bookings were sold with only the time to wake the engines of these pairs of a model and a device."""
    workspaces: tuple[WorkspaceSpec, ...] = ()
    """These workspaces are to be started. Their owners stop them, by asking the ledger."""
    batch_backlog_s: Mapping[str, float] = field(default_factory=dict)
    """Maps each model that has batch work to how long some of that has waited for slots, without a break."""
    hosts: Mapping[str, HostTerms] = field(default_factory=dict)
    """Maps each node that is a host to its terms."""
    opted_in: frozenset[str] = frozenset()
    """These tenants have opted in to untrusted hosts."""
    opted_in_models: frozenset[str] = frozenset()
    """Some of those tenants may use these models. Untrusted hosts are told of no other."""
    opted_in_waiting_s: Mapping[str, float] = field(default_factory=dict)
    opted_in_backlog_s: Mapping[str, float] = field(default_factory=dict)
    """These two are like `waiting_s` and `batch_backlog_s`, but only of work that may go to untrusted hosts."""
    unoffered: frozenset[str] = frozenset()
    """Hosts' owners do not offer these devices now. They are blocked or drained too."""
    may_rent: bool = False
    rented: frozenset[str] = frozenset()
    """These hosts cost money for as long as they are kept."""

    def load_of(self, engine: EngineStatus) -> ReplicaLoad | None:
        """Returns the engine's load, unless the last report was of an earlier generation."""
        load = self.loads.get(engine.spec.id)
        return load if load and load.generation == engine.generation else None

    def most_batch_engines(self, model: ModelConfig) -> int:
        """Returns how many engines the model's batches may have now.

        They pass a `max_replicas` that is only the default. With an autoscaler, more than one would keep nodes rented.
        """
        if model.name not in self.batch_backlog_s:
            return 0
        if self.autoscales:
            return 1
        return model.max_replicas if "max_replicas" in model.model_fields_set else sys.maxsize

    def why_blocked(self, device_ids: Iterable[str]) -> list[str]:
        """Returns each reason for which any of the devices is blocked, in words that can follow "is"."""
        blocked = self.blocked.intersection(device_ids)
        own = blocked - self.unoffered
        causes = {"drained": own & self.drained, "under maintenance": own - self.drained, "not on offer": blocked - own}
        return [cause for cause, devices in causes.items() if devices]

    def why_unwanted(self, engine: EngineStatus, actual: ActualState) -> str | None:
        """Returns why the engine must stop whoever uses it, which is that its model or its device is taken away."""
        name, device_set = engine.spec.model.name, engine.spec.device_ids
        if name not in self.models:
            return "its model was removed"
        if name in self.unloaded_at and engine.created_at < self.unloaded_at[name]:
            return "its model was unloaded"
        if not actual.in_service.issuperset(device_set):
            return "its device is out of service"
        return None if self.blocked.isdisjoint(device_set) else f"its device is {self.why_blocked(device_set)[0]}"

    def provider_of(self, booking: Booking) -> str | None:
        """Returns the id of the replica that serves the booking, if it is a seat on a provider."""
        providers = self.models[booking.model].providers if booking.model in self.models else ()
        if not providers:
            return None
        numbers = (n for n, p in enumerate(providers) if p.exclusive and (provider_device(p),) == booking.devices)
        return next((provider_replica(booking.model, number) for number in numbers), None)

    def is_too_small(self, engine: EngineStatus) -> bool:
        """Says whether the engine must make way for a larger one before the bookings that are due on it can begin."""
        due = self.bookings_at.get(place := (engine.spec.model.name, engine.spec.device_ids))
        return due is not None and not due.has_its_engine and not engine.holds(self.sold.get(place))

    @cached_property
    def agenda(self) -> Agenda:
        return self.bookings if isinstance(self.bookings, Agenda) else Agenda(self.bookings)

    @cached_property
    def bookings_at(self) -> Mapping[Place, BookingGroup]:
        return self.agenda.by_place

    def failure_of(self, engine: EngineStatus) -> str | None:
        """Says why the engine is out of service, or returns None if it is not."""
        if (load := self.load_of(engine)) and load.checks.rejected and load.checks.model_check:
            return (
                f"Engine {engine.spec.id} keeps failing its model check. {load.checks.detail} It is loaded afresh "
                "each minute, and a changed local file then counts as new weights unless sha256 pins it. If its "
                "answers changed for a good reason, run "
                f"`slotbook model reset {engine.spec.model.name}`."
            )
        return engine.failure if engine.state == "failed" else None


@dataclass(frozen=True)
class ServingProblem:
    """Says why a model or a booking cannot be served, in one form for tenants and one for the operator."""

    summary: str
    """The form that tenants may read."""
    detail: str | None = None
    """The form that only the operator may read, since it can hold paths and an engine's output."""

    def __str__(self) -> str:
        return self.detail or self.summary


@dataclass(frozen=True)
class ReconcileStatus:
    """What the reconciler has concluded that it cannot do, for the ledger to act on and to show."""

    models: Mapping[str, ServingProblem] = field(default_factory=dict)
    """Says, for each model that no engine will serve spot requests for, why not."""
    bookings: Mapping[tuple[str, DeviceSet], ServingProblem] = field(default_factory=dict)
    """Says, for a booking's id and its devices, why it cannot be served there."""
    settled: bool = False
    """Every engine that is required has loaded, has failed or does not fit."""
    lacking: Mapping[str, float] = field(default_factory=dict)
    """Maps each model that wants one more spot engine and finds no capacity to how long its requests waited."""
    on_untrusted_hosts: frozenset[str] = frozenset()
    """Despite their problems, these models can be served for tenants that have opted in."""
    enough_on_untrusted_hosts: frozenset[str] = frozenset()
    """These models run there, and want no more engines there than there is capacity for."""
