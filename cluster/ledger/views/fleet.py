"""Devices and models as the API shows them to the operator."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from cluster.config.engines import EngineName
from cluster.config.models import ModelConfig, Task
from cluster.ledger.state import LedgerState
from cluster.ledger.views import delays
from cluster.protocol.booking import Booking
from cluster.protocol.devices import DeviceKind
from cluster.protocol.engines import DeviceState, DeviceStatus, EngineState, EngineStatus
from cluster.protocol.models import FetchProgress
from cluster.protocol.reconcile import ActualState, ReconcileStatus, TargetState
from cluster.protocol.snapshot import Replica, Route
from cluster.protocol.verification import CheckResults, Profile

ModelState = Literal["ready", "loading", "unloaded", "unavailable"]

_ABSENT_IF_UNKNOWN = Field(exclude_if=lambda value: value is None)


class EngineView(BaseModel):
    id: str
    model: str
    engine: EngineName
    build: str | None
    state: EngineState
    generation: int
    pid: int | None
    start_s: float | None
    devices: list[str]
    context: int
    slots: int
    slots_in_use: int
    kv_tokens: int
    estimated_bytes: int
    memory_bytes: int = Field(description="On each device: estimated while it loads, then measured")
    error: str | None
    last_lines: list[str]
    checks: CheckResults
    profile: Profile | None


class DeviceView(BaseModel):
    id: str
    node: str
    kind: DeviceKind
    type: str
    simulated: bool
    bookable: bool
    state: DeviceState
    cause: str | None
    booking: str | None = Field(description="The first of `bookings`")
    bookings: list[str] = Field(description="Those that are active on it, or for which it is being made ready")
    changeover: bool = Field(description="It is being made ready for `bookings`, none of which is active yet")
    maintenance: bool = Field(description="Nothing may run on it, for maintenance or because it is `drained`")
    drained: bool = Field(description="It is off sale until further notice")
    memory_bytes: int
    memory_used_bytes: Annotated[int | None, _ABSENT_IF_UNKNOWN] = None
    utilization_percent: Annotated[int | None, _ABSENT_IF_UNKNOWN] = None
    temperature_c: Annotated[int | None, _ABSENT_IF_UNKNOWN] = None
    power_w: Annotated[float | None, _ABSENT_IF_UNKNOWN] = None
    warnings: list[str]
    engines: list[EngineView]


class ProviderView(BaseModel):
    id: str
    url: str
    slots: int
    slots_in_use: int
    fault: str | None
    checks: CheckResults
    profile: Profile | None


class ModelView(BaseModel):
    name: str
    task: Task
    source: str | None
    revision: str | None
    min_replicas: int
    max_replicas: int
    state: ModelState
    problem: str | None
    waiting_for: str | None = Field(description="Why it lacks its min_replicas, or a replica that is wanted on demand")
    fetched: bool
    fetched_on: list[str] = Field(description="The nodes whose cache has its files")
    fetching: bool
    progress: FetchProgress | None
    engines: list[EngineView]
    providers: list[ProviderView]


@dataclass(frozen=True)
class Fleet:
    desired: TargetState
    observed: ActualState
    outlook: ReconcileStatus
    routes: Mapping[str, Route]
    provider_faults: Mapping[str, str]
    books: LedgerState

    def device(self, status: DeviceStatus) -> DeviceView:
        device, reading = status.device, status.reading
        bookings = self._bookings_on.get(device.id, [])
        return DeviceView(
            **vars(device),
            simulated=device.kind == "simulated",
            state=status.state,
            cause=status.cause,
            booking=bookings[0].id if bookings else None,
            bookings=[booking.id for booking in bookings],
            changeover=bool(bookings) and not any(booking.is_active for booking in bookings),
            maintenance=device.id in self.desired.blocked,
            drained=device.id in self.desired.drained,
            memory_used_bytes=reading.used_bytes,
            utilization_percent=reading.utilization_percent,
            temperature_c=reading.temperature_c,
            power_w=reading.power_w,
            warnings=list(status.warnings),
            engines=list(map(self._engine, self._engines_on.get(device.id, ()))),
        )

    def model(self, model: ModelConfig) -> ModelView:
        engines = [self._engine(engine) for engine in self.observed.engines if engine.spec.model.name == model.name]
        providers = [self._provider(replica) for replica in self.routes[model.name].replicas if replica.is_provider]
        caches = [self.observed.cached(node, model) for node in self.observed.caches]
        metadata, fetching = self.observed.metadata(model), any(cached.fetching for cached in caches)
        problem = self.outlook.models.get(model.name) or next(filter(None, (cached.error for cached in caches)), None)
        states = {engine.state for engine in engines}

        state: ModelState = "unloaded"
        if "ready" in states or any(provider.fault is None for provider in providers):
            state = "ready"
        elif states & {"loading", "restarting"} or fetching:
            state = "loading"
        elif problem or not model.runs_engines:
            state = "unavailable"
        return ModelView(
            name=model.name,
            task=model.task,
            source=model.source,
            revision=metadata.revision if metadata else None,
            min_replicas=model.min_replicas,
            max_replicas=model.max_replicas,
            state=state,
            problem=str(problem) if problem else None,
            waiting_for=delays.of_model(model, self.desired, self.observed, self.outlook),
            fetched=any(cached.fetched for cached in caches),
            fetched_on=sorted(node for node, cached in self.observed.cached_by_node(model).items() if cached.fetched),
            fetching=fetching,
            progress=next(filter(None, (cached.progress for cached in caches)), None),
            engines=engines,
            providers=providers,
        )

    @cached_property
    def _bookings_on(self) -> Mapping[str, list[Booking]]:
        found = defaultdict(list)
        for booking in self.desired.bookings:
            for device in booking.devices:
                found[device].append(booking)
        return found

    @cached_property
    def _engines_on(self) -> Mapping[str, list[EngineStatus]]:
        found = defaultdict(list)
        for engine in self.observed.engines:
            for device in engine.spec.device_ids:
                found[device].append(engine)
        return found

    @cached_property
    def _replicas(self) -> Mapping[str, Replica]:
        return {replica.id: replica for route in self.routes.values() for replica in route.replicas}

    def _engine(self, engine: EngineStatus) -> EngineView:
        spec, load = engine.spec, self.desired.load_of(engine)
        replica = self._replicas[spec.id]
        rejection = self.desired.failure_of(engine) if engine.state == "ready" else None
        return EngineView(
            id=spec.id,
            model=spec.model.name,
            engine=spec.engine,
            build=engine.build,
            state="failed" if rejection else engine.state,
            generation=engine.generation,
            pid=engine.pid,
            start_s=engine.start_s,
            devices=list(spec.device_ids),
            context=spec.context,
            slots=spec.model.slots,
            slots_in_use=load.running if load else 0,
            kv_tokens=spec.footprint.kv_tokens,
            estimated_bytes=spec.footprint.total_bytes,
            memory_bytes=engine.memory_bytes,
            error=rejection or engine.error,
            last_lines=list(engine.last_lines),
            checks=load.checks if load else CheckResults(),
            profile=self._profile(replica),
        )

    def _provider(self, replica: Replica) -> ProviderView:
        load = self.desired.loads.get(replica.id)
        return ProviderView(
            id=replica.id,
            url=replica.url,
            slots=replica.slots,
            slots_in_use=load.running if load else 0,
            fault=self.provider_faults.get(replica.id),
            checks=load.checks if load else CheckResults(),
            profile=self._profile(replica),
        )

    def _profile(self, replica: Replica) -> Profile | None:
        measured = self.books.profiles.get(replica.verification.profile_key) if replica.verification else None
        return measured.profile if measured else None
