"""Which engines stand on which devices, and where another would fit."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cluster.config import ModelConfig
from cluster.devices.device import Device
from cluster.devices.fit import footprint, misfit
from cluster.engines.choice import devices_needed, engine_for
from cluster.models.facts import Facts, context_of
from cluster.runtime.status import DeviceStatus, EngineSpec, EngineStatus


@dataclass(frozen=True)
class Placement:
    spec: EngineSpec
    evicted: tuple[EngineStatus, ...]
    """Engines that must be told to give way."""
    blocked: bool
    """Some of its room has not been seen to be free yet."""


@dataclass(frozen=True)
class _Spot:
    device: Device
    room_bytes: int
    evicted: tuple[EngineStatus, ...]
    blocked: bool


@dataclass(frozen=True)
class _Occupant:
    memory_bytes: int
    spec: EngineSpec
    engine: EngineStatus | None = None
    """None for one that this plan has only just placed."""


class Floor:
    def __init__(self, devices: Iterable[DeviceStatus]) -> None:
        self._capacity: dict[str, int] = {}
        self._occupants: dict[str, list[_Occupant]] = defaultdict(list)
        self._leaving: set[str] = set()
        statuses = list(devices)
        for engine in (engine for status in statuses for engine in status.engines):
            if engine.leaving:
                self.vacate(engine)
            for device in engine.spec.device_ids if engine.state != "failed" else ():
                self._occupants[device].append(_Occupant(engine.memory_bytes, engine.spec, engine))
        for status in statuses:
            # To its own owner, a device that another's engine spans looks used by a stranger.
            spanned = sum(
                o.memory_bytes for o in self._occupants[status.device.id] if o.spec.devices[0] != status.device
            )
            self._capacity[status.device.id] = status.device.memory_bytes - max(0, status.foreign_bytes - spanned)

    def vacate(self, engine: EngineStatus) -> None:
        self._leaving.add(engine.spec.id)

    def is_leaving(self, engine: EngineStatus) -> bool:
        return engine.spec.id in self._leaving

    def take(self, placement: Placement) -> None:
        for device in placement.spec.device_ids:
            self._occupants[device].append(_Occupant(placement.spec.footprint.total_bytes, placement.spec))

    def engines_on(self, device: Device) -> list[EngineStatus]:
        return [occupant.engine for occupant in self._occupants[device.id] if occupant.engine]

    def capacity(self, device: Device) -> int:
        return self._capacity[device.id]

    def fits_alone(self, model: ModelConfig, facts: Facts | None, device: Device) -> bool:
        room = self._capacity[device.id]
        return footprint(model, facts, device, room).total_bytes <= room

    def place(
        self,
        model: ModelConfig,
        facts: Facts | None,
        devices: Sequence[Device],
        evictable: Sequence[EngineStatus] = (),
    ) -> Placement | None:
        """All the devices that the model needs, or none. `evictable` is in the order of giving way."""
        order = {engine.spec.id: rank for rank, engine in enumerate(evictable)}

        def cost(spot: _Spot) -> tuple[int, bool, int]:
            last_evicted = max((order[engine.spec.id] for engine in spot.evicted), default=-1)
            return last_evicted, spot.blocked, -spot.room_bytes  # spreading out shares the compute too

        spots = {device: spot for device in devices if (spot := self._spot(model, facts, device, order))}
        sets = equal_sets(sorted(spots, key=lambda device: cost(spots[device])), devices_needed(model))
        if not sets:
            return None
        chosen = [spots[device] for device in min(sets, key=lambda devices: cost(spots[devices[-1]]))]
        on = tuple(sorted((spot.device for spot in chosen), key=lambda device: device.id))
        need = footprint(model, facts, on[0], min(spot.room_bytes for spot in chosen))
        spec = EngineSpec(model, engine_for(model, on[0], facts), context_of(model, facts), on, need)
        evicted = {engine.spec.id: engine for spot in chosen for engine in spot.evicted}
        return Placement(spec, tuple(evicted.values()), any(spot.blocked for spot in chosen))

    def why_not(
        self, model: ModelConfig, facts: Facts | None, devices: Sequence[Device], gone: Sequence[EngineStatus]
    ) -> str:
        """For a model that has no place on `devices`, even with the engines in `gone` out of the way."""
        needed = devices_needed(model)
        absent = self._leaving | {engine.spec.id for engine in gone}
        rooms = {device: self._room(model, device, absent) for device in devices}
        sets = equal_sets(sorted(devices, key=lambda device: -rooms[device]), needed)
        if not sets:
            return (
                f"Model {model.name} needs {needed} GPU{'s' if needed > 1 else ''} of one type on one node, "
                "and no node has that many in service. Lower its gpus, or add devices."
            )
        tightest = max((devices[-1] for devices in sets), key=lambda device: rooms[device])
        staying = [o.spec.model.name for o in self._occupants[tightest.id] if o.spec.id not in absent]
        beside = f" {tightest.id} also runs {', '.join(staying)}, which could be unloaded." if staying else ""
        return misfit(model, facts, tightest, rooms[tightest]) + beside

    def _spot(self, model: ModelConfig, facts: Facts | None, device: Device, order: dict[str, int]) -> _Spot | None:
        def fits(without: set[str]) -> bool:
            room = self._room(model, device, without)
            return footprint(model, facts, device, room).total_bytes <= room

        if fits(set()):
            return _Spot(device, self._room(model, device, set()), (), blocked=False)
        yielding = [e for e in self.engines_on(device) if e.spec.id in order and not self.is_leaving(e)]
        yielding.sort(key=lambda engine: order[engine.spec.id])
        for count in range(len(yielding) + 1):
            gone = self._leaving | {engine.spec.id for engine in yielding[:count]}
            if fits(gone):
                return _Spot(device, self._room(model, device, gone), tuple(yielding[:count]), blocked=True)
        return None

    def _room(self, model: ModelConfig, device: Device, without: set[str]) -> int:
        staying = [o for o in self._occupants[device.id] if o.engine is None or o.spec.id not in without]
        # An engine on several GPUs has them to itself, and a device has one engine of each model.
        if any(model.gpus > 1 or len(o.spec.devices) > 1 or o.spec.model.name == model.name for o in staying):
            return 0
        return self._capacity[device.id] - sum(occupant.memory_bytes for occupant in staying)


def equal_sets(devices: Iterable[Device], size: int) -> list[list[Device]]:
    """For each node and type, its first `size` devices, if it has so many."""
    groups: dict[tuple[str, str], list[Device]] = defaultdict(list)
    for device in devices:
        groups[device.node, device.type].append(device)
    return [group[:size] for group in groups.values() if len(group) >= size]
