"""Why a booking or a model's replica is not running yet."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property

from cluster.common.units import format_time
from cluster.config.models import ModelConfig
from cluster.devices.placement_map import device_groups
from cluster.ledger.state import LedgerState
from cluster.protocol.booking import Booking, DeviceBlock
from cluster.protocol.engine_choice import devices_needed, is_cpu_embedder
from cluster.protocol.engines import EngineStatus
from cluster.protocol.reconcile import ActualState, ReconcileStatus, TargetState

_NOTHING = ActualState()


class Scene:
    """What the reconciler last saw and concluded, indexed when first needed so that many bookings cost little."""

    def __init__(self, observed: ActualState | None, outlook: ReconcileStatus) -> None:
        self.observed = observed or _NOTHING
        self.outlook = outlook

    def is_of(self, observed: ActualState | None, outlook: ReconcileStatus) -> bool:
        return self.observed is (observed or _NOTHING) and self.outlook is outlook

    @cached_property
    def silent(self) -> frozenset[str]:
        return frozenset(status.device.id for status in self.observed.devices if status.state == "unreachable")

    @cached_property
    def engines(self) -> Mapping[str, list[EngineStatus]]:
        """By device, without those that stay beside a booking."""
        found = defaultdict(list)
        for engine in self.observed.engines:
            for device in engine.spec.devices:
                if not is_cpu_embedder(engine.spec.model, device):
                    found[device.id].append(engine)
        return found


def of_booking(
    books: LedgerState, booking: Booking, scene: Scene, model: ModelConfig | None, now: datetime
) -> str | None:
    """Fit for tenants to read, so it names nobody else's work. None while it is served, or its turn has not come."""
    if not booking.is_live or now < booking.taken_at or (booking.is_active and not booking.is_down):
        return None
    if not scene.observed.devices:
        return "Slotbook sees no devices now."
    if problem := scene.outlook.bookings.get((booking.id, booking.devices)):
        return problem.summary
    if booking.devices[0] in books.devices and model:  # else it is a provider's
        if why := _of_devices(books, booking, scene, now) or _of_engine(books, booking, scene, model):
            return f"It has moved to an equal device. {why}" if booking.is_moving else why
    elif booking.is_down or booking.state == "loading":
        return "Its provider does not answer."
    if booking.is_down or not booking.check:
        return "Its replica is being checked and made ready."
    if now < booking.start:
        return f"It is warm, and starts at {format_time(booking.start)}."
    return "Others' requests are finishing on its replica."


def of_model(model: ModelConfig, desired: TargetState, observed: ActualState, outlook: ReconcileStatus) -> str | None:
    """For the operator. None once it has its min_replicas, or one replica if it is wanted on demand."""
    engines = [engine for engine in observed.engines if engine.spec.model.name == model.name]
    kept = {device for booking in desired.bookings if not booking.seat for device in booking.devices}
    shared = [e for e in engines if is_cpu_embedder(model, e.spec.devices[0]) or kept.isdisjoint(e.spec.device_ids)]
    ready = sum(engine.state == "ready" and not desired.failure_of(engine) for engine in shared)
    if not model.runs_engines:
        return None
    if ready < model.min_replicas:
        lack = f"It has {ready} of its {model.min_replicas} min_replicas."
    elif not ready and model.name in desired.waiting_s:
        lack = "Requests are waiting for it to load."
    elif not ready and model.name in desired.to_profile:
        lack = "A booking needs its speed to be measured."
    else:
        return None
    return f"{lack} {_of_replica(model, shared, desired, observed, outlook)}"


def _of_devices(books: LedgerState, booking: Booking, scene: Scene, now: datetime) -> str | None:
    claims = (c for d in booking.devices for c in books.calendar.timelines[d].between(now, now + now.resolution))
    if ends := [claim.end for claim in claims if isinstance(claim, DeviceBlock) and claim.id in books.blocks]:
        return f"Its device is under maintenance until {format_time(max(ends))}."
    if not booking.is_active and not books.drained.isdisjoint(booking.devices):
        return "Its device is out of service until further notice, and no equal one is free."
    if scene.observed.out_of_service(booking.devices):
        return "Its device is out of service, and no equal one is free."
    if not scene.silent.isdisjoint(booking.devices):
        return "The node of its device does not answer."
    return None


def _of_engine(books: LedgerState, booking: Booking, scene: Scene, model: ModelConfig) -> str | None:
    here = [engine for device in booking.devices for engine in scene.engines.get(device, ())]
    if any(e.leaving or (e.spec.model.name, e.spec.device_ids) != (model.name, booking.devices) for e in here):
        return "Other work is leaving its device."
    if not here:
        is_fetched = scene.observed.cached(books.devices[booking.devices[0]].value.node, model).fetched
        return "Its engine is about to start." if is_fetched else "Its model's files are being fetched."
    return {"ready": None, "loading": "Its model is loading."}.get(here[0].state, "Its engine is starting again.")


def _of_replica(
    model: ModelConfig,
    engines: Sequence[EngineStatus],
    desired: TargetState,
    observed: ActualState,
    outlook: ReconcileStatus,
) -> str:
    if coming := [engine.spec.id for engine in engines if engine.state in ("loading", "restarting")]:
        return f"Loading {', '.join(coming)}."
    if failed := [engine.spec.id for engine in engines if desired.failure_of(engine)]:
        return f"Failed, and to be tried again: {', '.join(failed)}."
    caches = observed.cached_by_node(model)
    if fetching := [node for node, cached in caches.items() if cached.fetching]:
        return f"Its files are being fetched to {', '.join(fetching)}."
    if failed := [node for node, cached in caches.items() if cached.error]:
        return f"Its files could not be prepared on {', '.join(failed)}."
    devices, needed = observed.devices_for(model, in_service=True), devices_needed(model)
    if not device_groups(devices, needed):
        return "No device that can run it is in service."
    own = {device for engine in engines if not engine.leaving for device in engine.spec.device_ids}
    booked = {device for booking in desired.bookings for device in booking.devices}
    booked &= {device.id for device in devices if not is_cpu_embedder(model, device)}
    taken = own | booked | desired.blocked
    free = [device for device in devices if device.id not in taken]
    if not device_groups(free, needed):
        causes = ["booked"] * bool(booked) + desired.why_blocked(device.id for device in devices)
        return f"Every device for it is {' or '.join(causes + ['running it already'] * bool(own))}."
    if desired.starts_refusal and not model.min_replicas:
        return desired.starts_refusal
    if model.name in outlook.models:
        return "No free device has room for it."
    free_ids = {device.id for device in free}
    if others := sorted({e.spec.model.name for e in observed.engines if free_ids.intersection(e.spec.device_ids)}):
        return f"It is waiting for room on a device, beside or in place of {', '.join(others)}."
    return "Its engine is about to start."
