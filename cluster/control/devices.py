"""The ledger records each device that it has seen and why one is out of service, and shows both to the operator.

The tables of maintenance blocks and drains are here because bookings must read them. `maintenance.py` and `nodes.py`,
which move bookings, have the events that write them.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from cluster.booking.calendar import Calendar
from cluster.common.errors import Unavailable
from cluster.config.engines import DIALECTS, EngineName
from cluster.control.common.host_offers import OwnerBlock, closed_devices, withheld_devices
from cluster.control.common.indexes import by_device, grouped
from cluster.control.common.service import Service
from cluster.ledger.schema import Feature, Summary
from cluster.ledger.state import Events, LedgerState, Stamped, TableSpec
from cluster.protocol.actual_state import ActualState
from cluster.protocol.booking import Booking, DeviceBlock, DeviceSet
from cluster.protocol.callers import Caller
from cluster.protocol.devices import DeviceKind
from cluster.protocol.engines import DeviceState, DeviceStatus, EngineState, EngineStatus
from cluster.protocol.reconcile import ReplicaLoad, TargetState
from cluster.protocol.records import Stored
from cluster.protocol.snapshot import Replica, Route
from cluster.protocol.verification import CheckResults, Profile

# Records


class DeviceSeen(Stored):
    type: Literal["device_seen"] = "device_seen"
    device: str
    node: str
    device_type: str
    bookable: bool = True


class QuarantineBegun(Stored):
    type: Literal["quarantine_begun"] = "quarantine_begun"
    device: str
    cause: str | None


class QuarantineCleared(Stored):
    """Someone has asked the device's owner to end a quarantine. `QuarantineEnded` follows once it has."""

    type: Literal["quarantine_cleared"] = "quarantine_cleared"
    device: str


class QuarantineEnded(Stored):
    type: Literal["quarantine_ended"] = "quarantine_ended"
    device: str


DeviceEvent = DeviceSeen | QuarantineBegun | QuarantineCleared | QuarantineEnded

DEVICES = TableSpec("devices", str, Stamped[DeviceSeen])
"""Each device is stamped with when it was first seen, from which its earnings count its time."""
QUARANTINES = TableSpec("quarantines", str, QuarantineBegun)
"""The table only keeps a quarantine from being recorded twice. The device's owner is what enforces it."""
BLOCKS = TableSpec("blocks", str, DeviceBlock, index=Calendar)
"""A block for maintenance is kept under its id until it ends."""
DRAINS = TableSpec("drains", str, DeviceBlock, index=Calendar)
"""A drain is a block on all of a node's devices that never ends. It is kept under the node's name."""
FORMER_HOSTS = TableSpec("former_hosts", str, datetime, in_snapshot=False)
"""These hosts were removed at these times. Their devices stay in the reports, but are not awaited back."""
EARLIER_HOSTS = TableSpec("earlier_hosts", str, tuple[tuple[str, datetime], ...], in_snapshot=False)
"""A GPU that has outlasted its host was in these hosts, each until that time."""


def _apply(state: LedgerState, event: DeviceEvent, at: datetime, author: str) -> None:
    match event:
        case DeviceSeen():
            earlier = state[DEVICES].get(event.device)
            if earlier and (left := earlier.value.node) != event.node and left in state[FORMER_HOSTS]:
                state[EARLIER_HOSTS].put(event.device, (*state[EARLIER_HOSTS].get(event.device, ()), (left, at)))
            state[DEVICES].put(event.device, Stamped(earlier.at if earlier else at, author, event))
        case QuarantineBegun():
            state[QUARANTINES].put(event.device, event)
        case QuarantineEnded():
            state[QUARANTINES].put(event.device, None)
        case QuarantineCleared():
            pass


def _summarize(event: DeviceEvent, *_: object) -> Summary:
    match event:
        case DeviceSeen():
            return event.device, f"Found {event.device} ({event.device_type}) on {event.node}"
        case QuarantineBegun():
            return event.device, f"Quarantined {event.device}. {event.cause or ''}".strip()
        case QuarantineCleared():
            return event.device, f"Cleared the quarantine of {event.device}"
        case QuarantineEnded():
            return event.device, f"Saw {event.device} ready again after its quarantine"


FEATURE = Feature(DeviceEvent, _apply, [DEVICES, QUARANTINES, BLOCKS, DRAINS, FORMER_HOSTS, EARLIER_HOSTS], _summarize)

# Decisions


def devices_of(state: LedgerState, node: str) -> DeviceSet:
    return tuple(sorted(device for device, seen in state[DEVICES].items() if seen.value.node == node))


def is_awaited_back(state: LedgerState, gone: DeviceSeen, *, autoscales: bool) -> bool:
    """Says whether a device that is gone is still shown. Some go for good, and are shown only for their bookings."""
    is_for_good = gone.node in state[FORMER_HOSTS] or autoscales
    return not is_for_good or any(
        not isinstance(c, OwnerBlock) for c in state[Calendar].timelines[gone.device].claims.values()
    )


def drained_devices(state: LedgerState) -> frozenset[str]:
    return withheld_devices(state).union(*(drain.devices for drain in state[DRAINS].values()))


def blocked_devices(state: LedgerState, now: datetime) -> frozenset[str]:
    """Returns the devices on which nothing may run. A drain spares those of active bookings until they move or end."""
    if drained := drained_devices(state):
        drained -= {device for booking in state[Calendar].due(now) if booking.is_active for device in booking.devices}
    maintenance = (block.devices for block in state[BLOCKS].values() if block.start <= now < block.end)
    return drained.union(closed_devices(state, now), *maintenance)


def record_devices(state: LedgerState, actual: ActualState) -> Events:
    """Records devices that are new or have changed, and the quarantines that their owners report.

    A quarantine ends only when its device is seen ready, since one that is lost or silent may still be in it.
    """
    for device in (status.device for status in actual.devices):
        seen = state[DEVICES][device.id].value if device.id in state[DEVICES] else None
        if not seen or (seen.node, seen.device_type, seen.bookable) != (device.node, device.type, device.bookable):
            yield DeviceSeen(device=device.id, node=device.node, device_type=device.type, bookable=device.bookable)
    for status in actual.devices:
        if status.state == "restart_required" and status.device.id not in state[QUARANTINES]:
            yield QuarantineBegun(device=status.device.id, cause=status.cause)
        elif status.state == "ready" and status.device.id in state[QUARANTINES]:
            yield QuarantineEnded(device=status.device.id)


# Views

_ABSENT_IF_UNKNOWN = Field(exclude_if=lambda value: value is None)


class ReplicaView(BaseModel):
    """These fields are shown of engines and providers alike."""

    id: str
    slots: int
    slots_in_use: int
    checks: CheckResults
    profile: Profile | None


class EngineView(ReplicaView):
    model: str
    engine: EngineName
    build: str | None
    state: EngineState
    generation: int
    pid: int | None
    start_s: float | None
    wake_s: float | None = Field(description="How long it took to wake, if that is how it last became ready")
    devices: list[str]
    context: int
    kv_tokens: int
    estimated_bytes: int
    memory_bytes: int = Field(description="On each device: estimated while it loads, then measured")
    host_bytes: int = Field(description="What it counts against `cache.sleep_memory`, which it does once it has slept")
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
    booking: str | None = Field(description="The first of `bookings`")
    bookings: list[str] = Field(description="Those that are active on it, or for which it is being made ready")
    changeover: bool = Field(description="It is being made ready for `bookings`, none of which is active yet")
    maintenance: bool = Field(description="Nothing may run on it, for maintenance or because it is `drained`")
    drained: bool = Field(description="It is off sale until further notice")
    offered: bool = Field(description="False while its host's owner does not offer it")
    memory_bytes: int
    memory_used_bytes: Annotated[int | None, _ABSENT_IF_UNKNOWN] = None
    utilization_percent: Annotated[int | None, _ABSENT_IF_UNKNOWN] = None
    temperature_c: Annotated[int | None, _ABSENT_IF_UNKNOWN] = None
    power_w: Annotated[float | None, _ABSENT_IF_UNKNOWN] = None
    warnings: list[str]
    engines: list[EngineView]


@dataclass(frozen=True)
class DeviceViews:
    """The views show devices and engines as of one moment. Their indexes are built when they are first needed."""

    target: TargetState
    actual: ActualState
    routes: Mapping[str, Route]

    def device(self, status: DeviceStatus) -> DeviceView:
        device, reading = status.device, status.reading
        bookings = self._bookings_on[device.id]
        return DeviceView(
            **vars(device),
            **vars(reading),
            simulated=device.kind == "simulated",
            state=status.state,
            cause=status.cause,
            booking=bookings[0].id if bookings else None,
            bookings=[booking.id for booking in bookings],
            changeover=bool(bookings) and not any(booking.is_active for booking in bookings),
            maintenance=device.id in self.target.blocked,
            drained=device.id in self.target.drained,
            offered=device.id not in self.target.unoffered,
            memory_used_bytes=reading.used_bytes,
            warnings=list(status.warnings),
            engines=list(map(self.engine, self._engines_on[device.id])),
        )

    def engine(self, engine: EngineStatus) -> EngineView:
        spec, rejection = engine.spec, self.target.failure_of(engine) if engine.state == "ready" else None
        replica = self._replicas.get(spec.id) or Replica(spec.id, spec.slots, DIALECTS[spec.engine], spec.model.name)
        return EngineView(
            **self.replica(replica, self.target.load_of(engine)),
            model=spec.model.name,
            engine=spec.engine,
            build=engine.build,
            state="failed" if rejection else engine.state,
            generation=engine.generation,
            pid=engine.pid,
            start_s=engine.start_s,
            wake_s=engine.wake_s,
            devices=list(spec.device_ids),
            context=spec.context,
            kv_tokens=engine.kv_tokens or spec.footprint.kv_tokens,
            estimated_bytes=spec.footprint.total_bytes,
            memory_bytes=engine.memory_bytes,
            host_bytes=engine.host_bytes,
            error=rejection or engine.error,
            last_lines=list(engine.last_lines),
        )

    def replica(self, replica: Replica, load: ReplicaLoad | None) -> dict[str, Any]:
        """Returns the fields of a `ReplicaView`."""
        return {
            "id": replica.id,
            "slots": replica.slots,
            "slots_in_use": load.running + load.batch_running if load else 0,
            "checks": load.checks if load else CheckResults(),
            "profile": replica.profile if replica.verification else None,
        }

    @cached_property
    def _bookings_on(self) -> Mapping[str, list[Booking]]:
        return by_device(self.target.bookings)

    @cached_property
    def _engines_on(self) -> Mapping[str, list[EngineStatus]]:
        engines = (*self.actual.engines, *self.actual.asleep)
        return grouped((device, engine) for engine in engines for device in engine.spec.device_ids)

    @cached_property
    def _replicas(self) -> Mapping[str, Replica]:
        return {replica.id: replica for route in self.routes.values() for replica in route.replicas}


# Service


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
