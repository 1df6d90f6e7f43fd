"""The map of which engines hold memory on which devices, and of where another engine would fit.

The reconciler's plan changes the map as it goes, so that two engines of one plan never get the same memory. The
calendar and the checks of a new model only read it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

from cluster.config.models import ModelConfig
from cluster.devices.fit import explain_misfit, least_bytes
from cluster.devices.sizer import Sizer
from cluster.protocol.booking import DeviceSet, EngineSize
from cluster.protocol.devices import Device
from cluster.protocol.engine_choice import devices_needed
from cluster.protocol.engines import DeviceStatus, EngineSpec, EngineStatus, changed_settings
from cluster.protocol.models import ModelMetadata


class EnginePlacement(NamedTuple):
    """A new engine with its devices chosen, and what must happen before it can start."""

    spec: EngineSpec
    evicted: tuple[EngineStatus, ...]
    """These engines must stop to free its memory."""
    blocked: bool
    """Some of its memory has not been seen to be free yet, so it must not start."""


@dataclass(slots=True)
class DeviceCandidate:
    """A device that has enough memory for a new engine, either now or once other engines have stopped."""

    device: Device
    free_bytes: int
    blocked: bool = False
    evicted: tuple[EngineStatus, ...] = ()
    idle_s: float = math.inf
    """The most recently used of the evicted engines has been idle for this long."""
    sleeper: EngineStatus | None = None
    """This sleeping engine of the model can wake there."""
    cost: tuple[bool, bool, float, bool, int] = field(init=False)
    """Sorts first the devices that evict nothing, then those that wake an engine, then the idlest and emptiest."""

    def __post_init__(self) -> None:
        self.cost = bool(self.evicted), not self.sleeper, -self.idle_s, self.blocked, -self.free_bytes


class _EngineShare(NamedTuple):
    """The memory that one engine holds on one device."""

    memory_bytes: int
    spec: EngineSpec
    engine: EngineStatus | None = None
    """An engine that the current plan has only just placed has no status."""


@dataclass(slots=True)
class _Room:
    """Sums up what one device holds, so that a search through every device for every model passes it quickly."""

    free: DeviceCandidate
    engines: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    is_spanned: bool = False
    """An engine on several GPUs has the device."""

    def add(self, held: _EngineShare) -> None:
        self.free = DeviceCandidate(self.free.device, self.free.free_bytes - held.memory_bytes)
        self.engines += (held.spec.id,)
        self.models += (held.spec.model.name,)
        self.is_spanned |= len(held.spec.devices) > 1


class PlacementMap:
    """Tracks the free memory of each device. Most plans place nothing, so each index is built on its first use."""

    def __init__(
        self,
        devices: Iterable[DeviceStatus],
        sold: Mapping[tuple[str, DeviceSet], EngineSize] = {},
        booked: Collection[str] = (),
    ) -> None:
        """An engine gets what was `sold` on its devices if there is room, and in any case if they are `booked` now."""
        self._statuses, self._sold, self._sizer = list(devices), sold, Sizer(sold, booked)
        self._engines = [engine for status in self._statuses for engine in status.engines]
        self.leaving = {engine.spec.id for engine in self._engines if engine.leaving}
        self._rooms: dict[str, _Room] = {}

    def mark_leaving(self, engine: EngineStatus) -> None:
        """Lets a new engine count on this one's memory, though it stays blocked until this one has gone."""
        self.leaving.add(engine.spec.id)

    def is_leaving(self, engine: EngineStatus) -> bool:
        return engine.spec.id in self.leaving

    def reserve(self, placement: EnginePlacement) -> None:
        """Counts the least that the placement needs as taken for the rest of the plan. `grow` hands out the rest."""
        spec = placement.spec
        self.count_replica(spec.model, spec.devices[0].node)
        least = self._sizer.like(spec.model, spec.metadata, spec.devices, spec.device_ids, 0)
        held = _EngineShare(min(self._bytes_of(spec), least.footprint.total_bytes), spec)
        for device in spec.devices:
            self._room(device).add(held)
            self._allocations[device.id].append(held)

    def count_replica(self, model: ModelConfig, node: str) -> None:
        self._replica_counts[model.name, node] += 1

    def grow(self, specs: Sequence[EngineSpec]) -> Iterator[EngineSpec]:
        """Shares each device's spare memory evenly among its reserved engines, and yields `specs` at their full size.

        It leaves out one that is better off waiting for the memory of an engine that is leaving.
        """
        self._rooms.clear()
        grown = {}
        for device in dict.fromkeys(spec.devices[0] for spec in specs):
            reserved = [held for held in self._allocations[device.id] if not held.engine]
            spare = min(self._spare_once_left(other) for held in reserved for other in held.spec.devices)
            # What one does not want goes to those after it. A sleeper can wake only at the size that it had.
            reserved.sort(key=lambda held: (not self._wakes(held.spec), self._bytes_of(held.spec) - held.memory_bytes))
            for number, held in enumerate(reserved):
                spec = held.spec
                if not (self._wakes(spec) and self._bytes_of(spec) - held.memory_bytes <= spare):
                    spec = self._sizer.resized(spec, held.memory_bytes + spare // (len(reserved) - number))
                spare = max(0, spare + held.memory_bytes - self._bytes_of(spec))
                grown[spec.id] = spec
                for allocations in (self._allocations[other] for other in spec.device_ids):
                    allocations[allocations.index(held)] = _EngineShare(self._bytes_of(spec), spec)
        for spec in (grown[spec.id] for spec in specs):
            is_awaiting = any(held.engine and self.is_leaving(held.engine) for held in self._allocations[spec.place[1]])
            is_short = is_awaiting and self.spare_bytes(spec.devices[0]) < 0
            if not (is_short and spec.footprint.total_bytes > least_bytes(spec.model, spec.metadata, spec.devices[0])):
                yield spec

    def spare_bytes(self, device: Device) -> int:
        """Returns the memory that the device has left for sleeping engines."""
        return self._capacity[device.id] - sum(held.memory_bytes for held in self._allocations[device.id])

    def engines_on(self, device: Device) -> set[str]:
        """Returns the ids of the engines that are awake on the device or placed there, and are not leaving."""
        return {held.spec.id for held in self._allocations[device.id]} - self.leaving

    def replicas_on(self, model: ModelConfig, node: str) -> int:
        """Counts the model's engines on a node. Failed ones count too, so that the next attempt goes elsewhere."""
        return self._replica_counts[model.name, node]

    def capacity(self, device: Device) -> int:
        """Returns the bytes of the device that other programs leave for Slotbook's engines."""
        return self._capacity[device.id]

    def fits_alone(self, model: ModelConfig, metadata: ModelMetadata | None, device: Device) -> bool:
        """Says whether the model would fit on the device if no other engine ran there."""
        return least_bytes(model, metadata, device) <= self._capacity[device.id]

    def find_placement(
        self,
        model: ModelConfig,
        metadata: ModelMetadata | None,
        devices: Iterable[Device],
        evictable: Mapping[str, float] = {},
    ) -> EnginePlacement | None:
        """Finds all the devices that one engine needs, or none. It goes by memory alone, wherever the weights are."""
        ranked = sorted(self.candidates(model, metadata, devices, evictable), key=attrgetter("cost"))
        candidates = {candidate.device: candidate for candidate in ranked}
        groups = device_groups(candidates, devices_needed(model))
        best = min(groups, key=lambda group: candidates[group[-1]].cost, default=None)
        return self.placement_on(model, metadata, [candidates[device] for device in best]) if best else None

    def candidates(
        self,
        model: ModelConfig,
        metadata: ModelMetadata | None,
        devices: Iterable[Device],
        evictable: Mapping[str, float],
    ) -> list[DeviceCandidate]:
        """Returns the devices that can take the model. `evictable` maps the engines that may go to their idle time."""
        found, rooms, asleep, leaving = [], self._rooms, self._asleep, self.leaving
        name, is_shared, last, need = model.name, model.gpus <= 1, None, math.inf
        for device in devices:
            if last is None or device.memory_bytes != last.memory_bytes or device.kind != last.kind:
                last, need = device, self._sizer.least_bytes(model, metadata, device)
            room = rooms.get(device.id) or self._room(device)
            if asleep and (woken := self._by_waking(model, device, evictable)):
                found.append(woken)
            elif room.free.free_bytes >= need and (
                not room.models or (is_shared and not room.is_spanned and name not in room.models)
            ):
                found.append(room.free)
            elif (leaving or evictable) and not (
                leaving.isdisjoint(room.engines) and evictable.keys().isdisjoint(room.engines)
            ):
                found += filter(None, [self._by_evicting(model, device, need, evictable)])
        return found

    def placement_on(
        self, model: ModelConfig, metadata: ModelMetadata | None, chosen: Sequence[DeviceCandidate]
    ) -> EnginePlacement:
        """Specifies an engine on the chosen devices, sized for the one with the least free memory."""
        if len(chosen) == 1:  # Only such an engine sleeps.
            one = chosen[0]
            spec = one.sleeper.spec if one.sleeper else self._sizer.spec(model, metadata, (one.device,), one.free_bytes)
            return EnginePlacement(spec, one.evicted, one.blocked)
        devices = tuple(sorted((candidate.device for candidate in chosen), key=lambda device: device.id))
        spec = self._sizer.spec(model, metadata, devices, min(candidate.free_bytes for candidate in chosen))
        evicted = {engine.spec.id: engine for candidate in chosen for engine in candidate.evicted}
        return EnginePlacement(spec, tuple(evicted.values()), any(candidate.blocked for candidate in chosen))

    def by_shrinking(
        self, model: ModelConfig, metadata: ModelMetadata | None, devices: Iterable[Device], shrinkable: Collection[str]
    ) -> EnginePlacement | None:
        """Finds a device that has room once the fewest of the `shrinkable` engines have restarted with less memory."""
        found = []
        for device in devices if model.gpus <= 1 else ():
            held = self._allocations[device.id]
            if any(len(one.spec.devices) > 1 or one.spec.model.name == model.name for one in held):
                continue
            engines = [one.engine for one in held if one.engine and one.spec.id in shrinkable]
            engines = sorted(
                (engine for engine in engines if not self.is_leaving(engine)), key=self._surplus, reverse=True
            )
            need, room = self._sizer.least_bytes(model, metadata, device), self._free_bytes(model, device, self.leaving)
            for count, free in enumerate(accumulate(map(self._surplus, engines)), 1):
                if room + free >= need:
                    found.append(DeviceCandidate(device, room + free, True, tuple(engines[:count])))
                    break
        best = min(found, key=lambda candidate: (len(candidate.evicted), -candidate.free_bytes), default=None)
        return self.placement_on(model, metadata, [best]) if best else None

    def explain_no_capacity(
        self, model: ModelConfig, metadata: ModelMetadata | None, devices: Sequence[Device], gone: Iterable[str]
    ) -> str:
        """Tells the operator why the model fits on none of `devices`, even without the engines in `gone`."""
        needed, absent = devices_needed(model), self.leaving.union(gone)
        free = {device.id: self._free_bytes(model, device, absent) for device in devices}
        groups = device_groups(sorted(devices, key=lambda device: -free[device.id]), needed)
        if not groups:
            return (
                f"Model {model.name} needs {needed} GPU{'s' if needed > 1 else ''} of one type on one node, "
                "and no node has that many in service. Lower its gpus, or add devices."
            )
        tightest = max((group[-1] for group in groups), key=lambda device: free[device.id])
        staying = [held.spec.model.name for held in self._allocations[tightest.id] if held.spec.id not in absent]
        beside = f" {tightest.id} also runs {', '.join(staying)}, which could be unloaded." if staying else ""
        return explain_misfit(model, metadata, tightest, free[tightest.id]) + beside

    @cached_property
    def _allocations(self) -> dict[str, list[_EngineShare]]:
        allocations = defaultdict(list)
        for engine in self._engines:
            for device in engine.spec.device_ids if engine.state != "failed" else ():
                allocations[device].append(_EngineShare(engine.memory_bytes, engine.spec, engine))
        return allocations

    @cached_property
    def _replica_counts(self) -> defaultdict[tuple[str, str], int]:
        specs = (e.spec for e in self._engines if e.state == "failed" or not self.is_leaving(e))
        return defaultdict(int, Counter((spec.model.name, spec.devices[0].node) for spec in specs))

    @cached_property
    def _capacity(self) -> dict[str, int]:
        # The first device's owner runs an engine on several GPUs, so the other owners report its memory as foreign.
        spanned: dict[str, int] = defaultdict(int)
        for engine in self._engines:
            for device in engine.spec.devices[1:] if engine.state != "failed" else ():
                spanned[device.id] += engine.memory_bytes
        return {
            status.device.id: status.device.memory_bytes - max(0, status.foreign_bytes - spanned[status.device.id])
            for status in self._statuses
        }

    @cached_property
    def _asleep(self) -> dict[tuple[str, str], EngineStatus]:
        return {engine.spec.place: engine for status in self._statuses for engine in status.asleep}

    def _room(self, device: Device) -> _Room:
        if device.id not in self._rooms:
            room = self._rooms[device.id] = _Room(DeviceCandidate(device, self._capacity[device.id]))
            for held in self._allocations[device.id]:
                room.add(held)
        return self._rooms[device.id]

    def _surplus(self, engine: EngineStatus) -> int:
        """Returns the memory that the engine could do without."""
        held = min(engine.memory_bytes, engine.spec.footprint.total_bytes)
        return max(0, held - self._sizer.resized(engine.spec, 0).footprint.total_bytes)

    def _wakes(self, spec: EngineSpec) -> bool:
        return bool(self._asleep) and spec.place in self._asleep and self._asleep[spec.place].spec == spec

    def _bytes_of(self, spec: EngineSpec) -> int:
        return self._asleep[spec.place].awake_bytes if self._wakes(spec) else spec.footprint.total_bytes

    def _spare_once_left(self, device: Device) -> int:
        leaving = (held for held in self._allocations[device.id] if held.engine and self.is_leaving(held.engine))
        return max(0, self.spare_bytes(device) + sum(held.memory_bytes for held in leaving))

    def _by_waking(self, model: ModelConfig, device: Device, evictable: Mapping[str, float]) -> DeviceCandidate | None:
        if not (sleeper := self._asleep.get((model.name, device.id))) or changed_settings(model, sleeper.spec):
            return None
        if not sleeper.holds(self._sold.get((model.name, (device.id,)))):
            return None
        found = self._with(sleeper.awake_bytes, model, device, evictable)
        return found and replace(found, sleeper=sleeper)

    def _with(
        self, need: float, model: ModelConfig, device: Device, evictable: Mapping[str, float]
    ) -> DeviceCandidate | None:
        """Returns the device as a candidate if it has `need` bytes, or can have them."""
        if (free := self._free_bytes(model, device)) >= need:
            return DeviceCandidate(device, free)
        return self._by_evicting(model, device, need, evictable) if evictable or self.leaving else None

    def _by_evicting(
        self, model: ModelConfig, device: Device, need: float, evictable: Mapping[str, float]
    ) -> DeviceCandidate | None:
        """Frees `need` bytes from the engines that are leaving anyway, then the fewest others, longest idle first."""
        gone, movable = set(), []
        for held in self._allocations[device.id]:
            if held.spec.id in self.leaving:
                gone.add(held.spec.id)
            elif held.engine and held.spec.id in evictable and held.spec.model.name != model.name:
                movable.append(held.engine)
        if gone and (free := self._free_bytes(model, device, gone)) >= need:
            return DeviceCandidate(device, free, blocked=True)
        movable.sort(key=lambda engine: -evictable[engine.spec.id])
        for count, engine in enumerate(movable, 1):
            gone.add(engine.spec.id)
            if (free := self._free_bytes(model, device, gone)) >= need:
                return DeviceCandidate(device, free, True, tuple(movable[:count]), evictable[engine.spec.id])
        return None

    def _free_bytes(self, model: ModelConfig, device: Device, without: Collection[str] = ()) -> int:
        """Returns the memory that this model could use on the device if the engines in `without` were gone."""
        free = self._capacity[device.id]
        for held in self._allocations[device.id]:
            if held.engine and held.spec.id in without:
                continue
            # An engine on several GPUs has them to itself, and a device has at most one engine of each model.
            if model.gpus > 1 or len(held.spec.devices) > 1 or held.spec.model.name == model.name:
                return 0
            free -= held.memory_bytes
        return free


def device_groups(devices: Iterable[Device], size: int) -> list[list[Device]]:
    """Returns the first `size` devices of each type on each node that has so many, as one engine could use them."""
    groups: dict[tuple[str, str], list[Device]] = defaultdict(list)
    for device in devices:
        groups[device.node, device.type].append(device)
    return [group[:size] for group in groups.values() if len(group) >= size]
