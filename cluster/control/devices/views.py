"""These views, and the service that returns them, show the operator each device and the engines on it."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

from pydantic import BaseModel, Field

from cluster.common.errors import Unavailable
from cluster.config.engines import EngineName
from cluster.control.common.service import Service
from cluster.control.devices.records import QuarantineCleared
from cluster.protocol.booking import Booking
from cluster.protocol.callers import Caller
from cluster.protocol.devices import DeviceKind
from cluster.protocol.engines import DeviceState, DeviceStatus, EngineState, EngineStatus
from cluster.protocol.reconcile import ActualState, TargetState
from cluster.protocol.snapshot import Replica, Route
from cluster.protocol.verification import CheckResults, Profile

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


@dataclass(frozen=True)
class DeviceViews:
    """This class shows devices and engines as of one moment. It builds its indexes when they are first needed."""

    target: TargetState
    actual: ActualState
    routes: Mapping[str, Route]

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
            maintenance=device.id in self.target.blocked,
            drained=device.id in self.target.drained,
            memory_used_bytes=reading.used_bytes,
            utilization_percent=reading.utilization_percent,
            temperature_c=reading.temperature_c,
            power_w=reading.power_w,
            warnings=list(status.warnings),
            engines=list(map(self.engine, self._engines_on.get(device.id, ()))),
        )

    def engine(self, engine: EngineStatus) -> EngineView:
        spec, load = engine.spec, self.target.load_of(engine)
        replica = self._replicas[spec.id]
        rejection = self.target.failure_of(engine) if engine.state == "ready" else None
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
            profile=replica.profile if replica.verification else None,
        )

    @cached_property
    def _bookings_on(self) -> Mapping[str, list[Booking]]:
        found = defaultdict(list)
        for booking in self.target.bookings:
            for device in booking.devices:
                found[device].append(booking)
        return found

    @cached_property
    def _engines_on(self) -> Mapping[str, list[EngineStatus]]:
        found = defaultdict(list)
        for engine in self.actual.engines:
            for device in engine.spec.device_ids:
                found[device].append(engine)
        return found

    @cached_property
    def _replicas(self) -> Mapping[str, Replica]:
        return {replica.id: replica for route in self.routes.values() for replica in route.replicas}


class DeviceService(Service):
    async def all(self) -> list[DeviceView]:
        views = DeviceViews(self.context.target_state(), await self.actual_state(), self.context.snapshot.routes)
        return list(map(views.device, views.actual.devices))

    async def actual_state(self) -> ActualState:
        return self.context.cluster.require_actual()

    async def until_observed(self) -> None:
        await self.context.until_observed()

    async def faults(self) -> list[str]:
        """Returns what is wrong that belongs to no device or engine."""
        return list(self.context.target_state().faults)

    async def ray_dashboard(self) -> str | None:
        return self.context.boot.dashboard

    async def record_cleared_quarantine(self, caller: Caller, device: str) -> None:
        """Records who cleared a quarantine.

        The device is back in service already, so a ledger that cannot be written is no reason to report a failure.
        """
        with suppress(Unavailable):
            await self.context.commit(caller.key, lambda state, now: [QuarantineCleared(device=device)])
