"""Which engines stand on which devices, and where another would fit."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from cluster.config.schema import ModelConfig
from cluster.devices.fit import footprint, misfit
from cluster.protocol.devices import Device
from cluster.protocol.engine_choice import devices_needed, engine_for
from cluster.protocol.engines import DeviceStatus, EngineSpec, EngineStatus
from cluster.protocol.facts import Facts, context_of


@dataclass(frozen=True)
class Placement:
    spec: EngineSpec
    evicted: tuple[EngineStatus, ...]
    """Engines that must be told to give way."""
    blocked: bool
    """Some of its room has not been seen to be free yet."""


class Spot(NamedTuple):
    """Room on one device."""

    device: Device
    room_bytes: int
    blocked: bool = False
    evicted: tuple[EngineStatus, ...] = ()
    idle_s: float = math.inf
    """Of the last of them to be used."""

    def cost(self) -> tuple[float, bool, int]:
        return -self.idle_s, self.blocked, -self.room_bytes


class _Occupant(NamedTuple):
    id: str
    memory_bytes: int
    spec: EngineSpec
    engine: EngineStatus | None = None
    """None for one that this plan has only just placed."""


class Floor:
    """Most plans place nothing, so what stands where is worked out when it is first needed."""

    def __init__(self, devices: Iterable[DeviceStatus]) -> None:
        self._statuses = list(devices)
        self._engines = [engine for status in self._statuses for engine in status.engines]
        self._leaving = {engine.spec.id for engine in self._engines if engine.leaving}

    def vacate(self, engine: EngineStatus) -> None:
        self._leaving.add(engine.spec.id)

    def is_leaving(self, engine: EngineStatus) -> bool:
        return engine.spec.id in self._leaving

    def take(self, placement: Placement) -> None:
        spec = placement.spec
        self._counts[spec.model.name, spec.devices[0].node] += 1
        for device in spec.devices:
            self._occupants[device.id].append(_Occupant(spec.id, spec.footprint.total_bytes, spec))

    def count(self, model: ModelConfig, node: str) -> int:
        """Its engines there, even those that failed: the next attempt is better made on another node."""
        return self._counts.get((model.name, node), 0)

    def capacity(self, device: Device) -> int:
        return self._capacity[device.id]

    def fits_alone(self, model: ModelConfig, facts: Facts | None, device: Device) -> bool:
        room = self._capacity[device.id]
        return footprint(model, facts, device, room).total_bytes <= room

    def place(
        self, model: ModelConfig, facts: Facts | None, devices: Iterable[Device], yielding: Mapping[str, float] = {}
    ) -> Placement | None:
        """All the devices that the model needs, or none, wherever its weights may be."""
        spots = {spot.device: spot for spot in sorted(self.spots(model, facts, devices, yielding), key=Spot.cost)}
        sets = equal_sets(spots, devices_needed(model))
        best = min(sets, key=lambda devices: spots[devices[-1]].cost(), default=None)
        return self.placement(model, facts, [spots[device] for device in best]) if best else None

    def spots(
        self, model: ModelConfig, facts: Facts | None, devices: Iterable[Device], yielding: Mapping[str, float]
    ) -> Iterator[Spot]:
        """`yielding` has the engines that may be evicted, and how long each has been idle."""
        least: dict[tuple[str, int], int] = {}
        for device in devices:
            if (kind := (device.kind, device.memory_bytes)) not in least:
                least[kind] = footprint(model, facts, device, 0).total_bytes
            if (room := self._room(model, device)) >= least[kind]:
                yield Spot(device, room)
            elif (yielding or self._leaving) and (spot := self._cleared(model, device, least[kind], yielding)):
                yield spot

    def placement(self, model: ModelConfig, facts: Facts | None, spots: Sequence[Spot]) -> Placement:
        on = tuple(sorted((spot.device for spot in spots), key=lambda device: device.id))
        need = footprint(model, facts, on[0], min(spot.room_bytes for spot in spots))
        spec = EngineSpec(model, engine_for(model, on[0], facts), context_of(model, facts), on, need)
        evicted = {engine.spec.id: engine for spot in spots for engine in spot.evicted}
        return Placement(spec, tuple(evicted.values()), any(spot.blocked for spot in spots))

    def why_not(self, model: ModelConfig, facts: Facts | None, devices: Sequence[Device], gone: Iterable[str]) -> str:
        """For a model that has no place on `devices`, even with the engines in `gone` out of the way."""
        needed, absent = devices_needed(model), self._leaving.union(gone)
        rooms = {device.id: self._room(model, device, absent) for device in devices}
        sets = equal_sets(sorted(devices, key=lambda device: -rooms[device.id]), needed)
        if not sets:
            return (
                f"Model {model.name} needs {needed} GPU{'s' if needed > 1 else ''} of one type on one node, "
                "and no node has that many in service. Lower its gpus, or add devices."
            )
        tightest = max((devices[-1] for devices in sets), key=lambda device: rooms[device.id])
        staying = [o.spec.model.name for o in self._occupants[tightest.id] if o.id not in absent]
        beside = f" {tightest.id} also runs {', '.join(staying)}, which could be unloaded." if staying else ""
        return misfit(model, facts, tightest, rooms[tightest.id]) + beside

    @cached_property
    def _occupants(self) -> dict[str, list[_Occupant]]:
        occupants = defaultdict(list)
        for engine in self._engines:
            for device in engine.spec.device_ids if engine.state != "failed" else ():
                occupants[device].append(_Occupant(engine.spec.id, engine.memory_bytes, engine.spec, engine))
        return occupants

    @cached_property
    def _counts(self) -> Counter[tuple[str, str]]:
        specs = (e.spec for e in self._engines if e.state == "failed" or not self.is_leaving(e))
        return Counter((spec.model.name, spec.devices[0].node) for spec in specs)

    @cached_property
    def _capacity(self) -> dict[str, int]:
        # To its own owner, a device that another's engine spans looks used by a stranger.
        spanned: dict[str, int] = defaultdict(int)
        for engine in self._engines:
            for device in engine.spec.devices[1:] if engine.state != "failed" else ():
                spanned[device.id] += engine.memory_bytes
        return {
            status.device.id: status.device.memory_bytes - max(0, status.foreign_bytes - spanned[status.device.id])
            for status in self._statuses
        }

    def _cleared(self, model: ModelConfig, device: Device, need: int, yielding: Mapping[str, float]) -> Spot | None:
        """Once those that are leaving have left, and the fewest others, the longest idle first."""
        gone, movable = set(), []
        for occupant in self._occupants[device.id]:
            if occupant.id in self._leaving:
                gone.add(occupant.id)
            elif occupant.engine and occupant.id in yielding and occupant.spec.model.name != model.name:
                movable.append(occupant.engine)
        if gone and (room := self._room(model, device, gone)) >= need:
            return Spot(device, room, blocked=True)
        movable.sort(key=lambda engine: -yielding[engine.spec.id])
        for count, engine in enumerate(movable, 1):
            gone.add(engine.spec.id)
            if (room := self._room(model, device, gone)) >= need:
                return Spot(device, room, True, tuple(movable[:count]), yielding[engine.spec.id])
        return None

    def _room(self, model: ModelConfig, device: Device, without: Collection[str] = ()) -> int:
        room = self._capacity[device.id]
        for occupant in self._occupants[device.id]:
            if occupant.engine and occupant.id in without:
                continue
            # An engine on several GPUs has them to itself, and a device has one engine of each model.
            if model.gpus > 1 or len(occupant.spec.devices) > 1 or occupant.spec.model.name == model.name:
                return 0
            room -= occupant.memory_bytes
        return room


def equal_sets(devices: Iterable[Device], size: int) -> list[list[Device]]:
    """For each node and type, its first `size` devices, if it has so many."""
    groups: dict[tuple[str, str], list[Device]] = defaultdict(list)
    for device in devices:
        groups[device.node, device.type].append(device)
    return [group[:size] for group in groups.values() if len(group) >= size]
