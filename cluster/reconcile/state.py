"""The two things that the reconciler compares, and what it concludes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta

from cluster.booking.booking import Booking
from cluster.config import ModelConfig
from cluster.models.weights import CacheStatus
from cluster.runtime.status import DeviceStatus, EngineStatus


@dataclass(frozen=True)
class Load:
    """A replica as the gateway that holds it sees it."""

    generation: int
    running: int = 0
    """Slots in use."""
    tenants: frozenset[str] = frozenset()
    """Whose requests are running."""
    closed: bool = False
    """The gateway sends it nothing new."""
    booking: str | None = None
    """The booking that the gateway keeps it for."""
    idle_s: float = 0
    silent_s: float = 0
    """How long its running requests have all gone without a token."""


@dataclass(frozen=True)
class Desired:
    models: Mapping[str, ModelConfig]
    bookings: tuple[Booking, ...] = ()
    """The live ones."""
    loads: Mapping[str, Load] = field(default_factory=dict)
    """By replica."""
    waiting_s: Mapping[str, float] = field(default_factory=dict)
    """By model: how long its oldest spot request has waited for a slot."""
    drain_timeout: timedelta = timedelta(seconds=30)

    def load_of(self, engine: EngineStatus) -> Load | None:
        load = self.loads.get(engine.spec.id)
        return load if load and load.generation == engine.generation else None


@dataclass(frozen=True)
class Observed:
    devices: tuple[DeviceStatus, ...] = ()
    caches: Mapping[str, Mapping[str, CacheStatus]] = field(default_factory=dict)
    """By node, then by model."""

    @property
    def engines(self) -> list[EngineStatus]:
        return [engine for status in self.devices for engine in status.engines]

    def cached(self, node: str, model: ModelConfig) -> CacheStatus:
        status = self.caches.get(node, {}).get(model.name)
        return status if status and status.model == model else CacheStatus(model)


@dataclass(frozen=True)
class Problem:
    summary: str
    """Fit for tenants to read."""
    detail: str | None = None
    """For the operator: it may hold paths and an engine's output."""

    def __str__(self) -> str:
        return self.detail or self.summary


@dataclass(frozen=True)
class Outlook:
    models: Mapping[str, Problem] = field(default_factory=dict)
    """Why no engine will serve a model's spot requests."""
    bookings: Mapping[str, Problem] = field(default_factory=dict)
    """Why a booking cannot be served."""
    settled: bool = False
    """Every engine that is required has loaded, failed or does not fit."""
