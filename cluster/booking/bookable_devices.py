"""The bookable devices, sorted into kinds, so that what a model can run on is asked once for each kind."""

from collections import defaultdict
from collections.abc import Sequence, Set
from functools import cached_property
from typing import NamedTuple

from cluster.common.errors import Conflict, Invalid, Refusal, Unavailable
from cluster.config.schema import ModelConfig
from cluster.devices.placement_map import PlacementMap, device_groups
from cluster.protocol.booking import DeviceSet
from cluster.protocol.devices import Device
from cluster.protocol.engine_choice import devices_for, devices_needed, serves_everyone
from cluster.protocol.reconcile import ActualState


class DeviceGroup(NamedTuple):
    """Devices of one type that can each serve a model."""

    sample: Device
    nodes: tuple[DeviceSet, ...]


class BookableDevices:
    """Most looks sell nothing, so each index is made when it is first needed."""

    def __init__(self, observed: ActualState) -> None:
        self.observed = observed
        self._nodes: dict[tuple[Device, ...], list[DeviceSet]] = {}

    def warm(self, model: str) -> frozenset[DeviceSet]:
        return frozenset(self._running.get(model, ()))

    def occupied(self, besides: str) -> frozenset[str]:
        return frozenset().union(
            *(site for model, sites in self._running.items() if model != besides for site in sites)
        )

    def with_weights(self, model: ModelConfig) -> frozenset[str]:
        """The devices whose node has them, or is fetching them and has not failed to."""
        caches = self.observed.cached_by_node(model).items()
        return self._devices_of({node for node, c in caches if c.fetched or (c.fetching and not c.error)})

    def failing(self, model: ModelConfig) -> frozenset[str]:
        caches = self.observed.cached_by_node(model).items()
        return self._devices_of({node for node, c in caches if c.error and not c.fetched})

    def lots(self, model: ModelConfig) -> list[DeviceGroup]:
        """Where it could run if nothing were booked. It raises why, rather than give none."""
        is_inspected = any(cached.inspected for cached in self.observed.cached_by_node(model).values())
        facts = self.observed.facts(model)
        by_type: dict[str, list[Device]] = defaultdict(list)
        for sample in _bookable(model, devices_for(model, self._kinds, facts)):
            if not is_inspected or self._floor.fits_alone(model, facts, sample):
                by_type[sample.type].append(sample)
        lots = [
            DeviceGroup(samples[0], nodes)
            for samples in by_type.values()
            if (nodes := tuple(node for node in self._by_node(tuple(samples)) if len(node) >= devices_needed(model)))
        ]
        if not lots:
            raise self._why_not(model)
        return lots

    @cached_property
    def _floor(self) -> PlacementMap:
        return PlacementMap(self.observed.devices)

    @cached_property
    def _ready(self) -> list[Device]:
        return [status.device for status in self.observed.devices if status.state == "ready"]

    @cached_property
    def _kinds(self) -> dict[Device, list[Device]]:
        kinds: dict[tuple[str, str, bool, int], list[Device]] = defaultdict(list)
        for device in self._ready:
            kinds[device.kind, device.type, device.bookable, self._floor.capacity(device)].append(device)
        return {devices[0]: devices for devices in kinds.values()}

    @cached_property
    def _running(self) -> dict[str, set[DeviceSet]]:
        running = defaultdict(set)
        for spec in (engine.spec for engine in self.observed.engines):
            if not serves_everyone(spec.model, spec.devices[0]):
                running[spec.model.name].add(spec.device_ids)
        return running

    def _devices_of(self, nodes: Set[str]) -> frozenset[str]:
        return frozenset(device.id for device in self._ready if device.node in nodes)

    def _by_node(self, samples: tuple[Device, ...]) -> list[DeviceSet]:
        if samples not in self._nodes:
            nodes: dict[str, list[str]] = defaultdict(list)
            for device in (device for sample in samples for device in self._kinds[sample]):
                nodes[device.node].append(device.id)
            self._nodes[samples] = list(map(tuple, nodes.values()))
        return self._nodes[samples]

    def _why_not(self, model: ModelConfig) -> Refusal:
        observed, needed = self.observed, devices_needed(model)
        if not device_groups(_bookable(model, observed.devices_for(model, in_service=False)), needed):
            providers = "providers serve it, and only one marked `exclusive` has seats"
            why = "no bookable device can run it" if model.runs_engines else providers
            return Invalid("not_bookable", f"Model {model.name} cannot be booked: {why}.", param="model")
        if not device_groups(usable := _bookable(model, observed.devices_for(model, in_service=True)), needed):
            return Unavailable("no_device_in_service", f"No device that can serve {model.name} is in service now.")
        why = self._floor.explain_no_capacity(
            model, observed.facts(model), usable, (e.spec.id for e in observed.engines)
        )
        return Conflict("does_not_fit", why, param="model")


def _bookable(model: ModelConfig, devices: Sequence[Device]) -> list[Device]:
    return [device for device in devices if device.bookable and not serves_everyone(model, device)]
