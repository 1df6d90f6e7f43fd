"""These views show the operator each model, its replicas, and why it lacks any."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, Field

from cluster.config.models import ModelConfig, Task
from cluster.control.devices import DeviceViews, EngineView, ReplicaView
from cluster.devices.placement_map import device_groups
from cluster.protocol.actual_state import ActualState
from cluster.protocol.engine_choice import devices_needed, is_cpu_embedder
from cluster.protocol.engines import EngineStatus, LoraState
from cluster.protocol.models import FetchProgress
from cluster.protocol.reconcile import ReconcileStatus, TargetState
from cluster.protocol.snapshot import Replica

ModelState = Literal["ready", "loading", "sleeping", "unloaded", "unavailable"]
_BEST_FIRST: tuple[LoraState, ...] = ("ready", "loading", "needs_restart", "failed")


class ProviderView(ReplicaView):
    url: str
    fault: str | None


class AdapterView(BaseModel):
    name: str
    source: str
    tenants: list[str] | None = Field(description="Only these may use it. With null, all may")
    state: LoraState | Literal["unloaded"] = Field(description="Its best state on any of the model's engines")
    digest: str | None = Field(description="The hash of its files, once an engine has loaded them")
    problem: str | None


class ModelView(BaseModel):
    name: str
    aliases: list[str]
    fallbacks: list[str]
    task: Task
    source: str | None
    revision: str | None
    context: int | None = Field(description="It is null where Slotbook can only assume it")
    prices: dict[str, str | None]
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
    adapters: list[AdapterView]


class ModelDetail(ModelView):
    settings: dict[str, Any] = Field(description="The keys that the file or a command has given it")


@dataclass(frozen=True)
class ModelViews(DeviceViews):
    status: ReconcileStatus
    provider_faults: Mapping[str, str]

    def model(self, model: ModelConfig) -> ModelView:
        engines = [
            self.engine(e) for e in (*self.actual.engines, *self.actual.asleep) if e.spec.model.name == model.name
        ]
        route = self.routes[model.name]
        providers = [self._provider(replica) for replica in route.replicas if replica.is_provider]
        caches = [self.actual.cached(node, model) for node in self.actual.caches]
        metadata, fetching = self.actual.metadata(model), any(cached.fetching for cached in caches)
        errors = (self.actual.cached(node, model).error for node in sorted(self.actual.nodes))
        is_on_hosts = any(self.actual.cached(host, model).inspected for host in self.actual.offers)
        problem = self.status.models.get(model.name) or (None if is_on_hosts else next(filter(None, errors), None))
        states = {engine.state for engine in engines}

        state: ModelState = "unloaded"
        if "ready" in states or any(provider.fault is None for provider in providers):
            state = "ready"
        elif states & {"loading", "restarting"} or fetching:
            state = "loading"
        elif problem or not model.runs_engines:
            state = "unavailable"
        elif "sleeping" in states:
            state = "sleeping"
        return ModelView(
            **model.model_dump(
                include={"name", "aliases", "fallbacks", "task", "source", "min_replicas", "max_replicas"}
            ),
            revision=metadata.revision if metadata else None,
            context=None if route.is_context_assumed else route.context,
            prices=model.prices_of().listed,
            state=state,
            problem=str(problem) if problem else None,
            waiting_for=model_waiting_for(model, self.target, self.actual, self.status),
            fetched=any(cached.fetched for cached in caches),
            fetched_on=sorted(node for node, cached in self.actual.cached_by_node(model).items() if cached.fetched),
            fetching=fetching,
            progress=next(filter(None, (cached.progress for cached in caches)), None),
            engines=engines,
            providers=providers,
            adapters=[self._adapter(model, key, lora.name) for key, lora in model.loras.items()],
        )

    def _adapter(self, model: ModelConfig, key: str, name: str) -> AdapterView:
        loras = [engine.loras[key] for engine in (*self.actual.engines, *self.actual.asleep) if key in engine.loras]
        states = {lora.state for lora in loras}
        waiting = f"The adapter {name} needs a new engine, which starts once no request or booking uses the old one."
        problems = [lora.error for lora in loras] + [waiting] * ("needs_restart" in states)
        return AdapterView(
            **model.adapters[name].model_dump(include={"source", "tenants"}),
            name=name,
            state=next((state for state in _BEST_FIRST if state in states), "unloaded"),
            digest=next((lora.digest for lora in loras if lora.digest), None),
            problem=next(filter(None, problems), None),
        )

    def _provider(self, replica: Replica) -> ProviderView:
        shown = self.replica(replica, self.target.loads.get(replica.id))
        return ProviderView(**shown, url=replica.url, fault=self.provider_faults.get(replica.id))


def model_waiting_for(
    model: ModelConfig, target: TargetState, actual: ActualState, status: ReconcileStatus
) -> str | None:
    """Tells the operator why a model lacks its `min_replicas`, or a replica that is wanted on demand.

    It returns None if the model lacks nothing.
    """
    engines = [engine for engine in actual.engines if engine.spec.model.name == model.name]
    kept = {device for booking in target.bookings if not booking.seat for device in booking.devices}
    shared = [e for e in engines if is_cpu_embedder(model, e.spec.devices[0]) or kept.isdisjoint(e.spec.device_ids)]
    ready = sum(engine.state == "ready" and not target.failure_of(engine) for engine in shared)
    if not model.runs_engines:
        return None
    if ready < model.min_replicas:
        lack = f"It has {ready} of its {model.min_replicas} min_replicas."
    elif not ready and model.name in target.waiting_s:
        lack = "Requests are waiting for it to load."
    elif not ready and model.name in target.to_profile:
        lack = "A booking needs its speed to be measured."
    else:
        return None
    return f"{lack} {_why_no_replica(model, shared, target, actual, status)}"


def _why_no_replica(
    model: ModelConfig,
    engines: Sequence[EngineStatus],
    target: TargetState,
    actual: ActualState,
    status: ReconcileStatus,
) -> str:
    if coming := [engine.spec.id for engine in engines if engine.state in ("loading", "restarting")]:
        return f"Loading {', '.join(coming)}."
    if failed := [engine.spec.id for engine in engines if target.failure_of(engine)]:
        return f"Failed, and to be tried again: {', '.join(failed)}."
    caches = actual.cached_by_node(model)
    if fetching := [node for node, cached in caches.items() if cached.fetching]:
        return f"Its files are being fetched to {', '.join(fetching)}."
    if failed := [node for node, cached in caches.items() if cached.error]:
        return f"Its files could not be prepared on {', '.join(failed)}."
    devices, needed = actual.devices_for(model, in_service=True), devices_needed(model)
    if not device_groups(devices, needed):
        return " ".join(["No device that can run it is in service.", *sorted(set(actual.refusals(model).values()))[:1]])
    own = {device for engine in engines if not engine.leaving for device in engine.spec.device_ids}
    booked = {device for booking in target.bookings for device in booking.devices}
    booked &= {device.id for device in devices if not is_cpu_embedder(model, device)}
    taken = own | booked | target.blocked
    free = [device for device in devices if device.id not in taken]
    if not device_groups(free, needed):
        causes = ["booked"] * bool(booked) + target.why_blocked(device.id for device in devices)
        return f"Every device for it is {' or '.join(causes + ['running it already'] * bool(own))}."
    if target.starts_refusal and not model.min_replicas:
        return target.starts_refusal
    if model.name in status.models:
        return "No free device has room for it."
    free_ids = {device.id for device in free}
    if others := sorted({e.spec.model.name for e in actual.engines if free_ids.intersection(e.spec.device_ids)}):
        return f"It is waiting for room on a device, beside or in place of {', '.join(others)}."
    return "Its engine is about to start."
