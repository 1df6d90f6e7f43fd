"""The two things that the reconciler compares, and what it concludes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from datetime import datetime, timedelta
from functools import cached_property

from cluster.config.schema import ModelConfig
from cluster.protocol.booking import Booking, DeviceSet
from cluster.protocol.devices import Device
from cluster.protocol.engine_choice import devices_for
from cluster.protocol.engines import DeviceStatus, EngineStatus
from cluster.protocol.facts import ModelMetadata
from cluster.protocol.verification import CheckResults, provider_device, provider_replica
from cluster.protocol.weights import CacheStatus, cache_key

SILENT_FOR_S = 30
"""An owner that restarts is back well within this."""


@dataclass(frozen=True)
class ReplicaLoad:
    """A replica as the gateway that holds it sees it."""

    generation: int
    running: int = 0
    """Slots in use."""
    closed: bool = False
    """The gateway sends it nothing new."""
    down: bool = False
    """It does not answer."""
    kept_for: frozenset[str] = frozenset()
    """The bookings that the gateway knows of, and whose room nobody else is using."""
    gateway: str = ""
    idle_s: float = 0
    silent_s: float = 0
    """How long requests have waited on it since its last token."""
    checks: CheckResults = field(default_factory=CheckResults)


@dataclass(frozen=True)
class TargetState:
    models: Mapping[str, ModelConfig]
    bookings: tuple[Booking, ...] = ()
    """Those that have taken their devices, earliest first."""
    upcoming: frozenset[tuple[str, str]] = frozenset()
    """The models and devices of bookings that will soon."""
    blocked: frozenset[str] = frozenset()
    """Devices on which nothing may run: those under maintenance, and drained ones without an active booking."""
    drained: frozenset[str] = frozenset()
    """Devices that are being emptied until further notice, by the operator or to give their node back to Ray."""
    to_profile: Mapping[str, str] = field(default_factory=dict)
    """By model: the type of device on which someone has asked for a booking that needs a profile."""
    starts_refusal: str | None = None
    """Why no engine may start on demand now."""
    draining: bool = False
    autoscales: bool = False
    has_driver: bool = True
    """Without one no engine starts, and what was last observed grows stale."""
    loads: Mapping[str, ReplicaLoad] = field(default_factory=dict)
    """By replica."""
    waiting_s: Mapping[str, float] = field(default_factory=dict)
    """By model: how long its oldest spot request has waited for a slot."""
    unloaded_at: Mapping[str, datetime] = field(default_factory=dict)
    """By model: its engines from before then are to stop."""
    changed_at: Mapping[str, datetime] = field(default_factory=dict)
    """By model: the operator's last command."""
    faults: tuple[str, ...] = ()
    """Of the ledger and of providers, for the operator to hear of."""
    fatal: str | None = None
    """Why Slotbook must stop."""
    drain_timeout: timedelta = timedelta(seconds=30)
    now: datetime | None = None
    """By the ledger's clock."""

    def load_of(self, engine: EngineStatus) -> ReplicaLoad | None:
        load = self.loads.get(engine.spec.id)
        return load if load and load.generation == engine.generation else None

    def why_blocked(self, device_ids: Iterable[str]) -> list[str]:
        """Each reason for which any of them is blocked, in words that can follow "is"."""
        blocked = self.blocked.intersection(device_ids)
        return ["drained"] * bool(blocked & self.drained) + ["under maintenance"] * bool(blocked - self.drained)

    def provider_of(self, booking: Booking) -> str | None:
        """The replica's id, for a seat on a provider."""
        providers = self.models[booking.model].providers if booking.model in self.models else ()
        if not providers:
            return None
        numbers = (n for n, p in enumerate(providers) if p.exclusive and (provider_device(p),) == booking.devices)
        return next((provider_replica(booking.model, number) for number in numbers), None)

    def failure_of(self, engine: EngineStatus) -> str | None:
        """Why it is out of service, if it is."""
        if (load := self.load_of(engine)) and load.checks.rejected and load.checks.model_check:
            return (
                f"Engine {engine.spec.id} keeps failing its model check. {load.checks.detail} It is loaded afresh "
                "each minute, and a changed local file then counts as new weights unless sha256 pins it. If its "
                "answers changed for a good reason, run "
                f"`slotbook model reset {engine.spec.model.name}`."
            )
        return engine.failure if engine.state == "failed" else None


@dataclass(frozen=True)
class ActualState:
    devices: tuple[DeviceStatus, ...] = ()
    caches: Mapping[str, Mapping[str, CacheStatus]] = field(default_factory=dict)
    """By node, then by cache key."""
    silent_s: Mapping[str, float] = field(default_factory=dict)
    """By device that is `unreachable`: for how long its owner has not answered."""

    def __getstate__(self) -> dict[str, object]:
        """What is worked out from it need not travel with it."""
        return {part.name: getattr(self, part.name) for part in fields(self)}

    @cached_property
    def engines(self) -> list[EngineStatus]:
        return [engine for status in self.devices for engine in status.engines]

    def out_of_service(self, device_ids: Iterable[str]) -> frozenset[str]:
        """Those of them that are gone or quarantined. One whose owner is merely silent may well be serving."""
        return frozenset(device_ids) - self._not_lost

    def is_given_up(self, device_id: str) -> bool:
        """Its owner has been silent for so long that the other devices wait for it no more."""
        return self.silent_s.get(device_id, 0) >= SILENT_FOR_S

    @cached_property
    def _not_lost(self) -> set[str]:
        return {status.device.id for status in self.devices if status.state in ("ready", "unreachable")}

    def cached(self, node: str, model: ModelConfig) -> CacheStatus:
        return self.caches.get(node, {}).get(cache_key(model)) or CacheStatus(model)

    def cached_by_node(self, model: ModelConfig) -> dict[str, CacheStatus]:
        key = cache_key(model)
        return {node: cache[key] for node, cache in self.caches.items() if key in cache}

    def facts(self, model: ModelConfig) -> ModelMetadata | None:
        return next(filter(None, (cached.facts for cached in self.cached_by_node(model).values())), None)

    def devices_for(self, model: ModelConfig, *, in_service: bool) -> list[Device]:
        devices = (status.device for status in self.devices if status.state == "ready" or not in_service)
        return devices_for(model, devices, self.facts(model))


@dataclass(frozen=True)
class ServingProblem:
    summary: str
    """Fit for tenants to read."""
    detail: str | None = None
    """For the operator: it may hold paths and an engine's output."""

    def __str__(self) -> str:
        return self.detail or self.summary


@dataclass(frozen=True)
class ReconcileStatus:
    models: Mapping[str, ServingProblem] = field(default_factory=dict)
    """Why no engine will serve a model's spot requests."""
    bookings: Mapping[tuple[str, DeviceSet], ServingProblem] = field(default_factory=dict)
    """Why a booking cannot be served on a site."""
    settled: bool = False
    """Every engine that is required has loaded, failed or does not fit."""
    lacking: Mapping[str, float] = field(default_factory=dict)
    """The models that want one more spot engine and find no room: how long their requests have waited, if any do."""
