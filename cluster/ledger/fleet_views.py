"""Devices and models as the API shows them to the operator."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from cluster.config import EngineName, ModelConfig
from cluster.devices.device import DeviceKind
from cluster.ledger.routes import providers_of
from cluster.models.progress import Progress
from cluster.reconcile.state import Desired, Observed, Outlook
from cluster.runtime.status import DeviceState, DeviceStatus, EngineState, EngineStatus

_ABSENT_IF_UNKNOWN = Field(exclude_if=lambda value: value is None)


class EngineView(BaseModel):
    id: str
    model: str
    engine: EngineName
    build: str | None
    state: EngineState
    generation: int
    pid: int | None
    devices: list[str]
    context: int
    slots: int
    slots_in_use: int
    kv_tokens: int
    memory_bytes: int = Field(description="On each device: estimated while it loads, then measured")
    error: str | None
    last_lines: list[str]


class DeviceView(BaseModel):
    id: str
    node: str
    kind: DeviceKind
    type: str
    simulated: bool
    bookable: bool
    state: DeviceState
    cause: str | None
    booking: str | None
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
    fault: str | None


class ModelView(BaseModel):
    name: str
    source: str | None
    revision: str | None
    state: Literal["ready", "loading", "unloaded", "unavailable"]
    problem: str | None
    progress: Progress | None
    engines: list[EngineView]
    providers: list[ProviderView]


def device_view(status: DeviceStatus, desired: Desired, observed: Observed) -> DeviceView:
    device, reading = status.device, status.reading
    return DeviceView(
        id=device.id,
        node=device.node,
        kind=device.kind,
        type=device.type,
        simulated=device.kind == "simulated",
        bookable=device.bookable,
        state=status.state,
        cause=status.cause,
        booking=next((booking.id for booking in desired.bookings if device.id in booking.devices), None),
        memory_bytes=device.memory_bytes,
        memory_used_bytes=reading.used_bytes,
        utilization_percent=reading.utilization_percent,
        temperature_c=reading.temperature_c,
        power_w=reading.power_w,
        warnings=list(status.warnings),
        engines=[_engine_view(engine, desired) for engine in observed.engines if device.id in engine.spec.device_ids],
    )


def model_view(
    model: ModelConfig, desired: Desired, observed: Observed, outlook: Outlook, faults: Mapping[str, str]
) -> ModelView:
    engines = [engine for engine in observed.engines if engine.spec.model.name == model.name]
    providers = [ProviderView(id=p.id, url=p.url, slots=p.slots, fault=faults.get(p.id)) for p in providers_of(model)]
    caches = [observed.cached(node, model) for node in observed.caches]
    progress = next((cached.progress for cached in caches if cached.progress), None)
    problem = outlook.models.get(model.name) or next((cached.error for cached in caches if cached.error), None)
    states = {engine.state for engine in engines}

    state: Literal["ready", "loading", "unloaded", "unavailable"] = "unloaded"
    if "ready" in states or any(provider.fault is None for provider in providers):
        state = "ready"
    elif states & {"loading", "restarting"} or progress:
        state = "loading"
    elif problem or not model.runs_engines:
        state = "unavailable"
    return ModelView(
        name=model.name,
        source=model.source,
        revision=next((cached.facts.revision for cached in caches if cached.facts), None),
        state=state,
        problem=str(problem) if problem else None,
        progress=progress,
        engines=[_engine_view(engine, desired) for engine in engines],
        providers=providers,
    )


def _engine_view(engine: EngineStatus, desired: Desired) -> EngineView:
    spec, load = engine.spec, desired.load_of(engine)
    return EngineView(
        id=spec.id,
        model=spec.model.name,
        engine=spec.engine,
        build=engine.build,
        state=engine.state,
        generation=engine.generation,
        pid=engine.pid,
        devices=list(spec.device_ids),
        context=spec.context,
        slots=spec.model.slots,
        slots_in_use=load.running if load else 0,
        kv_tokens=spec.footprint.kv_tokens,
        memory_bytes=engine.memory_bytes,
        error=engine.error,
        last_lines=list(engine.last_lines),
    )
